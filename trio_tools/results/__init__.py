"""Reporting a call: its result, its value as data, and the text that a model reads."""

from .conversions import BYTES_MARK, restore_bytes
from .data import Data, as_data, peek, render_value
from .reply import Denied, ErrorInfo, Image, Reply, Status, ToolError, ToolTimeoutError, images_in
from .result import Result, compose_text, describe_calls, plain_result
from .text import OutputBuffer, Section, TextLimit, clip, fit, printable

__all__ = [
    "BYTES_MARK",
    "Data",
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
    "as_data",
    "clip",
    "compose_text",
    "describe_calls",
    "fit",
    "images_in",
    "peek",
    "plain_result",
    "printable",
    "read_iterators",
    "render_value",
    "restore_bytes",
]


def read_iterators(value: object) -> object:
    data = as_data(value)
    return data.reply or data.value
