"""A job that has stopped getting on, and ranks that call different collectives."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence

from tensortap.core.format.markers import LOST_AFTER_SECONDS
from tensortap.trials.analysis.record import CannotRun, Record
from tensortap.trials.profile.places import Place
from tensortap.trials.profile.standing import Standing, Standings
from tensortap.trials.profile.timing import timings_of, why_no_profile
from tensortap.trials.reader.snapshot import WorkerState
from tensortap.trials.rules.builtin import base
from tensortap.trials.rules.builtin.base import rule
from tensortap.trials.rules.finding import Finding
from tensortap.trials.words import counted, duration, joined, listed

#: A stall is no hang until it has lasted this many times a pause at the same line, or this many usual steps.
_EARLIER_PAUSES = 3
_USUAL_STEPS = 10
#: A rank that has run no model has not begun to record. It may be downloading for all.
_UNSEEN_RANK_SECONDS = 600
_MOST_OTHERS = 3
_MISMATCH_FIX = (
    "Every rank must call the same collectives in the same order. Take the call out of code that only some ranks run, "
    "and give all ranks equally many batches."
)


def _standings(record: Record) -> Standings:
    options = record.trial.metadata.get("options", {})
    if record.trial.workers() and not options.get("profile"):
        raise CannotRun(why_no_profile(record.trial))
    return Standings(record.trial)


@rule(order=272, family=base.SPEED, charts=[], explains={"collectives_differ", "run_ended_badly", "nothing_captured"})
def hang(record: Record) -> Iterator[Finding]:
    """No step has ended for far longer than usual, and no evaluation, checkpoint, compilation or download is why."""
    standings = _standings(record)
    ranks = [state for state in standings.states if state.size > 1]
    groups = [[state] for state in standings.states if state.size <= 1] + [ranks] * bool(ranks)
    found = (_hang(record, standings, group) for group in groups if record.trial.status != "completed")
    if finding := next(filter(None, found), None):
        yield finding
    elif pauses := [one for one in standings.pauses if not (one.is_at_long_work or one.may_wait_for_peers)]:
        longest = max(pauses, key=lambda one: one.seconds)
        yield Finding(
            f"The job stood still {counted(len(pauses), 'time')}, and went on. The longest was "
            f"{duration(longest.seconds)}, in {longest.place}.",
            step=longest.stall.step if longest.stall else None,
            where=str(longest.place.frame),
            severity="note",
        )


def _hang(record: Record, standings: Standings, group: Sequence[WorkerState]) -> Finding | None:
    stalled = [one for state in group if (one := standings.by_worker.get(state.name)) and one.is_stalled]
    gone = [state for state in group if state.name not in {one.state.name for one in stalled}]
    if not stalled or any(one.is_at_long_work for one in stalled):
        return None
    if any(state.ending is None and time.time() - state.seen < LOST_AFTER_SECONDS for state in gone):
        return None  # that rank is getting on, and the others may be waiting for it
    seconds = max(one.seconds for one in stalled)
    usual = _usual_step(record, stalled)
    unseen = sorted(set(range(group[0].size)) - {state.rank for state in group}) if group[0].size > 1 else []
    least = max(_EARLIER_PAUSES * min(map(standings.longest_pause_at, stalled)), _USUAL_STEPS * usual)
    if seconds < least or (unseen and seconds < _UNSEEN_RANK_SECONDS and all(o.may_wait_for_peers for o in stalled)):
        return None

    # A worker whose GIL is held cannot write its last steps.
    up_to_date = [one for one in stalled if not one.holds_gil or one.state.ending is not None]
    step = min(one.state.steps for one in up_to_date or stalled)
    rhythm = "" if math.isnan(usual) else f", where one takes {duration(usual)}"
    verb = "hangs" if record.is_live else "hung"
    later = "" if up_to_date else " or soon after"
    message = f"The job {verb} at step {step}{later}: no step ended for {duration(seconds)}{rhythm}."
    odd = _odd_one(stalled)
    is_mismatch = len(group) > 1 and all(one.may_wait_for_peers for one in stalled)
    if group[0].size > 1:
        absent = [f"rank {state.rank} {_how_it_went(state)}" for state in gone]
        absent += [f"{_ranks(unseen)} never ran a model"] * bool(unseen)
        sentence = joined([*absent, *_by_place(stalled, odd)])
        message += f" {sentence[0].upper()}{sentence[1:]}."
        where = f"rank {gone[0].rank}" if gone and is_mismatch else f"rank {odd.state.rank}, {odd.place.frame}"
    else:
        message += f" It is in {odd.place}."
        where = str(odd.place.frame)
    details, blamed = _details(odd)
    fix = "Look at what that line waits for, and give the wait a timeout."
    fix = "Look for a loop there that never ends." if odd.is_busy or odd.holds_gil else fix
    is_sure = is_mismatch or not (odd.is_busy or odd.holds_gil)
    return Finding(
        f"{message}{details}",
        _MISMATCH_FIX if is_mismatch else fix,
        step,
        str(blamed.frame) if blamed and len(group) == 1 else where,
        "error" if is_sure else "warning",
    )


def _usual_step(record: Record, stalled: Sequence[Standing]) -> float:
    if reported := [one.stall.usual for one in stalled if one.stall]:
        return max(reported)
    lately = [timing.part(0.8, 1) for timing in timings_of(record.trial)]
    return max((one.per_step(one.seconds) for one in lately if one.steps), default=math.nan)


def _how_it_went(state: WorkerState) -> str:
    status = (state.ending or {}).get("status")
    how = {"completed": "has ended", None: "has gone silent"}.get(status, f"has {status}")
    return f"{how} after {counted(state.steps, 'step')}"


def _odd_one(standings: Sequence[Standing]) -> Standing:
    """The rank that the others wait for: one that waits for none, or else the one at the rarest place."""

    def ordinariness(one: Standing) -> tuple[bool, int, bool, int]:
        alike = sum(other.place.frame == one.place.frame for other in standings)
        return one.may_wait_for_peers, alike, not one.collective, one.state.rank

    return min(standings, key=ordinariness)


def _ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {listed(list(map(str, ranks)))}"


def _by_place(standings: Sequence[Standing], first: Standing, verbs: tuple[str, str] = ("is", "are")) -> list[str]:
    groups: dict[tuple[object, ...], list[Standing]] = {}
    for one in sorted(standings, key=lambda one: one is not first):
        groups.setdefault((one.place.frame, one.collective, one.stall and one.stall.last_collective), []).append(one)
    parts = []
    for alike in groups.values():
        one = alike[0]
        call = one.collective or "backward" * one.may_wait_for_peers
        where = f"{call} at {one.place.frame.place}" if call else str(one.place)
        caller = f", in {one.place.frame.function}" * bool(call and one.place.frame.function != "<module>")
        last = f" (last collective: {one.stall.last_collective})" if one.stall and one.stall.last_collective else ""
        ranks = _ranks(sorted(other.state.rank for other in alike))
        parts.append(f"{ranks} {verbs[len(alike) > 1]} in {where}{caller}{last}")
    return parts


def _details(standing: Standing) -> tuple[str, Place | None]:
    """Sentences on what the worker's process does, and the place of a loader that holds it up."""
    if (stall := standing.stall) is None:
        return " That call holds the GIL, so no other thread of the process can run.", None
    if standing.may_wait_for_peers:
        return "", None
    others = [(other["source"], Place.of(other["frames"], other["inside"])) for other in stall.others]
    names = {"loader": "A process of its data loader", "thread": "Another thread"}
    text = " It keeps a core busy." if standing.is_busy else " It uses no CPU."
    text += "".join(f" {names[source]} is in {place}." for source, place in others[:_MOST_OTHERS])
    return text, next((place for source, place in others if source == "loader" and "data" in standing.activities), None)


