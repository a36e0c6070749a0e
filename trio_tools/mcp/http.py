"""Remote servers, through the SDK's HTTP transports."""

from __future__ import annotations

import inspect
import re
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any
from urllib.parse import urlsplit

import httpx2
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from .transport import MAX_MESSAGE_BYTES, Wire

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"([!-~]([\t -~]*[!-~])?)?")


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


class HttpTransport:
    def __init__(self, url: str, headers: Mapping[str, str], auth: httpx2.Auth | None, sse: bool) -> None:
        self._url = url
        self._headers = headers
        self._auth = auth
        self._sse = sse
        self._refusal = ""
        self.secrets = [*urlsplit(url)[1:], *headers.values()]

    @asynccontextmanager
    async def open(self, lost: Callable[[str], None]) -> AsyncIterator[Wire]:
        client = self._make_client()
        try:
            async with self._open_streams(client) as (incoming, outgoing):
                yield Wire(incoming, outgoing.send)
        finally:
            await client.aclose()

    def clues(self) -> str:
        return self._refusal

    def _make_client(self) -> httpx2.AsyncClient:
        # No timeouts and no pool limit: each call has its own deadline, and the runtime limits calls.
        return httpx2.AsyncClient(
            headers=dict(self._headers),
            auth=self._auth,
            timeout=None,
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=20),
            event_hooks={"response": [self._note_status]},
        )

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

    async def _note_status(self, response: httpx2.Response) -> None:
        # The SDK reports a 401 and a 503 in the same words.
        if response.request.method == "POST":
            status = f"{response.status_code} {response.reason_phrase}"
            self._refusal = f"Its last HTTP status was {status}." if response.is_error else ""
