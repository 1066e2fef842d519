"""What each tensor of a trial of smdebug's is. It recorded nothing of that, so its names have to tell."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from tensortap.core.boosting import info_by_name
from tensortap.core.kinds import Kind, TensorInfo
from tensortap.trials.reader.smdebug.settings import Collections

_CALL = re.compile(r"(.*)_(input|output)_(\d+)", re.DOTALL)
_LOSS = re.compile(r"(?i:loss)\d*$")
_LEARNING_RATE = re.compile(r"([^/]+/)?(lr|learning[_ ]?rate)(:0)?", re.IGNORECASE)
_GLUON_PARAMETER = re.compile(r"(.*)_(weight|bias|gamma|beta|(?:running|moving)_(?:mean|var))", re.DOTALL)
_KERAS_CALL = re.compile(r"([^/]+)/(input|output)s(?:[/_].*)?", re.DOTALL)
_KERAS_BATCH = re.compile(r"(inputs|labels|predictions|model_input)(_\d+)?")
_KERAS_WEIGHT = re.compile(r"(?:[^/]+/)?weights/(.*)", re.DOTALL)
_BATCH_KINDS = {"labels": Kind.LABEL, "predictions": Kind.PREDICTION}
#: The gradient of a variable, in a graph of TensorFlow 1, is named after the operation that read the variable.
_READERS = {"MatMul_grad": "kernel", "Conv2D_grad": "kernel", "BiasAdd_grad": "bias"}
#: As the explicit hooks have what `save_tensor` is given.
_OTHER = Kind.METRIC
#: A model's name where the trial has none.
_UNNAMED = "the model"


def describe(names: Sequence[str], collections: Collections) -> list[TensorInfo]:
    """Their kinds, layers and parameters. `names` are in the order in which they were written."""
    if collections.framework == "xgboost":
        return [info_by_name(name) or TensorInfo(name, _by_collection(name, collections.named)) for name in names]
    if collections.framework == "tensorflow" or (not collections.framework and "loss" in names):
        variables = {_variable(name): name for name in names if not name.startswith("gradients")}
        return [_of_tensorflow(name, collections.named, variables) for name in names]
    is_gluon = collections.framework == "mxnet"
    model = _root(names, is_gluon)
    return [_of_hooks(name, collections.named, model, is_gluon) for name in names]


def _by_collection(name: str, named: Mapping[str, frozenset[str]]) -> Kind:
    if _LEARNING_RATE.fullmatch(name):
        return Kind.LEARNING_RATE
    if name.startswith("scalar/"):
        return Kind.SCALAR
    kinds = {"losses": Kind.LOSS, "optimizer_variables": Kind.OPTIMIZER_STATE, "gradients": Kind.GRADIENT}
    kinds |= {"biases": Kind.BIAS, "weights": Kind.WEIGHT}
    return next((kind for collection, kind in kinds.items() if name in named.get(collection, ())), _OTHER)


def _root(names: Sequence[str], is_gluon: bool) -> str:
    """A model's own tensors are written after its layers', and PyTorch's parameters begin with its name."""
    called = [match[1] for name in names if (match := _CALL.fullmatch(name)) and not _LOSS.search(match[1])]
    if is_gluon:
        return called[-1] if called and not re.search(r"dense|conv|relu|pool|norm", called[-1]) else _UNNAMED
    if first := next((name.removeprefix("gradient/") for name in names if _is_parameter(name)), None):
        return max(
            (one for one in called if first.startswith(f"{one}_")), key=len, default=re.split("_(?![A-Z])", first)[0]
        )
    return next((one for one in reversed(called) if one[:1].isupper() and "." not in one), _UNNAMED)


def _is_parameter(name: str) -> bool:
    if name.startswith("gradient/"):
        return True
    return "_" in name and "/" not in name and bool(re.search("weight|bias", name)) and not _CALL.fullmatch(name)


def _of_hooks(name: str, named: Mapping[str, frozenset[str]], model: str, is_gluon: bool) -> TensorInfo:
    """PyTorch's and MXNet's hooks name alike, but for parameters."""
    if call := _CALL.fullmatch(name):
        layer = call[1]
        is_input = call[2] == "input"
        if _LOSS.search(layer) or name in named.get("losses", ()):
            kind = (Kind.PREDICTION if call[3] == "0" else Kind.LABEL) if is_input else Kind.LOSS
            return TensorInfo(name, kind, layer_type=layer)
        if layer == model:
            return TensorInfo(name, Kind.MODEL_INPUT if is_input else Kind.MODEL_OUTPUT, model)
        return TensorInfo(name, Kind.LAYER_INPUT if is_input else Kind.LAYER_OUTPUT, model, layer)
    parameter = name.removeprefix("gradient/")
    if is_gluon and (match := _GLUON_PARAMETER.fullmatch(parameter)):
        layer = match[1]
        is_bias = match[2] in ("bias", "beta")
    elif parameter == name and not name.startswith(f"{model}_"):
        return TensorInfo(name, _by_collection(name, named))
    else:
        path = parameter.removeprefix(f"{model}_") if parameter.startswith(f"{model}_") else parameter
        layer, _, last = path.rpartition(".")
        is_bias = "bias" in last
    if parameter != name:
        return TensorInfo(name, Kind.GRADIENT, model, layer, parameter=parameter)
    return TensorInfo(name, Kind.BIAS if is_bias else Kind.WEIGHT, model, layer)


def _variable(name: str) -> str:
    """A variable's name, such as dense/kernel, whichever of smdebug's hooks saved it."""
    weight = _KERAS_WEIGHT.fullmatch(name)
    return (weight[1] if weight else name).partition(":")[0]


def _of_tensorflow(name: str, named: Mapping[str, frozenset[str]], variables: Mapping[str, str]) -> TensorInfo:
    kind = _by_collection(name, named)
    if name.startswith("gradients/") and (name.endswith("Grad") or kind is Kind.GRADIENT):
        variable = name.removeprefix("gradients/").removesuffix("Grad")
        for reader, role in _READERS.items():
            if kind is Kind.GRADIENT and f"/{reader}/" in variable:
                variable = f"{variable.partition(f'/{reader}/')[0]}/{role}"
        layer = variable.rpartition("/")[0]
        return TensorInfo(name, Kind.GRADIENT, _UNNAMED, layer, parameter=variables.get(variable, variable))
    if kind is Kind.GRADIENT:
        return TensorInfo(name, kind, _UNNAMED, parameter=name)
    if kind in (Kind.WEIGHT, Kind.BIAS) or (kind is _OTHER and _KERAS_WEIGHT.fullmatch(name)):
        layer, _, last = _variable(name).rpartition("/")
        return TensorInfo(name, Kind.BIAS if last in ("bias", "beta") else Kind.WEIGHT, _UNNAMED, layer)
    if name == "loss" or kind is Kind.LOSS:
        return TensorInfo(name, Kind.LOSS, objective=name == "loss")
    if batch := _KERAS_BATCH.fullmatch(name):
        return TensorInfo(name, _BATCH_KINDS.get(batch[1], Kind.MODEL_INPUT), _UNNAMED)
    if kind is _OTHER and (call := _KERAS_CALL.fullmatch(name)):
        return TensorInfo(name, Kind.LAYER_INPUT if call[2] == "input" else Kind.LAYER_OUTPUT, _UNNAMED, call[1])
    return TensorInfo(name, kind)
