"""Any valid history encodes legally for every API, and opaque state goes only where it is valid."""

import asyncio
import dataclasses
import json

import pytest
from hypothesis import HealthCheck, given, settings

from agentloop import (
    Agent,
    AssistantMessage,
    Client,
    InvalidHistory,
    UserMessage,
    dump_messages,
    load_messages,
)
from tests.providers import sdk_types
from tests.providers.histories import histories
from tests.providers.history_rules import RULES
from tests.providers.server import as_json
from tests.providers.wire import APIS, LOOKUP, encoded, step, text_reply, thinking_calls

EVERY_API = [*APIS, "bedrock"]
each_api = pytest.mark.parametrize("api", EVERY_API)


@settings(
    max_examples=120, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(histories())
def test_any_valid_history_obeys_each_apis_rules_and_types(history):
    async def check():
        for api, rules in RULES.items():
            body = await encoded(api, messages=history, tools=[LOOKUP], tool_choice="none")
            rules(body)
            if api != "mistral":
                sdk_types.check(api, body)
            assert await encoded(api, messages=history, tools=[LOOKUP], tool_choice="none") == body
        for name in "us.anthropic.claude-sonnet-4-6", "us.amazon.nova-pro-v1:0":
            body = await encoded("bedrock", name=name, messages=history)
            RULES["bedrock"](body)
            sdk_types.check("bedrock", body)

    asyncio.run(check())


@each_api
async def test_the_checks_refuse_a_broken_request(api):
    body = await encoded(api, messages=await step(api))
    with pytest.raises((AssertionError, ValueError, KeyError)):
        sdk_types.check(api, json.loads(json.dumps(body).replace('"name"', '"nmae"')))
    next(value for key, value in body.items() if key in ("messages", "input", "contents")).pop()
    with pytest.raises(AssertionError):
        RULES[api](body)


@each_api
async def test_state_and_ids_go_back_to_their_provider_even_after_a_dump(api):
    history = await step(api)
    body = await encoded(api, messages=history)
    RULES[api](body)
    assert "SIGNED" in json.dumps(body)
    assert json.dumps(body).count('"c1"') == 2
    assert await encoded(api, messages=load_messages(dump_messages(history))) == body


@each_api
@pytest.mark.parametrize("elsewhere", [{"prefix": "other"}, {"name": "bigger"}])
async def test_state_goes_to_no_other_provider_or_model(api, elsewhere):
    history = await step(api)
    await encoded(api, messages=history)
    body = await encoded(api, messages=history, **elsewhere)
    RULES[api](body)
    assert "SIGNED" not in json.dumps(body)
    assert ('"c1"' in json.dumps(body)) == ("name" in elsewhere)


@each_api
async def test_a_message_whose_text_was_replaced_is_sent_with_the_new_text(api):
    prompt, reply, results = await step(api)
    body = await encoded(
        api, messages=[prompt, dataclasses.replace(reply, text="Hidden."), results]
    )
    RULES[api](body)
    assert "Hidden." in json.dumps(body)
    assert "Looking." not in json.dumps(body) + repr(reply.state.data)


@each_api
async def test_edited_arguments_are_the_ones_sent(api):
    prompt, reply, results = await step(api)
    calls = [dataclasses.replace(reply.tool_calls[0], arguments={"city": "Bergen"})]
    body = await encoded(
        api, messages=[prompt, dataclasses.replace(reply, tool_calls=calls), results]
    )
    assert "Bergen" in json.dumps(body)
    assert "Oslo" not in json.dumps(body)


@each_api
async def test_an_id_that_the_server_reuses_is_sent_once(api):
    body = await encoded(api, messages=await step(api, await step(api)))
    RULES[api](body)
    assert json.dumps(body).count("SIGNED") == 2


@pytest.mark.parametrize(
    "change",
    [
        lambda history: {"messages": [UserMessage("Summary"), *history[1:]]},
        lambda history: {"messages": [history[0], *history[3:]]},
        lambda history: {"messages": history, "instructions": "New"},
        lambda history: {"messages": history, "tools": [LOOKUP]},
    ],
    ids=["rewritten", "trimmed", "instructions", "tools"],
)
async def test_claudes_thinking_is_stripped_once_anything_before_it_changes(change):
    history = await step("anthropic", await step("anthropic"))
    assert "SIGNED" not in json.dumps(await encoded("anthropic", **change(history)))
    assert json.dumps(await encoded("anthropic", messages=history)).count("SIGNED") == 2


@pytest.mark.parametrize(("first", "second"), [("gemini", "vertex"), ("vertex", "gemini")])
async def test_vertex_and_the_gemini_api_share_no_state_even_under_one_prefix(first, second):
    history = await step(first)
    assert "SIGNED" in json.dumps(await encoded(first, messages=history))
    body = await encoded(second, messages=history)
    RULES["gemini"](body)
    assert "SIGNED" not in json.dumps(body)


async def test_thinking_made_after_a_rewrite_is_kept():
    history = await step("anthropic")
    history = await step("anthropic", [UserMessage("Summary"), *history[1:]])
    messages = (await encoded("anthropic", messages=history))["messages"]
    assert ["SIGNED" in json.dumps(turn) for turn in messages] == [False] * 3 + [True, False]


async def test_a_blank_reply_is_never_sent():
    history = [UserMessage("Hi"), AssistantMessage(" "), UserMessage("Well?")]
    body = await encoded("openai-chat", messages=history)
    assert [message["role"] for message in body["messages"]] == ["user", "user"]


async def test_results_that_were_trimmed_from_their_calls_raise_with_advice():
    prompt, _, results = await step("openai-chat")
    with pytest.raises(InvalidHistory, match="together"):
        await encoded("openai-chat", messages=[prompt, results])


@pytest.mark.parametrize("second", EVERY_API)
@pytest.mark.parametrize("first", EVERY_API)
async def test_a_run_falls_back_to_another_api_between_two_steps(server, first, second):
    async def lookup(city: str) -> str:
        return f"Rain in {city}"

    broke = as_json({"error": {"message": "No credit"}}, 402)
    server.replies = [as_json(thinking_calls(first)), broke, text_reply(second, "Wet")]
    client = Client(providers={"one": server.provider(first), "two": server.provider(second)})
    result = await Agent("one:m", tools=[lookup], fallback=["two:m"], client=client).run("Oslo?")

    assert result.output == "Wet"
    _, at_home, abroad = server.requests
    RULES[first](at_home.body)
    RULES[second](abroad.body)
    assert b"SIGNED" in at_home.raw
    assert b"SIGNED" not in abroad.raw
    assert b"Rain in Oslo" in abroad.raw
