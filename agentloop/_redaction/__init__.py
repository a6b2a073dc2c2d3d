"""What may be shown of an error: to a model, in a store, in a log or in a trace."""

from agentloop._redaction.error_text import MAX_ERROR_CHARS, describe, redact

__all__ = ["MAX_ERROR_CHARS", "describe", "redact"]
