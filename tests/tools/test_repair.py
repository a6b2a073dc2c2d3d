"""An invalid call with only one possible meaning is repaired. Any other is left alone."""

import copy
import json
import logging
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Annotated, Any, Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

from agentloop import Agent, Tool, ToolCall, ToolStarted, tool
from agentloop._tools.repair import repair_calls
from agentloop._types.messages import AssistantMessage
from agentloop.testing import ScriptedModel
from tests.loop.scripts import call, error_types, result_of, results
from tests.providers import wire
from tests.providers.server import as_json


class Line(BaseModel):
    sku: str
    count: int = Field(1, alias="quantity")
    tags: list[str] = Field(default_factory=list)


class Tree(BaseModel):
    label: str = ""
    children: list["Tree"] = []


class Text(BaseModel):
    type: Literal["text"]
    text: str
    size: int = 12


class Count(BaseModel):
    type: Literal["count"]
    text: int


@dataclass
class Point:
    x: int
    y: int = 0


def taking(hint):
    async def take(value: hint, limit: int = 10):
        return "ran"

    return take


async def run_call(asked, *tools):
    """The call as it was stored, and its result."""
    run = await Agent(ScriptedModel([asked, "Done."]), tools=tools).run("Go")
    return run.messages[1].tool_calls[0], results(run)[0]


REPAIRED = [
    (list[int], "[1, 2]", [1, 2]),
    (list[int], json.dumps("[1]"), [1]),
    (list[int] | None, " [] ", []),
    (int | None, "null", None),
    (set[str], "[2031]", ["2031"]),
    (tuple[int, str], [1, 2], [1, "2"]),
    (dict[int, list[str]], {"1": '["a"]'}, {"1": ["a"]}),
    (Point, '{"x": 1, "y": null}', {"x": 1}),
    (str, 2031, "2031"),
    (str | None, -(10**30), str(-(10**30))),
    (Literal["1", "2"], 2, "2"),
    (Literal[1, 2], "2", 2),
    (Literal["all"] | list[str], '["a"]', ["a"]),
    (date | list[date], '["2030-01-02"]', ["2030-01-02"]),
    (list[Line], [{"sku": 7, "quantity": None, "tags": None}], [{"sku": "7"}]),
    (
        list[Line],
        json.dumps([json.dumps({"sku": "[1]", "tags": "[5]"})]),
        [{"sku": "[1]", "tags": ["5"]}],
    ),
    (
        Tree,
        {"children": [{"children": '[{"label": 1}]'}]},
        {"children": [{"children": [{"label": "1"}]}]},
    ),
    (Text | Count, {"type": "text", "text": 5}, {"type": "text", "text": "5"}),
    (
        Annotated[Text | Count, Field(discriminator="type")],
        {"type": "text", "text": "a", "size": None},
        {"type": "text", "text": "a"},
    ),
]


@pytest.mark.parametrize(("hint", "sent", "repaired"), REPAIRED, ids=[str(r[1]) for r in REPAIRED])
async def test_a_value_with_one_reading_is_repaired(hint, sent, repaired):
    asked = call("take", value=copy.deepcopy(sent), limit=None)
    stored, result = await run_call(asked, taking(hint))
    assert (result.content, stored.arguments, stored.id) == ("ran", {"value": repaired}, asked.id)
    assert asked.arguments == {"value": sent, "limit": None}


REFUSED = [
    (str, True),
    (str, 1.10),
    (str, None),
    (str, ["a"]),
    (list[str], "a, b"),
    (list[str], '"a"'),
    (list[str], "['a']"),
    (list[int], "[1, 2"),
    (list[int], '["many"]'),
    (list[int], "[null]"),
    (list[float], "[1e999]"),
    (list[Any], "[" * 5000 + "]" * 5000),
    (dict[str, int], {"a": None}),
    (date, 20300102),
    (Annotated[str, Field(min_length=5)], 2031),
    (Line, {"sku": None}),
]


@pytest.mark.parametrize(("hint", "sent"), REFUSED, ids=[str(r)[:50] for r in REFUSED])
async def test_a_call_that_would_need_a_guess_is_left_as_it_was(hint, sent):
    asked = call("take", value=sent, limit=None)
    stored, result = await run_call(asked, taking(hint))
    assert (stored, result.error_type) == (asked, "InvalidArguments")


@pytest.mark.parametrize(
    ("hint", "sent"),
    [
        (str, "[1]"),
        (str | list[int], "[1]"),
        (int | str, 5),
        (int, "7"),
        (Any, "{}"),
        (timedelta, 60),
        (Count | Text, {"type": "count", "text": 5}),
        (Annotated[list[str], BeforeValidator(lambda text: [text])], "[1]"),
        (Annotated[str, BeforeValidator(lambda number: f"#{number}")], 5),
    ],
)
async def test_a_valid_value_is_kept_even_when_another_is_repaired(hint, sent):
    for others in {}, {"limit": None}:
        stored, result = await run_call(call("take", value=sent, **others), taking(hint))
        assert (result.content, stored.arguments) == ("ran", {"value": sent})


@pytest.mark.parametrize(("hint", "sent"), [(str, "[1]"), (int, "7"), (timedelta, 60)])
async def test_a_valid_call_is_validated_once(hint, sent):
    seen = []
    await result_of(taking(Annotated[hint, AfterValidator(seen.append)]), value=sent)
    assert len(seen) == 1


async def test_a_validator_that_raises_does_not_end_the_run():
    hint = Annotated[str, AfterValidator(lambda text: {}[text])]
    assert (await result_of(taking(hint), value="a", limit=None)).error_type == "KeyError"


async def stock(sku: str):
    return f"3 of {sku}"


