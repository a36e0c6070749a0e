"""The `tools` object, which is also importable as a package."""

import ast
import sys
from collections.abc import Coroutine, Iterator
from importlib.machinery import ModuleSpec
from typing import Any

from . import typos
from .calls import EXCEPTIONS, Calls
from .places import calling_line


class UnknownToolError(AttributeError):
    """Its `name` is the path after `tools.`."""


class UnknownToolImportError(ImportError):
    """The same, from an import. No class can derive from both."""


class Toolbox:
    """Knows what the current program may call, and finds `tools.*` for the import system."""

    def __init__(self, calls: Calls) -> None:
        self.calls = calls
        self._paths: frozenset[str] = frozenset()
        self._globals: dict[str, Any] = {}
        self._keywords: dict[str, list[str]] = {}

    def stock(self, paths: list[str], functions: list[str], keywords: dict[str, list[str]]) -> dict[str, Any]:
        """Return the globals through which a program reaches the host."""
        self._paths = frozenset(paths)
        self._keywords = keywords
        self._globals = {**EXCEPTIONS, **{name: Node(self, name) for name in functions}}
        root: Any = Node(self, "tools")
        sys.modules["tools"] = root
        return {"tools": root, **self._globals}

    def check(self, program: ast.Module) -> None:
        typos.check(program, self._has, self._keywords)

    def _has(self, path: str) -> bool:
        if path in self._paths or path.partition(".")[0] in self._globals:
            return True
        return bool(self.children(f"tools.{path}"))

    def children(self, name: str) -> list[str]:
        prefix = f"{name}.".removeprefix("tools.")
        return sorted({p[len(prefix) :].partition(".")[0] for p in self._paths if p.startswith(prefix)})

    def find(self, name: str) -> Any:
        path = name.removeprefix("tools.")
        if name.startswith("tools.") and (path in self._paths or self.children(name)):
            return Node(self, name)
        if path in self._globals:
            return self._globals[path]
        raise UnknownToolError(f"there is no tool named tools.{path}", name=path)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        loader: Any = self
        return ModuleSpec(name, loader) if name.startswith("tools.") else None

    def create_module(self, spec: ModuleSpec) -> Any:
        try:
            return self.find(spec.name)
        except UnknownToolError as error:
            raise UnknownToolImportError(str(error), name=error.name) from None

    def exec_module(self, module: object) -> None:
        pass


# A tool, a namespace of tools, or both. Its own attributes are mangled, to leave every name free.
class Node:
    """Await a call of a tool. `await search_tools(name)` shows its parameters and what it does."""

    __spec__ = None
    __path__ = ()

    def __init__(self, toolbox: Toolbox, name: str) -> None:
        self.__toolbox = toolbox
        self.__qualname__ = name
        self.__name__ = name.rpartition(".")[2]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, Any]:
        return self.__toolbox.calls.new(self.__qualname__, args, kwargs, calling_line())

    def __getattr__(self, name: str) -> Any:
        if name == "__all__":
            return dir(self)
        if name.startswith(("__", "_Node__")):
            raise AttributeError(name)
        child = vars(self)[name] = self[name]
        return child

    def __getitem__(self, path: str) -> Any:
        return self.__toolbox.find(f"{self.__qualname__}.{path}")

    def __dir__(self) -> list[str]:
        return self.__toolbox.children(self.__qualname__)

    def __iter__(self) -> Iterator[str]:
        return iter(dir(self))

    def __repr__(self) -> str:
        return f"<{self.__qualname__}>"
