"""The runtime under an asyncio host."""

import asyncio
import contextvars
import functools
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import asynccontextmanager
from subprocess import PIPE

import anyio
import pytest
import trio

import trio_tools
from tests.aio.hosting import HANG, Sleeper, on_each_loop, session_of
from tests.support.processes import linux_only
from tests.support.waiting import block_until
from trio_tools import Agent, Call, CodeMode, Context, Denied, Shell, Subagents, aio
from trio_tools.agent import OpenAIChatModel, read_conversation
from trio_tools.journal import Journal
from trio_tools.testing import ScriptedModel


async def echo(text: str = "hi") -> str:
    return await asyncio.sleep(0.001, text)


class Hang:
    """A tool that waits for ever, and takes a moment to clean up."""

    __name__ = "hang"

    def __init__(self):
        self.running, self.cleaned_up = asyncio.Event(), False

    async def __call__(self) -> None:
        self.running.set()
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.05)
            self.cleaned_up = True


@on_each_loop
async def test_it_has_every_member_of_the_trio_classes():
    async with aio.open_runtime() as runtime, runtime.open_session() as session, session.turn() as turn:
        for ours in (runtime, session, turn):
            members = [name for name in dir(ours._target) if not name.startswith("_")]
            assert [name for name in members if not hasattr(ours, name)] == []


@on_each_loop
async def test_the_hosts_code_runs_on_its_loop_with_its_context():
    user, seen = contextvars.ContextVar("user"), []

    def see(what):
        seen.append((what, asyncio.get_running_loop(), user.get()))

    @asynccontextmanager
    async def toolset():
        async def work(ctx: Context) -> None:
            see("tool")
            assert ctx.session == session

        see("enter")
        yield [work]
        see("exit")

    async def before(call, ctx):
        see("before")
        with ctx.paused():
            await asyncio.sleep(0.001)

    async def after(result, ctx):
        see("after")

    user.set("ann")
    async with (
        aio.open_runtime([toolset()], before=before, on_event=lambda event: see(event.kind)) as runtime,
        runtime.open_session(after=[after]) as session,
    ):
        assert (await session.call("work")).ok
        assert runtime.statistics().sessions == 1
    steps = ["enter", "queued", "before", "paused", "resumed", "started", "tool", "after", "finished", "exit"]
    assert seen == [(step, asyncio.get_running_loop(), "ann") for step in steps]


@on_each_loop
async def test_results_are_the_same():
    def blocking() -> bool:
        return threading.current_thread() is threading.main_thread()

    async def refuse(call, ctx):
        if call.arguments.get("text") == "secret":
            raise Denied("no")

    async with session_of(echo, blocking, Hang(), before=refuse) as session:
        calls = [
            Call("a", "echo", '{"text": "x"}'),
            Call("b", "blocking"),
            Call("c", "hang", timeout=1),
            Call("d", "echo", {"text": "secret"}),
            Call("e", "ehco"),
        ]
        results = await session.run(calls)
        with pytest.raises(ValueError, match="timeout"):
            await session.call("echo", timeout=0)
    assert [result.status for result in results] == ["ok", "ok", "timeout", "denied", "failed"]
    assert [result.value for result in results[:2]] == ["x", False]
    with pytest.raises(trio.ClosedResourceError):
        await session.call("echo")
    session.interrupt()
    await session.aclose()


@on_each_loop
@pytest.mark.parametrize("how", ["once", "again and again", "anyio"])
async def test_cancelling_the_task_tears_the_call_down_first(how):
    hang, scope = Hang(), anyio.CancelScope()

    async def caller():
        with scope:
            await session.call("hang")

    async with session_of(hang, echo) as session:
        task = asyncio.create_task(caller())
        await hang.running.wait()
        (scope if how == "anyio" else task).cancel()
        while not task.done():
            await asyncio.sleep(0.001)
            if how == "again and again":
                task.cancel()
        assert hang.cleaned_up
        assert scope.cancelled_caught if how == "anyio" else task.cancelled()
        assert (await session.call("echo")).ok


