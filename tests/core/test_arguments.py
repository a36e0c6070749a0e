"""Slips are forgiven alike for typed tools and raw schemas, and no check is worse than linear."""

import enum
import functools
import itertools
import json
import random
import sys
import tracemalloc
import uuid
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Any, Literal

import pydantic
import pytest
import trio
from pydantic import AfterValidator, BaseModel
from typing_extensions import TypedDict

from tests.core.mocks import call
from trio_tools import Context, Tool, tool
from trio_tools.testing import open_test_session
from trio_tools.tools import InvalidArguments

MANY = list(range(5000))
NUMBERS = {"type": "array", "items": {"type": "integer"}}


async def count(arguments):
    return len(arguments["items"])


def taking(name, items, **rest):
    return Tool.from_schema(count, name=name, input_schema={"properties": {"items": items}, **rest})


async def typed(items: list[int]) -> int:
    return len(items)


def endless():
    """Each of 60 levels checks the next one twice."""
    draft = {"$schema": "http://json-schema.org/draft-07/schema#"}
    levels = {str(n): {**draft, "allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(60)}
    return taking("endless", {"$ref": "#/$defs/0"}, **{"$defs": {**levels, "60": {}}})


@pytest.mark.parametrize("target", [taking("typed", NUMBERS), typed])
@pytest.mark.parametrize("arguments", [{"items": MANY}, json.dumps({"items": MANY}), {"items": str(MANY)}])
async def test_they_are_forgiven_alike_and_take_no_virtual_time(autojump_clock, target, arguments):
    result = await call(target, arguments)
    assert (result.status, result.value, result.elapsed) == ("ok", 5000, 0)


@pytest.mark.parametrize("target", [taking("typed", NUMBERS), typed])
async def test_a_bad_item_among_them_is_named(target):
    result = await call(target, {"items": [*MANY, "x"]})
    assert (result.status, result.error.kind, result.started) == ("failed", "invalid_input", False)
    assert result.text.startswith("Invalid arguments for typed: items.5000: ")
    assert result.exception is None


async def test_the_caller_may_reuse_its_dict():
    async def label(arguments):
        return arguments["label"]

    async def fan_out(ctx: Context):
        target, arguments = Tool.from_schema(label, name="label", input_schema={}), {"items": MANY}
        calls = [ctx.start(target, arguments) for arguments["label"] in "abc"]
        return [(await each.wait()).value for each in calls]

    assert (await call(fan_out, {})).value == ["a", "b", "c"]


async def test_a_typed_tools_validators_run_on_the_event_loop():
    async def where(items: Annotated[list[int], AfterValidator(lambda _: trio.lowlevel.in_trio_run())]):
        return items

    assert (await call(where, {"items": str(MANY)})).value is True


async def test_references_that_multiply_are_followed_once():
    assert (await call(endless(), {"items": MANY})).value == 5000


@pytest.mark.parametrize(("last", "outcome"), [(1, ("ok", 5001)), ("x", ("failed", None))])
async def test_a_hook_may_give_them(last, outcome):
    async def enlarge(call, ctx):
        return {"items": [*MANY, last]}

    async with open_test_session(taking("numbers", NUMBERS), before=[enlarge]) as session:
        result = await session.call("numbers", {"items": []})
    assert (result.status, result.value) == outcome


def twins(fn):
    """`fn` as a typed tool, and a raw tool with the same schema."""
    made = tool(fn)
    return made, Tool.from_schema(count, name="raw", input_schema=made.input_schema)


def outcome(target, arguments, **limits):
    try:
        return target.parameters.validate(arguments, **limits)
    except InvalidArguments as error:
        return str(error)


class Page(BaseModel):
    size: int = 20
    after: str | None = "start"


def listing(
    n: int = 1,
    x: float = 0.5,
    flag: bool = False,
    text: str = "",
    either: int | str = 0,
    page: Page | None = None,
    pair: tuple[int, list[int]] = (0, []),
    anything: Any = None,
): ...


@pytest.mark.parametrize("encode", [dict, json.dumps])
@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        ({"n": "7", "x": "1.5", "flag": "true"}, {"n": 7, "x": 1.5, "flag": True}),
        ({"n": " 7.0 ", "flag": 0}, {"n": 7, "flag": False}),
        ({"n": None, "page": None}, {"page": None}),
        ({"page": {"size": None, "after": None}}, {"page": {"after": None}}),
        ({"page": '{"size": "5"}'}, {"page": {"size": 5}}),
        ({"pair": ["1", '["2"]']}, {"pair": [1, [2]]}),
        (
            {"n": None, "text": "7", "either": "7", "anything": ["[1]", {"a": None}]},
            {"text": "7", "either": "7", "anything": ["[1]", {"a": None}]},
        ),
    ],
)
def test_slips_are_forgiven_alike(encode, sent, meant):
    made, raw = twins(listing)
    assert repr(outcome(raw, encode(sent))) == repr(meant)
    assert outcome(made, encode(sent)) == made.parameters.validate(meant)


