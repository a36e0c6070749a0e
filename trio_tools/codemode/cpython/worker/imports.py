"""Imports and time zones for a process that can open no file: the host supplies them by name."""

import io
import json
import marshal
import sys
import zoneinfo
from importlib.machinery import BuiltinImporter, FrozenImporter, ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING, Any

assert sys.platform == "linux" or not TYPE_CHECKING
# ruff: noqa: E402

from . import wire
from .channel import Channel


class HostLibrary:
    """A finder and loader of the standard library's pure modules."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def install(self, *other_finders: Any) -> None:
        sys.meta_path[:] = [*other_finders, BuiltinImporter, FrozenImporter, self]
        zones: Any = zoneinfo
        zones.reset_tzpath(())
        zones._common.load_tzdata = self._open_zone
        zones.available_timezones = lambda: set(self._ask("zones", ""))

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        found = self._ask("module", name)
        if found is None:
            return None
        code, is_package = found
        loader: Any = self
        spec = ModuleSpec(name, loader, origin=code.co_filename, loader_state=code, is_package=is_package)
        spec.has_location = True
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        exec(module.__spec__.loader_state, vars(module))

    def _open_zone(self, key: str) -> io.BytesIO:
        data = self._ask("zone", key)
        if data is None:
            raise zoneinfo.ZoneInfoNotFoundError(f"No time zone found with key {key}")
        return io.BytesIO(data)

    def _ask(self, what: str, name: str) -> Any:
        self._channel.send(wire.NEED, _encode([what, ascii(name)[1:-1][:200]]).encode())
        return marshal.loads(self._channel.receive())


_encode = json.JSONEncoder().encode
