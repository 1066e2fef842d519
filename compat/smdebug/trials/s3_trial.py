from tensortap.trials import S3Trial

__all__ = ["S3Trial"]