@pytest.mark.parametrize("sent", [{"n": "7.5"}, {"n": "x"}, {"text": 7}, {"flag": "maybe"}, {"m": None}])
def test_what_is_no_slip_is_refused_alike(sent):
    for target in twins(listing):
        assert outcome(target, sent).startswith(f"{next(iter(sent))}: ")


def test_a_number_as_text_is_forgiven_for_a_literal_too():
    def rate(stars: Literal[1, 2], code: Literal["1", 2]): ...

    for target in twins(rate):
        assert outcome(target, {"stars": "2", "code": "1"}) == {"stars": 2, "code": "1"}


def test_long_ids_that_are_close_are_told_apart():
    """jsonschema-rs alone takes minutes over these."""
    target, ids = taking("t", {"uniqueItems": True}), [2**70 + n for n in range(20_000)]
    for items in (ids, [{"id": each} for each in ids], [*ids, str(ids[0]), 1, True]):
        assert outcome(target, {"items": items}) == {"items": items}
        assert "non-unique" in outcome(target, {"items": [*items, items[0]]})
    assert "non-unique" in outcome(target, {"items": [*ids, 1, 1.0]})


def test_null_for_a_required_parameter_is_refused():
    for target in twins(typed):
        assert outcome(target, {"items": None}).startswith("items: ")


def test_raw_line_breaks_in_a_string_are_forgiven():
    for target in twins(listing):
        assert outcome(target, '{"text": "a\n\tb"}')["text"] == "a\n\tb"
        assert "not valid JSON" in outcome(target, '{"text": "a\n')


def test_a_tag_decides_what_is_forgiven():
    def case(kind):
        return {"properties": {"kind": {"const": kind}, "value": {"type": kind}}}

    target = taking("t", {"type": "array", "items": {"oneOf": [case("integer"), case("string")]}})
    sent = [{"kind": "integer", "value": "7"}, {"kind": "string", "value": "7"}]
    assert [each["value"] for each in outcome(target, {"items": sent})["items"]] == [7, "7"]


PNG = b"\x89PNG"


def test_bytes_reach_a_bytes_parameter_unchanged():
    def upload(data: bytes, parts: list[bytes | str], name: str, anything: Any, n: int = 0): ...

    sent = {"data": PNG, "parts": [PNG, b"a", "a"], "name": "é".encode(), "anything": PNG, "n": None}
    assert outcome(tool(upload), sent) == {**sent, "name": "é", "n": 0}
    assert outcome(tool(upload), {**sent, "name": PNG}).startswith("name: ")


def test_bytes_become_what_a_raw_schema_asks_for():
    for encoded in ({"contentEncoding": "base64"}, {"format": "byte"}):
        assert outcome(taking("t", {"type": "string", **encoded}), {"items": PNG}) == {"items": "iVBORw=="}
    plain = taking("t", {"type": "string"})
    assert outcome(plain, {"items": "é".encode()}) == {"items": "é"}
    assert outcome(plain, {"items": PNG}) == "items: b'\\x89PNG' is not of type 'string'"


