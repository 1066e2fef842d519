from tensortap.trials.trial import create_started_trial as create_trial

__all__ = ["create_trial"]
