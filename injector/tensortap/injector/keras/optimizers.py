"""Updates by Keras's optimizers, and the scaling of a loss for mixed precision."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tensortap.injector.graph.forward_log import ForwardLog
from tensortap.injector.graph.models import ByIdentity
from tensortap.injector.graph.observer import OptimizerCall, Pairs
from tensortap.injector.graph.scope import Scope
from tensortap.injector.graph.wrappers import Function
from tensortap.injector.keras.backend import KerasBackend
from tensortap.injector.keras.tree import is_built_in

_PART = "updates"
#: Settings that rules read, under the names that they have in every trial.
_SETTINGS = {"epsilon": "eps", "momentum": "momentum", "weight_decay": "weight_decay", "clipnorm": "clipnorm"}


class OptimizerPatches:
    def __init__(self, scope: Scope, backend: KerasBackend) -> None:
        self._scope = scope
        self._backend = backend
        #: Optimizers that a loss-scaling one wraps. Under a strategy it calls them on other threads.
        self._inner: ByIdentity[bool] = ByIdentity()

    def apply(self, original: Function) -> Function:
        """Wraps Keras 3's update, whose gradients still carry the loss scale."""

        @functools.wraps(original)
        def apply(optimizer: Any, /, grads: Any, trainable_variables: Any = None) -> Any:
            if not self._watches(optimizer):
                return original(optimizer, grads, trainable_variables)
            given = None if trainable_variables is None else list(trainable_variables)
            pairs = list(zip(grads, _variables_of(optimizer) if given is None else given, strict=False))
            return self._watched(optimizer, pairs, lambda: original(optimizer, grads, given))

        return apply

    def apply_gradients(self, original: Function) -> Function:
        """Wraps Keras 2's update."""

        @functools.wraps(original)
        def apply_gradients(optimizer: Any, /, grads_and_vars: Any, *args: Any, **kwargs: Any) -> Any:
            if not self._watches(optimizer):
                return original(optimizer, grads_and_vars, *args, **kwargs)
            pairs = list(grads_and_vars)
            return self._watched(optimizer, pairs, lambda: original(optimizer, pairs, *args, **kwargs))

        return apply_gradients

    def stateless_apply(self, stateless_scope: Any, original: Function) -> Function:
        """Wraps Keras 3's update on JAX, where variables have values only inside a scope."""
        scope = self._scope

        def within(variables: list[Any], values: list[Any], work: Function, *args: Any) -> Any:
            with stateless_scope(state_mapping=list(zip(variables, values, strict=True)), initialize_variables=False):
                return work(*args)

        @functools.wraps(original)
        def stateless_apply(optimizer: Any, /, optimizer_variables: Any, grads: Any, trainable_variables: Any) -> Any:
            if not self._watches(optimizer):
                return original(optimizer, optimizer_variables, grads, trainable_variables)
            trained = _variables_of(optimizer)
            pairs = list(zip(grads, trained, strict=False))
            before = [*trained, *optimizer.variables], [*trainable_variables, *optimizer_variables]
            update = scope.guard(_PART, within, *before, self._before, optimizer, pairs)
            result = self._unwatched(lambda: original(optimizer, optimizer_variables, grads, trainable_variables))
            if update is not None:
                after = before[0], [*result[0], *result[1]]
                scope.guard(_PART, within, *after, scope.observer.after_update, self._backend, update)
            return result

        return stateless_apply

    def scale_loss(self, original: Function) -> Function:
        @functools.wraps(original)
        def scale_loss(optimizer: Any, /, loss: Any) -> Any:
            if self._scope.thread.logs and not callable(loss):
                self._scope.guard(_PART, self._note_scale, optimizer, loss)
            return original(optimizer, loss)

        return scale_loss

    def current_rate(self, original: Function) -> Function:
        """The method through which an optimizer calls its schedule."""

        @functools.wraps(original)
        def current_rate(optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
            rate = original(optimizer, *args, **kwargs)
            if (rates := self._scope.thread.rates) is not None:
                rates.append((self._backend.context(), rate))
            return rate

        return current_rate

    def _before(self, optimizer: Any, pairs: Pairs) -> OptimizerCall:
        scope = self._scope
        backend = self._backend
        inner = getattr(optimizer, "inner_optimizer", optimizer)
        if inner is not optimizer:
            self._inner.put(inner, True)
        update = OptimizerCall(
            optimizer,
            type(inner).__name__,
            pairs,
            rate=self._value(_rate(inner)),
            scale=self._scale(optimizer) if hasattr(optimizer, "scale_loss") else None,
            settings=lambda: _settings(inner),
            state=lambda: _state(inner, pairs),
            moves_each_time=not getattr(inner, "gradient_accumulation_steps", None),
            updates=self._value(_count(inner)),
        )
        if update.rate is None:
            scope.thread.rates = []
            update.late_rate = functools.partial(self._rate_used, inner)
        if inner is not optimizer and backend.is_compiling():
            update.was_skipped = functools.partial(self._was_skipped, optimizer, self._scale(optimizer))
        if not backend.watches_own_loops:
            log = scope.thread.logs[-1] if scope.thread.logs else ForwardLog(backend.context())
            scope.observer.backward(backend, log, log.loss, pairs)
            log.layer_ios = []
            log.terms = []
            log.loss = None
        passes = scope.thread.passes
        scope.thread.passes = []
        covered = not backend.watches_own_loops or (backend.context() is not None and passes == [id(backend.context())])
        scope.observer.before_update(backend, update, with_tensors=not covered)
        return update

    def _watches(self, optimizer: Any) -> bool:
        thread = self._scope.thread
        backend = self._backend
        in_sight = backend.watches_own_loops or bool(self._scope.logs_here(backend))
        return in_sight and not thread.updating and not self._inner.get(optimizer) and backend.is_watchable()

    def _rate_used(self, optimizer: Any) -> Any:
        """What the script's own schedule gave the optimizer. tf-keras keeps that in a variable."""
        thread = self._scope.thread
        rates = [rate for context, rate in thread.rates or () if context == self._backend.context()]
        thread.rates = None
        rate = rates[0] if rates else vars(optimizer).get("_current_learning_rate")
        if rate is None:
            reason = (
                "The optimizer calls the script's own schedule inside a branch, and it is not called a second time."
            )
            self._scope.observer.recorder.gap("The learning rate", reason)
        return self._value(rate)

    def _watched(self, optimizer: Any, pairs: Pairs, run: Callable[[], Any]) -> Any:
        scope = self._scope
        update = scope.guard(_PART, self._before, optimizer, pairs) if pairs else None
        result = self._unwatched(run)
        if update is not None:
            scope.guard(_PART, scope.observer.after_update, self._backend, update)
        return result

    def _unwatched(self, run: Callable[[], Any]) -> Any:
        """Runs an update unobserved, since one optimizer may call others, and take gradients of its own."""
        self._scope.thread.updating = True
        try:
            return run()
        finally:
            self._scope.thread.updating = False

    def _note_scale(self, optimizer: Any, loss: Any) -> None:
        """Logs the scale and the unscaled loss. The scaled one may overflow, so it cannot be divided again."""
        if (scale := self._scale(optimizer)) is not None:
            for log in self._scope.logs_here(self._backend):
                log.scale = scale
                log.unscaled = self._backend.mean(self._backend.tensor(loss))
                log.may_skip = hasattr(optimizer, "inner_optimizer") and getattr(optimizer, "dynamic", True)

    def _was_skipped(self, optimizer: Any, earlier_scale: Any) -> Any:
        """Whether the update was dropped. The count of finite steps also starts again when the scale is raised."""
        counts = (getattr(optimizer, name, None) for name in ("step_counter", "dynamic_counter"))
        if (count := next((count for count in counts if count is not None), None)) is None:
            return None
        return (self._value(count) <= 0) & (self._scale(optimizer) <= earlier_scale)

    def _scale(self, optimizer: Any) -> Any:
        for name in ("loss_scale", "dynamic_scale", "initial_scale", "loss_scale_factor"):
            if (scale := getattr(optimizer, name, None)) is not None:
                return self._value(np.float32(scale) if isinstance(scale, int | float) else scale)
        return None

    def _value(self, value: Any) -> Any:
        if value is None:
            return None
        return self._backend.read(np.float64(value) if isinstance(value, int | float) else value)


def _variables_of(optimizer: Any) -> list[Any]:
    return list(getattr(getattr(optimizer, "inner_optimizer", optimizer), "_trainable_variables", ()))


def _rate(optimizer: Any) -> Any:
    """This step's learning rate, or None if it would take a call of the script's own code."""
    own = vars(optimizer)
    rate = own["_hyper"].get("learning_rate") if "_hyper" in own else own.get("_learning_rate")
    if not callable(rate):
        return rate
    if not (is_built_in(type(rate)) and hasattr(rate, "get_config")):
        return None
    return rate(optimizer.iterations if (count := _count(optimizer)) is None else count)


def _count(optimizer: Any) -> Any:
    """The variable that counts updates. Asking the oldest optimizers for `iterations` would create it."""
    own = vars(optimizer)
    return own.get("_iterations", own.get("iterations"))  # the second in Keras 3.0 to 3.4


def _settings(optimizer: Any) -> dict[str, Any]:
    own = vars(optimizer)
    return {name: own[key] for key, name in _SETTINGS.items() if isinstance(own.get(key), int | float)}


def _state(optimizer: Any, pairs: Pairs) -> Iterator[tuple[Any, str, Any]]:
    """Keras's optimizers keep each kind of state in a list with an item for each variable; the oldest keep slots."""
    own = vars(optimizer)
    for _, variable in pairs:
        if "_slots" in own:
            shared = variable._distributed_container() if hasattr(variable, "_distributed_container") else variable
            for key, value in own["_slots"].get(getattr(shared, "_unique_id", None), {}).items():
                yield variable, key, value
            continue
        indices = own.get("_trainable_variables_indices") or own.get("_index_dict") or {}
        index = indices.get(optimizer._var_key(variable))
        for key, values in own.items() if index is not None else ():
            is_state = isinstance(values, list) and len(values) == len(indices) and "variables" not in key
            if is_state and hasattr(values[index], "assign") and values[index] is not variable:
                yield variable, key.lstrip("_"), values[index]
