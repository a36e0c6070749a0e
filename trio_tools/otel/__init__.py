"""OpenTelemetry spans for tool calls. Needs the extra `otel`."""

try:
    import opentelemetry.trace  # noqa: F401
except ImportError as error:
    raise ImportError("trio_tools.otel needs OpenTelemetry: pip install 'trio_tools[otel]'") from error

from .tracing import Tracing

__all__ = ["Tracing"]
