"""Small tools that the core's tests share."""

import trio

from trio_tools import Call, Context, Tool, ToolError, tool
from trio_tools.testing import open_test_session


@tool
async def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@tool
async def nap(seconds: float) -> float:
    await trio.sleep(seconds)
    return seconds


@tool
async def refuse(message: str = "no") -> None:
    raise ToolError(message)


@tool
async def relay(ctx: Context, name: str, arguments: dict | None = None, timeout: float | None = None):
    """Call another tool, and return how that ended."""
    return (await ctx.call(name, arguments, timeout=timeout)).status


def batch(*specs):
    """Calls c0, c1, ... from names or (name, arguments) pairs."""
    pairs = [(spec, None) if isinstance(spec, str) else spec for spec in specs]
    return [Call(f"c{index}", name, arguments) for index, (name, arguments) in enumerate(pairs)]


def naps(*lengths):
    return batch(*(("nap", {"seconds": seconds}) for seconds in lengths))


def statuses(results):
    return [result.status for result in results]


async def interrupt_at(when, session):
    await trio.sleep_until(when)
    session.interrupt()


async def call(fn, arguments, **options):
    fn = fn if isinstance(fn, Tool) else tool(fn)
    async with open_test_session(fn, **options) as session:
        return await session.call(fn.name, arguments)
