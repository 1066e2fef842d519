from tensortap.trials.trial import has_training_ended

__all__ = ["has_training_ended"]
