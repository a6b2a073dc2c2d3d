"""Finds the exceptions behind the one that a tool raised."""

import sys
from collections.abc import Iterator

from agentloop._taxonomy import libraries, responses
from agentloop._taxonomy.safe_access import call_or_none, frames, message, package_of, read, regex

MAX_EXCEPTIONS = 2_100
"""How many exceptions of one chain or group are visited."""
MAX_CONTEXTS = 8
"""How many times `__context__` is followed in one chain."""

_HOLDERS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("orig", "original", "original_error", "original_exception", "cause"), ()),
    **dict.fromkeys(("inner_exception", "reason", "source", "last_exception", "last_error"), ()),
    **dict.fromkeys(("error", "errors", "exception", "exc", "err", "base_exception"), ()),
    **dict.fromkeys(("_os_error", "_certificate_error", "_cause"), ()),
    "kwargs": ("error",),
    "last_attempt": ("_exception",),
}
_HOLDER_NAMES = frozenset(_HOLDERS)
_members_of = vars(BaseExceptionGroup)["exceptions"].__get__  # a subclass may override it
_RUNNERS = {"agentloop", "anyio", "backoff", "opentelemetry", "stamina", "tenacity", "wrapt"}


def members(exc: BaseException, limit: int = MAX_EXCEPTIONS) -> list[BaseException]:
    """The members of an exception group. Any other exception has none."""
    if not issubclass(type(exc), BaseExceptionGroup):
        return []
    return list(_members_of(exc)[:limit])


def links(
    exc: BaseException, contexts: int = MAX_CONTEXTS, raised: BaseException | None = None
) -> Iterator[BaseException]:
    """The exception and what it wraps or quotes, outermost first, each once.

    Given what the tool `raised`, this goes on to an error that a library replaced with its own.
    """
    seen: dict[int, BaseException] = {}  # holds each link, so that no id is reused
    link: BaseException | None = exc
    while link is not None and id(link) not in seen and len(seen) < MAX_EXCEPTIONS:
        yield link
        seen[id(link)] = link
        inner = _wrapped(link)
        if inner is None and contexts:
            contexts -= 1
            context = read(link, "__context__")
            if issubclass(type(context), BaseException) and (
                _quotes(link, context) or (raised is not None and _replaces(link, context, raised))
            ):
                inner = context
        link = inner


def _wrapped(exc: BaseException) -> BaseException | None:
    try:  # not `call_or_none`, whose cost matters for thousands of links
        if (cause := exc.__cause__) is not None and issubclass(type(cause), BaseException):
            return cause
        held = exc.args[:4]
        if (fields := exc.__dict__) and not _HOLDER_NAMES.isdisjoint(fields):
            named = [read(fields, name, *path) for name, path in _HOLDERS.items() if name in fields]
            first = fields["errors"][:1] if type(fields.get("errors")) in (list, tuple) else ()
            held = (*held, *named, *first)
        for each in held:
            if each is not exc and issubclass(type(each), BaseException):
                return each  # type: ignore[no-any-return]
    except KeyboardInterrupt:
        raise
    except BaseException:
        pass
    return None


def _quotes(wrapper: BaseException, context: BaseException) -> bool:
    """Whether the wrapper's message repeats the text, class or status of what it replaced."""
    outer, inner = message(wrapper)[:4_000], message(context)[:60].partition("\n")[0].strip()
    if type(context).__name__ in outer or (len(inner) > 3 and inner in outer):
        return True
    if not inner:  # f"Lookup failed: {error}", where the error has no text
        return outer.endswith(": ")
    numbers = regex(r"\b[45]\d\d\b").findall(outer)
    return bool(numbers) and str(call_or_none(responses.status, context)) in numbers


def _replaces(wrapper: BaseException, context: BaseException, raised: BaseException) -> bool:
    """Whether a package caught `context` and raised its own class. The tool's own never counts."""
    package = package_of(type(wrapper))
    catcher = read(context, "__traceback__", "tb_frame")
    if catcher is None or package_of(catcher) != package:
        return False
    if package in libraries.KNOWN or package in sys.stdlib_module_names:
        return True
    # Another package of the application may have fallen back on something else, which failed too.
    if regex(r"NotFound|Invalid|Validation|Exist|NoSuch|Unknown").search(type(wrapper).__name__):
        return False
    callers = map(package_of, frames(raised))
    outside = (each for each in callers if each not in sys.stdlib_module_names)
    return package != next((each for each in outside if each not in _RUNNERS), package)
