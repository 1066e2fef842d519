"""Finds in the script's source the line that adds to a variable."""

from __future__ import annotations

import ast
import functools
import linecache
import re
import sys
import warnings
from collections.abc import Iterator
from types import ModuleType
from typing import NamedTuple

from tensortap.core.stacks import Frame
from tensortap.injector.profiling.holders import Holder

_ADDING = {"append", "appendleft", "extend", "add", "insert", "update", "setdefault", "put", "put_nowait"}
#: PyTorch keeps what `register_forward_hook` is given in `_forward_hooks`.
_HOOKS = re.compile(r"register_(?:full_)?(\w+_hook)")
_MOST_FILES = 64


class _Write(NamedTuple):
    """A statement that changes what `names` leads to. It `adds` to that, or else replaces it."""

    names: tuple[str, ...]
    frame: Frame
    adds: bool
    is_in_loop: bool


def writer_of(holder: Holder) -> Frame | None:
    """The statement whose target fits the holder's name best."""
    names = re.findall(r"(?<!')\b[^\W\d]\w*|'[\w/]+'", holder.name)
    last = next(name for name in reversed(names) if not name.startswith("'"))

    def fit(write: _Write) -> tuple[object, ...]:
        is_same_function = (write.frame.path, write.frame.function) == (holder.scope.path, holder.scope.function)
        is_set_up = write.frame.function in ("__init__", "reset") or (is_same_function and not write.is_in_loop)
        other_keys = sum(name.startswith("'") and name not in names for name in write.names)
        return not is_set_up, write.adds, -other_keys, len(set(write.names) & set(names)), is_same_function

    writes = [write for path in _own_files(holder.scope.path) for write in _writes_in(path) if last in write.names]
    best = max((write for write in writes if write.adds or holder.graphs), key=fit, default=None)
    return best and best.frame.shortened()


def _own_files(first: str) -> list[str]:
    paths = [vars(module).get("__file__") for module in list(sys.modules.values()) if type(module) is ModuleType]
    paths = [first, *paths, *list(linecache.cache)]  # a notebook's cells are only in the cache
    own = [path for path in paths if type(path) is str and path.endswith((".py", ">"))]
    return [path for path in dict.fromkeys(own) if Frame(path, 0, "").origin == "script"][:_MOST_FILES]


@functools.lru_cache(maxsize=_MOST_FILES)
def _writes_in(path: str) -> list[_Write]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the script's syntax has been warned of already
            tree = ast.parse("".join(linecache.getlines(path)))
    except (SyntaxError, ValueError):
        return []
    return list(_writes(tree, Frame(path, 0, "<module>"), False))


def _writes(node: ast.AST, scope: Frame, is_in_loop: bool) -> Iterator[_Write]:
    frame = scope._replace(line=getattr(node, "lineno", 0))
    match node:
        case ast.Call(func=ast.Attribute(value=target, attr=method)) if method in _ADDING:
            yield _Write(_names(target), frame, True, is_in_loop)
        case ast.Call(func=ast.Attribute(attr=method)) if hook := _HOOKS.fullmatch(method):
            yield _Write((f"_{hook[1]}s",), frame, True, is_in_loop)
        case ast.AugAssign(target=target):
            yield _Write(_names(target), frame, True, is_in_loop)
        case ast.Assign(targets=targets, value=value):
            for target in (one for each in targets for one in (each.elts if isinstance(each, ast.Tuple) else [each])):
                names = _names(target)
                is_new_key = isinstance(target, ast.Subscript) and not isinstance(target.slice, ast.Constant)
                yield _Write(names, frame, is_new_key or bool(names and names[0] in _names(value)), is_in_loop)
        case ast.FunctionDef(name=name, decorator_list=decorators):
            scope = scope._replace(function=name)
            is_in_loop = False
            if any("cache" in word for decorator in decorators for word in _names(decorator)):
                yield _Write((name,), scope._replace(line=decorators[0].lineno), True, True)
    for child in ast.iter_child_nodes(node):
        yield from _writes(child, scope, is_in_loop or isinstance(node, ast.For | ast.While))


def _names(node: ast.AST) -> tuple[str, ...]:
    """The names and the constant keys in an expression, the last first. Computed keys are left out."""
    match node:
        case ast.Name(id=name):
            return (name,)
        case ast.Attribute(value=value, attr=name):
            return (name, *_names(value))
        case ast.Subscript(value=value, slice=key):
            is_text = isinstance(key, ast.Constant) and isinstance(key.value, str)
            return (ast.unparse(key),) * is_text + _names(value)
    return tuple(name for child in ast.iter_child_nodes(node) for name in _names(child))
