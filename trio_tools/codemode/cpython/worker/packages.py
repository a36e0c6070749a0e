"""Makes the chosen packages importable, and loads them once in the fork server."""

import contextlib
import ctypes
import importlib
import importlib.util
import os
import sys
import zoneinfo
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec
from pathlib import Path
from typing import Any

from . import adaptations

assert sys.platform == "linux"

_TIME_ZONES = (*zoneinfo.TZPATH, "/usr/share/zoneinfo")  # pyarrow looks there, wherever Python does
_FONTS = ("/usr/share/fonts", "/usr/local/share/fonts")


class Packages:
    """A finder of the top-level modules that the host located. site-packages itself cannot be listed."""

    def __init__(self, names: list[str], modules: dict[str, Any], readable: list[str]) -> None:
        self._names = names
        self._modules = modules
        self._files = readable
        system = ["/dev/urandom", *_TIME_ZONES, *(_FONTS if "matplotlib" in modules else ())]
        self.readable = [*readable, *filter(os.path.exists, system)]

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self._modules:
            return None
        origin, folders = self._modules[name]
        if origin is not None:
            return importlib.util.spec_from_file_location(name, origin, submodule_search_locations=folders)
        namespace = ModuleSpec(name, None, is_package=True)
        namespace.submodule_search_locations = folders
        return namespace

    def find_distributions(self, context: Any) -> list[Any]:
        """For `importlib.metadata`, which some packages ask for their own version."""
        from importlib.metadata import PathDistribution

        found = [PathDistribution(Path(path)) for path in self._files if path.endswith(".dist-info")]
        wanted = context.name and _letters(context.name)
        return [each for each in found if not wanted or _letters(each.name) == wanted]

    def load(self, home: str, memory: int) -> str | None:
        """Return why one cannot be imported, if so. They keep their caches in `home`."""
        adaptations.before_import(home, memory)
        finder: Any = self
        sys.meta_path.append(finder)
        for name in self._names:
            try:
                importlib.import_module(name)
            except (Exception, SystemExit) as error:
                return f"the package {name!r} could not be imported ({type(error).__name__}: {error})"[:300]
        adaptations.after_import(self._modules)
        self._load_shared_libraries()
        return None

    def after_fork(self, *, rehearse: bool) -> None:
        if rehearse and "pandas" in self._modules:
            with contextlib.suppress(Exception):
                adaptations.use_pandas()  # copying the pages it touches is half of a small program's time

    def _load_shared_libraries(self) -> None:
        """An extension module that is imported later may need system libraries, which no worker can read."""
        for _, folders in self._modules.values():
            for file in (file for folder in folders or () for file in Path(folder).rglob("*.so")):
                if file.name.endswith(tuple(EXTENSION_SUFFIXES[:-1])):
                    with contextlib.suppress(OSError):
                        ctypes.CDLL(str(file))


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))
