"""Removes secrets and tracebacks from error text before a model, store, log or trace gets it."""

from agentloop._redaction.error_text import MAX_ERROR_CHARS, describe, redact

__all__ = ["MAX_ERROR_CHARS", "describe", "redact"]
