from tensortap.trials import Trial, create_trial

__all__ = ["Trial", "create_trial"]
