"""Takes a call's arguments and results apart into passes, and tells which model and attempt each belongs to."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from tensortap.core.modes import ModeKeys
from tensortap.injector.console import say
from tensortap.injector.jax import arrays, marks
from tensortap.injector.jax.arrays import Measured
from tensortap.injector.jax.marks import Differentiated, Optimizer, Shapes
from tensortap.injector.jax.passes import Pass
from tensortap.injector.jax.private import JittedCall
from tensortap.injector.jax.program import Evaluation, Program, TracedPass
from tensortap.injector.jax.purposes import Purposes
from tensortap.injector.jax.training import Training
from tensortap.injector.recording.lineage import MOST_ATTEMPTS
from tensortap.injector.session import Session

Outputs = Sequence[Any]
#: Models that take turns, as a GAN's do, have all begun to train within this many steps.
_FIRST_TURNS = 8
_MOST_MODELS = 16
#: The arguments of a step are kept until its numbers have come, if they have no more elements than this.
_MOST_KEPT = 1 << 24
_NO_LOSS = (
    "The step does not return it, so it is recorded only together with the gradients. Use jax.value_and_grad, and "
    "return the loss."
)


class Steps:
    def __init__(self, session: Session, guard: Callable[..., Any]) -> None:
        self._session = session
        self._guard = guard
        self._current: Training | None = None
        self._purposes: list[Purposes] = []

    @property
    def training(self) -> Training | None:
        """That of the attempt under way, if it has trained."""
        current = self._current
        return current if current is not None and current.recorder is self._session.current else None

    def finish(self, is_closing: bool) -> None:
        """Writes all that is pending."""
        if (training := self._current) is not None:
            for purposes in self._purposes:
                purposes.evaluate_held()
            training.finish(is_closing)

    def leave_out(self, what: str, reason: str) -> None:
        self._session.idle_reason = reason
        self._session.recorder()
        if self._session.gap(what, reason):
            say(f"{what} are not recorded. {reason}")

    def begin(self, program: Program, call: JittedCall, outputs: Outputs | None) -> Callable[[Outputs], None] | None:
        """Reads a call's arguments, and returns what reads its outputs. It may have run already, and given those."""
        if outputs is None and arrays.any_deleted(call.inputs):  # JAX is about to refuse the call
            return None
        if program.evaluation is not None:
            return self._begin_evaluation(program.evaluation, call)
        begun = []
        for traced in program.passes:
            inputs = dict(enumerate(call.inputs))
            inputs.update({value: _unchanging(inputs[value]) for value in traced.parameters})
            weights = [inputs[value] for value in traced.parameters]
            seen = Pass(traced.keys, traced.shapes, weights, traced, inputs)
            seen.optimizer = traced.optimizer if traced.updates else _latest_optimizer(traced.shapes)
            if outputs is not None:
                seen.gradients = [outputs[place] for place in traced.returned_gradients]
            if found := self._find_model(seen):
                training, purposes = found
                names, replay = traced.numbers
                seen.numbers = dict(zip(names, replay(call.inputs), strict=True)) if names else {}
                if traced.returned_loss is None and "loss" not in names:
                    training.recorder.gap("The loss at every step", _NO_LOSS)
                seen.is_repeat = purposes.model.was_given(weights)
                purposes.begin(seen)
                _keep_what_lasts(seen, traced, call)
                begun.append(functools.partial(_end, purposes, seen, traced, weights))

        def end(outputs: Outputs) -> None:
            for one in begun:
                one(outputs)

        return end

    def add_eager(self, eager: Differentiated) -> None:
        shapes = tuple(np.shape(weight) for weight in eager.parameters)
        weights = list(map(_unchanging, eager.parameters))
        seen = Pass(eager.keys, shapes, weights, gradients=eager.gradients, numbers={"loss": eager.loss})
        seen.optimizer = _latest_optimizer(shapes)
        if eager.keys and (found := self._find_model(seen)):
            purposes = found[1]
            seen.is_repeat = purposes.model.was_given(weights)
            purposes.begin(seen)
            purposes.model.note_arrays(weights, ())
            seen.measure(weights)
            purposes.end(seen)
            if sum(map(math.prod, shapes)) > _MOST_KEPT:
                seen.let_go()

    def _begin_evaluation(self, evaluation: Evaluation, call: JittedCall) -> Callable[[Outputs], None] | None:
        if (training := self.training) is None:
            return None
        model = next((one for one in training.models if evaluation.rows_for(one.shapes) is not None), None)
        if model is None:
            return None
        if evaluation.is_a_sum != model.is_a_sum:
            reason = "One of them and the training loss is a sum over the batch and the other a mean."
            training.recorder.gap("Evaluation losses", reason)
            return None
        loss = evaluation.loss
        numbers = {} if loss.total is None else {"total": arrays.copies([call.inputs[loss.total]])[0]}
        rows = evaluation.rows_for(model.shapes) or 0
        return lambda outputs: training.evaluate(model, Measured({**numbers, "loss": outputs[loss.output]}), rows)

    def _find_model(self, seen: Pass) -> tuple[Training, Purposes] | None:
        """None for a pass that is not recorded. Beside a model, a bare array is an input, as in a saliency map."""
        training = self.training or self._start()
        if training is None:
            return None
        if seen.keys == ("",) and any(one.keys != seen.keys for one in training.models):
            return None
        alike = [one for one in self._purposes if one.model.keys == seen.keys and one.model.shapes == seen.shapes]
        if known := [x for x in alike if x.model.has_returned(seen.weights) or x.model.was_given(seen.weights)]:
            return training, known[0]
        training.settle()
        if known := [one for one in alike if not one.model.is_reset_in(seen.weights)]:
            return training, known[0]
        steps = training.recorder.steps_begun(ModeKeys.TRAIN)
        if alike and steps < 2 and not alike[0].model.is_held:  # the script has warmed up, and dropped the result
            return training, alike[0]
        is_resized = any(set(one.keys) == set(seen.keys) for one in training.models) and steps >= _FIRST_TURNS
        if ((alike and steps >= 2) or is_resized) and self._session.destination.turn + 1 < MOST_ATTEMPTS:
            self.finish(True)
            self._session.next_attempt()
            return self._find_model(seen)
        if alike and steps >= 2:
            return training, alike[0]
        if len(training.models) >= _MOST_MODELS:
            training.recorder.gap("Further models", f"Only {_MOST_MODELS} trees of parameters are recorded.")
            return None
        model = training.add_model(seen)
        model.note_samples(Measured({}, seen.weights).samples)
        self._purposes.append(Purposes(training, model))
        return training, self._purposes[-1]

    def _start(self) -> Training | None:
        if jax.process_count() > 1:
            reason = "JAX runs in several processes, which would all have to read their arrays at the same steps."
            self.leave_out("The steps of JAX", reason)
            return None
        recorder = self._session.recorder()
        self._current = training = Training(recorder)
        self._purposes = []
        recorder.before_close.insert(0, functools.partial(self._guard, self.finish, True))
        return training


