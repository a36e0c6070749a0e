"""A pool of Monty processes as an engine."""

from __future__ import annotations

import math
import sys
from typing import Any

import psutil
import trio
from pydantic_monty import Monty, MontyError, MontySession

from ..engine import EngineOptions, WorkerError
from .subset import LANGUAGE_NOTES
from .worker import MontyWorker, in_thread

_ATTEMPTS = 3  # a spare may have died while it waited
_CHECKOUT_TIMEOUT = 30
_BACKSTOP_MARGIN = 5


class MontyEngine:
    language_notes = LANGUAGE_NOTES

    def __init__(self, options: EngineOptions) -> None:
        self._options = options
        self._pool = Monty(
            max_processes=options.max_workers + 1,
            pre_warm=1,
            checkout_timeout=_CHECKOUT_TIMEOUT,
            max_checkouts_per_worker=1,
        )

    async def __aenter__(self) -> MontyEngine:
        await in_thread(self._pool.__enter__)
        return self

    async def __aexit__(self, *exc_info: Any) -> None:
        with trio.CancelScope(shield=True):
            await in_thread(lambda: self._pool.__exit__(None, None, None))

    async def new_worker(self, folder: str | None = None) -> MontyWorker:
        token = trio.lowlevel.current_trio_token()
        for _ in range(_ATTEMPTS):
            try:
                return await in_thread(lambda: MontyWorker(self._checkout(), token))
            except (MontyError, OSError, RuntimeError, psutil.Error) as error:
                failure = error
        raise WorkerError(f"No Monty worker could be started: {failure}", kind="sandbox_unavailable")

    def _checkout(self) -> MontySession:
        backstop = self._options.compute_time + _BACKSTOP_MARGIN
        return self._pool.checkout(
            limits={
                "max_memory": self._options.memory,
                # The host's limit comes first. This one ends a busy worker whose host was killed.
                "max_feed_duration_secs": backstop if backstop < math.inf else None,
                # Monty's count includes readings of the clock and spans programs; the host counts calls.
                "max_suspensions": sys.maxsize,
            },
            os_policy={"datetime": "call_host", "sleep": "call_host", "process_time": "elapsed"},
            assert_message_annotations=False,
            # Each line is sent at once, so that it survives a kill.
            print_flush_interval=0,
        )
