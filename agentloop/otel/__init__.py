"""Spans and metrics in OpenTelemetry's GenAI conventions."""

from typing import Any, TypeVar

from agentloop._types.exceptions import missing_extra

try:
    from opentelemetry import metrics, trace
except ImportError as error:
    raise missing_extra("otel", "agentloop.otel") from error

from agentloop._loop.agent import Agent
from agentloop._providers.client import Client, models_of
from agentloop.otel._spans import Spans

__all__ = ["instrument"]

_TargetT = TypeVar("_TargetT", bound=Agent[Any] | Client)


def instrument(
    target: _TargetT,
    *,
    content: bool = False,
    tracer_provider: trace.TracerProvider | None = None,
    meter_provider: metrics.MeterProvider | None = None,
) -> _TargetT:
    """Trace the runs, provider attempts and tool calls of a client, and return `target`.

    The client is changed in place, so this covers every agent that shares it, their sub-agents,
    and the copies that are made of it afterwards. A second call replaces the first one's settings.

    Args:
        target: A `Client`, or an `Agent`, which stands for its client.
        content: Also record instructions, messages, tool arguments, results and error text.
        tracer_provider: By default the global one, even if that is set later.
        meter_provider: Likewise.
    """
    client = target.client if isinstance(target, Agent) else target
    if not isinstance(client, Client):
        raise TypeError(f"instrument takes an Agent or a Client, not a {type(target).__name__}.")
    if not isinstance(content, bool):  # "false", from the environment, must not turn it on
        raise TypeError(f"content is {content!r}. Pass True or False.")
    models_of(client).tracer = Spans(
        trace.get_tracer("agentloop", tracer_provider=tracer_provider),
        metrics.get_meter("agentloop", meter_provider=meter_provider),
        content=content,
    )
    return target
