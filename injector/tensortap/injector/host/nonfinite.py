"""Catches the first step at which training goes non-finite, and says where.

Every pass reports whether its numbers are finite while its tensors are still alive. So the bad step's own activations
can be asked for, and nothing has to be run again.
"""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tensortap.core.kinds import Kind, TensorInfo
from tensortap.injector.console import say
from tensortap.injector.host.arrays import Array, ArrayOps, is_finite, widened
from tensortap.injector.host.log import Port
from tensortap.injector.host.models import Layer, Parameter
from tensortap.injector.host.passes import GRADIENT_ENERGY, LOSS, SCALE, WEIGHT_ENERGY, Pass, gradients_of
from tensortap.injector.host.reports import ACTIVATIONS, WEIGHTS, Tensors
from tensortap.injector.host.rounds import Lane
from tensortap.injector.recording.recorder import Recorder
from tensortap.injector.recording.selection import ALWAYS, Slot

_MOST_NAMES = 8


@dataclass
class _Verdict:
    stage: str
    layer: Layer | None = None
    exact: bool = True
    facts: dict[str, Any] = field(default_factory=dict)


class NonFiniteWatch:
    def __init__(self, recorder: Recorder, ops: ArrayOps) -> None:
        self._recorder, self._ops = recorder, ops
        self._recent: deque[tuple[int, float]] = deque(maxlen=32)
        #: What was not finite in a first pass that went well, such as a mask of -inf.
        self._by_design: set[Slot] = set()
        self._done = False

    def wants_a_look(self, new: Pass) -> bool:
        return not self._done and self._is_suspect(new)

    def look(self, new: Pass, step: int, lane: Lane | None, is_first: bool) -> None:
        if self._done:
            return
        if (loss := new.loss) is not None:
            self._recent.append((step, loss))
        activations, weights = new.arrival.part(ACTIVATIONS), new.arrival.part(WEIGHTS)
        if is_first and new.is_finite(LOSS) and not _has_bad_gradients(new):
            self._by_design.update(port.slot for port, array in activations.items() if not is_finite(array))
            self._by_design.update(parameter.weight for parameter in _flawed(weights))
        if not self._is_suspect(new):
            return
        spoilt = [parameter for parameter in _flawed(weights) if parameter.weight not in self._by_design]
        if spoilt and lane is not None and lane.updates:
            facts = {"parameters": _names(spoilt), "dtype": weights[spoilt[0]].dtype.name, "optimizer": lane.name}
            self._report(_Verdict("update", spoilt[0].layer, True, facts), lane.last_step, new)
        elif verdict := self._investigate(new, spoilt):
            verdict.facts.update(
                flawed_weights=_names(spoilt), loss_is_finite=new.is_finite(LOSS), loss_functions=new.loss_functions
            )
            self._report(verdict, step, new)

    def _is_suspect(self, new: Pass) -> bool:
        return not (new.is_finite(LOSS) and new.is_finite(WEIGHT_ENERGY)) or _has_bad_gradients(new)

    def _investigate(self, new: Pass, spoilt: list[Parameter]) -> _Verdict | None:
        """An energy also overflows when its tensor is merely huge, so the tensors themselves decide."""
        bad = _flawed(gradients_of(new.arrival)) if _has_bad_gradients(new) else []
        if new.is_finite(LOSS) and not bad:
            return None
        activations = new.arrival.part(ACTIVATIONS)
        if port := self._first_flawed(activations):
            return _at(port, activations)
        if not new.is_finite(LOSS):
            if spoilt or not activations:
                return _Verdict("forward", spoilt[0].layer if spoilt else None, exact=False)
            return _Verdict("loss")
        # Backward runs from the last layer to the first, so the fault lies at or just after the last bad gradient.
        facts = {
            "parameters": _names(bad[::-1]),
            "no_replay": "It is that layer, or one with no weights just after it.",
        }
        return _Verdict("backward", bad[-1].layer, False, facts)

    def _first_flawed(self, activations: Tensors) -> Port | None:
        for port, array in activations.items():
            if port.slot in self._by_design:
                if np.isnan(widened(array)).any():
                    return port  # type: ignore[no-any-return]
            elif not is_finite(array):
                return port  # type: ignore[no-any-return]
        return None

    def _report(self, verdict: _Verdict, step: int, new: Pass) -> None:
        self._done = True
        recorder, layer, activations = self._recorder, verdict.layer, new.arrival.part(ACTIVATIONS)
        called = next((port.layer for port in activations if port.slot.info.kind is Kind.MODEL_INPUT), None)
        missing = {"rng": "This framework's generators cannot be read."}
        tensors: dict[str, Array] = {}
        if verdict.stage == "update":
            missing["weights"] = missing["batch"] = "The fault showed only at the next step."
        else:
            for parameter, array in new.arrival.part(WEIGHTS).items():
                tensors[f"weights/{parameter.layer.model.name if parameter.layer else ''}/{parameter.key}"] = array
            if not tensors:
                missing["weights"] = "The update had overwritten them."
            if not recorder.options.save_incident_batch:
                missing["batch"] = "save_incident_batch is off."
            elif called is None:
                missing["batch"] = "No call of a model was seen."
            else:
                tensors.update(_batch(activations, called))
        recorder.note(
            "incident",
            step=step,
            saved_at=step,
            stage=verdict.stage,
            exact=verdict.exact,
            model=layer.model.name if layer else "",
            layer=layer.stem if layer else "",
            layer_type=layer.type if layer else "",
            called=called.stem if called else "",
            missing=missing,
            facts={**verdict.facts, "recent_losses": list(self._recent)},
        )
        where = f" of {layer.stem}" if layer else ""
        say(f"training went non-finite at step {step}, in the {verdict.stage} stage{where}.")
        draft = recorder.draft(ALWAYS, self._ops)
        for name, array in tensors.items():
            draft.add(recorder.selection.slot(TensorInfo(f"incident/{name}", Kind.INCIDENT)), array)
        recorder.amend(step, draft, self._ops)


