"""The calls in flight on one connection, and what their server reports and asks meanwhile."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from typing import Any

import trio
from mcp import Client, MCPError, types

from ..runtime import Context, Session
from .downstream import LONGEST_WAIT, Downstream
from .transport import Json

_ROOTS_TIMEOUT = 30.0
_WAIT_TO_BE_ASKED = 1.0  # for a server that was told of new roots
_TIME_TO_APPLY_ROOTS = 0.1  # nothing in the protocol says when it has


class Calls:
    def __init__(self, downstream: Downstream | None) -> None:
        self.idle = trio.Event()
        self.idle.set()
        self.missed_roots = False
        """The server asked for them when the client could not be asked."""
        self._roots_on_offer: Json | None = None
        self._roots_taken = trio.Event()
        self._downstream = downstream
        self._tokens = count(1)
        self._in_flight: dict[str, tuple[Context[Any], list[trio.CancelScope]]] = {}

    @contextmanager
    def track(self, ctx: Context[Any]) -> Iterator[int]:
        """Gives the call's progress token."""
        if not self._in_flight:
            self.idle = trio.Event()
        token = next(self._tokens)
        questions: list[trio.CancelScope] = []
        self._in_flight[str(token)] = ctx, questions
        try:
            yield token
        finally:
            for question in questions:
                question.cancel()
            del self._in_flight[str(token)]
            if not self._in_flight:
                self.idle.set()

    def report_progress(self, report: Json) -> None:
        if call := self._in_flight.get(str(report.get("progressToken"))):
            message = report.get("message")
            numbers = _number(report.get("progress")), _number(report.get("total"))
            call[0].progress(*numbers, message if isinstance(message, str) else None)

    def client_options(self) -> dict[str, Any]:
        """For the SDK's client. Behind the gateway, a server is offered just what the real client offers."""
        if self._downstream is None:
            return {"elicitation_callback": self._on_elicitation}
        options: dict[str, Any] = {}
        if modes := self._downstream.capabilities.elicitation:
            options["elicitation_callback"] = self._on_elicitation
            if hasattr(Client, "elicitation_capabilities"):  # SDK 2.3 always offers both modes
                options["elicitation_capabilities"] = modes
        if self._downstream.capabilities.roots:
            options["list_roots_callback"] = self._on_list_roots
        return options

    async def answer(self, method: str, params: Json, ctx: Context[Any]) -> Json:
        """The input that a server needs for this call."""
        if method == "elicitation/create":
            elicitations = self._downstream.elicitations if self._downstream else []
            elicitations.append((ctx.call_id, params))
            try:
                answer = await ctx.ask(params)
            finally:
                elicitations.remove((ctx.call_id, params))
            if isinstance(answer, bool):
                return {"action": "accept" if answer else "decline"}
            try:
                return types.ElicitResult.model_validate(answer).model_dump(by_alias=True, exclude_none=True)
            except ValueError:
                message = 'The answer must be True, False, or like {"action": "accept", "content": {...}}.'
                raise MCPError(types.INVALID_PARAMS, message) from None
        if method == "roots/list" and self._downstream is not None:
            return await self._downstream.ask(method, params, ctx.call_id)
        raise MCPError(types.INVALID_REQUEST, f"The server needs {method}, which is not supported.")

    async def _on_elicitation(self, _: object, params: types.ElicitRequestParams) -> types.ElicitResult:
        """An older server does not say which call a question is for, so all of them wait."""
        question = params.model_dump(by_alias=True, exclude_unset=True)
        if not self._in_flight and self._downstream is not None:
            answer = {"action": "cancel"}
            with trio.move_on_after(LONGEST_WAIT):
                answer = await self._downstream.ask("elicitation/create", question)
            return types.ElicitResult.model_validate(answer)
        candidates = list(self._in_flight.values())
        sessions = {_topmost(ctx.session) for ctx, _ in candidates}
        if len(sessions) > 1 and self._downstream is None:  # the gateway's sessions all have one client
            raise MCPError(types.INVALID_REQUEST, "Several sessions have calls in flight, so none was asked.")
        with ExitStack() as pauses:
            for ctx, _ in candidates:
                pauses.enter_context(ctx.paused())
            for ctx, questions in reversed(candidates):
                if (ctx, questions) in self._in_flight.values():
                    with trio.CancelScope() as scope:
                        questions.append(scope)
                        answer = await self.answer("elicitation/create", question, ctx)
                        return types.ElicitResult.model_validate(answer)
        return types.ElicitResult(action="cancel")

    async def offer_roots(self, ctx: Context[Any], notify: Callable[[str, Json], Awaitable[None]]) -> None:
        """Have an older server ask again, now that there is a request in which to ask a newer client."""
        with suppress(MCPError):  # not every request can carry a question
            self._roots_on_offer = await self.answer("roots/list", {}, ctx)
            await notify("notifications/roots/list_changed", {})
            with trio.move_on_after(_WAIT_TO_BE_ASKED):
                await self._roots_taken.wait()
            await trio.sleep(_TIME_TO_APPLY_ROOTS)
            self.missed_roots = False
        self._roots_on_offer = None
        self._roots_taken = trio.Event()

    async def _on_list_roots(self, _: object) -> types.ListRootsResult:
        assert self._downstream is not None
        self._roots_taken.set()
        with suppress(MCPError), trio.move_on_after(_ROOTS_TIMEOUT):
            roots = self._roots_on_offer or await self._downstream.ask("roots/list", {})
            return types.ListRootsResult.model_validate(roots)
        self.missed_roots = True
        self._roots_taken = trio.Event()
        raise MCPError(types.INVALID_REQUEST, "The client's roots are not known yet.")


def _topmost(session: Session) -> Session:
    return session if session.parent is None else _topmost(session.parent)


def _number(value: object) -> float | None:
    return value if isinstance(value, int | float) and abs(value) < 1e308 else None
