"""The adapter for Anthropic's Messages API."""

from __future__ import annotations

from collections.abc import AsyncIterator
from dataclasses import dataclass, field, replace
from typing import Any

from ..formats import Message, anthropic_messages, common
from ..model import BrokenReplyError, ModelReply, ModelRequest, Usage
from .streaming import StreamingModel, check_ending, finish, merge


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

    async def _read(self, events: AsyncIterator[Message], request: ModelRequest) -> ModelReply | None:
        message: Message = {}
        counts: Message = {}
        blocks: dict[int, _Block] = {}
        incomplete = None
        ended = False
        async for event in events:
            match event["type"]:
                case "message_start" if blocks:
                    raise BrokenReplyError("the stream started again")
                case "message_start" | "message_delta":
                    news = event.get("message") or {**event["delta"], "usage": event.get("usage")}
                    message.update(common.without_nulls(news))
                    counts.update(common.without_nulls(news.get("usage") or {}))
                    request.on_usage(_usage(counts))
                case "content_block_start":
                    blocks[event["index"]] = _Block(event["content_block"])
                    incomplete = None  # a fallback model has taken over
                case "content_block_delta":
                    blocks[event["index"]].add(event["delta"], request)
                case "content_block_stop" if event.get("incomplete"):
                    incomplete = blocks.pop(event["index"]).assemble()
                case "content_block_stop" if event["index"] in blocks:
                    blocks[event["index"]].has_stopped = True
                case "message_stop":
                    ended = True
        if not ended:
            return None

        content = [block.assemble() for block in blocks.values()]
        reason = message.get("stop_reason") or "no reason"
        if incomplete and common.ending(reason) in ("end", "paused"):
            reason = "an incomplete block"
        has_calls = any(block["type"].endswith("tool_use") for block in content)
        stop = check_ending(reason, has_calls)
        if incomplete and incomplete["type"] in ("text", "tool_use"):
            content.append(incomplete)  # the format takes the last block of such a reply as cut off
        state = {"container": message["container"]["id"]} if message.get("container") else request.state
        return ModelReply({"content": content, "stop_reason": reason}, stop, _usage(counts), state)


@dataclass
class _Block:
    start: Message
    deltas: Message = field(default_factory=dict)
    has_stopped: bool = False

    def add(self, delta: Message, request: ModelRequest) -> None:
        kind = delta.pop("type")
        delta.pop("estimated_tokens", None)  # a hint for a progress bar, which the API would refuse
        if kind in ("signature_delta", "compaction_delta"):
            self.start.update(delta)
        else:
            merge(self.deltas, {"citations": [delta["citation"]]} if "citation" in delta else delta)
        if text := delta.get("text"):
            request.on_text(text)
        if thinking := delta.get("thinking"):
            request.on_thinking(thinking)

    def assemble(self) -> Message:
        block = self.start
        deltas = finish(self.deltas)
        if streamed := deltas.pop("partial_json", ""):  # Anthropic streams nothing for `{}`
            block["input"] = common.arguments_object(streamed) or ({} if "{" in streamed else None)
        elif not self.has_stopped and block["type"] == "tool_use":
            block["input"] = block.get("input") or None  # they may have been yet to come
        for key, rest in deltas.items():
            block[key] = block[key] + rest if block.get(key) else rest
        return block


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
