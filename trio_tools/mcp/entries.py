"""The keys of one server's entry in a settings file, as each client spells them.

Validate a model with the function that expands its text as the `context`.
"""

import json
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    Field,
    PositiveFloat,
    ValidationError,
)
from pydantic.alias_generators import to_camel

URL_KEYS = ("url", "serverUrl", "httpUrl")
# Labels, and settings of another client's approval prompts, gallery and code mode.
_IGNORED_KEYS = {
    *("name", "displayName", "description", "comment", "note", "notes", "icon", "version", "gallery", "dev"),
    *("autoApprove", "alwaysAllow", "trust", "codemode"),
}
_COMMENT_PREFIXES = ("_", "//", "$comment")
# Some clients write every key for every kind of server, and leave the unused ones empty.
_MAY_BE_EMPTY = ("command", "args", "env", "environment", "envFile", "cwd", "headers", "oauth", *URL_KEYS)


def stated(entry: dict[str, Any]) -> dict[str, Any]:
    """The keys that say something."""
    settings = {}
    for key, value in entry.items():
        is_ignored = key in _IGNORED_KEYS or key.startswith(_COMMENT_PREFIXES)
        is_empty = value is None or (key in _MAY_BE_EMPTY and value in ("", [], {}))
        if not (is_ignored or is_empty):
            settings[key] = value
    return settings


def explain(error: ValueError) -> str:
    """It quotes no value, as that may be a secret."""
    if not isinstance(error, ValidationError):
        return str(error)
    problems = []
    for problem in error.errors():
        unknown = problem["type"] == "extra_forbidden"
        message = "not a setting of this kind of server" if unknown else problem["msg"]
        problems.append(f"{'.'.join(map(str, problem['loc']))}: {message.removeprefix('Value error, ')}")
    return "; ".join(problems)


def _spelt(*keys: str, default: object = None) -> Any:
    return Field(default, validation_alias=AliasChoices(*keys))


_Text = Annotated[
    str,
    BeforeValidator(lambda value: json.dumps(value) if isinstance(value, bool) else value),
    AfterValidator(lambda text, info: info.context(text)),
]
_Words = Annotated[list[_Text], BeforeValidator(lambda words: [words] if isinstance(words, str) else words)]
_RemoteType = Literal["http", "streamable-http", "streamable_http", "streamableHttp", "remote", "sse"]
_TYPE_KEYS = ("type", "transport", "transportType")


class Timeout(BaseModel):
    """opencode's, in milliseconds."""

    startup: PositiveFloat | None = None
    call: PositiveFloat | None = _spelt("execution", "request")


def read_timeout(key: str, value: object) -> Timeout:
    try:
        if isinstance(value, dict):
            return Timeout.model_validate(value)
        # A server's own number is for its start too.
        return Timeout.model_validate({"execution": value, "startup": value if key == "timeout" else None})
    except ValidationError:
        raise ValueError(f"{key} must be a positive number of milliseconds, not {value!r}") from None


class Switch(BaseModel, alias_generator=to_camel):
    enabled: bool = True
    disabled: bool = False
    always_load: bool = False


class Environment(BaseModel, alias_generator=to_camel, extra="allow"):
    """Read first, since the other keys of a `Local` entry may name these variables."""

    env: dict[str, _Text | None] = _spelt("env", "environment", default={})
    env_file: _Text | None = None


# An unknown key may be a misspelt one, or a restriction that we would silently lift.
class _Entry(Switch, extra="forbid"):
    include: list[str] = _spelt("includeTools", "allowedTools", "enabledTools", "tools", default=["*"])
    exclude: list[str] = _spelt("disabledTools", "excludeTools", default=[])


class Local(_Entry):
    type: Literal["stdio", "local"] | None = _spelt(*_TYPE_KEYS)
    command: _Words
    args: list[_Text] = []
    cwd: _Text | None = None
    sandbox_enabled: Literal[False] = False  # there is none to give


class OAuth(BaseModel, alias_generator=to_camel, extra="forbid"):
    client_id: _Text | None = None
    client_secret: _Text | None = None
    scopes: _Text | None = _spelt("scope", "scopes")
    callback_port: int | None = None
    redirect_uri: _Text | None = None


class Remote(_Entry):
    type: _RemoteType | None = _spelt(*_TYPE_KEYS)
    url: _Text = _spelt(*URL_KEYS, default=...)
    headers: dict[str, _Text] = {}
    oauth: OAuth | None = None
