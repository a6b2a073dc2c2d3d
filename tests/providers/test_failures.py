"""What is retried, what is not, and what an error says."""

import email.utils
import time
import traceback

import httpx
import pytest

from agentloop import (
    Agent,
    Client,
    Limits,
    ModelError,
    get_response,
)
from tests.providers.server import CUT, HANG, ScriptedReply, as_events, as_json
from tests.providers.wire import APIS, DONE, ask, chunk, failure, response, text_reply

each_api = pytest.mark.parametrize("api", APIS)
pytestmark = pytest.mark.usefixtures("waits")
JSON = {"content-type": "application/json"}


def error(status, message="No", headers=None, **fields):
    return as_json({"error": {"message": message, **fields}}, status, **headers or {})


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        (error(401), "auth"),
        (error(403), "auth"),
        (error(400, details=[{"reason": "API_KEY_INVALID"}]), "auth"),
        (error(402), "quota"),
        (error(429, type="insufficient_quota", headers={"x-should-retry": "true"}), "quota"),
        (error(429, code="project_spend_limit_exceeded"), "quota"),
        (
            error(
                429, type="rate_limit_error", details={"error_code": "enforced_spend_limit_reached"}
            ),
            "quota",
        ),
        (error(400, "Your credit balance is too low"), "quota"),
        (
            error(
                429, details=[{"violations": [{"quotaId": "RequestsPerDay"}]}, {"retryDelay": "3s"}]
            ),
            "quota",
        ),
        (error(429, "Quota exceeded for metric x, limit: 0, model: y"), "quota"),
        (error(429, "Request too large for gpt-4o on tokens per min"), "rate_limit"),
        (error(413, code="rate_limit_exceeded"), "invalid_request"),
        (error(400, code="model_not_found"), "not_found"),
        (error(400, code="context_length_exceeded"), "context_overflow"),
        (error(400, "Prompt is too long: 9 tokens > 8"), "context_overflow"),
        (
            as_json([{"error": {"message": "The input token count (9) exceeds the maximum"}}], 400),
            "context_overflow",
        ),
        (
            as_json(
                {"object": "error", "message": "maximum context length is 8", "code": 400}, 400
            ),
            "context_overflow",
        ),
        (error(500, type="exceed_context_size_error"), "context_overflow"),
        (error(500, "Jinja Exception: roles must alternate"), "invalid_request"),
        (error(500, headers={"x-should-retry": "false"}), "server"),
        (as_json({"object": "error", "message": {"detail": []}}, 422), "invalid_request"),
        (error(200, code=402), "quota"),
        (as_events({"type": "error", "code": "context_length_exceeded"}), "context_overflow"),
        (as_events(b'error: {"code": 400, "message": "No"}\n\n'), "invalid_request"),
        (error(429, headers={"retry-after": "61"}), "rate_limit"),
    ],
)
async def test_a_permanent_failure_is_not_retried(server, reply, kind):
    server.replies = [reply]
    assert (await failure(server.client())).kind == kind
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("api", "reply", "kind"),
    [
        ("openai", error(429, code="rate_limit_exceeded"), "rate_limit"),
        (
            "gemini",
            error(429, "You exceeded your current quota, check your plan and billing. limit: 10"),
            "rate_limit",
        ),
        ("openrouter", error(402, headers={"retry-after": "1"}), "rate_limit"),
        ("openai", error(408), "timeout"),
        ("openai", error(400, headers={"x-should-retry": "true"}), "invalid_request"),
        ("anthropic", error(529), "overloaded"),
        ("openai", ScriptedReply([b"<html>Bad gateway"], 502), "server"),
        ("openai", ScriptedReply([b"{", CUT], 503), "overloaded"),
        ("openai", ScriptedReply([b"<html>Sign in"], 200), "invalid_response"),
        ("openai", ScriptedReply([b"x"], 200, {"content-encoding": "gzip"}), "invalid_response"),
        ("openai", ScriptedReply([b"{", CUT], 200, JSON), "connection"),
        ("openai", CUT, "connection"),
        ("openai-chat", as_events(DONE), "incomplete_stream"),
        ("openai-chat", as_events(chunk("stop"), {"error": {"code": 502}}, DONE), "server"),
        ("openai-chat", as_events(b"event: error\ndata: it broke\n\n"), "server"),
        (
            "anthropic",
            as_events(
                b'event: error\ndata: {"type":"error","error":{"type":"overloaded_error"}}\n\n'
            ),
            "overloaded",
        ),
        (
            "openai",
            as_events(
                {
                    "type": "response.failed",
                    "response": response(status="failed", error={"code": "server_error"}),
                }
            ),
            "server",
        ),
        ("gemini", as_events(b'{\r\n "error": {\r\n  "code": 503\r\n }\r\n}\r\n'), "overloaded"),
    ],
)
async def test_a_transient_failure_is_tried_three_times(server, http, api, reply, kind):
    server.replies = [reply]
    raised = await failure(server.client(api, http=http))
    assert (raised.kind, raised.retryable, len(server.requests)) == (kind, True, 3)


