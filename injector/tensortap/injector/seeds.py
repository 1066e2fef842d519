"""Learns the seeds that the script has set. Importing this must stay cheap.

Python's and NumPy's generators do not remember their seeds, so their `seed` functions are wrapped.
"""

from __future__ import annotations

import sys

from tensortap.injector.watcher import ImportWatcher

TYPE_CHECKING = False  # importing typing would slow down start-up
if TYPE_CHECKING:
    from typing import Any

_GENERATORS = {"random": "python", "numpy.random": "numpy"}
#: It compiles calls of the `seed` functions, and would not know our wrappers.
_COMPILER = "numba"
#: PyTorch seeds itself with 64 random bits, so a seed below this is the script's.
_LARGEST_CHOSEN = 1 << 48
_WHOLE_NUMBERS = ("int", "int32", "int64", "uint32", "uint64")
_given: dict[str, int] = {}


class SeedPatches:
    """Wraps the `seed` functions as their modules are imported."""

    def __init__(self) -> None:
        self._watcher = ImportWatcher([*_GENERATORS, _COMPILER], self._imported)
        self._originals: dict[str, Any] = {}

    def install(self) -> None:
        self._watcher.install()

    def remove(self) -> None:
        self._watcher.remove()
        self._restore()

    def _restore(self) -> None:
        while self._originals:
            module, original = self._originals.popitem()
            vars(sys.modules[module])["seed"] = original

    def _imported(self, module: str) -> None:
        if _COMPILER in sys.modules:
            self._restore()
        elif original := vars(sys.modules[module]).get("seed"):  # a script may have a random.py of its own
            self._originals[module] = original
            vars(sys.modules[module])["seed"] = _noting(module, original)


def _noting(module: str, original: Any) -> Any:
    def seed(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        given: Any = args[0] if args else kwargs.get("seed", kwargs.get("a"))
        if type(given).__name__ in _WHOLE_NUMBERS:
            _given[_GENERATORS[module]] = int(given)
        else:
            _given.pop(_GENERATORS[module], None)
        return result

    # With these it is pickled by name, as when it is a data loader's `worker_init_fn`.
    seed.__module__ = module
    seed.__qualname__ = "seed"
    seed.__doc__ = original.__doc__
    vars(seed)["__wrapped__"] = original
    return seed


def current_seeds() -> dict[str, int]:
    """The latest seed of each generator that was given one."""
    seeds = dict(_given)
    if (torch := sys.modules.get("torch")) and (seed := torch.initial_seed()) < _LARGEST_CHOSEN:
        seeds["torch"] = seed
    if (context := sys.modules.get("tensorflow.python.eager.context")) and (seed := context.global_seed()) is not None:
        seeds["tensorflow"] = int(seed)
    return seeds
