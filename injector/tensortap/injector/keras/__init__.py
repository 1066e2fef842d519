"""The adapter for Keras 3, on each of its back ends, and for Keras 2, as tf-keras or as TensorFlow 2.15 has it."""

from tensortap.injector.keras.entry import attach, attach_tf_keras

__all__ = ["attach", "attach_tf_keras"]
