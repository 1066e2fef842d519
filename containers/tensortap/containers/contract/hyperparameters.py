"""hyperparameters.json: text values, some for the script and some for the `train` entry point."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from typing import Any

from tensortap.core.secrets import Secrets

PROGRAM = "sagemaker_program"
SUBMIT_DIRECTORY = "sagemaker_submit_directory"
JOB_NAME = "sagemaker_job_name"
REGION = "sagemaker_region"
LOG_LEVEL = "sagemaker_container_log_level"
TORCH_DISTRIBUTED = "sagemaker_torch_distributed_enabled"
PYTORCH_DDP = "sagemaker_pytorch_ddp_enabled"
MULTI_WORKER_MIRRORED = "sagemaker_multi_worker_mirrored_strategy_enabled"
PROCESSES = "tensortap_processes_per_host"
#: Where the launcher finds the trial, if that is not where the container writes it.
TRIAL = "tensortap_trial"
CHECKPOINTS = "tensortap_checkpoints"
ARGUMENTS = "tensortap_arguments"
MAX_RUN = "tensortap_max_run"
_RESERVED = ("sagemaker_", "tensortap_", "_tuning_objective_metric")


def encode(values: Mapping[str, Any]) -> dict[str, str]:
    """JSON-encodes each value, as version 2 of SageMaker's SDK does, so that "007" stays a string."""
    return {name: json.dumps(value, default=_plain) for name, value in values.items()}


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


class Hyperparameters:
    """Takes JSON-encoded values, and the bare ones of version 3 of the SDK."""

    def __init__(self, encoded: Mapping[str, Any]) -> None:
        self._encoded = {name: text if isinstance(text, str) else json.dumps(text) for name, text in encoded.items()}
        self.all = {name: _decode(text) for name, text in sorted(self._encoded.items())}
        self.user = {name: value for name, value in self.all.items() if not name.startswith(_RESERVED)}

    def text(self, name: str) -> str:
        """A value as the script gets it. Numbers, lists and objects stay as they were written."""
        value = self.all.get(name)
        if value is None:
            return ""
        return str(value) if isinstance(value, str | bool) else self._encoded[name]

    def is_on(self, name: str) -> bool:
        return self.text(name).lower() == "true"

    def arguments(self) -> list[str]:
        """The plain list goes first, where an option with several values cannot swallow a positional argument."""
        return [*self.all.get(ARGUMENTS, ()), *(part for name in self.user for part in (f"--{name}", self.text(name)))]

    def secrets(self, variables: Mapping[str, str], keep: Iterable[str]) -> Secrets:
        """The secrets of a job with these hyperparameters and environment variables."""
        secrets = Secrets(variables, keep)
        secrets.conceal_settings(self.user)
        secrets.conceal_arguments(self.all.get(ARGUMENTS, ()))
        return secrets


def _decode(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text
