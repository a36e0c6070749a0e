"""Supplies workers with the standard library's modules and with time zones: by name, never by path."""

import contextlib
import functools
import importlib.resources
import marshal
import sys
import sysconfig
import zoneinfo
from importlib.machinery import FileFinder, SourceFileLoader, SourcelessFileLoader
from pathlib import Path
from typing import Any

import trio

_NOT_FOUND = marshal.dumps(None)
_LOADERS = ((SourceFileLoader, [".py"]), (SourcelessFileLoader, [".pyc"]))


class Library:
    def __init__(self) -> None:
        self._found: dict[tuple[str, str], bytes] = {}
        self._limiter = trio.CapacityLimiter(4)

    async def supply(self, what: str, name: str) -> bytes:
        """Return the marshalled reply to a worker's request."""
        if what == "zones":
            name = ""
        key = (what, name)
        if key not in self._found:
            found = await trio.to_thread.run_sync(
                self._find, *key, abandon_on_cancel=True, limiter=self._limiter
            )
            if found is None:
                return _NOT_FOUND  # not remembered: a program can ask for endless names
            self._found[key] = marshal.dumps(found)
        await trio.lowlevel.checkpoint()
        return self._found[key]

    @functools.cached_property
    def _zones(self) -> set[str]:
        return zoneinfo.available_timezones()

    def _find(self, what: str, name: str) -> Any:
        with contextlib.suppress(OSError, ImportError, SyntaxError):
            if what == "module":
                return _find_module(name)
            if what == "zones":
                return sorted(self._zones)
            return _read_zone(name) if name in self._zones else None
        return None


def _find_module(name: str) -> Any:
    parts = name.split(".")
    if parts[0] not in sys.stdlib_module_names or not all(part.isidentifier() for part in parts):
        return None
    spec = FileFinder(str(Path(sysconfig.get_path("stdlib"), *parts[:-1])), *_LOADERS).find_spec(name)
    if spec is None or not isinstance(spec.loader, (SourceFileLoader, SourcelessFileLoader)):
        return None
    return spec.loader.get_code(name), spec.submodule_search_locations is not None


def _read_zone(key: str) -> bytes:
    for folder in zoneinfo.TZPATH:
        if (path := Path(folder, key)).is_file():
            return path.read_bytes()
    return importlib.resources.files("tzdata").joinpath(f"zoneinfo/{key}").read_bytes()
