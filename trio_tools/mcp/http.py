"""Remote servers, through the SDK's HTTP transports."""

from __future__ import annotations

import inspect
import json
import logging
import re
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import httpx2
import trio
from mcp import MCPError, types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from .login import Login
from .transport import MAX_MESSAGE_BYTES, Wire

logger = logging.getLogger("trio_tools.mcp")

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"([!-~]([\t -~]*[!-~])?)?")
_NO_SESSION = re.compile(
    rb"session.?id|(invalid|unknown|no valid) session|session (not found|expired)", re.IGNORECASE
)
_PLAINLY_NO_SESSION = re.compile(rb"no valid session id|session not found", re.IGNORECASE)
_EXPIRED = "its session has expired"
UNAUTHORIZED = "Authorization failed"


def check_endpoint(url: str, headers: Mapping[str, str]) -> None:
    """Refuse what cannot be sent, without quoting it: URLs and header values hold secrets."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("url must start with http:// or https:// and name a host")
    for name, value in headers.items():
        if not _HEADER_NAME.fullmatch(name):
            raise ValueError("a header's name must be one word, with no colon or space")
        if not isinstance(value, str) or not _HEADER_VALUE.fullmatch(value):
            raise ValueError(f"header {name!r} must be one line of ASCII text, with no space at either end")


def is_expiry(error: MCPError) -> bool:
    """Whether the server refused a request, unread, for a session that it no longer has."""
    return (error.code, error.message) == (types.INVALID_REQUEST, _EXPIRED)


def _error_response(status: int, request: httpx2.Request, code: int, message: str) -> httpx2.Response:
    """A response that the SDK turns into an `MCPError` for this request alone."""
    body = {"jsonrpc": "2.0", "id": None, "error": {"code": code, "message": message}}
    return httpx2.Response(status, json=body, request=request)


def _has_no_session(request: httpx2.Request, response: httpx2.Response) -> bool:
    with suppress(ValueError, KeyError, TypeError):
        # An answer to this very request may come from a tool that has run, and must not run again.
        if response.json()["id"] == json.loads(request.content)["id"]:
            return bool(_PLAINLY_NO_SESSION.search(response.content))
    # The protocol says 404, but servers after the TypeScript SDK's examples say 400.
    return response.status_code == 404 or bool(_NO_SESSION.search(response.content))


class _Client(httpx2.AsyncClient):
    """Sees what the SDK hides: it words a 401 and a 503 alike, and lets an error of `auth` end all calls."""

    on_refusal: Callable[[str], None] | None = None
    refusal: httpx2.Response | None = None  # of the last POST
    accepted = False  # any POST
    advice = ""  # after a failure to authorize

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        try:
            response = await super().send(request, **options)
            self.advice = ""
        except httpx2.RequestError:
            raise
        except MCPError as error:  # how the SDK's own `auth` reports a 404 for a lost session
            response = _error_response(404, request, error.code, error.message)
        except Exception as error:
            if isinstance(self.auth, Login):
                self.advice = self.auth.advise(error)
            elif self.accepted:
                # Only the host reads why: an authorization server's answer may hold a token.
                logger.warning("Authorization with an MCP server failed: %s: %s", type(error).__name__, error)
                self.advice = (
                    f"Authorization failed ({type(error).__name__}). The user may have to sign in again."
                )
            else:
                raise
            response = _error_response(401, request, types.INTERNAL_ERROR, UNAUTHORIZED)
        if request.method != "POST":
            return response
        self.refusal = response if response.is_error else None
        self.accepted |= response.is_success
        if response.is_error and self.on_refusal is not None:
            self.on_refusal("refused a message")
        if response.status_code in (400, 404) and "mcp-session-id" in request.headers:
            await response.aread()
            if _has_no_session(request, response):
                return _error_response(404, request, types.INVALID_REQUEST, _EXPIRED)
        return response


class HttpTransport:
    def __init__(self, url: str, headers: Mapping[str, str], auth: httpx2.Auth | None, sse: bool) -> None:
        self._url = url
        self._headers = headers
        self._auth = auth
        self._client: _Client | None = None
        self._sse = self.handshake_first = sse
        self.secrets = [*urlsplit(url)[1:], *headers.values()]

    @asynccontextmanager
    async def open(self, lost: Callable[[str], None], inherited: object) -> AsyncIterator[Wire]:
        async def receive() -> Any:
            async for item in incoming:
                return item
            raise trio.EndOfChannel

        # No timeouts and no pool limit: each call has its own deadline, and the runtime limits calls.
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=20)
        client = self._client = _Client(headers=self._headers, auth=self._auth, timeout=None, limits=limits)
        if self._sse:  # there the SDK only logs a refusal and stops writing, so the call would hang
            client.on_refusal = lost
        async with aclosing(client), self._open_streams(client) as (incoming, outgoing):
            yield receive, outgoing.send

    @property
    def may_be_older(self) -> bool:
        client = self._client
        return bool(
            client
            and not client.accepted
            and client.refusal
            and client.refusal.status_code in (400, 404, 405)
        )

    def diagnostics(self, *, private: bool) -> str:
        if self._client is None:
            return ""
        refusal = self._client.refusal
        status = f"Its last HTTP status was {refusal.status_code} {refusal.reason_phrase}." if refusal else ""
        return f"{status} {self._client.advice}".strip()

    def _open_streams(self, client: httpx2.AsyncClient) -> AbstractAsyncContextManager[Any]:
        opener: Callable[..., AbstractAsyncContextManager[Any]]
        opener = sse_client if self._sse else streamable_http_client
        options: dict[str, Any] = {
            "http_client": client,
            "httpx_client_factory": lambda **_: client,
            "max_sse_event_size": MAX_MESSAGE_BYTES,
            "keep_open_on_network_error": True,
        }
        # The two transports take different options, and SDK 2.3, the last for Python 3.10, takes fewer.
        accepted = inspect.signature(opener).parameters
        return opener(self._url, **{name: value for name, value in options.items() if name in accepted})