class Eq(BaseModel):
    op: Literal["eq"]
    field: str


class And(BaseModel):
    op: Literal["and"]
    args: "list[And | Or | Eq]"


class Or(BaseModel):
    op: Literal["or"] = "or"
    args: "list[And | Or | Eq]"


class Not(BaseModel):
    of: "Not | Also | list[int]"


class Also(BaseModel):
    of: "Not | Also | list[int]"


def query(where: And | Or | Eq | None = None, untagged: Not | Also | None = None): ...


def nest(depth, leaf, wrap=lambda inner: {"op": "or", "args": [inner]}):
    return functools.reduce(lambda inner, _: wrap(inner), range(depth), leaf)


LEAF = {"op": "eq", "field": "a"}


@pytest.mark.parametrize("encode", [dict, json.dumps])
def test_a_recursive_union_follows_its_tags(encode):
    made, raw = twins(query)
    deep = {"where": nest(90, LEAF)}
    assert outcome(made, encode(deep))["where"].model_dump() == deep["where"]
    assert outcome(raw, encode(deep)) == deep
    missing, path = encode({"where": nest(18, {"op": "eq"})}), "where" + ".args.0" * 18
    assert outcome(made, missing) == f"{path}.field: Field required"
    assert outcome(raw, missing) == f"{path}: 'field' is a required property"
    for target in (made, raw):
        assert "one of ['and', 'or', 'eq']" in outcome(target, encode({"where": nest(18, {"op": "xor"})}))


class Kind(str, enum.Enum):
    BOX = "box"


@dataclass
class Box:
    kind: Literal[Kind.BOX]
    inside: "Box | Bag | Loose | dict[str, int] | None"


class Bag(TypedDict):
    kind: Literal["bag", "sack"]
    inside: "Box | Bag | Loose | dict[str, int] | None"


class Loose(BaseModel):
    kind: Literal["loose"]
    inside: "Box | Bag | None" = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def rename(cls, data):
        return {**data, "kind": "loose"} if isinstance(data, dict) and data.get("kind") == "old" else data


def test_following_tags_gives_what_pydantic_gives():
    def pack(it: Box | Bag | Loose): ...

    made, adapter = tool(pack), pydantic.TypeAdapter(Box | Bag | Loose)
    rng, valid = random.Random(0), 0
    for _ in range(500):
        value = rng.choice([None, {"n": 1}, {"kind": 1}, {"kind": "old"}, Box(Kind.BOX, None), 5])
        for _ in range(rng.randint(1, 4)):
            value = {"kind": rng.choice(["box", "bag", "sack", "loose", "old", "crate"]), "inside": value}
        try:
            expected = {"it": adapter.validate_python(value)}
        except pydantic.ValidationError:
            assert isinstance(outcome(made, {"it": value}), str)
        else:
            valid += 1
            assert outcome(made, {"it": value}) == expected
    assert 100 < valid < 400


def test_a_union_with_no_tags_is_bounded():
    made, raw = twins(query)
    shallow, deep = ({"untagged": nest(n, [1], lambda inner: {"of": inner})} for n in (8, 60))
    assert outcome(made, shallow)["untagged"].model_dump() == shallow["untagged"]
    assert "nest them less deeply" in outcome(made, deep)
    assert outcome(raw, deep) == deep


class Strict(BaseModel, strict=True):
    of: "Strict | Stricter | set[int]"


class Stricter(Strict):
    pass


COLLIDING = [n * (2**61 - 1) for n in range(20_000)]


def test_so_is_the_second_reading_that_strict_types_get():
    def strict(it: Strict): ...

    assert outcome(tool(strict), {"it": {"of": {"of": [1]}}})["it"].of.of == {1}
    for sent in (nest(60, [1], lambda inner: {"of": inner}), {"of": COLLIDING}):
        assert isinstance(outcome(tool(strict), {"it": sent}), str)


