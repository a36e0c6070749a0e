"""Making results and histories smaller, always with a note for the model on what is missing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from ..results import Result, clip
from .formats import Message, anthropic_messages, common, openai_responses

_RESULTS_IN_A_BUDGET = 4
_SHORTEST = 400
_IMAGE_SIZE = 6000  # the characters that cost as many tokens as a screenshot
_IMAGES = ("image", "image_url", "input_image")
_FILES = ("document", "file", "input_file")
_SHORTENED = "\n[Shortened, because the conversation outgrew the context.]"
_LEFT_OUT = "[{} was left out here, because the provider refused the request that held it.]"
_NO_STEPS = (
    "[The earliest steps were left out, because the conversation outgrew the context. "
    "The calls in them did run. What the user said in them follows.]"
)

Place = tuple[Message, str]
"""A dict, and the key under which it holds text."""


class _Kept:
    """The user's latest prompts, of which an overflow takes nothing."""

    def __init__(self, *contents: str | list[Message]) -> None:
        self.contents = contents
        self.text = "".join(map(common.text_of, contents))
        self.parts = [part for each in contents if isinstance(each, list) for part in each]

    def is_in(self, messages: list[Message]) -> bool:
        said = (holder[key] for holder, key in _said_by("user", messages))
        if self.text:
            return any(text in self.text for text in said)
        return any(part in self.parts for part in _parts(messages))

    def other_attachments(self, messages: list[Message]) -> list[Message]:
        return [part for part in _attachments(messages) if part not in self.parts]


def last_prompt(history: list[Message]) -> str | list[Message]:
    """What the user said last, in a history that the caller made."""
    for message in reversed(history):
        if message.get("role") == "user" and common.text_of(content := message["content"]):
            return content if isinstance(content, str) else [p for p in content if p["type"] != "tool_result"]
    return ""


