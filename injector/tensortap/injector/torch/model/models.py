"""The models in the process, their layers and their parameters, under the names that the trial uses.

Nothing here keeps a model alive, and nothing is attached to one, so copying, pickling and scripting never meet us.
Parameters are held strongly while their model lives: a weak reference would make `Module.to` refuse to swap them.
"""

from __future__ import annotations

import itertools
import time
import weakref
from collections.abc import Callable, Iterable, Set
from functools import cached_property
from typing import Any

import torch
from torch import nn

from tensortap.core.format.events.base import ModelEvent
from tensortap.core.format.events.metrics import ParameterCountEvent
from tensortap.core.kinds import Kind, TensorInfo
from tensortap.injector.console import say
from tensortap.injector.monitors.incidents import Place
from tensortap.injector.naming import numbered, parameter_kind
from tensortap.injector.recording.recorder import Recorder
from tensortap.injector.recording.selection import Slot
from tensortap.injector.torch import private
from tensortap.injector.torch.context import outside_dynamo
from tensortap.injector.torch.model import discovery

_SCAN_SHARE = 0.005
_FREE_SCAN_SECONDS = 1.0
_MOST_ANNOUNCED = 8


class Layer:
    """A module of a model, at one path.

    Attributes:
        stem: What the names of its inputs and outputs begin with.
        entered, left: Its place in execution order; 0 until that is settled.
        learns: Whether a backward pass has gone through a call of it that the script made directly.
    """

    def __init__(self, model: Model, path: str, module: nn.Module, stem: str) -> None:
        self.model = model
        self.path = path
        self.stem = stem
        self.module = weakref.ref(module)
        self.type = discovery.class_name(module)
        self.entered = self.left = 0
        self.learns = False
        self.is_loss = discovery.is_loss_module(module)
        #: Those of its inputs and outputs, by whether it is an output, the number of the call, and the index.
        self.slots: dict[tuple[bool, int, int], Slot] = {}

    @property
    def place(self) -> Place:
        return Place(self.model.name, self.stem, self.type)

    def info(self, name: str, kind: Kind, order: int, **more: Any) -> TensorInfo:
        return TensorInfo(name, kind, self.model.name, self.path, self.type, order, **more)


class Parameter:
    """A parameter under its name in the trial. `optimizer` names the one that holds it, if any does."""

    def __init__(self, tensor: torch.Tensor, name: str, layer: Layer | None, models: Models) -> None:
        self.tensor = tensor
        self.name = name
        self.layer = layer
        self._models = models
        self.optimizer = ""

    @cached_property
    def weight(self) -> Slot:
        return self.slot(self.name, parameter_kind(self.name))

    @cached_property
    def gradient(self) -> Slot:
        return self.slot(f"gradient/{self.name}", Kind.GRADIENT, parameter=self.name)

    def slot(self, name: str, kind: Kind, **more: Any) -> Slot:
        if self.layer is None:
            return self._models.slot(TensorInfo(name, kind, **more))
        if not self.layer.entered:
            self._models.settle_order(self.layer.model, "")
        return self._models.slot(self.layer.info(name, kind, self.layer.entered + 1, **more))


class Model:
    def __init__(self, name: str, top: nn.Module, prefix: str) -> None:
        self.name = name
        self.top = weakref.ref(top)
        self.prefix = prefix
        self.layers: dict[str, Layer] = {}
        self.parameters: list[Parameter] = []


