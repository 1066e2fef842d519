"""Recognising a step of the simplest kind, which `routine` can then follow cheaply."""

from __future__ import annotations

import weakref
from collections.abc import Set
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from tensortap.injector.recording.selection import Slot
from tensortap.injector.torch.calls import Call
from tensortap.injector.torch.ops import dtype_name
from tensortap.injector.torch.optimizers import Lane, Lanes
from tensortap.injector.torch.phase import Phase
from tensortap.injector.torch.plain import ORDINARY


@dataclass(frozen=True, slots=True)
class Pattern:
    """One call of a model in training mode, one backward pass and one update, all on the CPU.

    Attributes:
        called: The module that the script called, which may be a wrapper.
        loss_function: The class of the loss module, if one was called.
        has_habits: Whether the call depends on more state than that of PyTorch's generator.
    """

    call: Call
    called: weakref.ref[nn.Module]
    rows: int
    has_habits: bool
    lane: Lane
    loss_function: str
    objective: Slot
    dtype: str
    with_gradient: list[torch.Tensor]
    without_gradient: list[torch.Tensor]


def batch_rows(args: tuple[Any, ...]) -> int:
    return args[0].shape[0] if args and type(args[0]) is torch.Tensor and args[0].ndim and not args[0].is_nested else 0


def gradient_pattern(lanes: Lanes) -> list[bool]:
    return [parameter.tensor.grad is not None for lane in (*lanes.held, lanes.unheld) for parameter in lane.parameters]


def pattern_of(phase: Phase, had_gradient: list[bool], lanes: Lanes, objective_stems: Set[str]) -> Pattern | None:
    """`had_gradient` is the `gradient_pattern` from after the phase's one backward pass."""
    if len(lanes.held) != 1 or len(phase.calls) != 1 or len(phase.losses) != 1:
        return None
    (call,), (lane,), ((objective, (_, dtype)),) = phase.calls, lanes.held, phase.losses.items()
    callee, stems = call.callee, [stem for stem, _, _ in call.terms]
    if not call.training or callee.has_company or len(stems) > 1 or not objective_stems >= set(stems):
        return None
    if call.has_half_output:  # to trace an overflow in float16, the gradient that reached the output is needed
        return None
    tensors = [parameter.tensor for parameter in (*lane.parameters, *lanes.unheld.parameters)]
    if len(tensors) != len(had_gradient) or not any(had_gradient) or any(had_gradient[len(lane.parameters) :]):
        return None
    if not all(type(t) in ORDINARY and t.is_cpu and t.is_floating_point() for t in tensors):
        return None
    groups = optimizer.param_groups if (optimizer := lane.optimizer) else [{}]
    if callee.called is None or not all(isinstance(group.get("lr"), int | float) for group in groups):
        return None
    return Pattern(
        call,
        callee.called,
        batch_rows(call.args),
        bool(callee.habits.draws_outside_torch or callee.habits.changes),
        lane,
        "".join(stems),
        objective,
        dtype_name(dtype),
        [tensor for tensor, had in zip(tensors, had_gradient, strict=True) if had],
        [tensor for tensor, had in zip(tensors, had_gradient, strict=True) if not had],
    )