def share_budget(results: list[Result]) -> list[Result]:
    """Cut the longest texts of a batch to one length, so that together they fill four text limits."""
    if len(results) <= _RESULTS_IN_A_BUDGET:
        return results
    left = _RESULTS_IN_A_BUDGET * results[0].text_limit.bytes
    sizes = [len(result.text.encode(errors="replace")) for result in results]
    for index, size in enumerate(sorted(sizes)):
        share = max(left // (len(sizes) - index), _SHORTEST)
        if size > share:
            note = "\n[Shortened, because the results of one reply share a budget. Make fewer calls at once.]"
            return [
                replace(result, text=_clip(result.text, share, note)) if size > share else result
                for result, size in zip(results, sizes, strict=True)
            ]
        left -= size
    return results


def without_older_images(messages: Sequence[Message]) -> list[Message]:
    """A copy without the older half of its images and files."""
    history: list[Message] = common.plain(messages)
    attachments = _attachments(history)
    for part in attachments[: (len(attachments) + 1) // 2]:
        _leave_out(part)
    return history


def shorten(messages: list[Message], prompts: Sequence[str | list[Message]]) -> list[Message]:
    """A smaller copy with `prompts` whole, by the gentlest way that saves a fifth, or else the best.

    If no way saves anything, it is `messages`.
    """
    size = _size(messages)
    kept = _Kept(*prompts)
    best = messages
    for cut in (_clip_old_results, _halve_long_texts, _drop_old_steps, _drop_every_step):
        if _size(best) < 0.8 * size or (cut is _drop_every_step and best is not messages):
            break
        copy = common.plain(messages)
        cut(copy, kept)
        if _size(copy) < min(_size(best), 0.99 * size):
            best = copy
    return best


def drop_stale_thinking(old: Sequence[Message], new: list[Message]) -> list[Message]:
    """Anthropic refuses a thinking block once any message before it has changed."""
    same = next((i for i, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), len(new))
    return new[:same] + list(map(_without_thinking_blocks, new[same:]))


def without_thinking(messages: Sequence[Message]) -> list[Message]:
    """Also where the proxies that serve Claude through Chat Completions keep it."""
    return [
        {key: value for key, value in message.items() if key not in ("reasoning_details", "thinking_blocks")}
        for message in map(_without_thinking_blocks, messages)
    ]


def _without_thinking_blocks(message: Message) -> Message:
    parts = message.get("content")
    if not isinstance(parts, list):
        return message
    return {**message, "content": [part for part in parts if not _is_sealed_thinking(part)]}


def _is_sealed_thinking(part: Message) -> bool:
    return part.get("type") in anthropic_messages.THINKING and ("signature" in part or "data" in part)


def _clip_old_results(history: list[Message], prompt: _Kept) -> None:
    """Oldest first, until half of the history is gone. The model has yet to read the last step's."""
    excess = _size(history) // 2
    for message in history[: max(_reply_starts(history), default=0)]:
        if excess <= 0:
            break
        before = _size(message)
        for holder, key in _result_texts([message]):
            holder[key] = _clip(holder[key], _SHORTEST, _SHORTENED)
        for part in prompt.other_attachments([message]):
            _leave_out(part)
        excess -= before - _size(message)


def _halve_long_texts(history: list[Message], prompt: _Kept) -> None:
    """The newest step's words, results and attachments, and whatever the user said before `prompt`."""
    newest = _newest(history)
    for holder, key in (*_said_by("assistant", newest), *_result_texts(newest), *_said_by("user", history)):
        if holder[key] not in prompt.text:
            holder[key] = _clip(holder[key], max(len(holder[key]) // 2, _SHORTEST), _SHORTENED)
    attachments = prompt.other_attachments(newest)
    images = [part for part in attachments if _is_image(part)]
    for part in [part for part in attachments if not _is_image(part)] + images[:-1:2]:
        _leave_out(part)


def _drop_old_steps(history: list[Message], prompt: _Kept) -> None:
    """Up to half of the history."""
    size = _size(history)
    dropped = end = 0
    for start in _reply_starts(history):
        dropped += _size(history[end:start])
        end = start
        if dropped > size / 2:
            break
    _drop_until(end, history, prompt)


def _drop_every_step(history: list[Message], prompt: _Kept) -> None:
    """The last resort, and never for a step that the latest prompt led to: the model would only repeat it."""
    if prompt.is_in(_newest(history)):
        _drop_until(len(history), history, prompt)


def _drop_until(end: int, history: list[Message], prompt: _Kept) -> None:
    """A note takes their place, with the user's words in them."""
    dropped = history[:end]
    said = (holder[key] for holder, key in _said_by("user", dropped))
    earlier = "\n\n".join(text for text in said if text != _NO_STEPS and text not in prompt.text)
    earlier = _clip(earlier, max(_size(history) // 10, _SHORTEST), "")
    latest = [common.plain(each) for each in prompt.contents if _Kept(each).is_in(dropped)]
    rules = [message for message in dropped if message.get("role") in ("system", "developer")]
    history[:end] = rules + [
        {"role": "user", "content": each} for each in (_NO_STEPS, earlier, *latest) if each
    ]


def _newest(history: list[Message]) -> list[Message]:
    return history[max(_reply_starts(history), default=0) :]


def _reply_starts(history: list[Message]) -> list[int]:
    """Where a history may be cut with no call parted from its result."""
    from_model = [openai_responses.is_from_model(message) for message in history]
    return [index for index in range(1, len(history)) if from_model[index] and not from_model[index - 1]]


def _clip(text: str, size: int, note: str) -> str:
    if len(text.encode(errors="replace")) <= size:
        return text
    return clip(text.removesuffix(note), size - len(note), size) + note


def _parts(messages: list[Message]) -> Iterator[Message]:
    """Each message and each part of one, however nested."""
    for message in messages:
        yield message
        for key in ("content", "output"):
            if isinstance(parts := message.get(key), list):
                yield from _parts(parts)


def _texts(holder: Message, key: str) -> list[Place]:
    if isinstance(content := holder.get(key), list):
        return [(part, "text") for part in content if isinstance(part.get("text"), str)]
    return [(holder, key)] if isinstance(content, str) else []


def _result_texts(messages: list[Message]) -> Iterator[Place]:
    for part in _parts(messages):
        if part.get("role") == "tool" or part.get("type") == "tool_result":
            yield from _texts(part, "content")
        elif part.get("type") in openai_responses.RESULTS:
            yield from _texts(part, "output")


def _said_by(role: str, messages: list[Message]) -> Iterator[Place]:
    for message in messages:
        if message.get("role") == role:
            yield from _texts(message, "content")


def _is_image(part: Message) -> bool:
    return part.get("type") in _IMAGES


def _attachments(messages: list[Message]) -> list[Message]:
    return [part for part in _parts(messages) if part.get("type") in _IMAGES + _FILES]


def _leave_out(part: Message) -> None:
    what = "An image" if _is_image(part) else "A file"
    kind = "input_text" if part["type"].startswith("input_") else "text"
    part.clear()
    part.update(type=kind, text=_LEFT_OUT.format(what))


def _size(value: Any) -> int:
    if isinstance(value, dict):
        return _IMAGE_SIZE if _is_image(value) else sum(map(_size, value.values()))
    if isinstance(value, list | tuple):
        return sum(map(_size, value))
    return len(value) if isinstance(value, str) else 1
