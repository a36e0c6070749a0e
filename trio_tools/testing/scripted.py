"""A model that follows a script."""

from __future__ import annotations

import inspect
import itertools
import json
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import trio

from ..agent import Format, ModelReply, ModelRequest, anthropic_messages, openai_chat, openai_responses
from ..tools import Call

Line: TypeAlias = "str | Call | Sequence[str | Call] | ModelReply | Exception"
Responder: TypeAlias = "Callable[[ModelRequest], Line | Awaitable[Line]]"
Step: TypeAlias = "Line | Responder"


class ScriptedModel:
    """A `Model` that needs no key or network. Each request takes the script's next step.

    A step is text, a `Call`, a list of both, a `ModelReply`, an exception to raise, or a sync or async
    function of the `ModelRequest` that returns one of these. A function in place of the whole script
    answers every request. `requests` keeps what was asked.
    """

    def __init__(self, script: Iterable[Step] | Responder, *, format: Format = openai_chat) -> None:
        if isinstance(script, str) or not (callable(script) or isinstance(script, Iterable)):
            raise TypeError(f"a script is a list of steps or a function, not {script!r}")
        self.format = format
        self.requests: list[ModelRequest] = []
        self._steps: Iterator[Step] = itertools.repeat(script) if callable(script) else iter(script)

    async def respond(self, request: ModelRequest) -> ModelReply:
        """A checkpoint. A step that is cancelled is used up."""
        if trio.lowlevel.in_trio_run():  # an asyncio host runs its model on its own loop
            await trio.lowlevel.checkpoint()
        # Without its callbacks, which would keep the whole run alive.
        self.requests.append(
            ModelRequest(
                request.messages, request.tools, request.system, state=request.state, notes=request.notes
            )
        )
        step: Any = next(self._steps, None)
        if step is None:
            raise AssertionError(f"the script has no step for request {len(self.requests)}")
        line = step(request) if callable(step) else step
        if inspect.isawaitable(line):
            line = await line
        if isinstance(line, Exception):
            raise line
        return line if isinstance(line, ModelReply) else self._reply(line, request)

    def _reply(self, line: object, request: ModelRequest) -> ModelReply:
        parts = line if isinstance(line, list | tuple) else [line]
        texts = [part for part in parts if isinstance(part, str)]
        calls = [part for part in parts if isinstance(part, Call)]
        if len(texts) + len(calls) < len(parts):
            raise TypeError(f"a step holds only text and Call objects, not {line!r}")
        for text in texts:
            request.on_text(text)
        return ModelReply(_BODIES[self.format.NAME]("".join(texts), calls))


def _json(call: Call) -> str:
    return call.arguments if isinstance(call.arguments, str) else json.dumps(call.arguments or {})


def _anthropic_body(text: str, calls: list[Call]) -> Any:
    uses = [{"type": "tool_use", "id": call.id, "name": call.name, "input": _json(call)} for call in calls]
    return {"content": [{"type": "text", "text": text}, *uses] if text else uses}


def _chat_body(text: str, calls: list[Call]) -> Any:
    tool_calls = [
        {"id": call.id, "function": {"name": call.name, "arguments": _json(call)}} for call in calls
    ]
    return {"content": text or None, "tool_calls": tool_calls}


def _responses_body(text: str, calls: list[Call]) -> Any:
    items = [{"type": "function_call", "call_id": c.id, "name": c.name, "arguments": _json(c)} for c in calls]
    return [{"type": "message", "role": "assistant", "content": text}, *items] if text else items


_BODIES = {
    anthropic_messages.NAME: _anthropic_body,
    openai_chat.NAME: _chat_body,
    openai_responses.NAME: _responses_body,
}
