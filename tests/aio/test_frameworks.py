"""Each framework's real agent loop, with a scripted model, on a session's tools."""

import asyncio
import base64
import importlib.util

import pytest

from tests.aio.hosting import HANG, Sleeper, on_each_loop, session_of
from tests.support.processes import linux_only
from trio_tools import Call, CodeMode, Image, Shell, Timeouts, Tool, ToolError, aio, tool

PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\1\0\0\0\1 IEND"


async def pydantic_ai(session, calls):
    """Each of these has its model make `calls`, one a step, and returns what the model was told."""
    from pydantic_ai import Agent, ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel

    from trio_tools.aio.pydantic_ai import as_toolset

    script, told = [ToolCallPart(call.name, call.arguments, call.id) for call in calls], []

    async def model(messages, info):
        for part in messages[-1].parts:
            if part.part_kind == "tool-return":
                told.append(part.model_response_str() + "".join(file.base64 for file in part.files))
        return ModelResponse([script.pop(0) if script else TextPart("done")])

    assert (await Agent(FunctionModel(model), toolsets=[as_toolset(session)]).run("go")).output == "done"
    return told


async def agents(session, calls):
    from agents import Agent, RunConfig, Runner
    from agents.testing import ScriptedModel, assistant_message, function_call

    from trio_tools.aio.openai_agents import as_tools

    script = [[function_call(call.name, call.arguments, call_id=call.id)] for call in calls]
    model = ScriptedModel([*script, [assistant_message("done")]])
    agent = Agent("test", model=model, tools=as_tools(session))
    assert (await Runner.run(agent, "go", run_config=RunConfig(tracing_disabled=True))).final_output == "done"
    return [str(item["output"]) for item in model.last_call.input if "output" in item]


async def langchain(session, calls):
    from langchain.agents import create_agent
    from langchain_core.language_models import GenericFakeChatModel
    from langchain_core.messages import AIMessage
    from langchain_core.utils.function_calling import convert_to_openai_tool

    from trio_tools.aio.langchain import as_tools

    class Model(GenericFakeChatModel):
        def bind_tools(self, tools, **options):
            assert all(convert_to_openai_tool(each)["function"]["parameters"]["type"] for each in tools)
            return self

    script = [AIMessage("", tool_calls=[{"id": c.id, "name": c.name, "args": c.arguments}]) for c in calls]
    agent = create_agent(Model(messages=iter([*script, "done"])), as_tools(session))
    messages = (await agent.ainvoke({"messages": "go"}))["messages"]
    assert messages[-1].content == "done"
    return [str(message.content) for message in messages if message.type == "tool"]


def installed(fn):
    missing = importlib.util.find_spec(fn.__name__) is None
    return pytest.param(fn, marks=pytest.mark.skipif(missing, reason=f"{fn.__name__} is not installed"))


each_framework = pytest.mark.parametrize("drive", [*map(installed, [pydantic_ai, agents, langchain])])


@pytest.fixture(autouse=True)
def quiet(monkeypatch):
    monkeypatch.setenv("PYDANTIC_AI_NO_BANNER", "1")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")


@pytest.mark.slow
@linux_only
@each_framework
@on_each_loop
async def test_it_runs_a_program_and_times_out_a_command(drive, tmp_path):
    async def double(number: int) -> int:
        return await asyncio.sleep(0.001, 2 * number)

    async def hurry(call, ctx):
        return Call(call.id, call.name, call.arguments, timeout=2) if call.name == "shell" else None

    calls = [
        Call("c1", "execute", {"code": "sum([await tools.double(n) for n in range(7)])"}),
        Call("c2", "shell", {"command": HANG}),
    ]
    results = []
    async with session_of(
        CodeMode([double]),
        Shell(cwd=tmp_path, confine=False),
        before=hurry,
        on_event=lambda e: results.append(e.result),
    ) as session:
        program, command = await drive(session, calls)
        assert Sleeper(tmp_path).is_gone()
    assert program == "42"
    assert "timed out" in command
    assert (results[-1].id, results[-1].status) == ("c2", "timeout")


@pytest.mark.slow
@linux_only
@each_framework
@pytest.mark.parametrize("how", ["cancel", "interrupt"])
@on_each_loop
async def test_it_is_stopped_with_nothing_left(drive, how, tmp_path):
    async def converse():
        async with session.turn():
            return await drive(session, [Call("c1", "shell", {"command": HANG})] * 2)

    sleeper = Sleeper(tmp_path)
    async with session_of(Shell(cwd=tmp_path, confine=False)) as session:
        task = asyncio.create_task(converse())
        await sleeper.started()
        task.cancel() if how == "cancel" else session.interrupt()
        await asyncio.wait([task])
        assert task.cancelled() if how == "cancel" else task.result() is None
        assert sleeper.is_gone()


