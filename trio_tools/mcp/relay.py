"""Requests that are not about tools: finding the server for each, and joining the servers' lists."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from mcp import MCPError, types

from ..runtime import Context, Session
from ..scopes import open_plain_nursery
from ..tools import Tool
from .connection import MAX_PAGES
from .content import safe_name
from .downstream import Downstream, Request
from .supervisor import Supervisor
from .transport import Json

logger = logging.getLogger("trio_tools.mcp")

WAIT_FOR_SERVERS = 8.0  # a client that hears nothing for 10 s may give up on all of them
_MAX_LINKS = 10_000
# For each method, the key of its list, and the field that tells the items apart.
_LISTS = {
    "prompts/list": ("prompts", "name"),
    "resources/list": ("resources", "uri"),
    "resources/templates/list": ("resourceTemplates", "uriTemplate"),
}


def request_tool(server: Supervisor) -> Tool:
    """A relayed request is a call of this, and so has a call's deadline, cancellation and questions."""

    async def send(arguments: Json, ctx: Context[Any]) -> None:
        await server.request(arguments["method"], arguments["params"], ctx)

    return Tool.from_schema(
        send,
        name=f"{server.name}/request",
        input_schema={"type": "object"},
        metadata={"server": server.name},
        timeout=server.settings.timeout,
        stall_after=server.settings.stall_after,
    )


class Relay:
    def __init__(self, servers: Sequence[Supervisor], session: Session, downstream: Downstream) -> None:
        """`session` has the `request_tool` of each server."""
        self._servers = servers
        self._session = session
        self._downstream = downstream
        # For each list, by the name that the client knows an item by, its server and its own name.
        self._listed: dict[str, dict[str, tuple[Supervisor, str]]] = {}
        self._links: dict[str, str] = {}  # the name of the server that last linked each URI

    async def handle(self, request: Request) -> Json:
        params = {key: value for key, value in request.params.items() if key != "_meta"}
        match request.method, params:
            case method, _ if method in _LISTS:
                return await self._join_lists(request)
            case "prompts/get", {"name": alias}:
                server, name = await self._find_prompt(alias)
                return await self._send(server, request, {**params, "name": name})
            case "completion/complete", {"ref": {"type": "ref/prompt", "name": alias} as ref}:
                server, name = await self._find_prompt(alias)
                return await self._send(server, request, {**params, "ref": {**ref, "name": name}})
            case "logging/setLevel", {"level": level}:
                self._downstream.log_level = level
                await self._send_to_all("logging", request, params)
                return {}
            case (_, {"uri": str(uri)}) | (_, {"ref": {"uri": str(uri)}}):
                return await self._send_to_first(await self._find_resource(uri), request, params)
        started = [each for each in self._servers if each.has_started]
        return await self._send_to_first(started, request, params)

    async def subscribe(self, uris: Iterable[str]) -> None:
        """For a newer client, which has no request of its own for that."""
        for uri in uris:
            with suppress(MCPError):
                await self.handle(Request("resources/subscribe", {"uri": uri}))

    async def notify(self, method: str, params: Json) -> None:
        for server in self._servers:
            await server.current.notify(method, params)

    def note_links(self, server_name: str, blocks: Iterable[object]) -> None:
        """A result may link a resource that is in no list."""
        for block in blocks:
            match block:
                case {"type": "resource_link", "uri": str(uri)} | {"resource": {"uri": str(uri)}}:
                    self._links.pop(uri, None)
                    self._links[uri] = server_name
                    if len(self._links) > _MAX_LINKS:
                        del self._links[next(iter(self._links))]

    def _having(self, capability: str) -> list[Supervisor]:
        return [each for each in self._servers if capability in each.capabilities]

    async def _find_prompt(self, alias: str) -> tuple[Supervisor, str]:
        if alias not in self._listed.get("prompts/list", {}):
            await self._join_lists(Request("prompts/list", {}))
        try:
            return self._listed["prompts/list"][alias]
        except KeyError:
            raise MCPError(types.INVALID_PARAMS, f"There is no prompt named {alias[:200]!r}.") from None

    async def _find_resource(self, uri: str) -> list[Supervisor]:
        """The servers that may have it. URIs are not changed, so that links in results still work."""
        servers = self._having("resources")
        if len(servers) < 2:
            return servers
        for method in ("resources/list", "resources/templates/list"):
            if method not in self._listed:
                await self._join_lists(Request(method, {}))
        if linkers := [each for each in servers if each.name == self._links.get(uri)]:
            return linkers
        if owner := self._listed["resources/list"].get(uri):
            return [owner[0]]
        templates = self._listed["resources/templates/list"].values()
        likely = [server for server, template in templates if uri.startswith(template.partition("{")[0])]
        return list(dict.fromkeys(likely)) or servers

    async def _join_lists(self, request: Request) -> Json:
        key, field = _LISTS[request.method]
        lists = await self._send_to_all(request.method.partition("/")[0], request, {})
        owners: dict[str, tuple[Supervisor, str]] = {}
        items = []
        for server, pages in lists.items():
            for item in (item for page in pages for item in page[key]):
                name = f"{safe_name(server.name)}_{item['name']}" if key == "prompts" else item[field]
                owner, _ = owners.setdefault(name, (server, item[field]))
                if owner is server:
                    items.append({**item, field: name})
                else:
                    logger.warning("%s of %r is hidden by that of %r", name, server.name, owner.name)
        if key == "prompts":  # A server that was too slow for this list still has its own.
            owners = self._listed.get(request.method, {}) | owners
        self._listed[request.method] = owners
        return {key: items}

    async def _send_to_all(
        self, capability: str, request: Request, params: Json
    ) -> dict[Supervisor, list[Json]]:
        """The pages of each server's result. One that fails or is slow does not hold up the rest."""
        results: dict[Supervisor, list[Json]] = {server: [] for server in self._having(capability)}

        async def read(server: Supervisor, pages: list[Json]) -> None:
            send = partial(self._send, server, request, timeout=WAIT_FOR_SERVERS)
            try:
                pages.append(await send(params))
                while (cursor := pages[-1].get("nextCursor")) and len(pages) < MAX_PAGES:
                    pages.append(await send({"cursor": cursor}))
            except MCPError as error:
                if error.code != types.METHOD_NOT_FOUND:
                    logger.warning("MCP server %r failed at %s: %s", server.name, request.method, error)

        async with open_plain_nursery() as nursery:
            for server, pages in results.items():
                nursery.start_soon(read, server, pages)
        return results

    async def _send_to_first(self, servers: Sequence[Supervisor], request: Request, params: Json) -> Json:
        """Try each in turn, until one knows the method and, for a resource, has it."""
        refusal = MCPError(types.METHOD_NOT_FOUND, "Method not found", request.method)
        for server in servers:
            try:
                return await self._send(server, request, params)
            except MCPError as error:
                if error.code != types.METHOD_NOT_FOUND:
                    refusal = error
                    if not request.method.startswith(("resources/", "completion/")):
                        break
        raise refusal

    async def _send(
        self, server: Supervisor, request: Request, params: Json, timeout: float | None = None
    ) -> Json:
        arguments = {"method": request.method, "params": params}
        name = f"{server.name}/request"
        result, reply = await self._downstream.call(self._session, name, arguments, request, timeout)
        if isinstance(reply, dict):
            return reply
        raise reply or MCPError(types.INTERNAL_ERROR, result.text)
