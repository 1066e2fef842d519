"""The steps of `fit`, `evaluate` and `predict`, and their metrics."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tensortap.core.format.events.loop import WatchedMetricEvent
from tensortap.core.modes import ModeKeys
from tensortap.injector.graph.forward_log import ForwardLog
from tensortap.injector.graph.history import NewVariables
from tensortap.injector.graph.observer import OptimizerCall
from tensortap.injector.graph.scope import Scope
from tensortap.injector.graph.wrappers import Function, unconverted, with_context
from tensortap.injector.keras.backend import KerasBackend
from tensortap.injector.keras.tree import describe, is_built_in
from tensortap.injector.session import Session

MODES = {"train": ModeKeys.TRAIN, "test": ModeKeys.EVAL, "predict": ModeKeys.PREDICT}
#: In calls of the step function. The ends of shorter epochs come too often to keep each in case it is the last.
_LONG_EPOCH = 16
_PART = "Keras's steps"
#: The attribute of our wrapper of a model's method: the patches that made it, and what the instance had before.
_MARK = "_tensortap"
_WRAPPED = (*(f"{mode}_step" for mode in MODES), "compute_loss")


class StepPatches:
    def __init__(self, session: Session, scope: Scope, backend: KerasBackend) -> None:
        self._session = session
        self._models: list[weakref.ref[Any]] = []
        self._scope = scope
        self._backend = backend
        self._is_last_epoch = False

    def release_models(self) -> None:
        for model in filter(None, (reference() for reference in self._models)):
            _release(model)

    def make_function(self, mode: str, original: Function) -> Function:
        name = f"{mode}_function"

        @functools.wraps(original)
        def make(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            if mode == "predict" and self._session.is_on_standby and self._session.current is None:
                return original(model, *args, **kwargs)
            self._scope.guard(_PART, self._watch, model, mode)
            earlier = getattr(model, name, None)
            result = original(model, *args, **kwargs)
            made = getattr(model, name)
            if made is not earlier and not self._backend.unsupported_reason(model):
                vars(model)[name] = self._backend.calling(made)
            return result

        return make

    def batch_end(self, mode: str, original: Function) -> Function:
        @functools.wraps(original)
        def on_batch_end(callbacks: Any, /, batch: Any, logs: Any = None) -> Any:
            if logs and not self._backend.unsupported_reason(callbacks.model):
                self._scope.guard("metrics", lambda: self._scope.observer.metrics(MODES[mode], _numbers(logs)))
            if mode == "train":
                self._scope.guard(_PART, self._predict_last_step, callbacks, batch + 1)
            return original(callbacks, batch, logs)

        return on_batch_end

    def epoch_begin(self, original: Function) -> Function:
        def begin(callbacks: Any, epoch: int) -> None:
            self._is_last_epoch = epoch + 1 >= ((getattr(callbacks, "params", None) or {}).get("epochs") or 0)
            self._scope.observer.dispatcher.data.is_last_epoch = self._is_last_epoch
            self._predict_last_step(callbacks, 0)
            self._note_watched_metrics(callbacks)

        @functools.wraps(original)
        def on_epoch_begin(callbacks: Any, /, epoch: Any, logs: Any = None) -> Any:
            self._scope.guard(_PART, begin, callbacks, epoch)
            return original(callbacks, epoch, logs)

        return on_epoch_begin

    def end(self, mode: str, original: Function) -> Function:
        def commit() -> None:
            dispatcher = self._scope.observer.dispatcher
            dispatcher.run(dispatcher.commit)
            dispatcher.training.last_step.is_near = None
            dispatcher.training.history.has_fitted |= mode == "train"

        @functools.wraps(original)
        def on_end(*args: Any, **kwargs: Any) -> Any:
            self._scope.guard(_PART, commit)
            return original(*args, **kwargs)

        return on_end

    def _note_watched_metrics(self, callbacks: Any) -> None:
        for callback in getattr(callbacks, "callbacks", ()):
            metric, mode = (vars(callback).get(name) for name in ("monitor", "mode"))
            if type(metric) is str and type(mode) is str and mode != "auto" and is_built_in(type(callback)):
                event = WatchedMetricEvent(step=0, callback=type(callback).__name__, metric=metric, mode=mode)
                self._scope.observer.recorder.note(event, event.callback)

    def _predict_last_step(self, callbacks: Any, done: int) -> None:
        """Tells whether `fit` may end with its next call of the step function. Early stopping ends it with an epoch."""
        steps = (getattr(callbacks, "params", None) or {}).get("steps")
        is_near = None
        if steps and done < steps and not self._backend.unsupported_reason(callbacks.model):
            setting = getattr(callbacks.model, "steps_per_execution", None)  # tf-keras has it in a variable
            at_once = int(setting.numpy() if setting is not None and hasattr(setting, "numpy") else setting or 1)
            is_near = done + at_once >= steps and (self._is_last_epoch or steps >= _LONG_EPOCH * at_once)
        self._scope.observer.dispatcher.training.last_step.is_near = is_near

    def _watch(self, model: Any, mode: str) -> None:
        """Wraps a model's step on the instance, since a subclass may have its own. Keras saves no functions."""
        if reason := self._backend.unsupported_reason(model):
            self._scope.observer.recorder.gap("Keras's names, metrics and activations", reason)
            return
        if any(getattr(vars(model).get(name), _MARK, (self,))[0] is not self for name in _WRAPPED):
            _release(model)  # an earlier recording has wrapped it
        if not hasattr(getattr(model, f"{mode}_step"), _MARK):
            vars(model)[f"{mode}_function"] = None  # it may have been traced before the recording began
            self._models = [*(one for one in self._models if one() is not None), weakref.ref(model)]
        if mode == "train" and model.built and not hasattr(model.train_step, _MARK):
            self._scope.register_variables(NewVariables(model.trainable_weights, model.weights, self._backend.value))
        step: Function = functools.partial(self._step, model, mode)
        for name, wrap in {f"{mode}_step": step, "compute_loss": self._compute_loss}.items():
            if not hasattr(method := getattr(model, name), _MARK):
                wrapper = wrap(method)
                setattr(wrapper, _MARK, (self, vars(model).get(name)))
                vars(model)[name] = wrapper

    def _step(self, model: Any, mode: str, original: Function) -> Function:
        return self._backend.wrapped(with_context(original, functools.partial(self._logged, model, mode)))

    @contextmanager
    def _logged(self, model: Any, mode: str, args: tuple[Any, ...]) -> Iterator[None]:
        scope = self._scope
        backend = self._backend
        thread = scope.thread
        if thread.logs or not backend.is_watchable():
            yield
            return
        scope.guard(_PART, lambda: scope.observer.models.add(model, describe))
        log = ForwardLog(backend.context())
        thread.logs = [log]
        try:
            with backend.step(model, args):
                yield
                if mode != "train":
                    scope.guard(_PART, scope.observer.forward, backend, log, MODES[mode])
                elif log.loss is not None and not backend.watches_own_loops:
                    scope.guard(_PART, self._without_update, model, log)
        finally:
            thread.logs = []

    def _without_update(self, model: Any, log: ForwardLog) -> None:
        """A `train_step` that has a loss, and was not seen to call its optimizer."""
        observer = self._scope.observer
        backend = self._backend
        variables = model.trainable_variables
        if not backend.is_compiling():
            observer.unfinished(backend, log, log.loss, variables)
        elif isinstance(log.gradients, list | tuple) and len(log.gradients) == len(variables):
            observer.recorder.gap(
                "The learning rate, the optimizer's state, and which updates were skipped",
                "The compiled train_step updates its weights by hand or in a branch, which tensors cannot leave.",
            )
            pairs = list(zip(log.gradients, variables, strict=True))
            update = OptimizerCall(model, type(model.optimizer).__name__, pairs, moves_each_time=False)
            observer.backward(backend, log, log.loss, pairs)
            observer.before_update(backend, update, with_tensors=False)
            observer.after_update(backend, update)
        else:
            observer.recorder.gap("Some TRAIN steps", "The compiled train_step calls no optimizer outside a branch.")

    def _compute_loss(self, original: Function) -> Function:
        note: Function = unconverted(lambda loss: self._scope.guard(_PART, self._note_loss, loss))

        @functools.wraps(original, updated=())
        def compute_loss(*args: Any, **kwargs: Any) -> Any:
            loss = original(*args, **kwargs)
            note(loss)
            return loss

        return compute_loss

    def _note_loss(self, loss: Any) -> None:
        if (tensor := self._backend.tensor(loss)) is not None:
            for log in self._scope.logs_here(self._backend):
                log.loss = self._backend.mean(tensor)


def _release(model: Any) -> None:
    """Takes our wrappers off a model, and drops the functions that Keras made of them."""
    own = vars(model)
    for name in _WRAPPED:
        if mark := getattr(own.get(name), _MARK, None):
            del own[name]
            if mark[1] is not None:
                own[name] = mark[1]
            made = [name.replace("_step", "_function"), *["train_tf_function"] * (name == "train_step")]
            own.update({function: None for function in made if function in own and function != name})


def _numbers(logs: Mapping[str, Any]) -> dict[str, float]:
    """The metrics that are one number each."""
    return {name: float(value) for name, value in numeric_logs(logs) if getattr(value, "shape", ()) == ()}


def numeric_logs(logs: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in logs.items():
        if isinstance(value, Mapping):
            yield from numeric_logs(value)
        elif isinstance(value, int | float) or hasattr(value, "shape"):
            yield str(name), value.detach() if hasattr(value, "detach") else value
