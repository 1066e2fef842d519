"""The explicit hook for PyTorch."""

from tensortap.injector.hooks.current import del_hook, set_hook
from tensortap.injector.hooks.pytorch.hook import Collection, Hook, get_hook

__all__ = ["Collection", "Hook", "del_hook", "get_hook", "set_hook"]
