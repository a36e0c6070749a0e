"""A value becomes data once, and the text, the journal and a program read that copy."""

import asyncio
import collections
import contextlib
import csv
import dataclasses
import datetime
import importlib
import io
import ipaddress
import itertools
import json
import math
import os
import pathlib
import random
import sqlite3
import subprocess
import sys
import threading
import time
import types
from collections.abc import Iterable
from contextlib import asynccontextmanager, closing
from decimal import Decimal
from fractions import Fraction
from http import HTTPStatus
from typing import Annotated, Any

import pydantic
import pytest
from dateutil.tz import tzutc

from tests.journal.helpers import journalled, stored_calls
from tests.support.processes import ROOT
from trio_tools import CodeMode, Reply, Result, Status, tool
from trio_tools.codemode.cpython.worker.values import encode
from trio_tools.results import TextLimit, as_data, clip, render_value, restore_bytes
from trio_tools.testing import open_test_session

needs_sandbox = pytest.mark.skipif(sys.platform != "linux", reason="programs need the Linux sandbox")


@dataclasses.dataclass(frozen=True)
class Page:
    rows: Any


class Model(pydantic.BaseModel):
    rows: Any


Pair = collections.namedtuple("Pair", "first second")


@asynccontextmanager
async def readers(tmp_path):
    """Yields a function that gives a value as the text, the journal and a program each read it."""
    made = []

    def give():
        return made.pop()()

    path = tmp_path / "journal.db"
    async with journalled(path, give, CodeMode()) as session:

        async def read(make):
            made.append(make)
            program = await session.call("execute", {"code": "[await tools.give()]"})
            (result,), (in_program,) = program.calls, program.unwrap()
            assert result.warnings == ()
            return result, stored_calls(path)[-1].calls[0].result.value, in_program

        yield read


def random_value(rng, depth):
    """A function that makes a value afresh, and the data that it stands for."""
    if depth == 0 or rng.random() < 0.15:
        leaf = rng.choice([None, True, 0.5, -7, 2**70, "", "é\n", '$bytes"'])
        return (lambda: leaf), leaf
    makers, items = zip(*[random_value(rng, depth - 1) for _ in range(rng.choice([1, 2, 6]))], strict=True)
    items, keys = list(items), [f"k{n}" for n in range(len(items))]
    wrap, data = rng.choice(
        [
            (list, items),
            (tuple, items),
            (collections.deque, items),
            (lambda made: made, items),
            (lambda made: (each for each in made), items),
            (lambda made: itertools.chain(made), items),
            (lambda made: dict(zip(keys, made, strict=True)), dict(zip(keys, items, strict=True))),
            (lambda made: dict(enumerate(made)), {str(n): item for n, item in enumerate(items)}),
            (lambda made: [{"id": 1, "x": each} for each in made], [{"id": 1, "x": each} for each in items]),
            (lambda made: types.MappingProxyType({"m": made}), {"m": items}),
            (lambda made: types.SimpleNamespace(rows=made), {"rows": items}),
            (lambda made: collections.OrderedDict(rows=made), {"rows": items}),
            (lambda made: collections.UserList([made]), [items]),
            (lambda made: {1: made}.values(), [items]),
            (lambda made: Pair(made, 1), [items, 1]),
            (Page, {"rows": items}),
            (lambda made: Model(rows=made), {"rows": items}),
        ]
    )
    return (lambda: wrap(map(lambda make: make(), makers))), data  # noqa: C417


@pytest.mark.slow
@needs_sandbox
async def test_random_values_read_the_same_everywhere(tmp_path):
    rng = random.Random(11)
    async with readers(tmp_path) as read:
        for _ in range(60):
            make, data = random_value(rng, 4)
            result, stored, in_program = await read(lambda: [make()])  # noqa: B023
            assert [json.loads(result.text), stored, in_program] == [[data]] * 3


def test_many_more_random_values_become_their_data():
    rng = random.Random(12)
    for _ in range(400):
        make, data = random_value(rng, 4)
        converted = as_data(make())
        assert json.loads(converted.json) == data
        assert json.loads(as_data(converted.value).json) == data  # as it is again after a hook


