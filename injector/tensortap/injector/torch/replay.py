"""Running a call of a model a second time, in a way that training cannot notice."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

from tensortap.injector.torch.context import rank_and_size
from tensortap.injector.torch.plain import is_distributed
from tensortap.injector.torch.state import Circumstances, preserved

_COMMUNICATES = "The model communicates with other workers as it runs, so a replay on one worker would hang the job."
_DISTRIBUTED = {"FSDPModule", "FullyShardedDataParallel", "DistributedDataParallel", "SyncBatchNorm"}


class CannotReplay(Exception):
    """The message says why."""


class _NoCollectives(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise CannotReplay(_COMMUNICATES)
        return func(*args, **(kwargs or {}))


@contextmanager
def replaying(
    module: nn.Module, circumstances: Circumstances | None, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
    """Gives copies of the arguments to call the module with. Whatever the block raises becomes `CannotReplay`."""
    with ExitStack() as stack:
        is_sharded = any(map(is_distributed, module.parameters()))
        if is_sharded or rank_and_size()[1] > 1:
            classes = {cls.__name__ for part in module.modules() for cls in type(part).__mro__}
            if is_sharded or classes & _DISTRIBUTED or any(map(_is_flat, module.parameters())):
                raise CannotReplay(_COMMUNICATES)
            stack.enter_context(_NoCollectives())  # type: ignore[no-untyped-call]
        stack.enter_context(preserved(module))
        if circumstances is not None:
            stack.enter_context(circumstances.restored(module))
        try:
            with torch.enable_grad():
                copies = _pytree.tree_map_only(torch.Tensor, _copy, (args, kwargs))
            yield copies
        except CannotReplay:
            raise
        except Exception as error:
            raise CannotReplay(f"Running the model a second time raised {error!r}.") from error


def _is_flat(parameter: torch.Tensor) -> bool:
    return getattr(parameter, "_fsdp_flattened", False) or getattr(parameter, "_is_flat_param", False)


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    """Cut off from the real graph, and no leaf, so that a layer may work on it in place."""
    return tensor.detach().requires_grad_(tensor.requires_grad).clone()
