"""SageMaker's tensorboardoutputconfig.json, by which a job is told where its event files go."""

from __future__ import annotations

import os
from typing import Any

from tensortap.core import environment
from tensortap.core.errors import ConfigError


def config_path() -> str | None:
    path = os.environ.get(environment.TENSORBOARD_CONFIG) or environment.SAGEMAKER_TENSORBOARD_FILE
    return path if os.path.isfile(path) else None


def local_path(document: Any, source: str) -> str:
    path = document.get("LocalPath") if isinstance(document, dict) else None
    if not path or not isinstance(path, str):
        raise ConfigError(f'{source} names no folder. Write it as {{"LocalPath": "/opt/ml/output/tensorboard"}}.')
    return path
