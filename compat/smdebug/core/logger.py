from tensortap.core.logs import get_logger

__all__ = ["get_logger"]
