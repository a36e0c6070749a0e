import json
import re
import sys

import pytest
import trio

from tests.agent import rules
from trio_tools import Call, Context, Denied, Timeouts, open_runtime, tool
from trio_tools.agent import Agent, Subagents, run_agent
from trio_tools.shell import Shell
from trio_tools.testing import ScriptedModel, assert_no_leaks, open_test_session


async def look(place: str) -> str:
    return f"found gold in {place}"


async def dig(ctx: Context) -> None:
    ctx.write("3 feet down")
    await trio.sleep_forever()


async def slow_reply(request):
    request.on_text("So far it seems")
    await trio.sleep_forever()


def task(agent, id="t", **more):
    return Call(id, "task", {"agent": agent, "prompt": "Work.", **more})


def agent(name, *script, **options):
    return Agent(name, ScriptedModel(script), **options)


def task_id_in(text):
    return re.search(r'task_id="([^"]+)"', text)[1]


async def run_task(session, agent, **more):
    return await session.call("task", task(agent, **more).arguments)


async def interrupt_after(session, seconds):
    await trio.sleep(seconds)
    session.interrupt()


@pytest.mark.parametrize("ending", ["timeout", "interrupted"])
async def test_one_finishes_one_hangs_in_a_tool_one_in_its_request(format, ending, autojump_clock):
    first = ["Looking.", Call("c", "look", {"place": "the cave"})]
    quick = agent("quick", first, "The answer is gold.")
    stuck = agent("stuck", first, ["Now digging.", Call("c", "dig", {})], "I gave up digging.")
    slow = agent("slow", first, slow_reply, "It is gold.")
    model = ScriptedModel(
        [[task("quick", "a"), task("stuck", "b"), task("slow", "c")], "Done."], format=format
    )
    tools = look, dig, Subagents([quick, stuck, slow])
    async with (
        open_test_session(*tools, timeouts=Timeouts(task=90)) as session,
        trio.open_nursery() as nursery,
    ):
        if ending == "interrupted":
            nursery.start_soon(interrupt_after, session, 7)
        result = await run_agent(session, model, "Go.")
        assert trio.current_time() == (90 if ending == "timeout" else 7)
        assert [each.status for each in result.results] == ["ok", ending, ending]
        assert not any(each.still_running for each in result.results)
        rules.check(format, result.messages)
        finished, in_tool, in_request = rules.result_texts(result.messages)
        assert finished.startswith("The answer is gold.")
        assert "Looking." not in finished
        assert all(part in in_tool for part in ("Looking.\nNow digging.", "found gold in the cave", "dig"))
        assert all(part in in_request for part in ("Looking.\nSo far it seems", "found gold in the cave"))

        assert (await run_task(session, "stuck", task_id=task_id_in(in_tool))).value == "I gave up digging."
        assert (await run_task(session, "slow", task_id=task_id_in(in_request))).value == "It is gold."
    looked, dug = rules.result_texts(stuck.model.requests[-1].messages)
    assert looked == "found gold in the cave"
    assert "3 feet down" in dug
    assert "So far it seems" in json.dumps(slow.model.requests[-1].messages)


async def test_the_agents_override_times_its_calls_and_the_task_goes_on(autojump_clock):
    digger = agent("digger", Call("c", "dig", {}), "Too hard.", system="You dig.")
    timeouts = Timeouts(tool=500, task=100, agents={"digger": 5})
    async with open_test_session(dig, Subagents([digger]), timeouts=timeouts) as session:
        result = await run_task(session, "digger")
    assert (result.value, result.elapsed, result.calls[0].status) == ("Too hard.", 5, "timeout")
    assert digger.model.requests[0].system == "You dig."


