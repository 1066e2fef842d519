"""Saves what is needed to run the first non-finite step again: the batch, the weights and the generators' states."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import torch

from tensortap.injector.incidents import Incident, Place
from tensortap.injector.recording.recorder import Recorder
from tensortap.injector.torch import discovery
from tensortap.injector.torch.blame import Verdict
from tensortap.injector.torch.models import Model, Parameter
from tensortap.injector.torch.ops import TorchOps
from tensortap.injector.torch.trees import tensors_in

Named = Iterator[tuple[str, torch.Tensor]]


def save_incident(
    recorder: Recorder,
    ops: TorchOps,
    models: Sequence[Model],
    verdict: Verdict,
    step: int,
    saved_at: int,
    weights: Mapping[Parameter, torch.Tensor],
) -> None:
    """`weights` stand in for those that an update has since changed. `saved_at` is the step that the tensors are of."""
    layer, calls, missing = verdict.layer, verdict.calls, {}
    tensors = list(_generators(verdict))
    if verdict.stage == "update" and not weights:
        missing["weights"] = "The update had overwritten them, and a copy at every step would have slowed training."
    else:
        involved = {call.layer.model for call in calls}
        tensors += [item for model in models if model in involved or not calls for item in _state(model, weights)]
    if not recorder.options.save_incident_batch:
        missing["batch"] = "save_incident_batch is off."
    elif not calls:
        missing["batch"] = "No call of a model was seen."
    else:
        tensors += _batch(verdict)
    place = Place(layer.model.name, layer.stem, layer.type) if layer else Place()
    called = calls[0].layer.stem if calls else ""
    incident = Incident(step, saved_at, verdict.stage, verdict.exact, place, called, missing, verdict.facts)
    incident.write(recorder, ops, tensors)


def _state(model: Model, weights: Mapping[Parameter, torch.Tensor]) -> Named:
    """Under the keys of `state_dict`, which is not called because it may communicate."""
    earlier = {id(parameter.tensor): weight for parameter, weight in weights.items()}
    for path, module in discovery.walk(top) if (top := model.top()) is not None else ():
        for key, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and key not in module._non_persistent_buffers_set:
                yield f"weights/{model.name}/{path}{'.' if path else ''}{key}", earlier.get(id(tensor), tensor)


def _batch(verdict: Verdict) -> Named:
    call = verdict.calls[0]
    arguments = {
        **{f"args/{n}": value for n, value in enumerate(call.args)},
        **{f"kwargs/{k}": v for k, v in call.kwargs.items()},
    }
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor):
            yield name, value
        else:
            keyed = isinstance(value, Mapping) and all(isinstance(item, torch.Tensor) for item in value.values())
            yield from (
                (f"{name}/{key}", tensor) for key, tensor in (value.items() if keyed else enumerate(tensors_in(value)))
            )
    yield from ((f"labels/{name}", tensor) for name, tensor in verdict.labels.items())


def _generators(verdict: Verdict) -> Named:
    if circumstances := next((call.circumstances for call in verdict.calls), None):
        yield "rng/torch", circumstances.rng
        if circumstances.cuda_rng is not None:
            yield "rng/cuda", circumstances.cuda_rng
