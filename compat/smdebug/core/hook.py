from tensortap.injector.hooks.base import BaseHook

__all__ = ["BaseHook"]