class Models:
    """The live models. `trained` gives the ids of the parameters that optimizers hold."""

    def __init__(self, recorder: Recorder, trained: Callable[[], Set[int]]) -> None:
        self._recorder = recorder
        self._trained = trained
        self.slot = recorder.selection.slot
        self.live: list[Model] = []
        #: Counts changes to the models or their parameters.
        self.version = 0
        self._layers: dict[int, Layer] = {}
        self._places = itertools.count(2, 2)
        self._began = time.perf_counter()
        self._scanning = 0.0
        self._announced: set[str] = set()
        #: Is told of a model that is being freed, while its parameters are still there.
        self.before_removal: Callable[[Model], None] = lambda model: None
        self._finalizers: list[weakref.finalize[Any, Any]] = []
        self._no_tensor = torch.empty(0, device="cpu")

    def next_place(self) -> int:
        return next(self._places)

    def known(self, module: nn.Module) -> Layer | None:
        layer = self._layers.get(id(module)) or self._layers.get(id(module := discovery.unwrapped(module)))
        return layer if layer is not None and layer.module() is module else None

    def locate(self, module: nn.Module) -> Layer | None:
        """The layer that a module called by the script is. None if it has no parameters and is in no known model."""
        if (layer := self.known(module)) is not None:
            return layer
        module = discovery.unwrapped(module)
        if not (wanted := discovery.parameter_ids(module)):
            return None
        for model in self.live:
            self._read_layers(model)
        if self.known(module) is None:
            if wanted <= {id(parameter.tensor) for model in self.live for parameter in model.parameters}:
                return None  # a slice or a regrouping of known layers, which are then seen one by one
            holders = [top for top in self._scan() if any(part is module for _, part in discovery.walk(top))]
            holder = discovery.best_holder(holders, wanted, self._trained())
            self._add(module if holder is None else holder)
        return self.known(module)

    def find(self, tensors: Iterable[torch.Tensor]) -> None:
        """Looks for the models that hold these parameters."""
        missing = set(map(id, tensors)) - {id(p.tensor) for model in self.live for p in model.parameters}
        tops = self._scan() if missing else []
        while (top := discovery.best_holder(tops, missing, self._trained())) is not None:
            missing -= discovery.parameter_ids(top)
            self._add(top)

    def refresh(self) -> None:
        """Takes in layers and parameters that were added or replaced."""
        seen: set[int] = set()
        for model in self.live:
            self._read_layers(model)
            self._read_parameters(model, seen)

    def settle_order(self, model: Model, below: str) -> None:
        """Places the layers below a path that were not seen running: in a parent that was, else as they are defined."""
        unfinished: list[Layer] = []
        for path, layer in model.layers.items():
            if not layer.entered and (not below or path.startswith(f"{below}.")):
                while unfinished and unfinished[-1].path and not path.startswith(f"{unfinished[-1].path}."):
                    unfinished.pop().left = self.next_place()
                parent = model.layers.get(path.rpartition(".")[0]) if "." in path else None
                if parent is not None and parent.left:
                    layer.entered = layer.left = parent.entered
                else:
                    layer.entered = self.next_place()
                    unfinished.append(layer)
        while unfinished:
            unfinished.pop().left = self.next_place()

    def note_counts(self, model: Model) -> None:
        """Writes how many of a model's weights are trainable now."""
        sizes = {True: 0, False: 0}
        for parameter in model.parameters:
            if not isinstance(parameter.tensor, nn.UninitializedParameter):
                sizes[parameter.tensor.requires_grad] += parameter.tensor.numel()
        event = ParameterCountEvent(model=model.name, trainable=sizes[True], frozen=sizes[False])
        self._recorder.note(event, f"{model.name} {sizes}")

    def close(self) -> None:
        """Lets go of all models."""
        self.before_removal = lambda model: None
        for finalizer in self._finalizers:
            finalizer()

    def _scan(self) -> list[nn.Module]:
        """Scans the heap for models, within a share of the time, since a script may build one at every step."""
        began = time.perf_counter()
        if self._scanning > _FREE_SCAN_SECONDS + _SCAN_SHARE * (began - self._began):
            return []
        tops = discovery.outermost_modules()
        self._scanning += time.perf_counter() - began
        return tops

    def _add(self, top: nn.Module) -> None:
        name = numbered(discovery.class_name(top), (model.name for model in self.live))
        taken = {layer.stem for model in self.live for layer in model.layers.values()}
        model = Model(name, top, f"{name}_" if any(path in taken for path, _ in discovery.walk(top)) else "")
        seen = {id(parameter.tensor) for other in self.live for parameter in other.parameters}
        self.live = [*self.live, model]
        finalizer = weakref.finalize(top, outside_dynamo, self._remove, model)
        finalizer.atexit = False
        self._finalizers = [*(other for other in self._finalizers if other.alive), finalizer]
        self._read_layers(model)
        self._read_parameters(model, seen)
        self._recorder.note(ModelEvent(name=name, parameters=[parameter.name for parameter in model.parameters]), name)
        self.note_counts(model)
        if name not in self._announced and len(self._announced) < _MOST_ANNOUNCED and not self._recorder.locate()[0]:
            self._announced.add(name)
            say(f"attached to {name} ({len(model.parameters)} parameter tensors); saving to {self._recorder.location}")

    def _remove(self, model: Model) -> None:
        """The garbage collector calls this at any moment, so containers are replaced rather than changed."""
        self.before_removal(model)
        self.live = [other for other in self.live if other is not model]
        self._layers = {key: layer for key, layer in self._layers.copy().items() if layer.model is not model}
        for parameter in model.parameters:  # lists of parameters are kept in many places, for a while
            parameter.tensor = self._no_tensor
        model.parameters = []
        self.version += 1

    def _read_layers(self, model: Model) -> None:
        for path, module in discovery.walk(top) if (top := model.top()) is not None else ():
            layer = model.layers.get(path)
            if layer is None or layer.module() is not module:
                layer = model.layers[path] = Layer(model, path, module, model.prefix + path if path else model.name)
            if self.known(module) is None:
                self._layers[id(module)] = layer

    def _read_parameters(self, model: Model, seen: set[int]) -> None:
        """Lists a model's parameters. One that is shared, within a model or between two, goes by its first name."""
        before = {id(parameter.tensor): parameter for parameter in model.parameters}
        now = []
        # FSDP puts whole copies in the place of its shards while it needs them.
        sharded = {parameter.name: parameter for parameter in model.parameters if private.is_dtensor(parameter.tensor)}
        for path, module in discovery.walk(top) if (top := model.top()) is not None else ():
            for key, tensor in private.own_parameters(module).items():
                if tensor is not None and id(tensor) not in seen:
                    seen.add(id(tensor))
                    name = f"{model.name}_{path}.{key}" if path else f"{model.name}_{key}"
                    known = before.get(id(tensor)) or sharded.get(name)
                    now.append(known or Parameter(tensor, name, model.layers[path], self))
        if now != model.parameters:
            model.parameters = now
            self.version += 1
