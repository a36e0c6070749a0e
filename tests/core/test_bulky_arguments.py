"""Arguments that take long to validate do not hold up other calls."""

import json
from typing import Annotated

import jsonschema
import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import AfterValidator

from tests.core.mocks import call
from trio_tools import Context, Tool
from trio_tools.testing import open_test_session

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


scalars = st.sampled_from([None, True, False, 0, 1, 1.0, "", "1"])
values = st.recursive(
    scalars, lambda x: st.lists(x, max_size=2) | st.dictionaries(st.sampled_from("ab"), x), max_leaves=3
)


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(values, values)
def test_unique_items_mean_what_they_mean_to_jsonschema(first, second):
    schema = {"uniqueItems": True}
    result = trio.run(call, taking("unique", schema), {"items": [first, second]})
    assert result.ok == jsonschema.Draft202012Validator(schema).is_valid([first, second])
