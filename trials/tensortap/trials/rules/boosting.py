"""The diagnosis of a boosted model. Its rules stand in for those about networks."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from tensortap.core.boosting import LEAVES
from tensortap.core.format.events.boosting import EvaluationSetEvent, TopFeaturesEvent
from tensortap.trials.analysis.record import CannotRun, Record
from tensortap.trials.boosting import Metric, evaluation_sets, facts_of, latest_importances, metrics_of
from tensortap.trials.rules import charts
from tensortap.trials.rules.builtin import BUILT_IN_RULES, base
from tensortap.trials.rules.finding import Finding, Severity
from tensortap.trials.rules.rule import need
from tensortap.trials.words import counted, number, percent

#: The rules about any job that hold for boosting too. Its memory and its rounds grow with the model, by design.
_OF_ANY_JOB = ("hang", "out_of_memory", "run_ended_badly", "nothing_captured", "incomplete_record", "slow_code")
_METRICS = need("metrics", save_interval=1)
FEWEST_ROUNDS = 5
#: While a job runs, a model has this many rounds to begin learning.
_ROUNDS_TO_BEGIN = 100
_FEWEST_ROWS = 100
#: The learning rate times the rounds, below which a model has hardly left its starting point.
_LEAST_PROGRESS = 0.02
_HELD_OUT_NAMES = re.compile(r"d?(val|valid|validation|eval|test|dev|holdout)", re.IGNORECASE)
_NO_METRIC = "The model has no evaluation set, so it reports no metric. Give it one."
_NO_SET = "The model has no evaluation set besides the training set. Give it one."


def _gains(record: Record, finding: Finding) -> charts.Bars:
    return dict(list(latest_importances(record, "total_gain").items())[:8])


def _shared_rows(record: Record, finding: Finding) -> charts.Bars:
    sets = sorted(evaluation_sets(record), key=lambda one: one.name != finding.where)
    return {one.name: 1.0 if one.is_training else one.shared for one in sets}


GAINS = charts.Measures("Share of the gain", _gains, "share"), charts.LOSS
_SHARED_ROWS = charts.Measures("Rows that are in the training set", _shared_rows, "share"), charts.LOSS
rule = partial(base.rule, base.LOSSES, _METRICS, family="the metrics", applies_to="phase", charts=charts.METRIC)


def _judged(metrics: list[Metric]) -> list[Metric]:
    """The metrics that suit the objective, and have a finite value and a known direction."""
    if not metrics:
        raise CannotRun(_NO_METRIC)
    sound = [one for one in metrics if one.info.layer_type not in one.data.of_raw_scores]
    if not sound:
        raise CannotRun(f"{metrics[0].name} expects probabilities, and the objective gives raw scores. Add auc.")
    judged = [one for one in sound if one.is_higher_better is not None and np.isfinite(one.samples.values).any()]
    if not judged:
        raise CannotRun(f"{sound[0].name} has no value, or its name does not tell whether higher is better.")
    return judged


@rule(order=10, family=base.DATA, charts=GAINS)
def feature_leaks_target(record: Record) -> Iterator[Finding]:
    """One feature alone gives the target away."""
    events = record.all_events(TopFeaturesEvent)
    if not events:
        yield from _leak_by_importance(record)
        return
    event = max(events, key=lambda one: one.step or 0)
    if not event.explained:
        raise CannotRun("The model has too few features for one to stand out.")
    name = max(event.explained, key=event.explained.__getitem__)
    explained = event.explained[name]
    runner_up = max((value for other, value in event.explained.items() if other != name), default=0)
    # Honest features of an easy task, such as the measures of a flower, are all strong together.
    stands_alone = runner_up < 0.5 and event.gains[name] >= 0.75 and explained >= (0.75 if event.has_classes else 0.9)
    # An honest measurement may all but separate the classes. It is seldom a near copy of the label.
    is_plain = explained >= 0.985 or (stands_alone and (explained >= 0.975 or name in event.like_labels))
    # In a smooth time series, the last known value of the target is as telling, and is fair to use.
    is_like_a_lag = event.explained_by_order > 0.9 and 1 - explained > 0.25 * (1 - event.explained_by_order)
    if event.rows >= _FEWEST_ROWS and (is_plain or stands_alone):
        yield _leak(
            name,
            f"alone explains {math.floor(1000 * explained) / 10:g}% of the target's variation in "
            f"{event.rows:,} training rows, and has {percent(event.gains[name])} of the trees' gain",
            "warning" if is_plain and not is_like_a_lag else "note",
        )


def _leak_by_importance(record: Record) -> Iterator[Finding]:
    """Without the rows, the evidence is that one feature has nearly all the gain, and a loss has all but vanished."""
    gains = latest_importances(record, "total_gain")
    if not gains:
        raise CannotRun("The trial has no feature importance: it was not saved, or no tree has a split.")
    name, share = next(iter(gains.items()))
    if share < 0.98:
        return
    for one in _judged(metrics_of(record)):
        if one.is_higher_better is False and one.best <= 0.05 * one.samples.values[0]:
            yield _leak(name, f"has {percent(share)} of the trees' gain, and {one.course}", "warning")
            return


def _leak(name: str, evidence: str, severity: Severity) -> Finding:
    return Finding(
        f"The feature {name} {'probably leaks' if severity == 'warning' else 'may leak'} the target: it {evidence}.",
        f"Check that {name} is known when a prediction is needed, and is not derived from the label. If not, drop it.",
        where=name,
        severity=severity,
    )


@rule(order=20, family=base.DATA, charts=_SHARED_ROWS)
def rows_in_both_sets(record: Record) -> Iterator[Finding]:
    """Rows of an evaluation set are in the training set too."""
    sets = evaluation_sets(record)
    if not sets:
        raise CannotRun("No evaluation set was seen. It needs one, and automatic capture.")
    fix = "Drop repeated rows, split the data before resampling it, and train on the training part alone."
    held_out = [one for one in sets if not one.is_training]
    misnamed = [one for one in sets if one.is_training and _HELD_OUT_NAMES.fullmatch(one.name)]
    if misnamed or not held_out:
        name = (misnamed or sets)[-1].name
        yield Finding(
            f"All rows of the evaluation set {name} are in the training set too, so its metrics do not tell how the "
            "model does on new data.",
            "Evaluate on rows that the model is not trained on.",
            where=name,
            severity="warning" if misnamed or facts_of(record).stops_early else "note",
        )
    for one in held_out:
        if severity := _overlap_severity(one):
            yield Finding(
                f"About {percent(one.shared)} of the {one.rows:,} rows of the evaluation set {one.name} are in the "
                "training set too, with the same features and label. Its metrics look better than they are.",
                fix,
                where=one.name,
                severity=severity,
            )
    if held_out and all(math.isnan(one.shared) for one in held_out):
        raise CannotRun("The rows could not be seen: they came from a file, or were binned before recording began.")


def _overlap_severity(data: EvaluationSetEvent) -> Severity | None:
    """With few different rows, some are the same by chance: about as many as repeat within the training set."""
    if not data.shared >= max(0.01, 5 / max(data.rows, 1)):
        return None
    chance = 1.5 * data.repeated + 3 * math.sqrt(data.repeated / data.rows)
    if data.shared >= chance + 0.02 or (data.is_continuous and data.shared >= 0.05):
        return "warning"
    return "note" if data.is_continuous else None


@rule(order=30, explains={"trees_learn_nothing", "trees_overfit"})
def boosting_diverges(record: Record) -> Iterator[Finding]:
    """A metric is not finite, or a loss grows far beyond where it began."""
    metrics = metrics_of(record)
    if not metrics:
        raise CannotRun(_NO_METRIC)
    for one in metrics:
        if not math.isfinite(one.last):
            first = int(np.flatnonzero(np.isfinite(one.samples.values)).max(initial=-1)) + 1
            fix = "Check that the labels suit the objective and the metric, and that the set has every class."
            step = int(one.samples.steps[first])
            yield Finding(
                f"{one.name} is {one.last} from round {step}.",
                "Lower the learning rate, or set max_delta_step." if first else fix,
                step,
                one.name,
                "error",
            )
            return
    for one in metrics:
        growth = 100 if facts_of(record).is_reweighted else 2 if one.data.is_training else 20
        limit = growth * np.fmax(one.samples.values[0], one.baseline)
        if one.is_higher_better is False and not one.is_error_rate and one.last > limit > 0:
            fix = "Lower the learning rate. With an objective of your own, check the sign of its gradient."
            yield Finding(f"Training diverges: {one.course}.", fix, int(one.samples.steps[one.best_row]), one.name)
            return


def _has_learnt(metric: Metric, is_reweighted: bool) -> bool | None:
    """Whether the best round beats a constant by more than luck would. None if this metric cannot tell."""
    rows = metric.data.rows or 1000
    baseline = metric.baseline
    # On a handful of rows, a good model may well gain little, so only no gain at all speaks against it.
    scale = 1.0 if rows >= _FEWEST_ROWS else 0.1
    if metric.is_higher_better:
        luck = min(0.01 + 0.9 / math.sqrt(_rows_of_rarest(metric)), 0.25)
        return _beats_luck(metric.best - baseline, luck, 0.1 * scale)
    if metric.is_error_rate:
        has_learnt = _beats_luck(baseline - metric.best, 0.005 + 1.5 / math.sqrt(rows), 0.08 * scale)
        return has_learnt if baseline > 0.25 and not is_reweighted else has_learnt or None
    luck = min(0.005 + 6 / rows, 0.1)
    if math.isnan(baseline):
        # The first round may have done all that there is to do.
        first = metric.samples.values[0]
        is_still = np.ptp(metric.samples.values) < luck * abs(first) and not metric.data.is_training
        return bool(metric.best < first - luck * abs(first)) or (False if is_still else None)
    has_learnt = _beats_luck(baseline - metric.best, luck * baseline, 0.03 * scale * baseline)
    return has_learnt or None if is_reweighted else has_learnt


def _beats_luck(gain: float, luck: float, worthwhile: float) -> bool | None:
    """None if the gain is not known, or if the set is so small that luck may give a gain that is worthwhile."""
    if gain > luck:
        return True
    return False if gain <= worthwhile else None


def _rows_of_rarest(metric: Metric) -> float:
    return (metric.data.rows or 1000) * (0.5 if math.isnan(metric.data.rarest) else metric.data.rarest)


@rule(order=40, explains={"trees_overfit"})
def trees_learn_nothing(record: Record) -> Iterator[Finding]:
    """At its best, the model is no better than one that ignores its inputs."""
    if record.stop < (_ROUNDS_TO_BEGIN if record.is_live else FEWEST_ROUNDS):
        raise CannotRun(f"{counted(record.stop, 'round')} are too few to tell.")
    leaves = record.scalars(LEAVES).values if record.trial.has_tensor(LEAVES) else np.empty(0)
    if len(leaves) and leaves.max() <= 1 and not facts_of(record).earlier_rounds:
        yield Finding(
            f"The model learns nothing: no sampled tree of {record.stop:,} rounds has a split.",
            "Check that the labels and the features vary. Then lower what a split needs: gamma and min_child_weight in "
            "XGBoost, min_gain_to_split and min_data_in_leaf in LightGBM.",
            0,
            LEAVES,
        )
        return
    if not metrics_of(record) and (finding := _hardly_moves(record)):
        yield finding
        return
    metrics = _judged(metrics_of(record))
    is_reweighted = facts_of(record).is_reweighted
    judged = [one for one in metrics if not one.data.is_training] or metrics
    verdicts = [_has_learnt(one, is_reweighted) for one in judged]
    if any(verdicts):
        return
    if False not in verdicts:
        raise CannotRun(
            f"{judged[0].name} does not show whether the model beats a constant. Evaluate on more rows, or add a "
            "metric such as auc or rmse."
        )
    one = judged[verdicts.index(False)]
    against = f"{number(one.baseline)} for a model that ignores its inputs"
    against = f"{number(one.samples.values[0])} after the first round" if math.isnan(one.baseline) else against
    message = f"The model learns nothing: {one.name} is {number(one.best)} at best, against {against}."
    fitted = next((each for each in metrics if each.data.is_training and _has_learnt(each, is_reweighted)), None)
    if fitted is not None:
        message += f" It only overfits the training rows, where {fitted.course}."
    is_slow = fitted is None and one.best_row == len(one.samples) - 1
    fix = "Check that each label belongs to its row, after any shuffle or join, and that the features bear on it."
    yield Finding(message, "It is still improving, slowly. Raise the learning rate." if is_slow else fix, 0, one.name)


def _hardly_moves(record: Record) -> Finding | None:
    """With no metric to judge by, the settings alone may show that the trees add next to nothing."""
    settings = record.trial.metadata.get("trainer", {})
    rate = settings.get("eta", settings.get("learning_rate"))
    if record.is_live or facts_of(record).earlier_rounds or not isinstance(rate, int | float):
        return None
    if rate * record.stop >= _LEAST_PROGRESS:
        return None
    message = f"The model learns nothing: {record.stop:,} rounds at a learning rate of {rate:g} hardly move it."
    return Finding(message, "Raise the learning rate. 0.05 to 0.3 is usual.", 0, "learning_rate")


def _on_training_set(metric: Metric, metrics: list[Metric]) -> Metric | None:
    name = metric.info.layer_type
    return next((one for one in metrics if one.data.is_training and one.info.layer_type == name), None)


def _with_direction(metric: Metric, metrics: list[Metric]) -> Metric:
    """Where a metric's name does not tell which way is better, the way that it goes on the training set does."""
    name = metric.info.layer_type
    trained = _on_training_set(metric, metrics)
    if metric.is_higher_better is not None or trained is None:
        return metric
    return replace(metric, data=replace(metric.data, higher_is_better={name: trained.last > trained.samples.values[0]}))


