"""The charts that a rule can name as evidence for its findings. The report draws them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal

from tensortap.core.kinds import PARAMETERS, Kind
from tensortap.trials.analysis.record import Record
from tensortap.trials.analysis.tensor_series import SCALARS
from tensortap.trials.rules.finding import Finding

Scale = Literal["auto", "log", "linear", "share"]
TENSOR_KINDS = frozenset(Kind).difference(SCALARS)


class RunChart(Enum):
    LOSS = auto()
    LOSS_NEAR_STEP = auto()
    #: The loss, beside that of a model that ignores its inputs.
    LOSS_AND_BASELINE = auto()
    GRADIENT_NORM_NEAR_STEP = auto()
    ATTENTION_LOGIT = auto()
    #: The metrics that the finding names.
    METRIC = auto()
    STEP_TIME = auto()
    MEMORY = auto()
    LEARNING_RATE = auto()
    #: The learning rate around the finding's step, if it at least doubles there.
    LEARNING_RATE_JUMP = auto()
    #: The loss, if the learning rate jumps in that way.
    LOSS_AFTER_RATE_JUMP = auto()
    #: The learning rate, unless it is constant.
    CHANGING_LEARNING_RATE = auto()
    #: A weight's norm on each worker, relative to the first.
    RANK_DRIFT = auto()


@dataclass(frozen=True)
class StatisticChart:
    """A statistic of the tensors that the finding names. With `fill`, a few other layers are drawn beside them."""

    title: str
    statistic: str
    kinds: frozenset[Kind] = TENSOR_KINDS
    scale: Scale = "auto"
    fill: bool = True


@dataclass(frozen=True)
class UnitsChart:
    """A share of the units, in the activation near the named layer where that share is highest."""

    title: str
    statistic: str


@dataclass(frozen=True)
class RangeChart:
    """The minimum, mean and maximum of one tensor."""

    title: str
    kind: Kind


#: A number by its label. A pair is a range, from low to high. NaN is left out.
Bars = Mapping[str, float | tuple[float, float]]
#: Rows of cells by their label. A cell is its text, and whether it is wrong.
Cells = Mapping[str, Sequence[tuple[str, bool]]]


@dataclass(frozen=True)
class Measures:
    """Numbers that a rule compares, as labelled bars. The first is the one at fault."""

    title: str
    measure: Callable[[Record, Finding], Bars]
    scale: Literal["linear", "share"] = "linear"


@dataclass(frozen=True)
class Diagram:
    """Labelled rows of short cells, such as the positions of a sequence."""

    title: str
    rows: Callable[[Record, Finding], Cells]


ChartSpec = RunChart | StatisticChart | UnitsChart | RangeChart | Measures | Diagram

LOSS = RunChart.LOSS
NAMED_TENSORS = StatisticChart("Norm", "l2", fill=False)
#: For a rule that names no charts, such as a user's own.
DEFAULT = NAMED_TENSORS, LOSS
GRADIENT_NORMS = StatisticChart("Gradient norm", "l2", frozenset([Kind.GRADIENT]), "log"), LOSS
WEIGHT_NORMS = StatisticChart("Weight norm", "l2", PARAMETERS), LOSS
WEIGHT_SPREAD = StatisticChart("Spread of weights", "std", PARAMETERS), LOSS
UPDATES = (
    RunChart.CHANGING_LEARNING_RATE,
    RunChart.LOSS_AFTER_RATE_JUMP,
    StatisticChart("Update ratio", "update_ratio", frozenset([Kind.WEIGHT]), "log"),
    LOSS,
)
NON_FINITE = (
    StatisticChart("Largest magnitude", "abs_max", scale="log", fill=False),
    RunChart.LOSS_NEAR_STEP,
    LOSS,
    GRADIENT_NORMS[0],
)
DEAD_UNITS = UnitsChart("Dead units", "dead_units"), LOSS
SATURATED_UNITS = UnitsChart("Saturated activations", "saturated"), LOSS
MODEL_INPUT = RangeChart("The model's input", Kind.MODEL_INPUT), LOSS
MODEL_OUTPUT = RangeChart("The model's output", Kind.MODEL_OUTPUT), LOSS
LOSS_AND_BASELINE = RunChart.LOSS_AND_BASELINE
METRIC = RunChart.METRIC, LOSS
LOSS_AND_RATE = LOSS, RunChart.LEARNING_RATE
