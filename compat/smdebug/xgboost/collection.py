from tensortap.injector.hooks import CollectionKeys
from tensortap.injector.hooks.xgboost import Collection

__all__ = ["Collection", "CollectionKeys"]
