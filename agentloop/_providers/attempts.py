"""Gets one reply: makes each attempt, retries failures, then tries the fallback models."""

import asyncio
import contextlib
import dataclasses
import math
import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, TypeAlias

import anyio

from agentloop import _log
from agentloop._backoff import MAX_WAIT, backoff
from agentloop._providers.connections import forget_closed
from agentloop._providers.prices import Rates, unpriced_error
from agentloop._types.calls import CallArgs, Emit, Model, Reply, name_of
from agentloop._types.events import Discarded, Event, TextDelta, ThinkingDelta
from agentloop._types.exceptions import ModelError, ModelErrorKind
from agentloop._types.scope import Tracer
from agentloop._types.usage import Usage

if TYPE_CHECKING:  # imported with the codecs, at the first request
    from agentloop._providers.adjustments import Adjustments

Send: TypeAlias = Callable[[CallArgs], Awaitable[Reply]]
AroundRequest: TypeAlias = Callable[[CallArgs, Send], Awaitable[Reply]]

MAX_ADJUSTMENTS = 40
_NO_LIMIT = contextlib.nullcontext()
# The loop handles these itself, and a fallback model would hide them from it.
_NO_FALLBACK = (ModelErrorKind.INVALID_TOOL_CALL, ModelErrorKind.CONTEXT_OVERFLOW)


class RequestRefused(ModelError):
    """The request may succeed if it is resent at once with `adjustments`."""

    adjustments: "Adjustments | None" = None


class Sender(Protocol):
    """The interface shared by remote models and `Model` objects."""

    name: str

    async def send(
        self, args: CallArgs, emit: Emit | None, adjustments: "Adjustments | None"
    ) -> Reply: ...

    async def is_priced(self) -> bool: ...

    async def cost(self, usage: Usage) -> float | None: ...


class ModelObjectSender:
    """Adapts a `Model` object to `Sender`."""

    def __init__(self, model: Model, rates: Rates | None) -> None:
        self.name = model.name
        self._model = model
        self._rates = rates

    async def send(
        self, args: CallArgs, emit: Emit | None, adjustments: "Adjustments | None"
    ) -> Reply:
        return _require_reply(await self._model.generate(args, emit), f"{self.name}.generate")

    async def is_priced(self) -> bool:
        return self._rates is not None or getattr(self._model, "priced", True)

    async def cost(self, usage: Usage) -> float | None:
        return self._rates.cost(usage) if self._rates else usage.cost


