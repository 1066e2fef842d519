"""The order in which a training step comes to its tensors."""

from __future__ import annotations

from bisect import bisect_left
from enum import IntEnum

from tensortap.core.format.events.base import OptimizerEvent
from tensortap.core.kinds import PARAMETERS, Kind, TensorInfo
from tensortap.trials.analysis.stored import events_of
from tensortap.trials.diff.sides import Side

Place = tuple[int, ...]


class Stage(IntEnum):
    WEIGHTS = 0
    OPTIMIZER_STATE = 1
    FORWARD = 2
    LOSS = 3
    BACKWARD = 4
    LEARNING_RATE = 5
    UPDATE = 6
    REPORTED = 7


_STAGES = {
    **dict.fromkeys(PARAMETERS, Stage.WEIGHTS),
    Kind.OPTIMIZER_STATE: Stage.OPTIMIZER_STATE,
    Kind.LOSS: Stage.LOSS,
    Kind.GRADIENT: Stage.BACKWARD,
    Kind.LEARNING_RATE: Stage.LEARNING_RATE,
    Kind.METRIC: Stage.REPORTED,
    Kind.SCALAR: Stage.REPORTED,
    **dict.fromkeys((Kind.FEATURE_IMPORTANCE, Kind.TREE, Kind.AVERAGE_SHAP, Kind.FULL_SHAP), Stage.REPORTED),
}
#: For tensors of one order.
_TIES = {Kind.MODEL_INPUT: -2, Kind.LAYER_INPUT: -1, Kind.BIAS: 1, Kind.MODEL_OUTPUT: 1, Kind.PREDICTION: 2}


def stage_of(info: TensorInfo) -> Stage:
    return _STAGES.get(info.kind, Stage.FORWARD)


class Order:
    """A step has a turn for each loss that is backpropagated, as a GAN's has two. Each runs from forward to update."""

    def __init__(self, side: Side) -> None:
        self._tensors = side.tensors
        objectives = sorted((info for info in side.tensors.values() if info.objective), key=lambda info: info.order)
        self._turn_ends = [info.order for info in objectives[:-1]]
        self._turns = {info.optimizer: turn for turn, info in reversed(list(enumerate(objectives)))}
        self._holders = {
            name: event.name for event in events_of(side.trial, OptimizerEvent) for name in event.parameters
        }

    def place(self, info: TensorInfo, stage: Stage) -> Place:
        if stage <= Stage.OPTIMIZER_STATE:
            turn = 0
        elif stage <= Stage.LOSS:
            turn = bisect_left(self._turn_ends, info.order)
        elif stage is Stage.REPORTED:
            turn = len(self._turn_ends)
        else:
            turn = self._turns.get(info.optimizer or self._holders.get(info.parameter or info.name, ""), 0)
        if stage is Stage.LOSS:  # the terms come before their total
            return turn, stage, info.objective, info.order
        kind = self._tensors.get(info.parameter, info).kind
        return turn, stage, -info.order if stage is Stage.BACKWARD else info.order, _TIES.get(kind, 0)