@pytest.mark.parametrize(
    ("annotation", "items"),
    [
        (set[int], COLLIDING),
        (frozenset[Any], COLLIDING),
        (set[tuple[int]], [[n] for n in COLLIDING]),
        (set[uuid.UUID], [str(uuid.UUID(int=n)) for n in COLLIDING]),
        (dict[int, None], dict.fromkeys(map(str, COLLIDING))),
    ],
    ids=range(5),
)
def test_hashes_that_collide_are_refused(annotation, items):
    def take(items: annotation): ...

    assert "the same hash" in outcome(tool(take), json.dumps({"items": items}))


def test_ordinary_sets_and_shared_values_are_not():
    def take(items: set[int]): ...

    assert outcome(tool(take), {"items": [*MANY, *[-1, -2] * 5000]})["items"] == {*MANY, -1, -2}
    assert (
        len(outcome(tool(query), {"where": {"op": "and", "args": [LEAF] * 20_000}})["where"].args) == 20_000
    )


def test_limits_are_named():
    looped = []
    looped.append(looped)
    for target in twins(listing):
        for sent, limit in [
            ('{"anything": [' + "[]," * 10_000_000 + "1]}", "16,777,216 bytes"),
            ({"anything": nest(8, 0, lambda inner: [inner] * 99)}, "16,777,216 bytes"),
            ({"anything": [{"k" * 2**20: 1}] * 100_000}, "16,777,216 bytes"),
            ({"anything": looped}, "200 levels"),
            ('{"text": "\n", "anything": ' + "[" * 300 + "]" * 300 + "}", "200 levels"),
            ('{"text": "\n", "anything": ' + "[" * 300_000, "200 levels"),
            ({"n": Decimal("1e999999999")}, "4,300 digits"),
        ]:
            assert limit in outcome(target, sent)


@pytest.mark.parametrize(
    "value",
    [list(range(100_001)), [-1.2345678901234567e-100] * 50, 'é\n"😀' * 99, [{"": None}, [], {}] * 9],
    ids=range(4),
)
def test_the_byte_limit_is_the_same_for_a_mapping_and_for_text(value):
    text = json.dumps({"anything": value}, separators=(",", ":"), ensure_ascii=False)
    size = len(text.encode())
    for target, sent in itertools.product(twins(listing), ({"anything": value}, text, text.encode())):
        assert outcome(target, sent)["anything"] == value
        assert outcome(target, sent, max_bytes=size)["anything"] == value
        assert f"more than {size - 1:,} bytes" in outcome(target, sent, max_bytes=size - 1)


@pytest.mark.parametrize("encode", [dict, json.dumps])
def test_so_is_the_depth_limit(encode):
    deepest = nest(199, 1, lambda inner: [inner])
    for target in twins(listing):
        assert outcome(target, encode({"anything": deepest}))["anything"] == deepest
        assert "more than 200 levels" in outcome(target, encode({"anything": [deepest]}))


def test_a_decimal_is_a_number_or_its_text():
    def pay(x: float, n: int, text: str, exact: Decimal): ...

    sent = {"x": Decimal("9.50"), "n": Decimal(3), "text": Decimal("9.50"), "exact": Decimal("0.10")}
    for target in twins(pay):
        got = outcome(target, sent)
        assert Decimal(got.pop("exact")) == Decimal("0.10")
        assert repr(got) == repr({"x": 9.5, "n": 3, "text": "9.50"})
        assert outcome(target, {**sent, "n": Decimal("3.5")}).startswith("n: ")


def test_a_raw_schemas_handler_gets_json_for_a_decimal():
    def pay(rows: list[dict[str, float]], count: int, exact: Decimal, anything: Any): ...

    price = Decimal("9.50")
    _, raw = twins(pay)
    got = outcome(raw, {"rows": [{"net": price}], "count": Decimal(3), "exact": price, "anything": [price]})
    assert json.dumps(got) == '{"rows": [{"net": 9.5}], "count": 3, "exact": "9.50", "anything": ["9.50"]}'


