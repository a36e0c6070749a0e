"""The gateway's client: its requests in flight, and what it is told and asked, in either style of protocol.

Since protocol 2026-07-28 a server sends no requests. It answers `input_required`, and the client repeats
its own request with the input. The work goes on meanwhile, so a request may last several *rounds*.
"""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import Any

import trio
from mcp import MCPError, types
from mcp.server import ServerRequestContext
from mcp.server.session import ServerSession
from mcp.server.subscriptions import InMemorySubscriptionBus
from mcp.shared.message import SessionMessage
from mcp.shared.subscriptions import SUBSCRIPTION_ID_META_KEY, event_from_wire
from pydantic import RootModel

from ..results import Event, Result
from ..runtime import Context, Session
from .transport import Json, Outbox

_MAX_CALLS = 100  # each may leave a reply for a client that has stopped reading
LONGEST_WAIT = 3600.0  # seconds for a client to come back, where no call has a deadline running
_ids = count(1)
_MAY_NEED_INPUT = ("tools/call", "prompts/get", "resources/read")
_OF_ONE_HOP = (
    types.PROTOCOL_VERSION_META_KEY,
    types.CLIENT_INFO_META_KEY,
    types.CLIENT_CAPABILITIES_META_KEY,
    types.LOG_LEVEL_META_KEY,
    types.SERVER_INFO_META_KEY,
    SUBSCRIPTION_ID_META_KEY,
)


def _for_the_next_hop(fields: Json) -> Json:
    """Parameters or a result, without what describes the connection that they came over."""
    meta = fields.get("_meta")
    others = {key: value for key, value in fields.items() if key != "_meta"}
    if not isinstance(meta, dict):
        return others
    kept = {key: value for key, value in meta.items() if key not in _OF_ONE_HOP}
    return {**others, "_meta": kept} if kept else others


class Request:
    """One of the client's, over all its rounds."""

    def __init__(self, method: str, params: Json) -> None:
        self.id = str(next(_ids))
        self.method = method
        self.params = params
        """Those of the latest round."""
        self.progress: float = 0


class _Rounds:
    """Hands a request's questions, and at last its outcome, to whichever round is open."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.send, self.receive = trio.open_memory_channel[Json | Exception](0)
        self.scope = trio.CancelScope()
        self.asking = trio.Lock()
        self.repeated = trio.Event()


@dataclass
class Exchange:
    """A call that was made for a request, and the server's own reply to it."""

    request: Request
    reply: Json | MCPError | None = None


def exchange_of(ctx: Context[Any]) -> Exchange | None:
    """For a call that the gateway's client made itself, and no program or other tool."""
    downstream: Downstream | None = ctx.session.state.get(Downstream)
    if downstream is None or ctx.parent_id is not None:
        return None
    return downstream.exchanges.get(ctx.call_id)


