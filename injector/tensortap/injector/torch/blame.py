"""Finds the first place where a non-finite value appeared in a step, by running the step's calls again."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import torch

from tensortap.injector.torch.calls import Call
from tensortap.injector.torch.context import script_frames
from tensortap.injector.torch.finite import Flaw, flaws_of
from tensortap.injector.torch.listener import Backward
from tensortap.injector.torch.models import Layer, Parameter
from tensortap.injector.torch.optimizers import Lane, Lanes
from tensortap.injector.torch.plain import ORDINARY
from tensortap.injector.torch.replay import CannotReplay, replaying
from tensortap.injector.torch.switch import Switch
from tensortap.injector.torch.trace import Trace, flaws_unless_mask, usual_flaws
from tensortap.injector.torch.trees import tensors_in

_MOST_NAMES = 8


@dataclass
class Verdict:
    """Attributes:
    stage: `input`, `forward`, `loss`, `backward` or `update`.
    exact: Whether the place is certain, or only the nearest that the gradients show.
    calls: The calls of the batch at fault.
    """

    stage: str
    layer: Layer | None = None
    exact: bool = True
    calls: list[Call] = field(default_factory=list)
    labels: dict[str, torch.Tensor] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)


def flawed_input(call: Call) -> Flaw:
    """In what came from the data, as opposed to from another model."""
    return flaws_unless_mask([tensor for tensor in tensors_in((call.args, call.kwargs)) if not tensor.requires_grad])


def spoilt_by_update(lane: Lane, spoilt: list[Parameter], calls: list[Call]) -> Verdict:
    first = min(spoilt, key=lambda parameter: parameter.weight.info.order)
    facts = {
        "parameters": [parameter.name for parameter in spoilt[:_MOST_NAMES]],
        "dtype": str(first.tensor.dtype).removeprefix("torch."),
        "optimizer": lane.name,
    }
    return Verdict("update", first.layer, True, calls, _labels(calls), facts)


class Investigator:
    def __init__(self, switch: Switch, lanes: Lanes, may_replay: bool) -> None:
        self._switch, self._lanes, self._may_replay = switch, lanes, may_replay

    def investigate(self, passes: list[Backward], calls: list[Call]) -> Verdict:
        """`passes` are the backward passes since the last update, and `calls` all of the step's calls so far."""
        bad_pass = next((one for one in passes if one.loss is not None and not math.isfinite(float(one.loss))), None)
        suspects = [bad_pass] if bad_pass else passes
        in_a_pass = {id(call) for one in passes for call in one.calls}
        feeding = [call for call in calls if id(call) not in in_a_pass and call.circumstances]
        try:
            if not self._may_replay:
                raise CannotReplay("nan_replay is off.")
            verdict = self._by_replay(suspects, feeding, bad_pass is not None)
        except CannotReplay as error:
            verdict = self._by_gradients(suspects, bad_pass is not None)
            verdict.facts["no_replay"] = str(error)
        verdict.calls = verdict.calls or suspects[-1].calls
        verdict.labels = _labels(verdict.calls)
        if verdict.stage in ("loss", "forward") and verdict.layer is None:
            for name in (name for name, tensor in verdict.labels.items() if flaws_of([tensor]) & ~Flaw.MINUS_INF):
                verdict.stage, verdict.exact, verdict.facts["argument"] = "input", True, name
        flawed = [parameter.name for parameter in self._by_order() if flaws_of([parameter.tensor])]
        verdict.facts["flawed_weights"] = flawed[:_MOST_NAMES]
        verdict.facts["loss_is_finite"] = bad_pass is None
        verdict.facts["loss_functions"] = sorted({stem for call in verdict.calls for stem, _, _ in call.terms})
        return verdict

    def _by_replay(self, passes: list[Backward], feeding: list[Call], bad_loss: bool) -> Verdict:
        if not any(one.calls for one in passes):
            raise CannotReplay("No call of a model was seen: the step is compiled as a whole, or uses no module.")
        for one in passes:
            traces = [(call, self._trace(call, not bad_loss)) for call in (*feeding, *one.calls)]
            for number, (call, trace) in enumerate(traces):
                if found := trace.first_in_forward(usual_flaws(call.callee)):
                    if not found.is_argument:
                        return Verdict("forward", found.layer, True, one.calls, facts=found.facts)
                    places = {"after": traces[number - 1][0].layer.stem if number else "", "into": call.layer.stem}
                    stage = "input" if flawed_input(call) else "forward"
                    return Verdict(stage, None, True, one.calls, facts=found.facts | places)
            for number, (call, trace) in enumerate(reversed(traces)):
                if not bad_loss and flaws_of(call.output_gradients.values()):
                    # The calls after this one are clean, so it is the code that uses this one's result.
                    facts = {"in_backward": True, "after": call.layer.stem if number else ""}
                    return Verdict("loss", None, True, one.calls, facts=facts)
                found = trace.first_in_backward()
                if found and (call.output_gradients or not self._is_spoilt_after(found.layer)):
                    return Verdict("backward", found.layer, True, one.calls, facts=found.facts)
        calls = passes[-1].calls
        if (
            bad_loss
            and not flaws_unless_mask([x for call in calls for ref in call.outputs if (x := ref()) is not None])
            & ~Flaw.MINUS_INF
        ):
            return Verdict("loss")
        bad, last = self._bad_gradients(), [p for p in self._by_order() if p.tensor.grad is not None][-1:]
        if not bad_loss and bad[-1:] == last and not any(call.output_gradients for call in calls):
            return Verdict("loss", facts={"in_backward": True, "after": ""})
        if bad_loss or _is_one_loss_function(passes[-1]):
            raise CannotReplay(
                "The step came out finite when it was run again, so it depends on state outside the model."
            )
        # Every model is clean, so the gradient reached these parameters from the loss directly, as a penalty's does.
        facts = {"in_backward": True, "parameters": [p.name for p in bad[:_MOST_NAMES]]}
        return Verdict("loss", facts=facts)

    def _trace(self, call: Call, backward: bool) -> Trace:
        module = call.layer.module()
        if module is None or call.circumstances is None:
            raise CannotReplay("The model or its input is gone.")
        trace = Trace()
        with replaying(module, call.circumstances, call.args, call.kwargs) as (args, kwargs), torch.enable_grad():
            output = self._switch.watched(module, args, kwargs, trace, self._lanes.models.known)
            if backward and (call.reached or call.is_routine):
                trace.run_backward(tensors_in(output), call.output_gradients)
        return trace

    def _by_gradients(self, passes: list[Backward], bad_loss: bool) -> Verdict:
        for one in passes:
            if one.calls and flawed_input(one.calls[0]):
                return Verdict("input", calls=one.calls)
        if bad_loss:
            flawed = next((parameter for parameter in self._by_order() if flaws_of([parameter.tensor])), None)
            return Verdict("forward", flawed.layer if flawed else None, exact=False)
        # Backward runs from the last layer to the first, so the fault lies at or just after the last bad gradient.
        bad = self._bad_gradients()
        facts = {"parameters": [parameter.name for parameter in reversed(bad[-_MOST_NAMES:])]}
        return Verdict("backward", bad[-1].layer if bad else None, exact=False, facts=facts)

    def _is_spoilt_after(self, layer: Layer) -> bool:
        """Whether the real pass had gone wrong before it got back to this layer."""
        later = (p for p in self._bad_gradients() if p.layer is not None and p.layer.model is layer.model)
        return any(parameter.weight.info.order > layer.left for parameter in later)

    def _bad_gradients(self) -> list[Parameter]:
        return [parameter for parameter in self._by_order() if flaws_of([parameter.tensor.grad])]

    def _by_order(self) -> list[Parameter]:
        return sorted(self._lanes.parameters(), key=lambda parameter: parameter.weight.info.order)


def _is_one_loss_function(backward: Backward) -> bool:
    return any(value == backward.loss for call in backward.calls for _, value, _ in call.terms)


def _labels(calls: list[Call]) -> dict[str, torch.Tensor]:
    """What a loss module was given or, failing that, the script's variables that are as long as the batch."""
    labels = [label for call in calls for label in call.labels]
    if labels:
        return {f"target{n or ''}": label for n, label in enumerate(labels[:_MOST_NAMES])}
    inputs = tensors_in((calls[0].args, calls[0].kwargs)) if calls else []
    for frame in script_frames() if inputs and inputs[0].ndim else ():
        found = {
            name: value
            for name, value in frame.f_locals.items()
            if type(value) in ORDINARY and value.shape[:1] == inputs[0].shape[:1] and not value.requires_grad
        }
        if found:
            others = [(name, value) for name, value in found.items() if all(value is not given for given in inputs)]
            return dict(others[:_MOST_NAMES])
    return {}
