"""Faults in the order of the training loop's calls."""

from __future__ import annotations

from collections.abc import Iterator

from tensortap.core.format.events.loop import (
    CarriedGradientsEvent,
    DiscardedGradientsEvent,
    IdleOptimizerEvent,
    LoadEvent,
    WipedGradientsEvent,
)
from tensortap.core.format.events.wiring import EvalModeEvent, InferenceModeEvent
from tensortap.trials.analysis.record import CannotRun, Record
from tensortap.trials.analysis.stored import events_of
from tensortap.trials.rules import charts, measures
from tensortap.trials.rules.builtin import base
from tensortap.trials.rules.builtin.base import rule
from tensortap.trials.rules.finding import Finding
from tensortap.trials.words import counted, listed

#: While a job runs, this many backward passes with no update may still be accumulation.
_MOST_ACCUMULATED = 512


@rule(order=30, family=base.LOOP, explains=base.OVERSHOOT | {"overfitting"}, charts=charts.GRADIENT_NORMS)
def missing_zero_grad(record: Record) -> Iterator[Finding]:
    """Gradients that an update has used are added to, instead of cleared, before the next update."""
    fix = "Call optimizer.zero_grad() once for each optimizer.step(), before backward()."
    if "mxnet" in record.trial.metadata.get("versions", ()):
        fix = 'With grad_req="add", call collect_params().zero_grad() after each trainer.step().'
    for event in record.events(CarriedGradientsEvent):
        some = event.count < event.total
        whose = event.optimizer or "the script"
        which = listed(event.parameters, event.count)
        yield Finding(
            f"Gradients are not cleared between updates. From step {event.step}, {whose} updated "
            f"{event.count} of {counted(event.total, 'parameter')}{f' ({which})' * some} with the new gradient "
            "added to those that earlier updates had already used.",
            fix,
            event.step,
            which if some else event.optimizer or which,
            "error",
        )


@rule(order=20, family=base.LOOP, explains=base.NO_UPDATE, charts=charts.WEIGHT_NORMS)
def gradients_discarded(record: Record) -> Iterator[Finding]:
    """Gradients are cleared after the backward pass and before the update."""
    for event in record.events(DiscardedGradientsEvent):
        yield Finding(
            f"From step {event.step}, the gradients are cleared between backward() and the update, so "
            f"{event.optimizer} has no gradient to learn from.{record.course_at(event.step)}",
            "Call zero_grad() before backward() or after step(), never between them.",
            event.step,
            event.optimizer,
            "error",
        )


@rule(order=10, family=base.LOOP, explains=base.NO_UPDATE | {"missing_zero_grad"}, charts=charts.WEIGHT_NORMS)
def optimizer_never_steps(record: Record) -> Iterator[Finding]:
    """An optimizer's parameters get gradients and never change."""
    events = record.events(IdleOptimizerEvent)
    moved = {event.optimizer for event in events if event.weights_moved}
    updates = record.optimizers
    for name, event in {event.optimizer: event for event in events}.items():
        if name in moved or any(update.name == name and update.step >= event.step for update in updates):
            continue
        # Steps were counted although no optimizer stepped: the script threw those gradients away.
        certain = record.trial.status == "completed" or (record.stop > 0 and not updates)
        yield Finding(
            f"{name} ({event.kind}) never made an update: its parameters had gradients and were unchanged after "
            f"at least {event.passes} backward passes.",
            "Call optimizer.step() after backward(). With a GradScaler, call scaler.step(optimizer).",
            event.step,
            listed(event.models) or name,
            "error" if certain or event.passes > _MOST_ACCUMULATED else "note",
        )


@rule(order=32, family=base.LOOP, explains=base.NO_PROGRESS, charts=[measures.WIPED_PASSES, charts.LOSS])
def accumulation_wiped(record: Record) -> Iterator[Finding]:
    """Gradients are cleared between the backward passes of one update."""
    for event in record.events(WipedGradientsEvent):
        yield Finding(
            f"Gradient accumulation does not work: zero_grad() is called between the backward passes, so of the "
            f"{event.passes} batches before each update, the gradients of {event.wiped} are thrown away.",
            "Call zero_grad() only once for each optimizer.step(), right after it.",
            event.step,
            event.optimizer,
            "error",
        )


@rule(
    order=34,
    family=base.LOOP,
    explains=base.NO_PROGRESS | {"loss_spike", "scheduler_misused"},
    charts=[measures.OPTIMIZERS, charts.LOSS],
)
def optimizer_recreated(record: Record) -> Iterator[Finding]:
    """The optimizer is made anew again and again. That is right for new weights, as in federated learning."""
    if not record.optimizers:
        raise CannotRun("No optimizer made an update.")
    is_reloaded = sum(event.step > record.optimizers[0].step for event in events_of(record.trial, LoadEvent)) > 1
    for first, second, *rest in record.recreated_optimizers if not is_reloaded else ():
        has_state = first.kind.upper() != "SGD" or any(group.get("momentum") for group in first.groups)
        if has_state and not any(event.earlier_updates for event in rest) and first.kind != "LBFGS":
            steps = rest[0].step - second.step
            yield Finding(
                f"The optimizer is created anew {'at every step' if steps <= 1 else f'every {steps:,} steps'}: "
                f"at least {len(rest) + 2} {first.kind} optimizers were made for the same parameters. "
                "Each starts without the momentum and the other state of the one before.",
                "Create the optimizer once, before the loop. To change the rate, use a scheduler or its param_groups.",
                second.step,
                first.name,
            )
            return


@rule(order=90, family=base.LOOP, explains={"overfitting"}, charts=[charts.LOSS])
def training_in_eval_mode(record: Record) -> Iterator[Finding]:
    """A model with dropout or batch norm is trained in eval mode."""
    if record.probes_for(InferenceModeEvent):
        yield from map(_in_inference_mode, record.events(InferenceModeEvent))
        return
    for model, event in {event.model: event for event in record.events(EvalModeEvent)}.items():
        step = event.step
        effects = [f"{counted(event.dropout, 'dropout layer')} dropped nothing"] * bool(event.dropout)
        effects += [f"{counted(event.batch_norm, 'batch norm layer')} kept old statistics"] * bool(event.batch_norm)
        # A backbone that is in eval mode from the start, beside a head that is not, has its batch norm frozen.
        frozen = event.beside_training_models and not event.dropout and step == record.optimizer_at(step).step
        fleeting = event.updates == 1 and record.stop > step + 1
        yield Finding(
            f"{model} is trained in eval() mode from step {step}, for at least {counted(event.updates, 'update')}: "
            f"{' and '.join(effects)} ({listed(event.layers, event.dropout + event.batch_norm)}).",
            f"Call model.train() {'after each evaluation' if step else 'before training'}. To freeze only batch norm, "
            "call eval() on those layers and leave the model in training mode.",
            step,
            model,
            "note" if frozen or fleeting else "warning",
        )


def _in_inference_mode(event: InferenceModeEvent) -> Finding:
    """Keras and Gluon choose the mode at each call."""
    return Finding(
        f"{event.model} is trained in inference mode from step {event.step}: "
        f"{counted(event.dropout, 'dropout layer')} dropped nothing ({listed(event.layers, event.dropout)}).",
        "In Keras, call the model with training=True. In Gluon, leave train_mode on in autograd.record().",
        event.step,
        event.model,
    )
