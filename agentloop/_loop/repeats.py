"""Noticing a run that goes round in circles. With `limit` for Limits.repeats, it ends when:

- the same call fails the same way in `limit` steps with no progress between;
- one tool fails with the same type and text in 3 * `limit` steps without succeeding;
- 3 * `limit` steps in a row bring nothing new.

Progress is a success whose call or result is new. Transient failures have their own count, the
tries. Only hashes are kept.
"""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from agentloop._taxonomy.reading import regex
from agentloop._tools.tool import Tool
from agentloop._types.events import ToolFinished
from agentloop._types.severity import Severity
from agentloop._types.stops import Failure, StopReason

_canonical = json.JSONEncoder(sort_keys=True, default=repr).encode
# Ids, addresses, times and durations: what differs each time that a call fails in the same way.
_VOLATILE = (
    r"\b(?=[A-Za-z_-]{0,64}\d)[\w-]{8,}"
    r"|\d{0,2}(?::\d\d){1,2}(?:\.\d+)?\b|\b\d+(?:\.\d+)? ?(?:ms|s|seconds)\b"
)


class Repetition(NamedTuple):
    """What a step's repeats call for: a stop, a warning for the model, or neither."""

    stop: StopReason | None = None
    failure: Failure | None = None
    warning: str | None = None


class Repeats:
    """One run's memory of its calls."""

    def __init__(self, limit: int | None) -> None:
        self._limit = limit
        self._seen: set[int] = set()
        self._by_call: Counter[int] = Counter()
        self._by_tool: dict[str, Counter[int]] = {}
        self._stale_steps = 0

    def observe(self, step: Iterable[ToolFinished], tools: Mapping[str, Tool]) -> Repetition:
        if self._limit is None:
            return Repetition()
        anything_new = False
        by_call: dict[int, Failure] = {}
        by_tool: dict[int, Failure] = {}
        for outcome in step:
            call, result, failure = outcome.call, outcome.result, outcome.error
            answer = hash((call.name, result.error_type, result.content))
            gist = regex(_VOLATILE).sub("", failure.message) if failure else answer
            exchange = hash((call.name, call.malformed or _canonical(call.arguments), gist))
            new = exchange not in self._seen or (not result.is_error and tools[call.name].polls)
            anything_new |= new
            self._seen.add(exchange)
            if not result.is_error:
                self._by_tool.pop(call.name, None)
                if new:
                    self._by_call.clear()
            elif failure and failure.severity is not Severity.TRANSIENT:
                by_call[exchange] = by_tool[answer] = failure

        self._stale_steps = 0 if anything_new else self._stale_steps + 1
        stop = failed = warning = None
        if self._stale_steps >= 3 * self._limit:
            stop = StopReason.NO_PROGRESS
        elif self._stale_steps == 3 * self._limit - 1:
            warning = _warning("Your last calls only repeated earlier ones, with the same results")
        for what, failures in ("the tool", by_tool), ("the same call", by_call):
            for key, failure in failures.items():
                counts, limit = self._by_call, self._limit
                if failures is by_tool:
                    counts, limit = self._by_tool.setdefault(failure.tool, Counter()), 3 * limit
                counts[key] += 1
                if counts[key] >= limit:
                    rule = f"{failure.rule}; but {what} failed the same way in {counts[key]} steps"
                    stop, failed = StopReason.REPEATED_FAILURE, replace(failure, rule=rule)
                elif counts[key] == limit - 1:
                    name = failure.tool[:64]
                    warning = _warning(f"Your call of {name!r} keeps failing the same way")
        return Repetition(stop, failed, warning)


def _warning(observation: str) -> str:
    return (
        f"Warning: {observation}. If that is repeated once more, the run will be stopped. "
        "Try something different, or give the best answer you can."
    )
