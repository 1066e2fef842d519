"""What a comparison of two runs gives."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any, Literal

from tensortap.trials.diff.display import diff_html, diff_text

Verdict = Literal["same", "different", "incomparable"]


@dataclass(frozen=True)
class Difference:
    """The first tensor and step at which two runs differ.

    Attributes:
        step: The TRAIN step. For a difference in evaluation, the last saved one before it.
        tensor: Its name in A.
        detail: What differs, with the numbers of both sides.
        agreed_at: The last step before at which both sides saved this tensor. None if there is none.
        mode, mode_step: The step in its own mode's count, which is also that of `agreed_at`.
        workers: A's and B's.
    """

    step: int
    tensor: str
    detail: str
    agreed_at: int | None
    mode: str
    mode_step: int
    workers: tuple[str, str]

    @property
    def when(self) -> str:
        """Claims no more than the shared steps show."""
        step = "step" if self.mode == "train" else f"{self.mode} step"
        if self.mode_step == (0 if self.agreed_at is None else self.agreed_at + 1):
            return f"at {step} {self.mode_step}"
        if self.agreed_at is None:
            return f"at or before {step} {self.mode_step}"
        return f"between {step} {self.agreed_at} and {step} {self.mode_step}"


@dataclass(frozen=True)
class Growth:
    """The widest gap among the `loss`, the `weights`, the `gradients` or the `activations`, from the first difference.

    A gap is the largest difference between two elements, over the largest magnitude on either side. Statistics give
    a lower bound of it. It is infinite where only one side is finite.
    """

    name: str
    steps: tuple[int, ...]
    gaps: tuple[float, ...]


@dataclass(frozen=True)
class Change:
    """Something that is `a` in one run and `b` in the other. None stands for a side that lacks it."""

    section: str
    name: str
    a: Any
    b: Any


@dataclass(frozen=True, repr=False)
class Diff:
    """The result of comparing two runs.

    Attributes:
        verdict: `different` also for runs whose shared numbers agree, but not their lengths, endings or models; then
            there is no `first_difference`. `incomparable` if there is nothing to compare, or a side lost part of its
            record.
        summary: The verdict as a sentence.
        notes: Sentences on what was not compared, and on how far the verdict goes.
        settings: Of the sections `hyperparameter`, `argument`, `optimizer`, `trainer`, `tracker`, `seed`,
            `parameters`, `git`, `version` and `run`.
        model: Of the sections `model`, `loss`, `layer`, `shape` and `dtype`.
        only_in_a, only_in_b: Tensors that the other side lacks, though it recorded others of their kind.
        compared_tensors, compared_steps: How many had numbers on both sides.
    """

    a: str
    b: str
    verdict: Verdict
    summary: str
    first_difference: Difference | None
    notes: tuple[str, ...]
    growth: tuple[Growth, ...]
    settings: tuple[Change, ...]
    model: tuple[Change, ...]
    only_in_a: tuple[str, ...]
    only_in_b: tuple[str, ...]
    compared_tensors: int
    compared_steps: int
    rtol: float
    atol: float

    def __repr__(self) -> str:
        return diff_text(self)

    def _repr_html_(self) -> str:
        return diff_html(self)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)
