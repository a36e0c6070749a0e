"""OAuth for the remote servers of a settings file, through the SDK's browser flow and token store."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import httpx2

from .entries import OAuth

CAN_LOG_IN = find_spec("mcp.client.oauth") is not None  # not in SDK 2.3, the last for Python 3.10
if TYPE_CHECKING or CAN_LOG_IN:
    from mcp.client import oauth

# Not by XDG_STATE_HOME, which a client may keep from its servers.
_FOLDER = "~/.local/state/trio-tools/logins"


class Login(httpx2.Auth):
    """Sends and refreshes stored tokens. Only `log_in` waits for a person, who runs `command`."""

    def __init__(self, url: str, command: str, client: OAuth) -> None:
        self._url = url
        self._command = command
        self._client = client
        self._settings = oauth.ServerSettings(
            scopes=client.scopes.split() if client.scopes else None,
            redirect_uri=client.redirect_uri,
            allow_fixed_redirect_uri=client.redirect_uri is not None,
        )
        self._folder = Path(_FOLDER).expanduser()
        self._store = oauth.FileOAuthStore(self._folder, encryption_key=None)
        self.refusal: oauth.AuthorizationRequiredError | None = None  # while it needs a login

    @cached_property
    def _auth(self) -> oauth.UserAuth:
        return self._make_auth(self._look_up_settings)

    async def log_in(self) -> None:
        """Raises `PermissionError` if it fails."""
        assert self.refusal is not None
        try:
            await oauth.authorize_in_browser(self._auth, self.refusal.challenge)
        except oauth.OAuthError as error:
            raise PermissionError(str(error)) from error
        self.refusal = None

    def advise(self, error: Exception) -> str:
        """For a model. It quotes no error, as an authorization server's words may hold a token."""
        if isinstance(error, oauth.AuthorizationRequiredError):
            self.refusal = error
            if error.reason == "insufficient_scope":  # which starting the server would not show
                steps = f"name them in oauth.scope, delete {_FOLDER}, and run: {self._command}"
                return f"It needs more scopes. The user must {steps}"
            return f"It needs a login. The user must run: {self._command}"
        return f"Authorization failed ({getattr(error, 'reason', type(error).__name__)})."

    def async_auth_flow(self, request: httpx2.Request) -> AsyncGenerator[httpx2.Request, httpx2.Response]:
        return self._auth.async_auth_flow(request)

    def _make_auth(self, settings: Any) -> oauth.UserAuth:
        app = oauth.OAuthApp("trio-tools", store=self, server_settings=settings)
        return app.auth(self._url, user_id="local")

    async def _look_up_settings(self, _: object) -> oauth.ServerSettings:
        """The SDK binds a client to its issuer, which settings files do not name."""
        if self._client.client_id and self._settings.client is None:
            issuer = (await self._make_auth(None).discover()).authorization_server.issuer
            client = oauth.RegisteredClient(
                issuer=issuer, client_id=self._client.client_id, client_secret=self._client.client_secret
            )
            self._settings = replace(self._settings, client=client)
        return self._settings

    # The SDK's store, except that only a login makes its file.

    async def get(self, key: oauth.StoreKey) -> str | None:
        return await self._store.get(key) if self._folder.exists() else None

    async def compare_and_set(
        self, key: oauth.StoreKey, expected: str | None, value: str | None, ttl: int | None
    ) -> bool:
        return await self._store.compare_and_set(key, expected, value, ttl)
