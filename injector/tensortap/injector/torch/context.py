"""What PyTorch is doing around the current call, and whether real values can be read there."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from types import FrameType
from typing import Any, TypeVar

import torch
from torch._C._dynamo import eval_frame
from torch.utils._python_dispatch import _disable_current_modes

Function = TypeVar("Function", bound=Callable[..., Any])
_dispatch_modes, _function_modes = torch._C._len_torch_dispatch_stack, torch._C._len_torch_function_stack
_transforms, _jit_trace = torch._C._are_functorch_transforms_active, torch._C._is_tracing
_NOTHING = nullcontext()
_FAKING = (torch._C._TorchDispatchModeKey.FAKE, torch._C._TorchDispatchModeKey.PROXY)


def never_compiled(function: Function) -> Function:
    """Dynamo runs this function's own frame as it is, and still compiles what it calls."""
    strategy = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.DEFAULT)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


def is_ordinary() -> bool:
    """The usual case, and quick to tell: neither `is_tracing` nor `unobserved` has anything to do."""
    return not (_dispatch_modes() or _function_modes() or _transforms() or _jit_trace() or torch.cuda._initialized)


def is_tracing() -> bool:
    """Whether tensors are stand-ins, or our operations on them would end up in somebody's graph."""
    return bool(
        _transforms()
        or _jit_trace()
        or torch.compiler.is_compiling()
        or (_dispatch_modes() and any(map(torch._C._get_dispatch_mode, _FAKING)))
        or (torch.cuda._initialized and torch.cuda.is_current_stream_capturing())
    )


def unobserved() -> AbstractContextManager[object]:
    """Hides our operations from modes, such as those of FLOP counters and of selective checkpointing."""
    if not (_dispatch_modes() or _function_modes()):
        return _NOTHING
    hidden = ExitStack()
    hidden.enter_context(_disable_current_modes())
    hidden.enter_context(torch._C.DisableTorchFunction())
    return hidden


def run_unobserved(work: Callable[..., Any], *details: Any) -> Any:
    with unobserved():
        return work(*details)


def has_compiled() -> bool:
    """Whether Dynamo has compiled anything in this process."""
    dynamo = sys.modules.get("torch._dynamo.convert_frame")
    return dynamo is not None and bool(dynamo.input_codes.seen)


def may_backpropagate() -> bool:
    """Reentrant checkpointing runs its first forward pass without gradients, inside an autograd function."""
    return torch.is_grad_enabled() or not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def rank_and_size() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(size)) if rank.isdecimal() and size.isdecimal() else (0, 1)


def script_frames() -> Iterator[FrameType]:
    """The running functions that are neither ours nor PyTorch's, innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in ("tensortap", "torch"):
            yield frame
        frame = frame.f_back
