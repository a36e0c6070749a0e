"""Runs that wait for answers. The model sees each call once, with its true result."""

import json
import sys
from contextlib import asynccontextmanager

import pytest
import trio

from tests.agent import rules
from tests.agent.waiting_host import WORK, acting_once, approve
from tests.support.processes import linux_only
from tests.support.waiting import until
from trio_tools import Call, Image, Reply, Timeouts, open_runtime
from trio_tools.agent import Agent, ModelReply, Subagents, Usage, read_conversation, run_agent
from trio_tools.journal import Journal
from trio_tools.testing import ScriptedModel

TASK = Call("t", "task", {"agent": "clerk", "prompt": "Refund both."})
RESULTS = ["looked", "refunded 5", "refunded 7"]


class Office:
    """Gives each run a session: the same one, or one that is opened again."""

    def __init__(self, mode, folder):
        self.mode = mode
        self.journal = None if mode == "memory" else Journal(folder / "journal.db")
        self.effects = []
        self.session = None

    @asynccontextmanager
    async def open(self, *more, **options):
        async def look() -> str:
            self.effects.append("looked")
            return self.effects[-1]

        async def refund(amount: int) -> str:
            self.effects.append(f"refunded {amount}")
            return self.effects[-1]

        async with open_runtime(
            [look, refund, *more], before=approve, journal=self.journal, **options
        ) as self.runtime:
            yield self

    async def run(self, model, prompt=None, **options):
        if self.session is not None and self.mode == "reopened":
            await self.session.aclose()
            self.session = None
        self.session = self.session or await self.runtime.start_session("main", wait=False)
        return await run_agent(self.session, model, prompt, **options)

    async def answer(self, amount, value=True):
        (question,) = [each for each in await self.runtime.questions() if each.content == amount]
        await self.runtime.answer(question.id, value)


@pytest.fixture(params=["memory", "journal", "reopened"])
def office(request, tmp_path):
    return Office(request.param, tmp_path)


def asked(result):
    assert result.status == "waiting", result
    return [question.content for question in result.questions]


def seen(model):
    rules.check(model.format, model.requests[-1].messages)
    return rules.result_texts(model.requests[-1].messages)


async def test_a_run_waits_and_goes_on_as_answers_come(office, format):
    model = acting_once(WORK, format=format)
    async with office.open():
        first = await office.run(model, "Go.")
        assert (asked(first), [each.status for each in first.results]) == (
            [5, 7],
            ["ok", "waiting", "waiting"],
        )
        assert first.messages == read_conversation(office.session) == [{"role": "user", "content": "Go."}]
        assert (await office.run(model)).questions == first.questions
        await office.answer(7)
        assert asked(await office.run(model)) == [5]
        await office.answer(5)
        last = await office.run(model)
        assert (last.unwrap(), last.questions, [each.id for each in last.results]) == ("Done.", (), ["c2"])
        assert (await office.run(model)).messages == last.messages
    assert (len(model.requests), seen(model)) == (2, RESULTS)
    assert office.effects == ["looked", "refunded 7", "refunded 5"]


async def test_prompts_that_are_given_meanwhile_follow_the_results(office, format):
    model = acting_once(WORK, format=format)
    async with office.open():
        await office.run(model, "Go.")
        assert asked(await office.run(model, "Any news?")) == [5, 7]
        await office.answer(5)
        await office.answer(7, False)
        assert (await office.run(model, "Be brief.")).ok
    sent = json.dumps(model.requests[-1].messages)
    parts = ["refunded 5", "The manager said no.", "Any news?", "Be brief."]
    assert [sent.count(part) for part in parts] == [1] * 4
    assert sorted(parts, key=sent.index) == parts
    assert len(seen(model)) == 3


async def test_a_finished_sibling_keeps_its_images_and_its_failure(office, format):
    async def photo() -> Reply:
        return Reply("a photo", images=[Image(b"GIF89apixels", "image/gif")])

    calls = [Call("a", "photo", {}), Call("b", "phto", {}), WORK[1]]
    model, unasked = acting_once(calls, format=format), acting_once(calls, format=format)
    async with office.open(photo):
        await office.run(model, "Go.")
        await office.answer(5)
        await office.run(model)
        async with office.runtime.open_session() as session, trio.open_nursery() as nursery:
            nursery.start_soon(run_agent, session, unasked, "Go.")
            await until_asked(office, 1)
            await office.answer(5)
    assert model.requests[-1].messages == unasked.requests[-1].messages
    assert "cGl4ZWxz" in json.dumps(model.requests[-1].messages)


async def until_asked(office, count):
    with trio.fail_after(30):
        while len(await office.runtime.questions()) < count:  # noqa: ASYNC110
            await trio.sleep(0.005)


async def test_ids_that_the_model_repeats_keep_their_own_results(office, format):
    again = [Call("c", call.name, call.arguments) for call in (WORK[1], WORK[0], WORK[2])]
    model = ScriptedModel([again, Call("c", "refund", {"amount": 9}), "Done."], format=format)
    async with office.open():
        result = await office.run(model, "Go.")
        for amount in (7, 5, 9):
            assert amount in asked(result)
            await office.answer(amount)
            result = await office.run(model)
    assert seen(model) == ["refunded 5", "looked", "refunded 7", "refunded 9"]


