"""What `routine` reads at each of its steps, worked out once for all of them."""

from __future__ import annotations

import math
from itertools import compress
from time import perf_counter

from tensortap.injector.recording.draft import Draft
from tensortap.injector.recording.recorder import Recorder
from tensortap.injector.recording.rows import Layout, Row
from tensortap.injector.torch.models import Parameter
from tensortap.injector.torch.moments import Moments, is_finite
from tensortap.injector.torch.ops import TorchOps
from tensortap.injector.torch.parameters import ParameterReader
from tensortap.injector.torch.pattern import Pattern


class Intake:
    """`weights` are the parameters whose values belong to a step, which may be more than its optimizer holds."""

    def __init__(
        self,
        recorder: Recorder,
        reader: ParameterReader,
        ops: TorchOps,
        pattern: Pattern,
        weights: list[Parameter],
        due: int,
    ) -> None:
        self._recorder, self._reader, self._ops, self._pattern, self._due = recorder, reader, ops, pattern, due
        scalars = [(pattern.objective, pattern.dtype), *((slot, "float64") for slot in pattern.lane.rates)]
        self._is_due = [bool(slot.collections & due) for slot, _ in scalars]
        self._scalars = Layout(
            [(slot.target(dtype, 0, ("value",), False, None), ()) for slot, dtype in compress(scalars, self._is_due)]
        )
        with_gradient = {id(tensor) for tensor in pattern.with_gradient}
        trained = [parameter for parameter in pattern.lane.parameters if id(parameter.tensor) in with_gradient]
        self._gradients = Moments(self.draft(), trained, True) if due & reader.gradients else None
        self._weights = Moments(self.draft(), weights, False) if due & reader.weights else None
        in_row = {id(tensor) for tensor in self._gradients.tensors} if self._gradients else ()
        self._not_in_row = [tensor for tensor in pattern.with_gradient if id(tensor) not in in_row]
        self._overhead = recorder.overhead
        self._row: Row | None = None
        self._draft: Draft | None = None

    def draft(self) -> Draft:
        return self._recorder.draft(self._due, self._ops)

    def read_gradients(self) -> bool:
        """Returns whether the expected parameters have one, and no others, and all are finite."""
        total, unchecked, moments = 0.0, self._not_in_row, self._gradients
        if moments is not None:
            if moments.tensors:
                began, self._row = perf_counter(), moments.read()
                self._overhead.reading += perf_counter() - began
                if self._row is None or not is_finite(self._row):
                    return False
            if moments.rest:
                self._draft = self.draft()
                if self._reader.read_gradients(self._draft, moments.rest, None) and len(moments.rest) == len(unchecked):
                    return all(tensor.grad is not None for tensor in unchecked) and self._has_no_other_gradient()
        began = perf_counter()
        for tensor in unchecked:
            if (gradient := tensor.grad) is None:
                return False
            total += gradient.sum().item()
        self._overhead.reading += perf_counter() - began
        return math.isfinite(total) and (not self._pattern.without_gradient or self._has_no_other_gradient())

    def _has_no_other_gradient(self) -> bool:
        return all(tensor.grad is None for tensor in self._pattern.without_gradient)

    def take_gradients(self) -> Draft | None:
        """For a step that turns out not to be routine after they were read."""
        if self._gradients is None:
            return None
        draft = self._draft or self.draft()
        if self._row is not None:
            draft.put_row(self._row)
        self._row = self._draft = None
        return draft

    def commit(self, scalars: list[float], activations: Draft | None) -> int | None:
        """Reads the weights and ends the step. Returns its number, or None if they are not as expected."""
        rows: list[Row] = [(self._scalars, list(compress(scalars, self._is_due)), None)] if self._scalars.given else []
        draft, moments = self._draft, self._weights
        if moments is not None:
            if moments.tensors:
                began, row = perf_counter(), moments.read()
                self._overhead.reading += perf_counter() - began
                if row is None:
                    return None
                rows.append(row)
            if moments.rest:
                self._reader.read_weights(draft := draft or self.draft(), moments.rest)
        if self._row is not None:
            rows.append(self._row)
        if activations is not None and draft is not None:
            activations.readings.update(draft.readings)
        self._row = self._draft = None
        return self._recorder.commit_rows(rows, activations or draft, self._ops)
