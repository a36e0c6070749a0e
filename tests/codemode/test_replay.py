"""Programs that are parked at a question, and resumed by replay."""

import json
import sqlite3
import sys
from collections import Counter
from contextlib import closing

import pytest
import trio

from tests.codemode.harness import outcomes, run_in, value_of
from tests.codemode.programs import corpus
from tests.codemode.shop import answer_all, open_shop, refund, summary
from tests.support.processes import ROOT, needs_landlock
from tests.support.waiting import until
from trio_tools import CodeMode, Context, Image, open_runtime
from trio_tools.journal import read_journal
from trio_tools.testing import assert_no_leaks

PROGRAMS = corpus.load(corpus.FOLDER / "parked")
REFUND = "await tools.refund(order=1, amount=2)"
RECEIPT = "refunded 2.0 of order 1"
DAY = 24 * 3600


async def run_unparked(programs, journal, copy, packages):
    """Each waits in place and is answered. `copy` is the journal as a crash would have left it meanwhile."""

    async def run(name):
        async with runtime.open_session(name) as session:
            results[name] = summary(await run_in(session, programs[name]))

    def all_wait():
        with closing(sqlite3.connect(journal)) as source, closing(sqlite3.connect(copy)) as target:
            source.backup(target)
        with read_journal(copy) as view:
            calls = [call for session in view.sessions() for call in view.calls(session.id)]
        return sum(call.result is None and call.paused for call in calls) == len(programs)

    results, started = {}, []
    async with open_shop(journal, started, packages=packages) as runtime, trio.open_nursery() as nursery:
        for count, name in enumerate(programs, 1):
            nursery.start_soon(run, name)
            while len({question.session_id for question in await runtime.questions()}) < count:
                assert not results, results
                await trio.sleep(0.01)
        await until(all_wait)
        started.clear()
        while len(results) < len(programs):
            await answer_all(runtime)
            await trio.sleep(0.01)
    return results, started


@pytest.mark.parametrize("topic", ["plain", pytest.param("pandas", marks=needs_landlock)])
@pytest.mark.slow
async def test_resumed_in_new_processes_a_program_gives_what_it_gives_unparked(topic, tmp_path):
    programs = {name: code for name, code in PROGRAMS.items() if name.startswith(topic)}
    packages = ["pandas"] if topic == "pandas" else []
    unparked, started_unparked = await run_unparked(programs, tmp_path / "a.db", tmp_path / "b.db", packages)

    resumed, started = {}, []
    while not resumed or any(each["status"] == "waiting" for each in resumed.values()):
        command = [sys.executable, "-m", "tests.codemode.shop", tmp_path / "b.db", *packages]
        results, more = json.loads((await trio.run_process(command, capture_stdout=True, cwd=ROOT)).stdout)
        assert results
        resumed |= results
        started += more

    for name in programs:
        calls = Counter(tool for session, tool in started if session == name)
        if "refused:" in name:
            assert (resumed[name]["status"], resumed[name]["output"], calls) == ("interrupted", "", {})
            assert "replayed with the same results" in resumed[name]["error"]
        else:
            assert unparked[name]["status"] == ("failed" if "raises" in name else "ok"), unparked[name]
            assert resumed[name] == unparked[name], name
            assert calls == Counter(tool for session, tool in started_unparked if session == name), name


async def resume(runtime, session):
    await answer_all(runtime)
    (result,) = await session.resume()
    return result


async def test_a_parked_program_holds_no_sandbox_and_its_clock_stands_still(autojump_clock):
    program = f"""
        import time
        clock, date = time.monotonic(), time.time()
        timer = asyncio.create_task(asyncio.sleep(60.1))
        await tools.slow(10)
        receipt = {REFUND}
        await timer
        [receipt, round(time.monotonic() - clock, 6), round(time.time() - date, 6)]
    """
    async with (
        assert_no_leaks(),
        open_shop(max_workers=1) as runtime,
        runtime.open_session(wait=False) as session,
    ):
        parked = await run_in(session, program)
        assert (parked.status, parked.elapsed) == ("waiting", 10)
        assert [question.name for question in parked.questions] == ["refund"]
        assert value_of(await run_in(session, "1")) == 1
        await trio.sleep(3 * DAY + 0.3)
        result = await resume(runtime, session)
    assert value_of(result) == [RECEIPT, 60.1, 3 * DAY + 60.4]
    assert outcomes(result) == [("slow", "ok"), ("refund", "ok")]


async def test_a_call_that_it_gave_up_and_that_ends_last_does_not_spoil_its_parking():
    async def stubborn() -> None:
        try:
            await trio.sleep_forever()
        finally:
            with trio.CancelScope(shield=True):
                while not await runtime.questions():  # noqa: ASYNC110
                    await trio.sleep(0.01)

    program = f"""
        task = asyncio.create_task(tools.stubborn())
        await tools.slow(0.01)
        task.cancel()
        {REFUND}
    """
    async with open_shop(tools=[stubborn]) as runtime, runtime.open_session(wait=False) as session:
        assert (await run_in(session, program)).status == "waiting"
        assert value_of(await resume(runtime, session)) == RECEIPT


