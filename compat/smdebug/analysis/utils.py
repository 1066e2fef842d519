from tensortap.trials import no_refresh, refresh

__all__ = ["no_refresh", "refresh"]