@each_framework
@on_each_loop
async def test_names_arguments_failures_and_images_cross(drive):
    @tool(name="screen.grab")
    async def grab(config: int, self: str = "") -> list:
        return [f"screen {config}{self}", Image(PNG, "image/png")]

    bad = [Call(f"b{n}", "screen_grab", {"config": "many"}) for n in range(3)]
    async with session_of(grab) as session:
        *refusals, answer = await drive(
            session, [*bad, Call("c1", "screen_grab", {"config": 1, "self": "b"})]
        )
    assert ["valid integer" in refusal for refusal in refusals] == [True] * 3
    assert "screen 1b" in answer
    assert base64.b64encode(PNG).decode() in answer


@each_framework
@on_each_loop
async def test_a_failure_is_marked_and_an_image_that_providers_refuse_is_left_out(drive):
    async def query() -> None:
        raise ToolError("0 rows")

    async def draw() -> Image:
        return Image(b"<svg/>", "image/svg+xml")

    async with session_of(query, draw) as session:
        failure, drawing = await drive(session, [Call("c1", "query", {}), Call("c2", "draw", {})])
    assert "[failed] 0 rows" in failure
    assert "(image/svg+xml, 6 bytes) was left out" in drawing
    assert base64.b64encode(b"<svg/>").decode() not in drawing


@on_each_loop
async def test_pydantic_ai_lets_a_free_form_parameter_take_any_object():
    Agent = pytest.importorskip("pydantic_ai").Agent
    from aiohttp import web
    from openai import AsyncOpenAI
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    from trio_tools.aio.pydantic_ai import as_toolset

    async def reply(request):
        offered.extend((await request.json())["tools"])
        choice = {"index": 0, "message": {"role": "assistant", "content": "done"}, "finish_reason": "stop"}
        fields = {"id": "r1", "object": "chat.completion", "created": 1, "model": "gpt-4o"}
        return web.json_response({**fields, "choices": [choice]})

    async def save(arguments, ctx): ...

    offered = []
    schema = {"type": "object", "properties": {"row": {"type": "object"}}, "required": ["row"]}
    runner = web.ServerRunner(web.Server(reply))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    async with (
        AsyncOpenAI(base_url=f"http://127.0.0.1:{runner.addresses[0][1]}", api_key="none") as client,
        session_of(Tool.from_schema(save, name="save", input_schema=schema)) as session,
    ):
        model = OpenAIChatModel("gpt-4o", provider=OpenAIProvider(openai_client=client))
        await Agent(model, toolsets=[as_toolset(session)]).run("go")
    await runner.cleanup()
    function = offered[0]["function"]
    assert not function.get("strict")
    assert function["parameters"]["properties"]["row"].get("additionalProperties", True) is True


@each_framework
@on_each_loop
async def test_the_model_hears_of_a_write_that_landed_late(drive):
    release, ended = asyncio.Event(), asyncio.Event()

    @tool(timeout=0.5)
    async def save() -> str:
        try:
            await release.wait()
        except asyncio.CancelledError:
            await release.wait()
        return "saved row 7"

    async def wait() -> None:
        release.set()
        await ended.wait()

    def note_ending(event):
        if event.kind == "ended":
            ended.set()

    async with (
        aio.open_runtime([save, wait], timeouts=Timeouts(grace=0.01), on_event=note_ending) as runtime,
        runtime.open_session() as session,
    ):
        first, second = await drive(session, [Call("c1", "save", {}), Call("c2", "wait", {})])
    assert "saved row 7" not in first
    assert "saved row 7" in second


def lookup(city: str) -> str:
    """Find a city."""
    return city.upper()


def their_pydantic_ai_tool():
    theirs = pytest.importorskip("pydantic_ai").Tool(lookup)
    return theirs, tool(theirs.function, name=theirs.name)


def their_openai_agents_tool():
    theirs = pytest.importorskip("agents").function_tool(lookup)
    return theirs, tool(theirs.__wrapped__, name=theirs.name)


def their_langchain_tool():
    theirs = pytest.importorskip("langchain_core.tools").tool(lookup)
    return theirs, tool(theirs.coroutine or theirs.func, name=theirs.name)


@pytest.mark.parametrize("make", [their_pydantic_ai_tool, their_openai_agents_tool, their_langchain_tool])
@on_each_loop
async def test_their_tool_is_refused_with_a_recipe_that_works(make):
    theirs, ours = make()
    with pytest.raises(TypeError, match=r"Their tools"):
        async with session_of(theirs):
            pass
    async with session_of(ours) as session:
        assert session.tools[0].description == "Find a city."
        assert (await session.call("lookup", {"city": "Oslo"})).value == "OSLO"
