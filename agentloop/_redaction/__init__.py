"""Removes secrets and tracebacks from error text before a model, store, log or trace gets it."""

from agentloop._redaction.description import describe, unredacted_message
from agentloop._redaction.text import MAX_ERROR_CHARS, redact, redact_advice

__all__ = ["MAX_ERROR_CHARS", "describe", "redact", "redact_advice", "unredacted_message"]
