"""Reading the settings files of MCP clients: the `mcpServers` file that most share, and opencode's."""

from __future__ import annotations

import io
import json
import logging
import math
import os
import re
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, cast
from urllib.parse import urlsplit

from dotenv import dotenv_values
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

from ..settings import Timeouts
from .login import CAN_LOG_IN, Login
from .permissions import read_permissions
from .server import McpServer, MisconfiguredServer, ServerOptions

logger = logging.getLogger("trio_tools.mcp")

MAX_FILE_BYTES = 16 * 2**20
_ANCESTRY = "TRIO_TOOLS_MCP_FILES"  # the files whose servers this process descends from
_URL_KEYS = ("url", "serverUrl", "httpUrl")
# Labels, and settings of another client's approval prompts, gallery and code mode.
_IGNORED_KEYS = {
    *("name", "displayName", "description", "comment", "note", "notes", "icon", "version", "gallery", "dev"),
    *("autoApprove", "alwaysAllow", "trust", "codemode"),
}
_COMMENT_PREFIXES = ("_", "//", "$comment")
_STRING = r'("(?:[^"\\]|\\.)*"?)'
_COMMENT = re.compile(_STRING + r"|//[^\r\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_TRAILING_COMMA = re.compile(_STRING + r"|,(?=\s*[}\]])", re.DOTALL)
_REFERENCE = re.compile(r"\$\{([^{}]*)\}")
_VARIABLE = re.compile(r"(?:env:)?([A-Za-z_]\w*|/)(?::-(.*))?", re.DOTALL)
_OPENCODE_REFERENCE = re.compile(r"\{(env|file):([^{}]+)\}")


def load_servers(
    path: str | os.PathLike[str],
    *,
    inputs: Mapping[str, str] | None = None,
    timeout: float | None = None,
    host_asks: bool = False,
) -> list[McpServer]:
    """Return the enabled servers of an `mcpServers` file or an `opencode.json`, not yet started.

    An entry that is not understood fails alone: its server's `state` is `"failed"` from the start, and its
    `error` names the key. An entry that would serve this same file, as a gateway's does, is left out,
    and so are the tools that opencode's `tools` or `permission` deny.

    Args:
        inputs: The values of VS Code's `${input:ID}`, by ID.
        timeout: The deadline of each call, in place of any that the file gives.
        host_asks: A `before` hook of yours asks about each tool that has `metadata["ask"]`, which opencode's
            "ask" rules and a server's own mark set. Otherwise each call of one is a `Context.ask`.

    Raises:
        OSError: The file cannot be read.
        ValueError: The file as a whole is not understood.
    """
    # Numbers stay as they were typed: they end up in arguments and variables, where 3.10 is not 3.1.
    document = _read(Path(path), number=str)
    try:
        entries, shared_timeout = _find_entries(document)
        permission = read_permissions(_opencodes(document) or {"permission": document.get("permission")})
        if os.path.realpath(path) in os.environ.get(_ANCESTRY, "").split(os.pathsep):
            raise ValueError("one of its own servers is loading it, and would do so for ever")
    except ValueError as error:
        raise ValueError(f"{os.fspath(path)}: {error}") from None
    inputs = {**_default_inputs(document), **(inputs or {})}
    file = _File(Path(path).absolute(), inputs, shared_timeout, timeout, permission, host_asks)
    servers = [file.load(name, entry) for name, entry in entries.items()]
    return [server for server in servers if server is not None]


def load_timeouts(path: str | os.PathLike[str]) -> Timeouts:
    """The `Timeouts.from_config` of an `opencode.json`; the defaults for an `mcpServers` file."""
    document = _read(Path(path))
    try:
        return Timeouts.from_config(_opencodes(document))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{os.fspath(path)}: {error}") from None


def _opencodes(document: dict[str, Any]) -> dict[str, Any]:
    """Other clients use the same top-level keys for other things."""
    return document if document.keys().isdisjoint({"mcpServers", "servers"}) else {}


def _read(path: Path, number: type[str] | None = None) -> dict[str, Any]:
    """The file's top-level object; an empty one if it holds something else."""
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"{path}: the file is larger than {MAX_FILE_BYTES // 2**20} MiB")
    try:
        text = _without_comments(data.decode(json.detect_encoding(data)))
        document = json.loads(text, object_pairs_hook=_without_repeats, parse_int=number, parse_float=number)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: not valid JSON: {error}") from None
    return document if isinstance(document, dict) else {}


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


