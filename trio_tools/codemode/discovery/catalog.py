"""The tools that a program can call, by their Python paths."""

import bisect
import re
from collections.abc import Iterable, Mapping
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
        self._order = sorted(by_path)
        self.paths: Mapping[str, Tool] = {path: by_path[path] for path in self._order}
        self._ranking = Ranking(self.paths)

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
        ranked = self._ranking.rank(query, self._within(namespace) if namespace else range(len(self._order)))
        self._put_first(to_path(query.strip().removeprefix("tools.")[:_LONGEST_NAME]), ranked)
        end = offset + min(limit, _MAX_PAGE)
        return {
            "total": len(ranked),
            "tools": [self._entry(self._order[position]) for position in ranked[offset:end]],
            "next_offset": end if end < len(ranked) else None,
        }

    def keywords_for(self, source: str) -> dict[str, list[str]]:
        """All the keywords of each tool that a program mentions, unless it takes any."""
        mentioned = self.paths.keys() & _MENTION.findall(source)
        found = {path: keywords_of(self.paths[path]) for path in sorted(mentioned)}
        return {path: keywords for path, keywords in found.items() if keywords is not None}

    def _entry(self, path: str) -> dict[str, str]:
        return {"name": f"tools.{path}", "stub": str(write_stub(path, self.paths[path], FULL))}

    def _put_first(self, path: str, ranked: list[int]) -> None:
        if path in self.paths and (position := bisect.bisect_left(self._order, path)) in ranked:
            ranked.remove(position)
            ranked.insert(0, position)

    def _within(self, namespace: str) -> range:
        namespace = namespace[:_LONGEST_NAME]
        for prefix in (to_path(namespace), to_path(namespace.removeprefix("tools."))):
            # "/" is the character after ".", so the namespace's paths lie between the two.
            start, stop = (bisect.bisect_left(self._order, prefix + end) for end in "./")
            if start < stop:
                return range(start, stop)
        if namespace == "tools":
            return range(len(self._order))
        known = sorted({path.rpartition(".")[0] for path in self._order} - {""})
        guess = nearest(namespace, known)
        advice = f"Did you mean {guess!r}?" if guess else "Search without one."
        raise ToolError(f"There is no namespace {namespace[:200]!r}. {advice}", kind="invalid_input")
