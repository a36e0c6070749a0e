"""A schema of any dialect is read into one form, which means what the original did."""

import random

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trio_tools import Tool
from trio_tools.tools import InvalidArguments, SchemaChecker, read_schema

DRAFT_4, DRAFT_7 = (f"http://json-schema.org/draft-0{n}/schema#" for n in (4, 7))
INTEGER, STRING = {"type": "integer"}, {"type": "string"}
REPORT = "Quarterly revenue report for the board meeting (final)"


def explain(schema, value):
    return SchemaChecker(read_schema(schema)).explain(value)


@pytest.mark.parametrize(
    ("written", "read"),
    [
        ({"properties": [], "required": None}, {"properties": {}}),
        ({"properties": None, "default": None}, {"default": None}),
        ({"minimum": 1, "exclusiveMinimum": True}, {"exclusiveMinimum": 1}),
        ({"maximum": 1, "exclusiveMaximum": False}, {"maximum": 1}),
        ({"items": [STRING], "additionalItems": False}, {"prefixItems": [STRING], "items": False}),
        ({"properties": {"a": {"required": True}}}, {"properties": {"a": {}}, "required": ["a"]}),
        (
            {"type": "STRING", "enum": ["a"], "nullable": True},
            {"type": ["string", "null"], "enum": ["a", None]},
        ),
        (
            {"const": 1, "title": "T", "nullable": True},
            {"anyOf": [{"const": 1}, {"type": "null"}], "title": "T"},
        ),
        ({"items": {"$ref": "#/definitions/missing"}}, {"items": {}}),
        ({"$ref": "https://schemas.invalid/far.json"}, {}),
        (
            {"$ref": "#/components/A", "components": {"A": STRING}},
            {"$ref": "#/$defs/A", "$defs": {"A": STRING}},
        ),
        ({"$ref": "#a", "$defs": {"x": {"$anchor": "a"}}}, {"$ref": "#/$defs/a", "$defs": {"a": {}}}),
        ({"$id": "urn:x", "items": {"$ref": "urn:x"}}, {"items": {"$ref": "#"}}),
        ({"type": "int", "minLength": "1", "description": "\ud800"}, {"description": "?"}),
        (
            {"properties": {"id": STRING, "nullable": STRING}},
            {"properties": {"id": STRING, "nullable": STRING}},
        ),
        ({"dependencies": {"a": ["b", "b"]}}, {"dependentRequired": {"a": ["b"]}}),
        ("nonsense", {}),
    ],
)
def test_the_one_form(written, read):
    assert read_schema(written) == read


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^([A-Za-z0-9]+[-_ ]?)+$", "a b", REPORT),
        (r"^\p{L}+$", "é", "1"),
        (r"^\W+$", "é", "e"),
        (r"^[^]*[a-z]$", "\na", "a\n"),
        (r"^[\w-.]+$", "a-.", ","),
        (r"^{\w{,2}}$", "{ab}", "{abc}"),
        (r"\Aa\Z", "a", "ba"),
        (r"(?s)^a.[.]\.[^]]$", "a\n..b", "a\n..]"),
        (r"^(?!\s*$).+", "a" * 3_000_000, " "),
    ],
    ids=range(9),
)
def test_patterns_mean_what_they_do_in_javascript(pattern, good, bad):
    rule = {"pattern": pattern}
    assert explain(rule, good) is None
    assert "does not match" in explain(rule, bad)
    for opposite in ({"not": rule}, {"oneOf": [rule, STRING]}):
        assert (explain(opposite, good) is None, explain(opposite, bad) is None) == (False, True)


def test_a_pattern_that_is_too_slow_is_never_taken_for_a_mismatch():
    assert "is too slow" in explain({"not": {"pattern": "(?=.*x)(?=.*y)"}}, "a" * 100_000)


def test_a_pattern_for_names_is_timed_too():
    rule = {"patternProperties": {"(?=.*x)(?=.*y)": STRING}, "default": {"patternProperties": {"(?=": 1}}}
    assert "is too slow" in explain({"items": rule}, [{"a" * 100_000: 1}])
    assert explain(rule, {f"xy{number}": "" for number in range(5000)}) is None
    assert explain(rule, {"xy": 1}).startswith("xy: 1 is not of type")


@pytest.mark.parametrize(
    "schema",
    [
        {"not": {"pattern": "("}},
        {"oneOf": [{"$ref": "#/missing"}, {"type": "object"}]},
        {"if": {"type": "thing"}, "then": False},
        {"patternProperties": {"(": STRING}, "additionalProperties": False},
    ],
)
def test_a_rule_that_cannot_be_read_refuses_nothing(schema):
    assert explain(schema, {"a": 1}) is None


