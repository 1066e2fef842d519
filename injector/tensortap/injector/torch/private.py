"""Every use of a name that PyTorch does not make public.

A name that this version of PyTorch lacks is replaced by a stand-in and listed in `missing`, which costs only the
feature that needs it. Where an older version has another way to the same end, that way is taken.
"""

from __future__ import annotations

import functools
import json
import math
import re
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from operator import attrgetter
from types import CodeType, MethodType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn
from torch.utils.data import dataloader

from tensortap.injector.patches import patch

Function = TypeVar("Function", bound=Callable[..., Any])
#: For each feature that is lost, the name that it needs.
missing: dict[str, str] = {}


def _find(name: str, feature: str = "", stand_in: Any = None) -> Any:
    try:
        return attrgetter(name)(torch)
    except AttributeError:
        if feature:
            missing.setdefault(feature, f"torch.{name}")
        return stand_in


def _no(*_: Any) -> bool:
    return False


# Tensors

#: Counts the writes to a tensor.
version: Callable[[torch.Tensor], int] = attrgetter("_version")
#: The tensor that a view is of, or None.
view_base: Callable[[torch.Tensor], torch.Tensor | None] = attrgetter("_base")
foreach_copy = _find("_foreach_copy_") or (lambda to, of: [a.copy_(b) for a, b in zip(to, of, strict=True)])
_foreach_norm = _find("_foreach_norm")
without_subclasses = _find("_C.DisableTorchFunctionSubclass", "Tensor subclasses", nullcontext)


def foreach_norm(tensors: list[torch.Tensor], order: float) -> list[torch.Tensor]:
    """The norms of tensors of one type, in at least float32."""
    wider = {"dtype": torch.float32} if tensors[0].itemsize < 4 else {}
    if _foreach_norm is not None:
        with suppress(TypeError):  # older versions take no dtype
            return list(_foreach_norm(tensors, order, **wider))
    return [torch.linalg.vector_norm(x, order, **wider) for x in tensors]


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], tree: Any) -> Any:
    return _find("utils._pytree.tree_map_only")(torch.Tensor, function, tree)


def _dtensor_module() -> Any:
    public = sys.modules.get("torch.distributed.tensor")
    return public if hasattr(public, "DTensor") else sys.modules.get("torch.distributed._tensor")


def is_dtensor(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, getattr(_dtensor_module(), "DTensor", ()))


def local_tensor(tensor: Any) -> torch.Tensor:
    """This worker's piece of a DTensor, which `to_local` would give through autograd. Any other tensor as it is."""
    local: torch.Tensor = getattr(tensor, "_local_tensor", tensor)
    return local


def shard_offset(tensor: Any) -> tuple[int, ...]:
    locate = _dtensor_module()._utils.compute_local_shape_and_global_offset
    return tuple(map(int, locate(tensor.shape, tensor.device_mesh, tensor.placements)[1]))


def is_interleaved(placement: Any) -> bool:
    return type(placement).__name__ == "_StridedShard"


def is_flattened_by_fsdp(parameter: torch.Tensor) -> bool:
    return getattr(parameter, "_fsdp_flattened", False) or getattr(parameter, "_is_flat_param", False)


def loss_scale(scaler: torch.amp.GradScaler) -> torch.Tensor | None:
    """Unlike `get_scale`, this does not wait for the device."""
    return scaler._scale


# Modules. Their public iterators may be overridden by the script, whose code must not run.

children: Callable[[nn.Module], Mapping[str, nn.Module | None]] = attrgetter("_modules")
own_parameters: Callable[[nn.Module], Mapping[str, nn.Parameter | None]] = attrgetter("_parameters")
own_buffers: Callable[[nn.Module], dict[str, torch.Tensor | None]] = attrgetter("_buffers")
unsaved_buffers: Callable[[nn.Module], set[str]] = attrgetter("_non_persistent_buffers_set")
#: The attributes in which a module keeps its children and its parameters.
REGISTRIES = ("_modules", "_parameters")
#: Classes that wrap a model without being part of it, and the child that they wrap.
WRAPPERS = {
    "OptimizedModule": "_orig_mod",
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "ActivationWrapper": "_checkpoint_wrapped_module",
}
LOSS_BASE = _find("nn.modules.loss._Loss", "Loss modules that are not named as such", ())
NORM_BASE = _find("nn.modules.batchnorm._NormBase", "The check for batch norm in eval mode", ())
DROPOUT_BASE = _find("nn.modules.dropout._DropoutNd", "The check for dropout in eval mode", ())


