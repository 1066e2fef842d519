"""The kinds of recorded tensors. Collections and rules select by kind, and never guess from a name."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum


class Kind(str, Enum):
    WEIGHT = "weight"
    BIAS = "bias"
    GRADIENT = "gradient"
    MODEL_INPUT = "model_input"
    MODEL_OUTPUT = "model_output"
    LAYER_INPUT = "layer_input"
    LAYER_OUTPUT = "layer_output"
    LABEL = "label"
    PREDICTION = "prediction"
    LOSS = "loss"
    METRIC = "metric"
    LEARNING_RATE = "learning_rate"
    SCALAR = "scalar"
    OPTIMIZER_STATE = "optimizer_state"
    INCIDENT = "incident"
    FEATURE_IMPORTANCE = "feature_importance"
    TREE = "tree"
    HYPERPARAMETER = "hyperparameter"
    AVERAGE_SHAP = "average_shap"
    FULL_SHAP = "full_shap"


PARAMETERS = frozenset({Kind.WEIGHT, Kind.BIAS})
NUMBERS = frozenset({Kind.LOSS, Kind.METRIC, Kind.LEARNING_RATE, Kind.SCALAR})
ACTIVATIONS = frozenset({Kind.MODEL_INPUT, Kind.MODEL_OUTPUT, Kind.LAYER_INPUT, Kind.LAYER_OUTPUT})


@dataclass(frozen=True)
class TensorInfo:
    """A tensor's name, kind and place in the model.

    Attributes:
        model: The name of the model that it belongs to.
        layer: The layer's path in that model; empty for the model itself.
        layer_type: The name of the layer's class.
        order: Sorts tensors as the forward pass meets them: a layer's inputs, its parameters, its outputs. A gradient
            has the order of its parameter. Layers that were not seen running are in the order of their definition.
        parameter: For a gradient or optimizer state, the name of its weight.
        optimizer: For a loss that was backpropagated, or a learning rate, the name of its optimizer.
        objective: True for a loss that was backpropagated, as opposed to one of its terms.
        replayed: True when the values come from a second forward pass, whose dropout masks may differ.
    """

    name: str
    kind: Kind
    model: str = ""
    layer: str = ""
    layer_type: str = ""
    order: int = 0
    parameter: str = ""
    optimizer: str = ""
    objective: bool = False
    replayed: bool = False


#: The norm of all gradients that a TRAIN step's updates use, unscaled and before clipping.
GRADIENT_NORM = TensorInfo("scalar/gradient_norm", Kind.SCALAR)
