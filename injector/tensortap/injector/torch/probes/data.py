"""Hands samples of the batches to the sketches, and notes a loader whose order never changes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from tensortap.core.format.events.base import ProbesEvent
from tensortap.core.format.events.data import FixedOrderEvent
from tensortap.core.modes import ModeKeys
from tensortap.injector.sketches import collector
from tensortap.injector.sketches.batch import MOST_INPUTS, Array, Batch, Cut, Source, kind_of
from tensortap.injector.torch.call_router import Args, Kwargs
from tensortap.injector.torch.probes.loop import Loop
from tensortap.injector.torch.probes.written_losses import target_of
from tensortap.injector.torch.script.loaders import Delivery, Epoch, plain_indices
from tensortap.injector.torch.steps.calls import Call
from tensortap.injector.torch.steps.listener import Listener
from tensortap.injector.torch.steps.loss_terms import loss_terms
from tensortap.injector.torch.tensors.finite import is_readable
from tensortap.injector.torch.tensors.trees import tensors_in

_LABELS = frozenset({"label", "labels", "target", "targets", "y"})
_LEAST_COMPARED_INDICES = 8
_MOST_SCORES = 512


class DataProbe(Listener):
    """The samples stay on their device until the sketches are written, so taking one never waits."""

    part = collector.PART

    def __init__(self, loop: Loop) -> None:
        self._recorder = loop.recorder
        self._forward = loop.training.forward
        self._loaders = loop.notes.loaders
        self._sketches = collector.Sketches(loop.recorder, _to_array)
        #: For each data set, its latest epoch, and how many before it began alike.
        self._epochs: dict[int, tuple[Epoch, int]] = {}
        #: Whether the graph of the latest loss showed its targets.
        self._has_terms = True
        #: The steps before which a model that learns was run in training mode, with no gradient and no loss.
        self._helper_steps: set[int] = set()
        loop.recorder.note(ProbesEvent(events=[FixedOrderEvent.type]), "order")

    def before_backward(self, root: torch.Tensor | None, loss: float | torch.Tensor | None) -> None:
        recent = self._loaders.recent
        if recent and not recent[-1].epoch.is_trained_on:
            self._begin_epoch(recent[-1].epoch)
        step = self._recorder.steps_begun(ModeKeys.TRAIN)
        if step >= self._sketches.wake_at and root is not None and self._sketches.wants(step):
            self._sample(root, step)
        self._forward.wants_labels = not self._has_terms and step + 1 >= self._sketches.wake_at

    def before_call(self, call: Call, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        if not call.layer.learns or (call.with_grad and call.training and call.mode is None):
            return
        step = self._recorder.steps_begun(ModeKeys.TRAIN)
        # A model that makes its own targets is run like this at every few steps.
        if call.mode is ModeKeys.TRAIN and len(self._helper_steps) > 2 + step // 16:
            return
        if inputs := inputs_of(args, kwargs):
            delivery = self._delivery(inputs, len(inputs[0]))
            if self._sketches.wants_evaluation(delivery.epoch.key if delivery else 0):
                call.sample, cut = self._batch(call, step, inputs, len(inputs[0]), delivery)
                given = [
                    x for key, x in kwargs.items() if key in _LABELS and _is_data(x) and x.shape == (len(inputs[0]),)
                ]
                call.sample.targets = [cut.target("", kind_of("crossentropy" * _is_whole(x), True), x) for x in given]

    def after_call(self, call: Call, output: Any) -> None:
        if (sample := call.sample) is not None:
            outputs = [x for x in tensors_in(output) if is_readable(x) and 0 < x.ndim <= 2 and len(x) == sample.size]
            if outputs and outputs[0].numel() <= _MOST_SCORES * sample.size:
                sample.scores = _cut_of(sample).of(outputs[0])

    def on_loss(self, call: Call, stem: str, given: list[torch.Tensor]) -> None:
        if (sample := call.sample) is not None and len(given) > 1 and _is_data(given[1]):
            cut = _cut_of(sample)
            if cut.fits(given[1]):
                sample.targets = [one for one in sample.targets if one.loss]
                sample.targets.append(cut.target(stem, kind_of(stem, _is_whole(given[1])), given[1]))

    def on_evaluation(self, call: Call) -> None:
        if call.sample is not None and call.training and not call.terms and len(self._helper_steps) < _MOST_SCORES:
            self._helper_steps.add(self._recorder.steps_begun(ModeKeys.TRAIN))
        if call.sample is not None:
            self._sketches.add_evaluation(call.sample)
            call.sample = None

    def after_finish(self) -> None:
        self._sketches.report()

    def _sample(self, root: torch.Tensor, step: int) -> None:
        calls = [call for call in self._forward.pending if call.may_be_reached()]
        fed = [(call, inputs) for call in calls if (inputs := inputs_of(call.args, call.kwargs))]
        if not fed:
            return
        call, inputs = fed[0]
        terms = loss_terms(root)
        labels = [term.target for term in terms] or [x for one in calls for x in one.labels if _is_data(x)]
        if inputs[0].ndim > 1 and len(labels) == 1 and labels[0].shape[:1] == inputs[0].shape[1:2] != (len(inputs[0]),):
            inputs = [x.transpose(0, 1) if x.ndim > 1 else x for x in inputs]  # time comes first
        size = len(inputs[0])
        batch, cut = self._batch(call, step, inputs, size, self._delivery([*inputs, *labels], size))
        batch.has_all_inputs &= len(fed) == 1
        self._has_terms = bool(terms)
        for term in terms:
            if _is_data(term.target) and cut.fits(term.target):
                outputs = term.prediction.shape[1] if term.prediction is not None and term.prediction.ndim > 1 else 1
                more = {"outputs": outputs, "activation": term.activation, "ignore_index": term.ignore_index}
                batch.targets.append(cut.target(term.name, term.kind, term.target, **more))
        if not terms and (target := target_of(root, calls[-1], labels, cut)):
            batch.targets.append(target)
        self._sketches.add(batch)

    def _delivery(self, tensors: Sequence[torch.Tensor], size: int) -> Delivery | None:
        return self._loaders.source_of(tensors) or self._loaders.latest_with(size)

    def _batch(
        self, call: Call, step: int, inputs: list[torch.Tensor], size: int, delivery: Delivery | None
    ) -> tuple[Batch, Cut]:
        own = [x for x in inputs if len(x) == size][:MOST_INPUTS]
        batch = Batch(step, call.layer.stem, size, tuple(own[0].shape[1:]), own, len(own) == len(inputs))
        cut = _cut_of(batch)
        batch.inputs = [cut.of(x) for x in own]
        if delivery is not None:
            is_certain = not delivery.epoch.is_ahead or delivery is self._loaders.source_of(inputs)
            small = delivery.small if is_certain else []
            others = [cut.of(x) if x is not None and x.ndim and x.numel() == len(x) == size else None for x in small]
            indices = plain_indices(delivery.positions[cut.rows]) if len(delivery.positions) == size else []
            epoch = delivery.epoch
            workers = 0 if epoch.has_indices and not indices else epoch.workers  # the sampler may repeat itself
            batch.source = Source(epoch.key, epoch.number, epoch.given, workers, indices, others)
        return batch, cut

    def _begin_epoch(self, epoch: Epoch) -> None:
        """With small batches only a few indices are known yet, so it takes more epochs to be sure."""
        epoch.is_trained_on = True
        if epoch.is_ahead is None:
            epoch.is_ahead = epoch.given > 1
        earlier, alike = self._epochs.get(epoch.dataset, (None, 1))
        count = min(len(epoch.first), len(earlier.first)) if earlier else 0
        is_alike = (
            earlier is not None and earlier.given > 1 and count > 0 and epoch.first[:count] == earlier.first[:count]
        )
        alike = alike + 1 if is_alike else 1
        self._epochs = dict([*self._epochs.items()][-8:]) | {epoch.dataset: (epoch, alike)}
        if alike > 1 and count * (alike - 1) >= _LEAST_COMPARED_INDICES and alike & (alike - 1) in (0, 2):
            event = FixedOrderEvent(step=0, sampler=epoch.sampler, shuffles=epoch.shuffles, epochs=alike)
            self._recorder.note(event, str(alike))


def inputs_of(args: Args, kwargs: Kwargs) -> list[torch.Tensor]:
    """The data among a call's arguments. Labels that a model is given, to compute its own loss, are left out."""
    given = tensors_in((args, {key: value for key, value in kwargs.items() if key not in _LABELS}))
    return [x for x in given if _is_data(x)]


def _is_data(x: Any) -> bool:
    return (
        type(x) is torch.Tensor
        and x.grad_fn is None
        and is_readable(x)
        and x.ndim > 0
        and x.numel() > 0
        and not (x.is_complex() or x.is_quantized)
    )


def _is_whole(x: torch.Tensor) -> bool:
    return not x.is_floating_point()


def _cut_of(batch: Batch) -> Cut:
    are_tokens = len(batch.shape) == 1 and batch.inputs[0].dtype in (torch.int64, torch.int32)
    return Cut(batch.size, batch.step, batch.shape[0] if are_tokens else 0, lambda x: x.detach().clone())


def _to_array(x: torch.Tensor) -> Array:
    wanted = torch.int64 if x.dtype in (torch.int64, torch.int32) else torch.float32
    return x.cpu().to(wanted).numpy()
