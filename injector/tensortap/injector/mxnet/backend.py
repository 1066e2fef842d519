"""MXNet's arrays. A report is delivered at once, which waits for the engine."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import mxnet as mx
import numpy as np

from tensortap.injector.host.arrays import Rows, sampled
from tensortap.injector.host.reports import Report, converted
from tensortap.injector.host.summaries import Summary, is_worth_it, reduced, summarized, three_axes
from tensortap.injector.mxnet.replay import Replayed


class MXNetBackend:
    """`tracing` stands for the graph of a hybridized block while that is built."""

    def __init__(self) -> None:
        self.tracing: object = None

    def context(self) -> object:
        return self.tracing

    def replica(self) -> tuple[int, int]:
        return 0, 1

    def tensor(self, value: Any) -> Any:
        if isinstance(value, mx.nd.sparse.RowSparseNDArray):
            return Rows(value.indices, value.data)
        return value if isinstance(value, mx.nd.NDArray | mx.sym.Symbol) else None

    def read(self, variable: Any) -> Any:
        if isinstance(variable, mx.nd.NDArray):
            return variable
        return variable._data[0] if variable._data else None

    def mean(self, tensor: Any) -> Any:
        return tensor.asnumpy().mean(dtype="float64")

    def rows(self, tensor: Any) -> Any:
        return len(tensor) if tensor.ndim else None

    def energies(self, tensors: Sequence[Any]) -> Any:
        dense = [x.as_nd_ndarray() for x in tensors if x.size and x.stype == "default"]
        arrays = [x.astype("float32", copy=False).as_in_context(dense[0].context) for x in dense]
        return mx.nd.multi_sum_sq(*arrays, num_arrays=len(arrays)) if arrays else None

    def send(self, report: Report) -> None:
        summarized(report, _summary).deliver(lambda tensors: converted(tensors, _to_array))


def _is_on_host(array: Any) -> bool:
    return bool(array.context.device_type.startswith("cpu"))


def _summary(value: Any, unit_axis: int) -> Any:
    array = value.array if isinstance(value, Replayed) else value
    if _is_on_host(array) or array.stype != "default" or not is_worth_it(np.dtype(array.dtype).name, array.size):
        return array
    with mx.util.np_shape(True), array.context:
        x = array.as_np_ndarray()
        fields = reduced(mx.np, x.astype("float32", copy=False).reshape(three_axes(x.shape, unit_axis)))
        return Summary(*fields, np.array(x.shape), sampled(x.reshape(-1), x.size))


def _to_array(value: Any) -> Any:
    value = value.array if isinstance(value, Replayed) else value
    return value.asnumpy() if hasattr(value, "asnumpy") else value
