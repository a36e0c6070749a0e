"""Servers' questions and approvals: for a library host, and through the gateway to its client."""

import json
import sys
from decimal import Decimal

import pytest
import trio
from mcp import types

from tests.mcp.servers import open_gateway, over_http, plain, text_of
from tests.support.processes import linux_only
from tests.support.waiting import until
from trio_tools import Call, CodeMode, Context, Denied, Timeouts, open_runtime
from trio_tools.mcp import load_servers

FORM = {
    "message": "Your name?",
    "requestedSchema": {"type": "object", "properties": {"name": {"type": "string"}}},
}
ASK = {"method": "elicitation/create", "params": FORM}
ACCEPT = {"action": "accept", "content": {"name": "Ada"}}
either_style = pytest.mark.parametrize("mode", ["auto", "legacy"])


@pytest.fixture
def ruled(unruly, tmp_path):
    """A server whose `echo` is under an "ask" rule."""
    entry = {"command": sys.executable, "args": unruly.arguments()}
    path = tmp_path / "mcp.json"
    path.write_text(json.dumps({"mcpServers": {"u": entry}, "permission": {"u_echo": "ask"}}))
    return lambda **options: load_servers(path, **options)


class Person(list):
    """The questions that a client was asked."""

    def __init__(self, *answers, delay=0):
        self.answers = list(answers)
        self.delay = delay

    def __bool__(self):
        return True

    async def __call__(self, _, params):
        self.append(plain(params))
        await trio.sleep(self.delay)
        return types.ElicitResult(**self.answers.pop(0))


async def next_question(runtime):
    with trio.fail_after(60):
        while not (questions := await runtime.questions()):  # noqa: ASYNC110
            await trio.sleep(0.01)
    return questions[0]


async def call_and_answer(runtime, session, name, arguments, answer):
    async with session.turn() as turn:
        turn.start(Call("c", name, arguments))
        question = await next_question(runtime)
        await runtime.answer(question.id, answer)
        (result,) = await turn.wait()
    return question, result


@over_http
async def test_a_host_hears_a_question_from_a_server_of_either_style(unruly, site):
    async with (
        open_runtime([unruly.server(), site.server(name="s")]) as runtime,
        runtime.open_session() as session,
    ):
        question, result = await call_and_answer(runtime, session, "u.ask", ASK, ACCEPT)
        assert (question.name, question.content, json.loads(result.value)) == ("u.ask", FORM, ACCEPT)
        question, result = await call_and_answer(runtime, session, "s.book", {}, False)
        assert (question.content["message"], result.value) == ("Which seat?", '{"action":"decline"}')
        _, result = await call_and_answer(runtime, session, "s.book", {}, {"name": "Ada"})
        assert (result.status, "The answer must be" in result.text) == ("failed", True)


async def test_a_question_that_nobody_answers_ends_its_call(unruly):
    timeouts = Timeouts(approval=0.2)
    async with (
        open_runtime([unruly.server()], timeouts=timeouts) as runtime,
        runtime.open_session() as session,
    ):
        assert (await session.call("u.ask", ASK)).status == "timeout"
        assert await runtime.questions() == []
        assert (await session.call("u.echo")).ok


async def test_a_question_that_may_be_another_sessions_is_refused(unruly):
    async with (
        open_runtime([unruly.server()]) as runtime,
        runtime.open_session() as first,
        runtime.open_session() as second,
        first.turn() as turn,
    ):
        turn.start(Call("c", "u.park", {}))
        await until(unruly.calls)
        assert "Several sessions" in (await second.call("u.ask", ASK)).text


@pytest.mark.parametrize("name", ["echo", "guarded"])
async def test_a_rule_or_a_servers_mark_makes_a_call_wait_for_approval(ruled, unruly, name):
    async with open_runtime(ruled()) as runtime, runtime.open_session() as session:
        question, result = await call_and_answer(runtime, session, f"u.{name}", {}, "perhaps")
        assert question.content == f"Allow u.{name} with {{}}?"
        assert (result.status, result.started, unruly.calls()) == ("denied", False, [])
        _, result = await call_and_answer(runtime, session, f"u.{name}", {}, True)
        assert (result.status, unruly.calls()) == ("ok", [name])


async def test_a_host_that_asks_in_a_hook_is_not_asked_twice(ruled):
    asked = []

    async def approve(call, ctx):
        if ctx.tool.metadata.get("ask"):
            asked.append(call.name)

    async with (
        open_runtime(ruled(host_asks=True), before=approve) as runtime,
        runtime.open_session() as session,
    ):
        for name in ("u.pid", "u.echo", "u.guarded"):
            assert (await session.call(name)).ok
        assert (await session.call("u.echo", {"price": Decimal("9.5")})).value == '{"price": "9.5"}'
    assert asked[:2] == ["u.echo", "u.guarded"]


@either_style
@over_http
async def test_questions_reach_the_client_and_stop_the_clock(unruly, site, mode, mock_clock):
    async def dawdle(context, params):
        mock_clock.jump(120)
        await trio.sleep(0.05)
        return await person(context, params)

    mock_clock.rate = 1
    person = Person(ACCEPT, {"action": "cancel"})
    servers = [unruly.server(timeout=60, stall_after=60), site.server(name="s")]
    async with open_gateway(servers, mode=mode, elicitation_callback=dawdle) as client:
        await until(lambda: servers[1].state == "ready")
        assert json.loads(text_of(await client.call_tool("u_ask", ASK))) == ACCEPT
        assert text_of(await client.call_tool("s_book")) == '{"action":"cancel"}'
    assert person[0] == FORM
    assert unruly.calls() == ["ask"]


