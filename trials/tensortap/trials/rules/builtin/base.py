"""How a rule of the diagnosis is declared: its data, its place among causes and symptoms, and its charts."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from tensortap.core.errors import TensortapError
from tensortap.trials.analysis.record import Record, record_of
from tensortap.trials.rules.charts import DEFAULT, ChartSpec
from tensortap.trials.rules.finding import Finding
from tensortap.trials.rules.rule import Need, Rule, need
from tensortap.trials.trial import Trial

RecordCheck = Callable[[Record], Iterable[Finding]]

# The collections that rules read. The health record has them all.
_MOMENTS = ["min", "max", "mean", "std", "l2"]
LOSSES = need("losses", save_interval=1)
LEARNING_RATES = need("scalars", save_interval=1)
WEIGHTS = need("weights", save_interval="auto", reductions=[*_MOMENTS, "update_ratio", "update_lost"])
GRADIENTS = need("gradients", save_interval="auto", reductions=_MOMENTS)
LAYERS = need("layers", save_interval="auto", reductions=[*_MOMENTS, "dead_units", "saturated"])

DATA = "the data"
WIRING = "the model's wiring"
LOOP = "the training loop"
SPEED = "time and memory"
NUMBERS = "the losses, weights, gradients and activations"

# Symptoms that several faults have in common, for `explains`.
NO_PROGRESS = {"learning_rate_too_low"}
NO_FLOW = NO_PROGRESS | {"vanishing_gradients", "zero_gradients"}
NO_UPDATE = NO_PROGRESS | {"parameters_without_gradient", "updates_lost_to_rounding", "nothing_captured"}
BLOW_UP = {"gradients_blow_up", "loss_diverges"}
DAMAGE = NO_FLOW | BLOW_UP | {"dead_units", "saturated_units", "loss_spike", "updates_lost_to_rounding"}
OVERSHOOT = DAMAGE | {"learning_rate_too_high"}


@dataclass(eq=False, kw_only=True)
class DiagnosisRule(Rule):
    """A rule that `diagnose` runs on every trial. It also reads the health record.

    Attributes:
        family: What it checks. A verdict that names no cause says which families were ruled out.
        order: Rules run and are reported in this order, so a cause needs a lower number than its symptoms.
        explains: The rules whose findings this rule's fault can bring about.
        explained_by: Further rules whose faults can bring about this rule's findings.
        is_outcome: Whether it only tells that the run went badly, which any fault before it explains.
        charts: The report shows the first two of these that have data.
        applies_to: `step` if a finding's step is when the fault began, `phase` if it describes a whole phase of
            training, and `job` if it tells how the job went. Only a `step` can show that a cause came too late.
        overflow: `cause` if the fault drives values out of range, `sign` if the finding only shows them growing, and
            `result` for the NaN itself.
    """

    function: RecordCheck
    needs: Sequence[Need]
    order: int
    family: str = NUMBERS
    is_outcome: bool = False
    explains: Collection[str] = ()
    explained_by: Collection[str] = ()
    charts: Sequence[ChartSpec] = DEFAULT
    applies_to: Literal["step", "phase", "job"] = "step"
    overflow: Literal["cause", "sign", "result"] | None = None

    def __post_init__(self) -> None:
        self.name = self.function.__name__
        self.__doc__ = self.function.__doc__

    def check(self, trial: Trial) -> Iterable[Finding]:
        return self.function(record_of(trial.with_health_record()))

    def problems(self, record: Record) -> list[Finding]:
        """The errors and warnings, for another rule to build on. Empty if this rule cannot run."""
        with suppress(TensortapError):
            return [finding for finding in self.function(record) if finding.is_problem]
        return []


def rule(*needs: Need, **about: Any) -> Callable[[RecordCheck], DiagnosisRule]:
    """Makes a `DiagnosisRule` of a function. `about` gives its attributes."""
    return lambda function: DiagnosisRule(function=function, needs=needs, **about)
