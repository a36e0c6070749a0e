"""A host whose refunds need an answer. As a script, it answers them all and resumes the sessions."""

import json
import sys

import trio

from tests.codemode.harness import add, echo, fail, slow
from trio_tools import CodeMode, Denied, Timeouts, open_runtime
from trio_tools.journal import Journal


async def orders() -> list[dict]:
    return [{"id": n, "customer": f"customer {n % 3}", "amount": n * 37 % 100} for n in range(8)]


async def refund(order: int, amount: float, note: str = "") -> str:
    return f"refunded {amount} of order {order} {note}".strip()


async def approve(call, ctx):
    if call.name == "refund" and not await ctx.ask(call.arguments):
        raise Denied("The manager said no.")


def open_shop(journal=None, started=None, *, tools=(), **options):
    """Each nested call whose body starts is added to the list `started`."""

    def note(event):
        if started is not None and event.kind == "started" and event.name != "execute":
            started.append([event.session_id, event.name])

    return open_runtime(
        [add, echo, fail, slow, orders, refund, *tools, CodeMode(**options)],
        journal=journal and Journal(journal),
        before=approve,
        timeouts=Timeouts(approval=7 * 24 * 3600),
        on_event=note,
    )


async def answer_all(runtime):
    for question in await runtime.questions():
        await runtime.answer(question.id, question.content["amount"] < 1000)


def summary(result):
    return {
        "status": result.status,
        "value": repr(result.value),
        "output": result.output,
        "error": result.error and result.error.message,
        "calls": sorted([call.name, call.status] for call in result.calls),
    }


async def main(journal, *packages):
    results, started = {}, []
    async with open_shop(journal, started, packages=packages) as runtime:
        sessions = {question.session_id for question in await runtime.questions()}
        await answer_all(runtime)
        for id in sessions:
            async with runtime.open_session(id, wait=False) as session:
                (result,) = await session.resume()
                results[id] = summary(result)
    print(json.dumps([results, started]))


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
