"""What a host, a settings file and the gateway have said about one server."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..tools import name_matches
from .downstream import Downstream
from .transport import Transport


@dataclass(frozen=True)
class Settings:
    name: str
    transports: Sequence[Callable[[], Transport]]  # newest first
    timeout: float | None
    stall_after: float | None
    startup_timeout: float
    probe_timeout: float
    include: Sequence[str]
    exclude: Sequence[str]
    permission: Callable[[str], str] = lambda name: "allow"  # a settings file's, for `server.tool`
    host_asks: bool = False
    always_load: bool = False  # Claude Code's setting, which a tool can also state for itself
    downstream: Downstream | None = None  # the client, behind the gateway

    def offers(self, tool: str) -> bool:
        included = any(name_matches(tool, pattern) for pattern in self.include)
        excluded = any(name_matches(tool, pattern) for pattern in self.exclude)
        return included and not excluded and self.permission(f"{self.name}.{tool}") != "deny"
