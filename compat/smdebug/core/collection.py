from tensortap.injector.hooks import Collection, CollectionKeys

__all__ = ["Collection", "CollectionKeys"]