async def test_a_timer_that_fires_as_it_asks_does_not_spoil_its_parking(autojump_clock):
    async def think(call, ctx):
        if call.name == "refund":
            await trio.sleep(5)
            await ctx.ask({"amount": 0})

    async with open_runtime([refund, CodeMode()], before=think) as runtime:
        for _ in range(10):  # Trio orders the two at random
            async with runtime.open_session(wait=False) as session:
                program = "await asyncio.gather(asyncio.sleep(5), tools.refund(order=1, amount=2))"
                assert (await run_in(session, program)).status == "waiting"
                assert value_of(await resume(runtime, session)) == [None, RECEIPT]


async def test_questions_may_be_answered_in_any_order_or_not_yet():
    program = "await asyncio.gather(*[tools.refund(order=n, amount=2) for n in range(3)])"
    started = []
    async with open_shop(None, started) as runtime, runtime.open_session(wait=False) as session:
        first, second, third = (await run_in(session, program)).questions
        assert [len(each.questions) for each in await session.resume()] == [3]
        for question, left in [(third, 2), (first, 1), (second, 0)]:
            await runtime.answer(question.id, True)
            (result,) = await session.resume()
            assert (len(result.questions), len(started)) == (left, 3 - left)
    assert value_of(result) == [f"refunded 2.0 of order {n}" for n in range(3)]


async def test_what_it_printed_and_was_shown_and_warned_of_comes_once():
    async def scan(ctx: Context) -> Image:
        ctx.warn("it is blurred")
        return Image(b"picture", "image/png")

    async with open_shop(tools=[scan]) as runtime, runtime.open_session(wait=False) as session:
        await run_in(session, f"print('before')\nawait tools.scan()\n{REFUND}\n{REFUND}\nprint('after')")
        await resume(runtime, session)
        result = await resume(runtime, session)
    assert (result.output, result.warnings) == ("before\nafter\n", ("scan: it is blurred",))
    assert result.images == (Image(b"picture", "image/png"),)


async def test_calls_made_before_it_was_parked_count_towards_its_limit():
    async with open_shop(max_calls=3) as runtime, runtime.open_session(wait=False) as session:
        await run_in(session, f"await tools.add(1, 2)\n{REFUND}\nwhile True: await tools.echo()")
        result = await resume(runtime, session)
    assert result.error.kind == "call_limit"
    assert outcomes(result) == [("add", "ok"), ("refund", "ok"), ("echo", "ok")]


@needs_landlock
@pytest.mark.parametrize(
    ("uses_the_file", "cause"),
    [
        ("await tools.echo(text)", "did not make the same calls"),
        ("if text == 'new': await tools.refund(order=9, amount=9)", "did not make the same calls"),
        ("assert text == 'old'", "did not make the same calls"),
        ("print(text)", "printed something else"),
        pytest.param("while text == 'new': pass", "passed a limit", marks=pytest.mark.slow),
        ("if text == 'new': import os; os._exit(3)", "exit status 3"),
    ],
)
async def test_a_replay_that_differs_starts_nothing_and_says_what_was_done(tmp_path, uses_the_file, cause):
    (tmp_path / "data").write_text("old")
    program = f"await tools.add(1, 2)\ntext = open('data').read()\n{uses_the_file}\n{REFUND}"
    started = []
    compute_time = 1 if "while" in uses_the_file else 30
    async with (
        open_shop(None, started, workspace=tmp_path, compute_time=compute_time) as runtime,
        runtime.open_session(wait=False) as session,
    ):
        assert (await run_in(session, program)).status == "waiting"
        (tmp_path / "data").write_text("new")
        started.clear()
        result = await resume(runtime, session)
        assert (started, await runtime.questions(), await session.resume()) == ([], [], [])
    assert (result.status, result.error.kind, result.output) == ("interrupted", "host_stopped", "")
    assert cause in result.error.message
    assert (outcomes(result)[0], result.calls[-1].started) == (("add", "ok"), False)
    assert "add(" in result.text


@pytest.mark.slow
async def test_past_64_mib_of_results_it_is_refused():
    async def dump() -> str:
        return "x" * 13 * 2**20

    async with open_shop(tools=[dump]) as runtime, runtime.open_session(wait=False) as session:
        await run_in(session, f"for _ in range(5): await tools.dump()\n{REFUND}")
        result = await resume(runtime, session)
    assert (result.status, result.calls[-1].started) == ("interrupted", False)
    assert "64 MiB" in result.error.message


