"""Questions and parked calls as the journal stores them, driven through `SessionLog` as a runtime does."""

import math
import time

import pytest
import trio

from tests.journal.helpers import Calls, opened, stored_calls, walk
from trio_tools.journal import Journal, JournalError, read_journal
from trio_tools.results import AnswerError, ParkedCall
from trio_tools.scopes import real_time, wall_time

DAY = 86_400


async def test_a_question_comes_back_whole_in_another_journal(place):
    odd = {"text": "a\0b\udcff", "bytes": b"\xff", "infinity": math.inf, "$bytes": "aGk="}
    async with opened(place) as calls:
        key = calls.queue("refund")
        asked = [calls.ask(key, id, content=odd, arguments=[odd]) for id in ("z", "a", "m")]
        calls.park(key, {"odd": "\0\udcff", "long": 2**70})
    async with Journal(place) as journal:
        assert await journal.questions() == asked
        await journal.answer("a", '"\\u0000\udcff"')
        assert [each.id for each in await journal.questions()] == ["z", "m"]
        async with journal.open_session("s") as log:
            assert log.parked[0].state == {"odd": "\0\udcff", "long": 2**70}
            assert [await log.read_answer(id) for id in "az"] == ['"\\u0000\\udcff"', None]


async def test_the_first_of_many_answers_wins(place):
    winners = []

    async def answer(number):
        async with Journal(place) as journal:
            for id in "abcde":
                try:
                    await journal.answer(id, str(number))
                    winners.append((id, str(number)))
                except AnswerError as error:
                    assert "answered already" in str(error)

    async with opened(place) as calls:
        for id in "abcde":
            calls.ask(calls.queue("refund"), id)
        await calls.log.flush()
        async with trio.open_nursery() as nursery:
            for number in range(4):
                nursery.start_soon(answer, number)
        assert sorted(winners) == [(id, await calls.log.read_answer(id)) for id in "abcde"]


@pytest.mark.parametrize("id", ["withdrawn", "", "\0", "\udcff"], ids=ascii)
async def test_an_unknown_question_is_refused(place, id):
    async with opened(place) as calls:
        question = calls.ask(key := calls.queue("refund"), "q")
        calls.ask(key, "withdrawn")
        calls.log.withdraw("withdrawn")
        await calls.log.flush()
        with pytest.raises(AnswerError, match="is unknown"):
            await calls.journal.answer(id, "true")
        assert await calls.journal.questions() == [question]


async def test_an_expired_question_stays_so_for_a_host_whose_clock_is_behind(place, autojump_clock):
    async def answer():
        async with Journal(place) as journal:
            with pytest.raises(AnswerError, match="has expired"):
                await journal.answer("q", "true")

    async with opened(place) as calls:
        calls.ask(calls.queue("refund"), "q", expires=wall_time() + DAY)
        await trio.sleep(DAY)
        assert await calls.log.read_answer("q") is None
        assert await calls.journal.questions() == []
        with real_time():
            await trio.to_thread.run_sync(trio.run, answer)
        assert await calls.log.read_answer("q") is None


async def test_a_wait_of_three_days_is_exact(place, autojump_clock):
    async def answer():
        await trio.sleep(3 * DAY)
        await calls.journal.answer("q", "true")

    async with opened(place) as calls, trio.open_nursery() as nursery:
        calls.ask(calls.queue("refund"), "q")
        nursery.start_soon(answer)
        for _ in range(2):  # The second time, the answer is there already.
            with trio.fail_after(4 * DAY):
                assert await calls.log.wait_for_answer("q") == "true"
            assert trio.current_time() == 3 * DAY


async def test_waiters_hear_another_journal_and_sleep_meanwhile(place):
    heard, steps = {}, []

    class Steps(trio.abc.Instrument):
        def before_task_step(self, task):
            steps.append(task)

    async def wait(id):
        heard[id] = await calls.log.wait_for_answer(id)

    async with opened(place) as calls, Journal(place) as other, trio.open_nursery() as nursery:
        for id in "abc":
            calls.ask(calls.queue("refund"), id)
            nursery.start_soon(wait, id)
        await trio.testing.wait_all_tasks_blocked()
        await calls.journal.questions()
        await trio.testing.wait_all_tasks_blocked()
        trio.lowlevel.add_instrument(instrument := Steps())
        await trio.sleep(0.3)
        trio.lowlevel.remove_instrument(instrument)
        assert steps == [trio.lowlevel.current_task()]
        for id in "cab":
            await other.answer(id, f'"{id}"')
        nursery.cancel_scope.deadline = trio.current_time() + 60
    assert heard == {id: f'"{id}"' for id in "abc"}


