"""The explicit hooks for TensorFlow: one for Keras and gradient tapes, and one for sessions and Estimators."""

from __future__ import annotations

from typing import Any

from tensortap.core.errors import ConfigError
from tensortap.injector.hooks.base import Path
from tensortap.injector.hooks.current import current_hook, del_hook, set_hook
from tensortap.injector.hooks.tensorflow.base import Collection, TensorFlowHook
from tensortap.injector.hooks.tensorflow.keras import KerasHook
from tensortap.injector.hooks.tensorflow.session import SessionHook

__all__ = ["Collection", "EstimatorHook", "KerasHook", "SessionHook", "del_hook", "get_hook", "set_hook"]

EstimatorHook = SessionHook
_TYPES: dict[str, type[TensorFlowHook]] = {"keras": KerasHook, "session": SessionHook, "estimator": EstimatorHook}


def get_hook(
    hook_type: str | None = None, json_config_path: Path | None = None, create_if_not_exists: bool = False
) -> Any:
    """The latest hook if it is of this type, else the running one, else, if asked for, one from a JSON config."""
    if hook_type is None and not create_if_not_exists:
        return current_hook() or KerasHook._get(None, False)
    if hook_type not in _TYPES:
        raise ConfigError(f"hook_type is {hook_type!r}. Use one of {', '.join(_TYPES)}.")
    return _TYPES[hook_type]._get(json_config_path, create_if_not_exists)
