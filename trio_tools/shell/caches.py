"""Finding the package caches that confined commands may write."""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from ..processes import toolchains


class Caches:
    """The caches of the programs that are on `PATH` or, like `gradlew`, in `cwd`.

    Attributes:
        homes: The host's home folder and that of commands, which `env` may make another.
        paths: As in `toolchains.CACHES`, a folder ends in a slash.
        env: What commands need in order to use them.
    """

    def __init__(self, cwd: str, env: Mapping[str, str]) -> None:
        variables = {**os.environ, **env}
        self._home = os.path.realpath(variables.get("HOME") or os.path.expanduser("~"))
        self.homes = [Path(os.path.realpath(os.path.expanduser("~"))), Path(self._home)]
        self.paths: list[str] = []
        self.env: dict[str, str] = {}
        self._search_path = [*os.get_exec_path(variables), cwd]
        programs = filter(os.path.isabs, [*os.get_exec_path(), *os.get_exec_path(variables)])
        self._protected = {Path(os.path.realpath(folder)) for folder in programs} | set(self.homes)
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
        if not _is_ours(self._home):
            # As under sudo. A folder that we made there would lock its owner out.
            in_home = {path for path in self.paths if Path(path).is_relative_to(self._home)}
            self.paths = [path for path in self.paths if path not in in_home or os.path.exists(path)]

    def _locate(self, variables: Mapping[str, str]) -> dict[str, str]:
        locations = {"HOME": self._home}
        caches = {template for templates in toolchains.CACHES.values() for template in templates}
        for name, default in toolchains.LOCATIONS.items():
            path = variables.get(name, "").partition(os.pathsep)[0]  # GOPATH is a list.
            if not os.path.isabs(path):
                path = default.format_map(locations)
            if f"{{{name}}}/" in caches and self._is_protected(path):
                # As when the host runs under `uvx` or `npx`. Commands get another cache.
                path = os.path.join(self._home, ".cache", "trio-tools", name.lower())
                self.env[name] = path
            locations[name] = path
        return locations

    def _add(self, *paths: str) -> None:
        self.paths += [path for path in paths if not self._is_protected(path)]

    def _is_installed(self, names: tuple[str, ...]) -> bool:
        return any(shutil.which(name, path=os.pathsep.join(self._search_path)) for name in names)

    def _is_protected(self, path: str) -> bool:
        """Whether it holds the home folder, or a folder on `PATH`."""
        path = os.path.realpath(path)
        return any(folder.is_relative_to(path) for folder in self._protected)


def _is_ours(folder: str) -> bool:
    return sys.platform == "win32" or (os.path.isdir(folder) and os.stat(folder).st_uid == os.geteuid())
