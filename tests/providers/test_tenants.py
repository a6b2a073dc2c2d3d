"""What a provider refuses for one set of credentials does not affect another."""

import gc

import httpx
import pytest

from agentloop import Client, get_response
from tests.providers.server import as_json
from tests.providers.wire import text_reply

CACHE = "agentloop._providers.adjustment_cache"


@pytest.fixture(autouse=True)
def free_plan_has_no_priority(server):
    def answer(request):
        if "service_tier" in request.body and "free" in f"{request.headers} {request.path}":
            return as_json({"error": {"message": "service_tier is not enabled for you."}}, 400)
        return text_reply()

    server.replies = [answer]


class Token(httpx.Auth):
    def __init__(self, token):
        self.token = token

    def auth_flow(self, request):
        request.headers["x-token"] = self.token
        yield request


async def tiers_sent(server, client=None, model="acme:m"):
    """For each request of one call, whether it had the option."""
    before = len(server.requests)
    await get_response("Hi", model=model, client=client, provider_options={"service_tier": "fast"})
    return ["service_tier" in request.body for request in server.requests[before:]]


def tenant(server, shared, **settings):
    return shared.replace(providers={"acme": server.provider("openai-chat", **settings)})


@pytest.mark.parametrize(
    "settings",
    [
        lambda url, plan: {"api_key": plan},
        lambda url, plan: {"headers": {"x-project": plan}},
        lambda url, plan: {"auth": Token(plan)},
        lambda url, plan: {"base_url": f"{url}?key={plan}"},
    ],
    ids=["key", "headers", "auth", "query"],
)
async def test_a_refusal_is_remembered_only_for_the_same_credentials(server, settings):
    shared = Client()
    free, paid = settings(server.url, "free"), settings(server.url, "paid")
    assert await tiers_sent(server, tenant(server, shared, **free)) == [True, False]
    assert await tiers_sent(server, tenant(server, shared, **paid)) == [True]
    assert await tiers_sent(server, tenant(server, shared, **free)) == [False]


async def test_a_new_auth_object_does_not_inherit_from_a_collected_one(server):
    shared = Client()
    for plan in ("free", "paid") * 3:
        sent = await tiers_sent(server, tenant(server, shared, auth=Token(plan)))
        assert sent[0] is True
        gc.collect(1)


@pytest.mark.parametrize(
    ("attribute", "value"),
    [("auth", Token), ("headers", lambda p: {"x-key": p}), ("params", lambda p: {"key": p})],
)
async def test_the_credentials_of_the_users_own_http_client_count(server, attribute, value):
    async with httpx.AsyncClient(**{attribute: value("free")}) as http:
        client = server.client(http=http)
        assert await tiers_sent(server, client) == [True, False]
        assert await tiers_sent(server, client) == [False]
        setattr(http, attribute, value("paid"))
        assert await tiers_sent(server, client) == [True]


async def test_calls_without_a_client_remember_by_key_too(server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    for key, expected in ("free", [True, False]), ("paid", [True]), ("free", [False]):
        monkeypatch.setenv("OPENAI_API_KEY", key)
        assert await tiers_sent(server, model="openai-chat:m") == expected


async def test_the_shared_client_keeps_no_secret_of_a_tenant(server):
    shared = Client()
    secrets = {"api_key": "free-hush", "base_url": f"{server.url}?key=hush", "auth": Token("hush")}
    await tiers_sent(server, tenant(server, shared, **secrets))
    remembered = repr(vars(shared._dispatcher.adjustment_cache))
    assert "service_tier" in remembered
    assert "hush" not in remembered


async def test_a_tenant_with_many_models_or_keys_does_not_evict_an_active_one(server, monkeypatch):
    monkeypatch.setattr(f"{CACHE}.MAX_MODELS", 2)
    monkeypatch.setattr(f"{CACHE}.MAX_CREDENTIALS", 3)
    shared = Client()
    quiet, busy = (tenant(server, shared, api_key=key) for key in ("free-1", "free-2"))
    await tiers_sent(server, quiet)
    for number in range(5):
        await tiers_sent(server, busy, f"acme:m{number}")
    assert await tiers_sent(server, busy, "acme:m0") == [True, False]
    for number in range(5):
        assert await tiers_sent(server, quiet) == [False]
        await tiers_sent(server, tenant(server, shared, api_key=f"free-key-{number}"))


async def test_a_refusal_expires(server, monkeypatch):
    monkeypatch.setattr(f"{CACHE}.LIFETIME", 0)
    client = tenant(server, Client(), api_key="free")
    assert [await tiers_sent(server, client) for _ in range(2)] == [[True, False]] * 2
