"""A value becomes data once, and the text, the journal and a program read that copy."""

import asyncio
import collections
import contextlib
import csv
import dataclasses
import datetime
import io
import itertools
import json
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
from typing import Annotated, Any

import numpy as np
import pandas as pd
import pydantic
import pytest
import trio
import trio.testing

from tests.journal.helpers import ROOT, journalled, stored_calls
from trio_tools import Call, CodeMode, Image, Reply, Result, tool
from trio_tools.codemode.cpython.worker.values import encode
from trio_tools.results import TextLimit, as_data, clip, paced_data, pieces, render_value, restore_bytes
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
    for _ in range(1000):
        make, data = random_value(rng, 4)
        converted = as_data(make())
        assert json.loads(converted.json) == data
        assert json.loads(as_data(converted.value).json) == data  # as it is again after a hook


def query(sql):
    with closing(sqlite3.connect(":memory:")) as db:
        db.row_factory = sqlite3.Row
        yield from db.execute(sql)


def sales():
    return pd.DataFrame({"city": ["a", "b", "a"], "year": [1, 1, 2], "total": [1.5, None, 2.0]})


SALES = [
    {"city": "a", "year": 1, "total": 1.5},
    {"city": "b", "year": 1, "total": None},
    {"city": "a", "year": 2, "total": 2.0},
]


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
TABLES = [
    (lambda: list(query("select 1 id, 'x' name, 2 id")), [{"id": 1, "name": "x", "id.1": 2}]),
    (lambda: [np.int64(3), np.bool_(True), np.float32(0.5), np.longdouble(1)], [3, True, 0.5, 1.0]),
    (lambda: {np.int64(1): np.arange(4).reshape(2, 2)}, {"1": [[0, 1], [2, 3]]}),
    (lambda: np.array(["2024-01-02", "NaT"], "datetime64[ns]"), ["2024-01-02T00:00:00", None]),
    (lambda: np.array([(1, "a")], [("n", "i4"), ("s", "U1")]), [{"n": 1, "s": "a"}]),
    (lambda: pd.DataFrame({"n": range(100)}), [{"n": n} for n in range(100)]),
    (lambda: {"sales": sales()}, {"sales": SALES}),
    (lambda: sales()[1:], [{"index": n, **SALES[n]} for n in (1, 2)]),
    (lambda: sales().set_index(["city", "year"]), SALES),
    (lambda: sales().set_index(["city", "year"]).total, SALES),
    (lambda: sales().groupby("city").agg({"total": ["sum"]})[:1], [{"city": "a", "total.sum": 3.5}]),
    (lambda: sales().total, [1.5, None, 2.0]),
    (lambda: sales().city.value_counts(), {"a": 2, "b": 1}),
    (lambda: pd.Series([1, 2], ["a", "a"]), [{"index": "a", "value": n} for n in (1, 2)]),
    (lambda: pd.Series([5, 5, 7]).value_counts(), {"5": 2, "7": 1}),
    (lambda: [sales().columns, sales().city.unique()], [["city", "year", "total"], ["a", "b"]]),
    (lambda: [pd.NaT, pd.NA, pd.Timestamp("2024-01-02")], [None, None, "2024-01-02T00:00:00"]),
    (lambda: pd.Series([1], pd.PeriodIndex(["2024-01"], freq="M")), {"2024-01": 1}),
    (lambda: pd.Series([1], pd.DatetimeIndex(["2024-01-02"])), {"2024-01-02T00:00:00": 1}),
    (lambda: pd.cut(pd.Series([1]), [0, 2]), ["(0, 2]"]),
    (lambda: pd.DataFrame({"n": pd.array([1, None], "Int64")}), [{"n": 1}, {"n": None}]),
    (lambda: sales().astype({"city": "category"}).dtypes[:2], {"city": "category", "year": "int64"}),
    (pd.DataFrame, []),
]


@needs_sandbox
async def test_rows_are_data_for_every_reader(tmp_path):
    async with readers(tmp_path) as read:
        for make, data in LAZY + TABLES:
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
        lambda: pd.DataFrame({"a": [iter([1])]}),
        lambda: dict.fromkeys(range(2_000_001)),
        lambda: np.broadcast_to(0, (10**6, 10**6)),
        lambda: [np.zeros(10**5)] * 10**5,
    ],
)
async def test_a_value_that_cannot_be_kept_whole_is_refused(make):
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


def test_a_programs_own_values_become_the_same_rows():
    for make, data in TABLES:
        assert json.loads(encode(make(), "It")) == data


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
    assert as_data(pd.DataFrame({"total": {2020: 5}})).json == b'[{"index":2020,"total":5}]'
    assert as_data(pd.DataFrame({"total": {0: 5}})).json == b'[{"total":5}]'


