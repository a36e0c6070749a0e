"""What one session's programs can call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..results import ToolError
from ..tools import Tool, nearest, tool
from .discovery import Catalog, parameter_names
from .engine import Request

SEARCH = "search_tools"
TOOL_CALLS, SEARCHES, FUNCTION_CALLS = "tool calls", "searches", "calls of host functions"
_NO_DICTS = ("string", "integer", "number", "boolean", "array")


@dataclass(frozen=True, slots=True)
class Callee:
    """A tool or host function, as a program calls it."""

    tool: Tool
    target: str | Tool
    """What to start. A tool goes by its name, so that the session's `allow` has the last word."""
    counts_as: str
    names: Mapping[str, str]
    """The schema's name for each Python name."""

    def bind(self, request: Request) -> dict[str, Any]:
        """Return the arguments by the schema's names, or raise `ToolError`."""
        args = request.args
        kwargs = request.kwargs
        names = self.names
        if not kwargs and _is_argument_dict(args, names, self.tool):
            kwargs = args[0]
            args = []
        if len(args) > len(names):
            raise ToolError(
                f"{request.name}({', '.join(names)}) takes {len(names)} arguments, but got {len(args)}.",
                kind="invalid_input",
            )
        arguments = dict(zip(names.values(), args, strict=False))
        for key, value in kwargs.items():
            name = names.get(key, key)
            if name in arguments:
                raise ToolError(f"{request.name}() got two values for {key!r}.", kind="invalid_input")
            arguments[name] = value
        return arguments


class Callees:
    def __init__(self, tools: Sequence[Tool], extensions: Mapping[str, Tool]) -> None:
        self.catalog = Catalog(tools)
        self.paths = tuple(self.catalog.paths)
        self.functions = {SEARCH: _search_tool(self.catalog), **extensions}
        self._found = {
            name: Callee(each, each, SEARCHES if name == SEARCH else FUNCTION_CALLS, parameter_names(each))
            for name, each in self.functions.items()
        }

    def find(self, name: str) -> Callee | None:
        """What a program means by `tools.github.search`, or by `search_tools`."""
        if name not in self._found and (found := self.catalog.paths.get(name.removeprefix("tools."))):
            self._found[name] = Callee(found, found.name, TOOL_CALLS, parameter_names(found))
        return self._found.get(name)

    def no_such_tool(self, path: str) -> str:
        path = path[:200]
        members = [f"tools.{each}" for each in self.paths if each.startswith(f"{path}.")]
        if members:
            return f"tools.{path} is a namespace, not a tool. It holds {', '.join(members[:10])}."
        meant = nearest(path, self.paths)
        advice = f"Did you mean tools.{meant}?" if meant else f'Find tools with `await {SEARCH}("keywords")`.'
        return f"There is no tool named tools.{path}. {advice}"


def _is_argument_dict(args: list[Any], names: Mapping[str, str], target: Tool) -> bool:
    """Whether this is `tools.add({"a": 1})`, where the first parameter could not take a dict."""
    if len(args) != 1 or not isinstance(args[0], dict):
        return False
    if not names:
        return True
    first = target.input_schema.get("properties", {}).get(next(iter(names.values())))
    return isinstance(first, Mapping) and first.get("type") in _NO_DICTS


def _search_tool(catalog: Catalog) -> Tool:
    async def search(query: str = "", namespace: str | None = None, limit: int = 10, offset: int = 0) -> Any:
        return catalog.search(query, namespace=namespace, limit=limit, offset=offset)

    return tool(search, name=SEARCH)
