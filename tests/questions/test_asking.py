"""Questions, their answers, and calls that are parked while they wait."""

import dataclasses
import datetime
import time
from decimal import Decimal

import pytest
import trio

from tests.core.mocks import add, batch, statuses
from trio_tools import (
    Agent,
    AnswerError,
    Call,
    Context,
    Denied,
    Reply,
    Subagents,
    Timeouts,
    open_runtime,
    tool,
)
from trio_tools.journal import Journal
from trio_tools.testing import ScriptedModel, assert_no_leaks, open_test_session

DAY = 86_400


class Shop:
    """Refunds need an answer. `effects` lists the bodies that ran."""

    def __init__(self, journal=None):
        self.journal = journal
        self.effects = []
        self.events = []

    async def refund(self, amount: int = 900) -> str:
        self.effects.append(amount)
        return f"Refunded {amount}."

    async def mail(self) -> None:
        self.effects.append("mail")

    async def workflow(self, ctx: Context) -> list:
        """Mails, and then refunds twice at once."""
        ids = ctx.parked_state
        if ids is None:
            await ctx.call("mail")
            ids = {"1": None, "2": None}
        calls = {n: ctx.start("refund", {"amount": int(n)}, resume=id) for n, id in ids.items()}
        with ctx.parkable(lambda: {n: call.id for n, call in calls.items() if call.result is None}):
            return [(await call.wait()).value for call in calls.values()]

    async def approve(self, call, ctx):
        if call.name == "refund" and not await ctx.ask({"refund": call.arguments}):
            raise Denied("no")

    def open(self, *tools, approval=7 * DAY, **options):
        return open_runtime(
            tools or [self.refund, self.mail, self.workflow, add],
            timeouts=Timeouts(tool=10, approval=approval),
            journal=self.journal,
            on_event=self.events.append,
            **{"before": self.approve, **options},
        )

    def kinds(self):
        return [event.kind for event in self.events]


@pytest.fixture
def shop(journal):
    return Shop(journal)


@pytest.fixture
def durable(tmp_path):
    return Shop(Journal(tmp_path / "journal.db"))


async def answer_all(runtime, value=True):
    for question in await runtime.questions():
        await runtime.answer(question.id, value)


async def call_and_park(runtime, name="refund", arguments=None):
    async with runtime.open_session("s", wait=False) as session:
        result = await session.call(name, arguments, id="c")
    assert result.status == "waiting"
    return result


async def resume(runtime, **options):
    async with runtime.open_session("s", wait=False, **options) as session:
        return await session.resume()


async def test_a_call_waits_three_days_in_place(autojump_clock, shop):
    async with shop.open() as runtime, runtime.open_session("s") as session, session.turn() as turn:
        call = turn.start(Call("c", "refund", {"amount": "35"}))
        await trio.sleep(3 * DAY)
        [question] = await runtime.questions()
        assert dataclasses.astuple(question)[1:-1] == (
            "s",
            "c",
            "refund",
            {"amount": 35},
            {"refund": {"amount": 35}},
        )
        assert runtime.statistics().running[0].paused
        await runtime.answer(question.id, True)
        result = await call.wait()
        assert await runtime.questions() == []
    assert (result.value, result.elapsed, shop.effects) == ("Refunded 35.", 3 * DAY, [35])
    assert shop.kinds() == ["queued", "paused", "asked", "resumed", "started", "finished"]
    assert shop.events[2].question == question


async def test_a_question_expires_in_place(autojump_clock, shop):
    async with shop.open(approval=3 * DAY) as runtime, runtime.open_session() as session:
        result = await session.call("refund")
        with pytest.raises(AnswerError):
            await runtime.answer(shop.events[2].question.id, True)
    assert (result.status, result.error.kind, result.elapsed) == ("timeout", "unanswered", 3 * DAY)
    assert (result.started, shop.effects) == (False, [])


