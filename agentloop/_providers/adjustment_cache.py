"""Remembers what each model refused, separately for each set of credentials."""

import hashlib
import os
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # imported at the first request
    from agentloop._providers.endpoint import ModelEndpoint

LIFETIME = 3600.0
"""Seconds until a refusal is forgotten. A plan may be upgraded, or a URL become reachable."""
MAX_CREDENTIALS = 4096
MAX_MODELS = 64
MAX_KEYS = 1024

_SALT = os.urandom(16)
_NOTHING: frozenset[str] = frozenset()
_tokens: dict[int, bytes] = {}


class AdjustmentCache:
    """Each set of credentials has its own size limits, so one tenant cannot evict another."""

    def __init__(self) -> None:
        self._entries: OrderedDict[bytes, dict[str, tuple[float, frozenset[str]]]] = OrderedDict()
        self._lock = threading.Lock()

    def __bool__(self) -> bool:
        return bool(self._entries)

    def get(self, credentials: bytes, model: str) -> frozenset[str]:
        expires, keys = self._entries.get(credentials, {}).get(model, (0.0, _NOTHING))
        if not keys or expires <= time.monotonic():
            return _NOTHING
        with self._lock:
            if credentials in self._entries:
                self._entries.move_to_end(credentials)
        return keys

    def add(self, credentials: bytes, model: str, keys: Iterable[str]) -> None:
        now = time.monotonic()
        with self._lock:
            models = self._entries.setdefault(credentials, {})
            self._entries.move_to_end(credentials)
            expires, known = models.pop(model, (0.0, _NOTHING))
            if expires <= now or len(known) >= MAX_KEYS:
                expires, known = now + LIFETIME, _NOTHING
            models[model] = expires, known.union(keys)
            if len(models) > MAX_MODELS:
                del models[next(iter(models))]
            if len(self._entries) > MAX_CREDENTIALS:
                self._entries.popitem(last=False)


def credentials_digest(endpoint: "ModelEndpoint", borrowed: Any) -> bytes:
    """A salted hash of everything that tells the server who is calling."""
    provider = endpoint.provider
    identity: list[object] = [provider.base_url, endpoint.headers, _token(provider.auth)]
    identity.append(_token(provider.token or endpoint.credentials))
    if borrowed is not None:
        identity += [_token(borrowed), _token(borrowed.auth), borrowed.headers.raw, borrowed.params]
    return hashlib.blake2b(ascii(identity).encode(), key=_SALT, digest_size=16).digest()


def _token(value: object) -> bytes:
    """Identify an object without keeping it alive. Unlike its `id`, a token is never reused."""
    if value is None:
        return b""
    if id(value) not in _tokens:
        try:
            weakref.finalize(value, _tokens.pop, id(value), None).atexit = False
        except TypeError:  # its end cannot be seen, so it counts as a new caller each time
            return os.urandom(16)
        _tokens.setdefault(id(value), os.urandom(16))
    return _tokens[id(value)]
