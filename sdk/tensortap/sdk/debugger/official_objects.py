"""Reads the debugger objects of the official `sagemaker` package, of either version, without importing it."""

from __future__ import annotations

import atexit
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from tensortap.containers.contract.transfer import download
from tensortap.core.errors import ConfigError
from tensortap.core.stores import is_s3

_PACKAGES = ("sagemaker", "smdebug_rulesconfig")
_OTHER_TRIAL = re.compile(r"other_trial_\d+")


def is_official(value: object, name: str) -> bool:
    """Whether it is an instance of that package's class of this name."""
    return any(cls.__name__ == name and cls.__module__.partition(".")[0] in _PACKAGES for cls in type(value).__mro__)


def rule_arguments(rule: Any) -> dict[str, Any]:
    """The arguments of our `Rule.custom` if they hold a `source`, and else of `Rule.sagemaker`."""
    parameters = {name: value for name, value in (rule.rule_parameters or {}).items() if name != "action_json"}
    others = [parameters.pop(name) for name in list(parameters) if _OTHER_TRIAL.fullmatch(name)]
    arguments = {
        "name": rule.name,
        "rule_parameters": parameters,
        "other_trials_s3_input_paths": others,
        "collections_to_save": getattr(rule, "collection_configs", None),
        "actions": getattr(rule, "actions", None),
    }
    if source := parameters.pop("source_s3_uri", None):
        return {**arguments, "source": _fetched(source) if is_s3(source) else source}
    if "rule_to_invoke" not in parameters:
        raise ConfigError(
            f"The rule {rule.name!r} is in an image of its own, which tensortap does not run. Give Rule.custom its "
            "source and rule_to_invoke."
        )
    return {**arguments, "base_config": {"DebugRuleConfiguration": {}}}


def _fetched(source: str) -> Path:
    folder = tempfile.mkdtemp(prefix="tensortap-rule-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return download(source, Path(folder))[0]