def test_a_long_text_costs_an_untagged_union_nothing():
    class Note(BaseModel):
        of: "Note | Memo | str"

    class Memo(BaseModel):
        of: "Note | Memo | str"

    def file(it: Note | Memo): ...

    Note.model_rebuild()
    sent = nest(8, "a" * 1_000_000, lambda inner: {"of": inner})
    assert outcome(tool(file), {"it": sent})["it"].model_dump() == sent


class Row(BaseModel):
    id: int
    tags: list[str] = []


def test_twenty_thousand_rows_fit_as_text():
    def take(items: list[dict]): ...

    rows = [{"id": n, "name": f"row {n}", "score": n / 7} for n in range(20_000)]
    for target in twins(take):
        assert outcome(target, json.dumps({"items": rows})) == {"items": rows}


def test_a_slip_is_forgiven_beside_many_rows():
    def save(items: list[dict[str, int]], limit: int = 5): ...

    for target in twins(save):
        assert outcome(target, {"items": [{"n": 1}] * 30_000, "limit": None}).get("limit", 5) == 5


@pytest.mark.slow
def test_slips_are_forgiven_in_many_rows_and_beside_a_large_file():
    def save(items: list[Page], text: str = "", limit: int = 5): ...

    rows, text = [{"size": None, "after": "a"}, {"size": "7", "after": "b"}] * 5000, 'f("a", b)\n' * 300_000
    for target, encode in itertools.product(twins(save), (dict, json.dumps)):
        items = outcome(target, encode({"items": rows}))["items"]
        assert [dict(each).get("size", 20) for each in items] == [20, 7] * 5000
        assert outcome(target, encode({"items": [], "text": text, "limit": None}))["text"] == text
        assert outcome(target, json.dumps(json.dumps({"items": [], "text": text})))["text"] == text
        assert outcome(target, '{"items": [], "text": "' + "a\n" * 2_000_000 + '"}')["text"][-2:] == "a\n"


def test_a_wide_union_names_its_alternatives():
    target = taking("t", {"items": {"oneOf": [{"const": f"c{n}", "title": "A"} for n in range(400)]}})
    assert outcome(target, {"items": ["c399"] * 5000}) == {"items": ["c399"] * 5000}
    assert outcome(target, {"items": ["c0", "x"]}).startswith("items.1: 'x' is not 'c0'")


@pytest.mark.parametrize(
    ("rule", "item"),
    [
        ({"enum": [[n] for n in range(200)]}, [199]),
        ({"allOf": [{"if": {"const": n}, "then": {"type": "integer"}} for n in range(200)]}, 1),
        ({"multipleOf": 0.01}, 12.34),
    ],
)
def test_costly_rules_take_many_items(rule, item):
    target = taking("t", {"items": rule})
    assert outcome(target, {"items": [item] * 4000}) == {"items": [item] * 4000}


def test_so_do_many_patterns_for_names():
    target = taking("t", {"patternProperties": {f"^p{n}_": {"type": "integer"} for n in range(100)}})
    sent = {"items": {f"p1_{n}": n for n in range(3000)}}
    assert outcome(target, sent) == sent


@pytest.mark.parametrize("rule", [{"uniqueItems": True}, {"pattern": "(?=a)"}])
def test_a_guarded_rule_passes_a_value_of_another_type(rule):
    assert outcome(taking("t", {"items": {"allOf": [rule] * 4}}), {"items": MANY}) == {"items": MANY}


def test_a_wide_recursive_union_is_still_tried_once_at_each_level():
    node = {"$ref": "#/$defs/node"}
    union = {"anyOf": [{"properties": {"of": node, "tag": {"minimum": -n}}} for n in range(30)]}
    sent = {"items": nest(40, {}, lambda inner: {"of": inner, "tag": -29})}
    assert outcome(taking("t", node, **{"$defs": {"node": union}}), sent) == sent