@pytest.mark.parametrize(("answered_at", "status"), [(3 * DAY - 1, "ok"), (3 * DAY, "timeout")])
async def test_expiry_counts_the_time_in_which_no_runtime_was_open(
    autojump_clock, durable, answered_at, status
):
    async with durable.open(approval=3 * DAY) as runtime:
        [question] = (await call_and_park(runtime)).questions
    await trio.sleep_until(answered_at)
    async with durable.open() as runtime:
        if status == "ok":
            await runtime.answer(question.id, True)
        else:
            with pytest.raises(AnswerError, match="expired"):
                await runtime.answer(question.id, True)
        await trio.sleep(30 * DAY)
        assert statuses(await resume(runtime)) == [status]


async def test_the_first_answer_wins(shop):
    async with shop.open() as runtime:
        [question] = (await call_and_park(runtime)).questions
        with pytest.raises(TypeError):
            await runtime.answer(question.id, object())
        await runtime.answer(question.id, None)
        for id in (question.id, "unknown"):
            with pytest.raises(AnswerError, match=id):
                await runtime.answer(id, True)
        assert statuses(await resume(runtime)) == ["denied"]
        assert await resume(runtime) == []
    assert shop.effects == []


async def test_a_parked_call_holds_nothing_and_is_asked_once(shop):
    async def after(result, ctx):
        reviewed.append(result.status)

    reviewed = []
    async with shop.open(after=after) as runtime, runtime.open_session("s", wait=False) as session:
        async with assert_no_leaks():
            first = await session.call("refund", '{"amount": 5}', id="c")
        assert (first.status, first.started, first.ok) == ("waiting", False, False)
        assert session.parked == [Call("c", "refund", '{"amount": 5}')]
        [again] = await session.resume()
        assert again.questions == first.questions == tuple(await runtime.questions())
        await answer_all(runtime)
        [result] = await session.resume()
    assert (result.id, result.value, shop.effects, reviewed) == ("c", "Refunded 5.", [5], ["ok"])
    assert [shop.kinds().count(kind) for kind in ("asked", "parked", "finished")] == [1, 2, 1]


async def test_parallel_calls_are_answered_in_any_order(shop):
    calls = batch(("refund", {"amount": 1}), "mail", ("refund", {"amount": 1}), ("refund", {"amount": 3}))
    async with shop.open() as runtime:
        async with runtime.open_session("s", wait=False) as session:
            first = await session.run(calls)
        assert statuses(first) == ["waiting", "ok", "waiting", "waiting"]
        await runtime.answer(first[2].questions[0].id, True)
        second = await resume(runtime)
        assert [(each.id, each.status) for each in second] == [
            ("c0", "waiting"),
            ("c2", "ok"),
            ("c3", "waiting"),
        ]
        await runtime.answer(first[3].questions[0].id, True)
        await runtime.answer(first[0].questions[0].id, False)
        assert statuses(await resume(runtime)) == ["denied", "ok"]
    assert shop.effects == ["mail", 1, 3]


async def test_no_call_overtakes_a_parked_barrier(shop):
    async with shop.open(tool(shop.refund, sequential=True), shop.mail) as runtime:
        async with runtime.open_session("s", wait=False) as session:
            assert statuses(await session.run(batch("mail", "refund", "mail"))) == [
                "ok",
                "waiting",
                "waiting",
            ]
        assert statuses(await resume(runtime)) == ["waiting", "waiting"]
        await answer_all(runtime)
        assert statuses(await resume(runtime)) == ["ok", "ok"]
    assert shop.effects == ["mail", 900, "mail"]


async def test_two_hooks_each_get_their_own_answer(shop):
    async with shop.open(before=[shop.approve, shop.approve]) as runtime:
        await call_and_park(runtime)
        await answer_all(runtime)
        assert statuses(await resume(runtime)) == ["waiting"]
        await answer_all(runtime)
        assert statuses(await resume(runtime)) == ["ok"]
    assert shop.kinds().count("asked") == 2


