"""The collections that the built-in rules read. The health record has them all."""

from __future__ import annotations

from tensortap.trials.rules.rule import need

_MOMENTS = ["min", "max", "mean", "std", "l2"]

LOSSES = need("losses", save_interval=1)
LEARNING_RATES = need("scalars", save_interval=1)
WEIGHTS = need("weights", save_interval="auto", reductions=[*_MOMENTS, "update_ratio", "update_lost"])
GRADIENTS = need("gradients", save_interval="auto", reductions=_MOMENTS)
LAYERS = need("layers", save_interval="auto", reductions=[*_MOMENTS, "dead_units", "saturated"])
