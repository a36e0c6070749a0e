"""The six strategies. Each gets the same limit, the same grace and the same facts about each tool."""

from ..strategy import Strategy
from .rivals import abort_signal, bare_scope, no_limit, race, watchdog
from .scoped import call_in_session, open_session

STRATEGIES = (
    Strategy("no limit", no_limit, about="Waits. The user's interrupt fires the tool's abort signal."),
    Strategy(
        "abort signal",
        abort_signal,
        about="A timer or the user fires a signal; the answer waits at most the grace. No hard kill.",
    ),
    Strategy("race", race, about="A timer and the user race against the call. The loser is abandoned."),
    Strategy(
        "watchdog",
        watchdog,
        about="Samples the call's steps and its calls in flight, and cancels it after an idle window.",
    ),
    Strategy("move_on_after", bare_scope, about="trio.move_on_after and a nursery, in the caller's task."),
    Strategy("trio_tools", call_in_session, setup=open_session, about="This runtime."),
)

__all__ = ["STRATEGIES"]
