"""Reading the moments of the same parameters step after step, at little more than the cost of the kernels."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np
import torch

from tensortap.core.statistics import GROUPS
from tensortap.injector.recording.draft import Draft
from tensortap.injector.recording.rows import Layout, Place, Row
from tensortap.injector.recording.selection import Form
from tensortap.injector.torch.models import Parameter
from tensortap.injector.torch.plain import ORDINARY
from tensortap.injector.torch.summary import CPU_PIECE, cpu_moments

#: Up to this size, a copy of the elements is cheaper than three kernels.
_MOST_PACKED = 2048
_MOMENTS = Form(("moments",))
_SUMS = slice(GROUPS["moments"].index("sum"), None, len(GROUPS["moments"]))
_flatten = torch._C._nn.flatten_dense_tensors


class Moments:
    """The weights or the gradients of some parameters, as one row a step.

    Attributes:
        tensors: The parameters that it reads.
        rest: Those of which more is due than the moments of a float32 tensor. They have to be read the usual way.
    """

    def __init__(self, draft: Draft, parameters: Iterable[Parameter], gradients: bool) -> None:
        self._gradients = gradients
        self.rest: list[Parameter] = []
        large: list[tuple[torch.Tensor, Place]] = []
        small: list[tuple[torch.Tensor, Place]] = []
        for parameter in parameters:
            x, slot = (parameter.tensor.grad, parameter.gradient) if gradients else (parameter.tensor, parameter.weight)
            if (form := draft.form(slot)) is None:
                continue
            if form == _MOMENTS and parameter.layer and x is not None and _is_plain(x):
                place = slot.target("float32", x.ndim, form.groups, False, None), x.shape
                (large if x.numel() > _MOST_PACKED else small).append((parameter.tensor, place))
            else:
                self.rest.append(parameter)
        self._layout = Layout([place for _, place in large], [place for _, place in small])
        self.tensors = [tensor for tensor, _ in large + small]
        self._expected = [(shape, torch.float32, True, False) for _, (_, shape) in large + small]

    def read(self) -> Row | None:
        """None if the tensors are no longer as they were."""
        tensors, fields, count = [], [], len(self._layout.given)
        for tensor, expected in zip(self.tensors, self._expected, strict=True):
            x = tensor.grad if self._gradients else tensor
            if x is None or (x.shape, x.dtype, x.is_cpu, x.is_sparse) != expected:
                return None
            tensors.append(x.data if x.requires_grad else x)
        for x in tensors[:count]:
            fields += cpu_moments(x.ravel())
        if not (small := tensors[count:]):
            return self._layout, fields, None
        return self._layout, fields, (_flatten(small) if len(small) > 1 else small[0].flatten().clone()).numpy()


def _is_plain(x: torch.Tensor) -> bool:
    is_dense = type(x) in ORDINARY and x.layout is torch.strided and not x.is_nested
    return is_dense and x.dtype is torch.float32 and 0 < x.numel() <= CPU_PIECE


def is_finite(row: Row) -> bool:
    _, fields, elements = row
    return math.isfinite(sum(fields[_SUMS])) and (elements is None or b"\0" not in np.isfinite(elements).tobytes())