def query(sql):
    with closing(sqlite3.connect(":memory:")) as db:
        db.row_factory = sqlite3.Row
        yield from db.execute(sql)


def after_a_title(groups):
    yield {"title": "Sales"}
    yield from ({"rows": rows} for rows in groups)


def from_one_cursor():
    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        cursor = db.cursor()
        yield from (cursor.execute("select ?1 where ?1", (n,)) for n in (1, 0, 2))


def refilled():
    batch = []
    for n in range(4):
        batch[:] = [n]
        yield batch


def with_errors():
    def rows():
        yield 1
        errors.append("row 2")

    return {"errors": (errors := []), "rows": rows()}


def picked():
    teams = [{"members": iter("ab")}]
    return {"all": teams, "picked": filter(None, teams * 2)}


TEAM = {"members": ["a", "b"]}
TITLE = {"title": "Sales"}
LAZY = [
    (
        lambda: after_a_title(g for _, g in itertools.groupby("aab")),
        [TITLE, {"rows": ["a", "a"]}, {"rows": ["b"]}],
    ),
    (lambda: after_a_title(from_one_cursor()), [TITLE, {"rows": [[1]]}, {"rows": []}, {"rows": [[2]]}]),
    (with_errors, {"errors": ["row 2"], "rows": [1]}),
    (picked, {"all": [TEAM], "picked": [TEAM] * 2}),
    (lambda: refilled(), [[0], [1], [2], [3]]),
    (lambda: [twice := iter("a"), iter("b"), twice], [["a"], ["b"], ["a"]]),
    (lambda: {"rows": csv.DictReader(["a,b", "1,2"])}, {"rows": [{"a": "1", "b": "2"}]}),
    (lambda: Reply(Page(n for n in range(3))), {"rows": [0, 1, 2]}),
    (lambda: [0, 0, 0, 0, iter("ab")], [0, 0, 0, 0, ["a", "b"]]),
    (lambda: [twice := iter("ab"), twice], [["a", "b"]] * 2),
    (lambda: itertools.groupby("aabbcdd"), [[k, list(g)] for k, g in itertools.groupby("aabbcdd")]),
    (lambda: [range(2), {1: 2}.values(), pathlib.PurePosixPath("a/b")], [[0, 1], [2], "a/b"]),
]
SQLITE = (lambda: list(query("select 1 id, 'x' name, 2 id")), [{"id": 1, "name": "x", "id.1": 2}])


@pytest.fixture
def tables():
    return importlib.import_module("tests.results.tables")


@needs_sandbox
async def test_rows_are_data_for_every_reader(tmp_path, tables):
    async with readers(tmp_path) as read:
        for make, data in [*LAZY, SQLITE, *tables.TABLES]:
            result, stored, in_program = await read(make)
            assert [json.loads(result.text), stored, in_program] == [data] * 3