@pytest.mark.slow
@on_each_loop
async def test_cancelling_the_host_at_any_moment_leaves_nothing():
    open_toolsets = []

    @asynccontextmanager
    async def toolset():
        open_toolsets.append(1)
        try:
            yield []
        finally:
            open_toolsets.pop()

    async def host():
        async with (
            aio.open_runtime([echo, toolset()]) as runtime,
            runtime.open_session(tools=[toolset()]) as session,
            session.turn(),
        ):
            await session.call("echo")

    for step in range(100):
        task = asyncio.create_task(host())
        await asyncio.sleep(0)
        until = time.perf_counter() + step / 10_000
        while time.perf_counter() < until:  # noqa: ASYNC110
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() or task.exception() is None
        assert not open_toolsets


@on_each_loop
async def test_an_interrupt_returns_results_and_then_ends_the_turn():
    hang, reached = Hang(), []

    async def press_escape():
        await hang.running.wait()
        session.interrupt()

    async with session_of(hang, echo) as session:
        pressing = asyncio.create_task(press_escape())
        async with session.turn() as turn:
            await session.call("echo")
            reached.append((await session.call("hang")).status)
            await session.call("echo")
            reached.append("too far")
        await pressing
        assert (reached, turn.interrupted, hang.cleaned_up) == (["interrupted"], True, True)
        assert [result.status for result in turn.results] == ["ok", "interrupted"]
        assert (await session.call("echo")).ok


@on_each_loop
async def test_an_interrupt_cancels_the_turns_other_waits():
    hang = Hang()
    async with session_of(hang) as session:
        async with session.turn() as turn:
            running = turn.start(Call("c1", "hang"))
            await hang.running.wait()
            threading.Thread(target=session.interrupt).start()
            await asyncio.Event().wait()
        assert (running.result.status, hang.cleaned_up) == ("interrupted", True)
        await asyncio.sleep(0.01)  # no cancellation is left over


@on_each_loop
async def test_an_interrupt_reaches_the_calls_before_it_and_no_later_one():
    async with session_of(Hang(), echo) as session:
        for _ in range(20):
            task = asyncio.create_task(session.call("hang"))
            await asyncio.sleep(0)
            session.interrupt()
            assert (await session.call("echo")).ok
            assert (await task).status == "interrupted"


@on_each_loop
async def test_a_turn_lets_other_cancellations_and_errors_through():
    hang = Hang()

    async def converse():
        async with session.turn():
            await session.call("hang")

    async with session_of(hang, echo) as session:
        task = asyncio.create_task(converse())
        await hang.running.wait()
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()
        async with session.turn() as turn:
            turn.start(Call("c1", "echo"))
            assert [result.value for result in await turn.wait()] == ["hi"]
            with pytest.raises(RuntimeError, match="already in a turn"):
                await converse()
        with pytest.raises(TypeError, match="async with"), session.turn():
            pass


@pytest.mark.slow
@linux_only
@on_each_loop
async def test_a_deadline_holds_while_the_hosts_loop_is_blocked(tmp_path):
    sleeper = Sleeper(tmp_path)
    async with session_of(Shell(cwd=tmp_path, confine=False)) as session:
        task = asyncio.create_task(session.call("shell", {"command": HANG}, timeout=3))
        await sleeper.started()
        block_until(sleeper.is_gone)
        assert (await task).status == "timeout"


@linux_only
@on_each_loop
async def test_functions_inside_our_toolsets_run_on_the_loop():
    async def shout(text: str) -> str:
        return (await echo(text)).upper()

    async with session_of(CodeMode([echo], extensions=[shout])) as session:
        result = await session.call("execute", {"code": "await shout(await tools.echo('a'))"})
    assert result.unwrap() == "A"


@on_each_loop
async def test_several_runtimes_may_close_in_any_order():
    loop, made = asyncio.get_running_loop(), []

    def factory(loop, coroutine, **options):
        made.append(coroutine)
        return asyncio.Task(coroutine, loop=loop, **options)

    loop.set_task_factory(factory)
    first, second = session_of(echo), session_of(echo)
    one, two = await first.__aenter__(), await second.__aenter__()
    assert (await one.call("echo")).ok
    await first.__aexit__(None, None, None)
    assert (await two.call("echo")).ok
    await second.__aexit__(None, None, None)
    assert (loop.get_task_factory(), len(made)) == (factory, 2)


