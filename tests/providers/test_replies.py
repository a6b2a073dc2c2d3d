"""Each API's replies, whole and streamed."""

import json

import pytest

from agentloop import (
    FinishReason,
    ModelError,
    TextDelta,
    ThinkingDelta,
    ToolResult,
    ToolResultMessage,
    UserMessage,
    dump_messages,
)
from tests.providers.server import ScriptedReply, as_events, as_json
from tests.providers.wire import (
    APIS,
    DONE,
    ask,
    candidate,
    chunk,
    decoded,
    encoded,
    message,
    message_events,
    message_item,
    response,
    text_events,
    text_reply,
    thinking_calls,
)

each_api = pytest.mark.parametrize("api", APIS)
SSE = {"content-type": "text/event-stream"}


def calls_of(reply):
    return [(call.name, call.malformed or call.arguments) for call in reply.message.tool_calls]


def fragment(arguments, name=None, **fields):
    return chunk(tool_calls=[{"function": {"name": name, "arguments": arguments}, **fields}])


async def sent_back(api, reply):
    calls = reply.message.tool_calls
    results = [ToolResult(tool_call_id=call.id, tool=call.name, content="ok") for call in calls]
    answer = ToolResultMessage(results) if calls else UserMessage("More")
    return await encoded(api, messages=[UserMessage("Hi"), reply.message, answer])


@each_api
async def test_each_wire_delta_is_one_event(api):
    events = []
    reply = await decoded(api, as_events(*text_events(api, "He", "l", "lo")), events.append)
    assert events == [TextDelta("He"), TextDelta("l"), TextDelta("lo")]
    assert (reply.message.text, reply.finish_reason, reply.model) == ("Hello", "stop", "acme:m")


@each_api
async def test_a_reply_is_decoded_by_its_content_type(api):
    events = []
    await decoded(api, text_reply(api), events.append)
    assert events == [TextDelta("Hello")]
    stream = as_events(*text_events(api, "Hello"))
    assert (await decoded(api, stream)).message.text == "Hello"
    assert (await decoded(api, ScriptedReply(stream.chunks))).message.text == "Hello"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
async def test_a_stream_may_be_split_at_any_byte(newline):
    text = "é😀\u2028\x85 data: x"
    raw = json.dumps(chunk("stop", content=text), ensure_ascii=False)
    lines = [
        f"\ufeffdata:{raw[:11]}",
        ": comment",
        "id: 1",
        f"data: {raw[11:]}",
        "",
        "data: [DONE]",
    ]
    body = newline.join(lines).encode()
    splits = [[body[:at], body[at:]] for at in range(len(body))]
    for chunks in [*splits, [bytes([byte]) for byte in body]]:
        assert (await decoded("openai-chat", ScriptedReply(chunks, 200, SSE))).message.text == text


async def test_a_surrogate_pair_split_between_deltas_is_joined():
    stream = as_events(*text_events("openai-chat", "\ud83d", "\ude00", "\ud83d"))
    assert (await decoded("openai-chat", stream)).message.text == "😀\ufffd"


@each_api
async def test_parallel_calls_get_ids_of_their_own(api):
    calls = [("same", "lookup", {"city": "Oslo"}), ("same", "lookup", {"city": "Rome"})]
    reply = await decoded(api, as_json(thinking_calls(api, calls=calls)))
    assert calls_of(reply) == [call[1:] for call in calls]
    assert len({call.id for call in reply.message.tool_calls} - {"same"}) == 2
    assert reply.finish_reason is FinishReason.TOOL_CALLS


