"""Turns the plan of a job that was found by its name back into an estimator's attributes."""

from __future__ import annotations

from typing import Any

from tensortap.containers.contract import hyperparameters as names
from tensortap.containers.supervisor.torchrun import uses_torchrun
from tensortap.sdk.debugger.configs import CollectionConfig, DebuggerHookConfig, TensorBoardOutputConfig
from tensortap.sdk.debugger.rules import Rule
from tensortap.sdk.inputs import MODEL_CONTENT_TYPE
from tensortap.sdk.plan import JobPlan


def attributes_of(plan: JobPlan) -> dict[str, Any]:
    """The attributes of an estimator that would run this job again."""
    given = names.Hyperparameters(plan.hyperparameters)
    debug = plan.debug or {}
    collections = [
        CollectionConfig(entry["CollectionName"], entry.get("CollectionParameters"))
        for entry in debug.get("CollectionConfigurations") or ()
    ]
    hook = DebuggerHookConfig(plan.root_of(plan.trial), plan.container_trial, debug.get("HookParameters"), collections)
    board = TensorBoardOutputConfig(plan.root_of(plan.tensorboard), plan.container_tensorboard)
    return {
        **plan.cloud,
        "instance_type": plan.instance_type,
        "instance_count": plan.hosts,
        "entry_point": given.text(names.PROGRAM) or None,
        "source_dir": plan.source,
        "_hyperparameters": given.user,
        "arguments": list(given.all.get(names.ARGUMENTS, ())),
        "environment": plan.environment,
        "output_path": plan.root_of(plan.output),
        "max_run": plan.max_run,
        "debugger_hook_config": hook if plan.trial else False,
        "tensorboard_output_config": board if plan.tensorboard else None,
        "rules": [Rule(spec) for spec in plan.rules],
        "distribution": _distribution(given),
        "checkpoint_s3_uri": plan.checkpoints,
        "checkpoint_local_path": plan.container_checkpoints,
        "container_log_level": given.all.get(names.LOG_LEVEL),
        "model_uri": plan.channels.get("model") if _holds_model(plan) else None,
        "_not_kept": plan.not_kept,
    }


def _holds_model(plan: JobPlan) -> bool:
    return plan.channel_settings.get("model", {}).get("ContentType") == MODEL_CONTENT_TYPE


def _distribution(given: names.Hyperparameters) -> dict[str, Any] | None:
    if uses_torchrun(given):
        return {"torch_distributed": {"enabled": True, "processes_per_host": given.all.get(names.PROCESSES)}}
    if given.is_on(names.MULTI_WORKER_MIRRORED):
        return {"multi_worker_mirrored_strategy": {"enabled": True}}
    return None
