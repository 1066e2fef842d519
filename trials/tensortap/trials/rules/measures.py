"""Pictures for findings that come from events and not from a series: the measured numbers that the rule judged."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Literal, TypeVar

from tensortap.core.format.events.base import AnyEvent
from tensortap.core.format.events.data import (
    EvaluationSketchEvent,
    FixedOrderEvent,
    InputSketchEvent,
    LabelSketchEvent,
    SameEmbeddingEvent,
    SketchEvent,
    TargetSketchEvent,
    TokenSketchEvent,
)
from tensortap.core.format.events.loop import (
    ClippingEvent,
    LoadEvent,
    OutsideChangeEvent,
    ResumeEvent,
    ScaledUpdateEvent,
    SchedulerEvent,
    WipedGradientsEvent,
)
from tensortap.core.format.events.wiring import (
    ConstantTermEvent,
    LooksAheadEvent,
    MixedSamplesEvent,
    RandomEvaluationEvent,
)
from tensortap.core.kinds import GRADIENT_NORM, Kind
from tensortap.trials.analysis.record import Record
from tensortap.trials.rules.charts import Bars, Cells, Diagram, Measures
from tensortap.trials.rules.finding import Finding

Shown = TypeVar("Shown", Bars, Cells)
Drawing = Callable[[Record, AnyEvent], Shown]
_POSITIONS = 6


def _of_event(
    kind: type[AnyEvent], draw: Drawing[AnyEvent, Shown], worst: Callable[[AnyEvent], float] = lambda event: 0
) -> Callable[[Record, Finding], Shown]:
    """Draws the event at the finding's step and place. Of several, it takes the `worst`, and then the latest."""

    def drawn(record: Record, finding: Finding) -> Shown:
        def fit(event: AnyEvent) -> tuple[bool, int, float]:
            places = sum(bool(member) and member == finding.where for member in vars(event).values())
            return event.step == finding.step, places, worst(event) if worst(event) >= 0 else 0

        events = record.events(kind) if record.probes_for(kind) else record.all_events(kind)
        until = max((event.until for event in events if isinstance(event, SketchEvent)), default=0)
        events = [event for event in events if not isinstance(event, SketchEvent) or event.until == until]
        return draw(record, max(reversed(events), key=fit)) if events else {}

    return drawn


def _bars(
    title: str,
    kind: type[AnyEvent],
    draw: Callable[[AnyEvent], Bars],
    scale: Literal["linear", "share"] = "linear",
    worst: Callable[[AnyEvent], float] = lambda event: 0,
) -> Measures:
    return Measures(title, _of_event(kind, lambda record, event: draw(event), worst), scale)


# The data.
REPEATED_BATCHES = _bars(
    "Sampled batches",
    InputSketchEvent,
    lambda seen: {"Given before in the epoch": seen.repeated_batches, "New": 1 - seen.repeated_batches},
    "share",
)
DISTINCT_ROWS = _bars(
    "Sampled rows",
    InputSketchEvent,
    lambda seen: {"Different rows": seen.distinct, "Different indices": seen.indices or math.nan, "All": seen.rows},
)
PURE_BATCHES = _bars(
    "Classes in the sampled batches",
    LabelSketchEvent,
    lambda seen: {"Batches of a single class": seen.pure_batches, "Rows of the commonest class": seen.majority},
    "share",
)
EPOCH_ORDERS = _bars(
    "Order of the data", FixedOrderEvent, lambda seen: {"Different beginnings": 1, "Epochs": seen.epochs}
)

# The labels.
IGNORED_LABELS = _bars(
    "Sampled labels",
    TargetSketchEvent,
    lambda seen: {"Ignored": seen.ignored, "Counted": 1 - seen.ignored, "Rows with none counted": seen.empty_rows},
    "share",
)
LABEL_RANGE = _bars(
    "Range of the labels",
    TargetSketchEvent,
    lambda seen: {"Labels": (seen.low, seen.high), "Classes that the model scores": (0, max(seen.outputs - 1, 1))},
)
TARGET_RANGE = _bars(
    "Range of the targets",
    TargetSketchEvent,
    lambda seen: {"Targets": (seen.low, seen.high), "Sum of a row": seen.row_sum, "What the loss expects": (0, 1)},
)
CONFLICTING_LABELS = _bars(
    "Rows that came again",
    LabelSketchEvent,
    lambda seen: {"With another label": seen.conflicts, "With the same": 1 - seen.conflicts} if seen.conflicts else {},
    "share",
)


def _correlations(record: Record, seen: LabelSketchEvent) -> Bars:
    later = record.sketch(EvaluationSketchEvent, seen.model)
    return {
        f"Column {seen.feature}": seen.correlation,
        "The next best column": seen.runner_up,
        f"Column {seen.feature}, in evaluation": later.correlation if later else math.nan,
    }


