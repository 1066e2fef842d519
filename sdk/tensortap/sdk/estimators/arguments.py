"""The arguments of SageMaker's estimators that ours have under another name, or refuse."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from tensortap.core.errors import ConfigError, did_you_mean
from tensortap.sdk.backends.cloud import CloudSettings

#: The names in version 1 of SageMaker's SDK, which version 2 and many notebooks still use.
_OLD_NAMES = {
    "train_instance_count": "instance_count",
    "train_instance_type": "instance_type",
    "train_max_run": "max_run",
    "train_max_wait": "max_wait",
    "train_use_spot_instances": "use_spot_instances",
    "train_volume_kms_key": "volume_kms_key",
    "train_volume_size": "volume_size",
    "image_name": "image_uri",
    "distributions": "distribution",
}
_OWN_ENTRY = (
    "tensortap starts the script itself. Name it in entry_point, or use SageMaker's estimator with add_debugger."
)
_RECIPE = "A recipe brings a launcher of its own. Use SageMaker's estimator with add_debugger."
#: Each with the reason. A value of None, False or an empty one asks for nothing, and is taken.
_REFUSED = {
    "compiler_config": "AWS has retired its Training Compiler. Call torch.compile or turn on XLA in the script.",
    "container_arguments": "Give the script's arguments in `arguments` or `hyperparameters`.",
    "container_entry_point": _OWN_ENTRY,
    "git_config": "tensortap does not clone repositories. Clone it, and give its folder as source_dir.",
    "instance_groups": "All hosts of a job are of one type. Give instance_type and instance_count.",
    "recipe_overrides": _RECIPE,
    "training_recipe": _RECIPE,
}


def other_arguments(arguments: Mapping[str, Any], classes: Sequence[type]) -> dict[str, Any]:
    """The estimator's attributes for the arguments that no signature of `classes` names. Raises `ConfigError`."""
    known = {name for one in (*classes, CloudSettings) for name in inspect.signature(one).parameters}
    known -= {"others", "kwargs", "args"}
    attributes = {}
    for name, value in arguments.items():
        start = f"{classes[0].__name__}() does not support the argument {name!r}."
        if name in known or name in _OLD_NAMES:
            attributes[_OLD_NAMES.get(name, name)] = value
        elif name in _REFUSED and value:
            raise ConfigError(f"{start} {_REFUSED[name]}")
        elif name not in _REFUSED and name != "script_mode":  # there is no other mode, nor is there in version 2
            raise ConfigError(
                f"{start}{did_you_mean(name, known)} Remove it, or use one of {', '.join(sorted(known))}."
            )
    return attributes
