"""The recorder. Adapters tell it about steps and hand it tensors."""

from __future__ import annotations

import copy
import math
import platform
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from tensortap.core import machine
from tensortap.core.config import Config
from tensortap.core.format.events.base import Event, GapEvent, ScheduleEvent, to_stored
from tensortap.core.format.events.incidents import IncidentEvent
from tensortap.core.format.keys import Stream
from tensortap.core.format.segment import Column
from tensortap.core.hidden import BATCH_SIZE
from tensortap.core.kinds import NUMBERS
from tensortap.core.modes import ModeKeys
from tensortap.core.sampling import nominal_seconds, samples_per_doubling
from tensortap.injector.console import say
from tensortap.injector.recording.eval_cap import EvalCap
from tensortap.injector.recording.hiding import Hiding, SomeFields, hidden_number
from tensortap.injector.recording.launch import Launch
from tensortap.injector.recording.output import Destination, Output
from tensortap.injector.recording.readings import Deferred, PendingReadings, Reading, Step, TensorOps, Transfer
from tensortap.injector.recording.sampler import Sampler
from tensortap.injector.recording.selection import ALWAYS, Selection
from tensortap.injector.recording.usage import Overhead, Row
from tensortap.injector.recording.writer import Writer
from tensortap.injector.signal_handlers import note_handlers, reraise_if_from_handler
from tensortap.injector.sigterm import dying_afterwards

Result = TypeVar("Result")
_TRAIN = ModeKeys.TRAIN
_MOST_EVENTS_OF_A_TYPE = 200
_EVAL_SHARE_OF_BUDGET = 0.25
_ROOM_TO_FINISH = 96 << 20


