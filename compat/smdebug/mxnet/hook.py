from tensortap.injector.hooks import CollectionKeys
from tensortap.injector.hooks.mxnet import Hook

__all__ = ["CollectionKeys", "Hook"]
