"""Tells whether a pass that only returns gradients trains or evaluates.

Scripts often evaluate with the function that they train with, and drop its gradients. So a pass from a line that has
not trained yet is held back until the model's next pass shows whether the weights have changed.
"""

from __future__ import annotations

import sys

from tensortap.injector.jax.models import TrainedModel
from tensortap.injector.jax.passes import Pass
from tensortap.injector.jax.training import Training
from tensortap.injector.profiling.frames import outwards

_MOST_HELD = 256
_MOST_SITES = 1024


class Purposes:
    """Hands one model's passes to `Training`."""

    def __init__(self, training: Training, model: TrainedModel) -> None:
        self.model = model
        self._training = training
        #: The stacks that have trained, each with its latest step.
        self._sites: dict[int, int] = {}
        self._step = 0
        self._held: list[tuple[int, Pass]] = []

    def begin(self, seen: Pass) -> None:
        site = 0 if seen.updates else _call_site()
        if self._held and not seen.is_repeat:
            self._train_with_held()
        if not (seen.updates or self._has_trained(site) or (seen.is_repeat and not self._step and not self._held)):
            if len(self._held) >= _MOST_HELD:
                self._evaluate_before(seen)
            self._held.append((site, seen))
            return
        if self._held:
            self._evaluate_before(seen)
        self._begin_step(site, seen)

    def end(self, seen: Pass) -> None:
        if not self._held:
            self._training.end(self.model, seen)
        elif len(self._held) > 1:
            seen.let_go()

    def evaluate_held(self) -> None:
        held = self._held
        self._held = []
        for _, seen in held:
            if seen.loss is not None:
                self._training.evaluate(self.model, seen.measured, seen.rows)

    def _evaluate_before(self, seen: Pass) -> None:
        seen.is_repeat = self._held[0][1].is_repeat
        self.evaluate_held()

    def _has_trained(self, site: int) -> bool:
        """The first step may have taken in an evaluation that came before training."""
        if not 0 < len(self._sites) < _MOST_SITES:
            return True
        return site in self._sites and (self._sites[site] > 0 or self._step == 0)

    def _train_with_held(self) -> None:
        held = self._held
        self._held = []
        for site, seen in held:
            if seen.is_spent:
                seen.let_go()
            self._begin_step(site, seen)
            self._training.end(self.model, seen)

    def _begin_step(self, site: int, seen: Pass) -> None:
        self._training.begin(self.model, seen)
        self._step = seen.step
        if not seen.updates and len(self._sites) < _MOST_SITES:
            self._sites[site] = seen.step


def _call_site() -> int:
    return hash(tuple((id(frame.f_code), frame.f_lineno) for frame in outwards(sys._getframe())))
