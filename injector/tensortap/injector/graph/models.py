"""The models in the process, their layers and their parameters, under the names that the trial uses.

Nothing here keeps a model alive, and nothing is attached to one.
"""

from __future__ import annotations

import functools
import itertools
import math
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from tensortap.core.format.events.base import ModelEvent
from tensortap.core.format.events.metrics import ParameterCountEvent
from tensortap.core.kinds import Kind, TensorInfo
from tensortap.injector.console import say
from tensortap.injector.naming import numbered, parameter_kind
from tensortap.injector.recording.recorder import Recorder
from tensortap.injector.recording.selection import Slot

T = TypeVar("T")
_MOST_ANNOUNCED = 8


class ByIdentity(Generic[T]):
    """A weak dictionary for keys that cannot be hashed or compared, such as variables."""

    def __init__(self) -> None:
        self._items: dict[int, tuple[weakref.ref[Any], T]] = {}

    def get(self, key: object) -> T | None:
        item = self._items.get(id(key))
        return item[1] if item is not None and item[0]() is key else None

    def put(self, key: object, value: T) -> T:
        # No Python runs in this callback, where the exception of a signal handler would be dropped.
        forget = functools.partial(self._items.pop, id(key))
        self._items[id(key)] = weakref.ref(key, forget), value
        return value

    def pop(self, key: object) -> T | None:
        value = self.get(key)
        self._items.pop(id(key), None)
        return value


class Named:
    """Stands for a model, a layer, a variable or an optimizer that is known only by name, as in a session's graph."""

    def __init__(self, name: str, shape: Sequence[int] = ()) -> None:
        self.name = name
        self.shape = shape


class LayerDescription(NamedTuple):
    """An adapter's account of one layer.

    Attributes:
        variables: Its own, by name. Each is a variable followed by the other objects that stand for it.
        activation: The function that it applies to its own output, as the name of the equivalent layer.
        unit_axis: Where its units lie, or None if it keeps the layout that it is given.
        is_plain: Whether all of it is the framework's own code, which has a finite slope at finite values.
        drops: The rate of a dropout layer.
    """

    path: str
    layer: Any
    type: str
    variables: Mapping[str, Sequence[Any]]
    activation: str = ""
    unit_axis: int | None = None
    is_plain: bool = False
    drops: float = 0.0


Describe = Callable[[Any], Iterator[LayerDescription]]


class Layer:
    """A layer. `stem` begins the names of its inputs and outputs. `entered` is its execution order, or 0."""

    def __init__(self, model: Model, described: LayerDescription) -> None:
        self.model = model
        self.path = described.path
        self.type = described.type
        self.activation = described.activation
        self.unit_axis = described.unit_axis
        self.is_plain = described.is_plain
        self.drops = described.drops
        self.stem = model.prefix + self.path if self.path else model.name
        self.entered = 0

    @property
    def parent(self) -> Layer:
        path = self.path.rpartition(".")[0]
        while path not in self.model.layers:
            path = path.rpartition(".")[0]
        return self.model.layers[path]


class Parameter:
    """A trainable variable. `key` is its name within its model."""

    def __init__(self, variable: Any, key: str, layer: Layer | None, models: Models) -> None:
        self.variable = weakref.ref(variable)
        self.key = key
        self.layer = layer
        self._models = models
        self.name = f"{layer.model.name}_{key}" if layer and layer.model.names_parameters else key
        self.shape = tuple(variable.shape)

    @functools.cached_property
    def weight(self) -> Slot:
        return self.slot(self.name, parameter_kind(self.key))

    @functools.cached_property
    def gradient(self) -> Slot:
        return self.slot(f"gradient/{self.name}", Kind.GRADIENT, parameter=self.name)

    def slot(self, name: str, kind: Kind, **more: Any) -> Slot:
        if (layer := self.layer) is None:
            return self._models.slot(TensorInfo(name, kind, order=self._models.next_place(), **more))
        layer.entered = layer.entered or self._models.next_place()
        return self._models.slot(
            TensorInfo(name, kind, layer.model.name, layer.path, layer.type, layer.entered + 1, **more)
        )


