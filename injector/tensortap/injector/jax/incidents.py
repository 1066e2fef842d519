"""The snapshot of a spike or of the first NaN, and the line of the script that made that NaN."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from tensortap.core.format.events.incidents import SPIKE
from tensortap.injector.graph.arrays import is_finite
from tensortap.injector.graph.locate_nonfinite import first_names, place_of
from tensortap.injector.jax.dataflow import Operation
from tensortap.injector.jax.models import TrainedModel
from tensortap.injector.jax.passes import Pass
from tensortap.injector.jax.replay import Replay
from tensortap.injector.monitors.incidents import Location, Place, Snapshot, Trigger

_NOT_KEPT = "The step's weights had been donated, or were too large to keep."
_NO_KEYS = "Random keys are not saved."
_ENCLOSED = "The step ran inside jax.lax.scan, jax.pmap or jax.shard_map, and only its results were seen."


def snapshot(model: TrainedModel, seen: Pass, last_step: int | None, trigger: Trigger) -> Snapshot:
    """`last_step` is that of the model's pass before this one, if there was one."""
    if seen.is_spent:
        seen.let_go()
    taken = Snapshot(seen.step, Location("loss"), model.name)
    if trigger.kind != SPIKE:
        taken.location = _locate(model, seen, last_step is not None)
        if taken.location.stage == "update" and not seen.updates:
            taken.began = last_step
    taken.missing["rng"] = _NO_KEYS
    weights = zip(model.keys, seen.weights, strict=False)
    taken.parts["weights"] = {f"weights/{model.name}/{key}": np.array(weight) for key, weight in weights}
    taken.parts["batch"] = {f"args/{place}": np.array(array) for place, array in enumerate(seen.batch)}
    if not seen.weights:
        taken.missing["weights"] = _NOT_KEPT
    if not seen.batch:
        taken.missing["batch"] = "It was not among the arguments of a jitted step, or it had been donated."
    return taken


def snapshot_in_scan(model: TrainedModel, first: Pass, row: int, loss: float, trigger: Trigger) -> Snapshot:
    """Of a later step of the call whose `first` pass this is. Only its loss and its batch are known."""
    stacked = [] if first.is_spent else [x for x in first.batch if len(x) == first.steps]
    batch = [np.array(array[row]) for array in stacked]
    taken = Snapshot(first.step + row, Location("loss"), model.name)
    if trigger.kind != SPIKE:
        stage = "backward" if math.isfinite(loss) else "forward"
        reason = f"It may also be the update{'' if math.isfinite(loss) else ' before it'}. {_ENCLOSED}"
        taken.location = Location("input") if _has_nan(batch) else Location(stage, Place(), False, {"inexact": reason})
    taken.missing = {"rng": _NO_KEYS, "weights": _ENCLOSED} | ({} if batch else {"batch": _ENCLOSED})
    taken.parts["batch"] = {f"args/{place}": array for place, array in enumerate(batch)}
    return taken


def _has_nan(batch: Sequence[Any]) -> bool:
    return any(jnp.issubdtype(x.dtype, jnp.floating) and np.isnan(np.asarray(x, np.float32)).any() for x in batch)


def _locate(model: TrainedModel, seen: Pass, has_trained: bool) -> Location:
    flawed = _non_finite(model, seen.weights)
    if has_trained and not seen.updates and not seen.has_finite_weights:
        return _in_update(model, seen, flawed)
    if flawed:
        return Location("forward", place_of(flawed[0].layer), True, {"flawed_weights": first_names(flawed)})
    traced = seen.traced
    has_bad_loss = seen.loss is not None and not math.isfinite(seen.loss)
    gradients = seen.gradients
    if traced is not None and seen.can_replay:
        loss, *gradients = traced.replay(seen.inputs)
        results = zip([traced.loss, *traced.gradients[::-1]], [loss, *gradients[::-1]], strict=True)
        if bad := [value for value, array in results if not is_finite(np.asarray(array))]:
            return _trace_back(seen, bad[0], first_names(_non_finite(model, gradients)[::-1]))
        if gradients and not (has_bad_loss or traced.is_partial):
            return _in_update(model, seen, [])
    if _has_nan(seen.batch):
        return Location("input")
    reason = _NOT_KEPT if traced is not None and not seen.weights else "Only the step's results were seen."
    if traced is not None and traced.is_enclosed:
        reason = _ENCLOSED
    if has_bad_loss or seen.loss is None:
        return Location("forward", exact=False, facts={"inexact": reason})
    if bad_parameters := _non_finite(model, gradients):
        facts = {"parameters": first_names(bad_parameters[::-1]), "inexact": reason}
        return Location("backward", place_of(bad_parameters[-1].layer), False, facts)
    return Location("backward", exact=False, facts={"inexact": f"It may also be the update. {reason}"})


def _non_finite(model: TrainedModel, tensors: Any) -> list[Any]:
    return [one for one, tensor in zip(model.parameters, tensors, strict=False) if not is_finite(np.asarray(tensor))]


def _in_update(model: TrainedModel, seen: Pass, spoilt: list[Any]) -> Location:
    spoilt = spoilt or _non_finite(model, model.split(seen.measured.samples)) or model.parameters
    facts = {"parameters": first_names(spoilt), "optimizer": model.optimizer.name}
    return Location("update", place_of(spoilt[0].layer), True, facts)


def _trace_back(seen: Pass, value: int, parameters: list[str]) -> Location:
    """Follows a value that is not finite back to the operation that made it from finite ones.

    An infinite constant, such as a mask's, is by design.
    """
    assert seen.traced is not None
    flow = seen.traced.flow
    is_forward = value == seen.traced.loss
    floats = [x for x in sorted(flow.sources([value])) if flow.is_float(x) and flow.size(x)]
    peaks = dict(zip(floats, map(float, Replay(flow, floats, _peak)(seen.inputs)), strict=True))
    varying = set(flow.inputs)
    for operation in flow.operations:
        if not varying.isdisjoint(operation.inputs):
            varying.update(operation.outputs)
    while operation := flow.makers.get(value):  # type: ignore[assignment]
        nans = [x for x in operation.inputs if math.isnan(peaks.get(x, 0.0))]
        infinities = [x for x in operation.inputs if math.isinf(peaks.get(x, 0.0)) and x in varying]
        if not (nans or infinities):
            facts = {
                "operation": operation.name,
                "value": "NaN" if math.isnan(peaks[value]) else "an infinity",
                "dtype": str(flow.types[value].dtype),
                "input_peak": max(filter(math.isfinite, (peaks.get(x, 0.0) for x in operation.inputs)), default=0.0),
                "parameters": parameters,
            }
            return Location("forward" if is_forward else "backward", _place(operation), True, facts)
        value = [*nans, *infinities][0]
    return Location("input")


def _peak(value: Any) -> Any:
    return jnp.where(jnp.isnan(value).any(), jnp.nan, jnp.abs(value).max())


def _place(operation: Operation) -> Place:
    frames = operation.frames()
    frame = next((one for one in frames if one.origin == "script"), None)
    return Place("", frame.shortened().place, frame.function) if frame else Place()
