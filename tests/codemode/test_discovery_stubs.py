"""Stubs are valid Python that says what the schemas say, whatever the schemas are."""

import ast
import datetime
import enum
from typing import Annotated, Any, Literal

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mcp.server.mcpserver import MCPServer

from trio_tools.codemode.discovery import Catalog, describe, parameter_names
from trio_tools.tools import Tool, tool

BLANK = Tool.from_schema(lambda arguments: None, name="f", input_schema={})
quick = settings(max_examples=150, derandomize=True, deadline=None, database=None)


def stub_of(subject: Tool) -> str:
    stub = Catalog([subject]).search("")["tools"][0]["stub"]
    compile(stub, "stub", "exec")
    return stub


def taking(**schema: Any) -> Tool:
    return Tool.from_schema(lambda arguments: None, name="f", input_schema=schema)


def returned(schema: Any) -> str:
    return stub_of(BLANK.replace(output_schema=schema)).rpartition(" -> ")[2].removesuffix(": ...")


class State(enum.Enum):
    OPEN = "open"
    CLOSED = "closed"


class User(pydantic.BaseModel):
    login: str = pydantic.Field(description="Unique,\nlower case.")


class Issue(pydantic.BaseModel):
    state: State
    author: User | None
    opened: datetime.date
    children: list["Issue"] = []


def test_a_function_with_models():
    async def find(by: User, limit: Annotated[int, pydantic.Field(ge=1)] = 20) -> list[Issue]:
        """Find issues.

        Args:
            by: Who opened them.
        """

    assert stub_of(tool(find)).splitlines() == [
        "class User(TypedDict):",
        "    login: str  # Unique, lower case.",
        "class Issue(TypedDict):",
        "    state: Literal['open', 'closed']",
        "    author: User | None",
        "    opened: str  # (date)",
        "    children: NotRequired[list[Issue]]",
        "async def find(by: User, limit: int = 20) -> list[Issue]:",
        '    """Find issues.',
        "    by: Who opened them.",
        '    limit: (>= 1)"""',
    ]


@pytest.mark.parametrize(
    ("annotation", "expected"),
    [
        (None, "None"),
        (Any, "Any"),
        (bytes, "bytes"),
        (dict, "dict[str, Any]"),
        (list, "list[Any]"),
        (dict[str, list[float]], "dict[str, list[float]]"),
        (set[int], "list[int]"),
        (tuple[int, str], "tuple[int, str]"),
        (tuple[int, ...], "list[int]"),
        (Literal[1, "a", None], "Literal[1, 'a'] | None"),
        (Literal[True], "Literal[True]"),
        (None | bool | str, "bool | str | None"),
        (Issue, "Issue"),
    ],
)
def test_return_types_as_pydantic_emits_them(annotation, expected):
    def f() -> annotation: ...

    assert stub_of(tool(f)).endswith(f"async def f() -> {expected}: ...")


async def test_schemas_as_an_mcp_server_emits_them():
    server = MCPServer("users")

    @server.tool()
    def list_users(team: str | None = None) -> list[User]:
        """List the users."""

    [listed] = await server.list_tools()
    untitled = {**listed.output_schema, "title": ""}  # only some versions of the server give one
    subject = taking(**listed.input_schema).replace(output_schema=untitled)
    assert stub_of(subject).splitlines()[2:] == [
        "class FResult(TypedDict):",
        "    result: list[User]",
        "async def f(team: str | None = None) -> FResult: ...",
    ]


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"type": ["null", "string"]}, "str | None"),
        ({"type": "integer", "nullable": True}, "int | None"),
        ({"oneOf": [{"const": "a", "title": "A"}, {"const": "b"}]}, "Literal['a', 'b']"),
        ({"anyOf": [{"anyOf": [{"not": {}}, {"type": "string"}]}, {"type": "null"}]}, "str | None"),
        ({"enum": [0.5, 1.5]}, "float"),
        ({"enum": [str(n) for n in range(500)]}, "str"),
        ({"type": "string", "anyOf": [{"format": "date"}, {"format": "time"}]}, "str"),
        ({"items": [{"type": "number"}, {"type": "number"}]}, "tuple[float, float]"),
        ({"prefixItems": [{"type": "string"}], "items": {"type": "integer"}}, "list[str | int]"),
        ({"type": "object", "patternProperties": {"^x": {"type": "integer"}}}, "dict[str, int]"),
        ({"allOf": [{"$ref": "#/definitions/a~1b"}], "definitions": {"a/b": {"type": "boolean"}}}, "bool"),
        ({"anyOf": [{"type": "string"}, {"items": {"$ref": "#/anyOf/0"}}]}, "str | list[str]"),
        ({"$ref": "#/$defs/A", "$defs": {"A": {"items": {"$ref": "#/$defs/A"}}}}, "list[Any]"),
        ({"$ref": "#"}, "Any"),
        ({"$ref": "other.json#/a", "a": {"type": "string"}}, "Any"),
    ],
)
def test_return_types_as_other_servers_emit_them(schema, expected):
    assert returned(schema) == expected


def test_all_of_joins_fields_and_keys_need_not_be_names():
    parts = [{"properties": {key: {"type": "string"}}, "required": [key]} for key in ("from", "x-id")]
    assert stub_of(BLANK.replace(output_schema={"allOf": parts})).splitlines()[:4] == [
        "FResult = TypedDict('FResult', {",
        "    'from': str,",
        "    'x-id': str,",
        "})",
    ]


