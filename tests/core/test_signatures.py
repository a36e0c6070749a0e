"""Functions as people really write them, with annotations left as text."""

from __future__ import annotations

import datetime
import functools
import json
import math
from collections.abc import Iterable
from fractions import Fraction
from typing import TYPE_CHECKING

import pydantic
import pytest
from typing_extensions import NotRequired, TypeAliasType, TypedDict, Unpack

from tests.core.mocks import add, call
from trio_tools import Context, tool
from trio_tools.tools.slips import forgive

if TYPE_CHECKING:
    from decimal import Decimal

AppContext = TypeAliasType("AppContext", Context[int])


def logged(fn):
    @functools.wraps(fn)
    async def wrapper(*args, **kwargs):
        return await fn(*args, **kwargs)

    return wrapper


async def test_a_wrapped_partial_of_a_tool_hides_what_it_bound():
    bound = tool(logged(functools.partial(add, b=7)), name="plus")
    assert list(bound.input_schema["properties"]) == ["a"]
    assert (await call(bound, {"a": 1})).value == 8
    assert not (await call(bound, {"a": 1, "b": 0})).ok


async def test_a_class_method():
    class Scale:
        factor = 3

        @classmethod
        @tool
        async def times(cls, n: int):
            return n * cls.factor

    assert (await call(Scale.times, {"n": 2})).value == 6


async def test_only_what_the_model_fills_must_resolve():
    async def price(one: Context[Decimal], two: AppContext, three: Context | None = None) -> Decimal:
        return {type(each) for each in (one, two, three)}

    assert (await call(price, None)).value == {Context}


class Options(TypedDict):
    size: int
    tag: NotRequired[str]


async def test_keyword_arguments_are_validated():
    def counts(**counts: int):
        return counts

    def options(**options: Unpack[Options]):
        return options

    assert (await call(counts, {"a": "1"})).value == {"a": 1}
    assert (await call(options, {"size": "1", "tag": "t"})).value == {"size": 1, "tag": "t"}
    for fn, arguments in (
        (counts, {"a": "x"}),
        (options, {}),
        (options, {"size": 1, "tag": "t", "other": 1}),
    ):
        assert (await call(fn, arguments)).error.kind == "invalid_input"


async def test_iterables_are_checked_up_front_and_the_schema_is_json():
    def total(numbers: Iterable[int], cap: float = math.inf):
        return min(sum(numbers), cap)

    assert "Infinity" not in json.dumps(tool(total).input_schema)
    assert (await call(total, {"numbers": [1, 2]})).value == 3
    assert not (await call(total, {"numbers": ["x"]})).started


def test_a_returned_complex_number_is_told_from_text():
    def root(of: complex) -> complex: ...

    assert tool(root).output_schema == {"type": "string", "format": "complex"}
    assert "format" not in tool(root).input_schema["properties"]["of"]


def test_a_returned_fraction_is_described_as_the_float_that_it_becomes():
    def half(of: Fraction) -> Fraction: ...

    assert tool(half).output_schema == {"type": "number"}
    assert tool(half).parameters.validate({"of": "1/4"}) == {"of": Fraction(1, 4)}


class Visit(pydantic.BaseModel, strict=True):
    day: datetime.date
    nights: int


async def test_a_strict_model_takes_a_dict_as_it_takes_json():
    def book(visit: Visit):
        return visit.day.year

    assert (await call(book, {"visit": {"day": "2020-01-02", "nights": 1}})).value == 2020
    text = (await call(book, {"visit": {"day": "2020-01-02", "nights": "1"}})).text
    assert ("nights" in text, "day" in text) == (True, False)


class Not(pydantic.BaseModel):
    of: Not | Also | int


class Also(pydantic.BaseModel):
    of: Not | Also | int


def test_unwrapping_a_recursive_union_visits_each_level_once():
    def query(where: Not | Also): ...

    deep = functools.reduce(lambda inner, _: {"of": inner}, range(60), "leaf")
    schema = tool(query).input_schema
    assert forgive({"where": json.dumps(deep)}, schema, convert_scalars=False) == {"where": deep}


@pytest.mark.parametrize(
    "section",
    [
        "Args:\n    path: Where\n        it is.\n",
        "Parameters\n----------\npath, other : str\n    Where\n    it is.\n",
        ":param path: Where\n    it is.\n:type path: str\n",
    ],
)
def test_only_the_parameter_section_leaves_the_description(section):
    def delete(path: str): ...

    rest = "Never call this unasked.\n\nWarning:\n    @here: no undo."
    delete.__doc__ = f"Delete files.\n\n{section}\n{rest}"
    made = tool(delete)
    assert made.description.split() == f"Delete files. {rest}".split()
    assert made.input_schema["properties"]["path"]["description"].split() == ["Where", "it", "is."]