async def test_a_hook_may_ask_two_people_at_once(shop):
    async def ask_both(call, ctx):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(ctx.ask, "first")
            nursery.start_soon(ctx.ask, "second")

    async with shop.open(before=ask_both) as runtime:
        first, second = (await call_and_park(runtime)).questions
        await runtime.answer(second.id, True)
        [result] = await resume(runtime)
        assert result.questions == (first,)
        await runtime.answer(first.id, True)
        assert statuses(await resume(runtime)) == ["ok"]


async def test_an_answer_is_bound_to_the_arguments(shop):
    async def convert(call, ctx):
        return {"amount": call.arguments["amount"] * rates.pop()}

    async def approve(call, ctx):
        await ctx.ask("Refund?")

    rates = [3, 2]
    async with shop.open(before=[convert, approve]) as runtime:
        await call_and_park(runtime)
        await answer_all(runtime)
        [result] = await resume(runtime)
        assert [each.arguments for each in await runtime.questions()] == [{"amount": 2700}]
    assert (result.status, shop.effects) == ("waiting", [])


async def test_arguments_that_are_not_json_come_back_the_same(durable):
    async def refund(when: datetime.date, amount: Decimal, scan: bytes, ids: tuple[int, ...]):
        return [when, amount, scan, ids]

    given = {"when": datetime.date(2030, 1, 2), "amount": Decimal("9.50"), "scan": b"\xff", "ids": (1, 2)}
    async with durable.open(refund) as runtime:
        await call_and_park(runtime, arguments=given)
        await answer_all(runtime)
        [result] = await resume(runtime)
    assert result.value == list(given.values())


async def test_allow_is_checked_again(shop):
    async with shop.open() as runtime:
        await call_and_park(runtime)
        await answer_all(runtime)
        [result] = await resume(runtime, allow=["mail"])
    assert (result.error.kind, shop.effects) == ("not_allowed", [])


@pytest.mark.parametrize("name", ["refund", "workflow"])
async def test_a_changed_schema_is_refused(durable, name):
    async def refund(amount: float = 900):
        durable.effects.append(amount)

    async with durable.open() as runtime:
        await call_and_park(runtime, name)
        await answer_all(runtime)
    async with durable.open(refund, durable.workflow, durable.mail) as runtime:
        [result] = await resume(runtime)
    assert (result.status, result.started) == ("interrupted", name == "workflow")
    assert "the schema of refund changed" in result.text
    assert statuses(result.calls) == ([] if name == "refund" else ["ok", "interrupted", "interrupted"])
    assert set(durable.effects) <= {"mail"}


@pytest.mark.parametrize("name", ["refund", "workflow"])
@pytest.mark.parametrize("wait", [False, True])
async def test_an_interrupt_withdraws_the_questions(autojump_clock, shop, name, wait):
    async with shop.open() as runtime, runtime.open_session("s", wait=wait) as session:
        async with session.turn() as turn:
            turn.start(Call("c", name))
            await trio.sleep(1)
            session.interrupt()
        results = turn.results if wait else await session.resume()
        assert statuses(results) == ["interrupted"]
        assert (await runtime.questions(), await session.resume()) == ([], [])


@pytest.mark.parametrize("name", ["refund", "workflow"])
async def test_closing_parks_a_call_that_waits_in_place(autojump_clock, shop, name):
    async with shop.open() as runtime:
        session = await runtime.start_session("s")
        async with session.turn() as turn, trio.open_nursery() as nursery:
            turn.start(Call("c", name))
            await trio.sleep(1)
            nursery.start_soon(session.aclose)
        assert statuses(turn.results) == ["waiting"]
        await answer_all(runtime)
        assert statuses(await resume(runtime)) == ["ok"]
    assert sorted(map(str, shop.effects)) == (["900"] if name == "refund" else ["1", "2", "mail"])


