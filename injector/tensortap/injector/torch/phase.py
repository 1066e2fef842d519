"""What happens between one update and the next."""

from __future__ import annotations

import torch

from tensortap.injector.recording.draft import Draft, Step
from tensortap.injector.recording.selection import Slot
from tensortap.injector.torch.calls import Call
from tensortap.injector.torch.evaluation import add_terms
from tensortap.injector.torch.losses import LossNames
from tensortap.injector.torch.models import Model
from tensortap.injector.torch.ops import TorchOps, dtype_name

_MOST_CALLS = 256


class Phase:
    """Which step a phase belongs to is known only at its update, since that depends on which optimizer makes it."""

    __slots__ = ("backwards", "by_hand", "calls", "drafts", "losses")

    def __init__(self) -> None:
        self.backwards = 0
        self.calls: list[Call] = []
        self.drafts: list[Draft] = []
        #: The weights, read early in case no optimizer announces the update.
        self.by_hand: Draft | None = None
        self.losses: dict[Slot, tuple[float | torch.Tensor, torch.dtype]] = {}

    def add_calls(self, calls: list[Call]) -> None:
        self.calls += calls
        for call in self.calls[_MOST_CALLS:]:
            call.release()
        del self.calls[_MOST_CALLS:]

    def add_loss(self, slot: Slot, value: float | torch.Tensor, dtype: torch.dtype) -> None:
        so_far = self.losses.get(slot)
        self.losses[slot] = (value if so_far is None else so_far[0] + value), dtype

    def models(self) -> set[Model]:
        return {call.layer.model for call in self.calls}

    def hand_to(self, step: Step, names: LossNames, ops: TorchOps) -> None:
        terms = []
        for call in self.calls:
            terms += [term for term in call.terms if not names.is_objective(term[0])]
            call.callee.updated = True
            if call.draft is not None:
                step.absorb(call.draft)
                call.draft = None
        for draft in self.drafts:
            step.absorb(draft)
        for slot, (value, dtype) in self.losses.items():
            if slot.collections & step.draft.due:
                fields = (value,) if isinstance(value, float) else ops.numbers(value)
                step.draft.add_scalar(slot, fields, dtype_name(dtype))
        if terms:
            add_terms(step.draft, terms, names, ops)
