"""Faults in how a model is put together: samples that mix, a random evaluation, and terms with no gradient."""

from __future__ import annotations

from collections.abc import Iterator

from tensortap.core.format.events.data import (
    EvaluationSketchEvent,
)
from tensortap.core.format.events.wiring import (
    ConstantTermEvent,
    MixedSamplesEvent,
    RandomEvaluationEvent,
)
from tensortap.trials.analysis.progress import progress_of
from tensortap.trials.analysis.record import Record
from tensortap.trials.rules import charts, measures
from tensortap.trials.rules.builtin import base
from tensortap.trials.rules.builtin.base import rule
from tensortap.trials.rules.finding import Finding
from tensortap.trials.words import as_layer, counted, listed, number

_AXIS = "Use the axis of the classes or the features, usually dim=-1, and not the batch's."
#: For each way of mixing, what happens and what to do.
_MIXING = {
    "softmax": ("a softmax is taken over the batch dimension", _AXIS),
    "norm": ("a norm is taken over the batch dimension", _AXIS),
    "statistic": ("a mean, a sum or an extreme is taken over the batch dimension", _AXIS),
    "attention": (
        "attention runs across the batch",
        "Check the order of the axes of the queries and the keys, and batch_first.",
    ),
    "sequence": (
        "the layer takes the batch dimension for time",
        "Set batch_first to fit the input: True for (batch, time, features). Or transpose the input.",
    ),
    "position": ("positions are counted along the batch dimension", "Count them along the axis of time."),
    "reshape": (
        "a view or a reshape moves values from one sample to another",
        "Reorder axes with permute() or transpose(). view() and reshape() only regroup them in the order they have.",
    ),
}


@rule(
    order=49,
    family=base.WIRING,
    explains=base.NO_FLOW | {"overfitting", "softmax_before_loss", "dead_units"},
    charts=[measures.MIXING, charts.LOSS],
)
def samples_mix(record: Record) -> Iterator[Finding]:
    """The output for one sample depends on the other samples of its batch, other than through batch norm."""
    for event in record.events(MixedSamplesEvent)[:1]:
        what, fix = _MIXING[event.how]
        where = f"{as_layer(event.layer)} ({event.layer_type})" if event.layer not in ("", event.model) else event.model
        # Some models compare samples on purpose, and a set or a graph may be given as one batch.
        may_be_meant = event.how == "statistic" or (event.how == "attention" and not event.from_loader)
        yield Finding(
            f"The {event.samples} samples of a batch are mixed in {where}: {what}, in a tensor of shape "
            f"{tuple(event.shape)}. The output for one sample depends on the batch that it is in.",
            fix,
            event.step,
            event.layer or event.model,
            "note" if may_be_meant and not progress_of(record).went_badly else "warning",
        )


@rule(
    order=74, family=base.WIRING, explains={"parameters_without_gradient"}, charts=[measures.CONSTANT_TERM, charts.LOSS]
)
def loss_term_has_no_gradient(record: Record) -> Iterator[Finding]:
    """A number that changes from step to step is added to the loss, and trains nothing."""
    for event in record.events(ConstantTermEvent)[:1]:
        yield Finding(
            f"A term of the loss is detached and carries no gradient: at {event.line}, a plain number is added to it "
            f"({listed([number(value) for value in event.values[:3]])} in the first steps). It shows in the loss, and "
            "training ignores it.",
            "Keep that term a tensor in the graph: no item(), float(), detach(), .data, NumPy or torch.tensor() on the "
            "way from the model to the loss.",
            event.step,
            event.line,
        )


@rule(order=92, family=base.WIRING, explains={"overfitting"}, charts=[measures.RANDOM_LAYERS, charts.LOSS])
def evaluation_is_random(record: Record) -> Iterator[Finding]:
    """Evaluation runs in training mode, or drops values in eval mode. Monte Carlo dropout and sampling are notes."""
    progress = progress_of(record)
    for event in {event.model: event for event in record.events(RandomEvaluationEvent)}.values():
        seen = record.sketch(EvaluationSketchEvent, event.model)
        is_meant = event.switched_on or progress.is_contested or (seen is not None and seen.own_repeats > 0.3)
        first = next(one.step for one in record.events(RandomEvaluationEvent) if one.model == event.model)
        if event.in_training_mode:
            is_scored = event.has_loss or (seen is not None and seen.label_std >= 0)
            # A model that makes its own targets is run like this at every few steps.
            is_meant |= not (is_scored or (seen is not None and 1 < event.passes < record.stop / 8))
            effects = [f"{counted(event.dropout, 'dropout layer')} dropped values"] * bool(event.dropout)
            effects += [f"{counted(event.batch_norm, 'batch norm layer')} learnt from its data"] * bool(
                event.batch_norm
            )
            layers = listed(event.layers, event.dropout + event.batch_norm)
            what = f"is evaluated in training mode: {' and '.join(effects)} ({layers})"
            fix = "Call model.eval() before each evaluation, and model.train() after it. In Keras, pass training=False."
        else:
            what = f"is random in evaluation: {event.operation}() drops values although the model is in eval mode"
            what += f", at {event.line}" * bool(event.line)
            fix = "Give dropout training=self.training, and attention dropout_p=0 outside training."
        yield Finding(
            f"{event.model} {what}.", fix, first, event.line or event.model, "note" if is_meant else "warning"
        )
