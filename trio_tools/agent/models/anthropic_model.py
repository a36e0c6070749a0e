from __future__ import annotations

from typing import Any

from ..formats import Message, anthropic_messages, common
from ..model import ModelReply, ModelRequest, Stop, Usage
from .streaming import Collector, StreamingModel, finish, merge

_STOPS: dict[str, Stop] = {
    "pause_turn": "paused",
    "refusal": "refused",
    **dict.fromkeys(anthropic_messages.CUT_OFF, "truncated"),
}
_INPUT_COUNTS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")


class AnthropicModel(StreamingModel):
    """A model behind the Messages API, through an `anthropic.AsyncAnthropic` that you open and close.

    `options` go to `messages.create`. `max_tokens` defaults to 16,384, and `tools` are offered
    beside the session's.
    """

    format = anthropic_messages

    def _parameters(self, request: ModelRequest) -> Message:
        system = {"system": request.system} if request.system else {}
        return {"max_tokens": 16_384, **self.options, **system, "messages": request.messages}

    def _endpoint(self) -> Any:
        return self.client.beta.messages if "betas" in self.options else self.client.messages

    def _collector(self) -> Collector:
        return _MessageCollector()


class _MessageCollector:
    """Unlike the SDK's own collector, this never passes half a call's arguments off as whole."""

    def __init__(self) -> None:
        self._starts: dict[int, Message] = {}
        self._deltas: dict[int, Message] = {}
        self._usage: Message = {}
        self._stop_reason = ""
        self._ended = False

    def add(self, event: Message) -> str | None:
        match event["type"]:
            case "message_start":
                self._usage.update(event["message"].get("usage") or {})
            case "content_block_start":
                self._starts[event["index"]] = event["content_block"]
                self._deltas[event["index"]] = {}
            case "content_block_delta":
                return self._add_delta(event["index"], event["delta"])
            case "message_delta":
                self._stop_reason = event["delta"].get("stop_reason") or self._stop_reason
                self._usage.update(common.without_nulls(event.get("usage") or {}))
            case "message_stop":
                self._ended = True
        return None

    def _add_delta(self, index: int, delta: Message) -> str | None:
        if delta.pop("type") == "citations_delta":
            delta = {"citations": [delta["citation"]]}
        merge(self._deltas[index], delta)
        return delta.get("text")

    def _block(self, index: int) -> Message:
        block = self._starts[index]
        for key, rest in finish(self._deltas[index]).items():
            if key == "partial_json":
                block["input"] = common.arguments_object(rest) if rest else block.get("input")
            else:
                block[key] = block[key] + rest if block.get(key) else rest
        return block

    def reply(self) -> ModelReply | None:
        if not self._ended:
            return None
        body = {"content": [self._block(index) for index in self._starts], "stop_reason": self._stop_reason}
        input_tokens = sum(self._usage.get(count) or 0 for count in _INPUT_COUNTS)
        usage = Usage(input_tokens, self._usage.get("output_tokens") or 0)
        return ModelReply(body, _STOPS.get(self._stop_reason, "end"), usage)
