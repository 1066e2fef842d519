"""A leap of the loss or of the gradient norm, and the rows or the update that made it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensortap.core.format.events.data import (
    UnusualStepEvent,
)
from tensortap.trials.analysis.loss_curve import Curve, noise
from tensortap.trials.analysis.record import Record
from tensortap.trials.analysis.stored import events_of
from tensortap.trials.reader.incident import Incident
from tensortap.trials.rules import charts
from tensortap.trials.rules.builtin import base
from tensortap.trials.rules.builtin.base import rule
from tensortap.trials.rules.finding import Finding
from tensortap.trials.words import as_layer, joined, listed, number

_HISTORY = 40
_LEAST_HISTORY = 12
_MOST_CANDIDATES = 2000
#: An incident this many steps from a leap of the loss is of the same spike.
_NEAR = 3
_CLIP = "Clip the gradients' norm, or lower the learning rate."


class _Spike(NamedTuple):
    """`usual` is the level of the loss before it, and `is_severe` whether it is certain to matter."""

    step: int
    usual: float
    is_severe: bool
    incident: Incident | None = None


def _losses_of_rows(record: Record, finding: Finding) -> charts.Bars:
    facts = next((one.facts for one in record.spikes if one.step == finding.step), {})
    curve = record.curve_at(finding.step or 0)
    if "loss_of_rows" not in facts or curve is None or not _blames_rows(curve, facts):
        return {}
    return {
        f"Row{'s' * (facts['row_count'] > 1)} {listed(list(map(str, facts['rows'])), facts['row_count'])}": facts[
            "loss_of_rows"
        ],
        "The other rows": facts["loss_of_others"],
        "The batches before": facts["usual_loss"],
    }


@rule(
    base.LOSSES,
    order=170,
    explains=base.DAMAGE,
    charts=[
        charts.RunChart.LOSS_NEAR_STEP,
        charts.Measures("Loss of the batch's rows", _losses_of_rows),
        charts.RunChart.LEARNING_RATE_JUMP,
        charts.RunChart.GRADIENT_NORM_NEAR_STEP,
        charts.LOSS,
    ],
)
def loss_spike(record: Record) -> Iterator[Finding]:
    """The loss leaps far outside its own noise, or the gradient norm does."""
    for curve in record.require_curves():
        if not (spikes := _all_spikes(record, curve) if curve.has_scale else []):
            continue
        spike = next((one for one in spikes if one.is_severe), spikes[0])
        facts = spike.incident.facts if spike.incident else {}
        if facts.get("spiked") == "gradient_norm":
            what = "gradient norm", facts["usual_gradient_norm"], facts["gradient_norm"]
        else:
            what = "loss", spike.usual, facts.get("loss", curve.loss.at(spike.step))
        cause, fix = _rows(record, curve, spike) or _update(record, curve, spike)
        others = [str(other.step) for other in spikes if other is not spike]
        yield Finding(
            f"The {what[0]} spikes at step {spike.step}, from about {number(what[1])} to {number(what[2])}. {cause}"
            f"{recovery(curve, spike.step, spike.usual)}{f' It also spikes at {listed(others)}.' * bool(others)}",
            fix + " create_trial(path).incidents() has that step's batch." * _has_batch(spike),
            spike.step,
            curve.info.name,
            "warning" if spike.is_severe else "note",
        )


def recovery(curve: Curve, step: int, usual: float) -> str:
    """A sentence on whether the loss came back to its `usual` level after that step."""
    index = int(np.searchsorted(curve.loss.steps, step))
    later = curve.smooth[index:]
    margin = 2 * noise(curve.loss.values[max(index - _HISTORY, 0) : index]) + 0.05 * usual
    peak = int(later[:_LEAST_HISTORY].argmax()) if len(later) else 0
    back = peak + np.flatnonzero(later[peak:] <= usual + margin)
    if len(back):
        return f"The loss was back by step {curve.loss.steps[index + back[0]] + 1}."
    if len(later) <= _NEAR:
        return "The record ends there."
    return f"The run did not recover: the loss ends at {number(curve.end)}, and was {number(usual)} before."


def _has_batch(spike: _Spike) -> bool:
    return spike.incident is not None and "batch" not in spike.incident.missing


def _all_spikes(record: Record, curve: Curve) -> list[_Spike]:
    """Those that the curve shows, and those that were saved as incidents."""
    spikes = [_Spike(int(curve.loss.steps[index]), usual, severe) for index, usual, severe in _leaps(record, curve)]
    for incident in sorted(record.spikes, key=lambda one: "rows" not in one.facts):
        step = incident.step
        before = curve.loss.between(step - _LEAST_HISTORY, step)
        near = next((one for one in spikes if abs(one.step - step) <= _NEAR), None)
        is_own = not curve.contested or math.isclose(curve.loss.at(step), incident.facts["loss"], rel_tol=1e-3)
        if step >= curve.stop or not len(before) or not is_own or (near and near.incident):
            continue
        is_severe = bool(near and near.is_severe) or _matters(curve, incident, before.median())
        is_notable = incident.facts["spiked"] == "loss" and incident.facts["loss"] > 0.5 * curve.start
        if near or is_severe or is_notable:
            spikes = [one for one in spikes if one is not near] + [_Spike(step, before.median(), is_severe, incident)]
    return sorted(spikes, key=lambda spike: spike.step)


def _matters(curve: Curve, incident: Incident, usual: float) -> bool:
    """Once a loss is nearly gone, one hard sample makes it leap. That is no fault."""
    facts = incident.facts
    if curve.contested or not _blames_rows(curve, facts):
        return False
    rise = facts["loss"] - facts["usual_loss"]
    if facts["rows_stand_out_by"] == "size":
        return bool(
            rise > 0.25 * curve.start or facts.get("gradient_norm", 0) > 30 * facts.get("usual_gradient_norm", 0)
        )
    values = curve.loss.values
    if usual > 0.2 * curve.start:
        is_alone = rise > 3 * np.quantile(np.abs(np.diff(values)), 0.9)
    else:
        alike = values[curve.smooth < 3 * usual]
        is_alone = rise > 0.3 * curve.start and len(alike) > _HISTORY and facts["loss"] > 4 * np.quantile(alike, 0.96)
        is_alone &= facts["row_count"] > 1 or facts["loss_of_rows"] > 15 * curve.start
    return bool(is_alone and facts["loss_of_rows"] > curve.start and curve.should_fall)


def _blames_rows(curve: Curve, facts: Mapping[str, Any]) -> bool:
    """After an update that overshoots, some rows also fare worse than others, but the next batch is bad too."""
    if "rows" not in facts:
        return False
    return facts["rows_stand_out_by"] == "size" or facts["loss_of_rows"] > 15 * curve.start or not _lasts(facts)


def _lasts(facts: Mapping[str, Any]) -> bool:
    """Whether the next batch's loss is high too."""
    later = [loss - facts["usual_loss"] for _, loss in facts.get("later_losses", ())][:1]
    return any(rise > 0.25 * (facts["loss"] - facts["usual_loss"]) for rise in later)