async def test_a_cancelled_caller_leaves_the_call_parked_only_in_a_journal(autojump_clock, shop):
    async with shop.open() as runtime:
        with trio.move_on_after(5):
            async with runtime.open_session("s") as session:
                await session.call("refund")
        await answer_all(runtime)
        assert statuses(await resume(runtime)) == (["ok"] if shop.journal else [])


async def test_a_tool_that_can_be_parked_goes_on_where_it_was(shop):
    async with shop.open() as runtime:
        first = await call_and_park(runtime, "workflow")
        assert (first.started, statuses(first.calls)) == (True, ["ok", "waiting", "waiting"])
        await runtime.answer(first.questions[1].id, True)
        [second] = await resume(runtime)
        assert (statuses(second.calls), second.questions) == (["ok", "waiting", "ok"], first.questions[:1])
        await answer_all(runtime)
        [last] = await resume(runtime)
    assert [(each.id, each.status) for each in last.calls] == [("c.1", "ok"), ("c.2", "ok"), ("c.3", "ok")]
    assert (last.status, shop.effects) == ("ok", ["mail", 2, 1])


@pytest.mark.parametrize("asker", ["its body", "a hook below it"])
async def test_an_ordinary_tool_waits_in_place_and_closing_interrupts_it(autojump_clock, shop, asker):
    async def ordinary(ctx: Context):
        return await ctx.ask("Go on?") if asker == "its body" else (await ctx.call("refund")).ok

    async with shop.open(ordinary, shop.refund) as runtime:
        async with runtime.open_session("s", wait=False) as session, session.turn() as turn:
            call = turn.start(Call("c", "ordinary"))
            await trio.sleep(DAY)
            await answer_all(runtime)
            assert (await call.wait()).value is True
            call = turn.start(Call("d", "ordinary"))
            await trio.sleep(DAY)
            await session.aclose()
        assert (call.result.status, await runtime.questions()) == ("interrupted", [])


async def test_an_ask_that_its_hook_gives_up_is_withdrawn(autojump_clock, shop):
    async def impatient(call, ctx):
        with trio.move_on_after(5):
            await ctx.ask("Any objection?")
        await ctx.ask("Really?")

    async with (
        shop.open(before=impatient) as runtime,
        runtime.open_session() as session,
        session.turn() as turn,
    ):
        turn.start(Call("c", "mail"))
        await trio.sleep(6)
        assert [question.content for question in await runtime.questions()] == ["Really?"]


async def test_no_question_is_stored_where_a_model_could_answer_it(durable):
    writer = tool(durable.mail).replace(can_write=lambda path: path.name == "journal.db")
    async with durable.open(durable.refund) as runtime, runtime.open_session(tools=[writer]):
        async with runtime.open_session() as session:
            result = await session.call("refund")
        assert await runtime.questions() == []
    assert (result.error.kind, result.started) == ("journal", False)
    assert "a folder that mail cannot write" in result.text


async def test_only_the_runtime_can_say_that_a_call_waits():
    async def pretends():
        return Reply(status="waiting")

    async def after(result, ctx):
        return dataclasses.replace(result, status="waiting")

    async with open_test_session(pretends) as session:
        assert (await session.call("pretends")).status == "failed"
    async with open_test_session(add, after=after) as session:
        assert (await session.call("add", {"a": 1, "b": 2})).status == "failed"


async def test_the_model_is_told_which_arguments_a_hook_changed():
    async def refund(amount: int, items: list[str], reason: str, key: str = ""):
        return "Refund issued."

    async def cap(call, ctx):
        call.arguments["items"].pop()
        return {**call.arguments, "amount": 35, "reason": "late".lower(), "key": "hunter2"}

    async with open_test_session(refund, before=cap) as session:
        text = (await session.call("refund", {"amount": 900, "items": ["a", "b"], "reason": "late"})).text
    assert text.endswith("The host changed these arguments before the call ran: amount, items, key.")
    assert not ("35" in text or "hunter2" in text)


