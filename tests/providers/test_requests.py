"""How settings, schemas and attachments are written for each API."""

import base64
import json
from typing import Literal

import pytest
from pydantic import BaseModel, Field, TypeAdapter

from agentloop import (
    Agent,
    AssistantMessage,
    Client,
    Document,
    ModelError,
    ToolCall,
    ToolResult,
    ToolResultMessage,
    ToolSpec,
    UserMessage,
)
from tests.providers import sdk_types
from tests.providers.histories import PDF, PNG
from tests.providers.history_rules import RULES
from tests.providers.server import as_json
from tests.providers.wire import APIS, LOOKUP, ask, encoded, step, text_reply

each_api = pytest.mark.parametrize("api", APIS)


class Line(BaseModel):
    kind: Literal["a", "b"]
    title: str = Field(min_length=2)


class Report(BaseModel):
    lines: list[Line]
    score: int | None = Field(ge=0)


class Loose(BaseModel):
    counts: dict[str, int]


class Tree(BaseModel):
    children: list["Tree"]


class Forest(BaseModel):
    trees: list[Tree]


def schema(kind):
    return TypeAdapter(kind).json_schema()


def after_a_call(content):
    call = ToolCall(name="lookup")
    result = ToolResult(tool_call_id=call.id, tool="lookup", content=content)
    return [UserMessage("Hi"), AssistantMessage(tool_calls=[call]), ToolResultMessage([result])]


@each_api
async def test_a_setting_left_unset_is_not_sent(api):
    text = json.dumps(await encoded(api, tool_choice="auto")).lower()
    assert not [word for word in ("temperature", "tool", "effort", "think", "null") if word in text]


@each_api
@pytest.mark.parametrize("choice", ["auto", "none", "required", "lookup"])
@pytest.mark.parametrize("effort", [None, "none", "minimal", "high", "max"])
async def test_every_setting_fits_the_vendors_types(api, choice, effort):
    for name in ("m", "claude-haiku-4-5", "gemini-2.5-flash"):
        body = await encoded(
            api,
            name=name,
            instructions="Be brief",
            tools=[LOOKUP],
            tool_choice=choice,
            temperature=0.25,
            max_tokens=5000,
            effort=effort,
            output_schema=schema(Report),
        )
        sdk_types.check(api, body)
        assert all(each in json.dumps(body) for each in ("Be brief", "Look up a", "5000", "score"))
        assert effort or "0.25" in json.dumps(body)


@each_api
@pytest.mark.parametrize("name", ["m", "gemini-2.5-flash"])
async def test_images_and_documents_go_in_prompts_and_in_results(api, name):
    content = ["Look", PNG, PDF, Document(b"\xef\xbb\xbfa,b", media_type="text/csv")]
    for messages in ([UserMessage(content)], after_a_call(content)):
        body = await encoded(api, name=name, messages=messages)
        sdk_types.check(api, body)
        assert all(base64.b64encode(file.data).decode() in json.dumps(body) for file in (PNG, PDF))
        assert "\\na,b" in json.dumps(body)


@pytest.mark.parametrize(("name", "turns"), [("gemini-2.5-pro", 4), ("gemini-3-pro", 3)])
async def test_a_screenshot_goes_inside_the_result_where_gemini_accepts_it(name, turns):
    assert (
        len((await encoded("gemini", name=name, messages=after_a_call([PNG])))["contents"]) == turns
    )


async def test_an_unsupported_file_becomes_a_note_and_a_warning(caplog):
    body = await encoded(
        "anthropic", messages=after_a_call([Document(b"PK", media_type="application/zip")])
    )
    RULES["anthropic"](body)
    assert "left out" in json.dumps(body)
    assert "attachment_not_sent" in caplog.text


async def test_a_schema_that_qualifies_is_strict_and_the_users_copy_is_untouched():
    given = schema(Report)
    form = (await encoded("openai", output_schema=given))["text"]["format"]
    line = form["schema"]["$defs"]["Line"]
    assert form["strict"] is True
    assert form["schema"]["additionalProperties"] is line["additionalProperties"] is False
    assert line["properties"]["title"] == {
        "title": "Title",
        "type": "string",
        "description": '{"minLength":2}',
    }
    assert given == schema(Report)


