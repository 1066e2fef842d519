from tensortap.injector.hooks.tensorflow import KerasHook

__all__ = ["KerasHook"]