@pytest.mark.parametrize("name", ["refund", "workflow"])
@pytest.mark.parametrize("steps", range(0, 12, 2))
async def test_an_interrupt_during_the_parking_withdraws_too(shop, name, steps):
    async def interrupt():
        await asked.wait()
        for _ in range(steps):
            await trio.lowlevel.checkpoint()
        session.interrupt()

    def listen(event):
        if event.kind == "asked":
            asked.set()

    asked = trio.Event()
    async with shop.open() as runtime, runtime.open_session(wait=False, on_event=listen) as session:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(interrupt)
            first = await session.call(name)
        assert statuses([first, *await session.resume()])[-1] == "interrupted"
        assert await runtime.questions() == []


async def test_closing_during_a_long_resume_parks_every_call_again(durable):
    def close(event):
        if event.kind == "queued" and event.call_id == "c0":
            nursery.start_soon(session.aclose)
            time.sleep(0.03)  # longer than a batch is submitted without a break

    async with durable.open() as runtime, trio.open_nursery() as nursery:
        async with runtime.open_session("s", wait=False) as session:
            await session.run(batch(*["refund"] * 5))
        async with runtime.open_session("s", on_event=close) as session:
            assert statuses(await session.resume()) == ["waiting"] * 5


async def test_resuming_one_call_keeps_the_order_of_a_barrier(shop):
    async with (
        shop.open(tool(shop.refund, sequential=True), shop.mail) as runtime,
        runtime.open_session(wait=False) as session,
    ):
        await session.run(batch("refund", "mail"))
        for id in ("c0", "c1"):
            assert statuses(await session.resume(id)) == ["waiting"]
            assert [call.id for call in session.parked] == ["c0", "c1"]
        await answer_all(runtime)
        assert statuses(await session.resume("c0") + await session.resume("c1")) == ["ok", "ok"]
    assert shop.effects == [900, "mail"]


async def test_a_shielded_tool_stops_waiting_when_its_question_is_withdrawn(autojump_clock, shop):
    async def pay(ctx: Context):
        await ctx.ask("Sure?")

    async with shop.open(tool(pay, shield=True)) as runtime, runtime.open_session() as session:
        with trio.move_on_after(5):
            await session.call("pay")
        await trio.sleep(1)
        assert [late.error.kind for late in session.take_late_results()] == ["unanswered"]
    assert trio.current_time() == 7


async def test_a_tool_that_has_left_parkable_is_not_resumed_from_there(autojump_clock, shop):
    async def impatient(ctx: Context):
        ctx.start("refund")
        with trio.move_on_after(1), ctx.parkable(dict):
            await trio.sleep_forever()
        await trio.sleep_forever()

    async with shop.open(impatient, shop.refund) as runtime:
        async with runtime.open_session("s") as session, session.turn() as turn:
            call = turn.start(Call("c", "impatient"))
            await trio.sleep(2)
            await session.aclose()
        assert (call.result.status, await resume(runtime)) == ("interrupted", [])


async def test_a_sub_agent_goes_on_after_its_parent_session_reopens(shop):
    agent = Agent("clerk", ScriptedModel([Call("r", "refund"), "Done."]))
    async with shop.open(shop.refund, Subagents([agent])) as runtime:
        await call_and_park(runtime, "task", {"agent": "clerk", "prompt": "Refund it."})
        await answer_all(runtime)
        [result] = await resume(runtime)
    assert (result.value, shop.effects) == ("Done.", [900])


async def test_an_after_hook_may_ask_about_a_call_that_was_refused(autojump_clock, shop):
    async def after(result, ctx):
        await ctx.ask("Show it?")

    async with shop.open(after=after) as runtime, runtime.open_session() as session, session.turn() as turn:
        call = turn.start(Call("c", "add", {"a": "one"}))
        await trio.sleep(1)
        await answer_all(runtime)
        assert (await call.wait()).error.kind == "invalid_input"
