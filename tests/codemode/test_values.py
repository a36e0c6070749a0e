"""What crosses between a program and the host."""

import dataclasses
import datetime
import decimal
import fractions
import math

import pydantic

from tests.codemode.harness import ending_of, open_programs, outcomes, run_once, value_of
from trio_tools.results import ErrorInfo, Image, Reply

PRELUDE = """
import collections, dataclasses, datetime as dt, decimal, enum, fractions, uuid
Point = dataclasses.make_dataclass("Point", ["x"])
Color = enum.Enum("Color", {"RED": "red"})
"""
LEAVING = {
    "{3, 1, 2}": [1, 2, 3],
    "(1, (2,))": [1, [2]],
    "dt.date(2024, 1, 2)": "2024-01-02",
    "dt.timedelta(minutes=1)": 60,
    "decimal.Decimal('1.10')": decimal.Decimal("1.10"),
    "{decimal.Decimal('1.10'): 1j}": {"1.10": 1j},
    "fractions.Fraction(1, 4)": 0.25,
    "{'$bytes': '1', 'as': 'decimal'}": {"$bytes": "1", "as": "decimal"},
    "Point({1})": {"x": [1]},
    "Color.RED": "red",
    "'é'.encode()": "é".encode(),
    "bytearray(b'\\xff')": b"\xff",
    "{'$bytes': 'aGk=', '$$bytes': b'hi'}": {"$bytes": "aGk=", "$$bytes": b"hi"},
    "float('inf')": math.inf,
    "10**30": 10**30,
    "{1: 2, None: 3}": {"1": 2, "null": 3},
    "{dt.date(2024, 1, 2): {Color.RED: 1}}": {"2024-01-02": {"red": 1}},
    "{'a': 1}.keys()": ["a"],
    "collections.deque(range(2))": [0, 1],
    "ValueError('x')": "ValueError: x",
}


async def test_values_leave_as_results_and_as_arguments():
    async with open_programs() as run:
        for expression, expected in LEAVING.items():
            result = await run(f"{PRELUDE}[{expression}, await tools.echo([{expression}])]")
            assert value_of(result) == [expected, [expected]], expression
        assert math.isnan(value_of(await run("await tools.echo(float('nan'))")))


async def test_values_that_cannot_leave_say_why():
    reasons = {
        "object()": "type object is not data",
        "{(1, 2): 3}": "key of type tuple",
        "{1: 'a', '1': 'b'}": "keys",
        "[tools.add(1, 2)]": "`await` it",
        "[(n for n in 'a')]": "make a list",
        "'\\ud800'": "surrogates",
        "(x := []).append(x) or x": "Circular",
        "'x' * 2**24": "limit is 15 MiB",
        "[[]] * 1_000_001": "1,000,000 lists",
        "__import__('functools').reduce(lambda x, _: [x], range(300), 0)": "nested",
        "10**5000": "digits",
        "__import__('fractions').Fraction(10**400)": "too large",
    }
    async with open_programs() as run:
        for expression, reason in reasons.items():
            for program in (
                f"print('kept')\n{expression}",
                f"print('kept')\nawait tools.echo([{expression}])",
            ):
                result = await run(program)
                assert result.error.kind == "unusable_value", program
                assert result.error.line == 2 or "Send less" in result.error.message, program
                assert reason in result.error.message, program
                assert (result.output, result.calls) == ("kept\n", ())


async def test_typed_parameters_get_their_types_back():
    async def book(day: datetime.date, price: decimal.Decimal, tags: set[str], note: bytes) -> bool:
        return (day, price, tags, note) == (datetime.date(2024, 1, 2), decimal.Decimal("1.10"), {"a"}, b"hi")

    program = f"{PRELUDE}await tools.book(dt.date(2024, 1, 2), decimal.Decimal('1.10'), {{'a'}}, b'hi')"
    assert value_of(await run_once(program, book)) is True