def test_one_reference_may_mean_two_things():
    def schema(kind):
        item = {"properties": {"v": {"$ref": "#/$defs/V"}}, "required": ["v"]}
        return {"$defs": {"Item": item, "V": {"type": kind}}}

    subject = taking(properties={"a": {"$ref": "#/$defs/Item"}}, **schema("string"))
    assert stub_of(subject.replace(output_schema={"$ref": "#/$defs/Item", **schema("integer")})) == (
        "class Item(TypedDict):\n    v: str\nclass FItem(TypedDict):\n    v: int\n"
        "async def f(a: Item = ...) -> FItem: ..."
    )


def test_parameters_that_python_refuses():
    names = ["max-results", "from", "kwargs"]
    subject = taking(properties=dict.fromkeys(names, True), required=["from"], additionalProperties=True)
    assert parameter_names(subject) == {"max_results": "max-results", "from_": "from", "kwargs": "kwargs"}
    assert stub_of(subject) == (
        "async def f(max_results: Any = ..., *, from_: Any, kwargs: Any = ..., **kwargs_: Any) -> Any: ..."
    )


def test_a_required_name_needs_no_entry_in_properties():
    inner = {"properties": {"x": {"type": "string"}}, "required": ["y"]}
    subject = taking(properties={"a": inner}, required=["b", "a"], anyOf=[{"required": ["c"]}, {}])
    assert stub_of(subject).splitlines() == [
        "class A(TypedDict):",
        "    x: NotRequired[str]",
        "    y: Any",
        "async def f(a: A, b: Any, c: Any = ...) -> Any: ...",
    ]


def test_alternative_sets_of_arguments():
    def case(action, field):
        properties = {"action": {"const": action}, field: {"type": "string"}}
        return {"properties": properties, "required": list(properties)}

    assert stub_of(taking(oneOf=[case("get", "id"), case("find", "query")])) == (
        "async def f(action: Literal['get', 'find'], id: str = ..., query: str = ...) -> Any: ..."
    )


def test_an_object_keeps_the_fields_of_its_alternatives():
    def having(*keys):
        return {"properties": {key: {"type": "string"} for key in keys}, "required": list(keys)}

    schema = {**having("kind"), "oneOf": [having("id", "url"), having("id", "path")]}
    assert stub_of(BLANK.replace(output_schema=schema)).splitlines()[1:-1] == [
        "    kind: str",
        "    id: str",
        "    url: NotRequired[str]",
        "    path: NotRequired[str]",
    ]


def test_remarks_on_alternatives():
    def f(
        day: Annotated[datetime.date, pydantic.Field(description="In UTC.")] | None,
        size: Annotated[int, pydantic.Field(le=0)] | Annotated[int, pydantic.Field(ge=10, le=99)],
    ): ...

    [function] = ast.parse(stub_of(tool(f))).body
    assert ast.get_docstring(function) == "day: In UTC. (date)\nsize: (<= 0 or >= 10, <= 99)"


def test_references_that_multiply_give_a_bounded_stub():
    definitions = {str(n): {"prefixItems": [{"$ref": f"#/$defs/{n + 1}"}] * 10} for n in range(20)}
    assert len(returned({"$ref": "#/$defs/0", "$defs": definitions})) < 20_000


tricky_text = st.lists(
    st.sampled_from(
        ['"', '"""', "\\", "\n", "\r", "\0", "\x0c", "\u2028", "\ud800", "```", "#", "x = 1", " "]
    )
    | st.text(max_size=3)
).map("".join)


@quick
@given(tricky_text)
def test_text_stays_text(text):
    field = {"description": text, "enum": [text], "default": text, "pattern": text}
    output = {"title": text, "properties": {text: field, "b": field}}
    subject = taking(properties={text: {"description": text, "default": text}})
    subject = subject.replace(description=text, output_schema=output)
    description = describe(Catalog([subject]), budget=100_000)
    description.encode()
    assert [line for line in description.splitlines() if line.lstrip().startswith("```")] == [
        "```python",
        "```",
    ]
    _, function = ast.parse(description.partition("```python")[2].rpartition("```")[0]).body
    [statement] = function.body
    assert isinstance(statement.value, ast.Constant)


def test_a_description_reads_back_unchanged():
    text = 'Match \\d+ in "C:\\new".\n\nEnds with """ and "'
    [function] = ast.parse(stub_of(BLANK.replace(description=text))).body
    assert ast.get_docstring(function) == text


KEYWORDS = "type properties required items prefixItems anyOf allOf enum const $ref title additionalProperties"
any_schema = st.recursive(
    st.sampled_from(
        [None, True, 1.5, "object", "array", "string", "#", "#/items", "#/anyOf/0", "None", "type"]
    ),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYWORDS.split()), inner),
    max_leaves=20,
)


@quick
@given(any_schema)
def test_any_schema_gives_a_stub_whose_names_are_all_defined(schema):
    stub = stub_of(BLANK.replace(output_schema={"properties": {"a": schema}, "items": schema}))
    tree = ast.parse(stub)
    defined = {node.name for node in tree.body if isinstance(node, ast.ClassDef)}
    names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    defined |= {node.id for node in names if isinstance(node.ctx, ast.Store)}
    known = "Any Literal NotRequired TypedDict str int float bool list dict tuple"
    assert {node.id for node in names} - defined <= set(known.split())