@either_style
async def test_each_of_several_calls_gets_its_own_answer(unruly, mode):
    async def repeat(_, params):
        await trio.sleep(0.01 * int(params.message))
        return types.ElicitResult(action="accept", content={"name": params.message})

    async def ask(number):
        question = {**ASK, "params": {**FORM, "message": number}}
        assert json.loads(text_of(await client.call_tool("u_ask", question)))["content"] == {"name": number}

    async with (
        open_gateway([unruly.server()], mode=mode, elicitation_callback=repeat) as client,
        trio.open_nursery() as nursery,
    ):
        for number in "31425":
            nursery.start_soon(ask, number)


@either_style
async def test_an_ask_rule_is_put_to_the_client_and_a_mark_is_left_to_it(ruled, unruly, mode):
    person = Person({"action": "decline"}, {"action": "accept"})
    async with open_gateway(ruled(), mode=mode, elicitation_callback=person) as client:
        assert "did not approve" in text_of(await client.call_tool("u_echo", {"n": 1}))
        assert text_of(await client.call_tool("u_echo", {"n": 2})) == '{"n": 2}'
        assert text_of(await client.call_tool("u_guarded")) == "it ran"
    assert [each["message"] for each in person] == [f'Allow u.echo with {{"n": {n}}}?' for n in (1, 2)]
    assert unruly.calls() == ["echo", "guarded"]


@either_style
async def test_a_client_that_cannot_ask_has_the_call_denied(ruled, unruly, mode):
    async def confirm(ctx: Context):
        return await ctx.ask({"delete": b"all"})

    async with open_gateway([*ruled(), confirm], mode=mode) as client:
        result = await client.call_tool("u_echo")
        assert (result.is_error, "cannot ask" in text_of(result)) == (True, True)
        assert text_of(await client.call_tool("confirm")).lower() == "false"
    assert unruly.calls() == []
    assert unruly.received("initialize")[0]["params"]["capabilities"] == {}


@linux_only
@either_style
@pytest.mark.slow
async def test_a_program_cannot_call_a_tool_unasked(ruled, unruly, mode):
    code = f"print(await tools.u.echo(n=1), await tools.u.ask(**{ASK}))\nawait tools.u.guarded()"
    person = Person({"action": "accept"}, ACCEPT, {"action": "decline"})
    async with open_gateway([*ruled(), CodeMode()], mode=mode, elicitation_callback=person) as client:
        result = await client.call_tool("execute", {"code": code})
    assert ("Ada" in text_of(result), "did not approve" in text_of(result)) == (True, True)
    assert (len(person), unruly.calls()) == (3, ["echo", "ask"])


async def test_a_hooks_question_is_put_as_a_yes_or_no(unruly):
    async def approve(call, ctx):
        if not await ctx.ask({"price": Decimal("9.50")}):
            raise Denied("No.")

    person = Person({"action": "accept"}, {"action": "cancel"})
    options = {"serving": {"before": approve}, "elicitation_callback": person}
    async with open_gateway([unruly.server()], mode="auto", **options) as client:
        assert [(await client.call_tool("u_pid")).is_error for _ in range(2)] == [False, True]
    assert person[0]["message"] == 'u.pid: {"price":"9.50"}'


async def test_a_cancelled_call_withdraws_its_question_from_the_client(ruled, unruly):
    withdrawn = trio.Event()

    async def hesitate(_, params):
        nursery.cancel_scope.cancel()
        try:
            await trio.sleep_forever()
        finally:
            withdrawn.set()

    async with open_gateway(ruled(), mode="legacy", elicitation_callback=hesitate) as client:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(client.call_tool, "u_echo")
        await until(withdrawn.is_set)
    assert unruly.calls() == []


@either_style
async def test_a_hooks_question_is_a_yes_or_no_whatever_it_looks_like(unruly, mode):
    async def approve(call, ctx):
        if not await ctx.ask(call.arguments):
            raise Denied("No.")

    options = {"serving": {"before": approve}, "elicitation_callback": Person({"action": "decline"})}
    async with open_gateway([unruly.server()], mode=mode, **options) as client:
        assert (await client.call_tool("u_echo", FORM)).is_error
    assert unruly.calls() == []


@either_style
async def test_a_question_reaches_the_client_while_it_reads_a_resource(unruly, mode):
    async with (
        open_gateway([unruly.server("library A")], mode=mode, elicitation_callback=Person(ACCEPT)) as client,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(client.read_resource, "book://A/hang")
        await until(lambda: unruly.received("resources/read"))
        answer = json.loads(text_of(await client.call_tool("u_ask", ASK)))
        nursery.cancel_scope.cancel()
    assert answer == ACCEPT


async def test_a_question_outside_any_call_has_a_deadline(unruly, mock_clock):
    mock_clock.rate = 1
    person = Person(delay=10_000)
    async with open_gateway([unruly.server("curious")], mode="legacy", elicitation_callback=person):
        await until(lambda: len(person) == 1)
        mock_clock.jump(3600)
        await until(lambda: unruly.received(None)[-1:])
    assert unruly.received(None)[0]["result"] == {"action": "cancel"}