async def test_results_arrive_as_plain_data():
    class User(pydantic.BaseModel):
        born: datetime.date

    async def mixed():
        point = dataclasses.make_dataclass("Point", ["x"])(1)
        return [User(born="2024-01-02"), point, (1,), {2}, decimal.Decimal("1.10"), b"hi", {1: math.inf}]

    expected = "[{'born': '2024-01-02'}, {'x': 1}, [1], [2], Decimal('1.10'), b'hi', {'1': inf}]"
    assert value_of(await run_once("repr(await tools.mixed())", mixed)) == expected


async def test_numbers_stay_numbers_on_the_way_in_and_back():
    class Line(pydantic.BaseModel):
        price: decimal.Decimal
        took: datetime.timedelta

    async def lines() -> list[Line]:
        return [Line(price="9.50", took=9 * 60), Line(price="100.25", took=10 * 60)]

    async def share():
        return fractions.Fraction(1, 4)

    async def kinds(exact: decimal.Decimal, rough: float, whole: int, text: str) -> str:
        return repr([exact, rough, whole, text])

    program = """
        rows = await tools.lines()
        prices = [row["price"] for row in rows]
        total = sum(prices)
        print(await tools.kinds(total, total, total * 4, total))
        [total, max(prices), max(row["took"] for row in rows), 2 * await tools.share()]
    """
    async with open_programs(lines, share, kinds) as run:
        result = await run(program)
        stub = value_of(await run("(await search_tools('lines'))['tools'][0]['stub']"))
    assert value_of(result) == [decimal.Decimal("109.75"), decimal.Decimal("100.25"), 600, 0.5]
    assert result.output == "[Decimal('109.75'), 109.75, 439, '109.75']\n"
    assert "price: Decimal" in stub
    assert "took: timedelta" in stub


async def test_a_result_that_is_not_data_is_invalid_output():
    async def odd(which: int):
        return [object(), {1: "a", "1": "b"}][which]

    async with open_programs(odd) as run:
        for which, reason in enumerate(["type object", "type dict"]):
            result = await run(f"await tools.odd({which})")
            assert ending_of(result) == ("failed", "invalid_output", 1)
            assert "odd ran" in result.error.message
            assert reason in result.error.message


async def test_a_program_sees_whole_values_and_only_the_models_text_is_cut():
    result = await run_once("text = await tools.echo('é' * 3_000_000)\ntext + '!'")
    assert value_of(result) == "é" * 3_000_000 + "!"
    assert len(result.text.encode()) <= 50 * 1024


async def test_calls_that_overflow_one_frame_are_all_made():
    async def size(text: str) -> int:
        return len(text)

    async with open_programs(size) as run:
        assert (
            value_of(await run("sum(await asyncio.gather(*[tools.size('x' * 2**22) for _ in range(5)]))"))
            == 5 * 2**22
        )
        assert value_of(await run("await asyncio.gather(*map(tools.echo, range(2500)))")) == list(range(2500))


async def test_a_failure_carries_what_the_tool_returned():
    async def grep():
        return Reply({"exit_code": 1}, status="failed", error=ErrorInfo("exit", "Exited with 1."))

    program = "try: await tools.grep()\nexcept ToolError as error: return [error.kind, error.value]"
    assert value_of(await run_once(program, grep)) == ["tool_failure", {"exit_code": 1}]


async def test_images_of_nested_calls_attach_however_the_program_ends():
    async def shot(n: int):
        return Image(bytes([n]), "image/png")

    async with open_programs(shot) as run:
        result = await run("print(await tools.shot(1))\n1/0")
        assert (result.images, result.output) == (
            (Image(b"\1", "image/png"),),
            "<image/png image, 1 bytes>\n",
        )
        assert outcomes(result) == [("shot", "ok")]
        many = await run("for n in range(25): await tools.shot(n)")
        assert [image.data[0] for image in many.images] == list(range(5, 25))
        assert "25 images" in many.warnings[0]
