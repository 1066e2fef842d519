"""Learns the status with which a `SystemExit` ends the process, which Python does not tell exit handlers.

The interpreter reads the `code` of a `SystemExit` that nothing caught, with no Python frame below. So `code` becomes a
property that notes such a read. Unlike a trace function, it costs nothing while the script runs.
Importing this must stay cheap.
"""

from __future__ import annotations

import sys

#: The `code` of the `SystemExit` that is ending the process.
code: object = None
_exit = sys.exit
_slot = vars(SystemExit)["code"]


def watch() -> None:
    """Begins to note the exit status.

    Safe to repeat. Call it before the script runs if possible: `sys.exit(main())` looks `exit` up first.
    """
    if is_watching():
        return
    _set_code(property(_read_code, _slot.__set__, _slot.__delete__, _slot.__doc__))
    if sys.version_info < (3, 12):
        for name in ("__module__", "__name__", "__qualname__", "__doc__"):
            setattr(_exit_with_an_instance, name, getattr(_exit, name))
        _replace_exit(_exit, _exit_with_an_instance)


def is_watching() -> bool:
    return vars(SystemExit)["code"] is not _slot


def stop() -> None:
    """Undoes `watch`."""
    _set_code(_slot)
    _replace_exit(_exit_with_an_instance, _exit)


def _set_code(attribute: object) -> None:
    import gc

    (members,) = gc.get_referents(vars(SystemExit))  # a built-in class has no other way to set an attribute
    members["code"] = attribute
    getattr(sys, "_clear_internal_caches" if sys.version_info >= (3, 13) else "_clear_type_cache")()


def _replace_exit(old: object, new: object) -> None:
    for names in (vars(sys), vars(sys.modules["__main__"])):
        names.update({name: new for name, value in names.items() if value is old})


def _read_code(error: SystemExit) -> object:
    global code
    value = _slot.__get__(error)
    if sys._getframe().f_back is None:
        code = value
    return value


def _exit_with_an_instance(status: str | int | None = None, /) -> None:
    """Stands in for `sys.exit`, which before Python 3.12 makes no exception object unless one is caught."""
    try:
        _exit(status)
    except SystemExit as error:
        error.__traceback__ = None  # this frame stays out of it
        raise
