"""One model at one provider: encodes a request, posts it and decodes the reply."""

import contextlib
import dataclasses
import importlib
import math
from collections.abc import Awaitable, Mapping
from typing import Any

import anyio
import httpx

from agentloop import _log
from agentloop._providers.adjustment_cache import AdjustmentCache, credentials_digest
from agentloop._providers.adjustments import STATE, SettingRefused, setting_key, suspected_settings
from agentloop._providers.codecs.decoder import ReplyDecoder
from agentloop._providers.codecs.request import EncodedRequest, Target
from agentloop._providers.connections import Connections
from agentloop._providers.endpoint import ModelEndpoint
from agentloop._providers.errors import AttemptError
from agentloop._providers.prices import PriceTableEntry, Rates, family_of
from agentloop._providers.provider import Provider, vendor_of
from agentloop._providers.response_reader import DECODE_ERRORS, read_response, transport_error
from agentloop._types.calls import CallArgs, Emit, Reply
from agentloop._types.exceptions import ModelError
from agentloop._types.usage import Usage

CONNECT_SECONDS = 20.0
MAX_PAUSES = 8
_NOTHING: frozenset[str] = frozenset()
_REQUEST_IDS = ("x-request-id", "request-id", "apim-request-id", "mistral-correlation-id")


class RemoteModel:
    def __init__(
        self,
        name: str,
        provider: Provider,
        *,
        connections: Connections,
        timeout: float | None,
        rates: Rates | None,
        prefixes: frozenset[str],
        refused: AdjustmentCache,
    ) -> None:
        self.name = name
        self._prefix, _, self._model = name.partition(":")
        self._vendor = vendor = vendor_of(self._prefix, provider)
        self._codec = importlib.import_module(f"agentloop._providers.codecs.{vendor.wire}")
        self._endpoint = ModelEndpoint(provider, vendor, self._model)
        self._connections = connections
        self._timeout = timeout or math.inf
        connect = min(timeout or CONNECT_SECONDS, CONNECT_SECONDS)
        self._timeouts = httpx.Timeout(timeout, connect=connect).as_dict()
        self._prefixes = prefixes
        self._refused = refused
        self._identity = f"{provider.api} {self._model}"
        self._rates = rates
        # A server that only implements OpenAI's or Anthropic's API does not charge their prices.
        widely_imitated = vendor.price_id in ("openai", "anthropic", "google", None)
        listed = vendor.price_id
        if widely_imitated and not self._endpoint.is_official_host:
            listed = family_of(self._model)
        self._table_entry = (
            PriceTableEntry(listed, self._model) if listed and rates is None else None
        )

    async def is_priced(self) -> bool:
        if self._rates is not None or self._vendor.reports_cost:
            return True
        return self._table_entry is not None and await self._table_entry.rates() is not None

    async def cost(self, usage: Usage) -> float | None:
        rates = self._rates
        if rates is None and usage.cost is None and self._table_entry is not None:
            rates = await self._table_entry.rates(usage.input_tokens)
        if rates is None or (not usage.total_tokens and (rates.input or rates.output)):
            return usage.cost  # no token count means an unknown cost, not a zero one
        return rates.cost(usage)

    async def send(self, args: CallArgs, emit: Emit | None, dropped: frozenset[str]) -> Reply:
        credentials, known = b"", _NOTHING
        if dropped or self._refused:
            credentials = credentials_digest(self._endpoint, self._connections.borrowed)
            known = self._refused.get(credentials, self._identity)
        target = self._target(args, emit is not None, known | dropped)
        request: EncodedRequest = self._codec.encode(args, target)
        decoder: ReplyDecoder = self._codec.Decoder(target, request)
        body: bytes | None = request.body
        for _ in range(MAX_PAUSES + 1):
            assert body is not None
            exchange = _Exchange(self._request(body, target.stream))
            try:
                await self._post(exchange, decoder, emit)
                body, reply = _continuation_or_reply(decoder)
            except AttemptError as failure:
                error = self._error(failure, exchange, args, target, request)
                break
            if reply is not None:
                if dropped - known:
                    self._remember(credentials, dropped - known)
                return reply
        else:
            text = f"{self.name} paused its turn more than {MAX_PAUSES} times."
            error = ModelError(text, kind="invalid_response", retryable=False)
        raise error  # outside `except`, so no chained exception exposes the request's headers

    def _target(self, args: CallArgs, stream: bool, dropped: frozenset[str]) -> Target:
        options: dict[str, Any] = {}
        if given := args.provider_options:
            own = given.get(self._prefix) or {}
            if not isinstance(own, Mapping):
                raise TypeError(
                    f"provider_options[{self._prefix!r}] must be a dict of fields to send."
                )
            shared = {key: value for key, value in given.items() if key not in self._prefixes}
            options = {
                k: v for k, v in {**shared, **own}.items() if setting_key(k, v) not in dropped
            }
        return Target(
            provider=self._prefix,
            model=self._model,
            vendor=self._vendor,
            stream=stream,
            dropped=dropped,
            options=options,
        )

    def _request(self, body: bytes, stream: bool) -> httpx.Request:
        borrowed = self._connections.borrowed
        build = borrowed.build_request if borrowed else httpx.Request
        return build(
            "POST",
            self._endpoint.urls[stream],
            headers=self._endpoint.headers,
            content=body,
            extensions={"timeout": self._timeouts},
        )

    async def _post(self, exchange: "_Exchange", decoder: ReplyDecoder, emit: Emit | None) -> None:
        if borrowed := self._connections.borrowed:
            auth = self._endpoint.auth or httpx.USE_CLIENT_DEFAULT
            sending = borrowed.send(
                exchange.request, stream=True, auth=auth, follow_redirects=False
            )
            await self._receive(sending, exchange, decoder, emit)
            return
        pools = await self._connections.pools()
        pool = await pools.take(self._endpoint.origin)
        try:
            await self._receive(
                pool.send(exchange.request, self._endpoint.auth), exchange, decoder, emit
            )
        except BaseException as error:
            if isinstance(error, AttemptError):
                pools.give_back(self._endpoint.origin, pool)
            else:
                await pools.discard(pool)
            raise
        pools.give_back(self._endpoint.origin, pool)

    async def _receive(
        self,
        sending: Awaitable[httpx.Response],
        exchange: "_Exchange",
        decoder: ReplyDecoder,
        emit: Emit | None,
    ) -> None:
        try:
            response = exchange.response = await sending
        except Exception as error:
            if failure := transport_error(error):
                raise failure from None
            raise
        try:
            await read_response(response, decoder, emit, self._timeout)
        except BaseException:
            with contextlib.suppress(RuntimeError):  # a bare transport sets none
                exchange.request = response.request  # an auth flow may have added a token to redact
            with anyio.CancelScope(shield=True):
                await response.aclose()
            raise
        await response.aclose()

    def _error(
        self,
        failure: AttemptError,
        exchange: "_Exchange",
        args: CallArgs,
        target: Target,
        request: EncodedRequest,
    ) -> ModelError:
        setting = self._refused_setting(failure, args, target, request)
        headers = exchange.response.headers if exchange.response else httpx.Headers()
        found = next(
            (headers[name] for name in _REQUEST_IDS if name in headers), failure.request_id
        )
        request_id = found and self._endpoint.redact(found, exchange.request.headers)[:200]
        text = self._endpoint.redact(failure.text, exchange.request.headers)
        if failure.kind != "invalid_tool_call":  # that text is shown to the model
            status = f" with HTTP {failure.status}" if failure.status else ""
            text = f"{self.name} failed{status}: {text}"
            text += f" (request {request_id})" if request_id else ""
        error = (SettingRefused if setting else ModelError)(
            text,
            kind=failure.kind,
            status_code=failure.status,
            retryable=failure.retryable,
            retry_after=failure.retry_after,
            request_id=request_id,
            model=self.name,
        )
        error.usage = failure.usage
        if setting and isinstance(error, SettingRefused):
            error.setting = setting
        return error

    def _refused_setting(
        self, failure: AttemptError, args: CallArgs, target: Target, request: EncodedRequest
    ) -> str | None:
        """The first setting that the error names and that the request really contained."""
        if failure.kind != "invalid_request":
            return None
        text = failure.text.replace(self._model, "") if len(self._model) > 7 else failure.text
        for setting in suspected_settings(text.lower(), args, target.options):
            without = self._target(args, target.stream, target.dropped | {setting})
            if self._codec.encode(args, without).body != request.body:
                return setting
        return None

    def _remember(self, credentials: bytes, settings: frozenset[str]) -> None:
        """Called once a request has succeeded without them, so a wrong guess is never kept."""
        for setting in sorted(settings):
            _log.warning("setting_dropped", model=self.name, setting=setting)
        self._refused.add(credentials, self._identity, settings - {STATE})


@dataclasses.dataclass(slots=True, repr=False)
class _Exchange:
    request: httpx.Request
    response: httpx.Response | None = None


def _continuation_or_reply(decoder: ReplyDecoder) -> tuple[bytes | None, Reply | None]:
    """Return the request body that continues a paused turn, or else the reply."""
    try:
        continuation = decoder.continuation()
        return continuation, None if continuation else decoder.reply()
    except DECODE_ERRORS as error:
        raise AttemptError(
            "invalid_response", f"The reply is not in this API's format ({error})."
        ) from None
