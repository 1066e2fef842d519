from tensortap.trials import create_trial

__all__ = ["create_trial"]
