"""Using MCP servers, over stdio or HTTP, and being one. Needs the `mcp` extra."""

from importlib.util import find_spec

if find_spec("mcp") is None:
    raise ImportError("trio_tools.mcp needs the MCP SDK: install the mcp extra")

from .config import load_servers, load_timeouts
from .gateway import serve
from .server import McpServer

__all__ = ["McpServer", "load_servers", "load_timeouts", "serve"]
