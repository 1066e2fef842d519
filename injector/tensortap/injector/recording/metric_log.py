"""Puts the numbers that a script logs at the steps of its trial, each once.

A value goes to the TRAIN step during or after which it was logged. A tensor has one value for a step, so a further one
goes to the latest EVAL step if that is free, and otherwise replaces the one before.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tensortap.core.kinds import GRADIENT_NORM, Kind, TensorInfo
from tensortap.core.modes import ModeKeys
from tensortap.injector.recording.readings import Deferred, Reading, Step, TensorOps, Transfer
from tensortap.injector.recording.recorder import Recorder
from tensortap.injector.recording.selection import Form

Fields = Sequence[float] | Deferred
Place = tuple[ModeKeys, int]

_TRAIN = ModeKeys.TRAIN
_PART = "the script's metrics"
_MOST_NAMES = 1000
_REMEMBERED = 16
#: These are recorded at every step anyway. What a script logs under the same name gets `logged/` in front.
_OWN_NAMES = ("scalar/learning_rate", GRADIENT_NORM.name)


class _Position(NamedTuple):
    """Where the script is.

    Attributes:
        train: The TRAIN step that is under way, or else the last one. -1 before the first.
        other: The latest step of another mode, if one has come since.
    """

    train: int
    is_under_way: bool
    other: Place | None


@dataclass
class _Series:
    """What one name has been given so far.

    Attributes:
        source, script_step, place, position: Those of the latest value. `script_step` is the script's own number.
        first_train: The TRAIN step at which the first value was logged.
        last_train: The latest TRAIN step that has a value.
    """

    source: str
    script_step: int | None
    place: Place
    position: _Position
    first_train: int
    last_train: int = -1
    recent: deque[Fields] = field(default_factory=lambda: deque(maxlen=_REMEMBERED))


class _HostOps:
    """For numbers that need no copy from a device."""

    def read(self, tensor: Any, form: Form, unit_axis: int) -> Reading:
        return Reading("float64", (), (float(tensor),))

    def fetch(self, deferred: Sequence[Deferred]) -> Transfer | None:
        return None


class MetricLog:
    """Holds each value until its step is over. Any thread may add one.

    Attributes:
        ops: Copies the values that are still on a device. Whoever adds such values sets it.
    """

    def __init__(self) -> None:
        self.ops: TensorOps = _HostOps()
        self.forget()

    def forget(self) -> None:
        """Starts afresh, for another attempt or in a forked child."""
        self._lock = threading.RLock()
        self._recorder: Recorder | None = None
        self._series: dict[str, _Series] = {}
        self._pending: dict[Place, dict[str, Fields]] = {}
        self._global_numbers: dict[Place, int | None] = {}
        self._latest_other: Place | None = None
        self._replaced: set[str] = set()
        self._has_too_many = False

    def adopt(self, recorder: Recorder) -> None:
        self._recorder = recorder
        recorder.on_begin.append(self._step_begins)

    def add(self, name: str, value: Fields, source: str, script_step: int | None = None) -> None:
        """Adds a value that was given to `source`, a trainer or a tracker."""
        with self._lock:
            position = self._position()
            series = self._series.get(name)
            if series is None:
                if len(self._series) >= _MOST_NAMES:
                    self._has_too_many = True
                    return
                series = self._series[name] = _Series(source, None, (_TRAIN, -1), position, position.train)
            elif source != series.source and (position.train == series.position.train or value in series.recent):
                return  # the same value, on its way to another tracker
            elif position == series.position and script_step == series.script_step and value == series.recent[-1]:
                return
            place = self._free_place(name, series, position, script_step)
            if place is None:
                place = series.place
                self._replaced.add(name)
            self._pending.setdefault(place, {})[name] = value
            series.source = source
            series.script_step = script_step
            series.place = place
            series.position = position
            series.recent.append(value)
            if place[0] is _TRAIN:
                series.last_train = place[1]

    def write(self, ends: bool) -> None:
        """Writes the values of the steps so far. If the attempt `ends`, that waits until the adapters have finished."""
        if (recorder := self._recorder) is None:
            return
        if ends:
            recorder.before_close.append(lambda: self._finish(recorder))
        else:
            recorder.guard(_PART, self._write_counted, recorder, None)

    def _position(self) -> _Position:
        if (recorder := self._recorder) is None:
            return _Position(-1, False, None)
        counted = recorder.steps_begun(_TRAIN)
        if recorder.under_way() is _TRAIN:
            return _Position(counted - recorder.is_in_training_step, True, None)
        return _Position(counted - 1, False, self._latest_other)

    def _free_place(self, name: str, series: _Series, position: _Position, script_step: int | None) -> Place | None:
        """The step for a name's next value. The script's own number decides only what the position leaves open."""
        train, is_under_way, other = position
        if is_under_way and script_step == train - 1 > series.last_train:
            return _TRAIN, train - 1  # the model was run once more after the update, for this metric
        if script_step is not None and not is_under_way and self._is_history(series, train, script_step):
            self._move_to_script_step(name, series)
            return _TRAIN, script_step
        if train > series.last_train:
            return _TRAIN, train
        if other is not None and other != series.place:
            return other
        if script_step == train + 1 > series.last_train or series.place[1] < 0:
            return _TRAIN, train + 1  # it is logged at the top of the loop
        return None

    def _is_history(self, series: _Series, train: int, script_step: int) -> bool:
        """Whether the script is logging earlier steps' values all at once, as after training."""
        is_in_order = series.script_step is not None and 0 <= series.script_step < script_step <= train
        return is_in_order and series.first_train == train

    def _move_to_script_step(self, name: str, series: _Series) -> None:
        if series.script_step is not None and name in self._pending.get(series.place, ()):
            value = self._pending[series.place].pop(name)
            self._pending.setdefault((_TRAIN, series.script_step), {})[name] = value

    def _step_begins(self, step: Step) -> None:
        place = step.mode, step.number
        with self._lock:
            if self._pending and (recorder := self._recorder) is not None:
                recorder.guard(_PART, self._write_counted, recorder, place)
            self._global_numbers.pop((step.mode, step.number - 2), None)
            self._global_numbers[place] = step.global_number
            self._latest_other = None if step.mode is _TRAIN else place

    def _write_counted(self, recorder: Recorder, begun: Place | None) -> None:
        """Writes the values of the steps that have been counted, or only of those that `begun` follows."""
        with self._lock:
            for mode, number in sorted(self._pending, key=lambda place: place[1]):
                is_over = begun is None or (begun[0] in (mode, _TRAIN) and begun != (mode, number))
                if is_over and number < recorder.steps_begun(mode):
                    self._commit(recorder, (mode, number), self._pending.pop((mode, number)))

    def _commit(self, recorder: Recorder, place: Place, values: dict[str, Fields]) -> None:
        readings = recorder.new_readings(recorder.selection.due(*place, False), self.ops)
        for name, value in values.items():
            name = f"scalar/logged/{name}" if f"scalar/{name}" in _OWN_NAMES else f"scalar/{name}"
            slot = recorder.selection.slot(TensorInfo(name, Kind.METRIC))
            if slot.info.kind is Kind.METRIC:  # else the script saves it with its hook too
                readings.add_scalar(slot, value)
        if readings.by_target:
            recorder.commit(Step(*place, self._global_numbers.get(place), readings), self.ops)

    def _finish(self, recorder: Recorder) -> None:
        with self._lock:
            self._place_leftovers(recorder)
            self._write_counted(recorder, None)
            if self._replaced:
                names = sorted(self._replaced)
                recorder.gap(
                    f"Some values of {', '.join(names[:4])}{' and others' * (len(names) > 4)}",
                    "The script logged several within one step, and the last of each step is kept.",
                )
            if self._has_too_many:
                recorder.gap("Some of the script's metrics", f"It logs more than {_MOST_NAMES} names.")
            self.forget()

    def _place_leftovers(self, recorder: Recorder) -> None:
        """Moves the values that waited for a TRAIN step which never came to the last steps that there are."""
        counted = recorder.steps_begun(_TRAIN)
        places = [*[(_TRAIN, counted - 1)] * (counted > 0), *filter(None, [self._latest_other])]
        for name, value in self._pending.pop((_TRAIN, counted), {}).items() if places else ():
            free = [place for place in places if name not in self._pending.get(place, ())]
            if not free:
                self._replaced.add(name)
            self._pending.setdefault(free[0] if free else places[-1], {})[name] = value