def _rows(record: Record, curve: Curve, spike: _Spike) -> tuple[str, str] | None:
    """What made the spike and what to do, if some rows of the batch did."""
    if spike.incident is None or not _blames_rows(curve, facts := spike.incident.facts):
        return None
    plural = "s" * (facts["row_count"] > 1)
    text = f"It comes from row{plural} {_numbers(facts['rows'], facts['row_count'])} of the batch"
    text += f" on {spike.incident.worker}" * (len(record.trial.with_health_record().workers()) > 1)
    if "indices" in facts:
        text += f", which {'are' if plural else 'is'} {_numbers(facts['indices'], facts['row_count'])} in the data set"
    if "subset_positions" in facts:
        text += f" ({_numbers(facts['subset_positions'], facts['row_count'])} in its Subset)"
    reasons = ["their values are far larger than the other rows'"] * (facts["rows_stand_out_by"] == "size")
    if "loss_of_rows" in facts:
        reasons += [f"their loss is {number(facts['loss_of_rows'])}, and the others' {number(facts['loss_of_others'])}"]
    return f"{text}: {', and '.join(reasons)}. ", "Look at those samples, and mend or drop them."


def _numbers(numbers: Sequence[int], count: int) -> str:
    shown = list(map(str, numbers[:16]))
    if count > len(shown):
        return f"{', '.join(shown)} and {count - len(shown)} more"
    return joined(shown)


