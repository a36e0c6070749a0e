"""Reaching the event loop from any other thread."""

import contextvars
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress

import outcome
import trio


def call_on_loop(token: trio.lowlevel.TrioToken, function: Callable[[], None]) -> None:
    """Run `function` in the Trio run of `token`, if that has not ended, and wait for it.

    Unlike `trio.from_thread.run_sync`, it serves a thread that has a `trio.run` of its own.
    """
    done: Future[outcome.Outcome[None]] = Future()
    context = contextvars.copy_context()
    with suppress(trio.RunFinishedError):
        token.run_sync_soon(lambda: done.set_result(outcome.capture(context.run, function)))
        done.result().unwrap()