def test_an_error_shows_nothing_of_the_guards():
    def take(items: list[Row] | set[int]): ...

    assert outcome(tool(take), {"items": [{}]}).startswith(
        "items.list[Row].0.id: Field required; items.set.0: "
    )


def test_a_fault_in_a_wide_object_is_named():
    def take(items: dict[str, int]): ...

    for target in twins(take):
        assert outcome(target, {"items": {**{str(n): n for n in MANY}, "z": []}}).startswith("items.z: ")


def test_punctuation_inside_a_string_is_no_value():
    text = 'a,"b",[c]\\\n' * 300_000
    for target in twins(listing):
        assert outcome(target, json.dumps({"text": text}))["text"] == text


# Each took from seconds to years once. tests/benchmarks/arguments.py times the same cases.
SLOW_PATTERNS = [r"^([A-Za-z0-9]+[-_ ]?)+$", r"^(?!x)(a|aa)+\1$", r"(?=.*x)(?=.*y)", r"^(\w+\s?)*(?<!x)$"]


def awkward_case(rng, scale):
    depth, width = rng.randint(1, 90), rng.randint(1, 100 * scale)
    text = rng.choice(["a", "ab "]) * rng.randint(20, 1000 * scale) + "!"
    if rng.random() < 0.4:
        pattern = {"type": "string", "pattern": rng.choice(SLOW_PATTERNS)}
        union = {"anyOf": [rng.choice([pattern, {"not": pattern}]), {"minLength": rng.choice([0, 10**9])}]}
        return taking("t", {rng.choice(["items", "contains"]): union}), {
            "items": [text[-60:]] * width + [text]
        }
    if rng.random() < 0.5:
        leaves = [LEAF] * width + [rng.choice([LEAF, {"op": "eq"}, {"field": text}, text])]
        tag = rng.choice([{"op": "and"}, {"op": "or"}, {}, {"op": None}])
        sent = {"where": nest(depth, {"op": "or", "args": leaves}, lambda inner: {**tag, "args": [inner]})}
    else:
        sent = {
            "untagged": nest(depth, [1] * width + [rng.choice([1, "1", text])], lambda inner: {"of": inner})
        }
    return rng.choice(QUERIES), sent


QUERIES = twins(query)


def steps(target, text):
    """The calls that checking makes from Python. Each visit to a union, and each slow match, is one."""
    counter = itertools.count()
    sys.setprofile(lambda frame, event, arg: event in ("call", "c_call") and next(counter))
    try:
        outcome(target, text)
    finally:
        sys.setprofile(None)
    return next(counter)


@pytest.mark.parametrize(("scale", "cases"), [(1, 60), (10, 20)])
@pytest.mark.slow
def test_work_is_in_proportion_to_the_arguments(scale, cases):
    rng = random.Random(scale)
    for _ in range(cases):
        target, sent = awkward_case(rng, scale)
        text = json.dumps(sent)
        assert steps(target, text) < 150_000 + 20 * len(text), (target.input_schema, text[:300])


def test_a_flood_of_unknown_fields_gets_a_short_refusal():
    made, raw = (outcome(target, dict.fromkeys(map(str, MANY), 1)) for target in twins(listing))
    assert made.startswith("5,000 values are invalid")
    assert raw.count("unknown field") == 10


def test_forgiving_leaves_the_callers_arguments_as_they_were():
    sent = {"n": None, "page": {"size": None}, "pair": [1, ["2"]]}
    for target in twins(listing):
        assert list(outcome(target, sent)["pair"]) == [1, [2]]
        assert sent == {"n": None, "page": {"size": None}, "pair": [1, ["2"]]}


@pytest.mark.slow
def test_nor_fill_the_memory():
    rng = random.Random(0)
    for _ in range(10):
        target, sent = awkward_case(rng, 10)
        tracemalloc.start()
        try:
            outcome(target, json.dumps(sent))
            assert tracemalloc.get_traced_memory()[1] < 20 * 2**20
        finally:
            tracemalloc.stop()
