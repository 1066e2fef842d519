"""The settings that only SageMaker has a use for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from tensortap.core.errors import ConfigError

ISOLATION_REASON = "a job with no network can neither fetch its code nor upload its trial"


@dataclass(frozen=True, kw_only=True)
class CloudSettings:
    """The arguments of `Estimator` that only SageMaker uses. They mean what they do in AWS's SDK."""

    role: str | None = None
    volume_size: int = 30
    volume_kms_key: str | None = None
    output_kms_key: str | None = None
    tags: Mapping[str, str] | Sequence[Mapping[str, str]] | None = None
    subnets: Sequence[str] | None = None
    security_group_ids: Sequence[str] | None = None
    encrypt_inter_container_traffic: bool | None = None
    use_spot_instances: bool = False
    max_wait: int | None = None
    code_location: str | None = None
    input_mode: str = "File"
    metric_definitions: Sequence[Mapping[str, str]] | None = None
    keep_alive_period_in_seconds: int | None = None
    max_retry_attempts: int | None = None
    disable_output_compression: bool = False
    enable_infra_check: bool | None = None
    enable_network_isolation: bool | None = None
    enable_remote_debug: bool | None = None
    enable_sagemaker_metrics: bool | None = None
    enable_session_tag_chaining: bool | None = None
    experiment_config: Mapping[str, str] | None = None
    instance_placement_config: Mapping[str, Any] | None = None
    training_plan: str | None = None
    training_repository_access_mode: str | None = None
    training_repository_credentials_provider_arn: str | None = None

    @classmethod
    def of(cls, estimator: Any) -> CloudSettings:
        given = {field.name: getattr(estimator, field.name, None) for field in fields(cls)}
        return cls(**{name: value for name, value in given.items() if value is not None})

    def check(self, max_run: float) -> None:
        """Checks what botocore's model of the API cannot. `check_request` does the rest."""
        if not self.role or not isinstance(self.role, str):
            raise ConfigError(
                "A job on SageMaker needs a role. Give role= the name or ARN of one that SageMaker may assume, or use "
                'instance_type="local" or "process", which need no AWS account.'
            )
        if bool(self.subnets) != bool(self.security_group_ids):
            raise ConfigError("A VPC takes both subnets and security_group_ids. Give both, or neither.")
        if self.max_wait is not None and not self.use_spot_instances:
            raise ConfigError("max_wait is for spot instances. Set use_spot_instances=True, or remove it.")
        if self.use_spot_instances and not (isinstance(self.max_wait, int) and self.max_wait >= max_run):
            raise ConfigError(
                f"max_wait is {self.max_wait!r}. For spot instances, give the seconds that the job may take with its "
                f"waits for capacity: at least max_run, which is {max_run:g}."
            )
        if self.use_spot_instances and self.keep_alive_period_in_seconds:
            raise ConfigError("SageMaker keeps no spot instance alive. Remove keep_alive_period_in_seconds.")
        if self.training_repository_credentials_provider_arn and not self.training_repository_access_mode:
            raise ConfigError(
                'training_repository_credentials_provider_arn needs training_repository_access_mode="Vpc".'
            )

    def tag_list(self) -> list[Mapping[str, str]]:
        """The tags in the form of SageMaker's API."""
        if isinstance(self.tags, Mapping):
            return [{"Key": key, "Value": value} for key, value in self.tags.items()]
        if not isinstance(self.tags, list | tuple | None) or not all(isinstance(t, Mapping) for t in self.tags or ()):
            raise ConfigError(f"tags is {self.tags!r}. Give a dict, or a list of dicts with a Key and a Value.")
        return list(self.tags or ())
