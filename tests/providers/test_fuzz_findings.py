"""Regression tests for inputs that fuzzing found, and for similar ones."""

import json

import pytest

from agentloop import dump_messages, load_messages
from tests.providers.history_rules import RULES
from tests.providers.server import as_events, as_json
from tests.providers.wire import APIS, DONE, chunk, completion, decoded, encoded, step


def with_parts(history, change):
    """The history after someone has edited the layout of its opaque state in a dump."""

    def edit(value):
        if "parts" in value and "of" in value:
            value["parts"] = change(value["parts"])
        return value

    return load_messages(json.dumps(json.loads(dump_messages(history), object_hook=edit)))


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(
    "change",
    [
        lambda parts: None,
        lambda parts: [*parts, ["call", 7, {}]],
        lambda parts: [*parts, ["text", "many", {}]],
        lambda parts: [*parts, ["opaque", 1, None]],
        lambda parts: parts[:-1],
    ],
)
async def test_damaged_state_is_left_out_and_the_message_is_sent(api, change):
    body = await encoded(api, messages=with_parts(await step(api), change))
    RULES[api](body)
    assert "Looking." in json.dumps(body)
    assert "SIGNED" not in json.dumps(body)


@pytest.mark.parametrize("opaque", [{"fields": 1}, {"thinking_in": []}])
async def test_a_damaged_opaque_part_is_ignored(opaque):
    history = with_parts(await step("openai-chat"), lambda parts: [["opaque", opaque, {}], *parts])
    RULES["openai-chat"](await encoded("openai-chat", messages=history))


@pytest.mark.parametrize(
    ("usage", "cost"),
    [
        ({"cost": 10**400}, None),
        ({"cost": 1, "cost_details": "none"}, 1),
        ({"cost": 1, "is_byok": True, "cost_details": {"upstream_inference_cost": "2"}}, 1),
    ],
)
async def test_a_cost_that_is_not_a_number_is_unknown(usage, cost):
    reply = await decoded("openai-chat", as_json(completion(content="Hi", usage=usage)))
    assert reply.usage.cost == cost


async def test_a_name_that_never_ends_stops_growing():
    fragment = chunk(tool_calls=[{"index": 0, "function": {"name": "ab"}}])
    first = chunk(tool_calls=[{"index": 0, "function": {"name": "c"}}])
    reply = await decoded("openai-chat", as_events(first, *[fragment] * 5000, DONE))
    assert len(reply.message.tool_calls[0].name) < 1100


@pytest.mark.parametrize(("depth", "usable"), [(150, True), (250, False), (100_000, False)])
async def test_arguments_nested_too_deeply_are_malformed(depth, usable):
    function = {"name": "take", "arguments": '{"a":' + "[" * depth + "]" * depth + "}"}
    body = completion("tool_calls", tool_calls=[{"id": "c", "function": function}])
    [call] = (await decoded("openai-chat", as_json(body))).message.tool_calls
    assert (call.malformed is None) is usable
