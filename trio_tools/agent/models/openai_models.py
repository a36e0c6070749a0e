"""The adapters for OpenAI's two APIs, and for the servers that imitate them."""

from __future__ import annotations

import json
from typing import Any

from ..formats import Message, common, openai_chat, openai_responses
from ..model import BrokenReplyError, ModelError, ModelReply, ModelRequest, Usage
from .failures import reported_error
from .streaming import Collector, StreamingModel, check_ending, finish, merge

_FOR_THE_HOST = ("custom_tool_call", "computer_call", "local_shell_call", "apply_patch_call")


class OpenAIChatModel(StreamingModel):
    """A model behind Chat Completions, through an `openai.AsyncOpenAI` that you open and close.

    `options` go to `chat.completions.create`, and `tools` among them are offered beside the session's.
    """

    format = openai_chat

    def _parameters(self, request: ModelRequest) -> Message:
        system = [{"role": "system", "content": request.system}] if request.system else []
        messages = [*system, *map(_as_text_if_possible, request.messages)]
        return {"stream_options": {"include_usage": True}, **self.options, "messages": messages}

    def _endpoint(self) -> Any:
        return self.client.chat.completions

    def _collector(self, request: ModelRequest) -> Collector:
        return _ChatCollector(request)


def _as_text_if_possible(message: Message) -> Message:
    """A server that takes no images may take no list of parts, even once the images are left out."""
    parts = message.get("content")
    if (
        isinstance(parts, list)
        and message.get("role") == "user"
        and all(part.keys() == {"type", "text"} for part in parts)
    ):
        return {**message, "content": "\n".join(part["text"] for part in parts)}
    return message


class OpenAIResponsesModel(StreamingModel):
    """A model behind the Responses API, through an `openai.AsyncOpenAI` that you open and close.

    `options` go to `responses.create`, and `tools` among them are offered beside the session's.
    Each request carries the whole history, so `store` defaults to false.
    """

    format = openai_responses
    _history_key = "input"

    def _parameters(self, request: ModelRequest) -> Message:
        system = {"instructions": request.system} if request.system else {}
        # OpenAI lets a message go without its type. llama.cpp does not, if it is the assistant's.
        items = [{"type": "message", **m} if m.get("role") == "assistant" else m for m in request.messages]
        return {"store": False, **self.options, **system, "input": items}

    def _endpoint(self) -> Any:
        return self.client.responses

    def _collector(self, request: ModelRequest) -> Collector:
        return _ResponseCollector(request, self.options.get("max_output_tokens"))


class _ChatCollector:
    def __init__(self, request: ModelRequest) -> None:
        self._request = request
        self._message: Message = {}
        self._parts: list[Message] = []
        self._calls: list[Message] = []
        self._call_at: dict[int | None, Message] = {}
        self._reason = ""
        self._usage = Usage()

    def add(self, event: Message) -> None:
        if event.get("usage"):
            self._usage = _usage(event["usage"], "prompt_tokens", "completion_tokens")
            self._request.on_usage(self._usage)
        choice: Message = next((c for c in event.get("choices") or () if not c.get("index")), {})
        # A proxy may close every stream with "stop", even after a worse reason.
        reason = "error" if choice.get("error") else choice.get("finish_reason")
        if reason and (not self._reason or openai_chat.ending(self._reason) == "end"):
            self._reason = str(reason)
        delta: Message = choice.get("delta") or {}
        for piece in delta.pop("tool_calls", None) or ():
            function = piece["function"] = piece.get("function") or {}
            if not isinstance(function.get("arguments"), str | None):  # some servers send the object itself
                function["arguments"] = json.dumps(function["arguments"])
            merge(self._call_for(piece), piece)
        thinking = delta.get("reasoning_content") or delta.get("reasoning")
        if isinstance(parts := delta.get("content"), list):  # some servers send reasoning as parts
            self._parts += [part for part in parts if part.get("type") != "text"]
            delta["content"] = "".join(part["text"] for part in parts if part.get("type") == "text")
            thinking = "".join(common.text_of(part.get("thinking")) for part in parts)
        merge(self._message, delta)
        if thinking and isinstance(thinking, str):
            self._request.on_thinking(thinking)
        if text := delta.get("content") or delta.get("refusal"):
            self._request.on_text(text)

    def _call_for(self, piece: Message) -> Message:
        index = piece.pop("index", None)
        call = self._call_at.get(index)
        if call is None or _starts_another(call, piece):
            # A piece that opens new arguments may have been given its name a piece earlier.
            name = call and finish(call["function"].get("name"))
            if name and not piece["function"].get("name"):
                piece["function"]["name"] = name
            call = self._call_at[index] = {}
            self._calls.append(call)
        return call

    def reply(self) -> ModelReply | None:
        if not self._reason:
            return None
        has_calls = bool(self._calls or self._message.get("function_call"))
        stop = check_ending(self._reason, openai_chat.ending(self._reason), has_calls)
        message = {**finish(self._message), "tool_calls": finish(self._calls)}
        if message.get("function_call") and not self._calls:
            raise _not_ours("function_call")
        if any(call.get("type") == "custom" for call in self._calls):
            raise _not_ours("custom")
        if self._parts:
            text = [{"type": "text", "text": message["content"]}] if message["content"] else []
            message["content"] = self._parts + text
        body = {"choices": [{"message": message, "finish_reason": self._reason}]}
        return ModelReply(body, "refused" if message.get("refusal") else stop, self._usage)


