"""Detects a run that is stuck in a loop. The Repeats section of docs/errors.md has the rules."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from agentloop._redaction import unredacted_message
from agentloop._taxonomy.safe_access import regex
from agentloop._tools.tool import Tool
from agentloop._types.content import Content
from agentloop._types.events import ToolFinished
from agentloop._types.severity import Severity
from agentloop._types.stops import Failure, StopReason

_canonical = json.JSONEncoder(sort_keys=True, default=repr).encode

# What changes although nothing has happened: timestamps, durations and request ids
_NOISE = (
    r"(?i)(?:\b\d{4}-\d\d-\d\d[T ]|\b)\d\d?:\d\d:\d\d(?:[.,]\d+)?|\b1[6-9]\d{8}(?:\d{3}|\.\d+)\b"
    r"|(?<![\d.])(?<!eta )\d[\d.]*+ ?(?:[mµun]?s|secs?|(?:milli)?seconds?)\b(?! left| remaining)"
    r"|(?:elapsed|duration|took|latency|time(?:stamp)?|_ms|\bts)(?:_s|_?ms|_?seconds)?\W{1,4}\d[\d.]*"
    r"|_at\W{1,4}\d{10}|(?:request|trace|correlation)[ _-]?id\W{1,4}[\w-]+"
)
_ERROR_NOISE = (
    rf"{_NOISE}|\b(?:0x)?[0-9a-f-]{{12,}}|\b(?:attempt|retry|try|request)\W{{1,3}}\d+(?![\w-])"
)
_ID = r"(?<![\w-])(?=[A-Za-z_-]{0,64}+\d)[\w-]{8,}"
_NUMBER = _ID + r"|(?<![\d.])[\d.]++(?! ?%)"  # a percentage is progress
_RECEIPT = (
    rf"(?i){_ID}|\b[a-z]+[_-]?\d\w*|(?:#|\b(?:receipt|ref|message|ticket|order)\W{{1,4}})\d+"
    r"|(?:\b|_|(?-i:(?=I)))(?:id|sid|receipt|reference|confirmation)\W{1,4}(?!id\b)[\w-]+"
)

_SAME_CALL = "Your call of {!r} keeps failing. If you know better arguments, use them."
_SAME_TOOL = "The tool {!r} keeps failing with the same error. If another tool fits, use it."
_OR_GIVE_UP = (
    " If it fails once more, the run will be stopped. "
    "Unless you can fix it, reply in words now, and tell the user what went wrong."
)
_NOTHING_NEW = (
    "You already have the results of these tool calls. If you repeat them, the run will be "
    "stopped. Unless you need a different call, reply in words now, and give the user your answer."
)


class Repetition(NamedTuple):
    """What a step's repeats call for: a stop, a warning for the model, or neither."""

    stop: StopReason | None = None
    failure: Failure | None = None
    warning: str | None = None


NO_REPETITION = Repetition()


class Repeats:
    """Remembers one run's calls. Transient failures are not counted, because tries limit them."""

    def __init__(self, limit: int | None) -> None:
        self._limit = limit
        self._first_results: dict[int, Content | None] = {}  # None once it is in _seen
        self._seen: set[int] = set()
        self._failures_since_progress: dict[int, int] = {}
        self._stale_steps = 0

    def observe(self, outcomes: Iterable[ToolFinished], tools: Mapping[str, Tool]) -> Repetition:
        if (limit := self._limit) is None:
            return NO_REPETITION
        self._stale_steps += 1
        failures: dict[int, tuple[Failure, int, str]] = {}  # each counts once in a step
        for outcome in outcomes:
            name, failure = outcome.call.name, outcome.error
            if failure is None:
                tool = None if outcome.result.is_error else tools[name]
                is_new = (tool and tool.polls) or self._is_new_result(outcome, tool)
                if is_new and tool:
                    self._failures_since_progress.clear()
            else:
                arguments = outcome.call.malformed or _canonical(outcome.call.arguments)
                error = _error_text(failure, arguments)
                same_call = hash((name, arguments, regex(_ID).sub("", error)))
                is_new = self._is_new(same_call)
                if failure.severity is not Severity.TRANSIENT:
                    apart_from_numbers = regex(_NUMBER).sub("", error)
                    failures[hash((name, error))] = failure, 3 * limit, _SAME_TOOL
                    similar = hash((name, arguments, apart_from_numbers, "similar"))
                    failures[similar] = failure, 3 * limit, _SAME_CALL
                    failures[same_call] = failure, limit, _SAME_CALL
            if is_new:
                self._stale_steps = 0

        warning = _NOTHING_NEW if self._stale_steps == 3 * limit - 1 else None
        counts = self._failures_since_progress
        for key in failures:
            counts[key] = counts.get(key, 0) + 1
        for key, (failure, allowed, instruction) in failures.items():
            if (count := counts[key]) >= allowed:
                what = "the tool" if instruction is _SAME_TOOL else "the same call"
                rule = f"{failure.rule}; but {what} failed the same way in {count} steps"
                return Repetition(StopReason.REPEATED_FAILURE, replace(failure, rule=rule))
            if count == allowed - 1:
                warning = instruction.format(failure.tool[:64]) + _OR_GIVE_UP
        if self._stale_steps >= 3 * limit:
            return Repetition(StopReason.NO_PROGRESS)
        return Repetition(warning=warning) if warning else NO_REPETITION

    def _is_new(self, key: int) -> bool:
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new

    def _is_new_result(self, outcome: ToolFinished, tool: Tool | None) -> bool:
        arguments = outcome.call.malformed or repr(sorted(outcome.call.arguments.items()))
        if "{" in arguments:  # only JSON, which takes longer, sorts the keys of inner objects
            arguments = outcome.call.malformed or _canonical(outcome.call.arguments)
        call, content = hash((outcome.call.name, arguments)), outcome.result.content
        if call not in self._first_results:  # the usual case, which does not read the result
            self._first_results[call] = content
            return True
        # Sending the same thing again is not progress, even if its receipt has a new id.
        sends = bool(tool and tool.idempotent is False and outcome.call.arguments)
        if (first := self._first_results[call]) is not None:
            self._seen.add(hash((call, _without_noise(first, sends))))
            self._first_results[call] = None
        return self._is_new(hash((call, _without_noise(content, sends))))


def _error_text(failure: Failure, arguments: str) -> str:
    """Redaction can make different errors look alike, so this includes the original message."""
    original = unredacted_message(failure.exception) if failure.exception is not None else ""
    text = f"{failure.message} {original[:1_000]} {original[1_000:][-1_000:]}"
    # An id or a time that the model passed is not noise.
    return regex(_ERROR_NOISE).sub(lambda noise: noise[0] * (noise[0] in arguments), text)


def _without_noise(content: Content, is_receipt: bool) -> object:
    if not isinstance(content, str):
        return tuple(_without_noise(p, is_receipt) if isinstance(p, str) else p for p in content)
    # Noise is looked for only at the ends of a long result.
    head, middle, tail = content[:500], content[500:-500], content[500:][-500:]
    ends = regex(_NOISE).sub("", head + tail)
    if is_receipt:
        without_ids, ids = regex(_RECEIPT).subn("", ends)
        return without_ids if ids <= 4 else ends, middle  # many ids are a list, not a receipt
    return (ends, middle) if regex(r"\w\w").search(ends) else content  # the time is the result
