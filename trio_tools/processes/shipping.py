"""Pickling a call for a worker process, and unpickling its reply."""

from __future__ import annotations

import io
import linecache
import os
import pickle
import pkgutil
import sys
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from ..results import as_data
from . import worker
from .supervisor import kernel, limits

_MAX_WRAPPERS = 16
_GUARD = 'if __name__ == "__main__":'


class _RequestPickler(pickle.Pickler):
    def __init__(self, buffer: io.BytesIO) -> None:
        super().__init__(buffer, pickle.HIGHEST_PROTOCOL)
        self.modules: dict[str, None] = {}

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type | types.FunctionType):
            self.modules[obj.__module__] = None
        if isinstance(obj, types.FunctionType) and (name := _name_through_wrappers(obj)):
            return pkgutil.resolve_name, (name,)
        return NotImplemented


class _ReplyUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class("__main__" if module == worker.MAIN_ALIAS else module, name)


def _name_through_wrappers(fn: types.FunctionType) -> str | None:
    """A name for `fn`, if a decorator such as `@tool` has taken its own."""
    name = f"{fn.__module__}:{fn.__qualname__}"
    found: object = sys.modules.get(fn.__module__)
    for part in fn.__qualname__.split("."):
        found = getattr(found, part, None)
    for _ in range(_MAX_WRAPPERS):
        if found is None or found is fn:
            return None
        attribute = "fn" if hasattr(found, "fn") else "__wrapped__"
        name = f"{name}.{attribute}"
        found = getattr(found, attribute, None)
        if found is fn:
            return name
    return None


def _source_files(modules: Iterable[str]) -> dict[str, tuple[str, str | None]]:
    """Where the top-level modules are: `import` finds neither a script nor a file loaded by path."""
    files = {}
    for name in modules:
        module = sys.modules.get(name)
        path = getattr(module, "__file__", None) or ""
        if name == "__main__":
            _check_script(path)
        elif "." in name or hasattr(module, "__path__") or not path.endswith(".py"):
            continue
        files[name] = (os.path.abspath(path), getattr(module, "__package__", None))
    return files


def _check_script(path: str) -> None:
    lines = linecache.getlines(path) if os.path.isfile(path) else []
    if not lines:
        raise pickle.PicklingError("it was defined in an interactive session, not in a file")
    if not any("__name__" in line and "__main__" in line for line in lines):
        raise pickle.PicklingError(f"importing {path} would run it again; start it under `{_GUARD}`")


def _prepare_worker(inherited: limits.Limits | None) -> None:
    """Runs in the worker before each call."""
    limits.apply(inherited)
    if sys.platform == "linux":
        kernel.adopt_orphans()  # So that a worker without children has no descendants.


def pack_call(
    fn: Callable[..., object],
    args: Sequence[object] | None = None,
    kwargs: Mapping[str, object] | None = None,
) -> bytes:
    """A request to call `fn`; without `args`, only to import it."""
    buffer = io.BytesIO()
    pickler = _RequestPickler(buffer)
    pickler.dump((fn, args, kwargs, as_data, partial(_prepare_worker, limits.read())))
    files = _source_files(pickler.modules)
    return pickle.dumps((sys.path, sys.argv, os.getcwd(), files, buffer.getvalue()))


def unpack_reply(body: io.BytesIO) -> Any:
    return _ReplyUnpickler(body).load()


def check_importable(fn: Callable[..., object]) -> None:
    """Raise `TypeError`, saying why, unless a worker process can be told where to find `fn`."""
    if worker.IMPORTING in os.environ:
        raise TypeError(f"a module starts its program when a worker imports it; start it under `{_GUARD}`")
    try:
        pack_call(fn)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TypeError(
            f"isolation='process' needs a function that another process can import, such as one at the top "
            f"level of a module, and {getattr(fn, '__qualname__', fn)} is not: {error}"
        ) from error
