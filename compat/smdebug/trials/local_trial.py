from tensortap.trials import LocalTrial

__all__ = ["LocalTrial"]
