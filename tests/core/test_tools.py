import dataclasses
import datetime
import enum
import functools
import json
from typing import Annotated

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.core.mocks import add, call
from trio_tools import Context, Tool, tool
from trio_tools.tools import aliases, nearest


class Color(enum.Enum):
    RED = "red"


class Filter(pydantic.BaseModel):
    tags: list[str]


@dataclasses.dataclass
class Span:
    start: datetime.date


@tool
async def search(
    query: str,
    ctx: Context[int],
    ids: list[int] | None = None,
    where: Filter | None = None,
    span: Span | None = None,
    color: Color = Color.RED,
    limit: Annotated[int, pydantic.Field(ge=1)] = 10,
) -> list[str]:
    """Find things.

    More about it.

    Args:
        query: What to look for.
        limit: How many.
    """
    return locals()


def test_the_schema_comes_from_signature_and_docstring():
    schema = search.input_schema
    assert search.description == "Find things.\n\nMore about it."
    assert list(schema["properties"]) == ["query", "ids", "where", "span", "color", "limit"]
    assert schema["required"] == ["query"]
    assert schema["properties"]["limit"] == {
        "type": "integer",
        "minimum": 1,
        "default": 10,
        "description": "How many.",
    }
    assert search.output_schema == {"type": "array", "items": {"type": "string"}}


def test_a_docstring_may_be_only_its_arguments():
    def terse(n: int):
        """
        Args:
            n: How many.
        """

    assert tool(terse).input_schema["properties"]["n"]["description"] == "How many."


async def test_a_tool_stays_callable():
    assert await add(1, 2) == 3


@pytest.mark.parametrize("encode", [dict, json.dumps, lambda value: json.dumps(json.dumps(value))])
async def test_arguments_become_their_types(encode):
    arguments = {"query": "q", "where": {"tags": ["a"]}, "span": {"start": "2020-01-02"}, "color": "red"}
    got = (await call(search, encode(arguments), deps=7)).value
    assert (got["where"], got["span"]) == (Filter(tags=["a"]), Span(datetime.date(2020, 1, 2)))
    assert (got["color"], got["limit"], got["ctx"].deps) == (Color.RED, 10, 7)


@pytest.mark.parametrize("nothing", ["", "  ", None, "null", "{}", '"{}"', {}])
async def test_no_arguments_in_any_spelling(nothing):
    assert (await call(tool(lambda: "ran", name="bare"), nothing)).value == "ran"


async def test_text_is_unwrapped_only_where_a_container_belongs():
    got = (await call(search, {"query": "[1]", "ids": "[1]", "where": '{"tags": "[\\"[2]\\"]"}'})).value
    assert (got["query"], got["ids"], got["where"].tags) == ("[1]", [1], ["[2]"])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ('{"query":', "not valid JSON"),
        ("[1]", "must be a JSON object"),
        ({}, "query: Field required"),
        ({"query": "q", "limt": 1}, "limt: unknown field; did you mean 'limit'?"),
        ({"query": "q", "ctx": 1}, "ctx: unknown field"),
        ({"query": "q", "ids": ["x"]}, "ids.0"),
        ('{"query": "q", "ids": ' + "[" * 50_000, "200 levels"),
        (" " * (32 * 2**20 + 1), "16,777,216 bytes"),
    ],
    ids=range(8),
)
async def test_bad_arguments_name_the_cause_and_nothing_runs(arguments, cause):
    result = await call(search, arguments)
    assert (result.status, result.error.kind, result.started) == ("failed", "invalid_input", False)
    assert cause in result.text


async def test_any_parameter_name_or_kind():
    def odd(first, /, model_config: int, _private: int = 2, *, schema=pydantic.Field(3), **rest):  # noqa: B008
        return first, model_config, _private, schema, rest

    assert (await call(odd, {"first": 0, "model_config": 1, "more": 4})).value == (0, 1, 2, 3, {"more": 4})


async def test_a_mutable_default_is_not_shared():
    async def grow(items: list[int] = []):  # noqa: B006
        items.append(1)
        return items

    assert [(await call(grow, None)).value for _ in range(2)] == [[1], [1]]


async def test_a_model_cannot_override_what_a_partial_bound():
    def read(path: str, root: str):
        return root + path

    confined = tool(functools.partial(read, root="/safe/"))
    assert (await call(confined, {"path": "a"})).value == "/safe/a"
    assert not (await call(confined, {"path": "a", "root": "/"})).ok


