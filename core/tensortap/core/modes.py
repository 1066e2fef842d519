"""The phases of a run. Each counts its own steps."""

from enum import Enum


class ModeKeys(Enum):
    """`GLOBAL` numbers the steps of all modes together, in the order in which they happened."""

    TRAIN = 1
    EVAL = 2
    PREDICT = 3
    GLOBAL = 4

    __hash__ = object.__hash__  # Enum's own is written in Python, and modes are looked up at every step
