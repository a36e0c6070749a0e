"""The standard library, for a process that cannot open its files: loaded ahead, or supplied by the host."""

import contextlib
import importlib
import io
import marshal
import os
import sys
import warnings
import zoneinfo
from importlib.machinery import EXTENSION_SUFFIXES, BuiltinImporter, FrozenImporter, ModuleSpec
from types import ModuleType
from typing import Any

assert sys.platform == "linux"
# ruff: noqa: E402

from . import wire
from .channel import Channel
from .values import encode_text

# These only talk to a screen, a device or the system, and some are slow to load.
_UNWANTED = (
    *("_tkinter", "_curses", "readline", "_dbm", "_gdbm", "nis", "spwd", "ossaudiodev", "syslog"),
    *("_test", "_ctypes_test", "_xx", "xx", "_interp", "_remote_debugging"),
)
# Pure modules that read a file on import, or that most programs use.
_WANTED = (
    *("zoneinfo", "uuid", "hashlib", "random", "datetime", "decimal", "dataclasses", "typing", "_strptime"),
    *("textwrap", "string", "csv", "copy", "base64", "pathlib"),
)
_KEPT_VARIABLES = ("TZ",)  # the C library consults it on every use of local time


def preload() -> None:
    """Do, in the fork server, what a confined worker could not: load shared libraries, and read files."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        for name in (*_extension_modules(), *_WANTED):
            with contextlib.suppress(ImportError):  # built against a library that this system lacks
                importlib.import_module(name)
    for name in os.environ.keys() - _KEPT_VARIABLES:
        del os.environ[name]
    sys.argv[:] = ["program"]


def _extension_modules() -> list[str]:
    folders = [path for path in sys.path if path.endswith("lib-dynload") and os.path.isdir(path)]
    files = sorted(file for folder in folders for file in os.listdir(folder))
    names = [file.partition(".")[0] for file in files if file.endswith(tuple(EXTENSION_SUFFIXES))]
    return [name for name in names if not name.startswith(_UNWANTED)]


class HostLibrary:
    """A finder and loader of the standard library's pure modules."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def install(self, first: Any, *last: Any) -> None:
        """Replace every finder with this one and those given."""
        sys.meta_path[:] = [first, BuiltinImporter, FrozenImporter, self, *last]
        zones: Any = zoneinfo
        zones.reset_tzpath(())
        zones._common.load_tzdata = self._open_zone
        zones.available_timezones = lambda: set(self._ask("zones", ""))

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        found = self._ask("module", name) if name.partition(".")[0] in sys.stdlib_module_names else None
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
        self._channel.send(wire.NEED, encode_text([what, name[:200]]))
        return marshal.loads(self._channel.receive())