@pytest.mark.parametrize(
    ("options", "first"),
    [
        ({"keep_state": True}, "x = 1"),
        ({"engine": "monty"}, "x = 1"),
        *(
            pytest.param({"workspace": True}, change, marks=needs_landlock)
            for change in ("open('old', 'a', 1).write('x\\n')", "os.remove('old')", "os.mkdir('new')")
        ),
    ],
)
async def test_a_program_that_no_replay_could_get_right_waits_in_place(autojump_clock, options, first):
    async def answer_later():
        await trio.sleep(DAY)
        await answer_all(runtime)

    if "engine" in options:
        pytest.importorskip("pydantic_monty")
    async with (
        open_shop(**options) as runtime,
        runtime.open_session(wait=False) as session,
        trio.open_nursery() as nursery,
    ):
        if "workspace" in options:
            await run_in(session, "open('old', 'w').close()")
            first = f"import os; {first}"
        nursery.start_soon(answer_later)
        result = await run_in(session, f"{first}\n{REFUND}")
    assert (value_of(result), result.elapsed) == (RECEIPT, DAY)


@needs_landlock
async def test_a_file_written_while_it_waited_in_place_is_not_written_again(autojump_clock, tmp_path):
    program = """
        refund = asyncio.create_task(tools.refund(order=1, amount=2))
        await asyncio.sleep(5)
        open('log', 'a', 1).write('once\\n')
        await refund
    """
    async with open_shop(tmp_path / "a.db", workspace=tmp_path / "out") as runtime:
        async with runtime.open_session("one") as session:
            with trio.move_on_after(10):
                await run_in(session, program)
        async with runtime.open_session("one") as session:
            await answer_all(runtime)
            await session.resume()
    assert (tmp_path / "out/log").read_text() == "once\n"


@pytest.mark.slow
async def test_a_program_that_polls_while_it_waits_is_not_stored_without_end(autojump_clock):
    program = """
        await tools.echo('x' * 2**23)
        refund = asyncio.create_task(tools.refund(order=1, amount=2))
        while not refund.done():
            await asyncio.sleep(1)
    """
    for seconds, parked in [(2.5, 1), (40.5, 0)]:
        async with open_shop() as runtime, trio.open_nursery() as nursery:
            async with runtime.open_session("one") as session:
                nursery.start_soon(run_in, session, program)
                await trio.sleep(seconds)
            async with runtime.open_session("one") as session:
                assert len(session.parked) == parked


async def test_closing_parks_a_program_that_waits_in_place(autojump_clock, tmp_path):
    async with open_shop(tmp_path / "a.db") as runtime, runtime.open_session("one") as session:
        with trio.move_on_after(10):
            await run_in(session, f"[await tools.add(1, 2), {REFUND}]")
    async with open_shop(tmp_path / "a.db") as runtime, runtime.open_session("one") as session:
        assert value_of(await resume(runtime, session)) == [3, RECEIPT]


@needs_landlock
async def test_no_question_is_stored_where_a_program_could_answer_it(tmp_path):
    for workspace in (tmp_path, lambda session: tmp_path):
        async with (
            open_shop(tmp_path / "a.db", workspace=workspace) as runtime,
            runtime.open_session() as session,
        ):
            assert "could write the journal's file" in (await run_in(session, REFUND)).text
            assert await runtime.questions() == []


@needs_landlock
async def test_a_picture_that_it_showed_comes_once():
    program = f"from PIL import Image\nImage.new('L', (4, 4)).show()\n{REFUND}"
    async with open_shop(packages=["PIL"]) as runtime, runtime.open_session(wait=False) as session:
        assert (await run_in(session, program)).status == "waiting"
        result = await resume(runtime, session)
    assert (value_of(result), len(result.images)) == (RECEIPT, 1)


@needs_landlock
async def test_one_that_gets_no_sandbox_on_resuming_does_not_claim_that_nothing_ran(tmp_path):
    (tmp_path / "data").touch()
    async with (
        open_shop(read_only=[tmp_path / "data"]) as runtime,
        runtime.open_session(wait=False) as session,
    ):
        await run_in(session, f"await tools.add(1, 2)\n{REFUND}")
        (tmp_path / "data").unlink()
        result = await resume(runtime, session)
    assert (result.status, result.started, outcomes(result)[0]) == ("interrupted", True, ("add", "ok"))
    assert "Nothing ran" not in result.text


async def test_an_extension_can_be_what_waits():
    async def ask_first(call, ctx):
        if call.name == "publish":
            await ctx.ask({"amount": 0})

    async def publish(text: str) -> str:
        return text.upper()

    async with (
        open_shop(extensions=[publish]) as runtime,
        runtime.open_session(wait=False, before=ask_first) as session,
    ):
        assert (await run_in(session, "await publish('news')")).status == "waiting"
        assert value_of(await resume(runtime, session)) == "NEWS"


async def test_no_program_can_predict_the_random_bytes_of_another():
    program = "import os, random, uuid\n[random.random(), uuid.uuid4(), os.urandom(9), os.urandom(9)]"
    async with open_shop() as runtime, runtime.open_session() as session:
        draws = [draw for _ in range(5) for draw in value_of(await run_in(session, program))]
    assert len(set(draws)) == 20


async def test_a_kept_seed_is_not_replaced():
    async with open_shop(keep_state=True) as runtime, runtime.open_session() as session:
        await run_in(session, "import random\nrandom.seed(1)")
        assert value_of(await run_in(session, "random.random() == random.Random(1).random()")) is True
