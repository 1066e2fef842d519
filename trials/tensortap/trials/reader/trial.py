"""Reads a trial: its status, tensors, collections and events."""

from __future__ import annotations

import copy
import logging
import os
import re
from collections.abc import Sequence
from typing import Any, TypeVar, cast

from numpy.typing import NDArray

from tensortap.core.config.values import BUILT_IN_COLLECTIONS
from tensortap.core.errors import (
    ConfigError,
    TensorUnavailable,
    did_you_mean,
)
from tensortap.core.kinds import Kind
from tensortap.core.logs import get_logger
from tensortap.core.modes import ModeKeys
from tensortap.trials.gaps import Gap
from tensortap.trials.reader.collection import SavedCollection
from tensortap.trials.reader.incident import Incident, all_incidents, first_non_finite
from tensortap.trials.reader.index import Index
from tensortap.trials.reader.scopes import Requested, ScopedIndex, WithHealthRecord
from tensortap.trials.reader.steps import Steps
from tensortap.trials.reader.tensor import TensorReader
from tensortap.trials.reader.timeline import as_mode
from tensortap.trials.text import by_numbers

GLOBAL = ModeKeys.GLOBAL
Self = TypeVar("Self", bound="TrialReader")


class TrialReader(Steps):
    """While the job runs, each call sees what has arrived so far."""

    _index: ScopedIndex

    def __init__(self, index: Index, name: str | None = None) -> None:
        super().__init__(ScopedIndex(index, Requested))
        self._whole: Any = None
        self.path = index.store.location
        self.name = name or os.path.basename(self.path)
        self.range_steps = index.within

    def with_health_record(self: Self) -> Self:
        """The same trial, listing also the health record that was kept beside the config's collections."""
        if self._index.scope is WithHealthRecord:
            return self
        if self._whole is None:
            self._whole = copy.copy(self)
            self._whole._index = self._index.with_health_record()
        return cast(Self, self._whole)

    @property
    def status(self) -> str:
        """`running`, `completed`, `failed`, `stopped` or `lost`."""
        return self._index.read(lambda view: view.status())[0]

    @property
    def status_reason(self) -> str:
        return self._index.read(lambda view: view.status())[1]

    @property
    def last_output(self) -> str:
        """The last lines that a failed job printed, less secrets. Only a launcher keeps them."""
        return self._index.read(lambda view: view.last_output())

    @property
    def num_workers(self) -> int:
        return len(self.workers())

    @property
    def logger(self) -> logging.Logger:
        return get_logger()

    @property
    def attempts(self) -> int:
        return self._index.attempts

    @property
    def attempt(self) -> int:
        """The number of the attempt that this is, from 0."""
        return self._index.attempt

    @property
    def launch_attempts(self) -> list[int]:
        """The numbers of all attempts from the same launch as this one: one for each fresh model that it trained."""
        return list(self._index.launch_attempts)

    @property
    def gaps(self) -> list[Gap]:
        """What was not captured or was lost, and why."""
        return self._index.read(lambda view: view.gaps())

    @property
    def metadata(self) -> dict[str, Any]:
        """Versions, options, the script's arguments and, for a launched job, its name and hyperparameters."""
        return self._index.read(lambda view: view.metadata())

    def events(self, type: str) -> list[dict[str, Any]]:
        """The events of one type, from all workers. `tensortap.core.format.events` has a class for each type."""
        return self._index.read(lambda view: view.events(type))

    def incident(self) -> Incident | None:
        """The first step at which training went non-finite, if one did."""
        return first_non_finite(self._index)

    def incidents(self) -> list[Incident]:
        """The spikes, the first NaN and the crash that were saved, in order of step."""
        return all_incidents(self._index)

    def tensor_names(
        self,
        show_prefixed_tensors: bool = False,
        *,
        step: int | None = None,
        mode: ModeKeys = GLOBAL,
        regex: str | Sequence[str] | None = None,
        collection: str | None = None,
    ) -> list[str]:
        """The sorted names. A regex may match any part of a name. As in smdebug, the first argument does nothing."""
        catalogue = self._index.read(lambda view: view.catalogue)
        names = sorted(name for name, listed in catalogue.items() if listed.info.kind is not Kind.INCIDENT)
        if collection is not None:
            members = self.collection(getattr(collection, "name", collection)).tensor_names
            names = [name for name in names if name in members]
        if regex is not None:
            patterns = [_compiled(one) for one in ([regex] if isinstance(regex, str | re.Pattern) else regex)]
            names = [name for name in names if any(pattern.search(name) for pattern in patterns)]
        if step is not None or as_mode(mode) is not GLOBAL:
            steps = ((name, TensorReader(name, self._index).steps(mode, show_incomplete_steps=True)) for name in names)
            names = [name for name, saved in steps if (saved if step is None else step in saved)]
        return names

    def has_tensor(self, tname: str) -> bool:
        return self._index.read(lambda view: tname in view.catalogue)

    def tensor(self, tname: str) -> TensorReader:
        return TensorReader(tname, self._listing(tname)._index)

    def _listing(self: Self, tname: str) -> Self:
        """This trial if it lists the tensor, or else the same trial with its health record."""
        if self.has_tensor(tname):
            return self
        whole = self.with_health_record()
        if whole.has_tensor(tname):
            return whole
        hint = did_you_mean(str(tname), whole.tensor_names(), most=3) or " See trial.tensor_names() and trial.gaps."
        yet = "" if self.loaded_all_steps else " yet"
        raise TensorUnavailable(f"This run has no tensor {tname!r}{yet}.{hint}", tname=tname)

    def collections(self) -> dict[str, SavedCollection]:
        return self._index.read(lambda view: view.collections())

    def collection(self, coll_name: str) -> SavedCollection:
        """A built-in collection that was not configured has whatever tensors of its kinds were saved."""
        saved = self.collections()
        if coll_name in saved:
            return saved[coll_name]
        if coll_name not in BUILT_IN_COLLECTIONS:
            hint = did_you_mean(str(coll_name), {**BUILT_IN_COLLECTIONS, **saved})
            raise TensorUnavailable(f"This run has no collection {coll_name!r}.{hint} See trial.collections().")
        catalogue = self._index.read(lambda view: view.catalogue)
        kinds = BUILT_IN_COLLECTIONS[coll_name]
        members = frozenset(name for name, one in catalogue.items() if one.info.kind in kinds)
        return SavedCollection.described(coll_name, members, {})

    def inputs(self, step: int, mode: ModeKeys = GLOBAL) -> list[NDArray[Any]]:
        return self._values_of("inputs", step, mode)

    def labels(self, step: int, mode: ModeKeys = GLOBAL) -> list[NDArray[Any]]:
        return self._values_of("labels", step, mode)

    def predictions(self, step: int, mode: ModeKeys = GLOBAL) -> list[NDArray[Any]]:
        return self._values_of("predictions", step, mode)

    def workers(self) -> list[str]:
        return self._index.read(lambda view: list(view.worker_names))

    def _values_of(self, collection: str, step: int, mode: ModeKeys) -> list[NDArray[Any]]:
        self.global_step(mode, step)
        names = self.tensor_names(step=step, mode=mode, collection=collection)
        if not names:
            raise TensorUnavailable(f"No {collection} were saved at that step. Add the {collection!r} collection.")
        return [self.tensor(name).value(step, mode) for name in sorted(names, key=by_numbers)]


def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ConfigError(f"{pattern!r} is not a regular expression: {error}. Write '.*' for 'anything'.") from None