class Recorder:
    def __init__(self, config: Config, destination: Destination, versions: Mapping[str, str]) -> None:
        self._configure(config)
        #: The adapter sets this to what gives the worker's rank and the number of workers. It is asked until the first
        #: step is written, since a process group is formed after the framework is imported.
        self.locate: Callable[[], tuple[int, int]] = lambda: (0, 1)
        #: Whether no other process trains this model, unless `locate` finds a group. Set it before the first step.
        self.is_alone = False
        self.location = destination.shown or destination.location
        self.before_close: list[Callable[[], None]] = []
        #: Each is told of a step that has just been counted.
        self.on_begin: list[Callable[[Step], None]] = []
        #: The profiler sets these to what it does at the end of a TRAIN step, and of the run.
        self.after_step: Callable[[], None] | None = None
        self.finish_profile: Callable[[], None] = lambda: None
        #: How the run ended, once it is being closed.
        self.status = ""
        #: An adapter that counts a step only at its end sets this to what gives the mode of one that has begun to run.
        self.under_way: Callable[[], ModeKeys | None] = lambda: None
        #: An adapter sets this to what saves an incident if the run fails with an exception in a step.
        self.on_failure: Callable[[], None] = lambda: None
        #: Why no step ran, if the caller knows better than the recorder.
        self.idle_reason = ""
        #: The seconds of readings are added when they are committed. An adapter adds those of any other work.
        self.overhead = Overhead()
        self._destination = destination
        self._versions = versions
        self._counts = dict.fromkeys(ModeKeys, 0)
        self._total = 0
        budget = self.options.overhead_budget
        self._samplers = {
            mode: Sampler(budget if mode is _TRAIN else budget * _EVAL_SHARE_OF_BUDGET) for mode in ModeKeys
        }
        self._batch_sizes = hidden_number(BATCH_SIZE)
        #: Once a stream has a hidden record, readers list only its marked steps, also after a change of config.
        self._earlier_hiding: Hiding | None = None
        #: For each mode, the transfer of a recent sample, until the time that it took on the device is known.
        self._untimed: dict[ModeKeys, Transfer] = {}
        self._saved_from = 0
        self._saved_names: set[str] = set()
        self._latest_other = _TRAIN, -1, -1
        self._training: Step | None = None
        self._rows: deque[Row] = deque()
        self._rank = 0
        self._output: Output | None = None
        self._writer: Writer | None = None
        self._events: dict[str, set[str]] = {}
        self._early_events: list[dict[str, Any]] = []
        self._failed: set[str] = set()
        self._closed = False
        self._launch = Launch(self.options)
        note_handlers()

    def _configure(self, config: Config) -> None:
        self.config = config
        self.options = config.options
        self.selection = Selection(config.collections, config.options.export_tensorboard)
        self._hiding = Hiding(self.selection) if self.selection.hidden else None
        self._cap = EvalCap(self.options.eval_cap, exempt=self.selection.numbers)
        self._saved_in_evaluation = 0
        self._planned: tuple[ModeKeys, int, tuple[int, bool]] = _TRAIN, -1, (0, False)

    def budget_by(self, clock: Callable[[], float]) -> None:
        """Sets the schedule's clock, for a framework that computes on other threads. Call it before the first step."""
        for sampler in self._samplers.values():
            sampler.clock = clock

    def steps_begun(self, mode: ModeKeys) -> int:
        return self._counts[mode]

    @property
    def steps_in_all(self) -> int:
        return self._total

    @property
    def is_in_training_step(self) -> bool:
        """Whether a TRAIN step has been counted and not yet committed."""
        return self._training is not None

    def latest_step(self) -> tuple[ModeKeys, int, int]:
        """The mode, the number and the global number of the step under way, else of the last one, else of the first."""
        if (mode := self.under_way()) is not None or not self._total:
            return mode or _TRAIN, self._counts[mode or _TRAIN], self._total
        if self._latest_other[2] == self._total - 1:
            return self._latest_other
        return _TRAIN, self._counts[_TRAIN] - 1, self._total - 1

    def due(self, mode: ModeKeys, ahead: int = 0) -> int:
        """The collections due at the next step of a mode, or at one further ahead."""
        due = self._plan(mode, self._counts[mode] + ahead)[0]
        return due if mode is _TRAIN else self._cap.allowed(due, self._counts[_TRAIN])

    def _plan(self, mode: ModeKeys, step: int) -> tuple[int, bool]:
        """What is due at a step, and whether the automatic schedule picked it."""
        if self._planned[0] is not mode or self._planned[1] != step:
            sampled = self._samplers[mode].picks(step) if self.selection.automatic else False
            self._planned = mode, step, (self.selection.due(mode, step, sampled), sampled)
        return self._planned[2]

    def passed_over(self, step: int) -> int:
        """The collections that the automatic schedule left out at a recent TRAIN step."""
        if step < 0 or self._samplers[_TRAIN].picks(step):
            return 0
        return self.selection.due(_TRAIN, step, True) & ~self.selection.due(_TRAIN, step, False)

    def new_readings(self, due: int, ops: TensorOps) -> PendingReadings:
        is_left_out = not due & ALWAYS and self.is_left_out
        is_hiding = self._hiding is not None
        return PendingReadings(
            due, is_left_out and not is_hiding, is_left_out and is_hiding, self.selection, ops, self.gap
        )

    @property
    def is_left_out(self) -> bool:
        """Whether `include_workers` leaves this worker out, so that of what was requested it saves only its shards."""
        return self.options.include_workers == "one" and (self._rank if self._writer else self.locate()[0]) > 0

    @property
    def muted(self) -> bool:
        """Whether this worker saves only its shards. One that is left out still keeps a hidden health record."""
        return self._hiding is None and self.is_left_out

    def begin(self, mode: ModeKeys, ops: TensorOps) -> Step:
        number = self._counts[mode]
        due, sampled = self._plan(mode, number)
        if mode is not _TRAIN:
            due = self._capped(mode, due)
            self._latest_other = mode, number, self._total
        self._counts[mode] += 1
        self._total += 1
        step = Step(mode, number, self._total - 1, self.new_readings(due, ops), sampled)
        if mode is _TRAIN:
            self._training = step
        for hear in self.on_begin:
            hear(step)
        return step

    def _capped(self, mode: ModeKeys, due: int) -> int:
        """Counts an EVAL or PREDICT step against `eval_cap`. It is a gap if a fixed schedule loses tensors by that."""
        allowed = self.due(mode)
        with_tensors = self._saved_in_evaluation if self.options.eval_cap else ~0
        if due & ~allowed & with_tensors & ~self.selection.automatic:
            self.gap(
                f"Tensors of {mode.name} steps after the first {self.options.eval_cap} saved in a pass",
                "Only their losses, metrics and scalars are saved. Raise eval_cap, or set it to 'off', to keep all.",
            )
        self._cap.count(allowed)
        return allowed

    def commit(self, step: Step, ops: TensorOps) -> None:
        if self._hiding:
            self._hiding.sort_readings(step.readings, self.is_left_out)
        elif self._earlier_hiding and step.readings.by_target:
            self._earlier_hiding.mark_as_requested(step.readings)
        by_target = step.readings.by_target
        if by_target:
            self._fetch(step, ops)
        self.overhead.reading += step.readings.seconds
        if step.sampled or self._untimed:
            self._charge(step)
        step.time = step.time or time.time()
        if not self._closed and (by_target or self._writer or not self.muted):
            (self._writer or self._open()).submit(step)
        if step is self._training:
            self._training = None
            if self.after_step is not None:
                self.guard("the profile", self.after_step)

    def _fetch(self, step: Step, ops: TensorOps) -> None:
        """Notes which collections a step saves, and starts the copy of its readings to the host."""
        by_target = step.readings.by_target
        deferred = [step.skipped] if isinstance(step.skipped, Deferred) else []
        saved = 0
        for target, reading in by_target.items():
            saved |= target.collections
            if isinstance(fields := reading.fields, Deferred):
                deferred.append(fields.source if isinstance(fields, SomeFields) else fields)
        self._saved_from |= saved
        if step.mode is not _TRAIN:
            self._saved_in_evaluation |= saved
        if step.batch_size:
            by_target[self._batch_sizes] = Reading("float64", (), (float(step.batch_size),))
        began = time.perf_counter()
        step.transfer = ops.fetch(deferred)
        if step.transfer and step.readings.seconds:  # the last small tensors are reduced only now
            step.readings.seconds += time.perf_counter() - began

    def _charge(self, step: Step) -> None:
        """Tells the automatic schedule what samples cost: on the host at once, and on a device when that is known."""
        for mode, transfer in list(self._untimed.items()):
            if (seconds := transfer.device_seconds()) is not None:
                self._samplers[mode].charge_device(seconds)
                del self._untimed[mode]
        if step.sampled and step.number == 0:
            self._set_density(step)
        if step.sampled and step.readings.seconds:
            on_fixed_schedules = step.readings.due & ~(self.selection.automatic | self.selection.numbers)
            with_others = bool(self._hiding and on_fixed_schedules & self._saved_from)
            self._samplers[step.mode].charge(step.number, step.readings.seconds, at_most=with_others)
            if step.transfer:
                self._untimed.setdefault(step.mode, step.transfer)

    def _set_density(self, step: Step) -> None:
        shapes = [one.shape for target, one in step.readings.by_target.items() if target.collections & ~ALWAYS]
        per_doubling = samples_per_doubling(nominal_seconds(len(shapes), sum(map(math.prod, shapes))))
        self._samplers[step.mode].per_doubling = per_doubling
        if step.mode is _TRAIN:
            fixed = [one.schedules[_TRAIN] for one in self.config.collections if not NUMBERS >= one.kinds > set()]
            intervals = {schedule.interval for schedule in fixed if isinstance(schedule.interval, int)}
            listed = {number for schedule in fixed for number in schedule.steps}
            self.note(ScheduleEvent(per_doubling=per_doubling, intervals=sorted(intervals), listed=sorted(listed)))

    def amend(self, number: int, readings: PendingReadings, ops: TensorOps) -> None:
        """Adds readings to a TRAIN step, whether or not it has been committed."""
        if readings.by_target:
            self.commit(Step(_TRAIN, number, None, readings), ops)

    def count_as_saved(self, collections: Iterable[str]) -> None:
        """Notes collections that a script has put a tensor into, though they do not select it."""
        self._saved_names.update(collections)

    def flush(self, upload: bool) -> bool:
        """Waits until what has been committed can be read. Returns whether any of it was new."""
        if self._closed or (self.muted and not self._writer):
            return False
        return (self._writer or self._open()).flush(upload)

    def successor(self, config: Config) -> Recorder:
        """A recorder that goes on with this one's stream and step numbers under another config. This one stops."""
        new = copy.copy(self)
        new._configure(config)
        new._earlier_hiding = self._hiding or self._earlier_hiding
        new.before_close = []
        new.on_begin = []
        new.after_step = None
        new.finish_profile = lambda: None
        new.under_way = lambda: None
        new.on_failure = lambda: None
        new._counts = dict(self._counts)
        new._saved_from = ALWAYS if self._saved_from else 0
        new.count_as_saved(self.selection.names(self._saved_from))
        self._closed = True
        if self._writer:
            self._writer.flush(upload=False)  # a flush must not hold both selections' targets for one column
        return new

    def without_adapters(self) -> Recorder | None:
        """Lets the adapters finish, and cuts off their graphs, which go on reporting. None if they wrote nothing."""
        self._closed = self._closed or not self._writer
        self.guard("the profile", self.finish_profile)
        for finish in self.before_close:
            self.guard("the last step", finish)
        return self.successor(self.config) if self._writer else None

    def note(self, event: Event, key: str = "") -> bool:
        """Writes an event into the trial, unless one of this type and key is there. Returns whether it did."""
        keys = self._events.setdefault(event.type, set())
        if key in keys or len(keys) > _MOST_EVENTS_OF_A_TYPE:
            return False
        keys.add(key)
        if len(keys) > _MOST_EVENTS_OF_A_TYPE:
            event = GapEvent(step=event.step, what=f"Further {event.type} events", reason="Too many.")
        stored = self._launch.scrub_event(to_stored(event, self._counts[_TRAIN]))
        if self._writer:
            self._writer.note(stored)
        else:
            self._early_events.append(stored)
            if isinstance(event, IncidentEvent):
                self._open()
        return True

    def report(self, event: Event) -> None:
        """Writes an event of a type whose number the caller bounds. Any thread may call it."""
        if self._writer and not self._closed:
            self._writer.note(self._launch.scrub_event(to_stored(event, self._counts[_TRAIN])))

    def add_row(self, column: Column, steps: int, fields: Sequence[float]) -> None:
        """Adds a record to one of the columns of usage. It is stored with the next segment."""
        if self._writer:
            self._rows.append((column, [_TRAIN.value, steps, *fields]))

    def output(self) -> Output:
        """What writes the worker's stream, which this starts."""
        if self._output is None:
            self._open()
        assert self._output is not None
        return self._output

    def gap(self, what: str, reason: str, lost: bool | None = None) -> None:
        """States in the trial what was not captured. `lost` tells that it was to be saved."""
        self.note(GapEvent(what=what, reason=reason, lost=lost), what)

    def guard(self, part: str, work: Callable[..., Result], *args: Any) -> Result | None:
        """The failure boundary. If `work` raises, that part is not run again, and the rest goes on."""
        if part in self._failed:
            return None
        try:
            return work(*args)
        except Exception as error:
            self.fail(part, error)
            return None

    def fail(self, part: str, error: Exception) -> None:
        reraise_if_from_handler(error)
        self._failed.add(part)
        where = traceback.extract_tb(error.__traceback__)[-1:]
        reason = f"tensortap failed with {self._launch.scrub(repr(error))}"
        reason += "".join(f" in {at.name}, line {at.lineno}" for at in where)
        self.gap(f"{part}, from here on", f"{reason}.", lost=True)
        say(f"stopped recording {part}: {reason}. Training goes on.")

    @dying_afterwards()
    def close(self, status: str, reason: str = "") -> None:
        if self._closed:
            return
        self.status = status
        self.guard("the profile", self.finish_profile)
        if status == "failed" and machine.free_bytes() < _ROOM_TO_FINISH:  # BLAS ends a process that it cannot serve
            self.gap("The last step and its checks", "Memory had run out.")
        else:
            if status == "failed":
                self.guard("the incident of the crash", self.on_failure)
            for finish in self.before_close:
                self.guard("the last step", finish)
        if not self.is_left_out:
            self._explain_what_is_missing()
        self._closed = True
        if self._writer or not self.muted:
            (self._writer or self._open()).close(status, self._launch.scrub(reason))

    def _explain_what_is_missing(self) -> None:
        if not self._saved_from:
            if self._total:
                reason = f"The config selects no tensor in the {self._total} steps that ran. Check its schedules."
            elif self.idle_reason:
                reason = self.idle_reason
            elif self._versions:
                reason = f"The script imported {' and '.join(self._versions)}, but ran no model and no update."
            else:
                reason = "The script imported no supported framework."
            if self.note(GapEvent(what="Nothing captured", reason=reason), "Nothing captured"):
                say(f"Nothing captured. {reason}")
            return
        for name in sorted(set(self.config.requested) - self.selection.names(self._saved_from) - self._saved_names):
            self.gap(f"Collection {name}", f"No tensor belonged to {name} at any step of its schedule.")

    def _open(self) -> Writer:
        self._rank, size = self.locate()
        facts = {
            **self._launch.describe(),
            "versions": {"python": platform.python_version(), "numpy": np.__version__, **self._versions},
            "health_record": self.config.health or self._hiding is not None,
            "options": vars(self.options),
            "collections": [collection.describe() for collection in self.config.collections if not collection.hidden],
        }
        stream = Stream.new(self._destination.token, "worker", self._rank, size)
        stream = replace(stream, is_alone=self.is_alone and size == 1)
        self._output = output = Output(self._destination, stream, facts, self.options, self.overhead, self._rows)
        if self.options.export_tensorboard:
            output.feed_tensorboard(self.options.tensorboard_dir)
        self._writer = Writer(output, self.options.queue_megabytes << 20)
        for event in self._early_events:
            self._writer.note(event)
        if self.config.rules:
            self.gap("Rules", "They are evaluated by `tensortap run` and by estimators, not by the training process.")
        return self._writer
