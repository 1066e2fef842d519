from tensortap.injector.hooks import CollectionKeys
from tensortap.injector.hooks.pytorch import Collection

__all__ = ["Collection", "CollectionKeys"]