async def test_an_interrupt_withdraws_the_questions_and_the_model_is_told(office):
    model = acting_once(WORK)
    async with office.open():
        await office.run(model, "Go.")
        office.session.interrupt()
        assert (await office.run(model, "Never mind.")).ok
        assert await office.runtime.questions() == []
    looked, *withdrawn = seen(model)
    assert [looked] == office.effects
    assert all(text.startswith("[interrupted]") and "never started" in text for text in withdrawn)


async def test_so_does_one_that_comes_while_a_sibling_still_runs(office):
    async def stop() -> None:
        await until(lambda: office.session.parked)
        office.session.interrupt()

    model = acting_once([WORK[1], Call("s", "stop", {})])
    async with office.open(stop):
        first = await office.run(model, "Go.")
        assert (first.status, first.questions) == ("interrupted", ())
        assert (first.results[0].status, len(rules.result_texts(first.messages))) == ("interrupted", 2)
        assert (await office.run(model)).ok
    assert "never started" in seen(model)[0]


async def test_a_question_that_expires_is_a_timeout(office, mock_clock):
    model = acting_once(WORK[1])
    async with office.open(timeouts=Timeouts(approval=3600)):
        await office.run(model, "Go.")
        mock_clock.jump(3601)
        assert (await office.run(model)).ok
    assert (seen(model)[0][:9], office.effects) == ("[timeout]", [])


async def test_the_history_cannot_be_replaced_while_calls_wait(office):
    model = acting_once(WORK)
    async with office.open():
        first = await office.run(model, "Go.")
        with pytest.raises(ValueError, match="whose calls wait"):
            await office.run(model, "Start again.", messages=[])
        await office.answer(5)
        await office.answer(7)
        assert (await office.run(model, messages=first.messages)).ok
    assert seen(model) == RESULTS


async def test_a_run_that_is_cancelled_as_it_begins_loses_nothing(office):
    model = acting_once(WORK)
    async with office.open():
        await office.run(model, "Go.")
        with trio.CancelScope() as scope:
            scope.cancel()
            await run_agent(office.session, model)
        await office.answer(5)
        await office.answer(7)
        assert (await office.run(model)).ok
    assert seen(model) == RESULTS


@pytest.mark.parametrize("step", [WORK, TASK], ids=["direct", "task"])
@pytest.mark.parametrize("how", ["cancel", "interrupt"])
@pytest.mark.parametrize(
    ("mode", "stride"),
    [
        ("memory", 5),
        pytest.param("memory", 1, marks=pytest.mark.slow),
        pytest.param("reopened", 3, marks=pytest.mark.slow),
    ],
)
async def test_a_resumed_run_that_is_cut_short_at_any_moment_tells_the_truth(
    tmp_path, mode, stride, how, step
):
    async def cut_short(turns, scope):
        for _ in range(turns):
            await trio.lowlevel.checkpoint()
        scope.cancel() if how == "cancel" else office.session.interrupt()

    for turns in range(0, 60, stride):
        (tmp_path / str(turns)).mkdir()
        model, clerk = acting_once(step), acting_once(WORK)
        async with Office(mode, tmp_path / str(turns)).open(Subagents([Agent("clerk", clerk)])) as office:
            await office.run(model, "Go.")
            await office.answer(5)
            await office.answer(7)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(cut_short, turns, nursery.cancel_scope)
                await run_agent(office.session, model)
            assert (await office.run(model)).ok, turns
        assert len(set(office.effects)) == len(office.effects), turns
        told = " ".join(seen(clerk if len(clerk.requests) > 1 else model))
        assert "may or may not" not in told, turns
        assert [each for each in RESULTS if each in told] == sorted(office.effects), (turns, told)


async def test_a_call_that_the_host_resumed_is_not_said_never_to_have_run(tmp_path):
    model = acting_once(WORK[1])
    async with Office("memory", tmp_path).open() as office:
        await office.run(model, "Go.")
        await office.answer(5)
        await office.session.resume()
        assert (await office.run(model)).ok
    assert "may or may not have run" in seen(model)[0]


async def test_without_a_journal_a_conversation_lasts_while_it_has_parked_calls(tmp_path):
    model = acting_once(WORK)
    async with Office("memory", tmp_path).open() as office:
        first = await office.run(model, "Go.")
        await office.session.aclose()
        office.session = None
        again = await office.run(model)
    assert (again.status, again.questions, len(model.requests)) == ("waiting", first.questions, 1)


async def test_parked_calls_outside_the_conversation_are_not_made_again(tmp_path):
    async with Office("memory", tmp_path).open() as office:
        await office.run(acting_once(WORK), "Go.")
        office.session.state.clear()
        with pytest.raises(ValueError, match="not in its conversation"):
            await office.run(acting_once(WORK), "Go.")


