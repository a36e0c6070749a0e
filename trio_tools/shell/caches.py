"""Finding the package caches that confined commands may write."""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from ..processes import is_ours, links_in, toolchains


class Caches:
    """The caches of the programs that are on `PATH` or, like `gradlew`, in `cwd`.

    Attributes:
        homes: The host's home folder and that of commands, which `env` may make another.
        paths: As in `toolchains.CACHES`, a folder ends in a slash.
        withheld: Caches that are protected now, though an earlier `Shell` may have let commands write them.
        env: What commands need in order to use them.
    """

    def __init__(self, cwd: str, env: Mapping[str, str]) -> None:
        variables = {**os.environ, **env}
        self._home = os.path.realpath(variables.get("HOME") or os.path.expanduser("~"))
        self.homes = [Path(os.path.realpath(os.path.expanduser("~"))), Path(self._home)]
        self.paths: list[str] = []
        self.withheld: set[Path] = set()
        self.env: dict[str, str] = {}
        self._search_path = [*os.get_exec_path(variables), cwd]
        self._protected = set(self.homes)
        for path in self._programs(variables):
            self._protected |= {Path(os.path.realpath(path)), *links_in(path)}
        self._protected |= {folder for path in self._protected for folder in path.parents}
        locations = self._locate(variables)
        for names, templates in toolchains.CACHES.items():
            if self._is_installed(names):
                self._add(*(template.format_map(locations) for template in templates))
        for names, overrides in toolchains.OVERRIDES.items():
            if self._is_installed(names):
                self.env |= {name: template.format_map(locations) for name, template in overrides.items()}
        # Maven has no variable for its cache, only this option among others that may be secret.
        if option := re.search(r"-Dmaven\.repo\.local=(/\S+)", variables.get("MAVEN_OPTS", "")):
            self._add(f"{option[1]}/")
            self.env["MAVEN_OPTS"] = option[0]
        if not is_ours(self._home):
            # As under sudo. A folder that we made there would lock its owner out.
            in_home = {path for path in self.paths if Path(path).is_relative_to(self._home)}
            self.paths = [path for path in self.paths if path not in in_home or os.path.exists(path)]

    def _programs(self, variables: Mapping[str, str]) -> Iterator[str]:
        """Paths that code is later run from, unconfined."""
        yield sys.prefix
        for folder in filter(os.path.isabs, {*os.get_exec_path(), *os.get_exec_path(variables)}):
            yield folder
            # The system's own folders are large, and link to no user's cache.
            if not set(self.homes).isdisjoint(Path(os.path.realpath(folder)).parents):
                with suppress(OSError), os.scandir(folder) as entries:
                    yield from (entry.path for entry in entries if entry.is_symlink())

    def _locate(self, variables: Mapping[str, str]) -> dict[str, str]:
        locations = {"HOME": self._home}
        caches = {template for templates in toolchains.CACHES.values() for template in templates}
        for name, default in toolchains.LOCATIONS.items():
            path = variables.get(name, "").partition(os.pathsep)[0]  # GOPATH is a list.
            if not os.path.isabs(path):
                path = default.format_map(locations)
            installed = toolchains.HARD_LINKED.get(name)
            if installed is not None and os.path.isdir(installed.format_map(locations)):
                self._protected.add(Path(os.path.realpath(path)))
            if f"{{{name}}}/" in caches and self._withhold(path):
                # As when the host runs under `uvx` or `npx`. Commands get another cache.
                path = os.path.join(self._home, ".cache", "trio-tools", name.lower())
                self.env[name] = path
            locations[name] = path
        return locations

    def _add(self, *paths: str) -> None:
        self.paths += [path for path in paths if not self._withhold(path)]

    def _is_installed(self, names: tuple[str, ...]) -> bool:
        return any(shutil.which(name, path=os.pathsep.join(self._search_path)) for name in names)

    def _withhold(self, path: str) -> bool:
        """Withhold a cache if it holds a home folder or a program, and say whether it did."""
        cache = Path(os.path.realpath(path))
        if cache not in self._protected:
            return False
        if not any(home.is_relative_to(cache) for home in self.homes):  # No shell ever grants those.
            self.withheld.add(cache)
        return True