def _find_entries(document: dict[str, Any]) -> tuple[dict[str, Any], _Timeout]:
    """The servers' entries by name, and the timeout that opencode's settings give to all."""
    keys: list[str] = [key for key in ("mcpServers", "servers") if key in document] or ["mcp"]
    if len(keys) != 1 or not isinstance(entries := document.get(keys[0]), dict):
        raise ValueError('expected one object "mcpServers" (or "servers", or "mcp") of servers by name')
    if keys != ["mcp"]:
        return entries, _Timeout()
    match document:
        # opencode 2 and VS Code's settings.json, unless it is a server that is named "servers".
        case {"mcp": {"servers": dict(inner)}} if not isinstance(inner.get("type"), str):
            return inner, _read_timeout("mcp.timeout", entries.get("timeout"))
        case {"experimental": {"mcp_timeout": shared}}:
            return entries, _read_timeout("experimental.mcp_timeout", shared)
    return entries, _Timeout()


def _default_inputs(document: dict[str, Any]) -> dict[str, str]:
    match document:
        case {"inputs": list(declared)} | {"mcp": {"inputs": list(declared)}}:
            usable = [each for each in declared if isinstance(each, dict) and each.get("default")]
            return {str(each.get("id")): str(each["default"]) for each in usable}
    return {}


