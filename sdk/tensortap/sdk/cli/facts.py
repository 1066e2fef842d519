"""What `ls` and `show` say about a trial, as plain data."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tensortap.core.errors import TensorUnavailableForStep
from tensortap.core.modes import ModeKeys

if TYPE_CHECKING:
    from tensortap.trials import Tensor, Trial

_OWN_MODES = (ModeKeys.TRAIN, ModeKeys.EVAL, ModeKeys.PREDICT)


def modes_of(tensor: Tensor) -> list[ModeKeys]:
    """The modes in which it was saved, TRAIN first. GLOBAL stands in where a run has no other."""
    return [mode for mode in _OWN_MODES if tensor.steps(mode)] or [ModeKeys.GLOBAL]


def step_counts(trial: Trial) -> dict[str, int]:
    modes = [mode for mode in _OWN_MODES if trial.step_count(mode)] or [ModeKeys.GLOBAL]
    return {mode.name.lower(): count for mode in modes if (count := trial.step_count(mode))}


def counts_text(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items())


def tensor_facts(trial: Trial, name: str) -> dict[str, Any]:
    tensor = trial.tensor(name)
    steps = {mode: tensor.steps(mode) for mode in modes_of(tensor)}
    mode, saved = next(iter(steps.items()))
    try:
        shape = list(tensor.shape(saved[0], mode)) if saved else None
    except TensorUnavailableForStep:
        shape = None
    return {
        "name": name,
        "kind": tensor.info.kind.value,
        "layer_type": tensor.info.layer_type,
        "dtype": str(tensor.dtype),
        "shape": shape,
        "saved_steps": {mode.name.lower(): len(saved) for mode, saved in steps.items()},
        "has_values": bool(tensor.has_values),
        "statistics": list(tensor.statistics),
    }


def notes(trial: Trial) -> list[str]:
    """Each gap as a sentence."""
    if not trial.tensor_names():
        so_far = " so far" if trial.status == "running" else ""
        return [" ".join([f"Nothing captured{so_far}.", *dict.fromkeys(gap.reason for gap in trial.gaps)])]
    return [f"{gap.what}{'' if gap.step is None else f' at step {gap.step}'}: {gap.reason}" for gap in trial.gaps]
