"""Redacts a text and caps its length. The work depends on the cap, not on the text's length."""

from agentloop._redaction import patterns
from agentloop._redaction.named_values import hide_named_values
from agentloop._taxonomy.safe_access import regex

MAX_ERROR_CHARS = 2_000

_CUT = " [...] "
_SKIPPED = 1_200


def redact(text: str, limit: int = MAX_ERROR_CHARS) -> str:
    """Remove tracebacks and anything that may be a secret. Use this for text of unknown origin."""
    return cap(_clean_ends(text, limit, in_advice=False), limit)


def redact_advice(text: str, limit: int = MAX_ERROR_CHARS) -> str:
    """Remove only unmistakable secrets. Use this for text that was written for the model."""
    return cap(_clean_ends(text, limit, in_advice=True), limit)


def cap(text: str, limit: int) -> str:
    """Shorten a text to `limit` characters by cutting out its middle."""
    if len(text) <= limit:
        return text
    if limit < 10 * len(_CUT):
        return text[: max(limit, 0)]
    kept = limit // 3
    return text[: limit - kept - len(_CUT)] + _CUT + text[-kept:]


def _clean(text: str, in_advice: bool) -> str:
    for pattern, replacement in patterns.FOR_ADVICE if in_advice else patterns.FOR_ANY_TEXT:
        text = regex(pattern).sub(replacement, text)
    return hide_named_values(text, in_advice=in_advice)


def _clean_ends(text: str, limit: int, *, in_advice: bool) -> str:
    """Clean a short text whole, and only the two ends of a long one."""
    reach = max(limit * 3 // 2, 300)
    if len(text) <= 2 * reach:
        return _clean(text, in_advice)
    # The word at a cut may be half of a secret, which no pattern would match.
    head = regex(r"\A\S{0,2048}").sub("", text[:reach][::-1])[::-1]
    # A secret near the start of the tail may have lost the name that identifies it. So skip the
    # first line and any value that continues it, or a fixed length if there is only one line.
    tail = text[-reach:].rstrip()
    line_end = regex(r"(?:\n|\\n)(?:[\w+/=]{16,}| [^\n]*input_value=[^\n]*)?").search(tail)
    if line_end:
        tail = _clean(tail[line_end.end() :], in_advice)
    else:
        tail = _clean(tail.partition(" ")[2], in_advice)[_SKIPPED:] if len(tail) > _SKIPPED else ""
    return _clean(head, in_advice) + _CUT + tail
