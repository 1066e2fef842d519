"""Telling quickly whether tensors hold NaN or infinity."""

from __future__ import annotations

import math
from collections.abc import Iterable
from enum import IntFlag

import torch

from tensortap.injector.torch.plain import floating_values


class Flaw(IntFlag):
    NONE = 0
    NAN = 1
    PLUS_INF = 2
    MINUS_INF = 4


def flaws_of(tensors: Iterable[torch.Tensor | None]) -> Flaw:
    """Exact, and waits for the device."""
    flaws = Flaw.NONE
    for x in floating_values(tensors):
        if not x.isfinite().all():
            tests = {Flaw.NAN: x.isnan(), Flaw.PLUS_INF: x == math.inf, Flaw.MINUS_INF: x == -math.inf}
            flaws |= sum(flaw for flaw, found in tests.items() if found.any())
    return flaws


def look_finite(tensors: Iterable[torch.Tensor | None]) -> bool:
    """One pass over each, and one number read from a device. It can be wrong only in saying no, if a sum overflows."""
    total, rest = 0.0, []
    for x in tensors:
        if type(x) is torch.Tensor and x.dtype is torch.float32 and x.is_cpu and not x.is_sparse:
            total += x.sum().item()
        elif x is not None:
            rest.append(x)
    return math.isfinite(total) and (not rest or _sums_are_finite(floating_values(rest)))


def _sums_are_finite(tensors: list[torch.Tensor]) -> bool:
    on_cpu = [x.sum(dtype=torch.float32 if x.itemsize < 4 else None) for x in tensors if x.is_cpu]
    if not all(math.isfinite(total.item()) for total in on_cpu):
        return False
    alike: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = {}
    for x in tensors:
        if not x.is_cpu:
            alike.setdefault((x.device, x.dtype), []).append(x)
    peaks = [torch.stack(torch._foreach_norm(group, math.inf)).float().sum() for group in alike.values()]
    return not peaks or math.isfinite(torch.stack([peak.to(peaks[0].device) for peak in peaks]).sum().item())