@rule(order=50)
def trees_overfit(record: Record) -> Iterator[Finding]:
    """A held-out metric has got clearly worse since its best round, or stands still while training's vanishes."""
    metrics = metrics_of(record)
    judged = _judged([_with_direction(one, metrics) for one in metrics])
    held_out = [one for one in judged if not one.data.is_training]
    if not held_out:
        raise CannotRun(_NO_SET)
    facts = facts_of(record)
    sets = evaluation_sets(record)
    # XGBoost's early stopping watches the last set alone.
    if facts.stops_early and not (facts.library == "xgboost" and sets and sets[-1].is_training):
        return
    telling = [one for one in held_out if not facts.is_reweighted or _has_learnt(one, True)]
    if not telling:
        raise CannotRun(f"Training weights the classes, rows or errors, and {held_out[0].name} does not.")
    one = telling[0]
    if not (severity := _overfit_severity(one)):
        yield from _memorised(one, metrics, facts.earlier_rounds)
        return
    step = int(one.samples.steps[one.best_row])
    best_round = facts.earlier_rounds + step
    training = next((each for each in metrics if each.data.is_training), None)
    meanwhile = ""
    if training is not None:
        meanwhile = f", while {training.name} went from {number(training.samples.at(step))} to {number(training.last)}"
    best = "the best round" if len(one.samples) > one.samples.steps[-1] else "the best round that was saved"
    yield Finding(
        f"The model overfits after round {best_round}, {best} (counted from 0). From there {one.name} went "
        f"from {number(one.best)} to {number(one.last)} at round {facts.earlier_rounds + one.samples.steps[-1]}"
        f"{meanwhile}.",
        f"Use early stopping, or train {counted(best_round + 1, 'round')}. Smaller trees, a lower learning rate and "
        "subsampling put the best round later.",
        step,
        one.name,
        severity,
    )


