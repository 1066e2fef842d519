"""What the profiler needs of PyTorch: the phases of a step, device events, tensors' memory, and its own profiler."""

from __future__ import annotations

import functools
import math
import multiprocessing
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from threading import get_ident
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from tensortap.injector.profiling import clock as phases
from tensortap.injector.profiling.framework import Block, Compiled, DeviceEvent, Framework
from tensortap.injector.profiling.profiler import Profiler
from tensortap.injector.session import Session
from tensortap.injector.torch import context, private

Function = Callable[..., Any]
_MOST_NODES = 20_000
#: Roughly what an autograd node takes, without the tensors that it saves.
_NODE_BYTES = 600


class TorchProfiling(Framework):
    """The tracker says which phase a call of a model belongs to, and on which `device` the model is."""

    def __init__(self, session: Session, undo: ExitStack) -> None:
        self._profiler = Profiler.of(session, undo)
        self._profiler.framework = self
        self.clock = self._profiler.clock
        self.device = torch.device("cpu")
        #: For each data set, by its identity, the phase of the call that followed its latest batch.
        self._uses: dict[int, int] = {}
        self._latest: int | None = None
        self._stop_own: Callable[[], None] | None = None
        if self._profiler.is_on:
            private.watch_loaders(undo, lambda drawing: drawing, self._timing_batches)
            private.watch_loader_processes(undo, self._expecting_loaders, self._becoming_a_loader)
            private.watch_profiler(undo, self._giving_way)

    def note_weight(self, weight: torch.Tensor) -> None:
        """A model with this weight is being run."""
        self._profiler.framework = self
        if not (weight.is_cpu or weight.is_meta):
            self.device = weight.device

    def begin_call(self, is_evaluation: bool) -> None:
        """A model that a data set runs, as a transform, is part of loading. The router ends the phase."""
        if self.clock.phase in (phases.SCRIPT, phases.UPDATE):
            phase = phases.EVALUATION if is_evaluation else phases.FORWARD
            if self._latest is not None:
                self._uses[self._latest] = phase
                self._latest = None
            self.clock.switch(phase)

    def time_communication(self, root: torch.Tensor) -> None:
        """DistributedDataParallel waits for its all-reduce in a callback after the pass. Ours comes first."""
        if root.grad_fn is not None:
            private.after_backward_pass(root.grad_fn, self._end_of_pass)

    @private.never_compiled
    def _end_of_pass(self) -> None:
        if self.clock.phase == phases.BACKWARD:
            self.clock.switch(phases.COMMUNICATION)

    def _timing_batches(self, original: Function) -> Function:
        clock = self.clock

        @private.never_compiled
        @functools.wraps(original)
        def next_data(iterator: Any) -> Any:
            if is_dynamo_compiling() or clock.phase != phases.SCRIPT or clock.thread != get_ident():
                return original(iterator)
            dataset = private.dataset_identity(iterator)
            try:
                clock.switch(phases.EVALUATION if self._uses.get(dataset) == phases.EVALUATION else phases.DATA)
                batch = original(iterator)
                self._latest = dataset
                return batch
            finally:
                clock.switch(phases.SCRIPT)

        return next_data

    def _expecting_loaders(self, original: Function) -> Function:
        @functools.wraps(original)
        def get_iterator(loader: Any) -> Any:
            if loader.num_workers:
                self._profiler.expect_loaders(loader.num_workers)
            return original(loader)

        return get_iterator

    def _becoming_a_loader(self, original: Function) -> Function:
        @functools.wraps(original)
        def create_fetcher(*args: Any, **kwargs: Any) -> Any:
            if torch.utils.data.get_worker_info() is not None and (parent := multiprocessing.parent_process()):
                self._profiler.become_loader(parent.pid or 0, "fetch")
            return original(*args, **kwargs)

        return create_fetcher

    def _giving_way(self, original: Function) -> Function:
        """Only one profiler can run, so ours ends when the script's begins."""

        @functools.wraps(original)
        def prepare(*args: Any, **kwargs: Any) -> Any:
            self._stop_own_profiler()
            return original(*args, **kwargs)

        return prepare

    def rank_and_size(self) -> tuple[int, int]:
        return context.rank_and_size()

    def is_on_device(self) -> bool:
        return self.device.type != "cpu"

    def device_event(self) -> DeviceEvent | None:
        if not private.has_started_cuda() or context.is_capturing():
            return None
        try:
            event = torch.cuda.Event(enable_timing=True)
        except RuntimeError:  # this build has none
            return None
        event.record(torch.cuda.current_stream(self.device))
        return event

    def device_bytes(self) -> float:
        if self.device.type == "mps":
            return float(torch.mps.current_allocated_memory())
        with suppress(AttributeError):  # this build has no allocator for CUDA
            if self.is_on_device() and private.has_started_cuda():
                return float(torch.cuda.memory_allocated(self.device.index))
        return math.nan

    def device_capacity(self) -> float:
        is_cuda = self.device.type == "cuda"
        return torch.cuda.get_device_properties(self.device).total_memory if is_cuda else math.nan

    def blocks_of(self, value: Any) -> Iterator[Block] | None:
        if not issubclass(type(value), torch.Tensor):
            return None
        blocks: list[Block] = context.run_unobserved(_blocks_of, value)
        return iter(blocks)

    def compiled(self) -> Iterator[Compiled]:
        for code, reasons in private.recompilations():
            yield Compiled("torch.compile", code, len(reasons) + 1, reasons[-1])

    def last_collective(self) -> str:
        return private.last_collective()

    def start_own_profiler(self, path: str) -> Callable[[], None] | None:
        if private.is_profiler_in_use():
            return None
        profile = torch.profiler.profile(record_shapes=True)
        profile.start()

        def stop() -> None:
            profile.stop()
            os.makedirs(os.path.dirname(path), exist_ok=True)
            profile.export_chrome_trace(f"{path}.pt.trace.json")

        self._stop_own = stop
        return self._stop_own_profiler

    def _stop_own_profiler(self) -> None:
        stop = self._stop_own
        self._stop_own = None
        if stop is not None:
            stop()


def _blocks_of(tensor: torch.Tensor) -> list[Block]:
    """A tensor's own memory, its gradient's, and that of the graph behind it."""
    with private.without_subclasses():
        blocks = [*_storage_of(tensor), *(_storage_of(tensor.grad) if tensor.is_leaf else ())]
        nodes = [tensor.grad_fn] if tensor.grad_fn is not None else []
        seen = set(nodes)
        for node in nodes:
            blocks.append(Block(node, _NODE_BYTES, is_of_graph=True))
            blocks += [one for _, saved in private.saved_tensors(node) for one in _storage_of(saved)]
            if len(nodes) < _MOST_NODES:
                nodes += (fresh := {one for one, _ in node.next_functions if one is not None} - seen)
                seen |= fresh
    return blocks


def _storage_of(tensor: torch.Tensor | None) -> list[Block]:
    with suppress(RuntimeError, NotImplementedError):  # sparse and other such tensors have no storage
        if tensor is not None and not tensor.is_meta:
            storage = private.local_tensor(tensor).untyped_storage()
            return [Block(("address", storage.data_ptr()), storage.nbytes())]
    return []
