from tensortap.injector.hooks import CollectionKeys
from tensortap.injector.hooks.mxnet import Collection

__all__ = ["Collection", "CollectionKeys"]
