"""The TensorFlow adapter: gradient tapes, compiled functions and sessions. Keras has an adapter of its own."""

from tensortap.injector.tensorflow.entry import attach

__all__ = ["attach"]