@pytest.mark.parametrize(
    "name",
    [
        "stock<|channel|>commentary",
        "functions.stock",
        "functions.stock:0",
        "functions.stock<|channel|>analysis<|constrain|>json",
        "[TOOL_CALLS]stock[ARGS]",
        "<tool_call>\nstock",
        " stock\n",
    ],
)
async def test_a_control_token_is_removed_from_the_name(name):
    stored, result = await run_call(call(name, sku="a"), stock)
    assert (stored.name, result.tool, result.content) == ("stock", "stock", "3 of a")


@pytest.mark.parametrize(
    "name", ["stocks", "admin.stock", "stock.delete", "wipe<|x|>stock", "stock<|x|>take", "<|x|>"]
)
async def test_another_name_is_not_guessed(name):
    stored, result = await run_call(call(name, sku="a"), stock, taking(str))
    assert (stored.name, result.error_type) == (name, "UnknownTool")


async def test_a_tool_that_prepare_withholds_is_not_reached_by_a_repair():
    model = ScriptedModel([call("functions.stock", sku="a"), "Done."])
    agent = Agent(model, tools=[stock], prepare=lambda args: args.replace(tools=[]))
    assert error_types(await agent.run("Go")) == ["UnknownTool"]


async def test_arguments_encoded_twice_are_decoded_and_each_repair_is_logged(caplog):
    asked = ToolCall(name="functions.stock", malformed=json.dumps('{"sku": 2031}'))
    with caplog.at_level(logging.INFO, "agentloop"):
        stored, result = await run_call(asked, stock)
    assert (stored.malformed, result.content) == (None, "3 of 2031")
    for repair in "tool_name", "encoded_twice", "integer_for_string":
        assert f"event='call_repaired' tool='stock' repair='{repair}'" in caplog.text


async def test_an_approval_and_the_events_show_the_repaired_call():
    model = ScriptedModel([call("functions.stock", sku=2031), "Done."])
    conversation = Agent(model, tools=[tool(stock, needs_approval=True)]).conversation()
    [pending] = (await conversation.run("Go")).pending
    assert (pending.name, pending.arguments) == ("stock", {"sku": "2031"})

    events = []
    await conversation.resume(approvals={pending.id: True}, on_event=events.append)
    assert [event.call for event in events if isinstance(event, ToolStarted)] == [pending]
    assert results(conversation)[0].content == "3 of 2031"


SCHEMA = {
    "type": "object",
    "required": ["id"],
    "properties": {
        "id": {"type": "string"},
        "page": {"type": "integer"},
        "all": {"type": "boolean"},
        "note": {"type": ["string", "null"]},
        "owner": {"type": "string", "nullable": True},
        "filter": {"allOf": [{"$ref": "#/definitions/Filter"}]},
        "loop": {"$ref": "#/properties/loop"},
        "free": True,
    },
    "definitions": {"Filter": {"type": "object", "properties": {"tags": {"type": "array"}}}},
}
UNCHANGED = [
    {"id": "[1]", "note": None, "owner": None, "free": "[1]", "loop": "{}", "other": None},
    {"id": None},
    {"id": 1.10},
    {"id": 1, "page": "1.5"},
    {"id": "a", "page": "007"},
]


@pytest.mark.parametrize(
    ("sent", "received"),
    [
        ({"id": 7, "page": "2", "all": "false"}, {"id": "7", "page": 2, "all": False}),
        ({"id": "a", "page": 2.0, "all": None}, {"id": "a", "page": 2.0}),
        ({"id": "a", "filter": '{"tags": "[1]"}'}, {"id": "a", "filter": {"tags": [1]}}),
        *((arguments, arguments) for arguments in UNCHANGED),
    ],
)
async def test_a_tool_with_no_validator_is_repaired_by_its_schema(sent, received):
    remote = Tool(name="remote", parameters=SCHEMA, function=lambda arguments: arguments)
    assert json.loads((await result_of(remote, **sent)).content) == received


@pytest.mark.parametrize("schema", [{}, {"properties": [1]}, {"$ref": 1}, {"type": 5}])
async def test_a_broken_schema_leaves_the_call_alone(schema):
    remote = Tool(name="remote", parameters=schema, function=lambda arguments: arguments)
    assert (await result_of(remote, id=7)).content == '{"id":7}'


@pytest.mark.parametrize("api", wire.APIS)
async def test_a_repaired_call_is_sent_back_with_its_reasoning(api):
    async def history_after(name, arguments):
        reply = await wire.decoded(
            api, as_json(wire.thinking_calls(api, calls=[("c1", name, arguments)]))
        )
        run = await Agent(ScriptedModel([reply, "Done."]), tools=[stock]).run("Hi")
        return await wire.encoded(api, messages=run.messages[:3])

    valid = await history_after("stock", {"sku": "2031"})
    assert "SIGNED" in json.dumps(valid)
    assert await history_after("functions.stock", {"sku": 2031}) == valid


WORDS = st.sampled_from(["sku", "quantity", "tags", "label", "children", "7"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(0, 9) | st.just(1.5) | WORDS,
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(WORDS, inner, max_size=3)
        | inner.map(json.dumps)
    ),
    max_leaves=6,
)
MIXED = tool(taking(list[Line] | Tree | list[str]))


@settings(derandomize=True, max_examples=200, deadline=None)
@given(VALUES)
def test_a_call_changes_only_from_invalid_to_valid(value):
    def is_valid(message):
        try:
            return bool(MIXED._validate(message.tool_calls[0].arguments))
        except ValueError:
            return False

    message = AssistantMessage(tool_calls=[call("take", value=value)])
    repaired = repair_calls(message, {"take": MIXED})
    assert repaired is message or (is_valid(repaired) and not is_valid(message))
