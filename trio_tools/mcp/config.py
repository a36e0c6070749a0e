"""Reading the `mcpServers` JSON file that desktop and editor clients share."""

from __future__ import annotations

import json
import logging
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, AliasChoices, BaseModel, ConfigDict, Field, ValidationError

from .server import McpServer

logger = logging.getLogger("trio_tools.mcp")

MAX_FILE_BYTES = 16 * 2**20
_URL_KEYS = ("url", "serverUrl", "httpUrl")
# Labels, and settings of another client's approval prompts.
_IGNORED_KEYS = {"name", "description", "autoApprove", "alwaysAllow", "trust"}
_REFERENCE = re.compile(r"\$\{([^{}]*)\}")
_VARIABLE = re.compile(r"(?:env:)?([A-Za-z_]\w*)(?::-(.*))?", re.DOTALL)


def load_servers(path: str | os.PathLike[str]) -> list[McpServer]:
    """Return the enabled servers of an `mcpServers` file, in order and not yet started.

    `${NAME}`, `${env:NAME}` and `${NAME:-default}` are filled in from the environment.

    Raises:
        OSError: The file cannot be read.
        ValueError: Something in it is not understood. The message names the server and key.
    """
    try:
        loaded = [_load_server(name, entry) for name, entry in _read_entries(Path(path)).items()]
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{os.fspath(path)}: {error}") from None
    return [server for server in loaded if server is not None]


def _read_entries(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"the file is larger than {MAX_FILE_BYTES // 2**20} MiB")
    try:
        # Numbers stay as they were typed: they end up in arguments and variables, where 3.10 is not 3.1.
        document = json.loads(data, object_pairs_hook=_without_repeats, parse_int=str, parse_float=str)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"not valid JSON: {error}") from None
    keys = [key for key in ("mcpServers", "servers") if isinstance(document, dict) and key in document]
    if len(keys) != 1 or not isinstance(entries := document[keys[0]], dict):
        raise ValueError('expected one object "mcpServers" (or "servers") that maps names to servers')
    return entries


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} appears twice in one object")
        found[key] = value
    return found


def _load_server(name: str, entry: object) -> McpServer | None:
    try:
        if not isinstance(entry, dict):
            raise ValueError("expected an object")
        switch = _Switch.model_validate(entry)
        return _build(name, entry) if switch.enabled and not switch.disabled else None
    except ValidationError as error:
        problems = "; ".join(map(_explain, error.errors(include_input=False)))
        raise ValueError(f"server {name!r}: {problems}") from None
    except ValueError as error:
        raise ValueError(f"server {name!r}: {error}") from None


def _explain(problem: Any) -> str:
    unknown = problem["type"] == "extra_forbidden"
    message = "not a setting of this kind of server" if unknown else problem["msg"]
    return f"{'.'.join(map(str, problem['loc']))}: {message.removeprefix('Value error, ')}"


def _build(name: str, entry: dict[str, Any]) -> McpServer:
    settings = {key: value for key, value in entry.items() if key not in _IGNORED_KEYS and value is not None}
    if settings.pop("timeout", None) is not None:
        logger.warning("MCP server %r: 'timeout' is ignored, as clients disagree on its unit", name)
    if "command" in settings:
        local = _Local.model_validate(settings)
        cwd = local.cwd and os.path.expanduser(local.cwd)
        command = os.path.expanduser(local.command)
        return McpServer.stdio(name, command, local.args, env=local.env, cwd=cwd, exclude=local.exclude)
    if settings.keys().isdisjoint(_URL_KEYS):
        raise ValueError(f'needs "command" or "url", but has only {list(entry)}')
    remote = _Remote.model_validate(settings)
    sse = remote.type == "sse"
    return McpServer.http(name, remote.url, headers=remote.headers, sse=sse, exclude=remote.exclude)


def _substitute(reference: re.Match[str]) -> str:
    variable = _VARIABLE.fullmatch(reference[1])
    if variable is None:
        raise ValueError(f"{reference[0]} is not an environment variable; write ${{NAME}}")
    name, default = variable.groups()
    if default is not None:
        return os.environ.get(name) or default
    if name not in os.environ:
        raise ValueError(f"the environment variable {name} is not set")
    return os.environ[name]


_Text = Annotated[str, AfterValidator(lambda text: _REFERENCE.sub(_substitute, text))]
_TYPE_KEYS = AliasChoices("type", "transport", "transportType")


class _Switch(BaseModel):
    enabled: bool = True
    disabled: bool = False


class _Entry(_Switch):
    # An unknown key may be a misspelt one, or a restriction that we would silently lift.
    model_config = ConfigDict(extra="forbid")

    exclude: list[str] = Field([], validation_alias=AliasChoices("disabledTools", "excludeTools"))


class _Local(_Entry):
    type: Literal["stdio"] = Field("stdio", validation_alias=_TYPE_KEYS)
    command: _Text
    args: list[_Text] = []
    env: dict[str, _Text] = {}
    cwd: _Text | None = None


class _Remote(_Entry):
    type: Literal["http", "streamable-http", "streamable_http", "streamableHttp", "sse"] = Field(
        "http", validation_alias=_TYPE_KEYS
    )
    url: _Text = Field(validation_alias=AliasChoices(*_URL_KEYS))
    headers: dict[str, _Text] = {}
