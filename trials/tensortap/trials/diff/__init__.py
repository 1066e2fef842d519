"""Why two runs differ: where they first part, how the gap grows, and what was set up differently."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence

from tensortap.core.modes import ModeKeys
from tensortap.trials.diff.matching import counterparts, matches_of
from tensortap.trials.diff.measures import Tolerance
from tensortap.trials.diff.result import Change, Diff, Difference, Growth
from tensortap.trials.diff.search import Aftermath, Found, Search
from tensortap.trials.diff.settings import changed_settings
from tensortap.trials.diff.sides import Side, pair_workers
from tensortap.trials.diff.structure import changed_model, unmatched
from tensortap.trials.rules.builtin.words import counted, listed
from tensortap.trials.trial import Trial, create_trial, no_refresh

__all__ = ["Change", "Diff", "Difference", "Growth", "diff"]


def diff(
    a: Trial | str | os.PathLike[str],
    b: Trial | str | os.PathLike[str] | None = None,
    *,
    rtol: float = 0.0,
    atol: float = 0.0,
    worker_a: str | int | None = None,
    worker_b: str | int | None = None,
    ignore: str | Sequence[str] = (),
) -> Diff:
    """Compares two trials worker by worker, or with no `b`, the workers of one.

    Args:
        rtol, atol: Two numbers agree within `atol` plus `rtol` times the larger magnitude. By default, only if equal.
        worker_a, worker_b: Only this worker of a side, by name or by rank.
        ignore: Tensors whose name in `a` has a match for any of these regular expressions are left out.
    """
    tolerance = Tolerance(float(rtol), float(atol))
    ours, theirs = _opened(a), None if b is None else _opened(b)
    with no_refresh([ours, theirs or ours]):
        return _compare(pair_workers(ours, theirs, worker_a, worker_b), tolerance, ours.tensor_names(regex=ignore))


def _opened(trial: Trial | str | os.PathLike[str]) -> Trial:
    if not isinstance(trial, Trial):
        return create_trial(trial)
    trial.maybe_refresh()
    return trial


def _compare(sides: Sequence[tuple[Side, Side]], tolerance: Tolerance, ignored: Sequence[str]) -> Diff:
    notes: list[str] = []
    matches = [match for a, b in sides for match in matches_of(a, b, ignored, notes)]
    a, b = sides[0]
    has_modes = a.training is b.training is ModeKeys.TRAIN
    searches: list[Search] = []
    for mode in (ModeKeys.TRAIN, *(ModeKeys.EVAL, ModeKeys.PREDICT) * has_modes) if matches else ():
        searches.append(search := Search(matches, mode, tolerance))
        if search.first:
            break
    tensors, steps = len(set().union(*(one.tensors for one in searches))), sum(one.steps for one in searches)
    beyond = "" if tolerance.is_exact else f" beyond rtol {tolerance.rtol:g} and atol {tolerance.atol:g}"
    first, growth = None, tuple[Growth, ...]()
    if searches and (found := search.first):
        a, b, aftermath = found.match.a, found.match.b, search.aftermath(found)
        first, growth = _difference(found, search.mode), aftermath.growth
        summary = f"They part{beyond} {first.when}, first in {first.tensor}. {first.detail}."
        notes[:0] = _around(first, aftermath, len(sides) > 1)
    elif tensors:
        summary = (
            f"No difference{beyond} in the {counted(tensors, 'tensor')} and {counted(steps, 'step')} that both saved."
        )
    else:
        summary = f"Nothing in common to compare. {_why_nothing(a, b, bool(matches))}"
    names = counterparts(a, b)
    only = unmatched(a, b, names, "A", notes), unmatched(b, a, set(names.values()), "B", notes)
    settings = tuple(changed_settings(a, b, notes))
    return Diff(
        a.trial.path,
        b.trial.path,
        "different" if first else "same" if tensors else "incomparable",
        summary,
        first,
        tuple(dict.fromkeys([*notes, *_of_lengths(a, b)])),
        growth,
        settings,
        tuple(changed_model(a, b)),
        *only,
        tensors,
        steps,
        tolerance.rtol,
        tolerance.atol,
    )


def _difference(found: Found, mode: ModeKeys) -> Difference:
    a, b = found.match.a, found.match.b
    step = found.step if mode is ModeKeys.TRAIN else a.train_step_before(found.step, mode)
    name, workers = found.match.info.name, (a.worker, b.worker)
    return Difference(step, name, found.detail, found.agreed_at, mode.name.lower(), found.step, workers)


def _around(first: Difference, aftermath: Aftermath, several_workers: bool) -> Iterator[str]:
    if several_workers or len(set(first.workers)) > 1:
        yield f"A is {first.workers[0]} and B is {first.workers[1]}."
    if first.mode != "train":
        yield f"No training step differs. This is evaluation, after training step {first.step} or the start."
    if aftermath.unseen:
        agreed = "" if aftermath.last_seen is None else f" They last agreed at step {aftermath.last_seen}."
        yield (
            f"The cause may lie in what comes earlier in a step and was not saved by both at step {first.mode_step}: "
            f"{listed(aftermath.unseen)}.{agreed} To see it, record both runs with that step in save_steps."
        )
    if aftermath.also:
        yield f"Also different at step {first.mode_step}: {listed(aftermath.also)}."


def _why_nothing(a: Side, b: Side, has_matches: bool) -> str:
    for label, side in (("A", a), ("B", b)):
        if not side.tensors:
            return f"{label} has no tensors{f' of {side.worker}' if side.trial.tensor_names() else ''}."
    if has_matches:
        return "No tensor has numbers on both sides at the same step. Record both with the same config."
    return "No tensor that could be compared is on both sides."


def _of_lengths(a: Side, b: Side) -> Iterator[str]:
    counts = [side.trial.step_count(side.training) for side in (a, b)]
    if counts[0] != counts[1]:
        yield f"A has {counted(counts[0], 'step')} and B has {counts[1]}. Those that only one has are not compared."
    for label, side in (("A", a), ("B", b)):
        if side.trial.status == "running":
            yield f"{label} is still running."
