"""What is fuzzed. Whatever the bytes, a target may fail only with one of our own errors.

python -m tests.fuzz config|trial|header|views [LIBFUZZER OPTION...]
"""

import copy
import json
import math
import warnings
from contextlib import suppress
from itertools import chain, repeat

import numpy as np

from tensortap.core.config import load_config
from tensortap.core.errors import TensortapError
from tensortap.core.format.segment import Shard
from tensortap.core.modes import ModeKeys
from tensortap.trials import create_trial, diff
from tensortap.trials.diagnosis import diagnose
from tensortap.trials.report import report
from tests.fuzz.crafting import craft
from tests.support.recording import Recording, weight

NUMBERS = [0, 1, 2, 3, -1, 0.5, 2**31, 2**47, 2**53, 2**64, 1e300, math.nan, math.inf]
WORDS = [
    "",
    "a",
    "../../x",
    "/etc",
    "(",
    "\0",
    "\ud800",
    "é" * 999,
    "auto",
    "off",
    "1,2",
    "true",
    "value",
    "s3://",
    "bool",
]
VALUES = [None, True, [], {}, [[]], [None], [1, 2], ["a"], [{}], {"a": None}, 10**400, *NUMBERS, *WORDS]
CONFIG = {
    "LocalPath": "out",
    "S3OutputPath": "s3://bucket/runs",
    "HookParameters": {"save_interval": "5", "train.save_steps": "1,2", "include_regex": "a", "overhead_budget": 0.1},
    "CollectionConfigurations": [
        {"CollectionName": "weights", "CollectionParameters": {"reductions": "mean,l2", "start_step": 1, "end_step": 9}}
    ],
    "Rules": [{"RuleConfigurationName": "a", "RuleParameters": {"rule_to_invoke": "DeadRelu"}}],
}


class Tape:
    """Reads bytes as choices."""

    def __init__(self, data):
        self.edits, self._bytes = 1 + min(len(data) // 8, 3), chain(data, repeat(0))

    def choose(self, options):
        return options[next(self._bytes) % len(options)]

    def edit(self, document):
        """Replaces, removes or renames one member, at any depth."""
        while document:
            key = self.choose(list(document) if isinstance(document, dict) else range(len(document)))
            action = self.choose(["descend"] * 5 + ["replace", "remove", "rename"])
            if action == "descend" and isinstance(document[key], dict | list) and document[key]:
                document = document[key]
                continue
            if action == "remove":
                del document[key]
            elif action == "rename" and isinstance(document, dict):
                document[self.choose(WORDS)] = document.pop(key)
            else:
                document[key] = copy.deepcopy(self.choose(VALUES))
            return


def record_original(folder):
    recording = Recording(folder, reductions="mean,histogram", save_raw_tensor=True)
    recorder = recording.recorder
    recorder.gap("Something", "A reason.")
    names = dict.fromkeys(("model", "layer", "layer_type", "called"), "Net")
    recorder.note("incident", step=1, saved_at=1, stage="forward", exact=True, missing={}, facts={}, **names)
    for step in range(3):
        piece = weight(step), Shard((3, 4), (0, 0))
        recording.step({"loss": 1 / (step + 1), "Net_fc.weight": weight(step), "gradient/Net_fc.weight": piece})
    recording.step({"loss": 1.0, "input": np.arange(2)}, ModeKeys.EVAL)
    recording.close()


def read_everything(folder):
    def attempt(work, *arguments):
        with suppress(TensortapError):
            return work(*arguments)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if (trial := attempt(create_trial, folder)) is None:
            return
        for name in ("status", "gaps", "metadata"):
            attempt(getattr, trial, name)
        for work in (trial.collections, trial.modes, trial.steps, trial.step_count, trial.incident):
            attempt(work)
        for tensor in map(trial.tensor, attempt(trial.tensor_names) or ()):
            attempt(lambda tensor=tensor: (tensor.dtype, tensor.statistics, tensor.steps(), tensor.values()))
            attempt(tensor.series, "mean")
            for work in (tensor.shape, tensor.histogram, tensor.reduction_values):
                attempt(work, 1)
        attempt(diagnose, trial)


def config(data, folder):
    """Half of the inputs are the file itself, and half are edits to a good one."""
    if data[:1] < b"\x80":
        text = data[1:]
    else:
        tape, document = Tape(data[1:]), copy.deepcopy(CONFIG)
        for _ in range(tape.edits):
            tape.edit(document)
        text = json.dumps(document).encode()
    (folder / "config.json").write_bytes(text)
    with suppress(TensortapError):
        load_config(folder / "config.json")


def trial(data, folder):
    read_everything(_edited(data, folder))


def views(data, folder):
    """What is made of a trial for people to look at."""
    path = _edited(data, folder)
    works = [lambda: diff(path, _original(folder)), lambda: report(create_trial(path))]
    for work in (*works, lambda: create_trial(path)._repr_html_()):
        with warnings.catch_warnings(), suppress(TensortapError):
            warnings.simplefilter("ignore")
            work()


def _edited(data, folder):
    tape = Tape(data)

    def change(parts):
        for _ in range(tape.edits):
            part = tape.choose([parts.description] * 4 + [parts.start, parts.end, None, None])
            if part is None:
                table = tape.choose(parts.tables)
                table[tape.choose(range(len(table))), tape.choose(range(table.shape[1]))] = tape.choose(NUMBERS)
            else:
                tape.edit(part)

    return craft(_original(folder), folder / "crafted", change)


def header(data, folder):
    """Overwrites a stretch of a segment's description with the bytes themselves."""
    at, text = int.from_bytes(data[:2], "little"), data[2:].decode("latin-1")

    def overwrite(description):
        start = at % len(description)
        return description[:start] + text + description[start + len(text) :]

    read_everything(craft(_original(folder), folder / "crafted", lambda parts: None, overwrite))


def _original(folder):
    if not (folder / "original").exists():
        record_original(folder / "original")
    return folder / "original"


TARGETS = {target.__name__: target for target in (config, trial, header, views)}