async def test_methods_callable_objects_and_plain_wrappers():
    class Counter:
        step = 2

        @tool
        async def bump(self, n: int):
            return n + self.step

        async def __call__(self, n: int):
            return -n

    @functools.wraps(add.fn)
    def wrapper(**arguments):
        return add.fn(**arguments)

    assert (await call(Counter().bump, {"n": 1})).value == 3
    assert (await call(tool(Counter(), name="negate"), {"n": 1})).value == -1
    assert (await call(wrapper, {"a": 1, "b": 2})).value == 3


def generator():
    yield


def starred(*items): ...


def opaque(connection: Exception): ...


def unresolved(x: "Missing"): ...  # noqa: F821


def isolated(ctx: Context): ...


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: tool(generator), "generator"),
        (lambda: tool(starred), "take a list"),
        (lambda: tool(opaque), "'opaque'"),
        (lambda: tool(unresolved), "Missing"),
        (lambda: tool(lambda: 1), "no name"),
        (lambda: tool("name"), "name="),
        (lambda: tool(add, timout=1), "timout"),
        (lambda: tool(isolated, isolation="process"), "Context"),
        (lambda: Tool.from_schema(len, name="t", input_schema={"type": "array"}), "an object"),
        (
            lambda: Tool.from_schema(len, name="t", input_schema={"properties": {"a": {"type": "int"}}}),
            "a.type",
        ),
    ],
)
def test_a_bad_definition_is_refused_at_once(build, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        build()


async def test_raw_schemas():
    async def handler(arguments, ctx):
        return arguments, ctx.call_id

    schema = {
        "properties": {"ids": {"$ref": "#/$defs/ids"}, "far": {"$ref": "https://schemas.invalid/far.json"}},
        "$defs": {"ids": {"type": "array", "items": {"type": "integer"}}},
    }
    raw = Tool.from_schema(handler, name="ns.raw", input_schema=schema)
    assert (await call(raw, '{"ids": "[1]"}')).value == ({"ids": [1]}, "call_1")
    assert "ids.0: 'x' is not of type 'integer'" in (await call(raw, {"ids": ["x"]})).text
    assert "never fetched" in (await call(raw, {"far": 1})).text


def test_nearest():
    names = [f"area{n}.list_items" for n in range(5000)] + ["github.create_issue"]
    assert nearest("create_issue", names) == nearest("Github.creat_issue", names) == "github.create_issue"
    assert nearest("zzz", names) is None
    assert nearest("area4321.list_itmes", names) == "area4321.list_items"
    assert nearest("x" * 10**6, names) is nearest("", names) is nearest("a", []) is None


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("functions.ping", "ping"),
        ("default_api:ping", "ping"),
        ("functions.pnig", "ping"),
        ("mcp__crm__find_user", "crm_find_user"),
        ("crm.findUser", "crm_find_user"),
        ("crm_fnd_user", "crm_find_user"),
        ("gihub.search", "github.search"),
        ("raed", "read"),
        ("delete", None),
    ],
)
def test_nearest_sees_through_what_models_write(written, meant):
    offered = ["ping", "crm_find_user", "search", "github.search", "read", "thread_created"]
    assert nearest(written, dict.fromkeys(offered)) == meant


def test_the_tools_of_other_frameworks_point_to_the_recipe():
    # Only the benchmarks install them, so these stand-ins have the names of their classes and modules.
    for module, name in [
        ("pydantic_ai.tools", "Tool"),
        ("agents.tool", "FunctionTool"),
        ("langchain_core.tools.base", "BaseTool"),
    ]:
        theirs = type(name, (), {"__module__": module, "__call__": lambda self: None})
        with pytest.raises(TypeError, match=r"notes/asyncio\.md"):
            tool(type("Search", (theirs,), {})(), name="search")
    own = type("Search", (), {"__module__": "agents.tools", "__call__": lambda self: None})
    assert tool(own(), name="search").name == "search"


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.text("a._", min_size=1, max_size=14), unique=True))
def test_aliases_are_distinct_valid_and_independent_of_order(names):
    def make(names):
        return aliases(names, clean=lambda name: name.replace(".", "_"), max_length=12)

    made = make(names)
    assert made == make(reversed(names))
    assert len(set(made.values())) == len(names)
    for name, alias in made.items():
        assert "." not in alias
        assert len(alias) <= 12
        assert alias == name or "." in name or len(name) > 12
