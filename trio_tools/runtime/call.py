"""A request to run a tool, and the types of what may handle one."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from ..results import Result
from ..scopes import check_seconds

if TYPE_CHECKING:
    from .context import Context

Arguments: TypeAlias = Mapping[str, Any] | str | None


def check_call_timeout(timeout: float) -> float:
    if not (seconds := check_seconds("a call's timeout", timeout, zero=0.0)):
        raise ValueError("a call's timeout cannot be 0, which may be a spent budget; math.inf is no limit")
    return seconds


@dataclass(frozen=True)
class Call:
    """One call. `arguments` is a mapping or the model's JSON text; in a hook, the validated dict."""

    id: str
    name: str
    arguments: Any = None
    timeout: float | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.id, str) and isinstance(self.name, str)):
            raise TypeError(f"a call's id and name must be strings, not {self.id!r} and {self.name!r}")
        if self.timeout is not None:
            check_call_timeout(self.timeout)


class RunningCall(Protocol):
    """A call that was started and not waited for."""

    @property
    def id(self) -> str: ...

    @property
    def result(self) -> Result | None:
        """`None` until it is delivered."""

    def cancel(self) -> None:
        """Tear the call down. Its result comes within the grace."""

    async def wait(self) -> Result:
        """Its result. If this task is cancelled, the call is torn down before `Cancelled` propagates."""


Before: TypeAlias = Callable[[Call, "Context[Any]"], Awaitable[Call | Mapping[str, Any] | None]]
After: TypeAlias = Callable[[Result, "Context[Any]"], Awaitable[Result | None]]