@dataclass(frozen=True)
class _File:
    path: Path
    inputs: Mapping[str, str]
    shared_timeout: _Timeout
    callers_timeout: float | None
    permission: Callable[[str], str]
    host_asks: bool

    def load(self, name: str, entry: object) -> McpServer | None:
        try:
            if not isinstance(entry, dict):
                raise ValueError("expected an object")
            switch = _Switch.model_validate(entry)
            server = self._build(name, entry) if switch.enabled and not switch.disabled else None
        except ValueError as error:
            return MisconfiguredServer(name, f"{self.path}: server {name!r}: {_explain(error)}")
        if server is not None:
            server._settings = replace(
                server._settings,
                permission=self.permission,
                host_asks=self.host_asks,
                always_load=switch.always_load,
            )
        return server

    def _build(self, name: str, entry: dict[str, Any]) -> McpServer | None:
        settings = _stated(entry)
        is_opencode = isinstance(entry.get("command"), list) or entry.get("type") == "remote"
        may_log_in = settings.get("oauth") is not False
        if not may_log_in:
            del settings["oauth"]
        own_timeout = settings.pop("timeout", None)
        if own_timeout is not None and not is_opencode:
            logger.warning("MCP server %r: 'timeout' is ignored, as clients disagree on its unit", name)
        timeouts = self._timeouts(_read_timeout("timeout", own_timeout if is_opencode else None))
        expand = self._expand_opencode if is_opencode else partial(self._expand, {})

        if "command" not in settings:
            if settings.keys().isdisjoint(_URL_KEYS):
                raise ValueError(
                    f'needs "command" or "url" with a value, but has values only for {list(settings)}'
                )
            remote = _Remote.model_validate(settings, context=expand)
            path = urlsplit(remote.url).path.rstrip("/")
            sse = remote.type == "sse" if remote.type else path.endswith("/sse")
            login = self._login(remote, is_opencode) if may_log_in else None
            return McpServer.http(
                name, remote.url, headers=remote.headers, auth=login, sse=sse, **remote.add(timeouts)
            )

        stated = _Environment.model_validate(settings, context=expand)
        env = {**self._read_env_file(stated.env_file), **stated.env}
        # Arguments may name the server's own variables, as `mcp-remote --header` has its users do.
        local = _Local.model_validate(settings, context=expand if is_opencode else partial(self._expand, env))
        command, *args = *local.command, *local.args
        cwd = local.cwd and os.path.expanduser(local.cwd)
        if self.path.parent.name == ".vscode":
            cwd = str(self._workspace / (cwd or ""))
        if self._is_served_by(args, cwd):
            return None
        # For a gateway that a script hides from the check above.
        env[_ANCESTRY] = os.pathsep.join([os.path.realpath(self.path), os.environ.get(_ANCESTRY, "")])
        return McpServer.stdio(
            name, os.path.expanduser(command), args, env=env, cwd=cwd, **local.add(timeouts)
        )

    def _timeouts(self, own: _Timeout) -> ServerOptions:
        options = ServerOptions(timeout=self.callers_timeout)
        call = own.call or self.shared_timeout.call
        if call and self.callers_timeout is None:  # in opencode, progress resets it without end
            options = ServerOptions(timeout=math.inf, stall_after=call / 1000)
        if startup := own.startup or self.shared_timeout.startup:
            options["startup_timeout"] = startup / 1000
        return options

    def _login(self, remote: _Remote, is_opencode: bool) -> Login | None:
        has_key = "authorization" in map(str.lower, remote.headers) or "@" in urlsplit(remote.url).netloc
        if remote.oauth is None and (has_key or not CAN_LOG_IN):
            return None
        if not CAN_LOG_IN:
            raise ValueError("oauth: logins need Python 3.11 or later")
        oauth = remote.oauth or _OAuth.model_validate({})
        redirect_uri = oauth.redirect_uri
        # A client that is registered already has the address that its own application listens on.
        if redirect_uri is None and is_opencode and (oauth.port or oauth.client_id):
            redirect_uri = f"http://127.0.0.1:{oauth.port or 19876}/mcp/oauth/callback"
        elif redirect_uri is None and (oauth.port or oauth.client_id):
            redirect_uri = f"http://localhost:{oauth.port or 0}/callback"
        return Login(
            remote.url,
            shlex.join(["trio-tools", "serve", "--check", "--mcp", str(self.path)]),
            client=(oauth.client_id, oauth.client_secret) if oauth.client_id else None,
            scopes=oauth.scopes.split() if oauth.scopes else None,
            redirect_uri=redirect_uri,
        )

    def _is_served_by(self, args: list[str], cwd: str | None) -> bool:
        words = [word for arg in args for word in arg.split("=", 1)]
        files = [Path(cwd or "", after) for word, after in pairwise(words) if word == "--mcp"]
        return os.path.realpath(self.path) in map(os.path.realpath, files)

    @property
    def _workspace(self) -> Path:
        folder = self.path.parent
        in_project = folder.name in (".vscode", ".cursor") and folder.parent != Path(os.path.expanduser("~"))
        return folder.parent if in_project else Path.cwd()

    def _read_env_file(self, name: str | None) -> dict[str, str | None]:
        if not name:
            return {}
        text = _read_text(self._workspace / os.path.expanduser(name), f"envFile {name}")
        return dotenv_values(stream=io.StringIO(text), interpolate=False)

    def _expand(self, own_variables: Mapping[str, str | None], text: str) -> str:
        workspace, home = self._workspace, os.path.expanduser("~")
        editors = {"workspaceFolder": str(workspace), "workspaceFolderBasename": workspace.name}
        editors |= {"userHome": home, "pathSeparator": os.sep, "/": os.sep}

        def substitute(reference: re.Match[str]) -> str:
            if reference[1].startswith("input:"):
                if (given := self.inputs.get(reference[1].removeprefix("input:"))) is None:
                    raise ValueError(
                        f"no value was given for {reference[0]} with --input (in Python, inputs=)"
                    )
                return given
            variable = _VARIABLE.fullmatch(reference[1])
            if variable is None:
                raise ValueError(f"{reference[0]} is not an environment variable; write ${{NAME}}")
            name, default = variable.groups()
            value = own_variables.get(name, os.environ.get(name, editors.get(name)))
            if default is not None:
                return value or default
            if value is None:
                raise ValueError(f"the environment variable {name} is not set")
            return value

        return _REFERENCE.sub(substitute, text)

    def _expand_opencode(self, text: str) -> str:
        def substitute(reference: re.Match[str]) -> str:
            kind, name = reference.groups()
            if kind == "env":
                return os.environ.get(name, "")  # as in opencode, where optional keys rely on it
            return _read_text(self.path.parent / os.path.expanduser(name), reference[0]).strip()

        return _OPENCODE_REFERENCE.sub(substitute, text)


def _read_text(path: Path, what: str) -> str:
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise ValueError(f"cannot read {what}: {error.strerror}") from None
    except UnicodeError:
        raise ValueError(f"cannot read {what}: save it as UTF-8") from None


