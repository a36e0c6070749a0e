"""A result in the making: what a call has said, what it raised, and what hooks make of it."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import trio

from ..scopes import frozen_time
from .data import Data, as_data
from .reply import ErrorInfo, Image, Reply, Status
from .result import Result, compose_text, describe_calls, has_text
from .text import OutputBuffer, Section, TextLimit, fit

_TOLD_IN_TEXT = ("status", "value", "output", "error", "calls")


@dataclass(slots=True)
class Draft:
    """What a call has said and done so far. It reaches the result however the call ends."""

    id: str
    name: str
    text_limit: TextLimit
    shows_calls: bool
    """A program's or a sub-agent's nested calls are the model's business; an ordinary tool's are not."""
    output: OutputBuffer = field(default_factory=OutputBuffer)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    images: list[Image] = field(default_factory=list)
    metadata: dict[str, Any] = field(default_factory=dict)
    line: int | None = None
    calls: list[Any] = field(default_factory=list)
    """A `Result` for each nested call, once it has one."""
    arguments: list[object] = field(default_factory=list)
    """What each nested call was given."""
    _body: str | None = None  # stands in for the value in the text
    _show_output: bool = True
    _hook_set_text: bool = False

    def finish(self, data: Data, problem: Reply | None, **fields: Any) -> Result:
        """The result for what the tool returned. A `problem` overrides the status of that."""
        reply = data.reply or Reply()
        self._body = reply.text
        self._show_output = reply.show_output
        ending = problem or reply
        status = Status(ending.status)
        error = ending.error
        metadata = dict(self.metadata)
        if status is Status.TIMEOUT:
            metadata["timeout"] = True
        if error is None and status is not Status.OK:
            error = ErrorInfo(str(status), f"{self.name}: {status}.")
        if error is not None and error.line is None and self.line is not None:
            error = dataclasses.replace(error, line=self.line)
        result = Result(
            self.id,
            self.name,
            status,
            data.value,
            images=(*data.images, *reply.images, *self.images),
            output=self.output.getvalue(),
            error=error,
            calls=tuple(self.calls),
            warnings=(*self.warnings, *data.warnings),
            metadata=metadata,
            text_limit=self.text_limit,
            data=data,
            **fields,
        )
        vars(result)["text"] = self._compose(result)
        return result

    async def revise(self, old: Result, new: Result) -> Result:
        """What a hook made of `old`, as this call's result, with a bounded text that tells no more than it.

        `dataclasses.replace(result, value=redacted)` carries the old text along, secret and all.
        """
        # Asked first, since reading a text composes it.
        is_from_scratch = new is not old and not has_text(new)
        sets_text = not is_from_scratch and new.text is not old.text
        changed = {name for name in _TOLD_IN_TEXT if getattr(new, name) is not getattr(old, name)}
        if is_from_scratch:
            changed = set(_TOLD_IN_TEXT)
            self._hook_set_text = False
        revised = await self._with_fresh_data(old, new, value_changed="value" in changed and not sets_text)
        if sets_text:
            self._hook_set_text = True
            return _with_warnings_in_text(revised, [])  # which bounds it
        if self._hook_set_text:
            if changed:
                raise ValueError(
                    f"an earlier hook set this result's text, so a hook that changes {min(changed)} must too"
                )
            added = [each for each in new.warnings if each not in old.warnings]
            return _with_warnings_in_text(revised, added)
        if changed & {"status", "error"}:
            self.notes.clear()
        if changed & {"status", "error", "value"}:
            self._body = None
        return dataclasses.replace(revised, text=self._compose(revised))

    async def _with_fresh_data(self, old: Result, new: Result, value_changed: bool) -> Result:
        """A hook may have changed the value, even in place. The warnings about its data change with it."""
        data = await _refreshed(new.data)
        warnings = [each for each in new.warnings if each not in old.data.warnings]
        text_shows_value = self._body is None or value_changed
        if text_shows_value:
            warnings += data.warnings
        return dataclasses.replace(
            new, id=self.id, text_limit=self.text_limit, data=data, warnings=tuple(warnings)
        )

    def _compose(self, result: Result) -> str:
        calls = None
        arguments_match = len(result.calls) == len(self.arguments)  # unless a hook has changed the calls
        if self.shows_calls and not result.ok and arguments_match:
            calls = describe_calls(result.calls, self.arguments)
        return compose_text(
            result, body=self._body, notes=self.notes, calls=calls, show_output=self._show_output
        )


async def _refreshed(data: Data) -> Data:
    if not data.stand_ins:
        return as_data(data.value)
    with frozen_time():  # a `repr` may be slow
        return await trio.to_thread.run_sync(as_data, data.value, abandon_on_cancel=True)


def add_warning(result: Result, warning: str) -> Result:
    return _with_warnings_in_text(
        dataclasses.replace(result, warnings=(*result.warnings, warning)), [warning]
    )


def _with_warnings_in_text(result: Result, warnings: list[str]) -> Result:
    sections = [Section(result.text), *(Section(f"Warning: {each}") for each in warnings)]
    return dataclasses.replace(result, text=fit(sections, result.text_limit))


def failure(kind: str, message: str, status: Status = Status.FAILED) -> Reply:
    """A reply that has an error and no value."""
    return Reply(status=status, error=ErrorInfo(kind, message))
