"""The tools of MCP servers, over stdio or HTTP. Needs the `mcp` extra."""

from .config import load_servers
from .server import McpServer

__all__ = ["McpServer", "load_servers"]
