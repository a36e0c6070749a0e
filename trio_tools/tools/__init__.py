"""Describing a tool, and gathering tools from toolsets."""

from .calls import Arguments, Call, RunningCall
from .checker import SchemaChecker
from .dialects import flatten, read_schema
from .hosting import Resources, host
from .introspection import Injected
from .limits import MAX_BYTES, InvalidArguments
from .names import aliases, is_pattern, name_matches, nearest
from .tool import Offer, Tool, ToolOptions, refuse_foreign, tool
from .toolsets import ToolList, Toolset, Toolsets, ToolSource, adopt, adopter, open_tools

__all__ = [
    "MAX_BYTES",
    "Arguments",
    "Call",
    "Injected",
    "InvalidArguments",
    "Offer",
    "Resources",
    "RunningCall",
    "SchemaChecker",
    "Tool",
    "ToolList",
    "ToolOptions",
    "ToolSource",
    "Toolset",
    "Toolsets",
    "adopt",
    "adopter",
    "aliases",
    "flatten",
    "host",
    "is_pattern",
    "name_matches",
    "nearest",
    "open_tools",
    "read_schema",
    "refuse_foreign",
    "tool",
]
