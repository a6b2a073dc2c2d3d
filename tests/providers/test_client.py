"""Prefixes, credentials and the client's own settings."""

import asyncio

import httpx
import pytest
import respx

from agentloop import (
    Agent,
    AssistantMessage,
    Client,
    Discarded,
    ModelError,
    Provider,
    Reply,
    TextDelta,
    get_response,
)
from tests.providers.server import as_json
from tests.providers.wire import text_body, text_reply

CHAT, BEARER = "chat/completions", ("authorization", "Bearer k1")


class Echo:
    name = "echo"

    def __init__(self, *errors):
        self.errors = list(errors)

    async def generate(self, call_args, on_event=None):
        if self.errors:
            await on_event(TextDelta("Hel"))
            raise self.errors.pop(0)
        return Reply(message=AssistantMessage("Hello"))


@pytest.mark.parametrize(
    ("prefix", "variable", "url", "header"),
    [
        ("openai", "OPENAI_API_KEY", "https://api.openai.com/v1/responses", BEARER),
        ("openai-chat", "OPENAI_API_KEY", f"https://api.openai.com/v1/{CHAT}", BEARER),
        (
            "anthropic",
            "ANTHROPIC_API_KEY",
            "https://api.anthropic.com/v1/messages",
            ("x-api-key", "k1"),
        ),
        ("anthropic", "ANTHROPIC_AUTH_TOKEN", "https://api.anthropic.com/v1/messages", BEARER),
        (
            "gemini",
            "GEMINI_API_KEY",
            "https://generativelanguage.googleapis.com/v1beta/models/m:generateContent",
            ("x-goog-api-key", "k1"),
        ),
        ("groq", "GROQ_API_KEY", f"https://api.groq.com/openai/v1/{CHAT}", BEARER),
        ("openrouter", "OPENROUTER_API_KEY", f"https://openrouter.ai/api/v1/{CHAT}", BEARER),
        ("deepseek", "DEEPSEEK_API_KEY", f"https://api.deepseek.com/{CHAT}", BEARER),
        ("mistral", "MISTRAL_API_KEY", f"https://api.mistral.ai/v1/{CHAT}", BEARER),
        ("ollama", "OLLAMA_API_KEY", f"http://localhost:11434/v1/{CHAT}", BEARER),
        (
            "azure",
            "AZURE_OPENAI_API_KEY",
            "https://azure.test/openai/v1/responses",
            ("api-key", "k1"),
        ),
    ],
)
async def test_each_prefix_has_its_address_and_key_and_respx_mocks_it(
    monkeypatch, prefix, variable, url, header
):
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", "https://azure.test/")
    monkeypatch.setenv(variable, "k1\r\n")
    with respx.mock:
        route = respx.post(url).respond(json=text_body("openai" if prefix == "azure" else prefix))
        assert (await Agent(f"{prefix}:m").run("Hi")).output == "Hello"
        assert route.calls.last.request.headers[header[0]] == header[1]


@pytest.mark.parametrize(
    ("api", "path", "expected"),
    [
        ("anthropic", "/v1/", "/v1/messages"),
        ("gemini", "", "/v1beta/models/a%2Fb%3F:streamGenerateContent?alt=sse"),
        (
            "gemini",
            "/v1/publishers/google",
            "/v1/publishers/google/models/a%2Fb%3F:streamGenerateContent?alt=sse",
        ),
        (
            "azure",
            "/openai/deployments/d?api-version=1",
            "/openai/deployments/d/chat/completions?api-version=1",
        ),
    ],
)
async def test_a_base_url_may_be_written_in_several_ways(server, api, path, expected):
    server.replies = [text_reply(api)]
    client = Client(providers={"acme": server.provider(api, base_url=server.url + path)})
    await get_response("Hi", model="acme:a/b?", client=client, on_event=lambda event: None)
    assert server.requests[0].path == expected


async def test_a_missing_key_is_named_at_the_first_request_and_found_once_set(server, monkeypatch):
    server.replies = [text_reply("anthropic")]
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
    agent = Agent("anthropic:m")
    with pytest.raises(ModelError, match="ANTHROPIC_API_KEY") as caught:
        await agent.run("Hi")
    assert (caught.value.kind, caught.value.retryable, server.requests) == ("auth", False, [])
    for key in ("first", "rotated"):
        monkeypatch.setenv("ANTHROPIC_API_KEY", key)
        await agent.run("Hi")
        assert server.requests[-1].headers["x-api-key"] == key


