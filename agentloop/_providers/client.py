"""The client: its settings, and which server or object a model's name stands for."""

import math
from collections.abc import Mapping
from typing import Any, Self

from agentloop._providers.adjustment_cache import AdjustmentCache
from agentloop._providers.attempts import AroundRequest, Attempts, Gate, OwnModel, Sender
from agentloop._providers.connections import Connections, Http
from agentloop._providers.prices import Prices, family_of, rates_by_name
from agentloop._providers.provider import Provider, environment_of, from_environment
from agentloop._providers.vendors import VENDORS
from agentloop._types.calls import CallArgs, Emit, Model, Reply, name_of
from agentloop._types.context import Wrappers

_MAX_ROUTES = 256
_NO_WRAPPERS = Wrappers()
_REFUSED_TO_ONE_CALL = AdjustmentCache()


class Client:
    """The connections to model providers, and how their failures are retried.

    Nothing has to be opened first. Connections close with `aclose()`, at the end of
    `async with`, or with their event loop; a later request opens new ones.

    Args:
        providers: Adds or replaces prefixes. The built-in ones read the environment.
        http: "httpx", "aiohttp" (an extra, which takes less CPU), or your own
            `httpx.AsyncClient`, which stays yours to close.
        max_attempts: Tries for each model, the first included.
        timeout: Seconds to wait for a reply, or for the next piece of a streamed one.
        max_concurrency: The most attempts in flight at once. The others wait their turn.
        prices: US dollars per million tokens by model name, such as
            `{"acme:large": {"input": 3, "output": 15}}`, with "cached" and "cache_write" if they
            differ from "input".
        around_request: `async (call_args, send) -> Reply`, called for every attempt. It makes the
            attempt with `await send(call_args)`.
        override: A `Model` that answers for every model name, for tests.
    """

    def __init__(
        self,
        *,
        providers: Mapping[str, Provider] | None = None,
        http: Http = "httpx",
        max_attempts: int = 3,
        timeout: float | None = 600.0,
        max_concurrency: int | None = None,
        prices: Prices | None = None,
        around_request: AroundRequest | None = None,
        override: Model | None = None,
    ) -> None:
        _check_count("max_attempts", max_attempts)
        if max_concurrency is not None:
            _check_count("max_concurrency", max_concurrency)
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise ValueError(f"timeout is a number of seconds above 0, or None, not {timeout!r}.")
        if around_request is not None and not callable(around_request):
            raise TypeError("around_request is a function: async (call_args, send) -> Reply.")
        if override is not None and not _is_model(override):
            raise TypeError(f"override is a Model object, not a {type(override).__name__}.")
        self._providers = _checked_providers(providers or {})
        self._rates = rates_by_name(prices or {})
        self._max_attempts = max_attempts
        self._timeout = None if timeout == math.inf else timeout
        self._around = around_request
        self._override = override
        self._settings: dict[str, Any] = {
            "providers": self._providers,
            "http": http,
            "max_attempts": max_attempts,
            "timeout": timeout,
            "max_concurrency": max_concurrency,
            "prices": dict(prices or {}),
            "around_request": around_request,
            "override": override,
        }
        self._routes: dict[str, tuple[tuple[str, ...], Sender]] = {}
        # Copies share the rest.
        self._connections = Connections(http)
        self._gate = Gate(max_concurrency) if max_concurrency else None
        self._refused = AdjustmentCache()
        self._wrappers = _NO_WRAPPERS

    def replace(self, **changes: Any) -> Self:
        """A copy with these settings changed, which shares connections and `max_concurrency`.

        `providers` adds to those that the client has, or replaces them prefix by prefix.
        """
        if "providers" in changes:
            changes["providers"] = self._providers | _checked_providers(changes["providers"] or {})
        copy = type(self)(**(self._settings | changes))
        if copy._settings["http"] == self._settings["http"]:
            copy._connections = self._connections
        if copy._settings["max_concurrency"] == self._settings["max_concurrency"]:
            copy._gate = self._gate
        copy._refused = self._refused
        copy._wrappers = self._wrappers
        return copy

    async def aclose(self) -> None:
        """Close the connections, which copies of this client share."""
        await self._connections.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        return f"Client(providers={self._providers!r})"

    @classmethod
    def _for_one_call(cls) -> Self:
        """A default client that knows which settings were refused to the ones before it."""
        client = cls()
        client._refused = _REFUSED_TO_ONE_CALL
        return client

    def _check(self, model: str | Model) -> None:
        """Raise if this can never name a model. It needs no key."""
        if not isinstance(model, str):
            if not _is_model(model):
                raise TypeError(
                    'A model is "provider:name", or an object with a `name` and an async '
                    f"`generate`, not a {type(model).__name__}."
                )
            return
        prefix, _, name = model.partition(":")
        if self._override is not None or (name.strip() and self._knows(prefix)):
            return
        raise ValueError(_misnamed(model, [*self._providers, *VENDORS]))

    async def _generate(
        self,
        call_args: CallArgs,
        fallback: tuple[str | Model, ...] = (),
        on_event: Emit | None = None,
    ) -> Reply:
        """One reply, after any retries and fallbacks. It streams if given `on_event`."""
        scope = call_args.context._scope
        attempts = Attempts(
            sender_for=self._sender_for,
            max_attempts=self._max_attempts,
            around=self._around,
            gate=self._gate,
            wrapper=(scope.wrappers if scope else self._wrappers).request,
            on_event=on_event,
        )
        if scope is not None:
            attempts.deadline = scope.budget.deadline
            attempts.caps_cost = scope.budget.caps_cost
        return await attempts.reply(call_args, [self._moved(call_args, to) for to in fallback])

    def _knows(self, prefix: str) -> bool:
        return prefix in self._providers or prefix in VENDORS

    def _moved(self, args: CallArgs, model: str | Model) -> CallArgs:
        """The same request for a fallback. Options under no prefix stay with the first provider."""
        options = args.provider_options
        if options and name_of(model).partition(":")[0] != name_of(args.model).partition(":")[0]:
            options = {key: value for key, value in options.items() if self._knows(key)}
        return args.replace(model=model, provider_options=options)

    def _sender_for(self, model: str | Model) -> Sender:
        if not isinstance(model, str):
            self._check(model)
            return OwnModel(model, self._rates.get(model.name))
        if self._override is not None:
            rates = self._rates.get(model) or self._rates.get(self._override.name)
            return OwnModel(self._override, rates)
        self._check(model)
        prefix, _, name = model.partition(":")
        provider = self._providers.get(prefix)
        environment = () if provider else environment_of(prefix)
        known = self._routes.get(model)
        if known is not None and known[0] == environment:
            return known[1]
        from agentloop._providers.remote_model import RemoteModel

        route = RemoteModel(
            model,
            provider or from_environment(prefix),
            connections=self._connections,
            timeout=self._timeout,
            rates=self._rates.get(model) or self._rates.get(name),
            prefixes=frozenset([*self._providers, *VENDORS]),
            refused=self._refused,
        )
        if len(self._routes) >= _MAX_ROUTES:
            self._routes.clear()
        self._routes[model] = environment, route
        return route


