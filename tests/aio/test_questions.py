"""Questions through the asyncio door, and as the pauses of other frameworks."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from tests.aio.hosting import on_each_loop
from tests.support.processes import linux_only
from trio_tools import AnswerError, Call, CodeMode, Context, Denied, aio
from trio_tools.journal import Journal
from trio_tools.testing import ScriptedModel

TWO_REFUNDS = "await tools.notify()\n[await tools.refund(amount) for amount in (1, 2)]"


@pytest.fixture(autouse=True)
def quiet(monkeypatch):
    monkeypatch.setenv("PYDANTIC_AI_NO_BANNER", "1")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")


class Shop:
    """Each `open` is a new runtime on the same journal, as after a deploy."""

    def __init__(self, path):
        self.path, self.effects = path, []

    async def notify(self) -> None:
        self.effects.append("notified")

    async def refund(self, amount: int) -> str:
        self.effects.append(amount)
        return await asyncio.sleep(0, f"refunded {amount}")

    async def approve(self, call, ctx):
        await asyncio.sleep(0)
        if call.name == "refund" and not await ctx.ask({"refund": call.arguments["amount"]}):
            raise Denied("The manager said no.")

    @asynccontextmanager
    async def open(self, *more, wait=False, **options):
        tools = [self.notify, self.refund, *more]
        async with (
            aio.open_runtime(
                tools, before=self.approve, journal=Journal(self.path), **options
            ) as self.runtime,
            self.runtime.open_session("ticket", wait=wait) as session,
        ):
            yield session


@pytest.fixture
def shop(tmp_path):
    return Shop(tmp_path / "journal.db")


@on_each_loop
async def test_a_tool_waits_in_place_for_its_answer(shop):
    asked = asyncio.Queue()

    async def choose(ctx: Context) -> str:
        return await ctx.ask("Which colour?")

    async with shop.open(choose, on_event=lambda e: e.question and asked.put_nowait(e.question)) as session:
        call = asyncio.create_task(session.call("choose"))
        question = await asked.get()
        assert await shop.runtime.questions() == [question]
        await shop.runtime.answer(question.id, "red")
        assert (await call).value == "red"
        with pytest.raises(AnswerError):
            await shop.runtime.answer(question.id, "blue")


@on_each_loop
async def test_parked_calls_go_on_in_another_runtime(shop):
    async with shop.open() as session:
        results = await session.run(Call(f"c{n}", "refund", {"amount": n}) for n in (1, 2))
        assert [(each.status, each.still_running) for each in results] == [("waiting", False)] * 2
    async with shop.open() as session:
        for question in await shop.runtime.questions():
            await shop.runtime.answer(question.id, question.content["refund"] == 2)
        assert [(each.id, each.status) for each in await session.resume()] == [("c1", "denied"), ("c2", "ok")]
    assert shop.effects == [2]


@on_each_loop
async def test_an_interrupt_withdraws_the_question(shop):
    async with shop.open(wait=True, on_event=lambda e: e.kind == "asked" and session.interrupt()) as session:
        assert (await session.call("refund", {"amount": 1})).status == "interrupted"
        assert (await shop.runtime.questions(), shop.effects) == ([], [])


@linux_only
@on_each_loop
async def test_run_agent_waits_in_a_program_and_goes_on_by_itself(shop):
    model = ScriptedModel([Call("c1", "execute", {"code": TWO_REFUNDS}), lambda r: r.messages[-1]["content"]])
    for prompt in ("Refund both.", None):
        async with shop.open(CodeMode()) as session:
            assert (await aio.run_agent(session, model, prompt)).status == "waiting"
            [question] = await shop.runtime.questions()
            await shop.runtime.answer(question.id, True)
    async with shop.open(CodeMode()) as session:
        assert "refunded 2" in (await aio.run_agent(session, model)).unwrap()
    assert shop.effects == ["notified", 1, 2]


class PydanticAi:
    """Its model makes `calls` in one step, and then repeats what it was told.

    `start` and `answer` return that text, or else the questions on which the run has paused.
    """

    def __init__(self, *calls):
        pytest.importorskip("pydantic_ai")
        self.calls, self.history, self.wrap = calls, None, lambda toolset: toolset

    async def start(self, session):
        return await self.run(session, "go")

    async def answer(self, session, answers):
        metadata = {call.tool_call_id: {"answers": answers} for call in self.requests.approvals}
        return await self.decide(session, approve_all=True, metadata=metadata)

    async def decide(self, session, **decisions):
        return await self.run(session, deferred_tool_results=self.requests.build_results(**decisions))

    async def run(self, session, prompt=None, **options):
        from pydantic_ai import Agent, DeferredToolRequests, ModelResponse, TextPart, ToolCallPart
        from pydantic_ai.messages import ModelMessagesTypeAdapter
        from pydantic_ai.models.function import FunctionModel

        from trio_tools.aio.pydantic_ai import as_toolset

        async def model(messages, info):
            if len(messages) == 1:
                return ModelResponse(
                    [ToolCallPart(call.name, call.arguments, call.id) for call in self.calls]
                )
            parts = [
                part for message in messages for part in message.parts if part.part_kind == "tool-return"
            ]
            return ModelResponse([TextPart(" | ".join(sorted(str(part.content) for part in parts)))])

        agent = Agent(
            FunctionModel(model),
            toolsets=[self.wrap(as_toolset(session))],
            output_type=[str, DeferredToolRequests],
        )
        result = await agent.run(prompt, message_history=self.history, **options)
        self.history = ModelMessagesTypeAdapter.validate_json(result.all_messages_json())
        self.requests = result.output
        if isinstance(result.output, str):
            return result.output
        return [question for each in result.output.metadata.values() for question in each["questions"]]


class LangChain:
    """Like `PydanticAi`."""

    def __init__(self, *calls):
        self.saver = pytest.importorskip("langgraph.checkpoint.memory").InMemorySaver()
        self.calls = [{"id": call.id, "name": call.name, "args": call.arguments} for call in calls]

    async def start(self, session):
        return await self.run(session, {"messages": "go"})

    async def answer(self, session, answers):
        return await self.resume(session, {"answers": answers})

    async def resume(self, session, value):
        from langgraph.types import Command

        return await self.run(session, Command(resume={each.id: value for each in self.interrupts}))

    async def run(self, session, given):
        from langchain.agents import create_agent
        from langchain_core.language_models import GenericFakeChatModel
        from langchain_core.messages import AIMessage

        from trio_tools.aio.langchain import as_tools

        class Model(GenericFakeChatModel):
            def bind_tools(self, tools, **options):
                return self

        script = [AIMessage("", tool_calls=self.calls)] if isinstance(given, dict) else []
        agent = create_agent(
            Model(messages=iter([*script, "done"])), as_tools(session), checkpointer=self.saver
        )
        state = await agent.ainvoke(given, {"configurable": {"thread_id": "ticket"}})
        self.interrupts = state.get("__interrupt__")
        if self.interrupts:
            return [question for each in self.interrupts for question in each.value["questions"]]
        return " | ".join(sorted(message.content for message in state["messages"] if message.type == "tool"))


each_framework = pytest.mark.parametrize("framework", [PydanticAi, LangChain])


@each_framework
@on_each_loop
async def test_parallel_calls_pause_the_framework_and_are_answered_in_any_order(framework, shop):
    run = framework(Call("c0", "notify", {}), *(Call(f"c{n}", "refund", {"amount": n}) for n in (1, 2)))
    async with shop.open() as session:
        first, second = sorted(await run.start(session), key=lambda each: each["content"]["refund"])
    async with shop.open() as session:
        assert await run.answer(session, {second["id"]: True}) == [first]
        told = await run.answer(session, {first["id"]: False})
        assert await shop.runtime.questions() == []
    assert "refunded 2" in told and "The manager said no." in told and "waiting" not in told
    assert shop.effects == ["notified", 2]


@linux_only
@each_framework
@on_each_loop
async def test_a_program_pauses_the_framework_at_each_question(framework, shop):
    run = framework(Call("c1", "execute", {"code": TWO_REFUNDS}))
    async with shop.open(CodeMode()) as session:
        [first] = await run.start(session)
    async with shop.open(CodeMode()) as session:
        [second] = await run.answer(session, {first["id"]: True})
        assert (second["name"], second["arguments"]) == ("refund", {"amount": 2})
        assert await run.answer(session, {first["id"]: True}) == [second]  # an old answer approves nothing
        assert "refunded 2" in await run.answer(session, {second["id"]: True})
    assert shop.effects == ["notified", 1, 2]


@linux_only
@on_each_loop
async def test_pydantic_ais_plain_approval_answers_only_what_was_open(shop):
    run = PydanticAi(Call("c1", "execute", {"code": TWO_REFUNDS}))
    async with shop.open(CodeMode()) as session:
        [first] = await run.start(session)
        await shop.runtime.answer(first["id"], True)
        [second] = await run.decide(session, approve_all=True)
        assert (second["content"], shop.effects) == ({"refund": 2}, ["notified", 1])
        await shop.runtime.answer(second["id"], True)
        assert "refunded 2" in await run.decide(session, approve_all=True)


@linux_only
@pytest.mark.parametrize("history", ["old", "new"])
@on_each_loop
async def test_a_plain_approval_that_is_sent_twice_answers_no_later_question(history, shop):
    run = PydanticAi(Call("c1", "execute", {"code": TWO_REFUNDS}))
    async with shop.open(CodeMode()) as session:
        await run.start(session)
        old = run.history
        assert not run.requests.metadata["c1"]["needs_answers"]
        [second] = await run.decide(session, approve_all=True)
        if history == "old":
            run.history = old
        assert await run.decide(session, approve_all=True) == [second]
        assert run.requests.metadata["c1"]["needs_answers"]
    assert shop.effects == ["notified", 1]


@linux_only
@pytest.mark.parametrize("named", [False, True])
@on_each_loop
async def test_an_approval_of_a_call_that_has_ended_runs_nothing(named, shop):
    run = PydanticAi(Call("c1", "execute", {"code": "await tools.notify()\nawait tools.refund(1)"}))
    async with shop.open(CodeMode()) as session:
        [question] = await run.start(session)
        paused = run.history, run.requests
        metadata = {"c1": {"answers": {question["id"]: True}}} if named else None
        assert "refunded 1" in await run.decide(session, approve_all=True, metadata=metadata)
        run.history, run.requests = paused
        assert "not run again" in await run.decide(session, approve_all=True, metadata=metadata)
    assert shop.effects == ["notified", 1]


@linux_only
@pytest.mark.parametrize("sibling_pauses_again", [False, True])
@on_each_loop
async def test_after_a_denial_the_model_hears_what_the_program_had_done(sibling_pauses_again, shop):
    sibling = Call("c2", "execute", {"code": "await tools.refund(7)"})
    run = PydanticAi(Call("c1", "execute", {"code": TWO_REFUNDS}), sibling)
    async with shop.open(CodeMode()) as session:
        await run.start(session)
    async with shop.open(CodeMode()) as session:
        metadata = {"c2": {"answers": {}}} if sibling_pauses_again else None
        told = await run.decide(session, approvals={"c1": False, "c2": True}, metadata=metadata)
        if sibling_pauses_again:
            told = await run.decide(session, approve_all=True)
        assert await shop.runtime.questions() == []
    assert "denied" in told and "notify" in told
    assert shop.effects == ["notified", 7]


@linux_only
@on_each_loop
async def test_pydantic_ais_own_approval_of_a_program_approves_none_of_its_calls(shop):
    run = PydanticAi(Call("c1", "execute", {"code": TWO_REFUNDS}))
    run.wrap = lambda toolset: toolset.approval_required()
    async with shop.open(CodeMode()) as session:
        assert (await run.start(session), shop.effects) == ([], [])
        [question] = await run.decide(session, approve_all=True)
        assert (question["content"], shop.effects) == ({"refund": 1}, ["notified"])
        assert await run.decide(session, approve_all=True) == [question]


@on_each_loop
async def test_pydantic_ais_denial_withdraws_the_question(shop):
    run = PydanticAi(*(Call(f"c{n}", "refund", {"amount": n}) for n in (1, 2)))
    async with shop.open() as session:
        await run.start(session)
    async with shop.open() as session:
        told = await run.decide(session, approvals={"c1": False, "c2": True})
        assert (await shop.runtime.questions(), await session.resume()) == ([], [])
    assert ("denied" in told, shop.effects) == (True, [2])


@on_each_loop
async def test_arguments_that_pydantic_ais_approval_changes_are_asked_about_again(shop):
    run = PydanticAi(Call("c1", "refund", {"amount": 900}))
    from pydantic_ai import ToolApproved

    async with shop.open() as session:
        await run.start(session)
        approvals = {"c1": ToolApproved(override_args={"amount": 35})}
        [question] = await run.decide(session, approvals=approvals)
        assert [each.id for each in await shop.runtime.questions()] == [question["id"]]
        metadata = {"c1": {"answers": {question["id"]: True}}}
        assert await run.decide(session, approvals=approvals, metadata=metadata) == "refunded 35"
    assert shop.effects == [35]


@linux_only
@each_framework
@on_each_loop
async def test_a_call_that_reuses_the_id_of_an_abandoned_one_runs_once(framework, shop):
    run = framework(Call("c1", "execute", {"code": "await tools.notify()\nawait tools.refund(1)"}))
    async with shop.open(CodeMode()) as session:
        await framework(Call("c1", "execute", {"code": "await tools.refund(9)"})).start(session)
        [question] = await run.start(session)
        told = await run.answer(session, {question["id"]: True})
    assert shop.effects == ["notified", 1]
    assert "refunded 1" in told


@on_each_loop
async def test_langgraph_refuses_an_answer_that_names_no_question(shop):
    run = LangChain(Call("c1", "refund", {"amount": 1}))
    async with shop.open() as session:
        [question] = await run.start(session)
        with pytest.raises(ValueError, match="Answers"):
            await run.resume(session, True)
        assert await run.answer(session, {question["id"]: True}) == "refunded 1"


@on_each_loop
async def test_openai_agents_never_shows_the_model_a_waiting_call(shop):
    agents = pytest.importorskip("agents")
    from agents.testing import ScriptedModel, function_call

    from trio_tools.aio.openai_agents import as_tools

    model = ScriptedModel([[function_call("refund", {"amount": 1}, call_id="c1")]])
    async with shop.open() as session:
        agent = agents.Agent("test", model=model, tools=as_tools(session))
        with pytest.raises(agents.UserError, match="wait=True"):
            await agents.Runner.run(agent, "go", run_config=agents.RunConfig(tracing_disabled=True))


def pauses_pydantic_ai() -> str:
    from pydantic_ai import ApprovalRequired

    from trio_tools.aio.pydantic_ai import run_context

    if not run_context.get().tool_call_approved:
        raise ApprovalRequired({"questions": ["Sure?"]})
    return "went on"


@on_each_loop
async def test_the_answer_to_a_hook_is_not_the_approval_that_the_tool_asks_for(shop):
    async def ask(call, ctx):
        await ctx.ask("May it?")

    shop.approve = ask
    run = PydanticAi(Call("c1", "pauses_pydantic_ai", {}))
    async with shop.open(pauses_pydantic_ai) as session:
        await run.start(session)
        assert await run.decide(session, approve_all=True) == ["Sure?"]
        [question] = await run.decide(session, approve_all=True)
        assert await run.answer(session, {question["id"]: True}) == "went on"


async def pauses_langgraph() -> str:
    from langgraph.types import interrupt

    interrupt({"questions": ["Sure?"]})
    return "went on"


each_pause = pytest.mark.parametrize(
    ("framework", "pauses"), [(PydanticAi, pauses_pydantic_ai), (LangChain, pauses_langgraph)]
)


@each_pause
@on_each_loop
async def test_a_tool_may_use_the_frameworks_own_pause(framework, pauses, shop, caplog):
    run = framework(Call("c1", pauses.__name__, {}))
    async with shop.open(pauses, wait=True) as session:
        assert await run.start(session) == ["Sure?"]
        assert await run.answer(session, {}) == "went on"
    assert caplog.text == ""


@linux_only
@each_pause
@on_each_loop
async def test_in_a_program_the_frameworks_own_pause_is_an_error_that_names_ask(framework, pauses, shop):
    run = framework(Call("c1", "execute", {"code": f"await tools.{pauses.__name__}()"}))
    async with shop.open(pauses, CodeMode()) as session:
        assert "ctx.ask" in await run.start(session)