async def test_a_key_that_cannot_be_a_header_is_named_but_not_shown(server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", "hush\nhush")
    with pytest.raises(ModelError, match="OPENAI_API_KEY contains a line break") as caught:
        await get_response("Hi", model="openai:m")
    assert "hush" not in str(caught.value)


async def test_a_compatible_server_needs_no_key_and_a_provider_ignores_the_environments(
    server, monkeypatch
):
    server.replies = [text_reply()]
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    await get_response("Hi", model="openai-chat:m")
    monkeypatch.setenv("OPENAI_API_KEY", "mine")
    client = Client(providers={"openai-chat": server.provider("openai-chat", api_key=None)})
    await get_response("Hi", model="openai-chat:m", client=client)
    assert ["authorization" in request.headers for request in server.requests] == [False, False]


async def test_an_auth_flow_can_refresh_its_token(server, http):
    class Refreshing(httpx.Auth):
        def auth_flow(self, request):
            if (yield request).status_code == 401:
                request.headers["authorization"] = "Bearer fresh"
                yield request

    server.replies = [as_json({}, 401), text_reply()]
    provider = server.provider("openai-chat", auth=Refreshing(), headers={"X-Team": "a"})
    await get_response("Hi", model="acme:m", client=Client(providers={"acme": provider}, http=http))
    assert (
        server.requests[1].headers.items()
        >= {"authorization": "Bearer fresh", "x-team": "a"}.items()
    )


async def test_tenants_share_connections_but_not_keys_or_cookies(server, built_in):
    reply = text_reply()
    reply.headers["set-cookie"] = "session=1"
    server.replies = [reply]
    shared = Client(http=built_in)
    for key in ("one", "two"):
        client = shared.replace(providers={"acme": server.provider("openai-chat", api_key=key)})
        await get_response("Hi", model="acme:m", client=client)
        assert server.requests[-1].headers["authorization"] == f"Bearer {key}"
    assert (server.connections, "cookie" in server.requests[-1].headers) == (1, False)


@pytest.mark.parametrize(
    ("build", "advice"),
    [
        (lambda: Agent("antropic:x"), "Did you mean 'anthropic:x'"),
        (lambda: Agent("google:x"), "Did you mean 'gemini:x'"),
        (lambda: Agent("gpt-5"), "'openai:gpt-5'"),
        (lambda: Agent("groq/llama"), "'groq:llama'"),
        (lambda: Agent("openai:"), "has no name"),
        (lambda: Agent(Echo), "async `generate`"),
        (lambda: Client(max_attempts=0), "1 or more"),
        (lambda: Client(max_concurrency=-1), "1 or more"),
        (lambda: Client(timeout=0), "above 0"),
        (lambda: Client(http="curl"), "aiohttp"),
        (lambda: Client(override="openai:x"), "Model object"),
        (lambda: Client(providers={"a": {}}), "Pass Provider"),
        (lambda: Client(prices={"a:b": {"input": -1, "output": 1}}), "per million"),
        (lambda: Provider(api="cohere"), "Use one of"),
        (lambda: Provider(api="openai", base_url="localhost:80"), "https://host"),
        (lambda: Provider(api="openai", headers={"a": "b\r\nc: d"}), "line break"),
    ],
)
def test_an_invalid_setting_raises_with_advice(build, advice):
    with pytest.raises((ValueError, TypeError), match=advice):
        build()


async def test_override_answers_for_every_name():
    response = await get_response("Hi", model="openai:m", client=Client(override=Echo()))
    assert (response.text, response.attempts[0].model, response.usage.model_calls) == (
        "Hello",
        "echo",
        1,
    )


async def test_a_model_object_is_retried_like_any_other(waits):
    events = []
    await get_response("Hi", model=Echo(ModelError(kind="server")), on_event=events.append)
    assert events == [TextDelta("Hel"), Discarded("cut_off"), TextDelta("Hello")]


async def test_around_request_wraps_every_attempt_and_sees_its_cost(server, waits):
    seen = []

    async def around(call_args, send):
        seen.append(call_args.model)
        reply = await send(call_args.replace(max_tokens=7))
        seen.append(reply.usage.cost)
        return reply

    server.replies = [as_json({}, 500), text_reply()]
    client = server.client(around_request=around, prices={"acme:m": (1e6, 0)})
    await get_response("Hi", model="acme:m", client=client)
    assert (seen, server.requests[1].body["max_tokens"]) == (["acme:m", "acme:m", 10], 7)


async def test_a_reply_from_around_request_alone_is_still_streamed():
    async def cached(call_args, send):
        return Reply(message=AssistantMessage("Kept"))

    events = []
    await get_response(
        "Hi", model=Echo(), client=Client(around_request=cached), on_event=events.append
    )
    assert events == [TextDelta("Kept")]


async def test_max_concurrency_holds_across_copies(server):
    server.replies = [text_reply()]
    client = server.client(max_concurrency=2)
    await asyncio.gather(
        *(get_response("Hi", model="acme:m", client=client.replace(timeout=99)) for _ in range(9))
    )
    assert (server.connections, len(server.requests)) == (2, 9)
