"""Every error that tensortap raises on purpose."""

from __future__ import annotations

from collections.abc import Iterable
from difflib import get_close_matches

from tensortap.core.modes import ModeKeys


def did_you_mean(word: str, known: Iterable[str], most: int = 1) -> str:
    """A sentence, with a leading space, that names the nearest known words; empty when none is near."""
    by_lower = {name.lower(): name for name in known}
    near = get_close_matches(word.lower(), by_lower, n=most) or [name for name in by_lower if word.lower() in name]
    return f" Did you mean {' or '.join(repr(by_lower[name]) for name in near[:most])}?" if near and word else ""


class TensortapError(Exception):
    """The base of our errors. The message names the cause and the next move."""


class ConfigError(TensortapError, ValueError):
    """A config or an argument is wrong."""


class StoreError(TensortapError, OSError):
    """A folder or bucket cannot be read or written."""


class ObjectMissing(StoreError):
    """The store works, but has no such object."""


class FormatError(TensortapError):
    """An object is damaged or foreign, or cannot be read for another reason of format."""


class NewerFormat(FormatError):
    """An object is from a newer version of tensortap."""


class TrialNotFound(TensortapError, FileNotFoundError):
    """There is no trial at a path."""


class TensorUnavailable(TensortapError, LookupError):
    """The trial has no tensor of that name."""


class TensorUnavailableForStep(TensortapError, LookupError):
    """The step was saved, but not this tensor, or not in the form asked for."""


class ShapeUnavailableForStep(TensorUnavailableForStep):
    """The step was saved, but not this tensor's shape."""


class InvalidWorker(TensortapError, LookupError):
    """The trial has no such worker."""


class _StepError(TensortapError, LookupError):
    def __init__(self, message: str, step: int = 0, mode: ModeKeys = ModeKeys.GLOBAL) -> None:
        super().__init__(message)
        self.step, self.mode = step, mode


class StepUnavailable(_StepError):
    """The job went past the step without saving it."""


class StepNotYetAvailable(_StepError):
    """The job is running and has not reached the step."""


class NoMoreData(_StepError):
    """The job ended before the step."""
