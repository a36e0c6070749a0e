"""Reporting a call: its result, and the text that a model reads."""

from .clipping import TextLimit, clip
from .errors import Denied, ToolError, ToolTimeoutError
from .image import Image, images_in
from .iterators import read_iterators
from .output import OutputBuffer
from .rendering import Section, fit, printable, render_value
from .result import ErrorInfo, Reply, Result, Status, plain_result
from .text import compose_text, describe_calls

__all__ = [
    "Denied",
    "ErrorInfo",
    "Image",
    "OutputBuffer",
    "Reply",
    "Result",
    "Section",
    "Status",
    "TextLimit",
    "ToolError",
    "ToolTimeoutError",
    "clip",
    "compose_text",
    "describe_calls",
    "fit",
    "images_in",
    "plain_result",
    "printable",
    "read_iterators",
    "render_value",
]