async def test_an_error_has_the_providers_message_and_request_id(server):
    server.replies = [error(400, "Bad \x1b[2Jthing", headers={"x-request-id": "req_1"})]
    raised = await failure(server.client())
    assert (raised.status_code, raised.request_id, raised.model) == (400, "req_1", "acme:m")
    assert str(raised) == "acme:m failed with HTTP 400: Bad  [2Jthing (request req_1)"


async def test_backoff_doubles_with_jitter_up_to_a_cap(server, waits):
    server.replies = [error(500)]
    await failure(server.client(max_attempts=7))
    assert all(top / 2 <= w <= top for w, top in zip(waits, [0.5, 1, 2, 4, 8, 8], strict=True))
    assert waits[-1] != waits[-2]


@pytest.mark.parametrize(
    ("reply", "least", "most"),
    [
        (error(429, headers={"retry-after": "2.5"}), 2.5, 2.75),
        (error(429, headers={"retry-after": "9", "retry-after-ms": "1500"}), 1.5, 1.65),
        (
            lambda _: error(
                503, headers={"retry-after": email.utils.formatdate(time.time() + 50, usegmt=True)}
            ),
            20,
            55,
        ),
        (error(429, details=[{"retryDelay": "36s"}]), 36, 39.6),
        (error(429, headers={"retry-after": "nan"}), 0.25, 0.5),
    ],
)
async def test_the_providers_requested_wait_is_used(server, waits, reply, least, most):
    server.replies = [reply, text_reply()]
    assert (await ask(server.client())).usage.model_calls == 1
    assert least <= waits[0] <= most


async def test_a_wait_past_the_deadline_goes_straight_to_the_fallback(server, waits):
    server.replies = [error(429, headers={"retry-after": "55"}), text_reply()]
    agent = Agent("acme:a", fallback=["acme:b"], client=server.client(), limits=Limits(seconds=50))
    assert (await agent.run("Hi")).attempts[-1].model == "acme:b"
    assert waits == []


async def test_when_every_model_fails_the_error_mentions_each(server):
    server.replies = [error(401, "First"), error(500, "Second")]
    with pytest.raises(ModelError, match="Second") as caught:
        await Agent("acme:a", fallback=["acme:b"], client=server.client()).run("Hi")
    assert "First" in caught.value.__notes__[0]
    assert [request.body["model"] for request in server.requests] == ["a", "b", "b", "b"]


async def test_a_rejected_tool_call_raises_from_get_response_but_an_agent_continues(server):
    rejected = error(400, "Missing 'city'", code="tool_use_failed", failed_generation='{"town": 1}')
    server.replies = [rejected, rejected, text_reply()]
    with pytest.raises(ModelError) as caught:
        await get_response("Hi", model="acme:m", client=server.client())
    assert caught.value.kind == "invalid_tool_call"
    result = await Agent("acme:m", fallback=["acme:b"], client=server.client()).run("Hi")
    assert (result.output, server.requests[-1].body["model"]) == ("Hello", "m")
    assert b"Missing 'city'" in server.requests[-1].raw
    assert b"town" in server.requests[-1].raw


class Rotating(httpx.Auth):
    def auth_flow(self, request):
        request.headers["x-token"] = "hushhush-3"
        yield request


@each_api
async def test_no_credential_that_a_server_echoes_is_shown(server, caplog, http, api):
    caplog.set_level("INFO", "agentloop")
    server.replies = [lambda request: error(500, " ".join(request.headers.values()))]
    provider = server.provider(
        api, api_key="hushhush-1", headers={"x-gate": "hushhush-2"}, auth=Rotating()
    )
    client = Client(providers={"acme": provider}, http=http)
    raised = await failure(client)
    assert "agentloop" in str(raised)
    assert (
        "hushhush"
        not in f"{provider!r} {client!r} {caplog.text} {traceback.format_exception(raised)}"
    )
    assert raised.__cause__ is raised.__context__ is None


@pytest.mark.parametrize(
    "exception", [httpx.ReadError("mine"), KeyError("mine"), ModelError(kind="server")]
)
async def test_an_exception_from_the_users_code_is_not_a_providers_failure(server, exception):
    def raises(*args):
        raise exception

    server.replies = [as_events(chunk(content="a"), HANG)]
    for client, on_event in (
        (server.client(), raises),
        (server.client(around_request=raises), None),
    ):
        with pytest.raises(type(exception)) as caught:
            await get_response("Hi", model="acme:m", client=client, on_event=on_event)
        assert caught.value is exception
    assert len(server.requests) == 1
    await server.all_closed()