def _starts_another(call: Message, piece: Message) -> bool:
    """Some servers give every call the same index, or none. Some give no id either."""
    old, new = call["function"], piece["function"]
    if call.get("id"):
        return bool(new.get("name") and piece.get("id") and piece["id"] != call["id"])
    if new.get("name") and finish(old.get("name"), "name") not in (None, "", new["name"]):
        return True
    if not str(new.get("arguments")).lstrip().startswith("{"):
        return False
    arguments = finish(old.get("arguments", ""), "arguments")
    # A `{}` may only hold the place of the arguments that follow it.
    return common.is_whole_object(arguments) and (arguments != "{}" or bool(new.get("name")))


class _ResponseCollector:
    def __init__(self, request: ModelRequest, token_limit: object) -> None:
        self._request = request
        self._token_limit = token_limit
        self._begun: list[Message] = []
        self._items: list[Message] = []
        self._response: Message | None = None
        self._error: Message | None = None
        self._refused = False
        self._usage = Usage()

    def add(self, event: Message) -> None:
        match event["type"]:
            case "response.output_text.delta":
                self._request.on_text(event.get("delta") or "")
            case "response.refusal.delta":
                self._refused = True
                self._request.on_text(event.get("delta") or "")
            case "response.reasoning_text.delta" | "response.reasoning_summary_text.delta":
                self._request.on_thinking(event.get("delta") or "")
            case "response.output_item.added":
                self._begun.append(event.get("item") or {})
            case "response.output_item.done":
                self._items.append(event["item"])
            case "response.completed" | "response.incomplete" | "response.failed":
                self._end(event["response"], event["type"].removeprefix("response."))
            case "error":
                self._error = event

    def _end(self, response: Message, status: str) -> None:
        if status == "completed":
            status = response.get("status") or status
        self._response = {**response, "status": status, "output": response.get("output") or self._items}
        self._usage = _usage(response.get("usage") or {}, "input_tokens", "output_tokens")
        self._request.on_usage(self._usage)
        self._error = response.get("error") or self._error
        if status == "completed" and self._looks_cut(self._response["output"]):
            self._response["status"] = "incomplete"

    def _looks_cut(self, items: list[Message]) -> bool:
        """llama.cpp calls every response completed, even one that a token limit has cut."""
        last = items[-1] if items else {}
        if self._usage.output_tokens == self._token_limit or last.get("status") == "incomplete":
            return True
        arguments = str(last.get("arguments")).strip()
        return (
            last.get("type") == "function_call" and arguments.startswith("{") and not arguments.endswith("}")
        )

    def reply(self) -> ModelReply | None:
        if self._error is not None:
            code = self._error.get("code")
            words = str(self._error.get("message"))
            error_type = BrokenReplyError if code in (None, "vector_store_timeout") else ModelError
            raise reported_error(words, code) or error_type(f"the response failed with {code!r}", words)
        if self._response is None:
            return None
        reason, items = openai_responses.reason_of(self._response), self._response["output"]
        stop = check_ending(reason, openai_responses.ending(reason))
        parts = (part for item in items for part in item.get("content") or ())
        if self._refused or any(part.get("type") == "refusal" for part in parts):
            stop = "refused"
        if kind := next((item["type"] for item in items if _is_for_the_host(item)), None):
            raise _not_ours(kind)
        if stop == "end" and _count_calls(items) < max(map(_count_calls, (self._begun, self._items))):
            raise BrokenReplyError("the response lacks a call that its stream began")
        if stop == "end" and _is_unfinished(items):
            stop = "paused"
        return ModelReply(self._response, stop, self._usage)


def _count_calls(items: list[Message]) -> int:
    return sum(item.get("type") == "function_call" for item in items)


def _is_for_the_host(item: Message) -> bool:
    if item.get("type") == "shell_call":
        return (item.get("environment") or {}).get("type") in (None, "local")
    return item.get("type") in (*_FOR_THE_HOST, "mcp_approval_request") or item.get("execution") == "client"


def _is_unfinished(items: list[Message]) -> bool:
    """Whether a response has only commentary, or only the work of the provider's own tools."""
    said = [item for item in items if item.get("type") != "reasoning"]
    final = (item for item in said if item.get("phase") != "commentary")
    return bool(said) and not any(item.get("type") in (None, "message", "function_call") for item in final)


def _not_ours(kind: str) -> ModelError:
    return ModelError(f"the model made a call of type {kind!r}, but run_agent runs only the session's tools")


def _usage(counts: Message, input: str, output: str) -> Usage:
    inputs = counts.get(f"{input}_details") or {}
    outputs = counts.get(f"{output}_details") or {}
    read = counts.get(input) or 0
    written = counts.get(output) or 0
    # Some servers count reasoning only in the total.
    unlisted = max((counts.get("total_tokens") or 0) - read - written, 0) if read else 0
    return Usage(
        input_tokens=read,
        output_tokens=written + unlisted,
        cache_read_tokens=inputs.get("cached_tokens") or 0,
        cache_write_tokens=inputs.get("cache_write_tokens") or 0,
        reasoning_tokens=max(outputs.get("reasoning_tokens") or 0, unlisted),
    )
