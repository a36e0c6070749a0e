"""Finds the files of the packages that programs may import, and of those that they depend on."""

import importlib.metadata
import importlib.util
import os
import re
import sys
from collections.abc import Iterable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from ..engine import WorkerError

_Distribution = importlib.metadata.Distribution


def locate(names: Sequence[str]) -> dict[str, Any]:
    """Describe them for `worker.packages.Packages`, importing none. Blocks, and may raise `WorkerError`."""
    # Reversed, since the first on the path is the one that gets imported.
    found = reversed(list(importlib.metadata.distributions())) if names else ()
    installed = {_normal(name): each for each in found if (name := _name_of(each))}
    entries = {name: _top_entries(each) for name, each in installed.items()}
    tops = {name.partition(".")[0] for name in names} - sys.stdlib_module_names
    specs = {top: _find(top, entries) for top in sorted(tops)}
    # An editable install lists none of its modules, so it is known only by its name.
    named = [name for name in installed if name in map(_normal, tops) or tops & _modules(entries[name])]
    readable: set[str] = set()
    for name in _with_requirements(named, installed):
        root = str(installed[name].locate_file(""))
        readable.update(os.path.join(root, entry) for entry in entries[name])
        for module in _modules(entries[name]) - sys.stdlib_module_names:
            if spec := PathFinder.find_spec(module, [root]):
                specs.setdefault(module, spec)
    modules: dict[str, Any] = {}
    for name, spec in specs.items():
        if spec.submodule_search_locations is None:
            modules[name] = (spec.origin, None)
            readable.add(spec.origin or "")
        else:
            modules[name] = (spec.origin, list(spec.submodule_search_locations))
            readable.update(spec.submodule_search_locations)
    return {"names": names, "modules": modules, "readable": sorted(filter(os.path.exists, readable))}


def _find(name: str, entries: dict[str, set[str]]) -> ModuleSpec:
    try:
        spec = importlib.util.find_spec(name)
    except ValueError:  # such as `__main__`
        spec = None
    if spec is not None and (spec.has_location or spec.submodule_search_locations):
        return spec
    modules = sorted(_modules(entries.get(_normal(name), ())), key=lambda each: each.startswith("_"))
    advice = f"Name it as it is imported: {modules[0]!r}." if modules else f"Install it for {sys.executable}."
    raise WorkerError(f"The package {name!r} cannot be found. {advice}", kind="sandbox_unavailable")


def _name_of(distribution: _Distribution) -> str | None:
    """`Distribution.name` is slow, and may raise for an empty folder that an upgrade left."""
    metadata = distribution.read_text("METADATA") or distribution.read_text("PKG-INFO") or ""
    found = re.search(r"^Name: *(\S+)", metadata, re.MULTILINE)
    return found[1] if found else None


def _top_entries(distribution: _Distribution) -> set[str]:
    """Its files and folders in site-packages. `Distribution.files` would take seconds to tell."""
    entries = set(re.findall(r"^\w[^/,\n]*", distribution.read_text("RECORD") or "", re.MULTILINE))
    if not entries:  # as Debian installs them
        modules = (distribution.read_text("top_level.txt") or "").split()
        entries = {module + suffix for module in modules for suffix in ("", ".py")}
    return entries - {"__pycache__"}


def _modules(entries: Iterable[str]) -> set[str]:
    names = {
        entry.partition(".")[0] for entry in entries if "." not in entry or entry.endswith((".py", ".so"))
    }
    return set(filter(str.isidentifier, names))


def _with_requirements(names: Iterable[str], installed: dict[str, _Distribution]) -> list[str]:
    """Leaves out extras. Any other condition is taken to hold if the distribution is installed."""
    needed = list(names)
    for name in needed:
        for requirement in installed[name].requires or ():
            other = _normal(re.split(r"[^\w.-]", requirement, maxsplit=1)[0])
            if other in installed and other not in needed and not re.search(r";.*\bextra\b", requirement):
                needed.append(other)
    return needed


def _normal(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()
