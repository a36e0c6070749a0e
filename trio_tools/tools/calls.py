"""A request to run a tool, and the handle on one that was started."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from ..results import ErrorInfo, Result
from ..settings import check_call_timeout

Arguments: TypeAlias = Mapping[str, Any] | str | None


@dataclass(frozen=True)
class Call:
    """One call. `arguments` is a mapping or the model's JSON text; in a hook, the validated dict."""

    id: str
    name: str
    arguments: Any = None
    timeout: float | None = None
    error: ErrorInfo | None = None
    """Fails the call without running it, as a provider format does for one that the token limit cut off."""

    def __post_init__(self) -> None:
        if not (isinstance(self.id, str) and isinstance(self.name, str)):
            raise TypeError(f"a call's id and name must be strings, not {self.id!r} and {self.name!r}")
        check_call_timeout(self.timeout)


class RunningCall(Protocol):
    """A call that was started and not waited for. `result` is `None` until it is delivered."""

    id: str
    result: Result | None

    def cancel(self) -> None:
        """Tear the call down. Its result comes within the grace."""

    async def wait(self) -> Result:
        """Its result. If this task is cancelled, the call is torn down before `Cancelled` propagates."""
