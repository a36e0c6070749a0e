"""A service with many sessions on one runtime: one for each connection.

    python notes/examples/service.py              # serves 100 clients of its own, then exits
    python notes/examples/service.py --port 8765  # serves on localhost; try `nc localhost 8765`

A client sends a prompt on each line, and gets JSON lines: text, calls, then the ending. A new prompt
interrupts the one before it, and hanging up cancels all that the client had started.
The model is a script. One real `Model` could serve every session in the same way.
"""

import argparse
import json
import logging
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import trio

from trio_tools import Call, Context, open_runtime, tool
from trio_tools.agent import ModelRequest, run_agent
from trio_tools.testing import ScriptedModel

MAX_LINE = 2**20
MAX_UNSENT = 10_000


@dataclass
class Customer:
    basket: list[str] = field(default_factory=list)


@tool(timeout=2)
async def add_to_basket(ctx: Context[Customer], item: str) -> list[str]:
    """Reserve an item, and return the whole basket."""
    if item == "unicorn":
        await trio.sleep_forever()  # the warehouse never answers
    ctx.deps.basket.append(item)
    return ctx.deps.basket


def shop_assistant(request: ModelRequest):
    last = request.messages[-1]
    return (
        last["content"]
        if last["role"] == "tool"
        else Call("call", "add_to_basket", {"item": last["content"]})
    )


async def read_line(stream, unread):
    """The next line, or None at the end or past the limit. `unread` keeps what came after it."""
    while b"\n" not in unread:
        if len(unread) > MAX_LINE or not (data := await stream.receive_some()):
            return None
        unread += data
    line, _, unread[:] = unread.partition(b"\n")
    return line.decode(errors="replace").strip()


class Connection:
    def __init__(self, stream, model):
        self.stream, self.model = stream, model
        self.outbox, self.unsent = trio.open_memory_channel(MAX_UNSENT)
        self.scope = trio.CancelScope()
        self.one_run = trio.Lock()

    def send(self, **message):
        try:
            self.outbox.send_nowait(json.dumps(message).encode() + b"\n")
        except trio.WouldBlock:
            self.scope.cancel()  # a client that stops reading must not fill our memory

    def on_event(self, event):
        if event.kind in ("started", "finished"):
            self.send(call=event.name, state=event.result.status if event.result else "started")

    async def write(self):
        with suppress(trio.BrokenResourceError):
            async for line in self.unsent:
                await self.stream.send_all(line)
        self.scope.cancel()

    async def answer(self, session, prompt, task_status):
        session.interrupt()
        async with self.one_run:
            task_status.started()
            result = await run_agent(session, self.model, prompt, on_text=lambda text: self.send(text=text))
            self.send(ending=result.status, answer=result.text)

    async def serve(self, runtime):
        async with runtime.open_session(deps=Customer(), on_event=self.on_event) as session:
            with self.scope:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self.write)
                    await self.read(session, nursery)
                    self.scope.cancel()

    async def read(self, session, nursery):
        unread = bytearray()
        with suppress(trio.BrokenResourceError):
            while (line := await read_line(self.stream, unread)) is not None:
                if line:
                    await nursery.start(self.answer, session, line)


async def serve(runtime, model, port, task_status=trio.TASK_STATUS_IGNORED):
    async def handle(stream):
        try:
            await Connection(stream, model).serve(runtime)
        except Exception:  # one connection's fault must not end the others
            logging.exception("A connection failed")

    await trio.serve_tcp(handle, port, host="127.0.0.1", task_status=task_status)


async def shop(port, item, outcomes):
    async with await trio.open_tcp_stream("127.0.0.1", port) as stream:
        await stream.send_all(f"{item}\n".encode())
        unread = bytearray()
        while "ending" not in (message := json.loads(await read_line(stream, unread))):
            if message.get("state", "started") != "started":
                outcomes[f"calls {message['state']}"] += 1
        outcomes[f"runs {message['ending']}"] += 1


async def main(port):
    async with open_runtime([add_to_basket]) as runtime, trio.open_nursery() as nursery:
        (listener,) = await nursery.start(partial(serve, runtime, ScriptedModel(shop_assistant), port or 0))
        bound = listener.socket.getsockname()[1]
        print(f"Listening on 127.0.0.1:{bound}", flush=True)
        if port is None:
            outcomes = Counter()
            async with trio.open_nursery() as clients:
                for number in range(100):
                    clients.start_soon(shop, bound, "unicorn" if number % 10 == 0 else "apple", outcomes)
            print(dict(sorted(outcomes.items())))
            nursery.cancel_scope.cancel()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--port", type=int)
    trio.run(main, parser.parse_args().port)
