"""A copy of the weights from before the latest update, kept while that costs next to nothing."""

from __future__ import annotations

import time

import torch

from tensortap.injector.torch.listener import NEVER, Listener
from tensortap.injector.torch.models import Parameter
from tensortap.injector.torch.optimizers import Lane
from tensortap.injector.torch.plain import ORDINARY

_ALWAYS_BYTES, _MOST_BYTES = 256 << 10, 32 << 20
#: The bytes that may be copied and checked for each second of step time, which is about a quarter of a percent of it.
_BYTES_PER_SECOND = 10e6
#: An optimizer that is set up wrongly shows it in its first updates.
_FIRST_UPDATES = 2


class Copy:
    def __init__(self, lane: Lane) -> None:
        self.lane, self.parameters = lane, lane.parameters
        self.tensors = [parameter.tensor for parameter in lane.parameters]
        plain = all(type(t) in ORDINARY and t.layout is torch.strided and t.is_cpu for t in self.tensors)
        self.size = sum(tensor.nbytes for tensor in self.tensors) if plain and self.tensors else _MOST_BYTES + 1
        self.weights: list[torch.Tensor] = []
        self.step = self.seen = -1
        self.time = time.thread_time()


class Shadow(Listener):
    """It serves an update that turns weights non-finite, and the statistics of a run's last step."""

    part = "weights from before an update"

    def __init__(self) -> None:
        self._copies: dict[str, Copy] = {}
        #: The latest update that a copy was taken for.
        self.last: tuple[Lane, int] | None = None

    def next_needed(self, step: int) -> int:
        return step if self.last is not None and self.last[1] == step - 1 else NEVER

    def before_update(self, lane: Lane, step: int) -> None:
        copy = self._copies.get(lane.name)
        if copy is None or copy.parameters is not lane.parameters:
            copy, earlier = Copy(lane), copy
            copy.time, copy.seen = (earlier.time, earlier.seen) if earlier else (copy.time, step)
            self._copies[lane.name] = copy
        if copy.size > _MOST_BYTES:
            copy.tensors = []
            return
        now = time.thread_time()
        seconds, copy.time, copy.seen = (now - copy.time) / max(1, step - copy.seen), now, step
        if copy.size <= _ALWAYS_BYTES or lane.updates < _FIRST_UPDATES or copy.size <= seconds * _BYTES_PER_SECOND:
            with torch.no_grad():
                if not copy.weights or copy.weights[0].dtype is not copy.tensors[0].dtype:
                    copy.weights = [tensor.clone() for tensor in copy.tensors]
                else:
                    torch._foreach_copy_(copy.weights, copy.tensors)
            copy.step, self.last = step, (lane, step)

    def taken_at(self, step: int) -> list[tuple[Lane, dict[Parameter, torch.Tensor]]]:
        """The copies taken at a step. They outlive the model, which a script's `main` may drop before the exit."""
        return [(copy.lane, self.weights(copy.lane, step)) for copy in self._copies.values() if copy.step == step]

    def weights(self, lane: Lane, step: int) -> dict[Parameter, torch.Tensor]:
        """Empty unless a copy was taken at this step."""
        copy = self._copies.get(lane.name)
        return dict(zip(copy.parameters, copy.weights, strict=True)) if copy and copy.step == step else {}