def test_a_root_model_and_an_empty_namespace_are_data():
    data = as_data([pydantic.RootModel[Any](n for n in range(2)), types.SimpleNamespace()])
    assert (data.json, data.stand_ins) == (b"[[0,1],{}]", ())


async def test_large_values_that_come_together_are_read_in_separate_turns_of_the_loop(autojump_clock):
    turns, read_in = [], []

    class Turns(trio.abc.Instrument):
        def before_io_wait(self, timeout):
            turns.append(None)

    def pages():
        read_in.append(len(turns))
        yield "x" * 5_000_000

    async def fetch():
        await trio.sleep(1)
        return pages()

    trio.lowlevel.add_instrument(Turns())
    async with open_test_session(fetch) as session:
        results = await session.run([Call(str(n), "fetch", {}) for n in range(8)])
    assert [(each.status, each.elapsed) for each in results] == [("ok", 1)] * 8
    assert len(set(read_in)) == 8


class MultiDict(dict):
    def values(self):
        return [each[0] for each in super().values()]


def awkward_values():
    shared_rows = [{"n": n} for n in range(9)]
    yield from ("é\n\ud800" * 99, ["é\n" * 99], "é".encode() * 99, [b"a" * 200 + b"\xff"], 1 << 900)
    yield from ({"$bytes": "a" * 200, b"k": "a" * 200, (1, 2): [0] * 9}, {1: "a" * 200, "1": "b" * 200})
    yield from ([Model(rows=shared_rows), shared_rows, shared_rows], {frozenset: range(20)}.values())
    yield from (np.zeros((2, 30)), np.zeros((30, 1)), pd.Series(range(40), map(str, range(40))))
    yield from (pd.DataFrame({"n": range(80)}), pd.DataFrame({"n": range(80)})[::2], pd.Index(range(40)))
    yield from (MultiDict(a=[1] * 9), np.ones((2, 9)).view(np.matrix), np.dtype((float, (9,))), range(9))
    yield from (pd.Series(range(9), [*"abcdefgh", "a"]), pd.Series(range(9), [*"aabcdefgh"]), np.zeros(0))
    yield from (make() for make, _ in TABLES)
    yield [Image(b"", "image/png"), object, "a" * 200, {0.5, None}, datetime.date.min]


def test_a_value_reads_the_same_however_it_is_split(monkeypatch):
    def read(value):
        data = as_data(value)
        text = data.text() if data.stand_ins or isinstance(value, str) else json.loads(data.text())
        return json.loads(data.json), text, data.stand_ins, data.images

    whole = list(map(read, awkward_values()))
    monkeypatch.setattr(pieces, "_PIECE", 99)
    assert list(map(read, awkward_values())) == whole
    test_many_more_random_values_become_their_data()
    monkeypatch.setattr(pieces, "_STRETCH", -1)
    assert list(map(read, awkward_values())) == whole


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


def test_other_tasks_run_while_a_large_value_is_read_and_cannot_tear_it(monkeypatch):
    monkeypatch.setattr(pieces, "_STRETCH", 0)

    async def drain(rows, sleep):
        for _ in range(8):
            await sleep(0)
            rows[0][0] += rows[-1].pop()

    async def convert(rows, left):
        total = sum(map(sum, rows))
        assert sum(map(sum, json.loads((await paced_data(Reply(rows))).json))) == total
        left.append(len(rows[-1]))

    async def on_trio(rows, left):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(convert, rows, left)
            nursery.start_soon(drain, rows, trio.sleep)

    async def on_asyncio(rows, left):
        await asyncio.gather(convert(rows, left), drain(rows, asyncio.sleep))

    left = []
    trio.run(on_trio, [[1] * 10 for _ in range(20_000)], left)
    asyncio.run(on_asyncio([[1] * 10 for _ in range(20_000)], left))
    assert left == [2, 2]


async def test_a_small_value_does_not_wait_behind_large_ones():
    await paced_data("x" * 5_000_000)
    with trio.testing.assert_no_checkpoints():
        assert (await paced_data({"rows": [datetime.date.min]})).json == b'{"rows":["0001-01-01"]}'


@pytest.mark.parametrize("interrupts", [False, True])
async def test_a_value_being_read_takes_no_virtual_time_and_can_be_interrupted(
    autojump_clock, monkeypatch, interrupts
):
    monkeypatch.setattr(pieces, "_STRETCH", 0)
    reading = trio.Event()

    def rows():
        reading.set()
        yield from range(300)

    async def give():
        await trio.sleep(1)
        return rows()

    async def interrupt():
        await reading.wait()
        if interrupts:
            session.interrupt()

    async with open_test_session(tool(give, timeout=1.001)) as session, trio.open_nursery() as nursery:
        nursery.start_soon(interrupt)
        result = await session.call("give")
    assert (result.status, result.value) == (("interrupted", None) if interrupts else ("ok", [*range(300)]))
    assert result.elapsed == 1
