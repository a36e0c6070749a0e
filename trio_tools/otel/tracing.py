"""One span for each call, after OpenTelemetry's GenAI conventions for `execute_tool`."""

from opentelemetry import context, trace

from ..results import Event, Result, Status, TextLimit, clip, render_value

_LIMIT = TextLimit()


class Tracing:
    """A listener that traces calls: `open_runtime(tools, on_event=Tracing())`.

    A span lasts from the moment a call is queued until its result, however it ends. Its parent is the span
    of the call that made it, or else the span that was current for the caller. A call that is
    parked ends its span, and gets another when it is resumed.

    Arguments, results and error messages often hold secrets, so spans have none of them unless
    `capture_arguments` or `capture_results` is set. `tracer_provider` defaults to the global one.
    """

    def __init__(
        self,
        tracer_provider: trace.TracerProvider | None = None,
        *,
        capture_arguments: bool = False,
        capture_results: bool = False,
    ) -> None:
        self._tracer = trace.get_tracer("trio_tools", tracer_provider=tracer_provider)
        self._capture_arguments = capture_arguments
        self._capture_results = capture_results
        self._spans: dict[int, trace.Span] = {}

    def __call__(self, event: Event) -> None:
        if event.kind == "queued":
            self._spans[event.key] = self._start(event)
        span = self._spans.get(event.key)
        if span is None:
            return
        if event.kind == "started":
            span.add_event("trio_tools.started")
            # So that the tool's own spans fall under this one. The context ends with the tool's task.
            context.attach(trace.set_span_in_context(span))
        elif event.kind == "asked" and event.question is not None:
            span.add_event("trio_tools.asked", {"trio_tools.question.id": event.question.id})
        elif event.kind == "parked":
            span.add_event("trio_tools.parked")
            span.set_attribute("trio_tools.status", Status.WAITING.value)
        elif event.kind == "finished" and event.result is not None and span.is_recording():
            self._describe(span, event.result)
        if event.kind in ("parked", "finished"):
            self._spans.pop(event.key).end()

    def _start(self, event: Event) -> trace.Span:
        name = _bounded(event.name, 256)  # A model can make up any name and id.
        attributes = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": name,
            "gen_ai.tool.type": "function",
            "gen_ai.tool.call.id": _bounded(event.call_id, 256),
            "gen_ai.conversation.id": event.session_id,
        }
        if event.agent is not None:
            attributes["gen_ai.agent.name"] = event.agent
        parent = None if event.parent_key is None else self._spans.get(event.parent_key)
        within = None if parent is None else trace.set_span_in_context(parent)
        span = self._tracer.start_span(f"execute_tool {name}", within, attributes=attributes)
        if self._capture_arguments and span.is_recording():
            span.set_attribute("gen_ai.tool.call.arguments", _bounded(render_value(event.arguments) or "{}"))
        return span

    def _describe(self, span: trace.Span, result: Result) -> None:
        span.set_attributes(
            {
                "trio_tools.status": result.status.value,
                "trio_tools.started": result.started,
                "trio_tools.still_running": result.still_running,
            }
        )
        if not result.ok:
            span.set_attribute("error.type", _error_type(result))
            message = _bounded(result.error.message) if result.error and self._capture_results else None
            span.set_status(trace.StatusCode.ERROR, message)
        elif self._capture_results:
            span.set_attribute("gen_ai.tool.call.result", result.text)


def _error_type(result: Result) -> str:
    if result.status is not Status.FAILED or result.error is None:
        return result.status.value
    if result.exception is not None and result.error.kind == "exception":
        return type(result.exception).__qualname__
    return result.error.kind


def _bounded(text: str, size: int = _LIMIT.bytes) -> str:
    return clip(text, size, _LIMIT.lines)