def test_no_package_is_imported_to_tell():
    code = (
        "import sys; from trio_tools.results import as_data; as_data([object(), range(2)]); "
        "assert not {'numpy', 'pandas', 'sqlite3'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_the_value_keeps_its_types_and_only_what_holds_an_iterator_is_copied():
    other, page = {"a": [1]}, Page(iter([Model(rows=iter([1]))]))
    value = as_data(Pair(other, page)).value
    assert value == Pair(other, Page([Model(rows=[1])]))
    assert value.first is other
    assert not isinstance(page.rows, list)


def test_a_models_own_way_of_writing_itself_is_kept():
    import numpy as np

    class Node(pydantic.BaseModel, arbitrary_types_allowed=True):
        key: pydantic.SecretStr = pydantic.Field(serialization_alias="Key")
        numbers: Iterable[int]
        weights: np.ndarray
        cache: Any = pydantic.Field(exclude=True)

        @pydantic.field_serializer("weights")
        def _total(self, weights):
            return int(weights.sum())

    node = Node(key="hunter2", numbers=iter([1, 2]), weights=np.arange(3), cache=itertools.count())
    data = as_data([node, b""])
    assert data.text() == '[{"Key":"**********","numbers":[1,2],"weights":3},""]'
    assert data.warnings == ()


@needs_sandbox
async def test_bytes_cross_both_ways_unchanged(tmp_path):
    png = b"\x89PNG"
    async with readers(tmp_path) as read:
        for make, data in [
            (lambda: png, png),
            (lambda: [b"hi", bytearray(png), {"$bytes": "aGk="}], [b"hi", png, {"$bytes": "aGk="}]),
            (lambda: Model(rows=Page([png])), {"rows": {"rows": [png]}}),
            (lambda: query("select x'89504e47' image"), [{"image": png}]),
        ]:
            assert (await read(make))[1:] == (data, data)
    assert as_data([b"hi", png]).text() == '["hi","<4 bytes of binary data>"]'


@needs_sandbox
@pytest.mark.parametrize("engine", ["cpython", "monty"])
async def test_a_program_passes_bytes_on(engine):
    if engine == "monty":
        pytest.importorskip("pydantic_monty")
    everything = bytes(range(256))

    async def download():
        return {"data": everything, "odd": {"$bytes": "aGk="}}

    async def upload(data: bytes, parts: list[bytes], odd: dict) -> bool:
        return (data, parts, odd) == (everything, [b"\x89PNG", b"hi"], {"$bytes": "aGk="})

    code = "got = await tools.download()\nawait tools.upload(got['data'], [b'\\x89PNG', b'hi'], got['odd'])"
    async with open_test_session(download, upload, CodeMode(engine=engine)) as session:
        assert (await session.call("execute", {"code": code})).unwrap() is True


@pytest.mark.parametrize(
    ("value", "kind"),
    [({"a": [object()]}, "object"), ([io.StringIO("a")], "StringIO"), ({1: "a", "1": "b"}, "dict")],
)
async def test_a_repr_comes_with_a_warning(value, kind):
    async def give():
        return value

    async def passes(result, ctx):
        return result

    async with open_test_session(give, after=passes) as session:
        result = await session.call("give")
    (warning,) = result.warnings
    assert result.ok
    assert result.value is value
    assert warning.endswith(f"what is not data: {kind}.")
    assert warning in result.text


def test_a_value_that_holds_itself_many_times_is_not_taken_for_a_large_one():
    root = {"children": []}
    root["children"] += [{"parent": root} for _ in range(100)]
    assert as_data(root).stand_ins == ("dict",)


def shared(width, depth):
    value = [0]
    for _ in range(depth):
        value = [value] * width
    return value


@pytest.mark.parametrize(
    "make",
    [
        lambda: Page(itertools.count()),
        lambda: ("x" * 2**22 for _ in itertools.count()),
        lambda: 1 << 8_000_000,
        lambda: [{"n": 1 << 8_000_000}],
        lambda: shared(9, 8),
        lambda: shared(2, 100),
        lambda: ["x" * 2**20] * 2**20,
        lambda: range(10**12),
        lambda: [{"a": 1}] + [{"k" * 2**20: 1}] * 280,
        lambda: [{"k" * 2**20: 1}] * 2**16,
        lambda: Model(rows=shared(2, 100)),
        lambda: [iter([1]), shared(2, 100)],
    ],
)
async def test_a_value_that_cannot_be_kept_whole_is_refused(make):
    await assert_refused(make)


async def test_so_is_such_a_table(tables):
    for value in tables.REFUSED:
        await assert_refused(lambda value=value: value)


async def assert_refused(make):
    async with open_test_session(tool(lambda: make(), name="give")) as session:
        result = await session.call("give")
    assert (result.status, result.error.kind, result.started) == ("failed", "invalid_output", True)
    assert "The tool ran" in result.text


@pytest.mark.parametrize("in_thread", [False, True])
async def test_a_slow_generator_is_read_where_the_tool_ran_and_stops_at_the_deadline(in_thread):
    threads = set()

    def rows():
        while True:
            threads.add(threading.current_thread())
            give_up = time.monotonic() + 0.01
            while time.monotonic() < give_up:  # no wait, at which the thread could be cancelled anyway
                pass
            yield 1

    async def on_the_loop():
        return Page(rows())

    give = tool((lambda: Page(rows())) if in_thread else on_the_loop, name="give", timeout=0.5)
    async with open_test_session(give) as session:
        result = await session.call("give")
    assert (result.status, result.still_running) == ("timeout", False)
    assert (threading.current_thread() in threads) != in_thread


async def test_a_repr_never_runs_on_the_loop(tmp_path):
    threads = []

    class Slow:
        def __repr__(self):
            threads.append(threading.current_thread())
            return "<slow>"

    async def passes(result, ctx):
        return None

    async with journalled(tmp_path / "j.db", tool(lambda: [Slow()], name="give"), after=passes) as session:
        assert (await session.call("give")).text.startswith('["<slow>"]')
    assert threads
    assert threading.current_thread() not in threads


async def test_a_generators_error_is_the_tools():
    async with open_test_session(tool(lambda: Page(1 / n for n in [1, 0]), name="give")) as session:
        assert isinstance((await session.call("give")).exception, ZeroDivisionError)


def test_replacing_the_value_replaces_its_data():
    result = Result("id", "name", "ok", {"token": "hunter2"})
    assert dataclasses.replace(result, value={"day": datetime.date.min}).data.json == b'{"day":"0001-01-01"}'
    assert dataclasses.replace(result, elapsed=1).data is result.data


def test_a_result_serializes_without_its_copy():
    result = Result("id", "name", "ok", [1], None, metadata=None)
    assert (result.text, result.metadata, result.ok) == ("[1]", {}, True)
    assert json.loads(as_data(result).json) == json.loads(json.dumps(dataclasses.asdict(result)))
    assert "data" not in dataclasses.asdict(result)


def rows_elsewhere():
    return Page(os.getpid() for _ in range(2))


async def test_an_isolated_functions_value_becomes_data_in_its_own_process():
    async with open_test_session(tool(rows_elsewhere, isolation="process")) as session:
        result = await session.call("rows_elsewhere")
    pid, _ = result.unwrap().rows
    assert (pid != os.getpid(), json.loads(result.text)) == (True, {"rows": [pid, pid]})


def test_showing_a_value_does_not_use_it_up():
    rows = iter([1])
    assert "list_iterator" in render_value({"rows": rows})
    assert list(rows) == [1]


def test_a_programs_own_values_become_the_same_rows(tables):
    for make, data in [SQLITE, *tables.TABLES]:
        assert json.loads(encode(make(), "It")) == data


@pytest.mark.slow
@needs_sandbox
async def test_a_programs_results_are_bounded_in_total():
    text = "x" * 5_000_000

    async def fetch() -> str:
        return text

    async with open_test_session(fetch, CodeMode()) as session:
        gather = "sum(map(len, await asyncio.gather(*[tools.fetch() for _ in range({})])))".format
        assert (await session.call("execute", {"code": gather(10)})).unwrap() == 50_000_000
        result = await session.call("execute", {"code": gather(200)})
    assert (result.error.kind, result.error.line) == ("call_limit", 1)
    assert "512 MiB of results" in result.text


@needs_sandbox
async def test_the_list_of_calls_keeps_the_spaces_in_strings():
    async def edit(old: str, new: str) -> str:
        return new

    async with open_test_session(edit, CodeMode()) as session:
        result = await session.call("execute", {"code": "await tools.edit(old='  x', new='        x')\n1/0"})
    assert 'edit({"old":"  x","new":"        x"}): ok:         x' in result.text


def test_a_model_with_bytes_is_still_written_by_its_json_serializers():
    import numpy as np

    class Part(pydantic.BaseModel):
        data: bytes
        password: str

        @pydantic.field_serializer("password", when_used="json")
        def hide(self, value):
            return "***"

    class Message(pydantic.BaseModel):
        parts: dict[int, list[Part]]
        digest: Annotated[bytes, pydantic.PlainSerializer(bytes.hex, when_used="json")]
        anything: Any

    message = Message(
        parts={1: [Part(data=b"\xff", password="hunter2")]},
        digest=b"\xfe",
        anything=(b"", {b"\xfd"}, np.int8(1)),
    )
    assert restore_bytes(json.loads(as_data(message).json)) == {
        "parts": {"1": [{"data": b"\xff", "password": "***"}]},
        "digest": "fe",
        "anything": [b"", [b"\xfd"], 1],
    }
    assert "hunter2" not in render_value(message)


def test_an_index_of_whole_numbers_is_kept_unless_it_only_counts_the_rows():
    import pandas as pd

    assert as_data(pd.DataFrame({"total": {2020: 5}})).json == b'[{"index":2020,"total":5}]'
    assert as_data(pd.DataFrame({"total": {0: 5}})).json == b'[{"total":5}]'


def test_models_in_a_list_show_only_what_their_classes_declare():
    class Public(pydantic.BaseModel):
        credit: Decimal

    class Private(Public):
        password: str

    class Order(pydantic.BaseModel, extra="allow"):
        user: Public

    user = Private(credit=1, password="hunter2")
    assert round_trip([Order(user=user)] * 600) == [{"user": {"credit": 1}}] * 600
    assert round_trip(Order(user=user, lines=iter([b"a"]))) == {"user": {"credit": 1}, "lines": [b"a"]}


def test_a_models_own_formats_hold_beside_a_decimal():
    class Job(pydantic.BaseModel, ser_json_timedelta="float"):
        cost: Decimal
        function: pydantic.ImportString
        took: Any

    job = Job(cost=1, function="math.cos", took=datetime.timedelta(seconds=2))
    assert repr(round_trip(job)) == repr({"cost": Decimal(1), "function": "math.cos", "took": 2.0})


def test_a_root_model_and_an_empty_namespace_are_data():
    data = as_data([pydantic.RootModel[Any](n for n in range(2)), types.SimpleNamespace()])
    assert (data.json, data.stand_ins) == (b"[[0,1],{}]", ())


class MultiDict(dict):
    def values(self):
        return [each[0] for each in super().values()]


def test_a_huge_string_is_cut_like_any_other():
    text, limit = "é\n" * 3_000_000, TextLimit()
    data = as_data(text)
    assert (data.value is text, json.loads(data.json) == text == data.text()) == (True, True)
    assert data.text(limit) == clip(text, limit.bytes, limit.lines)


def test_a_cycle_that_a_models_serializer_leaves_out_is_no_fault():
    class Node(pydantic.BaseModel):
        parent: Annotated[Any, pydantic.PlainSerializer(bool)] = None
        children: list[Any] = []

    root = Node()
    root.children.append(Node(parent=root))
    assert as_data(root).json == b'{"parent":false,"children":[{"parent":true,"children":[]}]}'


def round_trip(value):
    data = as_data(value)
    assert data.stand_ins == ()
    return restore_bytes(json.loads(data.json))


ZONES = [None, datetime.timezone.utc, tzutc()]
ODD = [
    ("é\n\ud800", "é\n\ud800"),
    (["é\\\ud800", datetime.date.min, 1 << 70], ["é\\\ud800", "0001-01-01", 1 << 70]),
    ([-math.inf, 1e308, 1e308, 1 << 900], [-math.inf, 1e308, 1e308, 1 << 900]),
    ({"a": math.inf}, {"a": math.inf}),
    ({"$bytes": 1, b"k": 2, (1, 2): 3, 4: 4}, {"$bytes": 1, "k": 2, "1,2": 3, "4": 4}),
    ({"$bytes": "9.5", "as": "decimal"}, {"$bytes": "9.5", "as": "decimal"}),
    (
        [math.inf, (0.5,) * 600 + (-math.inf, "\ud800", b"x"), {"a": [[1] * 1100, []]}],
        [math.inf, [0.5] * 600 + [-math.inf, "\ud800", b"x"], {"a": [[1] * 1100, []]}],
    ),
    (MultiDict(a=[1, 2]), {"a": [1, 2]}),
    ([Status.OK, {Status.OK: {0.5}}, HTTPStatus.OK], ["ok", {"ok": [0.5]}, 200]),
    ([{"a": 1, "b": b"x"}, {"b": 2, "a": b"y"}] * 1500, [{"a": 1, "b": b"x"}, {"b": 2, "a": b"y"}] * 1500),
    ([ipaddress.ip_network("10.0.0.0/8"), pydantic.SecretStr("hunter2")], ["10.0.0.0/8", "**********"]),
    (
        [datetime.datetime(2024, 1, 2, 3, 4, 5, 600, zone) for zone in ZONES],
        ["2024-01-02T03:04:05.000600", *["2024-01-02T03:04:05.000600Z"] * 2],
    ),
]


@pytest.mark.parametrize(("value", "data"), ODD, ids=range(len(ODD)))
def test_an_odd_value_keeps_its_meaning(value, data):
    assert round_trip(value) == data


def test_so_does_an_odd_array(tables):
    for value, data in tables.ODD:
        assert round_trip(value) == data


def test_the_text_shows_no_spelling():
    looks_spelled = [{"$bytes": "aGk="}, {"$$bytes": 1}, '{"$bytes":"aGk="}', {'"$$bytes': 1}]
    assert json.loads(as_data(looks_spelled).text()) == looks_spelled
    data = as_data([Decimal("9.50"), 1 + 2j, datetime.timedelta(minutes=9), b"hi"])
    assert data.text() == '["9.50","1+2j","PT9M","hi"]'
    assert data.plain_json == b'["9.50","1+2j","PT9M",{"$bytes":"aGk="}]'


class Invoice(pydantic.BaseModel):
    net: Decimal
    shown: Annotated[Decimal, pydantic.PlainSerializer(lambda net: f"${net}", when_used="json")]


class Cents(pydantic.BaseModel):
    cents: int

    @pydantic.computed_field
    def total(self) -> Decimal:
        return Decimal(self.cents) / 100


class Money(Decimal):
    def __str__(self):
        return f"${self:.2f}"


class Tag(pydantic.BaseModel, frozen=True):
    price: Decimal


class Offer(pydantic.BaseModel):
    tags: frozenset[Tag] | str
    codes: set[str] = None


def test_a_number_stays_a_number():
    price = Decimal("9.50")
    for value, data in [
        (Money(price), price),
        (Offer(tags={Tag(price=price)}), {"tags": [{"price": price}], "codes": None}),
        (Offer(tags="none", codes={"a"}), {"tags": "none", "codes": ["a"]}),
        ({"\ud800": [price, math.nan, "\1\2\ud800"]}, {"\ud800": [price, math.nan, "\1\2\ud800"]}),
        (
            [{"a": price, "b": None}, {"b": price, "a": 1}] * 600,
            [{"a": price, "b": None}, {"b": price, "a": 1}] * 600,
        ),
        (price, price),
        (datetime.timedelta.max, datetime.timedelta.max),
        ([Page(price), (1 - 2j, Decimal("-Infinity"))], [{"rows": price}, [1 - 2j, Decimal("-Infinity")]]),
        (Invoice(net=price, shown=price), {"net": price, "shown": "$9.50"}),
        (Cents(cents=5), {"cents": 5, "total": Decimal("0.05")}),
        (Fraction(1, 4), 0.25),
    ]:
        assert repr(round_trip(value)) == repr(data)


def test_so_does_another_packages_number(tables):
    for value, data in tables.NUMBERS:
        assert repr(round_trip(value)) == repr(data)
    (frame, rows), (numbers, _) = tables.NUMBERS[:2]
    assert round_trip(Model(rows=frame)) == {"rows": rows}
    assert round_trip(Model(rows=[frame, Invoice(net=1, shown=1)]))["rows"][0] == rows
    assert round_trip(Model(rows=numbers[:1])) == {"rows": [0.5]}


class Share(pydantic.BaseModel, extra="allow"):
    part: Fraction = pydantic.Field(serialization_alias="Part")
    label: str = "1/4"
    shown: Annotated[Fraction, pydantic.PlainSerializer(lambda part: f"{part} of it")] = Fraction(1)


class Quarters(pydantic.BaseModel):
    count: int

    @pydantic.computed_field
    def whole(self) -> Fraction:
        return Fraction(self.count, 4)


def test_a_fraction_in_a_model_is_a_float():
    quarter = Fraction(1, 4)
    share = {"Part": 0.25, "label": "1/4", "shown": "1 of it"}
    for value, data in [
        (Share(part=quarter), share),
        (Share(part=quarter, more=[quarter, Decimal(1)]), {**share, "more": [0.25, Decimal(1)]}),
        (Model(rows=[Share(part=quarter), Page({quarter})]), {"rows": [share, {"rows": [0.25]}]}),
        (Model(rows=iter([Fraction(3), "3"])), {"rows": [3.0, "3"]}),
        (pydantic.RootModel[Fraction](quarter), 0.25),
        (Quarters(count=1), {"count": 1, "whole": 0.25}),
    ]:
        assert repr(round_trip(value)) == repr(data)


def test_a_decimal_does_not_uncover_a_secret_in_a_model_of_any_class():
    class Login(pydantic.BaseModel):
        password: Annotated[str, pydantic.PlainSerializer(lambda _: "***", when_used="json")]

    value = Model(rows=[Decimal(1), Login(password="hunter2"), pydantic.SecretStr("hunter2")])
    assert round_trip(value) == {"rows": [Decimal(1), {"password": "***"}, "**********"]}


def test_a_set_of_models_in_a_field_of_any_type_is_data_beside_a_number():
    class Login(pydantic.BaseModel, frozen=True):
        password: Annotated[str, pydantic.PlainSerializer(lambda _: "***", when_used="json")]

    for number, data in [(Decimal("1.5"), Decimal("1.5")), (Fraction(1, 4), 0.25)]:
        value = Model(rows=[number, {Login(password="hunter2")}])
        assert repr(round_trip(value)) == repr({"rows": [data, [{"password": "***"}]]})


def test_a_sandbox_cannot_send_a_decimal_that_would_hold_the_host():
    assert type(restore_bytes({"$bytes": "1e999999999", "as": "decimal"})) is dict


@needs_sandbox
async def test_a_program_and_the_journal_get_decimals(tmp_path):
    async def prices():
        return [{"price": Decimal("9.50")}, {"price": Decimal("100.25")}]

    code = "column = [row['price'] for row in await tools.prices()]\nprint(sum(column), max(column))"
    async with journalled(tmp_path / "j.db", prices, CodeMode()) as session:
        assert (await session.call("execute", {"code": code})).output == "109.75 100.25\n"
    assert stored_calls(tmp_path / "j.db")[0].calls[0].result.value == await prices()


def test_sqlalchemys_rows_are_dicts():
    import sqlalchemy

    engine = sqlalchemy.create_engine("sqlite://")
    select = sqlalchemy.text("select 1 id, 'x' keys, 2 id")
    with engine.connect() as db:
        assert round_trip(db.execute(select)) == [{"id": 1, "keys": "x", "id.1": 2}]
        assert round_trip(db.execute(select).one()) == {"id": 1, "keys": "x", "id.1": 2}
        assert round_trip(db.execute(sqlalchemy.text("select 1 n")).mappings().all()) == [{"n": 1}]
    engine.dispose()


def test_asyncpgs_records_are_dicts(postgres):
    import asyncpg

    async def fetch():
        db = await asyncpg.connect(postgres.url)
        rows = await db.fetch("select 1 id, 9.50 price, 2 id")
        await db.close()
        return rows

    assert round_trip(asyncio.run(fetch())) == [{"id": 1, "price": Decimal("9.50"), "id.1": 2}]
