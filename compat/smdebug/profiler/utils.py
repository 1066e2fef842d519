from tensortap.trials.text import str2bool

__all__ = ["str2bool"]