@pytest.mark.parametrize("ending", ["close", "cancel"])
@pytest.mark.parametrize("step", [WORK, TASK], ids=["direct", "task"])
async def test_a_run_that_waits_in_place_is_parked_when_it_has_to_end(tmp_path, ending, step):
    async def run():
        ended.append(await run_agent(session, model, "Go."))

    model, clerk, ended = acting_once(step), acting_once(WORK), []
    async with Office("reopened", tmp_path).open(Subagents([Agent("clerk", clerk)])) as office:
        async with office.runtime.open_session("main") as session, trio.open_nursery() as nursery:
            nursery.start_soon(run)
            await until_asked(office, 2)
            await until(lambda: all(each.paused for each in office.runtime.statistics().running))
            if ending == "close":
                await session.aclose()
            else:
                nursery.cancel_scope.cancel()
        assert [asked(each) for each in ended] == ([[5, 7]] if ending == "close" else [])
        await office.answer(5)
        await office.answer(7)
        assert (await office.run(model)).ok
    assert seen(model if step is WORK else clerk) == RESULTS
    assert sorted(office.effects) == RESULTS


@pytest.mark.parametrize("depth", [1, 2])
async def test_a_sub_agent_goes_on_from_its_own_session(office, depth):
    model, boss, clerk = acting_once(TASK), acting_once(TASK), acting_once(WORK)
    if depth == 2:
        model = acting_once(Call("t", "task", {"agent": "boss", "prompt": "Have both refunded."}))
    async with office.open(Subagents([Agent("boss", boss), Agent("clerk", clerk)])):
        first = await office.run(model, "Go.")
        assert (asked(first), {each.session_id for each in first.questions}) == ([5, 7], {"main"})
        await office.answer(7)
        assert asked(await office.run(model)) == [5]
        await office.answer(5)
        assert (await office.run(model)).ok
    assert (len(clerk.requests), seen(clerk), sorted(office.effects)) == (2, RESULTS, RESULTS)
    assert json.dumps(clerk.requests[-1].messages).count("Refund both.") == 1
    assert [text[:5] for text in seen(model)] == ["Done."]


async def test_a_sub_agent_keeps_its_words_and_its_usage(office):
    call = {"id": "c", "function": {"name": "refund", "arguments": '{"amount": 5}'}}

    def ask_for_it(request):
        request.on_text("It is due.")
        return ModelReply({"content": "It is due.", "tool_calls": [call]}, usage=Usage(10, 1))

    clerk = ScriptedModel([ask_for_it, ModelReply({"content": "Pa"}, "truncated", Usage(20, 2))])
    model = acting_once(TASK)
    async with office.open(Subagents([Agent("clerk", clerk)])):
        await office.run(model, "Go.")
        await office.answer(5)
        (task,) = (await office.run(model)).results
    assert (task.status, Usage(**task.metadata["usage"])) == ("failed", Usage(30, 3))
    assert [task.text.count(part) for part in ("It is due.", "refunded 5", "task_id=")] == [1, 1, 1]


async def test_a_sub_agent_that_was_interrupted_while_it_waited_can_be_continued(office):
    model, clerk = acting_once(TASK), acting_once(WORK)
    async with office.open(Subagents([Agent("clerk", clerk)])):
        await office.run(model, "Go.")
        office.session.interrupt()
        assert (await office.run(model)).ok
        assert await office.runtime.questions() == []
        task_id = seen(model)[0].split('task_id="')[1].split('"')[0]
        assert (await office.session.call("task", {**TASK.arguments, "task_id": task_id})).ok
    assert [text[:13] for text in seen(clerk)] == ["looked", "[interrupted]", "[interrupted]"]
    assert office.effects == ["looked"]


@linux_only
@pytest.mark.slow
@pytest.mark.parametrize("scene", ["direct", "killed", "task", "program"])
async def test_each_run_in_a_new_process(tmp_path, scene):
    async def run(scene, *prompt):
        command = [sys.executable, "-m", "tests.agent.waiting_host", str(tmp_path), scene, *prompt]
        with trio.fail_after(60):
            host = await trio.run_process(command, check=False, capture_stdout=True)
        assert host.returncode == (-9 if scene == "killed" else 0)
        return json.loads(host.stdout or "{}")

    async def answer(amount):
        async with Office("journal", tmp_path).open() as office:
            await office.answer(amount)

    assert (await run(scene, "Go.")).get("status") == (None if scene == "killed" else "waiting")
    scene = scene.replace("killed", "direct")
    await answer(5)
    assert await run(scene, "Any news?") == {"status": "waiting", "sent": [None, None]}
    await answer(7)
    last = await run(scene)
    parent, child = last["sent"]
    assert (last["status"], parent[-1]["content"]) == ("ok", "Any news?")
    expected = ['["refunded 5","refunded 7"]'] if scene == "program" else RESULTS
    assert [text.replace(", ", ",") for text in rules.result_texts(child or parent)] == expected
    assert (tmp_path / "effects").read_text().splitlines() == RESULTS
