from tensortap.injector.hooks.current import del_hook, set_hook

__all__ = ["del_hook", "set_hook"]
