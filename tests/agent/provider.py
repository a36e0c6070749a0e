"""A loopback server that speaks all three APIs, streams its replies and refuses invalid histories."""

import json
import math
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

import anthropic
import httpx2
import openai
import trio

from tests.agent import rules, streams
from trio_tools.agent import (
    AnthropicModel,
    OpenAIChatModel,
    OpenAIResponsesModel,
    anthropic_messages,
    openai_chat,
    openai_responses,
)

ROUTES = {
    "/v1/messages": anthropic_messages,
    "/v1/chat/completions": openai_chat,
    "/v1/responses": openai_responses,
}


@dataclass
class Say:
    text: str = ""
    calls: list = field(default_factory=list)
    """(id, name, arguments as JSON text)"""
    thinking: str = ""
    truncated: bool = False
    fault: str | None = None
    """What happens in place of the stream's last part: "drop", "end", "error" or "hang"."""


@dataclass
class Refuse:
    status: int
    message: str = "not now"


SILENCE = object()


class Provider:
    def __init__(self, script):
        self.script = list(script)
        self.context = math.inf
        """The most characters that a request may have."""
        self.requests = []
        self.waiting = trio.Event()
        self.hung_up = trio.Event()

    async def serve(self, stream):
        with suppress(trio.BrokenResourceError):
            while (request := await _read_request(stream)) and await self._answer(stream, *request):
                pass
        self.hung_up.set()

    async def _answer(self, stream, path, body):
        format = ROUTES[path.partition("?")[0]]
        self.requests.append(body)
        try:
            rules.check(format, body.get("messages") or body["input"])
            rules.check_request(format, body, self.context)
        except rules.Refused as reason:
            return await _refuse(stream, 400, str(reason))
        step = self.script.pop(0)
        if step is SILENCE:
            return await self._hang(stream)
        if isinstance(step, Refuse):
            return await _refuse(stream, step.status, step.message)
        events = step if isinstance(step, list) else list(streams.EVENTS[format](step, len(self.requests)))
        return await self._stream(stream, format, events, getattr(step, "fault", None))

    async def _stream(self, stream, format, events, fault):
        if fault:
            events = events[:-4] + ([streams.ERRORS[format]] if fault == "error" else [])
        await stream.send_all(
            b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
        )
        for event in events:
            data = streams.encode(event)
            await stream.send_all(b"%x\r\n%s\r\n" % (len(data), data))
        if fault == "hang":
            return await self._hang(stream)
        if fault != "drop":
            await stream.send_all(b"0\r\n\r\n")
        return fault != "drop"

    async def _hang(self, stream):
        self.waiting.set()
        await stream.receive_some()
        return False


async def _read_request(stream):
    data = b""
    while b"\r\n\r\n" not in data:
        if not (more := await stream.receive_some()):
            return None
        data += more
    head, _, body = data.partition(b"\r\n\r\n")
    length = int(head.lower().split(b"content-length:")[1].split()[0])
    while len(body) < length:
        if not (more := await stream.receive_some()):
            return None
        body += more
    return head.split()[1].decode(), json.loads(body)


async def _refuse(stream, status, message):
    body = json.dumps({"type": "error", "error": {"type": "refused", "message": message}}).encode()
    head = (
        b"HTTP/1.1 %d No\r\ncontent-type: application/json\r\nretry-after-ms: 1\r\ncontent-length: %d\r\n\r\n"
    )
    await stream.send_all(head % (status, len(body)) + body)
    return True


@asynccontextmanager
async def open_model(format, *script, **options):
    """A real SDK client and its adapter, talking to a `Provider` that follows `script`."""
    provider = Provider(script)
    async with trio.open_nursery() as nursery:
        (listener,) = await nursery.start(partial(trio.serve_tcp, provider.serve, 0, host="127.0.0.1"))
        url = f"http://127.0.0.1:{listener.socket.getsockname()[1]}"
        # The server speaks no TLS, and loading the certificates would take longer than most tests.
        settings = {"api_key": "test", "http_client": httpx2.AsyncClient(verify=False, trust_env=False)}
        if format is anthropic_messages:
            client, adapter = anthropic.AsyncAnthropic(base_url=url, **settings), AnthropicModel
        else:
            client = openai.AsyncOpenAI(base_url=f"{url}/v1", **settings)
            adapter = OpenAIChatModel if format is openai_chat else OpenAIResponsesModel
        async with client:
            yield adapter(client, "test-model", **options), provider
        nursery.cancel_scope.cancel()
