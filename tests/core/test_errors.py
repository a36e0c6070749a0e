import asyncio
import dataclasses
import itertools
import sys

import pytest
import trio

from tests.core.mocks import add, batch, nap, refuse, statuses
from trio_tools import Context, Image, Reply, TextLimit, ToolError
from trio_tools.results import OutputBuffer
from trio_tools.testing import open_test_session


async def result_of(fn, **options):
    async with open_test_session(fn, **options) as session:
        return await session.call(fn.__name__)


async def returning(value, **options):
    async def give():
        return value

    return await result_of(give, **options)


async def test_the_model_sees_only_the_type_of_an_unexpected_error(caplog):
    async def leak():
        raise ValueError("password hunter2")

    result = await result_of(leak)
    assert (result.status, result.text) == ("failed", "leak raised ValueError.")
    assert isinstance(result.exception, ValueError)
    assert "hunter2" in caplog.text
    assert "hunter2" in (await result_of(leak, show_errors=True)).text


async def test_the_model_sees_a_tool_error():
    result = await result_of(refuse)
    assert (result.status, result.text, result.error.kind) == ("failed", "no", "tool_error")
    with pytest.raises(ToolError, match="no"):
        result.unwrap()


@pytest.mark.parametrize("error", [SystemExit(3), asyncio.CancelledError(), ValueError(), ToolError("")])
@pytest.mark.parametrize("in_thread", [False, True])
async def test_any_error_is_a_result_with_text(error, in_thread):
    def throw():
        raise error

    async def throw_async():
        raise error

    result = await result_of(throw if in_thread else throw_async)
    assert result.status == "failed"
    assert result.exception is error
    assert result.text.strip()


async def test_a_failing_child_fails_that_call_alone(autojump_clock):
    async def parent(ctx: Context):
        ctx.nursery.start_soon(refuse.fn, "child broke")
        await trio.sleep_forever()

    async with open_test_session(parent, nap) as session:
        results = await session.run(batch("parent", ("nap", {"seconds": 1})))
    assert statuses(results) == ["failed", "ok"]
    assert results[0].text == "child broke"
    assert isinstance(results[0].exception, ToolError)


async def test_several_errors_make_one_result():
    async def several():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(refuse.fn, "one")
            nursery.start_soon(refuse.fn, "two")

    assert sorted((await result_of(several)).text.split()) == ["one", "two"]


async def test_an_error_during_cleanup_does_not_hide_the_timeout(autojump_clock):
    async def messy():
        try:
            await trio.sleep_forever()
        finally:
            sys.exit(1)

    result = await result_of(messy)
    assert result.status == "timeout"
    assert isinstance(result.exception, SystemExit)


async def test_a_tool_that_cancels_its_own_nursery_fails():
    async def quits(ctx: Context):
        ctx.nursery.cancel_scope.cancel()
        await trio.sleep_forever()

    assert "cancelled its own nursery" in (await result_of(quits)).text


async def test_an_unknown_tool_names_the_nearest():
    async with open_test_session(add) as session:
        result = await session.call("ad")
    assert (result.status, result.error.kind, result.started) == ("failed", "unknown_tool", False)
    assert "'add'" in result.text


class Unprintable:
    def __repr__(self):
        raise RuntimeError


def circular():
    loop = []
    loop.append(loop)
    return loop


@pytest.mark.parametrize(
    "value", [None, "", " \n", "\ud800", b"\xff", Unprintable(), circular(), {1, 2}, 10**5000], ids=type
)
async def test_text_is_never_empty_and_always_valid(value):
    result = await returning(value)
    assert result.ok
    assert result.value is value
    assert result.text.encode().strip()


async def test_iterators_are_read_once_for_every_reader():
    result = await returning({"rows": [{"cells": map(str, [1, 2])}]})
    assert (result.value, result.text) == (
        {"rows": [{"cells": ["1", "2"]}]},
        '{"rows":[{"cells":["1","2"]}]}',
    )
    assert (await returning(itertools.count())).error.kind == "invalid_output"


@pytest.mark.parametrize("slip", [{"error": "boom"}, {"images": Image(b"", "image/png")}, {"text": 1}])
async def test_a_malformed_reply_fails_that_call_alone(slip):
    async def sloppy():
        return Reply(**slip)

    assert isinstance((await result_of(sloppy)).exception, TypeError)


async def test_an_error_that_cannot_be_worded_is_still_a_result():
    class Mute(ToolError):
        def __str__(self):
            raise RuntimeError

    async def throw():
        raise Mute

    assert (await result_of(throw)).error.kind == "internal"


async def test_text_shows_a_value_as_it_was_returned():
    rows = [{"a": 1}]
    result = await returning(rows)
    rows.clear()
    assert result.text == '[{"a":1}]'
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.value = 1


@pytest.mark.parametrize("middle", ["é" * 200_000, "line\n" * 5000])
async def test_long_text_keeps_head_and_tail(middle):
    value = f"HEAD{middle}TAIL"
    result = await returning(value)
    head, rest = result.text.split("\n[... ")
    omitted, tail = rest.split(" bytes omitted ...]\n")
    assert (head[:4], tail[-4:], result.value) == ("HEAD", "TAIL", value)
    assert len(f"{head}{tail}".encode()) + int(omitted.replace(",", "")) == len(value.encode())
    assert len(result.text.encode()) <= 50 * 1024
    assert len(result.text.splitlines()) <= 2000


async def test_endless_output_is_bounded_and_counted_once(autojump_clock):
    async def chatter(ctx: Context):
        for _ in range(3000):
            ctx.write("x" * 1000)
        await trio.sleep_forever()

    result = await result_of(chatter, text_limit=TextLimit(bytes=2000))
    omitted = int(result.text.split("[... ")[1].split()[0].replace(",", ""))
    assert omitted + result.text.count("x") == 3_000_000
    assert len(result.text) <= 2000
    assert len(result.output) < 1_100_000
    assert result.text.startswith("chatter timed out")
    assert result.text.endswith("smaller piece of work.")


def test_output_is_whole_across_the_seam_of_head_and_tail():
    buffer = OutputBuffer(keep=10)
    buffer.write("éééé")
    assert buffer.getvalue() == "éééé"


async def test_images_are_attached_and_kept_out_of_the_text():
    image = Image(b"SECRETBYTES", "image/png")
    for value in (image, ["caption", image], {"chart": image}):
        result = await returning(value)
        assert result.images == (image,)
        assert "image/png" in result.text
        assert "SECRETBYTES" not in result.text


async def test_a_reply_can_fail_and_keep_its_value():
    result = await returning(Reply({"code": 2}, text="exit 2", status="failed"))
    assert (result.status, result.value) == ("failed", {"code": 2})
    assert "exit 2" in result.text
