"""OpenTelemetry spans and metrics for tool calls. Needs the extra `otel`."""

try:
    import opentelemetry.trace  # noqa: F401
except ImportError as error:
    raise ImportError("trio_tools.otel needs OpenTelemetry: install the otel extra") from error

from .metrics import Metrics
from .tracing import Tracing

__all__ = ["Metrics", "Tracing"]