async def test_a_schema_that_cannot_be_strict_is_sent_as_it_is():
    form = (await encoded("openai-chat", output_schema=schema(Loose)))["response_format"]
    assert form["json_schema"] == {"name": "Loose", "schema": schema(Loose), "strict": False}


@pytest.mark.parametrize(
    ("api", "kind", "fields"),
    [
        ("openai", list[int], {}),
        ("openai-chat", Line | Loose, {}),
        ("anthropic", list[int], {}),
        ("anthropic", Loose, {}),
        ("anthropic", Forest, {}),
        ("deepseek", Report, {}),
        ("groq", Report, {"tools": [LOOKUP]}),
        ("gemini", Report, {"name": "gemini-2.5-pro", "tools": [LOOKUP]}),
    ],
)
async def test_a_schema_that_would_be_refused_is_described_instead(api, kind, fields):
    text = json.dumps(await encoded(api, instructions="Hi", output_schema=schema(kind), **fields))
    assert json.dumps(json.dumps(schema(kind), separators=(",", ":")))[1:-1] in text
    assert "json_schema" not in text
    assert "responseJsonSchema" not in text


async def test_a_union_at_the_root_of_a_tools_schema_is_flattened():
    branches = [{"properties": {name: {"type": "string"}}, "required": [name]} for name in "ab"]
    body = await encoded("anthropic", tools=[ToolSpec(name="t", parameters={"anyOf": branches})])
    sent = body["tools"][0]["input_schema"]
    assert (sent["type"], set(sent["properties"]), "anyOf" in sent) == ("object", {"a", "b"}, False)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("claude-haiku-4-5", "enabled"),
        ("claude-sonnet-4-20250514", "enabled"),
        ("claude-3-7-sonnet-latest", "enabled"),
        ("claude-opus-4-7", "adaptive"),
        ("claude-opus-5", "adaptive"),
    ],
)
async def test_effort_takes_the_form_that_the_claude_model_accepts(name, kind):
    body = await encoded("anthropic", name=name, effort="high", max_tokens=4000, temperature=0.5)
    assert body["thinking"]["type"] == kind
    assert 1024 <= body["thinking"].get("budget_tokens", 1024) < 4000
    assert "temperature" not in body


async def test_a_thinking_budget_stays_as_the_tool_loop_began():
    fields = {"name": "claude-haiku-4-5", "effort": "low"}
    begun_with = await step("anthropic", **fields) + after_a_call("ok")[1:]
    assert "thinking" in await encoded("anthropic", messages=begun_with, **fields)
    assert "thinking" not in await encoded("anthropic", messages=after_a_call("ok"), **fields)


async def test_prompt_caching_is_asked_for_where_it_is_opt_in():
    body = await encoded("anthropic", instructions="Be brief")
    assert body["cache_control"] == body["system"][0]["cache_control"] == {"type": "ephemeral"}
    assert "cache_control" in await encoded("openrouter", name="anthropic/claude-sonnet-4.5")


async def test_nothing_is_stored_at_openai():
    body = await encoded("openai")
    assert (body["store"], body["include"]) == (False, ["reasoning.encrypted_content"])


async def test_deepseek_gets_reasoning_content_even_on_a_foreign_call():
    body = await encoded("deepseek", messages=after_a_call("ok"))
    assert body["messages"][1]["reasoning_content"] == ""


async def test_options_merge_into_the_body_and_those_under_a_prefix_go_only_there():
    options = {
        "generationConfig": {"topK": 3},
        "acme": {"tools": [{"googleSearch": {}}], "systemInstruction": None},
        "anthropic": {"top_k": 5},
    }
    body = await encoded(
        "gemini", instructions="x", max_tokens=9, tools=[LOOKUP], provider_options=options
    )
    assert body.keys() == {"generationConfig", "tools", "contents"}
    assert body["generationConfig"] == {"maxOutputTokens": 9, "topK": 3}
    assert [next(iter(tool)) for tool in body["tools"]] == ["functionDeclarations", "googleSearch"]


async def test_options_cannot_replace_the_history():
    with pytest.raises(ValueError, match="'messages'"):
        await encoded("openai-chat", provider_options={"messages": []})


