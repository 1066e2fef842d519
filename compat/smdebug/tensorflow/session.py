from tensortap.injector.hooks.tensorflow import EstimatorHook, SessionHook

__all__ = ["EstimatorHook", "SessionHook"]