def park_a_program(calls):
    """It has made one call, and the next one asks."""
    program = calls.start("execute")
    calls.finish(calls.start("look", parent=program, arguments={"n": 1}), "seen")
    refund = calls.queue("refund", parent=program, arguments={"n": 2})
    calls.ask(refund, "q")
    calls.park(refund, {})
    calls.park(program, {"tape": [1]})


async def test_a_parked_tree_outlives_openings_and_goes_on_in_its_own_rows(place):
    async with opened(place) as calls:
        calls.finish(calls.start("sibling"), "done")
        park_a_program(calls)
    assert [(call.paused, call.result) for call in stored_calls(place)[1:]] == [(True, None)]
    for _ in range(2):
        async with opened(place) as calls:
            assert ([each.name for each in calls.log.recovered], calls.log.refused) == (["sibling"], [])
            (program,) = calls.log.parked
    look, refund = program.calls
    assert (program.name, program.state, program.arguments) == (
        "execute",
        {"tape": [1]},
        [{"n": 1}, {"n": 2}],
    )
    assert (look.value, type(refund), refund.name) == ("seen", ParkedCall, "refund")

    async with opened(place) as calls:
        calls.log.add_message({})
    async with opened(place) as calls:
        (program,) = calls.log.parked
        outer = calls.start("execute", resume=program)
        calls.finish(calls.start("refund", parent=outer, resume=program.calls[1]), "paid")
        calls.finish(calls.start("mail", parent=outer), "sent")
        calls.finish(outer, "all done")
    assert [call.result.value for call in walk(stored_calls(place))] == [
        "done",
        "all done",
        "seen",
        "paid",
        "sent",
    ]
    async with opened(place) as calls:
        assert (calls.log.parked, await calls.journal.questions()) == ([], [])


@pytest.mark.parametrize("fault", ["a sibling runs", "the state was dropped", "the call started"])
async def test_a_tree_goes_on_only_if_all_that_is_unfinished_has_a_state(place, fault):
    async with opened(place) as calls:
        calls.start("plain")
        park_a_program(calls)
    async with opened(place) as calls:
        (program,) = calls.log.parked
        outer = calls.start("execute", resume=program)
        if fault == "a sibling runs":
            calls.start("mail", parent=outer)
        elif fault == "the state was dropped":
            calls.log.park(outer, None)
        else:
            calls.start("refund", parent=outer, resume=program.calls[1])
    async with opened(place) as calls:
        assert (calls.log.parked, await calls.journal.questions()) == ([], [])
        plain, result = calls.log.recovered
        assert (plain.name, calls.log.refused) == ("plain", [result])
        assert (result.status, result.calls[1].started) == ("interrupted", fault == "the call started")
    async with opened(place) as calls:
        assert calls.log.refused == []


async def test_a_result_interrupts_what_is_parked_below_it_in_a_child_session(place):
    async with opened(place) as calls:
        task = calls.start("task")
        async with calls.journal.open_session("child", parent_id="s", parent_key=task) as log:
            child = Calls(calls.journal, log)
            refund = child.queue("refund", parent=task)
            child.ask(refund, "q")
            child.park(refund, {})
        calls.park(task, {})
    async with opened(place) as calls:
        with pytest.raises(JournalError, match="resume its parent, 's'"):
            async with calls.journal.open_session("child"):
                pass
        async with calls.journal.open_session("child", parent_id="s") as log:
            assert [each.name for each in log.parked] == ["refund"]
        calls.finish(calls.queue("task", resume=calls.log.parked[0]), "given up")
        await calls.log.flush()
        assert await calls.journal.questions() == []
        (task,) = stored_calls(place)
        assert (task.sessions, task.calls[0].result.status) == (("child",), "interrupted")


async def test_nothing_stays_readable_in_the_files_once_the_call_has_its_result(tmp_path):
    async def secrets_on_disk():
        # In another process, since closing one of these files would drop this one's locks.
        data = await trio.run_process(["cat", *tmp_path.iterdir()], capture_stdout=True)
        return [word for word in (b"asked!", b"answered!", b"stored!") if word in data.stdout]

    async with opened(tmp_path / "journal.db") as calls:
        key = calls.queue("refund")
        calls.ask(key, "q", content="asked!")
        for size in (10_000, 3, 2000):
            calls.log.park(key, {"tape": "stored!" * size})
            await calls.log.flush()
        await calls.journal.answer("q", '"answered!"')
        assert len(await secrets_on_disk()) == 3
        calls.finish(key, "paid")
        deadline = time.monotonic() + 60
        while await secrets_on_disk():
            assert time.monotonic() < deadline
            await trio.sleep(0.1)
    with read_journal(tmp_path / "journal.db") as view:
        assert view.calls("s")[0].result.value == "paid"
