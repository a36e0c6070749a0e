import functools
import importlib.util
import os
import sys
import time

import pytest
import trio
import trio.lowlevel

from tests.processes import functions
from tests.support.processes import ROOT, is_alive, linux_only, running_in
from tests.support.waiting import until
from trio_tools import Call, Timeouts, open_runtime, tool
from trio_tools.processes import isolation
from trio_tools.testing import assert_no_leaks, open_test_session


def isolated(fn, **options):
    return tool(fn, isolation="process", **options)


async def test_values_cross_both_ways_and_the_worker_is_reused():
    tools = map(isolated, (functions.pid, functions.mirror, functions.repeat))
    async with assert_no_leaks(), open_test_session(*tools) as session:
        first = await session.call("pid")
        mirrored = await session.call("mirror", {"point": {"x": 1, "y": 2}})
        large = await session.call("repeat", {"text": "é" * 1_000_000, "times": 3})
        assert (await session.call("pid")).value == first.value != os.getpid()
    assert (mirrored.value, mirrored.output) == (functions.Point(2, 1), "mirroring\n")
    assert large.value == "é" * 3_000_000


async def test_partials_and_methods_run_in_the_hosts_directory_with_no_secrets_or_input(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("API_KEY", "secret")
    twice = functools.partial(functions.repeat, times=2)
    tools = map(isolated, (twice, functions.Scale(3).apply, functions.surroundings))
    async with assert_no_leaks(), open_test_session(*tools, worker_env={"MINE": "1"}) as session:
        assert (await session.call("repeat", {"text": "ab"})).unwrap() == "abab"
        assert (await session.call("apply", {"n": 2})).unwrap() == 6
        monkeypatch.chdir(tmp_path)
        assert (await session.call("surroundings")).value == [os.getcwd(), None, "1", ""]


async def test_a_decorated_async_function_and_its_tool_error():
    async with assert_no_leaks(), open_test_session(functions.decorated) as session:
        first, second = [await session.call("decorated", {"refuse": False}) for _ in range(2)]
        assert first.unwrap() == second.unwrap() != os.getpid()
        result = await session.call("decorated", {"refuse": True})
    assert (result.status, result.error.kind, result.error.message) == ("failed", "missing", "No such row.")


@pytest.mark.slow
async def test_it_is_killed_inside_c_code_with_its_children_never_early(
    tmp_path, monkeypatch, autojump_clock
):
    monkeypatch.chdir(tmp_path)
    tools = isolated(functions.hang_in_c, timeout=1), isolated(functions.nap, timeout=60, stall_after=0.05)
    async with assert_no_leaks(), open_test_session(*tools, timeouts=Timeouts(grace=3)) as session:
        assert (await session.call("nap", {"seconds": 0.2})).value == "rested"
        began = time.monotonic()
        result = await session.call("hang_in_c")
        assert time.monotonic() - began >= 1
        assert (result.status, result.still_running) == ("timeout", False)
        assert not is_alive(int(result.output))
        assert running_in(tmp_path) == []
        assert (await session.call("nap", {"seconds": 0})).ok
        await trio.sleep(3600)  # An idle worker does not hold the clock.


@pytest.mark.slow
async def test_hung_calls_do_not_hold_up_others():
    count = min((os.cpu_count() or 1) + 2, 32)
    printed = set()

    def on_event(event):
        if event.kind == "output":
            printed.add(event.call_id)

    tools = isolated(functions.hang_in_c), isolated(functions.pid)
    async with assert_no_leaks(), open_test_session(*tools, on_event=on_event) as session:
        async with session.turn() as turn:
            for index in range(count):
                turn.start(Call(str(index), "hang_in_c", {}))
            await until(lambda: len(printed) == count)
            assert (await session.call("pid")).ok
            session.interrupt()
        assert [result.status for result in turn.results] == ["interrupted"] * count + ["ok"]


@pytest.mark.parametrize("what", ["thread", "orphan"])
@pytest.mark.slow
async def test_what_a_function_leaves_running_is_stopped(what, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with assert_no_leaks(), open_test_session(isolated(functions.leave)) as session:
        result = await session.call("leave", {"what": what})
        assert not is_alive(result.unwrap())
        assert running_in(tmp_path) == []
    assert "they were stopped" in result.text


@pytest.mark.slow
async def test_it_is_also_stopped_if_the_call_is_interrupted_as_the_reply_arrives(tmp_path, monkeypatch):
    receive = isolation._Worker._receive

    async def receive_and_interrupt(worker):
        response = await receive(worker)
        if response.left_running:
            session.interrupt()
        return response

    monkeypatch.setattr(isolation._Worker, "_receive", receive_and_interrupt)
    monkeypatch.chdir(tmp_path)
    async with open_test_session(isolated(functions.leave), timeouts=Timeouts(grace=30)) as session:
        result = await session.call("leave", {"what": "orphan"})
        assert (result.status, result.still_running) == ("interrupted", False)
        assert running_in(tmp_path) == []


async def test_exceptions_arrive_as_themselves_with_the_workers_traceback():
    async with assert_no_leaks(), open_test_session(isolated(functions.misbehave)) as session:
        custom, locked, local, exited, interrupted = [
            await session.call("misbehave", {"how": how})
            for how in ("custom", "locked", "local", "exit", "interrupt")
        ]
    assert (str(custom.exception), custom.exception.status) == ("404 from /a", 404)
    assert "in misbehave" in str(custom.exception.__cause__)
    assert "/a" not in custom.text
    assert (type(locked.exception), locked.exception.status) == (functions.HttpError, 500)
    assert type(local.exception) is KeyError
    assert exited.exception.code == 3
    assert interrupted.status == "failed"


@pytest.mark.parametrize(
    ("how", "said"),
    [("die", "exited with code 7"), ("signal", "killed by SIGKILL"), ("lock", "could not be sent back")],
)
@pytest.mark.slow
async def test_a_lost_value_is_explained_and_the_next_call_works(how, said):
    tools = isolated(functions.misbehave), isolated(functions.pid)
    async with assert_no_leaks(), open_test_session(*tools) as session:
        result = await session.call("misbehave", {"how": how})
        assert (await session.call("pid")).ok
    assert result.status == "failed"
    assert said in result.text


async def test_a_function_that_cannot_be_imported_is_refused_at_set_up():
    def local() -> None: ...

    with pytest.raises(TypeError, match=r"top level of a module.*local"):
        async with open_test_session(isolated(local)):
            pass


def load(path, source, monkeypatch):
    """Import a file that is not on `sys.path`. `in_worker` tells its two importers apart."""
    path.write_text(
        f"import os, time\nin_worker = os.getpid() != {os.getpid()}\n{source}\ndef work(): return 1"
    )
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, path.stem, module)
    spec.loader.exec_module(module)
    return module.work


@pytest.mark.slow
async def test_imports_slower_than_the_deadline_do_not_starve_a_tool(tmp_path, monkeypatch):
    gate, log = tmp_path / "gate", tmp_path / "log"
    source = f"""if in_worker:
        with open({str(log)!r}, "a") as log: log.write("x")
        while not os.path.exists({str(gate)!r}): time.sleep(0.01)"""
    work = load(tmp_path / "slow.py", source, monkeypatch)
    async with assert_no_leaks(), open_test_session(isolated(work)) as session:
        result = await session.call("work", timeout=0.2)
        assert (result.status, result.started) == ("timeout", False)
        assert "waiting for a worker process" in result.text
        gate.touch()
        assert (await session.call("work")).value == 1
    assert log.read_text() == "x"


async def test_an_import_that_fails_in_the_worker_fails_the_call(tmp_path, monkeypatch):
    work = load(tmp_path / "broken.py", "if in_worker: {}['API_KEY']", monkeypatch)
    async with assert_no_leaks(), open_test_session(isolated(work)) as session:
        result = await session.call("work")
    assert "could not import the function or its arguments (KeyError)" in result.text


@pytest.mark.slow
async def test_an_idle_worker_flushes_its_files_when_the_runtime_closes(tmp_path, monkeypatch):
    log = tmp_path / "log"
    work = load(
        tmp_path / "logs.py", f"if in_worker: log = open({str(log)!r}, 'w'); log.write('kept')", monkeypatch
    )
    async with assert_no_leaks(), open_test_session(isolated(work), timeouts=Timeouts(grace=30)) as session:
        assert (await session.call("work")).ok
    assert log.read_text() == "kept"


@pytest.mark.parametrize("how", ["buffer", "replace", "close"])
@pytest.mark.slow
async def test_what_one_call_does_to_stdout_does_not_reach_the_next(how):
    async with assert_no_leaks(), open_test_session(isolated(functions.spoil_stdout)) as session:
        first = await session.call("spoil_stdout", {"how": how})
        second = await session.call("spoil_stdout", {"how": "nothing"})
    assert [(each.status, each.output, each.warnings) for each in (first, second)] == [
        ("ok", f"{how}\n", ()),
        ("ok", "nothing\n", ()),
    ]


SCRIPT = """
import dataclasses, trio
from trio_tools import open_runtime, tool

@dataclasses.dataclass
class Box:
    n: int

@tool(isolation="process")
def grow(box: Box) -> Box:
    return Box(box.n + 1)

async def main():
    async with open_runtime([grow]) as runtime, runtime.open_session() as session:
        print((await session.call("grow", {"box": {"n": 1}})).unwrap() == Box(2))
"""
POOLED = """
def following(n):
    return n + 1

@tool(isolation="process")
def grow(box: Box) -> Box:
    import multiprocessing
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return Box(pool.apply_async(following, [box.n]).get(30))
"""
GUARDED = 'if __name__ == "__main__":\n    trio.run(main)\n'


@pytest.mark.parametrize(
    ("ending", "arguments", "said"),
    [
        (GUARDED, ["app/script.py"], "True"),
        ("from . import sibling\n" + GUARDED, ["-m", "app.script"], "True"),
        (POOLED + GUARDED, ["app/script.py"], "True"),
        ("from . import sibling\n" + POOLED + GUARDED, ["-m", "app.script"], "True"),
        ("trio.run(main)", ["app/script.py"], "would run it again"),
        ("trio.run(main)", ["-c", "import app.script"], "starts its program when a worker imports it"),
        ("", ["-c", SCRIPT + GUARDED], "interactive session"),
    ],
    ids=[
        "script",
        "module",
        "script with a pool",
        "module with a pool",
        "unguarded script",
        "unguarded module",
        "no file",
    ],
)
@pytest.mark.slow
async def test_functions_in_a_main_script(tmp_path, ending, arguments, said):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/sibling.py").touch()
    (tmp_path / "app/script.py").write_text(SCRIPT + ending)
    async with assert_no_leaks():
        done = await trio.run_process(
            [sys.executable, *arguments],
            cwd=tmp_path,
            env={**os.environ, "PYTHONPATH": str(ROOT)},
            capture_stdout=True,
            capture_stderr=True,
            check=False,
        )
    assert said in (done.stdout if said == "True" else done.stderr).decode()


@pytest.mark.slow
async def test_a_generator_is_read_in_the_worker():
    async with open_test_session(isolated(functions.rows)) as session:
        assert (await session.call("rows", {"count": 2})).value == {"rows": [{"n": 0}, {"n": 1}]}


@pytest.mark.slow
async def test_a_session_does_not_wait_behind_all_the_calls_of_another(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 1)  # Workers then start one at a time.
    running = set()

    def on_event(event):
        if event.kind == "output":
            running.add(event.call_id)

    tools = isolated(functions.hang_in_c), isolated(functions.pid)
    async with (
        open_runtime(tools, on_event=on_event) as runtime,
        runtime.open_session() as greedy,
        runtime.open_session() as modest,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(greedy.run, [Call(str(n), "hang_in_c", {}) for n in range(30)])
        await until(lambda: running)
        assert (await modest.call("pid")).ok
        assert len(running) <= 3
        greedy.interrupt()


@linux_only
@pytest.mark.slow
async def test_a_reused_worker_has_the_hosts_present_umask():
    async with open_test_session(isolated(functions.umask)) as session:
        for mask in (0o022, 0o077):
            before = os.umask(mask)
            try:
                assert (await session.call("umask")).value == mask
            finally:
                os.umask(before)
