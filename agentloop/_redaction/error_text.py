"""Builds error text that is safe to show to a model, to store or to log."""

from itertools import islice

from agentloop._redaction.patterns import HIDDEN, SUBSTITUTIONS
from agentloop._taxonomy import responses
from agentloop._taxonomy.chain import links, members
from agentloop._taxonomy.reading import attempt, message, read, regex, stored, string

MAX_ERROR_CHARS = 2_000
MAX_MEMBERS = 5
"""How many members of a group are described."""

_CUT = " [...] "
_MARGIN = 8_000
_UNINFORMATIVE = (
    r"\s*|RetryError\[.{0,200}|(?:Connection error|Request timed out)\.?|<.{0,200} at 0x\w+>"
)


def redact(text: str, limit: int = MAX_ERROR_CHARS) -> str:
    """Remove tracebacks and secrets, and cap the text by cutting out its middle."""
    reach = limit + _MARGIN
    if len(text) > 2 * reach:
        # Only the ends can be shown. The word at each cut may be half a secret, which no pattern
        # would know, and the first words after a cut may have lost the name that marks them.
        head, tail = text[:reach], text[-reach:]
        head = head[: len(head) - _first_word_length(head[::-1])]
        tail = tail[_first_word_length(tail) :]
        line = tail.find("\n", 0, _MARGIN)
        text = _scrub(head) + _CUT + _scrub(tail)[max(line, 200) :]
    else:
        text = _scrub(text)
    if len(text) <= limit:
        return text
    if limit < 10 * len(_CUT):
        return text[: max(limit, 0)]
    kept = limit // 3
    return text[: limit - kept - len(_CUT)] + _CUT + text[-kept:]


def describe(exc: BaseException) -> str:
    """`ErrorType: what went wrong`, redacted. Never raises."""
    return attempt(lambda: redact(_describe(exc, depth=0))) or _type_name(exc)


def _first_word_length(text: str) -> int:
    word = regex(r"\S{0,2048}").match(text)
    return word.end() if word else 0


def _scrub(text: str) -> str:
    for pattern, replacement in SUBSTITUTIONS:
        text = regex(pattern).sub(replacement, text)
    return text


def _type_name(exc: BaseException) -> str:
    return string(read(type(exc), "__name__"))[:200] or "Exception"


def _describe(exc: BaseException, depth: int) -> str:
    """The exception's message and useful details. An uninformative one is followed by its cause."""
    parts: list[str] = []
    chain = list(islice(links(exc), 8))
    for link in chain:
        own_text = message(link)
        is_uninformative = regex(_UNINFORMATIVE).fullmatch(own_text[:300])
        part = _type_name(link) + (f": {own_text}" if own_text.strip() else "")
        if part not in parts:
            parts.append(part)
        if not is_uninformative:
            break
    # Each piece is redacted alone, so that a quote left open in one cannot swallow the next.
    sent = [secret for link in chain for secret in attempt(_request_credentials, link) or ()]
    text = redact(_hide_values(sent, "\nCaused by ".join(parts)))
    for link in chain:
        label, detail = attempt(_output_or_body, link) or ("", "")
        detail = redact(_hide_values(sent, detail), 1_200 if label == "Output" else 600).strip()
        if detail and detail not in text:
            text += f"\n{label}: {detail}"
            break
    group = members(chain[len(parts) - 1]) if depth < 3 else []
    shown = dict.fromkeys(redact(_describe(each, depth + 1), 600) for each in group[:MAX_MEMBERS])
    text += "".join(f"\n- {line}" for line in shown)
    return text + (f"\n- and {len(group) - MAX_MEMBERS} more" if len(group) > MAX_MEMBERS else "")


def _output_or_body(exc: BaseException) -> tuple[str, str]:
    """A failed program's output or a 4xx response's body, if `str(exc)` leaves it out."""
    if stored(exc, "cmd") is not None:
        return "Output", string(stored(exc, "stderr")).strip() or string(stored(exc, "output"))
    if 400 <= (responses.status(exc) or 0) < 500:
        body, own_text = responses.body(exc), message(exc)[:20_000]
        is_page = regex(r"(?i)\s*<(!doctype|html)").match(body)
        sentences = regex(r'"([^"]{12,})"').findall(body)
        is_in_message = sentences and max(sentences, key=len) in own_text
        if not is_page and not is_in_message and len(body) < responses.MAX_BODY_CHARS:
            return "Response", body
    return "", ""


def _request_credentials(exc: BaseException) -> list[str]:
    """The credentials in the request's headers. A server may echo one in its error."""
    return [
        word
        for request in (read(exc, "request"), read(exc, "request_info"))
        for name, value in responses.header_pairs(read(request, "headers")).items()
        if regex("auth|token|secret|(?<!idempotency)-key|apikey").search(name)
        for word in value.split()[-1:]
        if len(word) >= 8
    ]


def _hide_values(secrets: list[str], text: str) -> str:
    for secret in set(secrets):
        text = text.replace(secret, HIDDEN)
    return text
