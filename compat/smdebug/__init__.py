"""smdebug's import paths, for programs written against it. Everything here is tensortap's own."""

from tensortap.core.modes import ModeKeys as modes

__all__ = ["modes"]
