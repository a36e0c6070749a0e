import math
import re

import pytest
import trio

from tests.agent import rules
from trio_tools import Call, Context, tool
from trio_tools.agent import AgentError, BrokenReplyError, anthropic_messages, run_agent
from trio_tools.testing import ScriptedModel, open_test_session


async def echo(text: str) -> str:
    return text


@tool(timeout=60)
async def hang(ctx: Context) -> None:
    ctx.write("half way")
    await trio.sleep_forever()


@tool(sequential=True)
async def later() -> None:
    raise AssertionError("never reached")


BATCH = [Call("a", "echo", {"text": "kept"}), Call("b", "hang", {}), Call("c", "later", {})]


async def never(request):
    request.on_text("I was about to")
    await trio.sleep_forever()


async def interrupt_after(session, seconds):
    await trio.sleep(seconds)
    session.interrupt()


async def test_the_conversation_goes_on_after_a_timeout(format, autojump_clock):
    model = ScriptedModel([["Trying.", *BATCH[:2], Call("d", "ehco", "{")], "It hung."], format=format)
    async with open_test_session(echo, hang) as session:
        result = await run_agent(session, model, "Go.")
    assert (result.unwrap(), result.steps, trio.current_time()) == ("It hung.", 2, 60)
    assert [each.status for each in result.results] == ["ok", "timeout", "failed"]
    assert "half way" in rules.result_texts(model.requests[1].messages)[1]
    rules.check(format, result.messages)


async def test_reused_call_ids_all_run_and_keep_their_results(format):
    def call(text):
        return Call("call_0", "echo", {"text": text})

    model = ScriptedModel([call("a"), [call("b"), call("c")], "Done.", call("d"), "Done."], format=format)
    async with open_test_session(echo) as session:
        await run_agent(session, model, "First.")
        result = await run_agent(session, model, "Second.")
    for request in model.requests:
        rules.check(format, request.messages)
    assert rules.answers(result.messages) == [({"text": text}, text) for text in "abcd"]


@pytest.mark.parametrize("how", ["interrupt", "cancel"])
async def test_calls_in_flight_are_answered(format, how, autojump_clock):
    model = ScriptedModel([Call("a", "echo", {"text": "early"}), BATCH, "Stopped."], format=format)
    async with open_test_session(echo, hang, later) as session, trio.open_nursery() as nursery:
        if how == "interrupt":
            nursery.start_soon(interrupt_after, session, 5)
            result = await run_agent(session, model, "Go.", max_steps=2)
            assert result.status == "interrupted"
            assert [each.status for each in result.results] == ["ok", "ok", "interrupted", "interrupted"]
        else:
            with trio.move_on_after(5) as scope:
                await run_agent(session, model, "Go.")
            assert scope.cancelled_caught
        assert (trio.current_time(), len(model.requests)) == (5, 2)
        result = await run_agent(session, model, "Stop.")
    rules.check(format, model.requests[-1].messages)
    early, kept, cut, queued = rules.result_texts(result.messages)
    assert (early, kept) == ("early", "kept")
    assert "half way" in cut
    assert "never started" in queued


async def test_an_interrupt_between_the_reply_and_its_calls_starts_nothing(format):
    model = ScriptedModel([Call("c", "later", {})], format=format)
    async with open_test_session(later) as session:
        result = await run_agent(session, model, "Go.", on_reply=lambda text, calls: session.interrupt())
    assert result.status == "interrupted"
    assert [(each.id, each.started) for each in result.results] == [("c", False)]
    assert "never started" in rules.result_texts(result.messages)[0]


@pytest.mark.parametrize(("status", "seconds"), [("interrupted", 5), ("timeout", 30)])
async def test_a_slow_request_ends_and_keeps_its_text(format, status, seconds, autojump_clock):
    model = ScriptedModel([never, "Done."], format=format)
    async with open_test_session() as session, trio.open_nursery() as nursery:
        if status == "interrupted":
            nursery.start_soon(interrupt_after, session, seconds)
        result = await run_agent(session, model, "Go.", request_timeout=30)
        assert (result.status, result.text, trio.current_time()) == (status, "I was about to", seconds)
        rules.check(format, result.messages)
        assert [message["role"] for message in result.messages] == ["user", "assistant", "user"]
        assert (await run_agent(session, model)).unwrap() == "Done."


@pytest.mark.parametrize(("steps", "words"), [(1, "limit of 1 step."), (3, "limit of 3 steps.")])
async def test_step_limit(format, steps, words):
    model = ScriptedModel(lambda request: Call("a", "echo", {"text": "again"}), format=format)
    async with open_test_session(echo) as session:
        result = await run_agent(session, model, "Go.", max_steps=steps)
    assert (result.status, result.steps, len(model.requests)) == ("step_limit", steps, steps)
    assert rules.result_texts(result.messages) == ["again"] * steps
    with pytest.raises(AgentError, match=re.escape(words)):
        result.unwrap()


