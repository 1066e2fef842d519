from tensortap.injector.hooks import CollectionKeys
from tensortap.injector.hooks.xgboost import Hook

__all__ = ["CollectionKeys", "Hook"]
