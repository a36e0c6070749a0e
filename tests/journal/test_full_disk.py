"""A journal that the kernel will not let grow. The limit is per process, so each case runs in its own."""

import os
import resource
from contextlib import contextmanager

import pytest

from tests.journal.helpers import add, journalled, stored_calls
from trio_tools import open_runtime
from trio_tools.agent import run_agent
from trio_tools.journal import Journal, JournalError, SessionInUseError
from trio_tools.testing.scripted import ScriptedModel


@contextmanager
def files_limited_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


async def no_tool_runs_unrecorded(path):
    ran = []

    async def mark(n: int) -> None:
        ran.append(n)

    async with journalled(path, mark) as session:
        with files_limited_to(200_000):
            results = [await session.call("mark", {"n": n}) for n in range(60)]
            stored = [call.arguments["n"] for call in stored_calls(path) if call.started]
            assert 0 < len(ran) < 50
            assert ran == stored
            for refused in results[len(ran) :]:
                assert (refused.status, refused.started, refused.error.kind) == ("failed", False, "journal")
                assert str(path) in str(refused.exception)
        assert (await session.call("mark", {"n": 60})).ok
    # Once there is room, what could not be written is written after all.
    assert [call.result.started for call in stored_calls(path)] == [n in ran for n in range(61)]


async def a_result_that_does_not_fit_is_delivered_with_a_warning(path):
    async def large() -> str:
        return "x" * 1_000_000

    with files_limited_to(200_000), pytest.raises(JournalError, match="cannot be used"):
        async with journalled(path, large) as session:
            result = await session.call("large")
    assert (result.ok, len(result.value)) == (True, 1_000_000)
    assert "could not be written to the journal" in result.text
    async with journalled(path) as session:
        assert "outcome is unknown" in session.log.recovered[0].text


async def other_sessions_go_on(path):
    async def large() -> str:
        return "x" * 2_000_000

    async with (
        open_runtime([add, large], journal=Journal(path)) as runtime,
        runtime.open_session() as session,
    ):
        with files_limited_to(1_000_000):
            assert (await session.call("large")).warnings
            async with runtime.open_session("s") as other:
                result = await other.call("add", {"a": 1, "b": 2})
            assert stored_calls(path)[0].result == result


async def the_model_is_not_asked(path):
    model = ScriptedModel(["Hello."])
    async with journalled(path) as session:
        with files_limited_to(0):
            run = await run_agent(session, model, "Hi.")
        assert (run.status, model.requests) == ("failed", [])
        assert (await run_agent(session, model)).unwrap() == "Hello."


async def a_session_with_unwritten_records_stays_held(path):
    async with Journal(path) as journal, Journal(path) as other:
        held = journal.open_session("s")
        log = await held.__aenter__()
        with files_limited_to(0):
            log.add_message({"n": 1})
            await held.__aexit__(None, None, None)
            with pytest.raises(SessionInUseError):
                async with other.open_session("s"):
                    pass
        async with journal.open_session("s") as log:
            assert list(log.messages) == [{"n": 1}]


async def a_journal_that_could_not_be_created_can_be_later(path):
    for size in (0, 1000, 5000, 33_000):
        with files_limited_to(size), pytest.raises(JournalError, match="cannot be used"):
            async with journalled(path):
                pass
    async with journalled(path) as session:
        assert (await session.call("add", {"a": 1, "b": 2})).ok
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize(
    "case",
    [
        no_tool_runs_unrecorded,
        a_result_that_does_not_fit_is_delivered_with_a_warning,
        other_sessions_go_on,
        the_model_is_not_asked,
        a_session_with_unwritten_records_stays_held,
        a_journal_that_could_not_be_created_can_be_later,
    ],
)
def test_when_the_disk_is_full(case, tmp_path, hosts):
    assert hosts.wait(hosts.start("on_a_full_disk", tmp_path, tmp_path / "j.db", case.__name__)) == 0
