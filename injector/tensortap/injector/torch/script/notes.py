"""All that the patches have noted of the script outside its training steps."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from typing import Any

from tensortap.injector.torch import context
from tensortap.injector.torch.profiling import TorchProfiling
from tensortap.injector.torch.script.checkpoints import Checkpoints
from tensortap.injector.torch.script.loaders import Loaders

_MOST_SCHEDULERS = 16


@dataclass
class ScriptNotes:
    """`schedulers` has those that no tracker has taken yet, each with the line that made it."""

    profiling: TorchProfiling
    loaders: Loaders = field(default_factory=Loaders)
    checkpoints: Checkpoints = field(default_factory=Checkpoints)
    schedulers: list[tuple[weakref.ref[Any], str]] = field(default_factory=list)

    def add_scheduler(self, scheduler: Any) -> None:
        self.schedulers = [*self.schedulers[-_MOST_SCHEDULERS:], (weakref.ref(scheduler), context.script_line())]
