from __future__ import annotations

from typing import Any

from ..formats import Message, openai_chat, openai_responses
from ..model import BrokenReplyError, ModelReply, ModelRequest, Stop, Usage
from .streaming import Collector, StreamingModel, finish, merge

_CHAT_STOPS: dict[str, Stop] = {"length": "truncated", "content_filter": "refused"}
_PASSING_FAILURES = ("server_error", "rate_limit_exceeded", None)


class OpenAIChatModel(StreamingModel):
    """A model behind Chat Completions, through an `openai.AsyncOpenAI` that you open and close.

    `options` go to `chat.completions.create`, and `tools` among them are offered beside the session's.
    """

    format = openai_chat

    def _parameters(self, request: ModelRequest) -> Message:
        system = [{"role": "system", "content": request.system}] if request.system else []
        messages = [*system, *request.messages]
        return {"stream_options": {"include_usage": True}, **self.options, "messages": messages}

    def _endpoint(self) -> Any:
        return self.client.chat.completions

    def _collector(self) -> Collector:
        return _ChatCollector()


class OpenAIResponsesModel(StreamingModel):
    """A model behind the Responses API, through an `openai.AsyncOpenAI` that you open and close.

    `options` go to `responses.create`, and `tools` among them are offered beside the session's.
    Each request carries the whole history, so `store` defaults to false.
    """

    format = openai_responses
    _history_key = "input"

    def _parameters(self, request: ModelRequest) -> Message:
        system = {"instructions": request.system} if request.system else {}
        return {"store": False, **self.options, **system, "input": request.messages}

    def _endpoint(self) -> Any:
        return self.client.responses

    def _collector(self) -> Collector:
        return _ResponseCollector()


class _ChatCollector:
    def __init__(self) -> None:
        self._message: Message = {}
        self._parts: list[Message] = []
        self._calls: list[Message] = []
        self._call_at: dict[int | None, Message] = {}
        self._finish_reason = ""
        self._usage: Message = {}

    def add(self, event: Message) -> str | None:
        self._usage = event.get("usage") or self._usage
        choice: Message = next((c for c in event.get("choices") or () if not c.get("index")), {})
        self._finish_reason = choice.get("finish_reason") or self._finish_reason
        delta: Message = choice.get("delta") or {}
        for piece in delta.pop("tool_calls", None) or ():
            merge(self._call_for(piece), piece)
        if isinstance(parts := delta.get("content"), list):  # some servers send reasoning as parts
            self._parts += [part for part in parts if part.get("type") != "text"]
            delta["content"] = "".join(part["text"] for part in parts if part.get("type") == "text")
        merge(self._message, delta)
        return delta.get("content") or delta.get("refusal")

    def _call_for(self, piece: Message) -> Message:
        # Some servers give every call the same index, or none. Then a new id and a name start the next.
        index = piece.pop("index", None)
        call = self._call_at.get(index)
        named = piece.get("id") and (piece.get("function") or {}).get("name")
        if call is None or (named and call.get("id") not in (None, piece["id"])):
            call = self._call_at[index] = {}
            self._calls.append(call)
        return call

    def reply(self) -> ModelReply | None:
        if not self._finish_reason:
            return None
        message = {**finish(self._message), "tool_calls": [finish(call) for call in self._calls]}
        if self._parts:
            text = [{"type": "text", "text": message["content"]}] if message["content"] else []
            message["content"] = self._parts + text
        return ModelReply(
            {"choices": [{"message": message, "finish_reason": self._finish_reason}]},
            "refused" if message.get("refusal") else _CHAT_STOPS.get(self._finish_reason, "end"),
            Usage(self._usage.get("prompt_tokens") or 0, self._usage.get("completion_tokens") or 0),
        )


class _ResponseCollector:
    def __init__(self) -> None:
        self._items: list[Message] = []
        self._response: Message | None = None
        self._error: Message | None = None
        self._refused = False

    def add(self, event: Message) -> str | None:
        match event["type"]:
            case "response.output_text.delta":
                return event.get("delta")
            case "response.refusal.delta":
                self._refused = True
                return event.get("delta")
            case "response.output_item.done":
                self._items.append(event["item"])
            case "response.completed" | "response.incomplete":
                self._response = event["response"]
            case "response.failed":
                self._error = event["response"].get("error") or {}
            case "error":
                self._error = event
        return None

    def reply(self) -> ModelReply | None:
        if self._error is not None:
            code = self._error.get("code")
            error_type = BrokenReplyError if code in _PASSING_FAILURES else RuntimeError
            raise error_type(f"the response failed ({code}): {self._error.get('message')}")
        if self._response is None:
            return None
        usage = self._response.get("usage") or {}
        return ModelReply(
            {"output": self._response.get("output") or self._items, "status": self._response.get("status")},
            self._stop(self._response),
            Usage(usage.get("input_tokens") or 0, usage.get("output_tokens") or 0),
        )

    def _stop(self, response: Message) -> Stop:
        if self._refused or (response.get("incomplete_details") or {}).get("reason") == "content_filter":
            return "refused"
        return "truncated" if response.get("status") == "incomplete" else "end"
