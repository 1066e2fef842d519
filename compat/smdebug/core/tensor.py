from tensortap.trials import StepState, Tensor

__all__ = ["StepState", "Tensor"]
