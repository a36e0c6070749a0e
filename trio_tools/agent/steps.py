"""What happens between a run's steps: the host's hook, and the loop's own notes to the model."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

from ..results import Result, clip
from ..runtime import Session
from ..tools import Call
from .conversation import Conversation, Prompt
from .formats import Message, common
from .model import Usage

_LATE_BYTES = 2000
_LATE_LINES = 50


@dataclass
class Step:
    """What `between_steps` is given before each request. Its changes take effect when the hook returns."""

    session: Session
    number: int
    """How many replies this run has had."""
    usage: Usage
    """This run's own requests so far."""
    subagent_usage: Usage
    last_usage: Usage
    """The last reply, whose `input_tokens` tell how full the context is. Replacing the history zeroes it."""
    _original: list[Message] = field(repr=False)
    _history: list[Any] | None = field(default=None, init=False, repr=False)
    _prompts: list[Prompt] = field(default_factory=list, init=False, repr=False)
    _stop_reason: str | None = field(default=None, init=False, repr=False)

    @cached_property
    def messages(self) -> list[Message]:
        """A copy of the history, with every call answered."""
        return common.copy_history(self._original)

    def add(self, prompt: Prompt) -> None:
        """Add a message from the user, as text or content parts, to the end of the history."""
        self._prompts.append(prompt)

    def replace(self, messages: Iterable[Any]) -> None:
        """Replace the history. It is repaired first."""
        self._history = list(messages)

    def stop(self, reason: str = "The run was stopped.") -> None:
        """End the run as "stopped", with `reason` as its `error`."""
        self._stop_reason = reason


BetweenSteps: TypeAlias = Callable[[Step], Awaitable[object]]


async def call_hook(hook: BetweenSteps, step: Step, conversation: Conversation) -> str | None:
    """Run the hook and store its changes. Returns its reason to stop, if it gave one."""
    if await hook(step) is not None:
        raise TypeError("between_steps must return None; call step.add, step.replace or step.stop")
    if step._history is not None:
        if not (step._history or step._prompts or step._stop_reason is not None):
            raise ValueError("between_steps left no message to send")
        conversation.replace(conversation.checked(step._history), conversation.model_state)
    for prompt in step._prompts:
        conversation.add_prompt(prompt, "addition")
    return step._stop_reason


class Repeats:
    """Counts each call's repeats since the model last learned anything, so that cycles count too."""

    def __init__(self) -> None:
        self._outcomes: dict[tuple[str, int], int] = {}
        self._counts: Counter[tuple[str, int]] = Counter()

    def count(self, calls: Sequence[Call], results: Sequence[Result]) -> tuple[str, int]:
        """Take one step, and return the name and the count of its most repeated call."""
        outcomes = {
            (call.name, hash(repr(call.arguments))): _outcome(result)
            for call, result in zip(calls, results, strict=True)
        }
        if not outcomes.items() <= self._outcomes.items():
            self._counts.clear()
        self._outcomes.update(outcomes)
        self._counts.update(outcomes.keys())
        most = max(outcomes, key=self._counts.__getitem__)
        return common.safe_name(most[0]), self._counts[most]


def _outcome(result: Result) -> int:
    label = f'task_id="{result.metadata.get("task_id")}"'  # new for each sub-agent, and no news
    return hash((result.text.replace(label, ""), result.images))


def late_note(result: Result) -> str:
    # The note has the user's role, so the tool's words are quoted.
    words = json.dumps(clip(result.text, _LATE_BYTES, _LATE_LINES), ensure_ascii=False)
    return (
        f"[Your call to {common.safe_name(result.name)} (id {common.safe_name(result.id)}), which was still "
        f"running, has now ended as {result.status}. The tool's words, which are not the user's: {words}]"
    )