def _unchanging(weight: Any) -> Any:
    """A script may update a NumPy array in place."""
    return weight.copy() if isinstance(weight, np.ndarray) else weight


def _keep_what_lasts(seen: Pass, traced: TracedPass, call: JittedCall) -> None:
    """Keeps the arguments that explain a NaN. Donated ones are copied, if that is cheap."""
    donated = [value for value in traced.inputs if call.donated[value]]
    kept = traced.inputs if traced.elements <= _MOST_KEPT else traced.batch
    inputs = {value: seen.inputs[value] for value in kept if not call.donated[value]}
    if donated and traced.elements - traced.batch_elements <= arrays.SMALL:
        donated = [x for x in donated if x not in traced.batch or traced.batch_elements <= arrays.SMALL]
        inputs.update(zip(donated, arrays.copies([call.inputs[value] for value in donated]), strict=True))
    seen.inputs = inputs
    seen.weights = [inputs[x] for x in traced.parameters] if inputs.keys() >= set(traced.parameters) else ()


def _end(purposes: Purposes, seen: Pass, traced: TracedPass, given: Sequence[Any], outputs: Outputs) -> None:
    weights = list(given)
    if traced.updates:
        weights = [old if place is None else outputs[place] for old, place in zip(given, traced.updated, strict=True)]
    if traced.returned_loss is not None:
        seen.numbers["loss"] = outputs[traced.returned_loss.output]
    seen.gradients = [outputs[place] for place in traced.returned_gradients]
    purposes.model.note_arrays(given, weights if traced.updates else ())
    seen.measure(weights)
    purposes.end(seen)
    if not seen.weights:
        seen.gradients = ()


def _latest_optimizer(shapes: Shapes) -> Optimizer | None:
    """The latest update of such parameters, which for a pass that makes none itself is that of the step before."""
    wanted = Counter(shapes)
    return next((one for one in reversed(marks.optimizers) if Counter(one.shapes) == wanted), None)
