"""Error text that is safe to show a model, store or log."""

from itertools import islice

from agentloop._redaction.secrets import HIDDEN, SCRUBS
from agentloop._taxonomy import responses
from agentloop._taxonomy.chain import links, members
from agentloop._taxonomy.reading import attempt, message, read, regex, stored, string

MAX_ERROR_CHARS = 2_000
MAX_MEMBERS = 5
"""How many members of a group are described."""

_CUT = " [...] "
_MARGIN = 8_000
_OPAQUE = r"\s*|RetryError\[.{0,200}|(?:Connection error|Request timed out)\.?|<.{0,200} at 0x\w+>"


def redact(text: str, limit: int = MAX_ERROR_CHARS) -> str:
    """Remove tracebacks and secrets, and cap the text by cutting out its middle."""
    reach = limit + _MARGIN
    if len(text) > 2 * reach:
        # Only the ends can be shown. The word at each cut may be half a secret, which no pattern
        # would know, and the first words after a cut may have lost the name that marks them.
        head, tail = text[:reach], text[-reach:]
        head = head[: len(head) - _first_word(head[::-1])]
        tail = tail[_first_word(tail) :]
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
    return attempt(lambda: redact(_account(exc, depth=0))) or _name(exc)


def _first_word(text: str) -> int:
    word = regex(r"\S{0,2048}").match(text)
    return word.end() if word else 0


def _scrub(text: str) -> str:
    for pattern, replacement in SCRUBS:
        text = regex(pattern).sub(replacement, text)
    return text


def _name(exc: BaseException) -> str:
    return string(read(type(exc), "__name__"))[:200] or "Exception"


def _account(exc: BaseException, depth: int) -> str:
    """The exception, what it holds that a model can use, and its cause if it says nothing."""
    parts: list[str] = []
    chain = list(islice(links(exc), 8))
    for link in chain:
        said = message(link)
        is_opaque = regex(_OPAQUE).fullmatch(said[:300])
        part = _name(link) + (f": {said}" if said.strip() else "")
        if part not in parts:
            parts.append(part)
        if not is_opaque:
            break
    # Each piece is redacted alone, so that a quote left open in one cannot swallow the next.
    sent = [secret for link in chain for secret in attempt(_sent_secrets, link) or ()]
    text = redact(_without(sent, "\nCaused by ".join(parts)))
    for link in chain:
        label, detail = attempt(_detail, link) or ("", "")
        detail = redact(_without(sent, detail), 1_200 if label == "Output" else 600).strip()
        if detail and detail not in text:
            text += f"\n{label}: {detail}"
            break
    group = members(chain[len(parts) - 1]) if depth < 3 else []
    shown = dict.fromkeys(redact(_account(each, depth + 1), 600) for each in group[:MAX_MEMBERS])
    text += "".join(f"\n- {line}" for line in shown)
    return text + (f"\n- and {len(group) - MAX_MEMBERS} more" if len(group) > MAX_MEMBERS else "")


def _detail(exc: BaseException) -> tuple[str, str]:
    """What a failed program printed, or why a service refused, where `str(exc)` leaves it out."""
    if stored(exc, "cmd") is not None:
        return "Output", string(stored(exc, "stderr")).strip() or string(stored(exc, "output"))
    if 400 <= (responses.status(exc) or 0) < 500:
        body, said = responses.body(exc), message(exc)[:20_000]
        is_page = regex(r"(?i)\s*<(!doctype|html)").match(body)
        sentences = regex(r'"([^"]{12,})"').findall(body)
        is_told = sentences and max(sentences, key=len) in said
        if not is_page and not is_told and len(body) < responses.MAX_BODY_CHARS:
            return "Response", body
    return "", ""


def _sent_secrets(exc: BaseException) -> list[str]:
    """The credentials in the request's headers. A server may repeat one, in any form of words."""
    return [
        word
        for request in (read(exc, "request"), read(exc, "request_info"))
        for name, value in responses.header_pairs(read(request, "headers")).items()
        if regex("auth|token|secret|(?<!idempotency)-key|apikey").search(name)
        for word in value.split()[-1:]
        if len(word) >= 8
    ]


def _without(secrets: list[str], text: str) -> str:
    for secret in set(secrets):
        text = text.replace(secret, HIDDEN)
    return text
