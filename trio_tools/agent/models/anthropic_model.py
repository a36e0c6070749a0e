"""The adapter for Anthropic's Messages API."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ..formats import Message, anthropic_messages, common
from ..model import BrokenReplyError, ModelReply, ModelRequest, Usage
from .streaming import Collector, StreamingModel, check_ending, finish, merge


class AnthropicModel(StreamingModel):
    """A model behind the Messages API, through an `anthropic.AsyncAnthropic` that you open and close.

    `options` go to `messages.create`. `max_tokens` defaults to 16,384, and `tools` are offered
    beside the session's. Prompts are cached unless you pass `cache_control`, which may be `None`,
    or mark blocks yourself.
    """

    format = anthropic_messages

    async def respond(self, request: ModelRequest) -> ModelReply:
        """Stream one reply, in the container of the last one unless that has expired."""
        try:
            return await super().respond(request)
        except Exception as error:
            refused = getattr(error, "status_code", None) in (400, 404)
            if not (request.state and refused and "container" in str(error).lower()):
                raise
        return await super().respond(replace(request, state={}))

    def _parameters(self, request: ModelRequest) -> Message:
        parameters = {"max_tokens": 16_384, **self.options, "messages": request.messages}
        if request.system:
            parameters["system"] = request.system
        if id := request.state.get("container"):
            chosen = parameters.get("container")
            parameters["container"] = {"id": id, **chosen} if isinstance(chosen, dict) else chosen or id
        if "cache_control" not in parameters:
            _mark_for_caching(parameters)
        elif parameters["cache_control"] is None:
            del parameters["cache_control"]
        return parameters

    def _endpoint(self) -> Any:
        return self.client.beta.messages if "betas" in self.options else self.client.messages

    def _collector(self, request: ModelRequest) -> Collector:
        return _MessageCollector(request)


def _mark_for_caching(parameters: Message) -> None:
    """Marks blocks, since Bedrock refuses the request's own `cache_control`.

    The system prompt's mark serves other sessions. The provider looks back only 20 blocks from a mark,
    so the end of the previous request keeps its own.
    """
    messages = list(parameters["messages"])
    system = {"content": parameters.get("system")}
    holders = (system, {"content": parameters.get("tools")}, *messages)
    if any("cache_control" in block for each in holders for block in anthropic_messages.blocks_of(each)):
        return  # a request may have only four
    for index in [index for index, message in enumerate(messages) if message["role"] == "user"][-2:]:
        messages[index] = _marked(messages[index])
    parameters["messages"] = messages
    if system["content"]:
        parameters["system"] = _marked(system)["content"]


def _marked(message: Message) -> Message:
    *blocks, last = anthropic_messages.blocks_of(message)
    return {**message, "content": [*blocks, {**last, "cache_control": {"type": "ephemeral"}}]}


class _MessageCollector:
    """Unlike the SDK's own collector, this never passes half a call's arguments off as whole."""

    def __init__(self, request: ModelRequest) -> None:
        self._request = request
        self._starts: dict[int, Message] = {}
        self._deltas: dict[int, Message] = {}
        self._open: set[int] = set()
        self._incomplete: Message | None = None
        self._message: Message = {}
        self._usage: Message = {}
        self._ended = False

    def add(self, event: Message) -> None:
        match event["type"]:
            case "message_start" if self._starts:
                raise BrokenReplyError("the stream started again")
            case "message_start":
                self._update(event["message"], event["message"].get("usage"))
            case "content_block_start":
                self._starts[event["index"]] = event["content_block"]
                self._deltas[event["index"]] = {}
                self._incomplete = None  # a fallback model has taken over
                self._open.add(event["index"])
            case "content_block_delta":
                self._add_delta(event["index"], event["delta"])
            case "content_block_stop" if event.get("incomplete"):
                self._incomplete = self._take_block(event["index"])
            case "content_block_stop":
                self._open.discard(event["index"])
            case "message_delta":
                self._update(event["delta"], event.get("usage"))
            case "message_stop":
                self._ended = True

    def _update(self, fields: Message, usage: Message | None) -> None:
        self._message.update(common.without_nulls(fields))
        self._usage.update(common.without_nulls(usage or {}))
        self._request.on_usage(_usage(self._usage))

    def _add_delta(self, index: int, delta: Message) -> None:
        kind = delta.pop("type")
        delta.pop("estimated_tokens", None)  # a hint for a progress bar, which the API would refuse
        if kind in ("signature_delta", "compaction_delta"):
            self._starts[index].update(delta)
        else:
            merge(self._deltas[index], {"citations": [delta["citation"]]} if "citation" in delta else delta)
        if text := delta.get("text"):
            self._request.on_text(text)
        if thinking := delta.get("thinking"):
            self._request.on_thinking(thinking)

    def _take_block(self, index: int) -> Message:
        block = self._starts.pop(index)
        deltas = finish(self._deltas.pop(index))
        if streamed := deltas.pop("partial_json", ""):  # Anthropic streams nothing for `{}`
            block["input"] = common.arguments_object(streamed) or ({} if "{" in streamed else None)
        elif index in self._open and block["type"] == "tool_use":
            block["input"] = block.get("input") or None  # they may have been yet to come
        for key, rest in deltas.items():
            block[key] = block[key] + rest if block.get(key) else rest
        return block

    def reply(self) -> ModelReply | None:
        if not self._ended:
            return None
        reason = self._message.get("stop_reason") or "no reason"
        if self._incomplete and anthropic_messages.ending(reason) in ("end", "paused"):
            reason = "an incomplete block"
        has_calls = any(block["type"].endswith("tool_use") for block in self._starts.values())
        stop = check_ending(reason, anthropic_messages.ending(reason), has_calls)
        content = [self._take_block(index) for index in list(self._starts)]
        if self._incomplete and self._incomplete["type"] in ("text", "tool_use"):
            content.append(self._incomplete)  # the format takes the last block of such a reply as cut off
        container = self._message.get("container")
        state = {"container": container["id"]} if container else self._request.state
        return ModelReply({"content": content, "stop_reason": reason}, stop, _usage(self._usage), state)


def _usage(counts: Message) -> Usage:
    read = counts.get("cache_read_input_tokens") or 0
    written = counts.get("cache_creation_input_tokens") or 0
    total = (counts.get("input_tokens") or 0) + read + written
    thinking = (counts.get("output_tokens_details") or {}).get("thinking_tokens") or 0
    # The provider leaves these out of its own totals.
    aside = (
        each for each in counts.get("iterations", ()) if each["type"] in ("compaction", "advisor_message")
    )
    return sum(map(_usage, aside), Usage(total, counts.get("output_tokens") or 0, read, written, thinking))