class Downstream:
    def __init__(self, opening: Json, outbox: Outbox, nursery: trio.Nursery) -> None:
        """`opening` is the parameters of the client's first request."""
        meta = opening.get("_meta") or {}
        self.is_modern = types.PROTOCOL_VERSION_META_KEY in meta and "protocolVersion" not in opening
        stated = meta.get(types.CLIENT_CAPABILITIES_META_KEY, opening.get("capabilities"))
        self.capabilities = types.ClientCapabilities()
        with suppress(ValueError):  # the SDK tells the client of it
            self.capabilities = types.ClientCapabilities.model_validate(stated)
        self.outbox = outbox
        self.subscriptions = InMemorySubscriptionBus()
        self.exchanges: dict[str, Exchange] = {}
        self.elicitations: list[tuple[str, Json]] = []
        """Servers' open questions, each with its call's id. Only these take more than a yes or no."""
        self.gets_originals = True
        """Whether what servers send may reach it as it is."""
        self.log_level: str | None = None
        self._nursery = nursery
        self._calls = trio.Semaphore(_MAX_CALLS)
        self._rounds: dict[str, _Rounds] = {}
        self._session: ServerSession
        self._greeted = trio.Event()

    def greet(self, session: ServerSession) -> None:
        """An older client has finished its handshake."""
        self._session = session
        self._greeted.set()

    async def handle(
        self, ctx: ServerRequestContext[Any], work: Callable[[Request], Awaitable[Json]]
    ) -> Json:
        """The reply to one round of a request."""
        request = Request(ctx.method, _for_the_next_hop(dict(ctx.params or {})))
        has_input = self.capabilities.elicitation or self.capabilities.roots
        if not (self.is_modern and has_input and ctx.method in _MAY_NEED_INPUT):
            return self._in_its_style(await work(request), ctx.method)
        state = request.params.get("requestState")
        if state is None:
            rounds = self._rounds[request.id] = _Rounds(request)
            self._nursery.start_soon(self._work_over_rounds, rounds, work)
        elif state in self._rounds:
            rounds = self._rounds[state]
            rounds.request.params = request.params
            rounds.repeated.set()
        else:
            raise MCPError(types.INVALID_PARAMS, "The request with this requestState has ended.")
        try:
            reply = await rounds.receive.receive()
        except trio.Cancelled:
            rounds.scope.cancel()
            raise
        if isinstance(reply, Exception):
            raise reply
        return self._in_its_style(reply, ctx.method)

    def _in_its_style(self, result: Json, method: str) -> Json:
        result = _for_the_next_hop(result)
        if self.is_modern:
            is_cacheable = method.endswith(("/list", "/read")) and "inputRequests" not in result
            never_cached = {"ttlMs": 0, "cacheScope": "private"} if is_cacheable else {}
            return {"resultType": "complete", **never_cached, **result}
        if "resultType" in result and not isinstance(result.get("structuredContent", {}), dict):
            result = {**result, "structuredContent": {"result": result["structuredContent"]}}
        return {
            key: value for key, value in result.items() if key not in ("resultType", "ttlMs", "cacheScope")
        }

    async def _work_over_rounds(self, rounds: _Rounds, work: Callable[[Request], Awaitable[Json]]) -> None:
        with rounds.scope:
            outcome: Json | Exception
            try:
                outcome = await work(rounds.request)
            except Exception as error:  # the round raises it
                outcome = error
            with trio.move_on_after(LONGEST_WAIT):
                await rounds.send.send(outcome)
        del self._rounds[rounds.request.id]

    async def call(
        self, session: Session, name: str, arguments: Any, request: Request, timeout: float | None = None
    ) -> tuple[Result, Json | MCPError | None]:
        """Its result, and its server's own reply if there was one."""
        id = f"call_{next(_ids)}"
        async with self._calls:
            await self.outbox.wait_for_room()
            exchange = self.exchanges[id] = Exchange(request)
            try:
                return await session.call(name, arguments, id=id, timeout=timeout), exchange.reply
            finally:
                del self.exchanges[id]

    async def ask(self, method: str, params: Json, call_id: str = "") -> Json:
        """The client's result. A newer client is asked within the call's request, or else its latest."""
        if not self.is_modern:
            await self._greeted.wait()
            question: Any = types.Request[Json, str](method=method, params=params)
            return (await self._session.send_request(question, RootModel[Json])).root
        own = self._request_of(call_id)
        in_flight = [each.request for each in self.exchanges.values()]
        usable = [self._rounds[each.id] for each in (*in_flight, own) if each and each.id in self._rounds]
        if not usable:
            raise MCPError(types.INVALID_REQUEST, "The client can be asked only during one of its requests.")
        rounds = usable[-1]
        async with rounds.asking:
            key = f"input_{next(_ids)}"  # so that an answer sent twice cannot answer the next question
            inputs = {key: {"method": method, "params": params}}
            await rounds.send.send(
                {"resultType": "input_required", "inputRequests": inputs, "requestState": rounds.request.id}
            )
            rounds.repeated = trio.Event()
            await rounds.repeated.wait()
            answer: Json | None = (rounds.request.params.get("inputResponses") or {}).get(key)
        if answer is None:
            raise MCPError(types.INVALID_REQUEST, "The client gave no answer.")
        return answer

    def announce(self, method: str, params: Json | None = None) -> None:
        """Pass on a notification that belongs to no request."""
        if not self.is_modern:
            if self._greeted.is_set():
                self._notify(method, _for_the_next_hop(params or {}))
        elif event := event_from_wire(method, params):
            self._nursery.start_soon(self.subscriptions.publish, event)

    def report_progress(self, event: Event) -> None:
        request = self._request_of(event.call_id)
        token = request and request.params.get("_meta", {}).get("progressToken")
        if request is None or token is None:
            return
        report: Json = {"progressToken": token}
        if event.parent_id is not None:
            report["message"] = f"{event.name}: {event.text or 'working'}"
        elif event.text is not None:
            report["message"] = event.text
        # The protocol wants a number that grows, which the reports of several nested calls do not give.
        if event.parent_id is not None or event.completed is None or not math.isfinite(event.completed):
            request.progress += 1
        else:
            request.progress = event.completed
            if event.total is not None and math.isfinite(event.total):
                report["total"] = event.total
        self._notify("notifications/progress", {**report, "progress": request.progress})

    def _request_of(self, call_id: str) -> Request | None:
        exchange = self.exchanges.get(call_id.partition(".")[0])
        return exchange.request if exchange else None

    def _notify(self, method: str, params: Json) -> None:
        # A client that has stopped reading misses all but changes to its lists, each of which is kept once.
        is_change = method.endswith("/list_changed")
        if is_change or not self.outbox.is_flooded:
            message = types.JSONRPCNotification(jsonrpc="2.0", method=method, params=params)
            self.outbox.put(SessionMessage(message), key=method if is_change else None)