async def test_a_request_timeout_of_zero_is_no_limit(autojump_clock):
    async def slowly(request):
        await trio.sleep(3600)
        return "Here."

    async with open_test_session() as session:
        assert (await run_agent(session, ScriptedModel([slowly]), "Go.", request_timeout=0)).ok


async def test_only_broken_replies_are_retried(autojump_clock, caplog):
    secret = TimeoutError("key sk-123")
    model = ScriptedModel([BrokenReplyError(), BrokenReplyError(), secret])
    async with open_test_session() as session:
        result = await run_agent(session, model, "Go.", retries=5)
    assert (result.status, result.exception, trio.current_time()) == ("failed", secret, 1.5)
    assert "sk-123" not in result.error
    assert "sk-123" in caplog.text


async def test_continuing_an_answered_conversation_asks_nothing():
    model = ScriptedModel(["Done."])
    async with open_test_session() as session:
        await run_agent(session, model, "Go.")
        again = await run_agent(session, model)
    assert (again.unwrap(), again.steps) == ("Done.", 0)


async def test_an_empty_reply_is_no_answer_and_leaves_a_valid_history(format, autojump_clock):
    model = ScriptedModel(["", " ", "", "", "Here."], format=format)
    async with open_test_session() as session:
        result = await run_agent(session, model, "Go. \udcff")
        assert (result.status, result.error) == ("failed", "The model request failed (the reply was empty).")
        assert len(result.messages) == 1
        rules.check(format, result.messages)
        assert (await run_agent(session, model)).unwrap() == "Here."
    assert "Your reply was empty" in model.requests[-1].messages[-1]["content"]


async def test_messages_replace_the_conversation():
    model = ScriptedModel(["One.", "Two.", "Three."])
    async with open_test_session() as session:
        first = await run_agent(session, model, "1")
        second = await run_agent(session, model, "2", messages=first.messages)
        assert [message["content"] for message in second.messages] == ["1", "One.", "2", "Two."]
        second.messages[0]["content"] = "edited by the caller"
        assert (await run_agent(session, model)).messages[0]["content"] == "1"
        third = await run_agent(session, model, "3", messages=[{"role": "user", "content": "A summary."}])
        assert [message["content"] for message in third.messages] == ["A summary.", "3", "Three."]
        other = ScriptedModel(["Four."], format=anthropic_messages)
        with pytest.raises(ValueError, match="in the openai_chat format"):
            await run_agent(session, other, "4")
        assert (await run_agent(session, other, "4", messages=[])).unwrap() == "Four."


async def test_a_refused_argument_leaves_the_conversation_as_it_was():
    model = ScriptedModel(["One."])
    async with open_test_session() as session:
        await run_agent(session, model, "1")
        with pytest.raises(ValueError, match="no conversation to continue"):
            await run_agent(session, model, messages=[])
        assert (await run_agent(session, model)).unwrap() == "One."


async def test_a_second_run_at_once_is_refused_and_adds_nothing(autojump_clock):
    model = ScriptedModel([BATCH[1], "Done."])
    async with open_test_session(hang) as session:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(run_agent, session, model, "First.")
            await trio.sleep(1)
            with pytest.raises(RuntimeError, match="turn"):
                await run_agent(session, model, "Second.")
        result = await run_agent(session, model)
    assert [message["role"] for message in result.messages] == ["user", "assistant", "tool", "assistant"]
    assert "half way" in result.messages[2]["content"]


async def test_a_failing_callback_is_only_logged(caplog):
    async with open_test_session() as session:
        result = await run_agent(session, ScriptedModel(["Hi."]), "Go.", on_text=lambda text: 1 / 0)
    assert result.ok
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"prompt": " "}, "prompt is empty"),
        ({"prompt": None}, "no conversation to continue"),
        ({"prompt": [{"role": "user", "content": "hi"}]}, "messages="),
        ({"prompt": [{"type": "input_text", "text": "hi"}]}, "in the openai_responses format"),
        ({"max_steps": 0}, "max_steps"),
        ({"max_repeats": 1}, "max_repeats"),
        ({"between_steps": "hook"}, "between_steps"),
        ({"retries": True}, "retries"),
        ({"request_timeout": "60"}, "request_timeout"),
        ({"request_timeout": math.nan}, "request_timeout"),
        ({"on_text": never}, "on_text"),
        ({"model": "some-model"}, "must be a Model"),
        ({"messages": ["hi"]}, "not str"),
    ],
)
async def test_bad_arguments_are_named(options, cause):
    async with open_test_session() as session:
        with pytest.raises((TypeError, ValueError), match=cause):
            await run_agent(session, **{"model": ScriptedModel([]), "prompt": "Go.", **options})


async def test_a_script_that_runs_out_says_so():
    async with open_test_session() as session:
        result = await run_agent(session, ScriptedModel([]), "Go.")
    assert "no step for request 1" in str(result.exception)