class ConcurrencyLimit:
    """Limits the number of attempts in flight on each event loop."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._loops: dict[asyncio.AbstractEventLoop, asyncio.Semaphore] = {}

    def semaphore(self) -> asyncio.Semaphore:
        loop = asyncio.get_running_loop()
        if loop not in self._loops:
            forget_closed(self._loops)
            self._loops[loop] = asyncio.Semaphore(self._limit)
        return self._loops[loop]


@dataclass(slots=True, kw_only=True)
class Attempts:
    """The state of one call, across its attempts."""

    sender_for: Callable[[str | Model], Sender]
    max_attempts: int
    around: AroundRequest | None
    concurrency: ConcurrencyLimit | None
    tracer: Tracer | None
    on_event: Emit | None
    deadline: float = math.inf
    caps_cost: bool = False

    _failure: ModelError | None = None
    """The model's latest error. Any other comes from the user's code, and is not retried."""
    _listener_error: Exception | None = None
    _adjustments: "Adjustments | None" = None
    _failed_usage: Usage | None = None
    """What the provider charged for attempts that failed."""
    _streamed: bool = False
    _streamed_text: bool = False

    async def reply(self, args: CallArgs, fallbacks: list[CallArgs]) -> Reply:
        if self.caps_cost:
            for each in (args, *fallbacks):
                await self._require_price(each.model)
        earlier: list[str] = []
        while True:
            try:
                reply = await self._send_with_retries(args)
            except ModelError as error:
                if error is not self._failure:
                    raise
                if error.kind in _NO_FALLBACK or not fallbacks:
                    if self._failed_usage:
                        calls = error.usage.model_calls
                        error.usage = dataclasses.replace(self._failed_usage, model_calls=calls)
                    for note in earlier:
                        error.add_note(note)
                    raise
                failed, args = name_of(args.model), fallbacks.pop(0)
                earlier.append(f"Before that, {failed} failed ({error.kind}): {error}")
                _log.warning(
                    "model_fallback", model=failed, kind=error.kind, fallback=name_of(args.model)
                )
            else:
                if self._failed_usage is None:
                    return reply
                return dataclasses.replace(reply, usage=reply.usage + self._failed_usage)

    async def _require_price(self, model: str | Model) -> None:
        try:
            sender = self.sender_for(model)
        except ModelError:
            return  # without a key it cannot spend anything, and fails when it is tried
        if not await sender.is_priced():
            raise unpriced_error(sender.name)

    async def _send_with_retries(self, args: CallArgs) -> Reply:
        self._adjustments = None
        attempt, adjusted = 1, 0
        while True:
            try:
                if self.around is None:
                    return await self._send(args)
                reply = _require_reply(await self.around(args, self._send), "around_request")
                await self._emit_unstreamed(reply)
                return _with_name_and_cost(reply, name_of(args.model), reply.usage.cost)
            except ModelError as error:
                if error is not self._failure:
                    raise
                if isinstance(error, RequestRefused) and adjusted < MAX_ADJUSTMENTS:
                    self._adjustments, adjusted = error.adjustments, adjusted + 1
                    continue
                wait = self._retry_delay(error, attempt)
                if wait is None:
                    raise
                _log.info(
                    "model_retry",
                    model=name_of(args.model),
                    kind=error.kind,
                    status_code=error.status_code,
                    attempt=attempt,
                    wait=round(wait, 3),
                )
            await anyio.sleep(wait)
            attempt += 1

    def _retry_delay(self, error: ModelError, attempt: int) -> float | None:
        if not error.retryable or attempt >= self.max_attempts:
            return None
        if error.retry_after is None:
            wait = backoff(0.35, attempt, longest=8)
        elif error.retry_after <= MAX_WAIT:
            wait = max(error.retry_after, 0) * random.uniform(1, 1.1)
        else:
            return None
        return wait if asyncio.get_running_loop().time() + wait < self.deadline else None

    async def _send(self, args: CallArgs) -> Reply:
        if self._streamed:  # around_request is asking again
            await self._emit(Discarded("rejected"))
        async with self.concurrency.semaphore() if self.concurrency else _NO_LIMIT:
            if self.tracer is None:
                return await self._attempt(args)
            return await self.tracer.request(args, self._attempt)

    async def _attempt(self, args: CallArgs) -> Reply:
        sender = None
        try:
            sender = self.sender_for(args.model)
            reply = await sender.send(args, self.on_event and self._emit, self._adjustments)
        except ModelError as error:
            if error is self._listener_error:
                raise
            self._failure = error
            error.model = error.model or name_of(args.model)
            if sender and error.usage.total_tokens:
                error.usage = dataclasses.replace(error.usage, cost=await sender.cost(error.usage))
                self._failed_usage = dataclasses.replace(
                    error.usage + (self._failed_usage or Usage()), model_calls=0
                )
            if self._streamed:
                await self._emit(Discarded("cut_off"))
            raise
        cost = await sender.cost(reply.usage)
        if cost is None and self.caps_cost:
            raise unpriced_error(sender.name)
        await self._emit_unstreamed(reply)
        return _with_name_and_cost(reply, sender.name, cost)

    async def _emit(self, event: Event) -> None:
        if type(event) is TextDelta:
            self._streamed = self._streamed_text = True
        elif type(event) is not Discarded:
            self._streamed = True
        elif self._streamed:
            self._streamed = self._streamed_text = False
        else:
            return  # there is nothing to discard
        try:
            await self.on_event(event)  # type: ignore[misc]
        except ModelError as error:
            self._listener_error = error
            raise

    async def _emit_unstreamed(self, reply: Reply) -> None:
        """Emit the thinking and the text in one piece each, unless they were streamed."""
        if self.on_event is None:
            return
        if reply.message.thinking and not self._streamed:
            await self._emit(ThinkingDelta(reply.message.thinking))
        if reply.message.text and not self._streamed_text:
            await self._emit(TextDelta(reply.message.text))


def _require_reply(reply: object, source: str) -> Reply:
    if not isinstance(reply, Reply):
        raise TypeError(f"{source} must return a Reply, not a {type(reply).__name__}.")
    return reply


def _with_name_and_cost(reply: Reply, name: str, cost: float | None) -> Reply:
    usage = reply.usage
    if reply.model and usage.model_calls >= 1 and usage.cost == cost:
        return reply
    usage = dataclasses.replace(usage, model_calls=max(usage.model_calls, 1), cost=cost)
    return dataclasses.replace(reply, usage=usage, model=reply.model or name)
