"""Building, describing and searching a catalog of 10,000 tools."""

import itertools
import random
import statistics
import time
from collections.abc import Callable, Iterable

import pydantic

from tests.benchmarks.figures import Figure
from trio_tools.codemode.discovery import Catalog, describe
from trio_tools.tools import Tool, tool

VERBS = "list get create update delete search archive export import merge"
NOUNS = "issue comment invoice customer message channel file folder event ticket"
QUALIFIERS = "draft label history owner status link note member rule report"
PROSE = (
    "the a of for with when that returns given current account results page filter optional required "
    "permission token workspace project user date range sorted newest first limit error missing field"
)
QUERIES = [
    "",
    "invoice",
    "create issue comment",
    "service3.merge_ticket_rule",
    "how do I export the history of a customer for the current account, sorted by date, newest first?",
]


class Record(pydantic.BaseModel):
    id: int
    title: str
    labels: list[str]


def operation(project: str, query: str | None = None, page: int = 1, per_page: int = 30) -> list[Record]:
    return []


def make_tools() -> list[Tool]:
    """Descriptions share a small vocabulary, so nearly every tool matches a long query: the slow case."""
    base, words = tool(operation), random.Random(0)
    return [
        base.replace(
            name=f"service{service}.{verb}_{noun}_{qualifier}",
            description=f"{verb} a {noun} {qualifier}. {' '.join(words.choices(PROSE.split(), k=30))}.",
        )
        for service, verb, noun, qualifier in itertools.product(
            range(10), VERBS.split(), NOUNS.split(), QUALIFIERS.split()
        )
    ]


def milliseconds(work: Callable[[], object]) -> float:
    rounds = []
    for _ in range(9):
        start = time.perf_counter()
        assert work()
        rounds.append((time.perf_counter() - start) * 1000)
    return statistics.median(rounds)


def measure() -> Iterable[Figure]:
    tools = make_tools()
    catalog = Catalog(tools)
    assert len(catalog.paths) == 10_000
    assert "create_issue" in catalog.search("create issue")["tools"][0]["name"]
    searches = [milliseconds(lambda query=query: catalog.search(query)["tools"]) for query in QUERIES]
    yield Figure("search_tools over 10,000 tools, three words", searches[2], "ms")
    yield Figure("search_tools over 10,000 tools, slowest query", max(searches), "ms")
    yield Figure("building a catalog of 10,000 tools", milliseconds(lambda: Catalog(tools)), "ms")
    first = milliseconds(lambda: Catalog(tools).search(QUERIES[2])["tools"])
    yield Figure("building it, and its first search", first, "ms")
    yield Figure("describing 10,000 tools", milliseconds(lambda: describe(catalog)), "ms")