def _memorised(held_out: Metric, metrics: list[Metric], earlier_rounds: int) -> Iterator[Finding]:
    """Trees that have no error left to fit stop changing, so the held-out loss levels off and never turns up."""
    training = _on_training_set(held_out, metrics)
    if training is None or held_out.is_higher_better or held_out.is_error_rate:
        return
    values = held_out.samples.values
    has_vanished = 0 <= training.last < 0.02 * held_out.last
    is_high = held_out.last >= 0.3 * np.fmax(values[0], held_out.baseline)
    step = int(held_out.samples.steps[np.argmax(values <= 1.01 * held_out.best)])
    if has_vanished and is_high and 2 * step < held_out.samples.steps[-1]:
        yield Finding(
            f"The model has memorised the training rows: {training.course}, while {held_out.course}, and gained "
            f"under 1% after round {earlier_rounds + step}.",
            "Use smaller trees, more rows in a leaf, a lower learning rate and early stopping.",
            step,
            held_out.name,
            "warning" if (held_out.data.rows or _FEWEST_ROWS) >= _FEWEST_ROWS else "note",
        )


def _overfit_severity(metric: Metric) -> Severity | None:
    """The loss since the best round must matter beside what is left to gain, and beside what training has gained."""
    steps = metric.samples.steps
    if steps[-1] - steps[metric.best_row] < FEWEST_ROUNDS:
        return None
    values = metric.samples.values
    lost = min(abs(metric.last - metric.best), abs(float(np.median(values[-5:])) - metric.best))
    gained = abs((values[0] if math.isnan(metric.baseline) else metric.baseline) - metric.best)
    left = abs(1 - metric.best) if metric.is_higher_better and 0 <= metric.best <= 1 else abs(metric.best)
    rows = metric.data.rows or 1000
    is_auc = metric.info.layer_type == "auc"
    luck = 0.6 * math.sqrt(left / _rows_of_rarest(metric)) if is_auc else 1.5 * math.sqrt(left / rows)
    if (metric.is_higher_better or metric.is_error_rate) and lost < luck:
        return None  # a few rows have changed sides
    # A classifier's log loss creeps up as it grows sure of itself. Other metrics move less.
    least = 0.1 if re.search("logloss|entropy", metric.info.layer_type) else 0.04
    size = lost / (least * max(left, gained, 1e-300))
    if size >= 1 and rows >= _FEWEST_ROWS:
        return "warning"
    return "note" if size >= 0.5 else None


TREE_RULES = (feature_leaks_target, rows_in_both_sets, boosting_diverges, trees_learn_nothing, trees_overfit)
#: All that `diagnose` runs on a boosted model, from causes to symptoms.
BOOSTING_RULES = (*TREE_RULES, *(one for one in BUILT_IN_RULES if one.name in _OF_ANY_JOB))