@on_each_loop
async def test_a_listeners_task_is_the_hosts_and_its_error_is_logged(caplog):
    tasks = []

    def listener(event):
        if event.kind == "output":
            tasks.append(asyncio.create_task(asyncio.sleep(0.1, "sent")))
            raise LookupError

    async def talk(ctx: Context) -> None:
        ctx.write("hello")
        await asyncio.sleep(0.01)

    async with session_of(talk, on_event=listener) as session:
        result = await session.call("talk")
    assert (result.ok, result.still_running, await tasks[0]) == (True, False, "sent")
    assert "LookupError" in caplog.text


@on_each_loop
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": echo}, "list of tools"),
        ({"tools": [Shell]}, "is a class"),
        ({"tools": [3]}, "3"),
        ({"on_event": echo}, "sync function"),
        ({"before": "approve"}, "function"),
        ({"timeout": 3}, "timeout"),
    ],
)
async def test_a_bad_option_is_raised_as_itself(options, message):
    with pytest.raises(TypeError, match=message):
        async with aio.open_runtime(**options):
            pass


@on_each_loop
async def test_the_trio_functions_name_these():
    with pytest.raises(RuntimeError, match=r"trio_tools\.aio\.open_runtime"):
        async with trio_tools.open_runtime():
            pass
    async with session_of() as session:
        with pytest.raises(RuntimeError, match=r"trio_tools\.aio\.run_agent"):
            await trio_tools.run_agent(session, ScriptedModel(["hi"]), "hello")


async def test_under_trio_it_names_the_trio_one():
    with pytest.raises(RuntimeError, match=r"use trio_tools\.open_runtime"):
        async with aio.open_runtime():
            pass


@on_each_loop
async def test_run_agent_with_sub_agents_and_a_journal(tmp_path):
    async def answer(request):
        return await asyncio.sleep(0.001, f"Heard {request.messages[-1]['content']}")

    async def between_steps(step):
        assert (await step.session.call("task", "nonsense")).status == "failed"
        loops.add(asyncio.get_running_loop())

    loops, texts = set(), []
    helper = Agent("helper", ScriptedModel([Call("c2", "echo"), answer]), tools=[echo])
    model = ScriptedModel([Call("c1", "task", {"agent": "helper", "prompt": "go"}), answer])
    for prompt in ("hello", None):  # the second runtime finds the answer in the journal
        async with (
            aio.open_runtime([Subagents([helper])], journal=Journal(tmp_path / "db")) as runtime,
            runtime.open_session("ticket") as session,
        ):
            result = await aio.run_agent(
                session,
                model,
                prompt,
                on_text=lambda text: texts.append((text, asyncio.get_running_loop())),
                between_steps=between_steps,
            )
            await session.log.flush()
            assert result.unwrap().startswith("Heard Heard hi")
            assert session.log.messages
            assert read_conversation(session) == result.messages
    assert texts == [(result.text, *loops)]


@on_each_loop
async def test_run_agent_is_interrupted_or_cancelled_in_the_models_request():
    async with session_of() as session:
        for how in ("interrupt", "cancel"):
            hang = Hang()
            model = ScriptedModel(lambda request, hang=hang: hang())
            task = asyncio.create_task(aio.run_agent(session, model, "hello"))
            await hang.running.wait()
            session.interrupt() if how == "interrupt" else task.cancel()
            await asyncio.wait([task])
            assert hang.cleaned_up
            assert task.cancelled() if how == "cancel" else task.result().status == "interrupted"


