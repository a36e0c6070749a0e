"""What a child process inherits of the host's environment."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping

from . import toolchains

_PROXIES = ("HTTP_PROXY", "HTTPS_PROXY", "FTP_PROXY", "ALL_PROXY", "NO_PROXY")

INHERITED_VARIABLES = (
    *("PATH", "HOME", "USER", "LOGNAME", "SHELL", "TMPDIR", "TZ", "LANG", "LC_ALL", "LC_CTYPE"),
    *toolchains.LOCATIONS,
    *toolchains.SELECTORS,
    *_PROXIES,
    *map(str.lower, _PROXIES),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"),
    *("GIT_SSL_CAINFO", "PIP_CERT", "AWS_CA_BUNDLE"),
)
_INHERITED = frozenset(INHERITED_VARIABLES)

# Without these, some installations of Python cannot start.
INTERPRETER_VARIABLES = ("PYTHONHOME", "LD_LIBRARY_PATH")

_SECRET_NAME = re.compile("TOKEN|COOKIE|SECRET|KEY|PASS")  # such as XDG_ACTIVATION_TOKEN


def inherit(names: Iterable[str]) -> dict[str, str]:
    """Those of the variables that the host has."""
    return {name: os.environ[name] for name in names if name in os.environ}


def child_environment() -> dict[str, str]:
    """`INHERITED_VARIABLES` and `XDG_*`, without any that holds a credential."""
    names = (name for name in os.environ if name in _INHERITED or name.startswith("XDG_"))
    return {name: value for name, value in inherit(names).items() if not _holds_credential(name, value)}


def _holds_credential(name: str, value: str) -> bool:
    if name.upper() in _PROXIES:
        return "@" in value or "?" in value
    return bool(_SECRET_NAME.search(name)) or "PRIVATE KEY" in value


def check_environment(env: Mapping[str, str | None]) -> None:
    """Raise unless a process can be given `env`. Values may be secrets, so no message shows one."""
    for name, value in env.items():
        if not isinstance(name, str) or not name or "=" in name or "\0" in name:
            raise ValueError(f"{name!r} is not a valid name for an environment variable")
        if not isinstance(value, str | None):
            raise TypeError(f"environment variable {name} must be a str, not {type(value).__name__}")
        if value and "\0" in value:
            raise ValueError(f"environment variable {name} contains a NUL character")
