"""smdebug's import paths, for programs written against it. Everything here is tensortap's own."""

from smdebug._version import __version__
from tensortap.injector.hooks import CollectionKeys, ReductionConfig, SaveConfig, SaveConfigMode, modes

__all__ = ["CollectionKeys", "ReductionConfig", "SaveConfig", "SaveConfigMode", "__version__", "modes"]