def is_compiled_in_place(module: nn.Module) -> bool:
    return getattr(module, "_compiled_call_impl", None) is not None


def callee_of(call: Callable[..., Any]) -> Callable[[Any], Callable[..., Any]]:
    """Gives, for a module, what `Module.__call__` would run. Running that instead adds no frame to the stack."""
    if call is _find("nn.Module._wrapped_call_impl"):
        return lambda module: module._compiled_call_impl or module._call_impl
    return functools.partial(MethodType, call)


# Data loaders and checkpoints

_LOADERS = "The indices and the order of a data loader's batches"
#: The class of all iterators over a DataLoader, and those that have a way of their own to get the next batch.
_ITERATOR, *_ITERATORS = (
    _find(f"utils.data.dataloader._{kind}DataLoaderIter.{method}", _LOADERS)
    and vars(dataloader)[f"_{kind}DataLoaderIter"]
    for kind, method in [("Base", "_next_index"), ("SingleProcess", "_next_data"), ("MultiProcessing", "_next_data")]
)


class Loading(NamedTuple):
    """What an iterator over a DataLoader works from. `sampler` gives the indices of each batch."""

    dataset: Any
    sampler: Any
    workers: int
    is_in_order: bool


def watch_loaders(undo: ExitStack, drawing: Callable[[Any], Any], delivering: Callable[[Any], Any]) -> None:
    """Wraps the methods by which an iterator draws the next batch's indices, and gets the next batch."""
    if _LOADERS not in missing:
        patch(undo, _ITERATOR, "_next_index", drawing)
        for iterator in _ITERATORS:
            patch(undo, iterator, "_next_data", delivering)


def watch_loader_processes(undo: ExitStack, starting: Callable[[Any], Any], begun: Callable[[Any], Any]) -> None:
    """Wraps the method by which a loader starts its processes, and a function that each of them calls first."""
    feature = "The stacks of a data loader's processes"
    if _find("utils.data.DataLoader._get_iterator", feature) and _find(
        "utils.data._DatasetKind.create_fetcher", feature
    ):
        patch(undo, dataloader.DataLoader, "_get_iterator", starting)
        patch(undo, dataloader._DatasetKind, "create_fetcher", begun)


def dataset_identity(iterator: Any) -> int:
    return id(iterator._dataset)


def loading_of(iterator: Any) -> Loading:
    return Loading(
        iterator._dataset, iterator._index_sampler, iterator._num_workers, getattr(iterator, "_in_order", True)
    )


def batches_given(iterator: Any) -> int:
    """In this epoch."""
    return int(iterator._num_yielded)


def watch_checkpoint_files(undo: ExitStack, reading: Callable[[Any], Any]) -> None:
    """Wraps the function inside `torch.load`, whose own warnings must go on naming the script's line."""
    if _find("serialization._load", "What a resumed run did not restore"):
        patch(undo, torch.serialization, "_load", reading)


# Modes, transforms and profilers

