"""Which tools a program reaches, what the model is offered, and set-up errors."""

import os
import sys
from contextlib import asynccontextmanager
from importlib.util import find_spec

import pytest
import trio

from tests.codemode.harness import add, echo, open_programs, run_in, run_once, slow, value_of, worker_of
from tests.support.processes import is_alive
from tests.support.waiting import until
from trio_tools import Context, Timeouts, open_runtime
from trio_tools.codemode import CodeMode
from trio_tools.testing import assert_no_leaks, open_test_session
from trio_tools.tools import ToolList, tool


def offered(session):
    return {each.name: each for each in session.tools}


async def test_by_default_every_other_tool_is_wrapped_and_hidden():
    async with open_test_session(add, CodeMode(max_calls=7, timeout=9)) as session:
        (execute,) = session.tools
    assert (execute.name, list(execute.input_schema["properties"])) == ("execute", ["code"])
    for fact in ("add(a: int, b: int) -> int", "7 tool calls", "9 s in all", "ToolError", "wait or poll"):
        assert fact in execute.description
    async with open_test_session(add, CodeMode(hide=False)) as session:
        assert list(offered(session)) == ["add", "execute"]


async def test_tools_may_be_functions_toolsets_names_and_patterns():
    live = ToolList([tool(echo, name="live.one")])

    @asynccontextmanager
    async def toolset():
        yield live

    registered = [slow, echo, tool(echo, name="web.get")]
    async with open_test_session(*registered, CodeMode([add, toolset(), "echo", "web.*"])) as session:
        assert list(offered(session)) == ["slow", "execute"]
        assert value_of(await run_in(session, "dir(tools)")) == ["add", "echo", "live", "web"]
        live.replace([tool(echo, name="live.two")])
        assert "two" in offered(session)["execute"].description
        assert value_of(await run_in(session, "await tools.live.two(5)")) == 5


async def test_a_name_that_matches_nothing_is_logged_once(caplog):
    async with open_runtime([add, echo, CodeMode(["add", "ecko", "later.*"])]) as runtime:
        for extra in ([], [slow]):
            async with runtime.open_session(tools=extra) as session:
                assert value_of(await run_in(session, "dir(tools)")) == ["add"]
    (message,) = caplog.messages
    assert "'ecko'" in message
    assert "Did you mean 'echo'?" in message


async def test_each_session_reaches_only_its_own_tools():
    async with (
        open_runtime([add, echo, CodeMode()]) as runtime,
        runtime.open_session(allow=["execute", "echo"]) as narrow,
        runtime.open_session(tools=[slow]) as wide,
    ):
        assert value_of(await run_in(wide, "dir(tools)")) == ["add", "echo", "slow"]
        assert "add" not in offered(narrow)["execute"].description.split("```")[1]
        for name in ("tools.add", "tools.slow", "add", "execute"):
            result = await run_in(narrow, f"await type(tools)(tools._Node__toolbox, {name!r})(1, 2)")
            assert (result.error.kind, result.calls) == ("unknown_tool", ())


async def test_search_tools_is_not_counted_as_a_call():
    found = value_of(await run_once("await search_tools('add numbers', limit=1)", max_calls=0))
    assert [each["name"] for each in found["tools"]] == ["tools.add"]


async def test_searches_have_a_limit_of_their_own():
    result = await run_once("while True: await search_tools('add')")
    assert (result.error.kind, len(result.calls)) == ("call_limit", 1000)


async def test_a_function_may_be_both_registered_and_given():
    async with open_test_session(add, echo, CodeMode([add])) as session:
        assert list(offered(session)) == ["echo", "execute"]
        assert value_of(await run_in(session, "await tools.add(1, 2)")) == 3


async def test_extensions_are_globals_under_hooks_and_deadlines(autojump_clock):
    seen = []

    async def note(call, ctx):
        seen.append(call.name)

    async def whoami(ctx: Context) -> str:
        return ctx.deps

    options = {"before": [note], "timeouts": Timeouts(tool=10), "deps": "me"}
    extensions = {"whoami": whoami, "nap": slow}
    async with open_programs(
        extensions=extensions, max_calls=0, stall_after=1, session_options=options
    ) as run:
        program = (
            "try: await nap(99)\nexcept ToolTimeoutError: return [await whoami(), await nap(5), dir(tools)]"
        )
        result = await run(program)
        assert value_of(result) == ["me", "slept 5", ["add", "echo", "fail", "slow"]]
        assert (result.elapsed, seen) == (15, ["execute", "nap", "whoami", "nap"])
        assert "def nap(" in offered(run.session)["execute"].description
        assert (await run.session.call("nap")).error.kind == "unknown_tool"


async def test_one_instance_serves_several_runtimes_at_once():
    shared = CodeMode()
    async with open_test_session(add, shared) as first, open_test_session(echo, shared) as second:
        assert [value_of(await run_in(each, "dir(tools)")) for each in (first, second)] == [["add"], ["echo"]]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"tools": "add"}, "tools"),
        ({"timeout": "5"}, "timeout"),
        ({"compute_time": -1}, "compute_time"),
        ({"memory": 512}, "memory"),
        ({"max_calls": True}, "max_calls"),
        ({"max_workers": 0}, "max_workers"),
        ({"extensions": {"tools": add}}, "extension"),
        ({"extensions": [tool(add, name="a.b")]}, "extension"),
        ({"description_tokens": 10}, "budget"),
        ({"engine": "v8"}, "engine"),
    ],
)
def test_a_bad_option_is_named(options, named):
    with pytest.raises((TypeError, ValueError), match=named):
        CodeMode(**options)


def test_off_linux_the_default_engine_names_the_other(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(RuntimeError, match='engine="monty"'):
        CodeMode()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (('find_library("seccomp")', 'find_library("no-such-library")'), "libseccomp2"),
        (("_libseccomp.seccomp_export_bpf(self._filter, file.fileno())", "0"), "could not be confined"),
    ],
)
async def test_no_program_runs_unconfined(change, reason, tmp_path, monkeypatch, caplog):
    monkeypatch.delitem(sys.modules, "pyseccomp", raising=False)  # or `find_spec` would not search
    source = await trio.Path(find_spec("pyseccomp").origin).read_text()
    assert change[0] in source
    (tmp_path / "pyseccomp.py").write_text(source.replace(*change))
    async with open_programs(keep_state=True, max_workers=1) as run:
        worker = await worker_of(run)
        monkeypatch.syspath_prepend(tmp_path)
        worker.parent().kill()
        await until(lambda: not is_alive(worker))
        result = await run(f"open({str(tmp_path / 'marker')!r}, 'w')")
    async with assert_no_leaks():
        with pytest.raises(RuntimeError, match=reason):
            async with open_runtime([CodeMode()]):
                pytest.fail("it opened")
    assert (result.status, result.error.kind) == ("failed", "sandbox_unavailable")
    assert reason in result.error.message
    assert reason in caplog.text
    assert "marker" not in os.listdir(tmp_path)
