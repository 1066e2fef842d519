from tensortap.injector.hooks.xgboost import del_hook, get_hook, set_hook

__all__ = ["del_hook", "get_hook", "set_hook"]
