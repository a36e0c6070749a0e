"""Reporting a call: its result, its value as data, and the text that a model reads."""

from .conversions import BYTES_MARK, restore_bytes
from .data import Data, as_data, peek, render_value
from .draft import Draft, add_warning, failure
from .events import CallState, Event, EventKind, Listener, ParkedCall, Recorder, SessionLog, Statistics
from .models import rewrite_schema
from .questions import AnswerError, Question
from .reply import Denied, ErrorInfo, Image, Reply, Status, ToolError, ToolTimeoutError
from .result import Result, plain_result
from .text import OutputBuffer, Section, TextLimit, clip, fit, printable

__all__ = [
    "BYTES_MARK",
    "AnswerError",
    "CallState",
    "Data",
    "Denied",
    "Draft",
    "ErrorInfo",
    "Event",
    "EventKind",
    "Image",
    "Listener",
    "OutputBuffer",
    "ParkedCall",
    "Question",
    "Recorder",
    "Reply",
    "Result",
    "Section",
    "SessionLog",
    "Statistics",
    "Status",
    "TextLimit",
    "ToolError",
    "ToolTimeoutError",
    "add_warning",
    "as_data",
    "clip",
    "failure",
    "fit",
    "peek",
    "plain_result",
    "printable",
    "render_value",
    "restore_bytes",
    "rewrite_schema",
]
