"""What a tool says from another thread."""

import threading

import trio

from tests.support.waiting import until
from trio_tools import Call, Context, Timeouts
from trio_tools.testing import open_test_session


async def test_everything_reaches_listeners_and_the_result_in_order():
    def narrate(ctx: Context):
        for n in range(1000):
            ctx.write(f"{n},")
            ctx.progress(n)
        ctx.note("the end")

    events = []
    async with open_test_session(narrate, on_event=events.append) as session:
        result = await session.call("narrate")
    assert result.output == "".join(f"{n}," for n in range(1000))
    assert "the end" in result.text
    assert [event.kind for event in events] == [
        "queued",
        "started",
        *["output", "progress"] * 1000,
        "finished",
    ]
    assert [event.completed for event in events if event.kind == "progress"] == list(range(1000))


async def test_a_write_does_not_wait_for_the_loop_and_is_not_lost_to_a_quick_return():
    async def delegate(ctx: Context):
        thread = threading.Thread(target=ctx.write, args=["said"], daemon=True)
        thread.start()
        thread.join(30)  # holds the loop, which hears of the write no sooner than of the return
        return thread.is_alive()

    async with open_test_session(delegate) as session:
        for _ in range(30):
            result = await session.call("delegate")
            assert (result.value, result.output) == (False, "said")


async def test_a_task_does_not_overtake_its_threads_write_while_other_calls_write():
    def work(ctx):
        sum(range(20_000))  # so that threads queue for the GIL
        ctx.write("thread,")

    async def alternate(ctx: Context):
        for _ in range(50):
            await trio.to_thread.run_sync(work, ctx)
            ctx.write("task,")

    async with open_test_session(alternate) as session:
        results = await session.run([Call(f"c{n}", "alternate", {}) for n in range(16)])
    assert {result.output for result in results} == {"thread,task," * 50}


async def test_a_task_does_not_overtake_the_write_of_a_thread_that_it_has_joined():
    async def delegate(ctx: Context):
        thread = threading.Thread(target=ctx.write, args=["thread,"], daemon=True)
        thread.start()
        thread.join(30)  # The loop gets no turn.
        ctx.write("task")

    async with open_test_session(delegate) as session:
        assert (await session.call("delegate")).output == "thread,task"


async def test_a_listener_that_writes_is_heard_after_each_of_a_threads_writes():
    contexts = []

    def count(ctx):
        for n in range(100):
            ctx.write(str(n))

    async def delegate(ctx: Context):
        contexts.append(ctx)
        thread = threading.Thread(target=count, args=[ctx], daemon=True)
        thread.start()
        thread.join(30)

    def add_comma(event):
        if event.kind == "output" and event.text != ",":
            contexts[0].write(",")

    async with open_test_session(delegate, on_event=add_comma) as session:
        assert (await session.call("delegate")).output == "".join(f"{n}," for n in range(100))


async def test_a_thread_cannot_get_far_ahead_of_the_loop():
    heard = []
    leads = []

    def flood(ctx: Context):
        for n in range(5000):
            ctx.write("x")
            leads.append(n - len(heard))

    async with open_test_session(flood, on_event=heard.append) as session:
        assert (await session.call("flood")).ok
    assert max(leads) <= 100


async def test_what_a_thread_writes_after_its_result_is_dropped():
    go_on = threading.Event()

    def linger(ctx: Context):
        ctx.write("early")
        trio.from_thread.run_sync(ctx.session.interrupt)
        go_on.wait(30)
        ctx.write("late")

    events = []
    async with open_test_session(linger, on_event=events.append, timeouts=Timeouts(grace=0.01)) as session:
        result = await session.call("linger")
        go_on.set()
        await until(lambda: events[-1].kind == "ended")
    assert result.output == "early"
    assert [event.text for event in events if event.kind == "output"] == ["early"]
