"""The defaults that an administrator or a user has set for SageMaker's SDK: a role, a VPC, keys, tags and so on."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Mapping
from dataclasses import replace
from types import ModuleType
from typing import Any

from tensortap.core.errors import ConfigError
from tensortap.sdk.backends.cloud import ISOLATION_REASON, CloudSettings

#: Families of instances with local disks, besides those with a "d" in their name. SageMaker takes no key for these.
_LOCAL_DISKS = ("g5", "g6", "p5", "trn1")


def sdk_module(name: str) -> ModuleType | None:
    """A module of the `sagemaker` package, which version 3 keeps in `core`. None if the package is not installed."""
    for parent in ("sagemaker.core", "sagemaker") if importlib.util.find_spec("sagemaker") else ():
        try:
            return importlib.import_module(f"{parent}.{name}")
        except ModuleNotFoundError as error:
            if error.name not in (parent, f"{parent}.{name}"):
                raise ConfigError(
                    f"The sagemaker package cannot be imported, as it needs {error.name}. Install that with pip."
                ) from error
    return None


def load_config() -> dict[str, Any]:
    module = sdk_module("config")
    return dict(module.load_sagemaker_config()) if module else {}


def job_defaults(session: object) -> Mapping[str, Any]:
    config = getattr(session, "sagemaker_config", None) or {}
    return dict(config.get("SageMaker", {}).get("TrainingJob", {}))


def with_defaults(given: CloudSettings, session: object, instance_type: str) -> CloudSettings:
    """Fills in what the estimator's arguments leave open."""
    defaults = job_defaults(session)
    if defaults.get("EnableNetworkIsolation") and given.enable_network_isolation is None:
        raise ConfigError(
            f"The session's sagemaker_config turns network isolation on, and {ISOLATION_REASON}. If this job may "
            "do without it, give enable_network_isolation=False."
        )
    vpc = defaults.get("VpcConfig", {})
    family = instance_type.removeprefix("ml.").partition(".")[0]
    takes_key = "d" not in family and not family.startswith(_LOCAL_DISKS)
    found = {
        "role": defaults.get("RoleArn"),
        "subnets": vpc.get("Subnets"),
        "security_group_ids": vpc.get("SecurityGroupIds"),
        "output_kms_key": defaults.get("OutputDataConfig", {}).get("KmsKeyId"),
        "volume_kms_key": defaults.get("ResourceConfig", {}).get("VolumeKmsKeyId") if takes_key else None,
        "encrypt_inter_container_traffic": defaults.get("EnableInterContainerTrafficEncryption"),
    }
    tags = given.tag_list()
    tags += [tag for tag in defaults.get("Tags", ()) if all(own.get("Key") != tag["Key"] for own in tags)]
    return replace(given, tags=tags, **{name: value for name, value in found.items() if getattr(given, name) is None})
