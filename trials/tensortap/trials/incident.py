"""The first step at which training went non-finite, with what is needed to run it again."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from tensortap.core.errors import TensorUnavailable, did_you_mean
from tensortap.core.format.limits import STAGES
from tensortap.core.modes import ModeKeys
from tensortap.trials.index import Index
from tensortap.trials.records import has_values
from tensortap.trials.snapshot import Snapshot
from tensortap.trials.timeline import key_of

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Incident:
    """The arrays are read when asked for.

    Attributes:
        step: The TRAIN step.
        stage: Where the value first appeared: `input`, `forward`, `loss`, `backward` or `update`.
        exact: False when the step could not be replayed, and the place is the nearest that the gradients show.
        layer: The layer at fault, as in the names of its activations. Empty for the input and the loss.
        called: The model, or the part of one, that the script called with the batch.
        missing: Why the `batch` or the `weights` were not saved, where they were not.
        facts: Further evidence, such as the `operation` and the `recent_losses`.
    """

    step: int
    stage: str
    exact: bool
    model: str
    layer: str
    layer_type: str
    called: str
    worker: str
    missing: Mapping[str, str]
    facts: Mapping[str, Any]
    _saved_at: int = field(repr=False)
    _index: Index = field(repr=False, compare=False)

    def args(self) -> list[Any]:
        """The tensors that were passed by position. One argument that held several gives a dict of them."""
        return [
            value for _, value in sorted(_nested(self._read("args/", "batch")).items(), key=lambda item: int(item[0]))
        ]

    def kwargs(self) -> dict[str, Any]:
        return _nested(self._read("kwargs/", "batch"))

    def labels(self) -> Arrays:
        """What the loss compared the output with: `target`, or the script's own variables by name."""
        return self._read("labels/", "batch")

    def weights(self, model: str | None = None) -> Arrays:
        """A model's `state_dict` from before the update."""
        saved = self._read("weights/", "weights")
        models = list(dict.fromkeys(name.partition("/")[0] for name in saved))
        model = model or (self.model if self.model in models else "".join(models[:1]))
        if model not in models:
            raise TensorUnavailable(
                f"The incident has no weights of {model!r}.{did_you_mean(model, models)} It has {models}."
            )
        return {name.partition("/")[2]: value for name, value in saved.items() if name.partition("/")[0] == model}

    def rng_state(self) -> Arrays:
        """By generator, such as `torch`, as it was just before the model was called."""
        return self._read("rng/", "rng")

    def _read(self, folder: str, part: str) -> Arrays:
        if part in self.missing:
            raise TensorUnavailable(f"The incident's {part} could not be saved. {self.missing[part]}")
        prefix, key = f"incident/{folder}", key_of(ModeKeys.TRAIN, self._saved_at)

        def read(view: Snapshot) -> Arrays:
            return {
                name.removeprefix(prefix): records.value(row, view.store)
                for name in view.catalogue
                if name.startswith(prefix)
                for records in view.records(name, self.worker, has_values)
                if (row := records.row(key)) is not None
            }

        return self._index.read(read)


def first_incident(index: Index) -> Incident | None:
    """A NaN on one worker reaches the others with the gradients, so the earliest step and stage is its source."""
    events = index.read(lambda view: view.events("incident"))
    if not events:
        return None
    event = min(events, key=lambda event: (event["step"], STAGES.index(event["stage"]), not event["exact"]))
    names = ("step", "stage", "exact", "model", "layer", "layer_type", "called", "worker", "missing", "facts")
    return Incident(**{name: event[name] for name in names}, _saved_at=event["saved_at"], _index=index)


def _nested(arrays: Arrays) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for path, array in arrays.items():
        name, _, key = path.partition("/")
        nested[name] = {**nested.get(name, {}), key: array} if key else array
    return nested