@rule(order=274, family=base.SPEED, charts=[], applies_to="job", explains={"run_ended_badly"})
def collectives_differ(record: Record) -> Iterator[Finding]:
    """The job failed with its ranks in different collectives."""
    standings = _standings(record)
    ranks = [state for state in standings.states if state.size > 1]
    known = [one for state in ranks if (one := standings.by_worker.get(state.name))]
    ended = [state for state in ranks if (state.ending or {}).get("status") == "completed"]
    is_whole = bool(known) and len(known) + len(ended) == ranks[0].size
    if record.trial.status not in ("failed", "lost") or not is_whole:
        return
    if not all(one.may_wait_for_peers for one in known) or len({one.place.frame for one in known}) + len(ended) < 2:
        return
    odd = _odd_one(known)
    parts = [f"rank {state.rank} had ended after {counted(state.steps, 'step')}" for state in ended]
    parts += _by_place(known, odd, ("was", "were"))
    alone = f" Only rank {odd.state.rank} called that {odd.collective}." * bool(odd.collective and not ended)
    is_alone = sum(one.place.frame == odd.place.frame for one in known) == 1
    yield Finding(
        f"The ranks did not call the same collective: {joined(parts)}.{alone * is_alone}",
        _MISMATCH_FIX,
        max(state.steps for state in ranks),
        f"rank {ended[0].rank}" if ended else f"rank {odd.state.rank}, {odd.place.frame}",
        "error",
    )
