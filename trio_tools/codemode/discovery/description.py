"""The description of `execute`: all that a model knows before it writes a program."""

from collections.abc import Container, Mapping, Sequence

from ...tools import Tool
from .annotations import BRIEF, FULL, TYPED
from .catalog import Catalog
from .listing import Listing
from .prose import estimate_tokens

_INSTRUCTIONS = """\
Run a Python program in a sandbox. Use it to chain, loop over or fan out tool calls, and to filter \
their results before you read them.

- Use top-level `await`: `await tools.<name>(arg=...)`. Run independent calls together with `asyncio.gather`.
- You get back what the program prints, and its value: a top-level `return`, or the last expression.
- Tools return plain data: write `item["key"]`, not `item.key`.
- Do not use this tool to wait or poll: no sleeping until something changes, no loops that check a status."""

_SEARCH = """\
`await search_tools(query, namespace=None, limit=10, offset=0)` finds tools by keywords and gives their \
full stubs: `{"total", "tools": [{"name", "stub"}], "next_offset"}`. An empty query lists all."""

_SHORTENED = "The stubs are shortened; `search_tools` gives them whole."
_NO_TOOLS = "No tools are available to programs."
_NOT_SHOWN = "Not shown, but callable (find them with `search_tools` first): {}."
_ELSEWHERE = "{} in other namespaces"
_HIDDEN_GLOBALS = "{} more globals did not fit here."
_FENCE = "```python\n{}\n```"

# The most that the text around the stubs can take, apart from the names of namespaces.
_FRAME = "\n\n".join(
    [_SEARCH, _FENCE, _SHORTENED, _HIDDEN_GLOBALS.format(10**7), _NOT_SHOWN.format(_ELSEWHERE.format(10**7))]
)


def describe(
    catalog: Catalog,
    *,
    extensions: Sequence[Tool] = (),
    limits: Sequence[str] = (),
    access: str = "There are no files, network or processes, except through tools.",
    language_notes: Sequence[str] = (),
    budget: int = 2000,
) -> str:
    """The text, in at most `budget` tokens. The same arguments always give the same bytes.

    Raises `ValueError` if the budget cannot hold the instructions, which does not depend on `catalog`.
    """
    opening = "\n- ".join([_INSTRUCTIONS, access, *language_notes])
    if limits:
        opening += "\n- ".join(["\n\nLimits:", *limits])
    fixed = estimate_tokens(f"{opening}\n\n{_FRAME}")
    if budget < fixed:
        raise ValueError(
            f"A description budget of {budget} tokens is too small: the instructions take {fixed}."
        )
    globals_ = {tool.name: tool for tool in sorted(extensions, key=lambda tool: tool.name)}
    tools = {f"tools.{path}": tool for path, tool in catalog.paths.items()}
    listing, remarks = _fit(globals_, tools, budget - fixed)
    stubs = _FENCE.format("\n".join(listing.lines())) if listing.shown else ""
    return "\n\n".join(filter(None, [opening, _SEARCH if tools else _NO_TOOLS, stubs, *remarks]))


def _fit(globals_: Mapping[str, Tool], tools: Mapping[str, Tool], room: int) -> tuple[Listing, list[str]]:
    """The most detailed listing that has everything, or else a fair selection; and what it leaves out."""
    everything = {**globals_, **tools}
    for detail in (FULL, TYPED, BRIEF):
        listing = Listing(everything, detail, room)
        if all(map(listing.add, everything)):
            return listing, [_SHORTENED] if tools and detail is not FULL else []
    namespaces, reserved = _nameable(_by_namespace(tools), room // 3)
    listing = Listing(everything, BRIEF, room - reserved)
    # Search does not find globals, so they go first.
    hidden_globals = sum(not listing.add(name) for name in globals_)
    listing.share(list(namespaces.values()))
    remarks = [_SHORTENED, _not_shown(namespaces, len(tools), listing.shown)] if tools else []
    if hidden_globals:
        remarks.append(_HIDDEN_GLOBALS.format(hidden_globals))
    return listing, remarks


def _by_namespace(tools: Mapping[str, Tool]) -> dict[str, list[str]]:
    namespaces: dict[str, list[str]] = {}
    for call in tools:
        segments = call.split(".", 2)
        namespaces.setdefault(segments[1] if len(segments) == 3 else "", []).append(call)
    return namespaces


def _nameable(namespaces: Mapping[str, list[str]], room: int) -> tuple[dict[str, list[str]], int]:
    """The namespaces that there is room to name, largest first, and the tokens that naming them takes."""
    named: dict[str, list[str]] = {}
    spent = 0
    for name, calls in sorted(namespaces.items(), key=lambda item: -len(item[1])):
        cost = estimate_tokens(f", {_count(name, len(calls))}")
        if spent + cost > room:
            break
        named[name] = calls
        spent += cost
    return named, spent


def _not_shown(namespaces: Mapping[str, list[str]], total: int, shown: Container[str]) -> str:
    hidden = {name: sum(call not in shown for call in calls) for name, calls in namespaces.items()}
    parts = [_count(name, count) for name, count in sorted(hidden.items()) if count]
    if elsewhere := total - sum(map(len, namespaces.values())):
        parts.append(_ELSEWHERE.format(elsewhere))
    return _NOT_SHOWN.format(", ".join(parts)) if parts else ""


def _count(namespace: str, count: int) -> str:
    return f"{count} in {namespace}" if namespace else f"{count} at the top level"
