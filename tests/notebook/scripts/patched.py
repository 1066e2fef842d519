"""Finds what has been patched, by comparing the attributes of all loaded modules and of their classes."""

import signal
import sys
import threading
import types

PACKAGES = ("torch", "keras", "tensorflow", "numpy", "random", "os", "sys", "_signal", "builtins", "gc", "__main__")
CODE = (types.FunctionType, types.BuiltinFunctionType, types.MethodType, staticmethod, classmethod, property)


def state():
    found = {"meta_path": list(sys.meta_path), "threads": set(threading.enumerate())}
    found["handlers"] = [signal.getsignal(number) for number in signal.valid_signals()]
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in PACKAGES and isinstance(module, types.ModuleType):
            for key, value in list(vars(module).items()):
                members = vars(value).items() if issubclass(type(value), type) else [("", value)]
                found |= {f"{name}.{key}.{inner}": one for inner, one in members if issubclass(type(one), CODE)}
    return found


def is_ours(value):
    function = getattr(value, "__func__", None) or getattr(value, "fget", value)
    return "/tensortap/injector/" in getattr(getattr(function, "__code__", None), "co_filename", "")


def leftovers(before):
    """Our functions that are still in place, and the finders, threads and signal handlers that differ."""
    now = state()
    names = [name for name, value in now.items() if is_ours(value)]
    names += [thread.name for thread in now["threads"] - before["threads"] if "tensortap" in thread.name]
    names += [repr(finder) for finder in now["meta_path"] if "tensortap" in type(finder).__module__]
    return names + ["handlers"] * (now["handlers"] != before["handlers"])