async def test_a_child_never_calls_what_its_parent_may_not():
    calls = [Call("a", "look", {"place": "x"}), Call("b", "dig", {}), Call("c", "peek", {"place": "x"})]
    child = agent("child", calls, "Done.", allow=["look", "dig", "peek"], tools=[tool(look, name="peek")])
    async with (
        open_runtime([look, dig, Subagents([child])]) as runtime,
        runtime.open_session(allow=["task", "look"]) as session,
    ):
        result = await run_task(session, "child")
    assert [each.started for each in result.calls] == [True, False, False]
    assert [tool.name for tool in child.model.requests[0].tools] == ["look"]


async def test_an_agent_has_its_own_tools():
    child = agent("child", Call("c", "look", {"place": "x"}), "Done.", tools=[look])
    async with open_test_session(Subagents([child])) as session:
        assert (await run_task(session, "child")).calls[0].ok
        assert [tool.name for tool in session.tools] == ["task"]


async def test_approvals_reach_the_root_and_stop_every_clock(autojump_clock):
    asked = []

    async def approve(call, ctx):
        if call.name == "look":
            asked.append(ctx.session.depth)
            with ctx.paused():
                await trio.sleep(100)
            if call.arguments["place"] == "the vault":
                raise Denied("Not there.")

    places = [Call(place, "look", {"place": place}) for place in ("the cave", "the vault")]
    agents = Subagents([agent("outer", task("inner"), "Done."), agent("inner", places, "Done.")], timeout=10)
    async with open_runtime([look, agents]) as runtime, runtime.open_session(before=approve) as session:
        result = await run_task(session, "outer")
    assert (result.status, result.elapsed, asked) == ("ok", 100, [2, 2])
    assert [each.status for each in result.calls[0].calls] == ["ok", "denied"]


async def test_an_interrupt_reaches_grandchildren_which_can_be_resumed_in_turn(autojump_clock):
    def resume(request):
        return task("inner", task_id=task_id_in(rules.result_texts(request.messages)[0]))

    inner = agent("inner", Call("c", "dig", {}), "Stopped digging.")
    outer = agent("outer", task("inner"), resume, "Done.")
    async with open_test_session(dig, Subagents([outer, inner])) as session, trio.open_nursery() as nursery:
        nursery.start_soon(interrupt_after, session, 3)
        result = await run_task(session, "outer")
        assert [r.status for r in (result, result.calls[0], result.calls[0].calls[0])] == ["interrupted"] * 3
        assert result.elapsed == 3
        assert result.text.count("task_id=") == 1
        resumed = await run_task(session, "outer", task_id=result.metadata["task_id"])
    assert resumed.calls[0].value == "Stopped digging."


@pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")
async def test_both_agents_are_told_of_a_job_that_ended_with_the_task():
    start = Call("c", "shell", {"command": "sleep 100", "background": True})
    child = agent("child", start, "It is running.", lambda request: request.messages[-1]["content"])
    async with (
        open_runtime([Shell(confine=False), Subagents([child])]) as runtime,
        runtime.open_session() as session,
    ):
        result = await run_task(session, "child")
        again = {"agent": "child", "prompt": "Check it.", "task_id": result.metadata["task_id"]}
        heard = (await session.call("task", again)).value
    assert "background job, it has ended" in heard and heard.endswith("Check it.")
    assert result.value == "It is running."
    assert "sleep 100" in result.text
    assert "was stopped" in result.text


async def test_depth_limit():
    def delegate(request):
        return task("self") if len(request.messages) == 1 else "Done."

    async with open_test_session(Subagents([Agent("self", ScriptedModel(delegate))], max_depth=2)) as session:
        result = await run_task(session, "self")
    refused = result.calls[0].calls[0]
    assert (result.status, refused.status, refused.calls) == ("ok", "failed", ())
    assert "only 2 deep" in refused.text


