"""What a verdict cannot be trusted without: that something was captured, and that the run ended well."""

from __future__ import annotations

from collections.abc import Iterator

from tensortap.core.format.events.incidents import CRASH
from tensortap.core.peers import is_lost_peer
from tensortap.trials.analysis.record import CannotRun, Record
from tensortap.trials.facts import shown_reason
from tensortap.trials.profile.standing import Standings
from tensortap.trials.reader.incident import Incident
from tensortap.trials.reader.snapshot import WorkerState
from tensortap.trials.rules.builtin.base import rule
from tensortap.trials.rules.finding import Finding
from tensortap.trials.words import as_layer, counted, listed

_MOST_GAPS = 6
_MOST_LINES = 5
_LONGEST_LINE = 200


@rule(order=290, charts=[], applies_to="job")
def nothing_captured(record: Record) -> Iterator[Finding]:
    """The trial is empty, or has no training step."""
    so_far = " so far" * record.is_live
    if record.trial.incidents():
        return
    if not record.tensors:
        yield Finding(
            " ".join([f"Nothing captured{so_far}.", *dict.fromkeys(gap.reason for gap in record.trial.gaps)]),
            "Run a script that trains a model with a supported framework, in a Python 3.10+ that has NumPy.",
            severity="warning" if record.is_live else "error",
        )
    elif not record.stop:
        yield Finding(
            f"No training step was captured{so_far}, only {counted(record.trial.step_count(), 'step')} of "
            "evaluation, so there is no training to diagnose.",
            "If the script should train, check that it calls backward() and the optimizer's step().",
            severity="note",
        )


@rule(order=280, applies_to="job")
def run_ended_badly(record: Record) -> Iterator[Finding]:
    """The script failed, was stopped, or vanished."""
    status = record.trial.status
    steps = record.trial.step_count(record.mode)
    if status == "completed" and record.trial.status_reason:
        raise CannotRun(shown_reason(record.trial))
    if status not in ("failed", "lost", "stopped"):
        return
    standings = Standings(record.trial)
    first = _first_to_fail(standings)
    crashes = [one for one in record.trial.incidents() if one.kind == CRASH and first in (None, one.worker)]
    if status == "failed" and crashes:
        yield _crash(record, crashes[0])
        return
    verb = "failed" if status == "failed" else f"was {status}"
    standing = standings.by_worker.get(first or "") if status != "stopped" else None
    at_least = "at least " * bool(standing and standing.signal)  # its last seconds were not written
    parts = [f"The run {verb} after {at_least}{counted(steps, 'training step')}."]
    reason = shown_reason(record.trial)
    if not (first and is_lost_peer(reason)):
        parts.append(reason)
    several = len(standings.states) > 1
    if standing and (several or standing.signal):
        how = f"died of {standing.signal}" if standing.signal else "failed"
        how += f" in {standing.place}" * any(standing.place)
        parts.append(f"{f'{first} was the first: it' if several else 'It'} {how}.")
    elif first and several and status != "stopped":
        parts.append(f"{first} failed first.")
    yield Finding(
        " ".join(filter(None, (*parts, _last_words(record)))),
        "" if status == "stopped" else f"{_where_output_is(record)} The other findings cover the steps before that.",
        steps,
        str(standing.place.frame) if standing and any(standing.place) else "",
        "note" if status == "stopped" else "error",
    )


def _first_to_fail(standings: Standings) -> str | None:
    """The worker that died of a signal, or else the first that failed by itself. Others only lose it as a peer."""
    states = standings.states
    died = [name for name, one in standings.by_worker.items() if one.signal]
    failed = sorted((one for one in states if (one.ending or {}).get("status") == "failed"), key=_end_time)
    by_itself = [one.name for one in failed if not is_lost_peer(str((one.ending or {}).get("reason")))]
    vanished = [one.name for one in states if one.ending is None]
    return next(iter([*died, *by_itself, *vanished[: len(vanished) == 1]]), None)


def _end_time(state: WorkerState) -> float:
    return float((state.ending or {})["time"])


def _last_words(record: Record) -> str:
    """The last lines that the job printed, up to its traceback."""
    printed = record.trial.last_output.partition("Traceback (most recent call last)")[0]
    lines = [line.strip() for line in printed.splitlines() if line.strip() and not line.startswith("tensortap:")]
    lines = [line if len(line) < _LONGEST_LINE else f"...{line[-_LONGEST_LINE:]}" for line in lines[-_MOST_LINES:]]
    return f"Its last output: {' | '.join(lines)}" if lines else ""


def _where_output_is(record: Record) -> str:
    if record.trial.last_output:
        return "create_trial(path).last_output has the end of its output, with any traceback."
    return "See the script's output."


def _crash(record: Record, incident: Incident) -> Finding:
    facts = incident.facts
    place = f"{as_layer(incident.layer)} ({incident.layer_type})" if incident.layer else facts.get("function", "")
    stage = {"loss": "the loss", "update": "the update"}.get(incident.stage, f"the {incident.stage} pass")
    when = "in an evaluation before" if facts.get("in_evaluation") else "at"
    message = f"The run failed {when} step {incident.step}, in {stage}{f', in {place}' * bool(place)}"
    message += f", at {facts['line']}." if facts.get("line") else "."
    devices = facts.get("devices", ())
    given = [
        f"{tuple(shape)} {dtype}{f' on {devices[number]}' if len(set(devices)) > 1 else ''}"
        for number, (shape, dtype) in enumerate(zip(facts.get("shapes", ()), facts.get("dtypes", ()), strict=False))
    ]
    if given:
        weight = f", and its weight has shape {tuple(facts['weight_shape'])}" if "weight_shape" in facts else ""
        message += f" It was given {' and '.join(given)}{weight}."
    if indices := facts.get("batch_indices"):
        message += f" The batch is samples {listed(list(map(str, indices)))} of the data set."
    saved = " create_trial(path).incidents()[-1] has that step's batch." * ("batch" not in incident.missing)
    return Finding(
        " ".join(filter(None, (message, shown_reason(record.trial), _last_words(record)))),
        f"{_where_output_is(record)}{saved}",
        incident.step,
        incident.layer or place,
        "error",
    )


@rule(order=300, charts=[])
def incomplete_record(record: Record) -> Iterator[Finding]:
    """Something was not captured, so a fault in it could not be found."""
    gaps = list(dict.fromkeys(f"{gap.what}: {gap.reason}" for gap in record.trial.gaps))
    if gaps and record.tensors:
        more = [f"And {len(gaps) - _MOST_GAPS} more."] * (len(gaps) > _MOST_GAPS)
        yield Finding(
            " ".join(["Some things were not captured, and so not checked.", *gaps[:_MOST_GAPS], *more]),
            step=min((gap.step for gap in record.trial.gaps if gap.step is not None), default=None),
            severity="note",
        )
