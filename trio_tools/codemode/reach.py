"""What one session's programs can call."""

from collections.abc import Mapping, Sequence, Set
from typing import Any

import trio

from ..results import ToolError
from ..tools import Tool, nearest, tool
from .discovery import Catalog, parameter_names
from .engine import Request

SEARCH = "search_tools"


class Reach:
    def __init__(self, tools: Sequence[Tool], extensions: Mapping[str, Tool]) -> None:
        self.catalog = Catalog(tools)
        self.paths = tuple(self.catalog.paths)
        self.functions = {SEARCH: _search_tool(self.catalog), **extensions}
        self._parameters: dict[str, tuple[dict[str, str], Set[str]]] = {}
        """By tool: the schema's name for each Python name, and the names that are the same in both."""

    def bind(self, request: Request, *, suggest: bool) -> tuple[str | Tool, dict[str, Any]]:
        """Return what to call and its arguments by name, or raise `ToolError`.

        A tool goes by its name, so that the session's `allow` has the last word.
        """
        name, function = request.name, self.functions.get(request.name)
        target = function or self.catalog.paths.get(name.removeprefix("tools."))
        if target is None:
            message = self.no_such_tool(name.removeprefix("tools.")) if suggest else f"There is no {name}."
            raise ToolError(message, kind="unknown_tool")
        if name not in self._parameters:
            names = parameter_names(target)
            self._parameters[name] = names, {each for each in names if names[each] == each}
        return function or target.name, _by_name(request, *self._parameters[name], target)

    def no_such_tool(self, path: str) -> str:
        path = path[:200]
        members = [f"tools.{each}" for each in self.paths if each.startswith(f"{path}.")]
        if members:
            return f"tools.{path} is a namespace, not a tool. It holds {', '.join(members[:10])}."
        meant = nearest(path, self.paths)
        advice = f"Did you mean tools.{meant}?" if meant else f'Find tools with `await {SEARCH}("keywords")`.'
        return f"There is no tool named tools.{path}. {advice}"


def _by_name(request: Request, names: Mapping[str, str], plain: Set[str], target: Tool) -> dict[str, Any]:
    args, kwargs = request.args, request.kwargs
    if not args and kwargs.keys() <= plain:
        return kwargs
    if not kwargs and _is_argument_dict(args, names, target):
        args, kwargs = [], args[0]
    if len(args) > len(names):
        raise ToolError(
            f"{request.name}({', '.join(names)}) takes {len(names)} arguments, but got {len(args)}.",
            kind="invalid_input",
        )
    arguments = dict(zip(names.values(), args, strict=False))
    for key, value in kwargs.items():
        if (name := names.get(key, key)) in arguments:
            raise ToolError(f"{request.name}() got two values for {key!r}.", kind="invalid_input")
        arguments[name] = value
    return arguments


def _is_argument_dict(args: list[Any], names: Mapping[str, str], target: Tool) -> bool:
    """Whether this is `tools.add({"a": 1})`, where the first parameter could not take a dict."""
    if len(args) != 1 or not isinstance(args[0], dict):
        return False
    if not names:
        return True
    first = target.input_schema.get("properties", {}).get(next(iter(names.values())))
    return isinstance(first, Mapping) and first.get("type") in (
        "string",
        "integer",
        "number",
        "boolean",
        "array",
    )


def _search_tool(catalog: Catalog) -> Tool:
    one_at_a_time = trio.Lock()  # or a gathered batch would hold the event loop for all its searches

    async def search(query: str = "", namespace: str | None = None, limit: int = 10, offset: int = 0) -> Any:
        async with one_at_a_time:
            return catalog.search(query, namespace=namespace, limit=limit, offset=offset)

    return tool(search, name=SEARCH)