def _has_bad_gradients(new: Pass) -> bool:
    """Gradients that overflow under a loss scale are routine: the update is skipped and the scale lowered."""
    routine = new.may_skip and (new.arrival.number(SCALE) or math.inf) > 1
    return not (routine or new.is_finite(GRADIENT_ENERGY))


def _at(port: Port, activations: Tensors) -> _Verdict:
    """A bad input of a layer was made by the code around that layer."""
    kind, layer = port.slot.info.kind, port.layer
    if kind in (Kind.MODEL_INPUT, Kind.LABEL):
        return _Verdict("input", facts={"argument": "target"} if kind is Kind.LABEL else {})
    if layer is None:
        return _Verdict("loss")
    if kind is Kind.LAYER_INPUT:
        return _Verdict("forward", layer.parent)
    seen = {other.layer for other in activations}
    unseen_parts = any(part not in seen and part.parent is layer for part in layer.model.layers.values())
    return _Verdict("forward", layer, not unseen_parts)


def _batch(activations: Tensors, called: Layer) -> dict[str, Array]:
    batch = {}
    for port, array in activations.items():
        info = port.slot.info
        if info.kind is Kind.MODEL_INPUT and info.name.startswith(f"{called.stem}_input_"):
            batch[f"args/{info.name.rpartition('_')[2]}"] = array
        elif info.kind is Kind.LABEL:
            batch.setdefault("labels/target", array)
    return batch


def _flawed(tensors: Tensors) -> list[Parameter]:
    return sorted((key for key, array in tensors.items() if not is_finite(array)), key=lambda p: p.weight.info.order)


def _names(parameters: list[Parameter]) -> list[str]:
    return [parameter.name for parameter in parameters[:_MOST_NAMES]]
