"""The tools that a program can call, by their Python paths."""

import functools
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from ...results import ToolError
from ...tools import Tool, aliases, nearest
from .annotations import FULL
from .names import to_path
from .ranking import Ranking
from .stubs import keywords_of, write_stub

_MENTION = re.compile(r"tools\.([\w.]+)")
_MAX_PAGE = 50
_LONGEST_NAME = 1000  # cleaning a name is slow, and runs on the event loop


class Catalog:
    """An unchanging set of tools.

    `paths` maps what a program writes after `tools.` to the tool, in sorted order. A name that Python
    refuses gets an alias that does not depend on the order of `tools`.
    """

    def __init__(self, tools: Iterable[Tool]) -> None:
        by_name = {tool.name: tool for tool in tools}
        by_path = {path: by_name[name] for name, path in aliases(by_name, clean=to_path).items()}
        self.paths: Mapping[str, Tool] = {path: by_path[path] for path in sorted(by_path)}

    @functools.cached_property
    def _ranking(self) -> Ranking:
        """Most sessions never search."""
        return Ranking(self.paths)

    def search(
        self, query: str, *, namespace: str | None = None, limit: int = 10, offset: int = 0
    ) -> dict[str, Any]:
        """One page of the tools that match `query`, best first. An empty query lists them all.

        Returns `{"total": ..., "tools": [{"name": ..., "stub": ...}], "next_offset": ...}`, where
        `next_offset` is None on the last page. A page holds at most 50 tools, whatever `limit` asks for.
        """
        for name, value, least in (("limit", limit, 1), ("offset", offset, 0)):
            if value < least:
                raise ToolError(f"{name} must be an integer of at least {least}.", kind="invalid_input")
        ranked = self._ranking.rank(query, self._within(namespace) if namespace else self.paths)
        exact = to_path(query.strip().removeprefix("tools.")[:_LONGEST_NAME])
        ranked.sort(key=lambda path: path != exact)
        end = offset + min(limit, _MAX_PAGE)
        return {
            "total": len(ranked),
            "tools": [self._entry(path) for path in ranked[offset:end]],
            "next_offset": end if end < len(ranked) else None,
        }

    def keywords_for(self, source: str) -> dict[str, list[str]]:
        """All the keywords of each tool that a program mentions, unless it takes any."""
        mentioned = self.paths.keys() & _MENTION.findall(source)
        found = {path: keywords_of(self.paths[path]) for path in sorted(mentioned)}
        return {path: keywords for path, keywords in found.items() if keywords is not None}

    def _entry(self, path: str) -> dict[str, str]:
        return {"name": f"tools.{path}", "stub": str(write_stub(path, self.paths[path], FULL))}

    def _within(self, namespace: str) -> Collection[str]:
        namespace = namespace[:_LONGEST_NAME]
        for spelling in (namespace, namespace.removeprefix("tools.")):
            prefix = f"{to_path(spelling)}."
            if members := [path for path in self.paths if path.startswith(prefix)]:
                return members
        if namespace == "tools":
            return self.paths
        known = sorted({path.rpartition(".")[0] for path in self.paths} - {""})
        guess = nearest(namespace, known)
        advice = f"Did you mean {guess!r}?" if guess else "Search without one."
        raise ToolError(f"There is no namespace {namespace[:200]!r}. {advice}", kind="invalid_input")
