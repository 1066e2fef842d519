"""Records what tells one run from another: its commit, seeds, versions, and the settings of its trainer and tracker."""

from __future__ import annotations

import contextlib
import enum
import functools
import importlib.metadata
import json
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from tensortap.core import environment
from tensortap.core.format.events.metrics import SetupEvent
from tensortap.core.git import git_state
from tensortap.core.modes import ModeKeys
from tensortap.core.secrets import Secrets
from tensortap.injector.recording.readings import Step
from tensortap.injector.recording.recorder import Recorder
from tensortap.injector.seeds import current_seeds

_PART = "the run's commit, seeds and settings"
#: Their versions are recorded if the script has imported them.
_LIBRARIES = """accelerate albumentations apex bitsandbytes cv2 datasets deepspeed diffusers einops fastai flash_attn
    flax gym gymnasium ignite jax keras_hub lightning mlflow monai optax pandas peft PIL pytorch_lightning ray scipy
    sentence_transformers sklearn stable_baselines3 tensorboardX timm tokenizers torch_geometric torchaudio torchmetrics
    torchvision transformers triton trl ultralytics wandb xformers"""
#: A script may call `fit` in a loop, each time with another `initial_epoch`.
_MOST_WRITES = 16
_MOST_MEMBERS = 256
_LONGEST_TEXT = 1000
_DEEPEST = 4


class RunSetup:
    """Writes the setup at each attempt's first TRAIN step, when the script has made its settings.

    Attributes:
        sources: Each adds settings that can be read at any time. They are called before writing.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self.sources: list[Callable[[], None]] = []
        self._settings: dict[str, dict[str, Any]] = {}
        self._has_news = False
        self._writes = 0

    def add(self, section: str, settings: Mapping[str, Any]) -> None:
        known = self._settings.get(section, {})
        self._settings[section] = _plain(known | dict(settings))
        self._has_news |= self._settings[section] != known and self._writes < _MOST_WRITES

    def remove(self, section: str, names: Iterable[str]) -> None:
        """Leaves these settings out of later attempts."""
        for name in names:
            self._settings.get(section, {}).pop(name, None)

    def adopt(self, recorder: Recorder) -> None:
        self._writes = 0
        recorder.on_begin.append(functools.partial(self._step_begins, recorder))
        recorder.before_close.append(functools.partial(self._finish, recorder))

    def _finish(self, recorder: Recorder) -> None:
        if not self._writes:
            self._write(recorder)

    def _step_begins(self, recorder: Recorder, step: Step) -> None:
        if step.mode is ModeKeys.TRAIN and (self._has_news or not self._writes):
            recorder.guard(_PART, self._write, recorder)

    def _write(self, recorder: Recorder) -> None:
        self._writes += 1
        for read in self.sources:
            read()
        self._has_news = False
        secrets = Secrets(os.environ, recorder.options.keep_arguments)
        secrets.conceal_arguments(sys.argv[1:])
        sections = {name: secrets.scrub_all(secrets.conceal_settings(one)) for name, one in self._settings.items()}
        if self._writes == 1:
            sections["seeds"] = current_seeds()
            sections["versions"] = _versions()
            sections["git"] = {} if recorder.locate()[0] else self._git()
        for section, values in sections.items():
            if values:
                recorder.note(SetupEvent(section=section, values=values), f"{section} {values}")

    def _git(self) -> dict[str, Any]:
        """A job's source is shipped without its repository, so its launcher tells the commit."""
        if told := os.environ.get(environment.GIT):
            return dict(json.loads(told))
        return git_state(self._source_folder())

    def _source_folder(self) -> str:
        """The script's folder, or the working directory for a notebook or an installed program."""
        script = getattr(sys.modules.get("__main__"), "__file__", None)
        if not isinstance(script, str) or "-packages" in script or script.startswith(os.path.join(sys.prefix, "bin")):
            return self._folder
        return os.path.dirname(os.path.join(self._folder, script))


def _versions() -> dict[str, str]:
    found = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES.split()}
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        found["tensortap"] = importlib.metadata.version("tensortap")
    return {name: str(version) for name, version in found.items() if isinstance(version, str)}


def _plain(value: Any, depth: int = 0) -> Any:
    """A bounded copy that JSON can hold. Any other object becomes its class's name, so none of its code is run."""
    if isinstance(value, enum.Enum):
        value = value.value
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, str):
        return str(value) if len(value) <= _LONGEST_TEXT else f"{len(value)} characters"
    if depth < _DEEPEST and isinstance(value, dict):
        return {str(key): _plain(member, depth + 1) for key, member in list(value.items())[:_MOST_MEMBERS]}
    if depth < _DEEPEST and isinstance(value, list | tuple):
        return [_plain(member, depth + 1) for member in value[:_MOST_MEMBERS]]
    return value.__name__ if isinstance(value, type) else type(value).__name__
