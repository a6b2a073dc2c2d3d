"""Use an MCP server's tools in an `Agent`."""

from agentloop._types.exceptions import missing_extra

try:
    import mcp  # noqa: F401
except ImportError as error:
    raise missing_extra("mcp", "agentloop.mcp") from error

from agentloop.mcp._connect import connect
from agentloop.mcp._failures import ServerRefused, ServerUnavailable, ToolError

__all__ = ["ServerRefused", "ServerUnavailable", "ToolError", "connect"]
