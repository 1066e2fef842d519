"""The phases of a run. Each counts its own steps."""

from enum import Enum


class ModeKeys(Enum):
    """`GLOBAL` numbers the steps of all modes together, in the order in which they happened."""

    TRAIN = 1
    EVAL = 2
    PREDICT = 3
    GLOBAL = 4