class Model:
    def __init__(self, name: str, prefix: str, top: Any, describe: Describe) -> None:
        self.name = name
        self.prefix = prefix
        self.top = weakref.ref(top)
        self.describe = describe
        self.names_parameters = not isinstance(top, Named)
        self.layers: dict[str, Layer] = {}
        self.parameters: list[Parameter] = []


class Models:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.slot = recorder.selection.slot
        self._models: list[Model] = []
        self._layers: ByIdentity[Layer] = ByIdentity()
        self._parameters: ByIdentity[Parameter] = ByIdentity()
        self._standalone: set[str] = set()
        self._places = itertools.count(2, 2)

    def next_place(self) -> int:
        return next(self._places)

    def layer(self, layer: Any) -> Layer | None:
        return self._layers.get(layer)

    def add(self, top: Any, describe: Describe) -> None:
        """Takes in a model, unless it is known already or has no parameters that are not."""
        if self.layer(top) is not None:
            return
        self.refresh()
        described = list(describe(top))
        variables = [forms[0] for one in described for forms in one.variables.values()]
        if self.layer(top) is not None or all(map(self._parameters.get, variables)):
            return
        name = numbered(described[0].type, (model.name for model in self._models))
        taken = {layer.stem for model in self._models for layer in model.layers.values()}
        model = Model(name, f"{name}_" if any(one.path in taken for one in described) else "", top, describe)
        self._models.append(model)
        self._read(model, described)
        self._note(model)
        if len(self._models) <= _MOST_ANNOUNCED and not self._recorder.locate()[0]:
            say(f"attached to {name} ({len(model.parameters)} parameter tensors); saving to {self._recorder.location}")

    def move_to(self, recorder: Recorder) -> None:
        self._recorder = recorder
        for model in self._models:
            self._note(model)

    def _note(self, model: Model) -> None:
        self._recorder.note(ModelEvent(name=model.name, parameters=[one.name for one in model.parameters]), model.name)

    def note_counts(self, trained: Collection[Parameter]) -> None:
        """Writes how many of each model's weights are among those that optimizers update."""
        for model in self._models:
            sizes = {True: 0, False: 0}
            for parameter in model.parameters:
                sizes[parameter in trained] += math.prod(parameter.shape)
            event = ParameterCountEvent(model=model.name, trainable=sizes[True], frozen=sizes[False])
            self._recorder.note(event, f"{model.name} {sizes}")

    def refresh(self) -> None:
        """Takes in layers and parameters that were added, or built late."""
        for model in self._models:
            if (top := model.top()) is not None:
                self._read(model, model.describe(top))

    def parameters(self, variables: Sequence[Any]) -> list[Parameter]:
        """The `Parameter` of each variable. One that is in no model goes by its own name."""
        if not all(map(self._parameters.get, variables)):
            self.refresh()
        return [self._parameters.get(variable) or self._add_standalone(variable) for variable in variables]

    def _add_standalone(self, variable: Any) -> Parameter:
        own_name = str(getattr(variable, "path", None) or variable.name).partition(":")[0]
        name = numbered(own_name, self._standalone)
        if not self._models and not self._standalone and not self._recorder.locate()[0]:
            say(f"attached to variables that are in no model; saving to {self._recorder.location}")
        self._standalone.add(name)
        return self._parameters.put(variable, Parameter(variable, name, None, self))

    def _read(self, model: Model, described: Iterable[LayerDescription]) -> None:
        """Adds new layers and parameters. One that is shared, within a model or between two, keeps its first name."""
        for one in described:
            layer = self.layer(one.layer)
            if layer is None:
                layer = model.layers[one.path] = self._layers.put(one.layer, Layer(model, one))
            for key, forms in one.variables.items():
                if self._parameters.get(forms[0]) is None:
                    key = f"{layer.path}.{key}".lstrip(".") if model.names_parameters else key
                    parameter = Parameter(forms[0], key, layer, self)
                    layer.model.parameters.append(parameter)
                    for form in forms:
                        self._parameters.put(form, parameter)