def _targets_and_outputs(record: Record, seen: TargetSketchEvent) -> Bars:
    outputs = [info.name for info in record.of_kind(Kind.MODEL_OUTPUT) if info.model == seen.model][-1:]
    if seen.kind != "regression" or not outputs:
        return {}
    lowest = record.samples(outputs[0], "min").values.min(initial=math.inf)
    return {"Targets": (seen.low, seen.high), "The model's outputs": (lowest, record.samples(outputs[0], "max").max())}


CORRELATIONS = Measures("Correlation with the label", _of_event(LabelSketchEvent, _correlations))
TARGETS_AND_OUTPUTS = Measures("Range over the run", _of_event(TargetSketchEvent, _targets_and_outputs))


# Evaluation.
def _scales(record: Record, seen: EvaluationSketchEvent) -> Bars:
    def around(mean: float, std: float) -> tuple[float, float]:
        return mean - std, mean + std

    bars = {}
    if inputs := record.sketch(InputSketchEvent, seen.model):
        bars["Inputs in evaluation"] = around(seen.mean, seen.std)
        bars["Inputs in training"] = around(inputs.mean, inputs.std)
    target = record.sketch(TargetSketchEvent, seen.model)
    if target and target.kind == "regression" and not _distance(seen) >= 0.6:
        return {
            "Targets in evaluation": around(seen.label_mean, seen.label_std),
            "Targets in training": around(target.mean, target.std),
        }
    return bars


def _distance(seen: EvaluationSketchEvent) -> float:
    """How far the inputs of evaluation are from those of training, in place or in spread."""
    return max(seen.shift, seen.spread - 1, 1 / max(seen.spread, 1e-30) - 1)


SCALES = Measures("Mean, give or take a standard deviation", _of_event(EvaluationSketchEvent, _scales, _distance))
CHANGED_EVALUATION = _bars(
    "Batches of evaluation, for the same indices",
    EvaluationSketchEvent,
    lambda seen: {"Other than the time before": seen.changed, "The same": 1 - seen.changed},
    "share",
    lambda seen: seen.changed,
)
UNSEEN_CLASSES = _bars(
    "Rows of evaluation",
    EvaluationSketchEvent,
    lambda seen: {"Of a class not in training": seen.unseen_labels, "Of other classes": 1 - seen.unseen_labels},
    "share",
    lambda seen: seen.unseen_labels,
)
RENUMBERED_ACCURACY = _bars(
    "Accuracy in evaluation",
    EvaluationSketchEvent,
    lambda seen: {"As numbered": seen.accuracy, "With other class numbers": seen.renumbered_accuracy},
    "share",
    lambda seen: seen.renumbered_accuracy - seen.accuracy,
)
ACCURACY = _bars(
    "Accuracy in evaluation",
    EvaluationSketchEvent,
    lambda seen: {"The model": seen.accuracy, "Always the commonest class": seen.majority} if seen.classes else {},
    "share",
    lambda seen: 1 - seen.in_training,
)
OVERLAP = _bars(
    "Sampled rows of evaluation",
    EvaluationSketchEvent,
    lambda seen: {"Also trained on": seen.in_training, "Not found in training": 1 - seen.in_training},
    "share",
    lambda seen: seen.in_training * (not seen.same_loader),
)


# Tokens.
def _shift(record: Record, seen: TokenSketchEvent) -> Cells:
    def tokens(shift: int, is_wrong: bool = False) -> list[tuple[str, bool]]:
        return [(f"token {place + shift}", is_wrong) for place in range(1, 5)]

    if seen.shift is None:
        return {}
    return {"Input": tokens(0), "Target": tokens(seen.shift, True), "The next token": tokens(1)}


def _end_of_row(record: Record, seen: TokenSketchEvent) -> Cells:
    return {
        "Token": [("…", False), ("last of the text", False), (str(seen.ignored_end), True)],
        "In the loss": [("counted", False), ("counted", False), ("ignored", True)],
    }


def _view_ahead(record: Record, seen: LooksAheadEvent) -> Cells:
    return {
        "Inputs": [("earlier", False), ("its own", False), ("later", False)],
        "Should depend": [("yes", False), ("yes", False), ("no", False)],
        "Does depend": [("", False), ("", False), ("yes", True)],
    }


def _same_rows(record: Record, seen: SameEmbeddingEvent) -> Cells:
    tokens = seen.tokens[:_POSITIONS]
    return {"Token": [(str(token), False) for token in tokens], "Its row": [("same", True)] * len(tokens)}


SHIFT = Diagram("Targets, by position", _of_event(TokenSketchEvent, _shift))
END_OF_ROW = Diagram("The end of each row", _of_event(TokenSketchEvent, _end_of_row))
VIEW_AHEAD = Diagram(
    "What the output at a position depends on", _of_event(LooksAheadEvent, _view_ahead, lambda e: e.looks_ahead)
)
SAME_ROWS = Diagram("The embedding", _of_event(SameEmbeddingEvent, _same_rows))
PADDING = _bars(
    "Targets in the loss",
    TokenSketchEvent,
    lambda seen: {f"Padding, token {seen.padding}": seen.padding_targets, "Text": 1 - seen.padding_targets},
    "share",
)
COMMONEST_TOKEN = _bars(
    "Input tokens, without padding",
    TokenSketchEvent,
    lambda seen: {f"Token {seen.commonest}": seen.commonest_share, "All others": 1 - seen.commonest_share},
    "share",
)