_MODES = "Recording under PyTorch's modes and transforms"
dispatch_modes: Callable[[], int] = _find("_C._len_torch_dispatch_stack", _MODES, _no)
function_modes: Callable[[], int] = _find("_C._len_torch_function_stack", _MODES, _no)
is_transforming: Callable[[], bool] = _find("_C._are_functorch_transforms_active", _MODES, _no)
is_jit_tracing: Callable[[], bool] = _find("_C._is_tracing") or _find("jit.is_tracing")
_dispatch_mode = _find("_C._get_dispatch_mode", _MODES, _no)
_FAKING = [_find(f"_C._TorchDispatchModeKey.{key}", _MODES) for key in ("FAKE", "PROXY")]
_without_dispatch_modes = _find("utils._python_dispatch._disable_current_modes", _MODES, nullcontext)
_without_function_modes = _find("_C.DisableTorchFunction", _MODES, nullcontext)
DispatchMode = _find("utils._python_dispatch.TorchDispatchMode", "Replays on several workers", object)
is_forward_ad_enabled: Callable[[], bool] = _find("_C._is_fwd_grad_enabled", "Reentrant checkpointing", lambda: True)
_PROFILER = "Staying out of PyTorch's profiler"
is_profiling: Callable[[], bool] = _find("autograd._profiler_enabled", _PROFILER, _no)
profile_operators: Callable[[bool], object] = _find("autograd._enable_record_function", _PROFILER, _no)
_prepared: weakref.WeakSet[Any] = weakref.WeakSet()
is_autocasting: Callable[[], bool] = _find("_C._is_any_autocast_enabled") or (lambda: True)


def is_profiler_in_use() -> bool:
    """Also while a profiler with a schedule only warms up, or is on another thread."""
    return is_profiling() or bool(_find("autograd.profiler._is_profiler_enabled")) or bool(_prepared)


