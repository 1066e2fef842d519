from tensortap.trials import Trial

__all__ = ["Trial"]