# The wiring.
def _mixing(record: Record, seen: MixedSamplesEvent) -> Cells:
    return {
        "Inputs": [("its own", False), (f"the other {seen.samples - 1}", False)],
        "Should depend": [("yes", False), ("no", False)],
        "Does depend": [("", False), ("yes", True)],
    }


def _random_layers(record: Record, seen: RandomEvaluationEvent) -> Cells:
    parts = list(seen.layers[:4]) or [f"{seen.operation}()"]
    return {
        "Part": [(part, False) for part in parts],
        "Should run as in": [("evaluation", False)] * len(parts),
        "Ran as in": [("training", True)] * len(parts),
    }


def _constant_term(record: Record, seen: ConstantTermEvent) -> Cells:
    values = seen.values[:4]
    return {
        "Value, step by step": [(f"{value:.3g}", False) for value in values],
        "Gradient": [("none", True)] * len(values),
    }


MIXING = Diagram("What a sample's output depends on", _of_event(MixedSamplesEvent, _mixing))
RANDOM_LAYERS = Diagram("During evaluation", _of_event(RandomEvaluationEvent, _random_layers))
CONSTANT_TERM = Diagram("The term of the loss", _of_event(ConstantTermEvent, _constant_term))


# The loop.
def _clipping(record: Record, seen: ClippingEvent) -> Bars:
    norms = record.scalars(GRADIENT_NORM.name) if record.trial.has_tensor(GRADIENT_NORM.name) else None
    return {
        "The limit, unscaled": seen.limit / (seen.scale or math.nan) if seen.moment == "scaled" else seen.limit,
        "The usual norm": norms.median() if norms else math.nan,
        "The largest norm": norms.max() if norms else math.nan,
    }


def _optimizers(record: Record, finding: Finding) -> Cells:
    made = next(iter(record.recreated_optimizers), [])[:_POSITIONS]
    states = [("empty", place > 0) for place in range(len(made))]
    return {"New at step": [(str(event.step), False) for event in made], "Its state": states} if made else {}


def _restored(record: Record, seen: ResumeEvent) -> Cells:
    rows = {"Weights": [("restored", False)]}
    if seen.has_saved_state:
        rows["Optimizer's state"] = [("restored" if seen.is_restored else "not restored", not seen.is_restored)]
    if seen.saved_calls and seen.calls is not None:
        rows["Scheduler"] = [(f"at call {seen.calls:,}; saved at {seen.saved_calls:,}", seen.calls == 0)]
    if seen.saved_rate >= 0:
        is_other = not math.isclose(seen.rate, seen.saved_rate, rel_tol=0.1)
        rows["Learning rate"] = [(f"{seen.rate:.3g}; saved as {seen.saved_rate:.3g}", is_other)]
    return rows


RESTORED = Diagram("After resuming", _of_event(ResumeEvent, _restored))
LOSS_SCALE = _bars("Factor on the gradients", ScaledUpdateEvent, lambda seen: {"In the update": seen.scale, "Right": 1})
CLIPPING = Measures("The limit and the gradient norm", _of_event(ClippingEvent, _clipping))
OPTIMIZERS = Diagram("Optimizers for the same parameters", _optimizers)
WIPED_PASSES = _bars(
    "Backward passes before each update",
    WipedGradientsEvent,
    lambda seen: {"Thrown away": seen.wiped, "Used": seen.passes - seen.wiped},
)
SCHEDULER_CALLS = _bars(
    "The scheduler",
    SchedulerEvent,
    lambda seen: {
        "Calls of its step()": seen.calls,
        "Length of its schedule": seen.length or math.nan,
        "Updates": seen.updates,
        "Epochs": seen.epochs or math.nan,
    },
)
LOADED_KEYS = _bars(
    "load_state_dict()",
    LoadEvent,
    lambda seen: (
        {
            "Not found in the checkpoint": seen.missing + seen.missing_statistics,
            "Parameters loaded": seen.total - seen.missing,
            "Keys not used": seen.unexpected,
        }
        if seen.missing or seen.missing_statistics
        else {"Correlation with the weights that were trained": seen.kept, "If they had been kept": 1}
        if seen.kept < 1 and not seen.own_tensors
        else {}
    ),
)
MOVED_WEIGHTS = _bars(
    "Loaded weights, by their own size",
    LoadEvent,
    lambda seen: {f"Change in {seen.updates} updates": seen.moved, "The weights": 1},
    "share",
)
OUTSIDE_CHANGE = _bars(
    "Change of the weights, by their own size",
    OutsideChangeEvent,
    lambda seen: {"Between two updates": seen.change, "In an update": seen.update},
    "share",
)
