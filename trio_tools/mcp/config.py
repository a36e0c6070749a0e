"""Reading the `mcpServers` JSON file that desktop and editor clients share."""

from __future__ import annotations

import json
import logging
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, cast
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
)

from .server import McpServer

logger = logging.getLogger("trio_tools.mcp")

MAX_FILE_BYTES = 16 * 2**20
_URL_KEYS = ("url", "serverUrl", "httpUrl")
# Labels, and settings of another client's approval prompts and gallery.
_IGNORED_KEYS = {
    *("name", "displayName", "description", "comment", "note", "notes", "icon", "version", "gallery", "dev"),
    *("autoApprove", "alwaysAllow", "trust"),
}
_COMMENT_PREFIXES = ("_", "//", "$comment")
_STRING = r'("(?:[^"\\]|\\.)*"?)'
_COMMENT = re.compile(_STRING + r"|//[^\r\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_TRAILING_COMMA = re.compile(_STRING + r"|,(?=\s*[}\]])", re.DOTALL)
_REFERENCE = re.compile(r"\$\{([^{}]*)\}")
_VARIABLE = re.compile(r"(?:env:)?([A-Za-z_]\w*)(?::-(.*))?", re.DOTALL)


def load_servers(path: str | os.PathLike[str]) -> list[McpServer]:
    """Return the enabled servers of an `mcpServers` file, in order and not yet started.

    `${NAME}`, `${env:NAME}` and `${NAME:-default}` are filled in from the environment.

    Raises:
        OSError: The file cannot be read.
        ValueError: Something in it is not understood. The message names the server and key.
    """
    variables = _variables(Path(path))
    try:
        loaded = [_load_server(name, entry, variables) for name, entry in _read_entries(Path(path)).items()]
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{os.fspath(path)}: {error}") from None
    return [server for server in loaded if server is not None]


def _read_entries(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"the file is larger than {MAX_FILE_BYTES // 2**20} MiB")
    try:
        text = _without_comments(data.decode(json.detect_encoding(data)))
        # Numbers stay as they were typed: they end up in arguments and variables, where 3.10 is not 3.1.
        document = json.loads(text, object_pairs_hook=_without_repeats, parse_int=str, parse_float=str)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"not valid JSON: {error}") from None
    keys = [key for key in ("mcpServers", "servers") if isinstance(document, dict) and key in document]
    if len(keys) != 1 or not isinstance(entries := document[keys[0]], dict):
        raise ValueError('expected one object "mcpServers" (or "servers") that maps names to servers')
    return entries


def _without_comments(text: str) -> str:
    """Editors allow comments and trailing commas. Blanks in their place keep an error's line and column."""
    for pattern in (_COMMENT, _TRAILING_COMMA):
        text = pattern.sub(lambda found: found[1] or re.sub(".", " ", found[0]), text)
    return text


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} appears twice in one object")
        found[key] = value
    return found


def _load_server(name: str, entry: object, variables: dict[str, str]) -> McpServer | None:
    try:
        if not isinstance(entry, dict):
            raise ValueError("expected an object")
        switch = _Switch.model_validate(entry)
        return _build(name, entry, variables) if switch.enabled and not switch.disabled else None
    except ValidationError as error:
        problems = "; ".join(map(_explain, error.errors(include_input=False)))
        raise ValueError(f"server {name!r}: {problems}") from None
    except ValueError as error:
        raise ValueError(f"server {name!r}: {error}") from None


def _explain(problem: Any) -> str:
    unknown = problem["type"] == "extra_forbidden"
    message = "not a setting of this kind of server" if unknown else problem["msg"]
    return f"{'.'.join(map(str, problem['loc']))}: {message.removeprefix('Value error, ')}"


