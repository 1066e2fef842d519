"""Why two runs differ: where they first part, how the gap grows, and what was set up differently."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator, Sequence

from tensortap.core.modes import ModeKeys
from tensortap.trials.analysis.stored import follows_latest_attempt
from tensortap.trials.diff.extent import have_one_config, losses, other_differences
from tensortap.trials.diff.matching import counterparts, matches_of
from tensortap.trials.diff.measures import Tolerance
from tensortap.trials.diff.result import Change, Diff, Difference, Growth, Verdict
from tensortap.trials.diff.search import Aftermath, Found, Search
from tensortap.trials.diff.settings import changed_settings
from tensortap.trials.diff.sides import Side, pair_workers
from tensortap.trials.diff.structure import changed_model, unmatched
from tensortap.trials.trial import Trial, create_trial, no_refresh
from tensortap.trials.words import counted, listed

__all__ = ["Change", "Diff", "Difference", "Growth", "diff"]

#: By this step, another momentum or weight decay has shown in the loss.
_SETTLED = 5
_SUDDEN_GAP = 1e-3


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
    ours = _opened(a)
    theirs = None if b is None else _opened(b)

    def compare(one: Trial, other: Trial | None) -> Diff:
        one = one.with_health_record()
        other = other and other.with_health_record()
        with no_refresh([one, other or one]):
            sides = pair_workers(one, other, worker_a, worker_b)
            ignored = [*one.tensor_names(regex=ignore), *(other or one).tensor_names(regex=ignore)]
            return _compare(sides, tolerance, ignored, other is not None and worker_a is worker_b is None)

    last = compare(ours, theirs)
    if theirs is None or last.verdict != "same" or not all(map(follows_latest_attempt, (ours, theirs))):
        return last
    # A script that trains fresh models in turn has an attempt for each.
    numbers_a, numbers_b = (trial.launch_attempts for trial in (ours, theirs))
    if len(numbers_a) != len(numbers_b):
        summary = f"A trained {counted(len(numbers_a), 'model')} in turn and B {len(numbers_b)}. The last ones agree."
        return dataclasses.replace(last, verdict="different", summary=summary)
    for one, other in zip(numbers_a[:-1], numbers_b[:-1], strict=True):
        earlier = compare(_attempt(ours, one), _attempt(theirs, other))
        if earlier.verdict != "same":
            summary = f"The last models agree, but not attempt {one} of A and {other} of B. {earlier.summary}"
            return dataclasses.replace(last, verdict=earlier.verdict, summary=summary)
    return last


def _attempt(trial: Trial, number: int) -> Trial:
    return create_trial(trial.path, attempt=number, range_steps=trial.range_steps)


def _opened(trial: Trial | str | os.PathLike[str]) -> Trial:
    if not isinstance(trial, Trial):
        return create_trial(trial)
    trial.maybe_refresh()
    return trial


def _compare(sides: Sequence[tuple[Side, Side]], tolerance: Tolerance, ignored: Sequence[str], whole: bool) -> Diff:
    """`whole` tells that two trials are compared, rather than chosen workers."""
    notes: list[str] = []
    matches = [match for a, b in sides for match in matches_of(a, b, ignored, notes)]
    a, b = sides[0]
    has_modes = a.training is b.training is ModeKeys.TRAIN
    searches: list[Search] = []
    for mode in (ModeKeys.TRAIN, *(ModeKeys.EVAL, ModeKeys.PREDICT) * has_modes) if matches else ():
        searches.append(search := Search(matches, mode, tolerance))
        if search.first:
            break
    tensors = len(set().union(*(one.tensors for one in searches)))
    steps = sum(one.steps for one in searches)
    beyond = "" if tolerance.is_exact else f" beyond rtol {tolerance.rtol:g} and atol {tolerance.atol:g}"
    if found := searches[-1].first if searches else None:
        a = found.match.a
        b = found.match.b
    names = counterparts(a, b)
    only = unmatched(a, b, names, "A", notes), unmatched(b, a, set(names.values()), "B", notes)
    model = tuple(changed_model(a, b))
    counted_changes = [change for change in model if change.name not in ignored]
    others = list(other_differences(a, b, counted_changes, {*only[0], *only[1]}.difference(ignored)))
    if whole and a.trial.num_workers != b.trial.num_workers and have_one_config(a, b):
        others.append(f"A has {counted(a.trial.num_workers, 'worker')} and B has {b.trial.num_workers}.")
    lost = list(dict.fromkeys(sentence for pair in sides for sentence in losses(*pair)))
    shared = f"the {counted(tensors, 'tensor')} and {counted(steps, 'step')} that both saved"
    first = None
    growth = tuple[Growth, ...]()
    verdict: Verdict
    if found:
        aftermath = search.aftermath(found)
        first = _difference(found, search.mode)
        growth = aftermath.growth
        verdict = "different"
        summary = f"They part{beyond} {first.when}, first in {first.tensor}. {first.detail}."
        notes[:0] = _around(first, aftermath, len(sides) > 1)
        notes += [*others, *lost]
    elif not tensors:
        verdict = "incomparable"
        summary = f"Nothing in common to compare. {_why_nothing(a, b, bool(matches))}"
        notes += lost
    elif others:
        verdict = "different"
        summary = f"They differ. {' '.join(others)} They agree in {shared}."
        notes += lost
    elif lost:
        verdict = "incomparable"
        summary = f"They cannot be compared in full. {' '.join(lost)} They agree in {shared}."
    else:
        verdict = "same"
        summary = f"No difference{beyond} in {shared}."
    notes += [f"{label} is still running." for label, side in (("A", a), ("B", b)) if side.trial.status == "running"]
    settings = tuple(changed_settings(a, b, notes))
    return Diff(
        a.trial.path,
        b.trial.path,
        verdict,
        summary,
        first,
        tuple(dict.fromkeys(notes)),
        growth,
        settings,
        model,
        *only,
        tensors,
        steps,
        tolerance.rtol,
        tolerance.atol,
    )


def _difference(found: Found, mode: ModeKeys) -> Difference:
    a = found.match.a
    b = found.match.b
    step = found.step if mode is ModeKeys.TRAIN else a.train_step_before(found.step, mode)
    name = found.match.info.name
    workers = (a.worker, b.worker)
    return Difference(step, name, found.detail, found.agreed_at, mode.name.lower(), found.step, workers)


def _around(first: Difference, aftermath: Aftermath, several_workers: bool) -> Iterator[str]:
    if several_workers or len(set(first.workers)) > 1:
        yield f"A is {first.workers[0]} and B is {first.workers[1]}."
    if first.mode != "train":
        yield f"No training step differs. This is evaluation, after training step {first.step} or the start."
    if aftermath.unseen and _is_sudden(first, aftermath):
        yield (
            f"The loss was the same up to step {first.agreed_at} and then differs at once, so the likeliest cause is "
            f"the batch of step {first.step}, or that step's random numbers. Its inputs were not saved by both. To see "
            "them, record both runs with that step in save_steps."
        )
    elif aftermath.unseen:
        agreed = "" if aftermath.last_seen is None else f" They last agreed at step {aftermath.last_seen}."
        yield (
            f"The cause may lie in what comes earlier in a step and was not saved by both at step {first.mode_step}: "
            f"{listed(aftermath.unseen)}.{agreed} To see it, record both runs with that step in save_steps."
        )
    if aftermath.also:
        yield f"Also different at step {first.mode_step}: {listed(aftermath.also)}."


def _is_sudden(first: Difference, aftermath: Aftermath) -> bool:
    """Weights that drift apart show in the loss from the first updates on, or else in its last digits first."""
    gaps = [one.gaps[0] for one in aftermath.growth if one.name == "loss" and one.steps[0] == first.mode_step]
    is_next = first.mode == "train" and first.step - 1 == first.agreed_at and first.step >= _SETTLED
    return is_next and aftermath.is_batch_unseen and any(gap > _SUDDEN_GAP for gap in gaps)


def _why_nothing(a: Side, b: Side, has_matches: bool) -> str:
    for label, side in (("A", a), ("B", b)):
        if not side.tensors:
            return f"{label} has no tensors{f' of {side.worker}' if side.trial.tensor_names() else ''}."
    if has_matches:
        return "No tensor has numbers on both sides at the same step. Record both with the same config."
    return "No tensor that could be compared is on both sides."
