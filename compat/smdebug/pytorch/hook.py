from tensortap.injector.hooks import CollectionKeys
from tensortap.injector.hooks.pytorch import Hook

__all__ = ["CollectionKeys", "Hook"]