def watch_profiler(undo: ExitStack, preparing: Callable[[Any], Any]) -> None:
    """Wraps the first thing that each of PyTorch's profilers does."""

    def noting(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def prepare(profile: Any) -> Any:
            _prepared.add(profile)
            return original(profile)

        return prepare

    def forgetting(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def leave(profile: Any, *details: Any) -> Any:
            _prepared.discard(profile)
            return original(profile, *details)

        return leave

    if _find("autograd.profiler.profile._prepare_trace", _PROFILER):
        patch(undo, torch.autograd.profiler.profile, "_prepare_trace", lambda original: preparing(noting(original)))
        patch(undo, torch.autograd.profiler.profile, "__exit__", forgetting)


def is_faking() -> bool:
    """Whether a dispatch mode replaces tensors with stand-ins."""
    return any(key is not None and _dispatch_mode(key) for key in _FAKING)


def without_modes() -> AbstractContextManager[object]:
    hidden = ExitStack()
    hidden.enter_context(_without_dispatch_modes())
    hidden.enter_context(_without_function_modes())
    return hidden


def has_started_cuda() -> bool:
    return bool(getattr(torch.cuda, "_initialized", False))


def autocast_dtype(device: str) -> torch.dtype | None:
    """None where autocast is off."""
    if hasattr(torch, "get_autocast_dtype"):
        return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    if device == "cpu":
        return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
    return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None


# Dynamo

_DYNAMO = "Recording beside torch.compile"
_FRAMES = "_C._dynamo.eval_frame"
#: Sets what Dynamo does with each frame that begins, and returns what it did before. None is nothing.
set_dynamo_callback: Callable[[Any], Any] = _find(f"{_FRAMES}.set_eval_frame", _DYNAMO, lambda _: None)
_set_strategy, _strategy, _action = (
    _find(f"{_FRAMES}.{name}") for name in ("set_code_exec_strategy", "_FrameExecStrategy", "_FrameAction")
)
_skip_code = (
    (lambda code: _set_strategy(code, _strategy(_action.SKIP, _action.DEFAULT)))
    if _set_strategy and _strategy and _action
    else _find(f"{_FRAMES}.skip_code", _DYNAMO, _no)
)


def never_compiled(function: Function) -> Function:
    """Dynamo runs this function's own frame as it is, and still compiles what it calls."""
    _skip_code(function.__code__)
    return function


@never_compiled
def _swap_callback() -> Any:
    callback = set_dynamo_callback(None)
    set_dynamo_callback(callback)
    return callback


#: Not None inside a function that `torch.compile` has wrapped.
dynamo_callback: Callable[[], Any] = _swap_callback
if torch.__version__ >= "2.9":  # in 2.6 the getter drops a reference to its result, which crashes the process later
    dynamo_callback = _find(f"{_FRAMES}.get_eval_frame_callback") or _swap_callback


def has_compiled() -> bool:
    """Whether Dynamo has compiled anything in this process."""
    codes = getattr(sys.modules.get("torch._dynamo.convert_frame"), "input_codes", None)
    return bool(getattr(codes, "seen", False))


def recompilations() -> Iterator[tuple[CodeType, list[str]]]:
    """Each function that Dynamo has compiled again, with the guard that failed each time."""
    for code, failures in list(getattr(sys.modules.get("torch._dynamo.utils"), "guard_failures", {}).items()):
        # Each entry of the cache fails once for each compilation, the oldest last. Newer versions number them.
        numbers = [found[1] for text in failures if (found := re.match(r"\d+/(\d+): ", text))]
        times = len(set(numbers)) or (math.isqrt(8 * len(failures) + 1) - 1) // 2
        latest = [re.sub(r"^\d+/\d+: |\s+# .*|\n.*", "", text, flags=re.DOTALL) for text in failures[-times:]]
        if times and isinstance(code, CodeType):
            yield code, latest[::-1]


def run_eagerly(undo: ExitStack) -> None:
    """Until `undo` is closed, compiled functions run their Python."""
    if hasattr(torch.compiler, "set_stance"):
        undo.enter_context(torch.compiler.set_stance("force_eager"))
    elif frames := sys.modules.get("torch._dynamo.eval_frame"):
        for name in {"set_eval_frame", "_maybe_set_eval_frame"} & vars(frames).keys():
            patch(undo, frames, name, lambda _: lambda callback: None)


# Collectives


def last_collective() -> str:
    """The latest in PyTorch's flight recorder, and its number. Older versions have one only for NCCL."""
    for name in ("_dump_nccl_trace_json", "_dump_fr_trace_json"):
        dump = _find(f"_C._distributed_c10d.{name}")
        if dump and torch.distributed.is_initialized() and (entries := json.loads(dump()).get("entries")):
            return f"{entries[-1]['profiling_name']} number {entries[-1]['collective_seq_id']}"
    return ""


# The autograd graph

NAN_BY_GRAPH = "Placing a NaN by the autograd graph"
#: The number that the next autograd node of this thread will get.
next_node_number: Callable[[], int] = _find("_C._autograd._get_sequence_nr", NAN_BY_GRAPH, lambda: 0)
_SHOWS_HOOKS = _find("_C._autograd.SavedTensor.unpack_hook") is not None
#: The numbers of the nodes that were made under saved-tensor hooks, and where the hooks that are still on began.
_under_hooks: deque[range] = deque(maxlen=512)
_hooks_since: list[int] = []
_RAW = "_raw_saved_"
_SHAPES = "tensortap_shapes"


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def after_backward_pass(root: Any, callback: Callable[[], None]) -> None:
    """Has the next backward pass from a node end with the callback, before any that is queued during the pass."""

    @never_compiled
    def queue(gradients: Any) -> None:
        _find("autograd.Variable._execution_engine").queue_callback(callback)

    if not getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False):
        root.register_prehook(queue)


def watch_saved_tensor_hooks(undo: ExitStack) -> None:
    """Older versions do not show which saved tensors have hooks, so there the nodes made under hooks are noted."""

    def noting(original: Callable[..., None]) -> Callable[..., None]:
        @never_compiled
        def push_or_pop(*hooks: Any) -> None:
            original(*hooks)
            if hooks:
                _hooks_since.append(next_node_number())
            elif _hooks_since:
                _under_hooks.append(range(_hooks_since.pop(), next_node_number()))

        return push_or_pop

    for name in () if _SHOWS_HOOKS else ("_push_saved_tensors_default_hooks", "_pop_saved_tensors_default_hooks"):
        if _find(f"_C._autograd.{name}", NAN_BY_GRAPH):
            patch(undo, torch._C._autograd, name, noting)


def _may_have_hooks(node: Any) -> bool:
    number = node_number(node)
    is_forgotten = len(_under_hooks) == _under_hooks.maxlen and number < _under_hooks[0].start
    is_under_hooks = any(number >= start for start in _hooks_since) or any(number in made for made in _under_hooks)
    return is_forgotten or is_under_hooks or NAN_BY_GRAPH in missing


def saved_tensors(node: Any, *names: str) -> Iterator[tuple[str, torch.Tensor]]:
    """What a node has saved for its backward pass and not yet freed, by the operator's argument names.

    A tensor with an unpack hook is left out, since unpacking reruns checkpointed code.
    """
    for name in names or [name.removeprefix(_RAW) for name in _raw_names(node)]:
        found: Any = ()
        with suppress(RuntimeError, AttributeError):  # it was freed, or the operator has no such argument
            if _SHOWS_HOOKS:
                raw = getattr(node, _RAW + name)
                found = [saved.data for saved in (raw if type(raw) is tuple else [raw]) if saved.unpack_hook is None]
            elif not _may_have_hooks(node):
                found = getattr(node, "saved_tensors" if hasattr(node, "saved_tensors") else f"_saved_{name}")
        for tensor in found if isinstance(found, tuple | list) else [found]:
            if isinstance(tensor, torch.Tensor):
                yield name, tensor


def saved_number(node: Any, name: str) -> float | None:
    """An argument that is a plain number, such as an exponent."""
    return None if hasattr(type(node), _RAW + name) else getattr(node, f"_saved_{name}", None)


def can_rerun(node: Any) -> bool:
    """Whether calling a node runs nothing but PyTorch's own backward formula: no hook, and no code of the script's."""
    node = getattr(node, "_wrapped_node", node)
    if type(node).__name__ == "CopySlices":  # older versions hide which in-place operator this stands for
        own = [one for one in torch.autograd.Function.__subclasses__() if not one.__module__.startswith("torch.")]
        if any("mark_dirty" in getattr(getattr(one.forward, "__code__", None), "co_names", ()) for one in own):
            return False
    if getattr(_find("_C._functions"), type(node).__name__, None) is not type(node):
        return False
    if not _SHOWS_HOOKS:
        return not _may_have_hooks(node)
    raws = [getattr(node, name) for name in _raw_names(node)]
    return all(saved.unpack_hook is None for raw in raws for saved in (raw if type(raw) is tuple else [raw]))


def _raw_names(node: Any) -> list[str]:
    return _raw_names_of_type(node.__class__)


@functools.cache
def _raw_names_of_type(node_type: type) -> list[str]:
    return [name for name in dir(node_type) if name.startswith(_RAW)]


def results_of(node: Any) -> list[tuple[tuple[int, ...], torch.dtype]] | None:
    """The shape and the type of each result of a node's operator. None in versions that do not show them."""
    return [(tuple(one.shape), one.dtype) for one in node._input_metadata] if hasattr(node, "_input_metadata") else None


def knows_result_shapes(node: Any) -> bool:
    return hasattr(node, "_input_metadata") or _SHAPES in node.metadata


def learn_result_shapes(node: Any) -> None:
    """Older versions show the shapes of a node's results only in the gradients that it gets. Call before backward."""
    shapes: list[tuple[int, ...]] = []
    node.metadata[_SHAPES] = shapes

    @never_compiled
    def note(gradients: tuple[torch.Tensor | None, ...]) -> None:
        shapes[:] = [() if gradient is None or gradient.is_nested else gradient.shape for gradient in gradients]

    node.register_prehook(note)


def result_shape(node: Any, index: int) -> tuple[int, ...]:
    if hasattr(node, "_input_metadata"):
        return tuple(node._input_metadata[index].shape)
    shapes = [node.variable.shape] if hasattr(node, "variable") else node.metadata.get(_SHAPES, ())
    return tuple(shapes[index]) if index < len(shapes) else ()
