"""Keeps the work done on a long history, so that the next step handles only its new messages.

The work is cached on the last message that it covers, and moves forward at each step. It refers to
no message, and it is dropped as soon as any message that it covers is freed. So a message that
outlives its conversation keeps nothing else alive, and a covered message's `id` is never stale.
"""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol, Self, TypeVar

from agentloop._types.messages import Message, UserMessage, memo

MIN_MESSAGES = 32
"""A shorter history is cheaper to walk again."""
_MAX_TRAILING_PROMPTS = 4


class Walk(Protocol):
    """The state of a walk along a history. It must not refer to the messages that it is given."""

    def extend(self, messages: Sequence[Message]) -> None: ...

    def copy(self) -> Self:
        """A copy that can be extended with prompts without changing the original."""


W = TypeVar("W", bound=Walk)


class _Lifetime:
    """Only a message's cache refers to this, so the two are freed together."""

    __slots__ = ("__weakref__",)


class _Prefix:
    def __init__(self, walk: Any, inputs: object) -> None:
        self.walk = walk
        self.inputs = inputs
        self.ids: list[int] = []
        self._watchers: list[weakref.ref[_Lifetime]] = []
        holder: dict[str, _Prefix] = {}
        self._holder, self._drop = holder, lambda _: holder.clear()

    def extend(self, messages: Sequence[Message]) -> None:
        self.walk.extend(messages)
        self.ids += map(id, messages)
        for message in messages:
            lifetime = memo(message).setdefault(_Lifetime, _Lifetime())
            self._watchers.append(weakref.ref(lifetime, self._drop))

    def keep(self, last: Message, key: Hashable) -> None:
        self._holder["prefix"] = self
        memo(last)[key] = self._holder

    @staticmethod
    def take(messages: Sequence[Message], key: Hashable, inputs: object) -> "_Prefix | None":
        """Remove the latest prefix from its cache, so that no other thread can extend it too."""
        for message in reversed(messages):
            if prefix := memo(message).pop(key, {}).pop("prefix", None):
                same = prefix.ids == list(map(id, messages[: len(prefix.ids)]))
                return prefix if same and prefix.inputs == inputs else None
        return None


def walk(messages: Sequence[Message], job: str, inputs: object, start: Callable[[], W]) -> W:
    """The state after every message. Earlier work on this `job` is reused if `inputs` are equal."""
    end = len(messages)
    if end < MIN_MESSAGES:
        state = start()
        state.extend(messages)
        return state
    # A final prompt may be for this request alone, such as a reminder that `prepare` adds.
    while (
        isinstance(messages[end - 1], UserMessage) and len(messages) - end < _MAX_TRAILING_PROMPTS
    ):
        end -= 1
    lasting, key = messages[:end], (_Prefix, job)
    prefix = _Prefix.take(lasting, key, inputs) or _Prefix(start(), inputs)
    prefix.extend(lasting[len(prefix.ids) :])
    state = prefix.walk.copy()
    prefix.keep(lasting[-1], key)
    state.extend(messages[end:])
    return state


class _Replacements:
    def __init__(self, replace: Callable[[Message], Message | None]) -> None:
        self._replace = replace
        self._length = 0
        self.by_position: dict[int, Message] = {}

    def extend(self, messages: Sequence[Message]) -> None:
        for at, message in enumerate(messages, self._length):
            if replacement := self._replace(message):
                self.by_position[at] = replacement
        self._length += len(messages)

    def copy(self) -> "_Replacements":
        other = _Replacements(self._replace)
        other._length, other.by_position = self._length, self.by_position.copy()
        return other


def rewrite(
    messages: Sequence[Message],
    job: str,
    inputs: object,
    replace: Callable[[Message], Message | None],
) -> list[Message]:
    """The history with each message replaced, except where `replace` returns None."""
    replaced = walk(messages, job, inputs, lambda: _Replacements(replace)).by_position
    return list(map(replaced.get, range(len(messages)), messages))
