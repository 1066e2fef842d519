from tensortap.core.modes import ModeKeys

__all__ = ["ModeKeys"]