def _stated(entry: dict[str, Any]) -> dict[str, Any]:
    settings = {
        key: value
        for key, value in entry.items()
        if key not in _IGNORED_KEYS and not key.startswith(_COMMENT_PREFIXES) and value is not None
    }
    # Some clients write every key for every kind of server, and leave the unused ones empty.
    for key in ("command", "args", "env", "environment", "envFile", "cwd", "headers", "oauth", *_URL_KEYS):
        if settings.get(key) in ("", [], {}):
            del settings[key]
    return settings


def _read_timeout(key: str, value: object) -> _Timeout:
    try:
        if isinstance(value, dict):
            return _Timeout.model_validate(value)
        # A server's own number is for its start too.
        return _Timeout.model_validate({"execution": value, "startup": value if key == "timeout" else None})
    except ValidationError:
        raise ValueError(f"{key} must be a positive number of milliseconds, not {value!r}") from None


def _explain(error: ValueError) -> str:
    if not isinstance(error, ValidationError):
        return str(error)
    problems = []
    for problem in error.errors(include_input=False):
        unknown = problem["type"] == "extra_forbidden"
        message = "not a setting of this kind of server" if unknown else problem["msg"]
        problems.append(f"{'.'.join(map(str, problem['loc']))}: {message.removeprefix('Value error, ')}")
    return "; ".join(problems)


def _spell_boolean(value: object) -> object:
    return json.dumps(value) if isinstance(value, bool) else value


def _fill_in(text: str, info: ValidationInfo) -> str:
    return cast(Callable[[str], str], info.context)(text)


_Text = Annotated[str, BeforeValidator(_spell_boolean), AfterValidator(_fill_in)]
_TYPE_KEYS = AliasChoices("type", "transport", "transportType")
_INCLUDE_KEYS = AliasChoices("includeTools", "allowedTools", "enabledTools", "tools")
_ENV_KEYS = AliasChoices("env", "environment")


class _Timeout(BaseModel):
    """opencode's, in milliseconds."""

    startup: float | None = Field(default=None, gt=0)
    call: float | None = Field(default=None, gt=0, validation_alias=AliasChoices("execution", "request"))


class _Environment(BaseModel):
    env: dict[str, _Text | None] = Field({}, validation_alias=_ENV_KEYS)
    env_file: _Text | None = Field(None, validation_alias="envFile")


class _Switch(BaseModel):
    enabled: bool = True
    disabled: bool = False
    always_load: bool = Field(False, validation_alias="alwaysLoad")


class _Entry(_Switch):
    # An unknown key may be a misspelt one, or a restriction that we would silently lift.
    model_config = ConfigDict(extra="forbid")

    include: list[str] = Field(["*"], validation_alias=_INCLUDE_KEYS)
    exclude: list[str] = Field([], validation_alias=AliasChoices("disabledTools", "excludeTools"))

    def add(self, options: ServerOptions) -> ServerOptions:
        return {**options, "include": self.include, "exclude": self.exclude}


class _Local(_Entry):
    type: Literal["stdio", "local"] = Field("stdio", validation_alias=_TYPE_KEYS)
    command: Annotated[
        list[_Text], BeforeValidator(lambda words: [words] if isinstance(words, str) else words)
    ]
    args: list[_Text] = []
    env: object = Field(None, validation_alias=_ENV_KEYS)  # `_Environment` reads these two first
    env_file: object = Field(None, validation_alias="envFile")
    cwd: _Text | None = None
    sandbox: Literal[False] = Field(False, validation_alias="sandboxEnabled")  # there is none to give


class _OAuth(BaseModel):
    model_config = ConfigDict(extra="forbid")

    client_id: _Text | None = Field(None, validation_alias="clientId")
    client_secret: _Text | None = Field(None, validation_alias="clientSecret")
    scopes: _Text | None = Field(None, validation_alias=AliasChoices("scope", "scopes"))
    port: int | None = Field(None, validation_alias="callbackPort")
    redirect_uri: _Text | None = Field(None, validation_alias="redirectUri")


class _Remote(_Entry):
    type: Literal["http", "streamable-http", "streamable_http", "streamableHttp", "remote", "sse"] | None = (
        Field(None, validation_alias=_TYPE_KEYS)
    )
    url: _Text = Field(validation_alias=AliasChoices(*_URL_KEYS))
    headers: dict[str, _Text] = {}
    oauth: _OAuth | None = None
