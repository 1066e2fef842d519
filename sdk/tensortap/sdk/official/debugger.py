"""`add_debugger`, and what it returns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensortap.core.errors import ConfigError
from tensortap.sdk.debugger.configs import DebuggerHookConfig, debug_document
from tensortap.sdk.debugger.official_objects import is_official
from tensortap.sdk.debugger.profiler import hook_with_profiler
from tensortap.sdk.debugger.rules import ProfilerRule, Rule, rule_entries
from tensortap.sdk.official import version2, version3
from tensortap.sdk.official.job import Launch, OfficialJob


class Debugger:
    """Follows the jobs of one estimator or trainer."""

    def __init__(self, hook: DebuggerHookConfig, rules: Sequence[Rule | ProfilerRule]) -> None:
        self._hook = hook
        self._document = debug_document(hook, rule_entries(rules))
        self._job: OfficialJob | None = None

    def latest_job_debugger_artifacts_path(self) -> str:
        """The latest job's trial, for `create_trial`."""
        return self._latest().trial

    def rule_job_summary(self) -> list[dict[str, Any]]:
        """Each rule's `RuleConfigurationName`, `RuleEvaluationStatus`, `StatusDetails` and so on, in order."""
        return self._latest().rule_statuses()

    def wait(self, timeout: float | None = None) -> None:
        """Waits for the job after a launch with `wait=False`, and prints the verdict. Raises `TimeoutError`."""
        self._latest().wait(timeout)

    def _latest(self) -> OfficialJob:
        if self._job is None:
            raise ConfigError("There is no job yet. Call fit() or train() first.")
        return self._job

    def _prepare(self, launch: Launch) -> OfficialJob:
        self._job = OfficialJob(launch, self._hook, self._document)
        return self._job


def add_debugger(
    estimator: Any,
    debugger_hook_config: DebuggerHookConfig | None = None,
    rules: Sequence[Rule | ProfilerRule] | None = None,
) -> Debugger:
    """Has every later job of a version 2 estimator, or of a version 3 `ModelTrainer`, recorded and watched.

    An estimator's own `debugger_hook_config` and `rules` are the defaults, and its `profiler_config` is followed.
    None of them is sent to SageMaker.
    """
    if not (is_official(estimator, "EstimatorBase") or is_official(estimator, "ModelTrainer")):
        raise ConfigError(
            f"add_debugger takes an estimator or a ModelTrainer of the sagemaker package, not a "
            f"{type(estimator).__name__}. Give tensortap's own estimators debugger_hook_config and rules directly."
        )
    if is_official(estimator.sagemaker_session, "PipelineSession"):
        raise ConfigError("add_debugger cannot follow a pipeline's step. Use a Session or a LocalSession.")
    version = version3 if is_official(estimator, "ModelTrainer") else version2
    own_hook, own_rules = version.own_settings(estimator)
    rules = own_rules if rules is None else rules
    given = own_hook if debugger_hook_config is None else debugger_hook_config
    if (hook := hook_with_profiler(given, rules, getattr(estimator, "profiler_config", None))) is None:
        raise ConfigError("debugger_hook_config is False, so there is nothing to add. Leave out add_debugger.")
    debugger = Debugger(hook, rules)

    # A subclass, since ModelTrainer takes no attributes that it does not know. A second call replaces the first.
    base: Any = getattr(type(estimator), "_tensortap_base", lambda: type(estimator))()
    members = {**version.overrides(base, debugger._prepare), "_tensortap_base": staticmethod(lambda: base)}
    names = {"__module__": base.__module__, "__doc__": base.__doc__}
    object.__setattr__(estimator, "__class__", type(base)(base.__name__, (base,), {**members, **names}))
    return debugger
