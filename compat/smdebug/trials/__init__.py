from tensortap.trials import LocalTrial, S3Trial, Trial
from tensortap.trials.trial import create_started_trial as create_trial

__all__ = ["LocalTrial", "S3Trial", "Trial", "create_trial"]
