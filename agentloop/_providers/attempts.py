"""Gets one reply: makes each attempt, retries failures, then tries the fallback models."""

import asyncio
import contextlib
import dataclasses
import math
import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol, TypeAlias

import anyio

from agentloop import _log
from agentloop._backoff import MAX_WAIT, backoff
from agentloop._providers.prices import ObservedPrices, Rates, unpriced_error
from agentloop._providers.transports.connections import forget_closed
from agentloop._types.calls import CallArgs, Emit, Model, Reply, name_of
from agentloop._types.events import REQUEST_SENT, Discarded, Event, TextDelta, ThinkingDelta
from agentloop._types.exceptions import ModelError, ModelErrorKind
from agentloop._types.scope import Tracer
from agentloop._types.tokens import estimate_usage
from agentloop._types.usage import Usage

if TYPE_CHECKING:  # imported with the codecs, at the first request
    from agentloop._providers.adjustments import Adjustments

AroundRequest: TypeAlias = Callable[[CallArgs, "Send"], Awaitable[Reply]]

MAX_ADJUSTMENTS = 40
_NO_LIMIT = contextlib.nullcontext()
# The loop handles these itself, and a fallback model would hide them from it.
_NO_FALLBACK = (ModelErrorKind.INVALID_TOOL_CALL, ModelErrorKind.CONTEXT_OVERFLOW)


class RequestRefused(ModelError):
    """The request may succeed if it is resent at once with `adjustments`."""

    adjustments: "Adjustments | None" = None


@dataclass(slots=True)
class Bill:
    """What one attempt used. It is filled in even if the attempt fails or is cancelled."""

    model: str = ""
    usage: Usage | None = None
    in_reply: bool = False
    """Whether a reply carries this usage to the caller."""


class Send:
    """The `send` that `around_request` is given."""

    __slots__ = "_bills", "_send"

    def __init__(self, send: Callable[[CallArgs, Bill], Awaitable[Reply]]) -> None:
        self._send = send
        self._bills: list[Bill] = []

    async def __call__(self, call_args: CallArgs, /) -> Reply:
        self._bills.append(bill := Bill())
        return await self._send(call_args, bill)

    @property
    def usage(self) -> Usage:
        """What the attempts made with it used, including those that failed or were cancelled."""
        return sum([bill.usage for bill in self._bills if bill.usage], Usage())


class Sender(Protocol):
    """The interface shared by remote models and `Model` objects."""

    name: str

    async def send(
        self, args: CallArgs, emit: Emit | None, adjustments: "Adjustments | None", bill: Bill
    ) -> Reply:
        """Before it raises, it sets `bill.usage` if the model had started on the request."""

    async def is_priced(self) -> bool: ...

    async def cost(self, usage: Usage) -> float | None: ...