def _build(name: str, entry: dict[str, Any], variables: dict[str, str]) -> McpServer:
    settings = {
        key: value
        for key, value in entry.items()
        if key not in _IGNORED_KEYS and not key.startswith(_COMMENT_PREFIXES) and value is not None
    }
    if settings.pop("timeout", None) is not None:
        logger.warning("MCP server %r: 'timeout' is ignored, as clients disagree on its unit", name)
    # Some clients write every key for every kind of server, and leave the unused ones empty.
    for key in ("command", "args", "env", "cwd", "headers", *_URL_KEYS):
        if settings.get(key) in ("", [], {}):
            del settings[key]
    if "command" in settings:
        return _build_local(name, settings, variables)
    if settings.keys().isdisjoint(_URL_KEYS):
        raise ValueError(f'needs "command" or "url" with a value, but has only {list(entry)}')
    remote = _Remote.model_validate(settings, context=variables)
    sse = remote.type == "sse" if remote.type else urlsplit(remote.url).path.rstrip("/").endswith("/sse")
    return McpServer.http(
        name, remote.url, headers=remote.headers, sse=sse, include=remote.include, exclude=remote.exclude
    )


def _build_local(name: str, settings: dict[str, Any], variables: dict[str, str]) -> McpServer:
    env = _Environment.model_validate(settings, context=variables).env
    # Arguments may name the server's own variables, as `mcp-remote --header` has its users do.
    local = _Local.model_validate({**settings, "env": {}}, context=variables | env)
    command, cwd = os.path.expanduser(local.command), local.cwd and os.path.expanduser(local.cwd)
    return McpServer.stdio(
        name, command, local.args, env=env, cwd=cwd, include=local.include, exclude=local.exclude
    )


def _variables(path: Path) -> dict[str, str]:
    """The environment, and the two names that editors add to it."""
    folder, home = path.absolute().parent, os.path.expanduser("~")
    in_project = folder.name in (".vscode", ".cursor") and folder.parent != Path(home)
    return {
        "workspaceFolder": str(folder.parent if in_project else Path.cwd()),
        "userHome": home,
        **os.environ,
    }


def _expand(text: str, info: ValidationInfo) -> str:
    variables = cast(dict[str, str], info.context)

    def substitute(reference: re.Match[str]) -> str:
        variable = _VARIABLE.fullmatch(reference[1])
        if variable is None:
            raise ValueError(f"{reference[0]} is not an environment variable; write ${{NAME}}")
        name, default = variable.groups()
        if default is not None:
            return variables.get(name) or default
        if name not in variables:
            raise ValueError(f"the environment variable {name} is not set")
        return variables[name]

    return _REFERENCE.sub(substitute, text)


def _spell_boolean(value: object) -> object:
    return json.dumps(value) if isinstance(value, bool) else value


_Text = Annotated[str, BeforeValidator(_spell_boolean), AfterValidator(_expand)]
_TYPE_KEYS = AliasChoices("type", "transport", "transportType")
_INCLUDE_KEYS = AliasChoices("includeTools", "allowedTools", "enabledTools", "tools")


class _Environment(BaseModel):
    env: dict[str, _Text] = {}


class _Switch(BaseModel):
    enabled: bool = True
    disabled: bool = False


class _Entry(_Switch):
    # An unknown key may be a misspelt one, or a restriction that we would silently lift.
    model_config = ConfigDict(extra="forbid")

    include: list[str] = Field(["*"], validation_alias=_INCLUDE_KEYS)
    exclude: list[str] = Field([], validation_alias=AliasChoices("disabledTools", "excludeTools"))


class _Local(_Entry, _Environment):
    type: Literal["stdio", "local"] = Field("stdio", validation_alias=_TYPE_KEYS)
    command: _Text
    args: list[_Text] = []
    cwd: _Text | None = None


class _Remote(_Entry):
    type: Literal["http", "streamable-http", "streamable_http", "streamableHttp", "sse"] | None = Field(
        None, validation_alias=_TYPE_KEYS
    )
    url: _Text = Field(validation_alias=AliasChoices(*_URL_KEYS))
    headers: dict[str, _Text] = {}