def _is_model(model: object) -> bool:
    return (
        not isinstance(model, type)
        and isinstance(getattr(model, "name", None), str)
        and callable(getattr(model, "generate", None))
    )


def _check_count(setting: str, count: object) -> None:
    if not isinstance(count, int) or isinstance(count, bool) or count < 1:
        raise ValueError(f"{setting} is a whole number, 1 or more, not {count!r}.")


def _checked_providers(providers: Mapping[str, Provider]) -> dict[str, Provider]:
    if not isinstance(providers, Mapping):
        raise TypeError(f"providers is a dict by prefix, not a {type(providers).__name__}.")
    for prefix, provider in providers.items():
        if not isinstance(prefix, str) or not prefix or ":" in prefix:
            raise ValueError(f'{prefix!r} cannot be a prefix. Use a name with no colon, as "acme".')
        if not isinstance(provider, Provider):
            raise TypeError(
                f"providers[{prefix!r}] is a {type(provider).__name__}. "
                "Pass Provider(api=..., base_url=..., api_key=...)."
            )
    return dict(providers)


def _misnamed(model: str, prefixes: list[str]) -> str:
    import difflib

    prefix, colon, name = model[:200].partition(":")
    if prefix in prefixes:
        return f'The model {model[:200]!r} has no name. Write it as "{prefix}:name".'
    listed = f"The prefixes are {', '.join(dict.fromkeys(prefixes))}."
    if not colon:
        owner, slash, rest = prefix.partition("/")
        if not (slash and owner in prefixes):
            owner, rest = family_of(prefix) or "provider", prefix
        example = f"{_ALIASES.get(owner, owner)}:{rest or 'name'}"
        return f"The model {prefix!r} has no provider prefix. Write it as {example!r}. {listed}"
    near = difflib.get_close_matches(prefix.lower(), [*prefixes, *_ALIASES], n=1)
    guess = f"Did you mean {_ALIASES.get(near[0], near[0]) + ':' + name!r}? " if near else ""
    return (
        f"Unknown provider prefix {prefix!r}. {guess}{listed} "
        f"Add another with Client(providers={{{prefix!r}: Provider(...)}})."
    )


_ALIASES = {"google": "gemini", "claude": "anthropic", "openai-responses": "openai"}
