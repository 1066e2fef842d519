"""Calls back when the script has imported one of some modules, without importing any of them itself."""

from __future__ import annotations

import sys

TYPE_CHECKING = False  # importing typing would slow down start-up
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Sequence
    from importlib.abc import Loader
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


class ImportWatcher:
    def __init__(self, names: Iterable[str], imported: Callable[[str], None]) -> None:
        self._names = list(names)
        self._waiting = set(self._names)
        self._imported = imported
        self._searching: set[str] = set()

    def install(self) -> None:
        sys.meta_path.insert(0, self)
        for name in self._names:
            if sys.modules.get(name) is not None:
                self._notify(name)

    def remove(self) -> None:
        self._waiting.clear()
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._waiting or name in self._searching:
            return None
        self._searching.add(name)  # another watcher may ask all finders in turn, as this one does
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._searching.discard(name)
        if spec is not None and spec.loader is not None:
            spec.loader = _NotifyingLoader(spec.loader, self._notify)  # type: ignore[assignment]
        return spec

    def _notify(self, name: str) -> None:
        if name in self._waiting:
            self._waiting.discard(name)
            self._imported(name)


class _NotifyingLoader:
    def __init__(self, loader: Loader, notify: Callable[[str], None]) -> None:
        self._loader = loader
        self._notify = notify

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        module.__loader__ = self._loader
        if module.__spec__ is not None:
            module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._notify(name)
