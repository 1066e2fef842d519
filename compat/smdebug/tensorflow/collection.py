from tensortap.injector.hooks import CollectionKeys
from tensortap.injector.hooks.tensorflow import Collection

__all__ = ["Collection", "CollectionKeys"]
