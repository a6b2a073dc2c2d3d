"""How long to wait before a retry: exponential backoff, and the Retry-After headers."""

import math
import random
import time
from collections.abc import Mapping
from datetime import UTC

MAX_WAIT = 60
"""The longest wait, in seconds, before a tool or a provider is tried again."""


def backoff(first: float, failures: int, *, longest: float = MAX_WAIT) -> float:
    """Double the wait with each failure. Jitter keeps concurrent runs from retrying together."""
    return min(first * 2.0 ** min(failures - 1, 32) * random.uniform(1, 1.25), longest)


def parse_retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that a response's headers ask for. Their names must be in lower case."""
    if (milliseconds := parse_seconds(headers.get("retry-after-ms"))) is not None:
        return milliseconds / 1000
    if not (value := headers.get("retry-after")):
        return None
    if (seconds := parse_seconds(value)) is not None:
        return seconds
    from email.utils import parsedate_to_datetime  # slow to import, and rarely needed

    try:
        moment = parsedate_to_datetime(value)
        return max(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() - time.time(), 0.0)
    except (ValueError, OverflowError):
        return None


def parse_seconds(value: object) -> float | None:
    """A finite number that is not negative, or None for anything else."""
    if not isinstance(value, str | int | float) or isinstance(value, bool):
        return None
    try:
        seconds = float(value)
    except (ValueError, OverflowError):
        return None
    return seconds if 0 <= seconds < math.inf else None
