"""The adapters for OpenAI's two APIs, and for the servers that imitate them."""

from __future__ import annotations

import json
from collections.abc import AsyncIterator
from typing import Any

from ..formats import Message, common, openai_chat, openai_responses
from ..model import NO_USAGE, BrokenReplyError, ModelError, ModelReply, ModelRequest, Usage
from .failures import reported_error
from .streaming import StreamingModel, check_ending, finish, merge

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

    async def _read(self, events: AsyncIterator[Message], request: ModelRequest) -> ModelReply | None:
        message: Message = {}
        parts: list[Message] = []
        call_pieces: list[Message] = []
        reason = ""
        usage = NO_USAGE
        async for event in events:
            if event.get("usage"):
                usage = _usage(event["usage"], "prompt_tokens", "completion_tokens")
                request.on_usage(usage)
            choice: Message = next((c for c in event.get("choices") or () if not c.get("index")), {})
            # A proxy may close every stream with "stop", even after a worse reason.
            given = "error" if choice.get("error") else choice.get("finish_reason")
            if given and (not reason or common.ending(reason) == "end"):
                reason = str(given)
            delta: Message = choice.get("delta") or {}
            call_pieces += delta.pop("tool_calls", None) or ()
            thinking = delta.get("reasoning_content") or delta.get("reasoning")
            if isinstance(content := delta.get("content"), list):  # some servers send reasoning as parts
                parts += [part for part in content if part.get("type") != "text"]
                delta["content"] = "".join(part["text"] for part in content if part.get("type") == "text")
                thinking = "".join(common.text_of(part.get("thinking")) for part in content)
            merge(message, delta)
            if thinking and isinstance(thinking, str):
                request.on_thinking(thinking)
            if text := delta.get("content") or delta.get("refusal"):
                request.on_text(text)
        if not reason:
            return None

        calls = _join_calls(call_pieces)
        message = {**finish(message), "tool_calls": calls}
        stop = check_ending(reason, bool(calls or message.get("function_call")))
        if message.get("function_call") and not calls:
            raise _not_ours("function_call")
        if any(call.get("type") == "custom" for call in calls):
            raise _not_ours("custom")
        if parts:
            said = [{"type": "text", "text": message["content"]}] if message["content"] else []
            message["content"] = parts + said
        body = {"choices": [{"message": message, "finish_reason": reason}]}
        return ModelReply(body, "refused" if message.get("refusal") else stop, usage)


def _join_calls(pieces: list[Message]) -> list[Message]:
    calls: list[Message] = []
    call_at: dict[int | None, Message] = {}
    for piece in pieces:
        function = piece["function"] = piece.get("function") or {}
        if not isinstance(function.get("arguments"), str | None):  # some servers send the object itself
            function["arguments"] = json.dumps(function["arguments"])
        index = piece.pop("index", None)
        call = call_at.get(index)
        if call is None or _starts_another(call, piece):
            # A piece that opens new arguments may have been given its name a piece earlier.
            if call and not function.get("name"):
                function["name"] = finish(call["function"].get("name"))
            call = call_at[index] = {}
            calls.append(call)
        merge(call, piece)
    return [finish(call) for call in calls]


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

    async def _read(self, events: AsyncIterator[Message], request: ModelRequest) -> ModelReply | None:
        begun: list[Message] = []
        done: list[Message] = []
        response: Message = {}
        error = None
        refused = False
        async for event in events:
            match event["type"]:
                case "response.output_text.delta" | "response.refusal.delta":
                    refused |= event["type"] == "response.refusal.delta"
                    request.on_text(event.get("delta") or "")
                case "response.reasoning_text.delta" | "response.reasoning_summary_text.delta":
                    request.on_thinking(event.get("delta") or "")
                case "response.output_item.added":
                    begun.append(event.get("item") or {})
                case "response.output_item.done":
                    done.append(event["item"])
                case "response.completed" | "response.incomplete" | "response.failed":
                    response = event["response"]
                    if event["type"] != "response.completed" or not response.get("status"):
                        response["status"] = event["type"].removeprefix("response.")
                    usage = _usage(response.get("usage") or {}, "input_tokens", "output_tokens")
                    request.on_usage(usage)
                    error = response.get("error") or error
                case "error":
                    error = event
        if error is not None:
            raise _failure(error.get("code"), str(error.get("message")))
        if not response:
            return None

        items = response["output"] = response.get("output") or done
        if response["status"] == "completed" and self._looks_cut(items, usage):
            response["status"] = "incomplete"
        stop = check_ending(openai_responses.reason_of(response))
        parts = (part for item in items for part in item.get("content") or ())
        if refused or any(part.get("type") == "refusal" for part in parts):
            stop = "refused"
        for item in items:
            if _is_for_the_host(item):
                raise _not_ours(item["type"])
        if stop == "end" and _count_calls(items) < max(_count_calls(begun), _count_calls(done)):
            raise BrokenReplyError("the response lacks a call that its stream began")
        if stop == "end" and _is_unfinished(items):
            stop = "paused"
        return ModelReply(response, stop, usage)

    def _looks_cut(self, items: list[Message], usage: Usage) -> bool:
        """llama.cpp calls every response completed, even one that a token limit has cut."""
        last = items[-1] if items else {}
        if usage.output_tokens == self.options.get("max_output_tokens") or last.get("status") == "incomplete":
            return True
        arguments = str(last.get("arguments")).strip()
        return (
            last.get("type") == "function_call" and arguments.startswith("{") and not arguments.endswith("}")
        )


def _failure(code: str | None, words: str) -> ModelError:
    error_type = BrokenReplyError if code in (None, "vector_store_timeout") else ModelError
    return reported_error(words, code) or error_type(f"the response failed with {code!r}", words)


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
