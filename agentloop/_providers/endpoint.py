"""The URLs and headers of one model at one provider, and the secrets that they contain."""

import re
from urllib.parse import quote, unquote, urlsplit, urlunsplit

import httpx

from agentloop._providers.provider import Provider
from agentloop._providers.vendors import Vendor
from agentloop._redaction import redact

ANTHROPIC_VERSION = "2023-06-01"  # later versions refuse `temperature` for every model

_PLAIN_HEADERS = {
    "accept",
    "accept-encoding",
    "anthropic-beta",
    "anthropic-version",
    "connection",
    "content-length",
    "content-type",
    "host",
    "user-agent",
}
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class ModelEndpoint:
    def __init__(self, provider: Provider, vendor: Vendor, model: str) -> None:
        self.provider = provider
        base = urlsplit(provider.base_url or vendor.base_url)
        host = base.netloc.rpartition("@")[2]
        self.urls = tuple(
            httpx.URL(urlunsplit((base.scheme, host, path, "&".join(filter(None, query)), "")))
            for path, query in (
                (_path(base.path, vendor, model, False), [base.query]),
                (
                    _path(base.path, vendor, model, True),
                    [base.query, "alt=sse" if vendor.wire == "gemini" else ""],
                ),
            )
        )
        """The URL for a plain request, then the URL for a streaming one."""
        self.origin = self.urls[0].scheme, self.urls[0].host, self.urls[0].port
        self.is_official_host = self.urls[0].host == urlsplit(vendor.base_url).hostname
        self.auth = provider.auth
        password = unquote(base.password or "")
        if self.auth is None and (base.username or password):
            self.auth = httpx.BasicAuth(unquote(base.username or ""), password)

        headers = {
            "content-type": "application/json",
            "accept-encoding": "gzip",
            "user-agent": "agentloop",
        }
        if vendor.wire == "anthropic":
            headers["anthropic-version"] = ANTHROPIC_VERSION
        if provider.api_key:
            scheme = "Bearer " if vendor.key_header == "authorization" else ""
            headers[vendor.key_header] = scheme + provider.api_key
        self.headers = httpx.Headers(headers | dict(provider.headers))
        query_secrets = [value for value in self.urls[0].params.values() if len(value) >= 16]
        self._secrets = [provider.api_key or "", password, *query_secrets]

    def redact(self, text: str, sent: httpx.Headers) -> str:
        """Remove the request's credentials from provider text, because a server may echo them."""
        values = [value for name, value in sent.items() if name not in _PLAIN_HEADERS]
        tokens = [token for value in values if len(token := value.rpartition(" ")[2]) >= 8]
        for secret in sorted(filter(None, {*self._secrets, *tokens}), key=len, reverse=True):
            for form in {secret, quote(secret, safe=""), secret.replace("/", "\\/")}:
                pattern = re.escape(form) if len(form) >= 8 else rf"(?<!\w){re.escape(form)}(?!\w)"
                text = re.sub(pattern, "[redacted]", text)
        return redact(_CONTROLS.sub(" ", text))


def _path(base: str, vendor: Vendor, model: str, stream: bool) -> str:
    base = base.rstrip("/") or (vendor.base_url if vendor.base_url.startswith("/") else "")
    if vendor.wire == "anthropic":
        return base.removesuffix("/v1") + "/v1/messages"
    if vendor.wire == "gemini":
        if not re.search(r"/v\d\w*(/|$)", base):
            base += "/v1beta"
        collection, _, name = model.partition("/")
        if collection not in ("models", "tunedModels") or not name:
            collection, name = "models", model
        method = "streamGenerateContent" if stream else "generateContent"
        return f"{base}/{collection}/{quote(name, safe='@')}:{method}"
    if vendor.wire == "responses":
        return base + "/responses"
    return (base or urlsplit(vendor.base_url).path) + "/chat/completions"