@on_each_loop
async def test_an_sdk_client_stays_on_the_hosts_loop():
    openai, web = pytest.importorskip("openai"), pytest.importorskip("aiohttp.web")

    async def reply(request):
        chunk = '{"choices": [{"index": 0, "delta": {"content": "Hello"}, "finish_reason": "stop"}]}'
        return web.Response(text=f"data: {chunk}\n\ndata: [DONE]\n\n", content_type="text/event-stream")

    runner = web.ServerRunner(web.Server(reply))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    async with openai.AsyncOpenAI(base_url=url, api_key="none") as client, session_of() as session:
        await client.get("/", cast_to=str)  # opens the pooled connection on this loop
        result = await aio.run_agent(session, OpenAIChatModel(client, "model"), "Hi")
    await runner.cleanup()
    assert result.unwrap() == "Hello"


@on_each_loop
async def test_in_the_lifespan_of_a_fastapi_server():
    fastapi, uvicorn, aiohttp = map(pytest.importorskip, ["fastapi", "uvicorn", "aiohttp"])

    @asynccontextmanager
    async def lifespan(app):
        async with aio.open_runtime([echo, Hang()]) as app.state.runtime:
            yield

    app = fastapi.FastAPI(lifespan=lifespan)

    @app.get("/{name}")
    async def call(name: str):
        async with app.state.runtime.open_session() as session:
            return (await session.call(name, timeout=1 if name == "hang" else None)).status

    async def get(name):
        async with client.get(f"http://127.0.0.1:{port}/{name}") as response:
            return await response.json()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
        serving = asyncio.create_task(server.serve([listener]))
        async with aiohttp.ClientSession() as client:
            assert await asyncio.gather(*map(get, ["hang", *["echo"] * 20])) == ["timeout", *["ok"] * 20]
        server.should_exit = True
        await serving


CTRL_C = """
import asyncio, sys
from trio_tools import Shell, aio

async def main():
    async with aio.open_runtime([Shell(confine=False)]) as runtime, runtime.open_session() as session:
        await session.call("shell", {"command": sys.argv[1]})

asyncio.run(main())
"""


@linux_only
def test_ctrl_c_closes_the_runtime_in_good_order(tmp_path):
    sleeper = Sleeper(tmp_path)
    start = functools.partial(subprocess.Popen, cwd=tmp_path, stderr=subprocess.PIPE, text=True)
    with start([sys.executable, "-c", CTRL_C, HANG]) as host:
        try:
            asyncio.run(sleeper.started())
            host.send_signal(signal.SIGINT)
            errors = host.communicate(timeout=60)[1]
        finally:
            host.kill()
    assert errors.endswith("KeyboardInterrupt\n")
    assert sleeper.is_gone()


CLOSED_LOOP = """
import asyncio, contextlib, os, sys, threading
from trio_tools import Shell, aio

@contextlib.asynccontextmanager
async def toolset():
    async def hang() -> None:
        running.set()
        await asyncio.Event().wait()

    yield [hang]

async def start():
    runtime = await opening.__aenter__()
    session = await runtime.start_session()
    calls = session.call("hang"), session.call("shell", {"command": sys.argv[2]})
    tasks = [asyncio.create_task(call) for call in calls]
    await running.wait()
    while not os.path.exists("pid"):
        await asyncio.sleep(0.01)
    return tasks

running = asyncio.Event()
opening = aio.open_runtime([toolset(), Shell(confine=False)])
loop = __import__(sys.argv[1]).new_event_loop()
tasks = loop.run_until_complete(start())
loop.close()
for thread in threading.enumerate():
    if "trio_tools" in thread.name:
        thread.join(30)
print([thread.name for thread in threading.enumerate() if "trio_tools" in thread.name], flush=True)
sys.stdin.read()
"""


@linux_only
@pytest.mark.parametrize("library", ["asyncio", pytest.param("uvloop", marks=pytest.mark.slow)])
def test_closing_the_loop_closes_a_runtime_that_is_still_open(library, tmp_path):
    command = [sys.executable, "-c", CLOSED_LOOP, library, HANG]
    with subprocess.Popen(command, cwd=tmp_path, stdin=PIPE, stdout=PIPE, text=True) as host:
        assert host.stdout.readline() == "[]\n"
        assert Sleeper(tmp_path).is_gone()