async def test_a_task_is_resumed_only_by_its_session_and_agent():
    helper, other = agent("helper", "The secret.", "Again."), agent("other")
    async with (
        open_runtime([Subagents([helper, other])]) as runtime,
        runtime.open_session("alice") as alice,
        runtime.open_session("bob") as bob,
    ):
        task_id = task_id_in((await run_task(alice, "helper")).text)
        for session, name, id in [
            (bob, "helper", task_id),
            (bob, "helper", f"../alice/{task_id}"),
            (alice, "other", task_id),
            (alice, "helper", "helper-000000000000"),
        ]:
            assert (await run_task(session, name, task_id=id)).error.kind == "unknown_task"
        assert (await run_task(alice, "helper", task_id=task_id)).value == "Again."
    assert [m["content"] for m in helper.model.requests[1].messages] == ["Work.", "The secret.", "Work."]


async def test_a_task_is_not_resumed_twice_at_once(autojump_clock):
    async with open_test_session(Subagents([agent("helper", "One.", slow_reply)], timeout=5)) as session:
        task_id = (await run_task(session, "helper")).metadata["task_id"]
        results = await session.run([task("helper", id, task_id=task_id) for id in "ab"])
    assert sorted(result.error.kind for result in results) == ["task_running", "timeout"]


async def test_a_task_whose_tool_lingers_can_be_resumed_at_once(autojump_clock):
    async def stubborn():
        with trio.CancelScope(shield=True):
            await trio.sleep(100)

    helper = agent("helper", Call("c", "stubborn", {}), "Resumed.")
    async with open_test_session(stubborn, Subagents([helper], timeout=5)) as session:
        first = await run_task(session, "helper")
        assert first.still_running
        assert (await run_task(session, "helper", task_id=first.metadata["task_id"])).value == "Resumed."
    assert "still running" in rules.result_texts(helper.model.requests[-1].messages)[0]


@pytest.mark.parametrize(
    ("step", "options", "status", "cause"),
    [
        (ConnectionError("key sk-123"), {}, "failed", "ConnectionError"),
        (slow_reply, {"request_timeout": 4}, "timeout", "did not reply within 4 s"),
        ("Unused.", {"max_steps": 1}, "failed", "limit of 1 step"),
    ],
)
async def test_a_child_that_cannot_finish_reports_its_work(step, options, status, cause, autojump_clock):
    child = agent("child", ["Looking.", Call("c", "look", {"place": "x"})], step, **options)
    async with open_test_session(look, Subagents([child])) as session:
        result = await run_task(session, "child")
    assert result.status == status
    assert all(part in result.text for part in (cause, "Looking.", "found gold in x", "task_id="))
    assert "sk-123" not in result.text


async def test_the_model_is_told_of_the_agents_and_of_its_mistakes():
    async with open_test_session(Subagents([agent("scout", description="Finds things.")])) as session:
        assert "- scout: Finds things." in session.tools[0].description
        assert "scout" in (await run_task(session, "scuot")).text
        assert not (await run_task(session, "scout", prompt=" ")).started


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Subagents([]), "at least one"),
        (lambda: Subagents([agent("a"), agent("a")]), "two agents are named 'a'"),
        (lambda: Subagents([agent("a")], max_depth=0), "max_depth"),
        (lambda: Subagents([agent("a")], timeout="5"), "timeout"),
        (lambda: agent("a/b"), "name"),
        (lambda: agent("a", allow="look"), "list of names"),
    ],
)
def test_bad_settings_are_named(make, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        make()


async def test_many_tasks_share_one_slot_and_leave_nothing(autojump_clock):
    def work(request):
        return [Call("a", "look", {"place": "x"}), Call("b", "dig", {})]

    agents = Subagents([Agent("worker", ScriptedModel(work))], timeout=5)
    async with (
        assert_no_leaks(),
        open_runtime([look, dig, agents]) as runtime,
        runtime.open_session(max_concurrency=1) as session,
    ):
        results = await session.run([task("worker", str(number)) for number in range(50)])
        assert runtime.statistics().sessions == 1
    assert all(result.status == "timeout" and result.calls[0].ok for result in results)
    assert len({result.metadata["task_id"] for result in results}) == 50