@pytest.mark.parametrize(
    "fragments",
    [
        [
            fragment('{"n"', "a", index=0),
            fragment("{", "b", index=1),
            fragment(":1}", index=0),
            fragment("}", index=1),
        ],
        [fragment('{"n":1}', "a", index=0, id="x"), fragment("", "b", index=0, id="y")],
        [fragment('{"n":1}', "a", id=""), fragment("{}", "b", id="")],
        [
            fragment('{"n"', "a", index=0, id="x"),
            fragment(":1}", "a", index=0, id="x"),
            fragment(None, "b", index=1),
        ],
        [fragment({"n": 1}, "a", index=0), fragment({}, "b", index=1)],
    ],
    ids=["interleaved", "one index", "no index or id", "name repeated", "objects"],
)
async def test_streamed_calls_are_told_apart(fragments):
    reply = await decoded("openai-chat", as_events(*fragments, DONE))
    assert calls_of(reply) == [("a", {"n": 1}), ("b", {})]


@pytest.mark.parametrize(
    "arguments", ['{"a": ', "[1]", '"x"', '{"a": NaN}', '{"a":' * 5000 + "1" + "}" * 5000], ids=len
)
async def test_arguments_that_are_not_an_object_are_kept_as_malformed(arguments):
    reply = await decoded("openai-chat", as_events(fragment(arguments, "a", index=0), DONE))
    (call,) = reply.message.tool_calls
    assert (call.arguments, call.malformed) == ({}, arguments)


async def test_think_tags_are_thinking_wherever_they_are_split():
    text = "<think>a < b</think>\n\nYes <think>"
    for at in range(len(text)):
        events = []
        stream = as_events(*text_events("openai-chat", text[:at], text[at:]))
        reply = await decoded("openai-chat", stream, events.append)
        assert (reply.message.thinking, reply.message.text) == ("a < b", "Yes <think>")
        assert "".join(e.text for e in events if isinstance(e, TextDelta)) == "Yes <think>"
    assert (await decoded("openai-chat", text_reply(text="<thin"))).message.text == "<thin"


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
async def test_reasoning_text_is_replayed_under_its_own_key(key):
    events, stream = [], as_events(chunk(**{key: "Hm"}), fragment("{}", "a", index=0), DONE)
    reply = await decoded("openai-chat", stream, events.append)
    assert events == [ThinkingDelta("Hm")]
    assert (await sent_back("openai-chat", reply))["messages"][1][key] == "Hm"


async def test_openrouters_reasoning_fragments_are_joined():
    kind = {"type": "reasoning.text", "index": 0}
    parts = [{"text": "H", "signature": ""}, {"text": "m"}, {"signature": "S"}]
    stream = as_events(
        *(chunk(reasoning_details=[kind | p]) for p in parts), chunk("stop", content="A")
    )
    body = await sent_back("openrouter", await decoded("openrouter", stream))
    assert body["messages"][1]["reasoning_details"] == [kind | {"text": "Hm", "signature": "S"}]


async def test_claudes_streamed_thinking_and_calls_are_replayed_in_order():
    def arguments(*pieces):
        return [{"type": "input_json_delta", "partial_json": piece} for piece in pieces]

    use = {"type": "tool_use", "input": {}}
    stream = message_events(
        (
            {"type": "thinking", "thinking": ""},
            {"type": "thinking_delta", "thinking": "Hm"},
            {"type": "signature_delta", "signature": "S"},
        ),
        ({"type": "text", "text": "\n"},),
        (use | {"id": "t1", "name": "a"}, *arguments("", '{"n"', ": 1}")),
        ({"type": "redacted_thinking", "data": "R"},),
        (use | {"id": "t2", "name": "b"}, *arguments("")),
        stop="tool_use",
    )
    reply = await decoded("anthropic", as_events({"type": "ping"}, {"type": "new"}, *stream))
    assert (reply.usage.input_tokens, reply.usage.output_tokens) == (10, 2)
    assert (await sent_back("anthropic", reply))["messages"][1]["content"] == [
        {"type": "thinking", "thinking": "Hm", "signature": "S"},
        {"type": "tool_use", "id": "t1", "name": "a", "input": {"n": 1}},
        {"type": "redacted_thinking", "data": "R"},
        {"type": "tool_use", "id": "t2", "name": "b", "input": {}},
    ]


