"""What a model writes: JSON among prose, JSON so far, and a call's arguments. Also tool schemas."""

import contextlib
import json
from typing import Any, Literal

from pydantic import BaseModel

from agentloop import (
    Agent,
    AssistantMessage,
    Limits,
    ModelError,
    PartialOutput,
    Reply,
    RetriesExhausted,
    TextDelta,
    Tool,
    dump_messages,
    load_messages,
    tool,
)
from benchmarks.fuzz.targets import replies
from tests.providers import wire

ONE_STEP = Limits(steps=1)


class Report(BaseModel):
    title: str
    scores: list[float] = []


class Saying:
    """A model that streams `text` in deltas of `size` characters."""

    name, text, size = "saying", "", 1

    async def generate(self, call_args, on_event=None):
        for at in range(0, len(self.text), self.size) if on_event else ():
            await on_event(TextDelta(self.text[at : at + self.size]))
        return Reply(message=AssistantMessage(self.text))


MODEL = Saying()
REPORTER = Agent(MODEL, output_type=Report, limits=ONE_STEP)
WRITER = Agent(MODEL, output_type=dict[str, Any], limits=ONE_STEP)
PROSE = [
    b'So [1]: ```json\n{"title": "a\\"}", "scores": [1]}\n``` {"x":',
    b'{"title": "\\ud83d\\ude00\\n", "scores": [-1.5e3, 2], "a": [{"b": null}, true, [], {}]}',
]


async def prose(data):
    MODEL.text = data.decode(errors="surrogateescape")
    with contextlib.suppress(RetriesExhausted):
        result = await REPORTER.run("Go")
        assert result.stop_reason != "completed" or isinstance(result.output, Report)


async def partial_json(data):
    """Every value can be sent on, and the last of a reply that is all JSON is the answer."""
    MODEL.text, values = data.decode(errors="replace"), []
    MODEL.size = 1 + sum(data[:9]) % 7 + len(data) // 200
    with contextlib.suppress(RetriesExhausted):
        async with WRITER.stream("Go", partial_output=True) as events:
            async for event in events:
                if isinstance(event, PartialOutput):
                    event.to_json()
                    values.append(event.value)
        if events.result.stop_reason == "completed" and _json(data) == events.result.output:
            assert values[-1] == events.result.output, values[-1]


def _json(data):
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(data, parse_constant=int)  # which refuses NaN and Infinity


received = []


@tool
async def order(
    code: str,
    counts: list[int],
    report: Report | None = None,
    speed: Literal["slow", "fast"] = "slow",
    notes: dict[str, list[str]] | None = None,
):
    received.append(
        isinstance(code, str)
        and all(type(count) is int for count in counts)
        and isinstance(report, Report | None)
        and speed in ("slow", "fast")
        and all(isinstance(note, list) for note in (notes or {}).values())
    )


async def take_dict(arguments):
    received.append(isinstance(arguments, dict))


async def take_anything(**arguments):
    pass


SCHEMA = {
    "type": "object",
    "properties": {
        "code": {"type": ["string", "null"], "maxLength": 9, "default": "a"},
        "counts": {"type": "array", "items": {"type": "integer", "minimum": 0}},
        "report": {"anyOf": [{"$ref": "#/$defs/report"}, {"type": "null"}]},
        "speed": {"oneOf": [{"enum": ["slow", "fast"]}, {"const": 1}, {"type": "boolean"}]},
    },
    "$defs": {"report": {"allOf": [{"properties": {"next": {"$ref": "#/$defs/report"}}}]}},
    "required": ["counts"],
    "additionalProperties": False,
}
ARGUMENTS = [
    b'{"code": "a", "counts": [1], "report": {"title": "t", "next": {}}, "speed": "fast"}',
    b'{"code": 2031, "counts": "[1, 2]", "speed": null, "report": "{\\"title\\": 7}"}',
    b'{"code": "a", "counts": ["7"], "notes": {"a": "[\\"b\\"]"}}',
    b'"{\\"code\\": \\"a\\", \\"counts\\": []}"',
]
UNCHECKED = Tool(name="unchecked", function=take_dict, parameters=SCHEMA)


async def _call(tools, name, arguments):
    """The call ends in a result that can be stored, and a tool gets only what its hints allow."""
    call = {"id": "c", "function": {"name": name.decode(errors="replace")}}
    call["function"]["arguments"] = arguments.decode(errors="replace")
    body = json.dumps(wire.completion("tool_calls", tool_calls=[call])).encode()
    replies.answer_with(200, replies.JSON, body)
    received.clear()
    agent = Agent("openai-chat:m", tools=tools, limits=ONE_STEP, client=replies.CLIENT)
    with contextlib.suppress(ModelError, RetriesExhausted):
        messages = (await agent.run("Go")).messages
        assert len(load_messages(dump_messages(messages))) == len(messages)
    assert all(received)


async def arguments(data):
    """A tool's name, and on the next line the arguments."""
    await _call([order, UNCHECKED], *data.partition(b"\n")[::2])


def argument_seeds():
    names = b"order", b"unchecked", b"functions.order", b"order<|channel|>commentary"
    return [name + b"\n" + each for name in names for each in ARGUMENTS]


async def schemas(data):
    """A schema, and on the next line arguments. It is refused, or every API can be sent it."""
    schema, _, arguments = data.partition(b"\n")
    if not isinstance(schema := _json(schema), dict) or b'"pattern' in data:
        return  # a pattern is a regular expression, whose time is its author's to review
    try:
        declared = tool(take_anything, name="f", description="A tool.", parameters=schema)
    except (ValueError, TypeError):
        return
    await _call([declared], b"f", arguments)
    api = replies.APIS[len(data) % len(replies.APIS)]
    replies.answer_with(200, replies.JSON, replies.plain_reply(api))
    with contextlib.suppress(ModelError):
        await Agent(f"{api}:m", tools=[declared], client=replies.CLIENT).run("Go")


TARGETS = {
    "prose": (prose, lambda: PROSE),
    "partial-json": (partial_json, lambda: PROSE),
    "arguments": (arguments, argument_seeds),
    "schemas": (schemas, lambda: [json.dumps(SCHEMA).encode() + b"\n" + a for a in ARGUMENTS]),
}
