"""OpenTelemetry metrics: a histogram of calls, and gauges of what a runtime holds."""

import asyncio
import logging
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NoReturn, Protocol

import trio
from opentelemetry import metrics

from ..results import Event, Question, Statistics

_log = logging.getLogger("trio_tools")

# The SDK's own buckets are for milliseconds.
_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
_GAUGES = {
    "trio_tools.calls.running": ("{call}", "Calls that have left the queue and have no result yet"),
    "trio_tools.calls.queued": ("{call}", "Calls that wait for their turn"),
    "trio_tools.calls.lingering": ("{call}", "Calls that have their result, and code that still runs"),
    "trio_tools.calls.waiting": ("{call}", "Calls that have an open question"),
    "trio_tools.sandboxes.in_use": ("{sandbox}", "Sandboxes that run a program or keep its variables"),
}


class _Runtime(Protocol):
    """Trio's or asyncio's."""

    def statistics(self) -> Statistics: ...

    async def questions(self) -> Sequence[Question]: ...


class _CodeMode(Protocol):
    @property
    def sandboxes_in_use(self) -> int: ...


class Metrics:
    """A listener that counts and times calls: `open_runtime(tools, on_event=Metrics())`.

    `watch` adds the gauges. Make one for each `meter_provider`, which defaults to the global one.
    """

    def __init__(self, meter_provider: metrics.MeterProvider | None = None) -> None:
        meter = metrics.get_meter("trio_tools", meter_provider=meter_provider)
        self._durations = meter.create_histogram(
            "trio_tools.call.duration",
            unit="s",
            description="The time from leaving the queue to the result",
            explicit_bucket_boundaries_advisory=_BUCKETS,
        )
        self._samples: dict[_Runtime, dict[str, int]] = {}
        for name, (unit, description) in _GAUGES.items():
            meter.create_observable_gauge(name, [partial(self._observe, name)], unit, description)

    def __call__(self, event: Event) -> None:
        if event.kind == "finished" and event.result is not None:
            # A model can make up any number of names, and each would be a series of its own.
            name = "_OTHER" if event.tool_kind is None else event.name
            attributes = {"gen_ai.tool.name": name, "trio_tools.status": event.result.status.value}
            self._durations.record(event.result.elapsed, attributes)

    async def watch(self, runtime: _Runtime, *code_modes: _CodeMode, interval: float = 10) -> NoReturn:
        """Sample the gauges every `interval` seconds, on Trio or asyncio, until this task is cancelled.

        An exporter reads gauges in its own thread, where a runtime cannot be asked.
        """
        if not interval > 0:
            raise ValueError(f"interval must be a number of seconds above 0, not {interval!r}")
        sleep = trio.sleep if trio.lowlevel.in_trio_task() else asyncio.sleep
        try:
            while True:
                self._samples[runtime] = await _sample(runtime, code_modes)
                await sleep(interval)
        finally:
            self._samples.pop(runtime, None)

    def _observe(self, name: str, options: metrics.CallbackOptions) -> Iterator[metrics.Observation]:
        counts = [sample[name] for sample in self._samples.copy().values() if name in sample]
        if counts:
            yield metrics.Observation(sum(counts))


async def _sample(runtime: _Runtime, code_modes: Sequence[_CodeMode]) -> dict[str, int]:
    statistics = runtime.statistics()
    sample = {
        "trio_tools.calls.running": len(statistics.running),
        "trio_tools.calls.queued": len(statistics.queued),
        "trio_tools.calls.lingering": len(statistics.lingering),
    }
    if code_modes:
        sample["trio_tools.sandboxes.in_use"] = sum(each.sandboxes_in_use for each in code_modes)
    try:
        questions = await runtime.questions()
    except Exception as error:  # a journal that is down must not end the other gauges, or the host's nursery
        _log.warning("the waiting calls could not be counted: %s", error)
    else:
        sample["trio_tools.calls.waiting"] = len({(each.session_id, each.call_id) for each in questions})
    return sample