async def test_plain_options_do_not_follow_a_fallback_to_another_provider(server):
    server.replies = [as_json({}, 401), text_reply()]
    client = Client(providers={name: server.provider("openai-chat") for name in ("one", "two")})
    options = {"seed": 1, "two": {"top_p": 0.5}}
    agent = Agent(
        "one:m",
        fallback=["two:m"],
        client=client,
        prepare=lambda args: args.replace(provider_options=options),
    )
    await agent.run("Hi")
    assert [r.body.keys() - {"model", "messages"} for r in server.requests] == [{"seed"}, {"top_p"}]


def refusing(word, text, api="openai-chat"):
    refusal = as_json({"error": {"message": text}}, 400)
    return lambda request: refusal if word.encode() in request.raw else text_reply(api)


@pytest.mark.parametrize(
    ("api", "fields", "word", "text"),
    [
        (
            "openai",
            {"temperature": 0.2},
            "temperature",
            "Unsupported parameter: 'temperature' is not supported with this model.",
        ),
        (
            "anthropic",
            {"temperature": 0.2},
            "temperature",
            "`temperature` is deprecated for this model.",
        ),
        (
            "anthropic",
            {"effort": "xhigh"},
            "xhigh",
            "This model does not support effort level 'xhigh'.",
        ),
        ("anthropic", {}, "16384", "max_tokens: 16384 > 8192, which is the maximum allowed"),
        ("anthropic", {}, "cache_control", "cache_control: Extra inputs are not permitted"),
        (
            "anthropic",
            {"tools": [LOOKUP], "tool_choice": "required"},
            "tool_choice",
            "tool_choice 'any' is not supported",
        ),
        (
            "gemini",
            {"effort": "low"},
            "thinking",
            "Thinking level is not supported for this model.",
        ),
        (
            "openai",
            {"effort": "low"},
            "summary",
            "Your organization must be verified to generate reasoning summaries.",
        ),
        ("openai", {}, "include", "Encrypted content is not supported with this model."),
        (
            "openai-chat",
            {"max_tokens": 9},
            "max_tokens",
            "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.",
        ),
        (
            "openai-chat",
            {"instructions": "Hi"},
            "system",
            "Unsupported value: 'messages[0].role' does not support 'system'",
        ),
        (
            "openai-chat",
            {"output_schema": schema(Report)},
            "response_format",
            "This response_format type is unavailable now",
        ),
        (
            "openai-chat",
            {"on_event": print},
            "stream_options",
            "Unrecognized request argument supplied: stream_options",
        ),
        ("openai-chat", {"provider_options": {"top_k": 3}}, "top_k", "Unknown parameter: 'top_k'."),
    ],
)
async def test_a_refused_setting_is_dropped_remembered_and_logged(
    server, caplog, api, fields, word, text
):
    server.replies = [refusing(word, text, api)]
    client = server.client(api, max_attempts=1)
    for _ in range(2):
        assert (await ask(client, **fields)).message.text == "Hello"
    assert len(server.requests) == 3
    assert caplog.text.count("setting_dropped") == 1
    await ask(client, model="acme:another", **fields)
    assert word.encode() in server.requests[3].raw


@pytest.mark.parametrize(
    ("text", "requests"),
    [
        ("Invalid 'temperature': decimal below minimum value.", 1),
        ("cache_control is not supported", 1),
        ("temperature is not supported", 2),
    ],
)
async def test_a_400_that_dropping_does_not_fix_is_raised_and_not_remembered(
    server, text, requests
):
    server.replies = [as_json({"error": {"message": text}}, 400)]
    client = server.client()
    for _ in range(2):
        with pytest.raises(ModelError, match=text[:20]):
            await ask(client, temperature=0.5)
    assert len(server.requests) == 2 * requests


async def test_state_that_the_provider_refuses_is_stripped_for_that_request(server):
    server.replies = [refusing("SIGNED", "Block is bound to a different conversation", "anthropic")]
    client, history = server.client("anthropic"), await step("anthropic")
    for _ in range(2):
        await ask(client, messages=history)
    assert [b"SIGNED" in request.raw for request in server.requests] == [True, False] * 2
