"""Making tool results smaller. A changed message is kept with its original, to be encoded once."""

from collections.abc import Callable
from dataclasses import replace

from agentloop._types.calls import CallArgs, check_size
from agentloop._types.content import Content, Image, clip, parts_of
from agentloop._types.messages import Message, ToolResultMessage, memo
from agentloop._types.scope import scope_of

NO_IMAGE = "[image left out]"


def keep_last_images(count: int, *, batch: int | None = None) -> Callable[[CallArgs], CallArgs]:
    """A `prepare` function that leaves older images, such as screenshots, out of tool results.

    Args:
        count: How many of the latest are always sent. Images in prompts are never left out.
        batch: How many go at a time, so that the prompt cache is not broken at every step. Up to
            `count + batch - 1` are sent. By default it equals `count`.
    """
    check_size("count", count, least=0)
    at_a_time = check_size("batch", (count or 1) if batch is None else batch)

    def prepare(args: CallArgs) -> CallArgs:
        held = [_images_in(message) for message in args.messages]
        if halvings := overflows(args):
            surplus = sum(held) - (count >> halvings or min(count, 1))
        else:
            surplus = (sum(held) - count) // at_a_time * at_a_time
        messages = list(args.messages)
        for at, message in enumerate(messages):
            if surplus > 0 and held[at] and isinstance(message, ToolResultMessage):
                messages[at] = _without_images(message, min(held[at], surplus))
                surplus -= held[at]
        return args.replace(messages=messages)

    return prepare


def clip_results(max_chars: int) -> Callable[[CallArgs], CallArgs]:
    """A `prepare` function that sends only the start and end of a longer tool result.

    Unlike `Agent(max_result_chars=)`, it leaves the whole result in the history.
    """
    check_size("max_chars", max_chars)

    def prepare(args: CallArgs) -> CallArgs:
        limit = max_chars >> overflows(args)
        return args.replace(messages=[clipped(message, limit) for message in args.messages])

    return prepare


def clipped(message: Message, limit: int) -> Message:
    if not isinstance(message, ToolResultMessage):
        return message
    return _changed(message, "clipped", limit, lambda content: clip(content, limit))


def overflows(args: CallArgs) -> int:
    scope = scope_of(args.context)
    return scope.overflows if scope else 0


def _images_in(message: Message) -> int:
    if not isinstance(message, ToolResultMessage):
        return 0
    return sum(isinstance(part, Image) for r in message.results for part in parts_of(r.content))


def _without_images(message: ToolResultMessage, count: int) -> Message:
    left = iter(range(count, 0, -1))

    def change(content: Content) -> Content:
        if isinstance(content, str):
            return content
        return tuple(NO_IMAGE if isinstance(p, Image) and next(left, 0) else p for p in content)

    return _changed(message, "images", count, change)


def _changed(
    message: ToolResultMessage, how: str, amount: int, change: Callable[[Content], Content]
) -> Message:
    known = memo(message)
    if known.get(how, (None,))[0] != amount:
        results = tuple(replace(r, content=change(r.content)) for r in message.results)
        same = results == message.results  # a message that held itself would be a reference cycle
        known[how] = amount, (None if same else replace(message, results=results))
    return known[how][1] or message
