"""Saves what is needed to run the first non-finite step again: the batch, the weights and the generators' states."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import torch

from tensortap.core.kinds import Kind, TensorInfo
from tensortap.injector.console import say
from tensortap.injector.recording.recorder import Recorder
from tensortap.injector.recording.selection import ALWAYS
from tensortap.injector.torch import discovery
from tensortap.injector.torch.blame import Verdict
from tensortap.injector.torch.models import Model, Parameter
from tensortap.injector.torch.ops import TorchOps
from tensortap.injector.torch.trees import tensors_in

_PART_BYTES = 64 << 20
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
    recorder.note(
        "incident",
        step=step,
        saved_at=saved_at,
        stage=verdict.stage,
        exact=verdict.exact,
        model=layer.model.name if layer else "",
        layer=layer.stem if layer else "",
        layer_type=layer.type if layer else "",
        called=calls[0].layer.stem if calls else "",
        missing=missing,
        facts=verdict.facts,
    )
    say(f"training went non-finite at step {step}, in the {verdict.stage} stage{f' of {layer.stem}' if layer else ''}.")
    draft, size = recorder.draft(ALWAYS, ops), 0
    for name, tensor in tensors:
        draft.add(recorder.selection.slot(TensorInfo(f"incident/{name}", Kind.INCIDENT)), tensor)
        if (size := size + tensor.numel() * tensor.element_size()) >= _PART_BYTES:
            recorder.amend(saved_at, draft, ops)
            draft, size = recorder.draft(ALWAYS, ops), 0
    recorder.amend(saved_at, draft, ops)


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
