"""The adapter for MXNet's Gluon."""

from tensortap.injector.mxnet.entry import attach

__all__ = ["attach"]