class ModelObjectSender:
    """Adapts a `Model` object to `Sender`."""

    def __init__(self, model: Model, rates: Rates | None) -> None:
        self.name = model.name
        self._model = model
        self._rates = rates

    async def send(
        self, args: CallArgs, emit: Emit | None, adjustments: "Adjustments | None", bill: Bill
    ) -> Reply:
        written: list[str] = []

        async def record(event: Event) -> None:
            if type(event) is TextDelta or type(event) is ThinkingDelta:
                written.append(event.text)
            await emit(event)  # type: ignore[misc]

        try:
            reply = await self._model.generate(args, emit and record)
        except BaseException as error:
            if isinstance(error, ModelError) and error.usage.total_tokens:
                bill.usage = error.usage
            elif written or isinstance(error, asyncio.CancelledError):
                bill.usage = estimate_usage(args, Usage(), written)
            raise
        return _require_reply(reply, f"{self.name}.generate")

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
    observed_prices: ObservedPrices
    deadline: float = math.inf
    caps_cost: bool = False

    _failure: ModelError | None = None
    """The model's latest error. Any other comes from the user's code, and is not retried."""
    _listener_error: Exception | None = None
    _adjustments: "Adjustments | None" = None
    _bills: list[Bill] = field(default_factory=list)
    _streamed: bool = False
    _streamed_text: bool = False

    async def reply(
        self, args: CallArgs, fallbacks: list[CallArgs], spend: Callable[[Usage], None]
    ) -> Reply:
        """`spend` gets what all the attempts used, however the call ends."""
        try:
            reply = await self._send_with_fallbacks(args, fallbacks)
        except BaseException as error:
            usage = self._total(self._bills)
            if error is self._failure:
                calls = error.usage.model_calls
                used = usage if usage.total_tokens else error.usage
                usage = error.usage = dataclasses.replace(used, model_calls=calls)
            spend(usage)
            raise
        if len(self._bills) > 1 or self.around:
            unreturned = [bill for bill in self._bills if bill.usage and not bill.in_reply]
            if unreturned:
                reply = dataclasses.replace(reply, usage=reply.usage + self._total(unreturned))
        spend(reply.usage)
        return reply

    def _total(self, bills: list[Bill]) -> Usage:
        total = Usage()
        for bill in bills:
            if (usage := bill.usage) is None:
                continue
            if usage.cost is None and usage.total_tokens:
                cost = self.observed_prices.cost(bill.model, usage)  # a retry may have shown it
                if cost is None and self.caps_cost and not usage.model_calls:
                    cost = 0.0  # None would make the run's whole cost unknown, and lift its limit
                usage = dataclasses.replace(usage, cost=cost)
            total += usage
        return total

    async def _send_with_fallbacks(self, args: CallArgs, fallbacks: list[CallArgs]) -> Reply:
        if self.caps_cost:
            for each in (args, *fallbacks):
                await self._require_price(each.model)
        earlier: list[str] = []
        while True:
            try:
                return await self._send_with_retries(args)
            except ModelError as error:
                if error is not self._failure:
                    raise
                if error.kind in _NO_FALLBACK or not fallbacks:
                    for note in earlier:
                        error.add_note(note)
                    raise
                failed, args = name_of(args.model), fallbacks.pop(0)
                earlier.append(f"Before that, {failed} failed ({error.kind}): {error}")
                _log.warning(
                    "model_fallback", model=failed, kind=error.kind, fallback=name_of(args.model)
                )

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
                    return await self._send(args, Bill())
                reply = _require_reply(await self.around(args, Send(self._send)), "around_request")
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

    async def _send(self, args: CallArgs, bill: Bill) -> Reply:
        self._bills.append(bill)
        if self._streamed:  # around_request is asking again
            await self._emit(Discarded("rejected"))
        if self.concurrency is None and self.tracer is None:
            return await self._attempt(args, bill)
        async with self.concurrency.semaphore() if self.concurrency else _NO_LIMIT:
            if self.tracer is None:
                return await self._attempt(args, bill)
            return await self.tracer.request(args, lambda args: self._attempt(args, bill))

    async def _attempt(self, args: CallArgs, bill: Bill) -> Reply:
        sender = None
        if self.on_event:
            await self.on_event(REQUEST_SENT)
        try:
            sender = self.sender_for(args.model)
            bill.model = sender.name
            reply = await sender.send(args, self.on_event and self._emit, self._adjustments, bill)
            bill.usage = reply.usage
            cost = await sender.cost(reply.usage)
        except BaseException as error:
            if sender and bill.usage:
                bill.usage = dataclasses.replace(bill.usage, model_calls=0)
                bill.usage = await self._priced(bill.usage, sender)
            if isinstance(error, ModelError) and error is not self._listener_error:
                self._failure = error
                error.model = error.model or name_of(args.model)
                if bill.usage:
                    calls = error.usage.model_calls
                    error.usage = dataclasses.replace(bill.usage, model_calls=calls)
                if self._streamed:
                    await self._emit(Discarded("cut_off"))
            raise
        if reply.usage.cost is not None:
            self.observed_prices.note(sender.name, reply.usage)
        reply = _with_name_and_cost(reply, sender.name, cost)
        bill.usage, bill.in_reply = reply.usage, True
        if cost is None and self.caps_cost:
            raise unpriced_error(sender.name)
        await self._emit_unstreamed(reply)
        return reply

    async def _priced(self, usage: Usage, sender: Sender) -> Usage:
        if not usage.total_tokens:
            return usage
        with anyio.CancelScope(shield=True):  # it waits only while the price table loads
            cost = await sender.cost(usage)
        if cost is None:
            cost = self.observed_prices.cost(sender.name, usage)
        return dataclasses.replace(usage, cost=cost)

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
