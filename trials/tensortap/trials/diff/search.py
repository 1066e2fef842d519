"""Finds the first difference, and follows the gap from there. It holds one tensor's records at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensortap.core.kinds import Kind
from tensortap.core.modes import ModeKeys
from tensortap.trials.diff.matching import Match
from tensortap.trials.diff.measures import Tolerance
from tensortap.trials.diff.order import Stage
from tensortap.trials.diff.pairs import Pair
from tensortap.trials.diff.result import Growth
from tensortap.trials.diff.sides import are_replicas, shared_steps

_FOLLOWED = {Stage.LOSS: "loss", Stage.WEIGHTS: "weights", Stage.BACKWARD: "gradients", Stage.FORWARD: "activations"}
#: The gap is measured at this many steps, most of them early; at the fewer if each takes a read.
_GAPS = 64
_COSTLY_GAPS = 10
_FAINT = "Its sum differs in the last digits, where it was equal to the bit at each shared step before"


@dataclass(frozen=True)
class Found:
    """A `faint` difference lasts `until` the step at which the sums are equal again."""

    match: Match
    step: int
    detail: str
    agreed_at: int | None
    until: float = math.inf

    @property
    def moment(self) -> tuple[int, ...]:
        return self.step, *self.match.place


@dataclass(frozen=True)
class Aftermath:
    """What else is known about the step of the first difference.

    Attributes:
        also: The other tensors that differ at the step of the first difference.
        unseen: Those that come before it in a step, but that both sides have only at other steps.
        last_seen: The last step before at which both had any of the unseen.
        is_batch_unseen: Whether the first difference is in a loss, and no input of its step was compared.
    """

    growth: tuple[Growth, ...]
    also: tuple[str, ...]
    unseen: tuple[str, ...]
    last_seen: int | None
    is_batch_unseen: bool


class Search:
    """Searches the steps of one mode for a difference. `tensors` and `steps` tell what both sides had."""

    def __init__(self, matches: Sequence[Match], mode: ModeKeys, tolerance: Tolerance) -> None:
        self.mode = mode
        self._tolerance = tolerance
        self._shared = shared_steps(matches[0].a, matches[0].b, mode)
        self._matches = sorted(matches, key=lambda match: match.place) if len(self._shared) else []
        self._compared = np.zeros(len(self._shared), bool)
        self.tensors: set[str] = set()
        self.first = self._among_replicas() if are_replicas(matches[0].a, matches[0].b) else self._first(self._matches)

    @property
    def steps(self) -> int:
        return int(self._compared.sum())

    def aftermath(self, first: Found) -> Aftermath:
        widest: dict[str, dict[int, float]] = {name: {} for name in _FOLLOWED.values()}
        also = []
        unseen = {}
        is_batch_unseen = first.match.stage is Stage.LOSS
        for match in self._matches:
            pair = self._pair(match)
            later = pair.steps[pair.steps >= first.step]
            if len(pair.steps) and match.place < first.match.place and first.step not in later[:1]:
                unseen[match.label] = pair.before(first.step)
            is_batch_unseen &= not (match.info.kind is Kind.MODEL_INPUT and first.step in later[:1])
            if not len(later):
                continue
            count = 1 if match.stage not in _FOLLOWED else _COSTLY_GAPS if pair.is_costly else _GAPS
            steps = later[np.unique(np.geomspace(1, len(later), count).round().astype(int)) - 1]
            outcome = pair.compare(steps)
            if steps[0] == first.step and outcome.differs[0] and match is not first.match:
                also.append(match.label)
            gaps = widest.get(_FOLLOWED.get(match.stage, ""), {})
            for step, gap in zip(steps.tolist(), outcome.gaps.tolist(), strict=True):
                if not math.isnan(gap):
                    gaps[step] = max(gap, gaps.get(step, 0.0))
        growth = [Growth(name, *zip(*sorted(gaps.items()), strict=True)) for name, gaps in widest.items() if gaps]
        last_seen = max((step for step in unseen.values() if step is not None), default=None)
        return Aftermath(tuple(growth), tuple(dict.fromkeys(also)), tuple(unseen), last_seen, is_batch_unseen)

    def _among_replicas(self) -> Found | None:
        """A script may average its gradients after they are recorded. They count only if the weights then part."""
        gradients = [match for match in self._matches if match.stage is Stage.BACKWARD]
        first = self._first([match for match in self._matches if match.stage is not Stage.BACKWARD])
        if first is None or (cause := self._first(gradients, first.step)) is None:
            return first
        return cause if cause.step >= (first.agreed_at or 0) and cause.moment < first.moment else first

    def _first(self, matches: Sequence[Match], until: float = math.inf) -> Found | None:
        """Sums that begin to differ faintly are the start of it only if they go on to a difference that is certain."""
        first = faint = None
        for match in matches:
            certain, possible = self._scan(match, first.step if first else until)
            first = _earlier(first, certain)
            faint = _earlier(faint, possible)
        if first and faint and faint.agreed_at is not None and faint.until > first.step:
            return _earlier(first, faint)
        return first

    def _scan(self, match: Match, until: float) -> tuple[Found | None, Found | None]:
        """A tensor's first certain difference, and its first faint one."""
        pair = self._pair(match)
        certain = None
        began = None
        ended = math.inf
        if len(pair.steps) and match.stage is not Stage.LEARNING_RATE:  # equal rates say nothing of the training
            self.tensors.add(match.info.name)
            self._compared[np.searchsorted(self._shared, pair.steps)] = True
        for steps, outcome in pair.outcomes(until):
            if began is None and outcome.faint.any():
                began = int(steps[outcome.faint.argmax()])
            if began is not None:
                ended = np.min(steps[(steps > began) & ~outcome.faint & ~outcome.differs].astype(float), initial=ended)
            if outcome.differs.any():
                step = int(steps[outcome.differs.argmax()])
                certain = Found(match, step, outcome.detail, pair.before(step))
                break
        return certain, None if began is None else Found(match, began, _FAINT, pair.before(began), ended)

    def _pair(self, match: Match) -> Pair:
        return Pair(match, self.mode, self._shared, self._tolerance)


def _earlier(one: Found | None, other: Found | None) -> Found | None:
    return min(filter(None, (one, other)), key=lambda found: found.moment, default=None)