def _update(record: Record, curve: Curve, spike: _Spike) -> tuple[str, str]:
    """The same, where no rows stand out."""
    rates = record.learning_rate(curve).between(spike.step - 2 * _NEAR, spike.step)
    if len(rates) > 1 and rates.max() >= 2 * rates.values[0]:
        step = rates.steps[rates.values.argmax()]
        cause = f"The learning rate had risen from {number(rates.values[0])} to {number(rates.max())} at step {step}. "
        return cause, "Check the scheduler and any code that sets the rate."
    if spike.incident is None:
        return "", f"Look at that step's batch for corrupt inputs or labels. If the data is sound: {_CLIP.lower()}"
    facts = spike.incident.facts
    indices = facts.get("batch_indices", ())
    if facts.get("later_losses") and not _lasts(facts):
        which = f", of samples {_numbers(indices, len(indices))} of the data set" if indices else ""
        cause = f"The next batch was ordinary, so it comes from this batch as a whole{which}. "
        return cause, "Look at that batch for corrupt inputs or labels."
    return _first_layer(facts), f"Look at that step's batch. If the data is sound, an update overshot. {_CLIP}"


def _first_layer(facts: Mapping[str, Any]) -> str:
    """The layer whose gradient left its usual size earliest, or else most."""
    onsets = []
    for name, norms in facts.get("recent_norms", {}).items():
        usual = float(np.median(norms[: len(norms) // 2 + 1]))
        calm = [place for place, norm in enumerate(norms) if norm <= 3 * usual]
        if usual > 0 and calm[-1] + 1 < len(norms):
            onsets.append((calm[-1] + 1, -norms[calm[-1] + 1] / usual, name))
    if not onsets:
        return ""
    place, growth, name = min(onsets)
    step = facts["recent_losses"][place][0]
    return (
        f"The gradient of {as_layer(name)} moved first: at step {step} it was {number(-growth)} times its usual size. "
    )


def _leaps(record: Record, curve: Curve) -> Iterator[tuple[int, float, bool]]:
    """The index of each, the level before it, and whether it is certain to matter."""
    values = curve.loss.values
    last = -_HISTORY
    unusual = events_of(record.trial, UnusualStepEvent)
    lows = np.minimum.reduce([np.roll(values, shift) for shift in (1, 2, 3)])
    candidates = np.flatnonzero((values > 2 * lows) & (values >= 0.25 * curve.start))
    # A long noisy run has many; the highest are the ones that can be spikes.
    for index in np.sort(candidates[np.argsort(-values[candidates])[:_MOST_CANDIDATES]]).tolist():
        if index < max(_LEAST_HISTORY, last + 10) or _is_unlike_the_rest(unusual, int(curve.loss.steps[index])):
            continue
        history = values[max(index - _HISTORY, 0) : index]
        usual = float(np.median(history[-_LEAST_HISTORY:]))
        high = float(np.quantile(history, 0.9))
        if usual <= 0:
            continue
        # The noise of a loss is multiplicative, and wide for small batches. A falling trend is not noise.
        spread = max(float(np.quantile(np.abs(np.diff(np.log(history + 1e-3 * usual))), 0.8)), 0.05)
        peak = float(values[index : index + 3].max())
        surprise = np.log(peak / usual) / spread
        if values[index] < 2 * min(high, 3 * usual) or peak < 2.5 * min(high, 4 * usual) or surprise < 4:
            continue
        index += int(np.argmax(values[index : index + 3] >= np.sqrt(peak * usual)))
        later = curve.smooth[index + 1 : index + _HISTORY]
        passes = len(later) > 0 and later.min() < np.sqrt(peak * usual)
        sudden = surprise >= 8 and values[index] >= 30 * max(usual, values[index - 1])
        severe = peak >= 10 * curve.start or (passes and (peak >= 1.5 * curve.start or sudden))
        # A change of task also throws the loss back to its start, but it then has to be learnt down again.
        at_once = len(later) > 0 and later[:6].min() < 2 * usual
        severe = severe or (at_once and surprise >= 8 and peak >= max(0.8 * curve.start, 5 * usual))
        if curve.contested or curve.began_trained or usual > curve.start:
            severe = peak >= 30 * max(curve.start, usual) and sudden
        if severe or surprise >= 6:
            last = index
            yield index, usual, bool(severe)


def _is_unlike_the_rest(events: list[UnusualStepEvent], step: int) -> bool:
    """Whether the step had a short batch or another task. Only the first such steps are noted; later ones recur."""
    steps = sorted({event.step for event in events})
    if any(event.last for event in events) and step > steps[-1]:
        return bool((step - steps[-1]) % int(np.gcd.reduce(np.diff(steps))) == 0)
    return step in steps