def test_a_tool_gives_its_schemas_in_the_one_form():
    old = {"$schema": DRAFT_4, "properties": {"a": {"type": "integer", "nullable": True}}}
    new = {"properties": {"a": {"type": ["integer", "null"]}}}
    made = Tool.from_schema(len, name="t", input_schema=old, output_schema=old)
    assert (made.input_schema, made.output_schema) == ({"type": "object", **new}, new)
    assert made.parameters.validate({"a": None}) == {"a": None}
    with pytest.raises(InvalidArguments, match="a: 'x' is not of type"):
        made.parameters.validate({"a": "x"})


def test_many_unique_rows():
    rows = [{"id": n, "tags": [n]} for n in range(30_000)]
    assert explain({"uniqueItems": True}, rows) is None
    assert "non-unique" in explain({"uniqueItems": True}, [*rows, {"tags": [0], "id": 0.0}])


def test_a_value_too_deep_for_the_stack_is_refused():
    deep = []
    for _ in range(1000):
        deep = [deep]
    assert "200 levels" in explain({"items": {"$ref": "#"}}, deep)


def random_value(rng, depth=3):
    kind = rng.randrange(4 if depth else 2)
    if kind < 2:
        return rng.choice([None, True, False, 0, 1, 2, 1.5, "", "a", "ab", "1"])
    items = [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    return items if kind == 2 else {rng.choice("abc"): item for item in items}


def random_schema(rng, dialect, depth=3):
    def inner():
        return random_schema(rng, dialect, depth - 1)

    def below():  # only here may it lead back to the root: the reference loops for ever otherwise
        return {"$ref": "#"} if rng.random() < 0.2 else inner()

    rules = [
        lambda: {"type": rng.choice(["object", "array", "string", "integer", ["number", "null"]])},
        lambda: {"enum": [random_value(rng, 0)]},
        lambda: {rng.choice(["minLength", "maxItems", "minProperties", "maximum"]): 1},
        lambda: {"minimum": 1, "exclusiveMinimum": True if dialect == DRAFT_4 else 1},
        lambda: {"required": [rng.choice("abc")]},
        lambda: {"pattern": "^a", "uniqueItems": True},
        lambda: {"$ref": "#/definitions/shared"},
    ]
    nesting = [
        lambda: {rng.choice(["anyOf", "oneOf", "allOf"]): [inner(), inner()]},
        lambda: {"properties": {"a": below(), "b": inner()}},
        lambda: {"additionalProperties": rng.choice([False, below()])},
        lambda: {"patternProperties": {"[bc]": inner()}},
        lambda: {"items": below()},
        lambda: {"not": inner()},
    ]
    if dialect:
        nesting.append(lambda: {"items": [inner()], "additionalItems": inner()})
        nesting.append(lambda: {"dependencies": {"a": ["b"], "c": inner()}})
    else:
        nesting.append(lambda: {"prefixItems": [inner()], "contains": inner()})
        nesting.append(lambda: {"unevaluatedProperties": False})
    if dialect != DRAFT_4:
        nesting.append(lambda: {"if": inner(), "then": inner(), "else": inner()})
    chosen = rng.sample(rules + 2 * nesting if depth else rules, rng.randint(1, 2))
    return {keyword: value for rule in chosen for keyword, value in rule().items()}


@pytest.mark.parametrize("dialect", [DRAFT_4, DRAFT_7, None])
def test_the_verdict_is_that_of_jsonschema_and_has_a_cause(dialect):
    rng, verdicts = random.Random(0), []
    for _ in range(300):
        schema = {"allOf": [random_schema(rng, dialect)], "definitions": {"shared": INTEGER}}
        schema.update({"$schema": dialect} if dialect else {})
        reference, checker = (
            jsonschema.validators.validator_for(schema)(schema),
            SchemaChecker(read_schema(schema)),
        )
        for value in (random_value(rng) for _ in range(10)):
            problem = checker.explain(value)
            verdicts.append(problem is None)
            assert verdicts[-1] == reference.is_valid(value), (schema, value)
            assert "something in it" not in (problem or ""), (schema, value)
    assert 0.2 < sum(verdicts) / len(verdicts) < 0.8


KEYWORDS = """type properties required items prefixItems additionalItems anyOf oneOf allOf not enum const $ref
    $id $defs definitions dependencies nullable pattern patternProperties minimum exclusiveMinimum title"""
anything = st.recursive(
    st.sampled_from(
        [None, True, False, -1, 1.5, "object", "(", "#", "#/items", "#/anyOf/0", "//[", "a.json"]
    ),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYWORDS.split()), inner),
    max_leaves=15,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(anything, anything)
def test_anything_is_read_into_a_schema_that_works(written, value):
    read = read_schema({"properties": {"a": written}, "items": written})
    assert read.keys() >= {"properties"}
    assert read_schema(read, strict=True) == read
    jsonschema.Draft202012Validator.check_schema(read)
    try:
        Tool.from_schema(len, name="t", input_schema=read).parameters.validate({"a": value})
    except InvalidArguments as error:
        assert str(error).startswith("a")
