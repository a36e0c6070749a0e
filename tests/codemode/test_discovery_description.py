"""The description of `execute`."""

import ast
import os
import re
import subprocess
import sys
from collections import Counter

import pytest

from trio_tools.codemode.discovery import Catalog, describe
from trio_tools.codemode.discovery.prose import estimate_tokens
from trio_tools.tools import tool


@tool
def lookup(key: str, limit: int = 5) -> list[str]:
    """Look something up, e.g. a key. There is a good deal more to say about how, and when not to.

    Args:
        key: What to look for.
    """


def many(**counts):
    return [
        lookup.replace(name=f"{space}.{space}_{n}") for space, count in counts.items() for n in range(count)
    ]


def returning(name, **fields):
    properties = {key: {"type": kind} for key, kind in fields.items()}
    schema = {"title": "Item", "properties": properties, "required": list(fields)}
    return lookup.replace(name=name, output_schema=schema)


def stubs(text):
    return ast.parse(text.partition("```python")[2].rpartition("```")[0]).body


def functions(text):
    return [node.name for node in stubs(text) if isinstance(node, ast.AsyncFunctionDef)]


def test_it_tells_the_configuration():
    text = describe(
        Catalog([lookup, *many(db=1)]),
        extensions=[lookup.replace(name="recall")],
        limits=["At most 7 calls."],
        language_notes=["No generators."],
    )
    for part in (
        "- At most 7 calls.",
        "- No generators.",
        "wait or poll",
        "await search_tools(",
        "key: What to",
    ):
        assert part in text
    assert re.findall(r"^(?:#.*|async def \w+)", text, re.MULTILINE) == [
        "# Globals: call as <name>(...)",
        "async def recall",
        "# Call as tools.<name>(...)",
        "async def lookup",
        "# Call as tools.db.<name>(...)",
        "async def db_0",
    ]
    assert "Not shown" not in text and "shortened" not in text


def test_no_tools():
    text = describe(Catalog([]))
    assert "No tools" in text and "search_tools" not in text and "```" not in text


def test_stubs_are_shortened_before_any_is_left_out():
    text = describe(Catalog(many(db=28)))
    assert len(functions(text)) == 28
    assert '"""Look something up, e.g. a key."""' in text
    assert "shortened" in text and "Not shown" not in text


def test_namespaces_share_fairly_and_the_rest_is_counted():
    text = describe(Catalog(many(aaa=5000, mmm=2, zzz=60)))
    shown = Counter(name[:3] for name in functions(text))
    assert shown["mmm"] == 2
    assert abs(shown["aaa"] - shown["zzz"]) <= 1 and shown["zzz"] > 10
    assert text.endswith(f": {5000 - shown['aaa']} in aaa, {60 - shown['zzz']} in zzz.")


def test_a_huge_stub_starves_no_one():
    huge = returning("aaa.aaa", **{f"field_{n}_{'long_' * 100}": "string" for n in range(20)})
    text = describe(Catalog([huge, *many(aaa=3, zzz=3)]))
    assert len(functions(text)) == 6
    assert text.endswith(": 1 in aaa.")


@pytest.mark.parametrize("budget", [420, 500, 777, 2000, 6000])
@pytest.mark.parametrize(("namespaces", "each"), [(1, 300), (7, 40), (2000, 1)])
def test_the_budget_holds_and_every_tool_is_shown_or_counted(budget, namespaces, each):
    tools = many(**{f"server{n}": each for n in range(namespaces)})
    text = describe(Catalog(tools), budget=budget)
    assert budget * 0.6 < estimate_tokens(text) <= budget
    counted = re.findall(r"(\d+) in ", text.rpartition("Not shown")[2])
    assert len(functions(text)) + sum(map(int, counted)) == len(tools)


def test_extensions_come_before_tools_because_search_cannot_find_them():
    extensions = [lookup.replace(name=f"extension_{n}") for n in range(100)]
    assert "extension_9" in functions(describe(Catalog(many(db=500)), extensions=extensions[:10]))
    text = describe(Catalog([]), extensions=extensions)
    assert text.endswith(f"{100 - len(functions(text))} more globals did not fit here.")


def test_a_budget_too_small_for_the_instructions():
    with pytest.raises(ValueError, match="budget of 50 tokens is too small"):
        describe(Catalog([]), budget=50)


def test_equal_types_are_shared_and_different_ones_keep_apart():
    tools = [returning("a", id="integer"), returning("b", id="string"), returning("c", id="integer")]
    nodes = stubs(describe(Catalog(tools)))
    classes = {node.name: ast.unparse(node.body) for node in nodes if isinstance(node, ast.ClassDef)}
    assert len(nodes) == 5
    returns = [classes[node.returns.id] for node in nodes if isinstance(node, ast.AsyncFunctionDef)]
    assert returns == ["id: int", "id: str", "id: int"]


def describe_a_set():
    tools = {each.name: each for each in [*many(a=50, b=50), returning("c-d", x="string"), lookup]}
    return describe(Catalog(tools[name] for name in set(tools)))


def test_the_bytes_depend_on_neither_order_nor_hash_seed():
    script = "from tests.codemode.test_discovery_description import *\nprint(describe_a_set(), end='')"
    environment = {**os.environ, "PYTHONHASHSEED": "random"}
    other = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert other == describe_a_set() and "async def c_d" in other
