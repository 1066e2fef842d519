"""The PyTorch adapter. docs/frameworks.md says what it captures; `entry` shows where it listens."""

from tensortap.injector.torch.intercept.entry import attach

__all__ = ["attach"]