async def test_geminis_signature_is_replayed_on_its_own_empty_part():
    parts = [{"text": "Hm", "thought": True}, {"text": "A"}, {"text": "B"}]
    signed = {"text": "", "thoughtSignature": "S"}
    stream = as_events(*(candidate(part, finish=None) for part in parts), candidate(signed))
    reply = await decoded("gemini", stream)
    assert (reply.message.thinking, reply.message.text) == ("Hm", "AB")
    assert (await sent_back("gemini", reply))["contents"][1]["parts"] == [{"text": "AB"}, signed]


@pytest.mark.parametrize("part", [{"text": "A"}, {"functionCall": {"name": "f"}}], ids=str)
async def test_a_signature_that_is_not_json_is_stored_as_null(part):
    reply = await decoded("gemini", as_events(candidate(part | {"thoughtSignature": float("nan")})))
    assert '"thoughtSignature":null' in dump_messages([UserMessage("Hi"), reply.message])


async def test_responses_reasoning_is_taken_from_the_items_done_event():
    final = thinking_calls("openai")
    done = [final["output"][0] | {"encrypted_content": "DONE"}, *final["output"][1:]]
    events = [{"type": "response.output_item.done", "item": item} for item in done]
    stream = as_events(*events, {"type": "response.completed", "response": final})
    body = await sent_back("openai", await decoded("openai", stream))
    assert [item.get("id") for item in body["input"]] == [None, "rs_1", "msg_1", "fc_0", None]
    assert body["input"][1]["encrypted_content"] == "DONE"


async def test_reasoning_without_content_is_dropped_with_the_ids_that_need_it():
    body = thinking_calls("openai")
    del body["output"][0]["encrypted_content"]
    items = (await sent_back("openai", await decoded("openai", as_json(body))))["input"]
    assert [item.get("id") for item in items] == [None] * 4


async def test_commentary_is_not_the_answer_but_is_replayed(server):
    aside = message_item("Let me see.", phase="commentary")
    server.replies = [
        as_json(response(aside)),
        as_json(response(message_item("42", phase="final_answer"))),
    ]
    reply = await ask(server.client("openai"))
    assert (reply.message.text, reply.usage.input_tokens) == ("42", 20)
    assert server.requests[1].body["input"][-1]["phase"] == "commentary"
    phases = [item.get("phase") for item in (await sent_back("openai", reply))["input"]]
    assert phases == [None, "commentary", "final_answer", None]


async def test_a_paused_turn_is_continued(server):
    blocks = [{"type": "text", "text": "A"}, {"type": "server_tool_use", "id": "s", "input": {}}]
    server.replies = [as_json(message(*blocks, stop="pause_turn")), text_reply("anthropic", "B")]
    reply = await ask(server.client("anthropic"))
    assert (reply.message.text, reply.usage.output_tokens) == ("AB", 4)
    assert server.requests[1].body["messages"][1] == {"role": "assistant", "content": blocks}


async def test_a_turn_that_pauses_forever_is_an_error(server):
    server.replies = [as_json(message(stop="pause_turn"))]
    with pytest.raises(ModelError, match="paused"):
        await ask(server.client("anthropic"))
    assert len(server.requests) == 9


def mutations(node):
    """The same JSON, with each value in turn replaced by one of another type."""
    yield from (None, 7, "x", [], [None], {})
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            for changed in mutations(node[key]):
                copy = node.copy()
                copy[key] = changed
                yield copy


@each_api
async def test_json_of_any_shape_gives_a_reply_that_can_be_replayed_or_a_model_error(api):
    outcomes = set()
    events = [event for event in text_events(api, "Hello") if isinstance(event, dict)]
    streams = [
        as_events(*each, DONE)
        for each in mutations(events)
        if type(each) is list and all(type(e) is dict for e in each)
    ]
    for scripted in [*map(as_json, mutations(thinking_calls(api))), *streams]:
        try:
            await sent_back(api, await decoded(api, scripted, lambda event: event.to_json()))
            outcomes.add("reply")
        except ModelError as error:
            outcomes.add(error.kind)
    assert {"reply", "invalid_response"} <= outcomes
