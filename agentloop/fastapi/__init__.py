"""Building blocks for running agents in your own FastAPI handlers. Needs the `fastapi` extra."""

from agentloop._types.exceptions import missing_extra

try:
    import fastapi.sse as _  # noqa: F401
except ImportError as error:
    raise missing_extra("fastapi", "agentloop.fastapi") from error

from agentloop.fastapi._agui import AGUIResponse
from agentloop.fastapi._agui_request import AGUIRequest
from agentloop.fastapi._bodies import ChatRequest, ResumeRequest
from agentloop.fastapi._cancellation import cancel_on_disconnect, wait_for_runs
from agentloop.fastapi._problems import add_exception_handlers
from agentloop.fastapi._response import RunResponse
from agentloop.fastapi._vercel import VercelResponse
from agentloop.fastapi._vercel_request import VercelRequest
from agentloop.fastapi._visibility import transcript

__all__ = [
    "AGUIRequest",
    "AGUIResponse",
    "ChatRequest",
    "ResumeRequest",
    "RunResponse",
    "VercelRequest",
    "VercelResponse",
    "add_exception_handlers",
    "cancel_on_disconnect",
    "transcript",
    "wait_for_runs",
]
