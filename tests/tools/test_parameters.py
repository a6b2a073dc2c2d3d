import enum
import math
import typing
import uuid
from dataclasses import dataclass
from datetime import date, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, NewType, NotRequired, Unpack

import pytest
from pydantic import AfterValidator, BaseModel, Field
from typing_extensions import TypedDict

from agentloop import Agent, AssistantMessage, Reply, Severity, ToolCall, tool
from agentloop.testing import ScriptedModel
from tests.loop.scripts import call, error_types, result_of, results


class Colour(enum.Enum):
    RED = "red"


class Level(enum.IntEnum):
    HIGH = 2


class Item(BaseModel):
    sku: str
    count: int = Field(1, gt=0, alias="quantity")


class Tree(BaseModel):
    children: list["Tree"] = []


@dataclass
class Point:
    x: float
    y: float = 0


class Filter(TypedDict):
    colour: Colour
    limit: NotRequired[int]


class StandardFilter(typing.TypedDict, total=False):
    colour: typing.Required[Colour]
    limit: int


class Span(NamedTuple):
    start: int
    end: int


TYPES = [
    (int, "7", 7),
    (float, 1, 1.0),
    (bool, "true", True),
    (str | None, None, None),
    (int | str, "7", "7"),
    (Any, {"a": [1]}, {"a": [1]}),
    (NewType("OrderId", int), 7, 7),
    (Literal["a", "b"], "b", "b"),
    (Colour, "red", Colour.RED),
    (Level, 2, Level.HIGH),
    (date, "2030-01-02", date(2030, 1, 2)),
    (timedelta, "PT1H", timedelta(hours=1)),
    (Decimal, "0.10", Decimal("0.10")),
    (uuid.UUID, str(uuid.UUID(int=1)), uuid.UUID(int=1)),
    (Path, "a/b", Path("a/b")),
    (bytes, "ab", b"ab"),
    (set[int], [1, 1], {1}),
    (tuple[int, str], [1, "a"], (1, "a")),
    (dict[int, Colour], {"1": "red"}, {1: Colour.RED}),
    (Annotated[date, Field(strict=True)], "2030-01-02", date(2030, 1, 2)),
    (list[Item], [{"sku": "a", "quantity": 2}], [Item(sku="a", quantity=2)]),
    (Tree, {"children": [{}]}, Tree(children=[Tree()])),
    (Point, {"x": 1}, Point(1)),
    (Filter, {"colour": "red"}, {"colour": Colour.RED}),
    (StandardFilter, {"colour": "red"}, {"colour": Colour.RED}),
    (list[StandardFilter] | None, [{"colour": "red"}], [{"colour": Colour.RED}]),
    (Span, [1, 2], Span(1, 2)),
    (str, "a lone \ud800", "a lone \ud800"),
]


@pytest.mark.parametrize(("hint", "sent", "expected"), TYPES, ids=[str(t[0]) for t in TYPES])
async def test_an_argument_arrives_as_its_declared_type(hint, sent, expected):
    received = []

    async def take(value: hint):
        received.append(value)

    assert not (await result_of(take, value=sent)).is_error
    assert received == [expected] and type(received[0]) is type(expected)


def test_the_schema_has_types_bounds_defaults_and_descriptions():
    def search(
        text: Annotated[str, Field(description="From the hint.")],
        page: Annotated[int, "Which page."] = 1,
        size: int = Field(10, le=50),
        radius: float = math.inf,
        anything=None,
    ):
        """Search.

        Args:
            text: From the docstring.
            size: How many.
        """

    assert tool(search).parameters == {
        "type": "object",
        "additionalProperties": False,
        "required": ["text"],
        "properties": {
            "text": {"type": "string", "description": "From the hint."},
            "page": {"type": "integer", "default": 1, "description": "Which page."},
            "size": {"type": "integer", "default": 10, "maximum": 50, "description": "How many."},
            "radius": {"type": "number"},
            "anything": {"default": None},
        },
    }


async def test_defaults_apply_however_they_are_written():
    def show(
        a: int = 1,
        b: int = Field(2),
        c: list[int] = Field(default_factory=list),  # noqa: B008
        d: int = None,  # noqa: RUF013
        e: Colour = Colour.RED,
    ):
        return [a, b, c, d, e.name]

    assert (await result_of(show)).content == '[1,2,[],null,"RED"]'
    assert (await result_of(show, d=None)).content == '[1,2,[],null,"RED"]'


@pytest.mark.filterwarnings("error")
async def test_a_default_may_be_a_sentinel():
    unset = object()

    def note(text: str | None = unset):
        return text is unset

    assert "default" not in tool(note).parameters["properties"]["text"]
    assert (await result_of(note)).content == "true"


async def test_typed_keywords_are_described_and_validated():
    def totals(**amounts: int):
        return sum(amounts.values())

    def find(**filters: Unpack[Filter]):
        return filters["colour"].name

    assert (await result_of(totals, a="1", b=2)).content == "3"
    assert (await result_of(totals, a="many")).error_type == "InvalidArguments"
    assert list(tool(find).parameters["properties"]) == ["colour", "limit"]
    assert (await result_of(find, colour="red")).content == "RED"


async def test_a_tool_that_changes_its_arguments_leaves_the_history_alone():
    def consume(items: list, more):
        items.clear()
        more["a"].clear()

    asked = call("consume", items=[1], more={"a": [2]})
    await Agent(ScriptedModel([asked, "Done."]), tools=[consume]).run("Go")
    assert asked.arguments == {"items": [1], "more": {"a": [2]}}


async def order(items: list[Item], colour: Colour = Colour.RED):
    raise AssertionError("it must not run")


MISTAKES = {
    "missing": (call("order"), ["items", "required"]),
    "wrong type": (call("order", items=3), ["items", "array"]),
    "nested": (call("order", items=[{"sku": "a", "quantity": 0}]), ["0", "quantity", "than 0"]),
    "not a choice": (call("order", items=[], colour="blue"), ["colour", "'red'"]),
    "unknown": (call("order", items=[], size=1), ["size"]),
    "cut off": (ToolCall(name="order", malformed='{"items": ['), ["JSON", '{"items": [']),
    "not an object": (ToolCall(name="order", malformed="[1]"), ["JSON object", "list"]),
}


@pytest.mark.parametrize(("asked", "told"), MISTAKES.values(), ids=MISTAKES)
async def test_the_model_is_told_what_is_wrong_with_its_arguments(asked, told):
    agent = Agent(ScriptedModel([asked, "Sorry."]), tools=[order], unfixable_errors=[Exception])
    run = await agent.run("Go")

    [result] = results(run)
    assert (result.error_type, result.severity) == ("InvalidArguments", Severity.FIXABLE)
    assert all(words in result.content for words in told), result.content
    assert "Call order again" in result.content
    assert run.output == "Sorry."


async def test_no_call_of_a_reply_that_was_cut_off_runs():
    message = AssistantMessage(tool_calls=[call("order", items=[])])
    model = ScriptedModel([Reply(message=message, finish_reason="length"), "Sorry."])
    run = await Agent(model, tools=[order]).run("Go")
    assert error_types(run) == ["InvalidArguments"] and "cut off" in results(run)[0].content


async def test_an_unknown_tool_is_fixable_and_the_nearest_name_is_offered():
    model = ScriptedModel([call("ordr"), "Sorry."])
    run = await Agent(model, tools=[order], unfixable_errors=["UnknownTool"]).run("Go")
    assert error_types(run) == ["UnknownTool"] and run.output == "Sorry."
    assert "Did you mean 'order'?" in results(run)[0].content


async def test_huge_wrong_arguments_get_a_short_answer():
    result = await result_of(order, items=["x" * 1000] * 1000)
    assert result.error_type == "InvalidArguments" and len(result.content) < 5000


async def test_a_validator_that_breaks_is_judged_like_the_tool():
    def in_catalogue(sku):
        raise ConnectionRefusedError(111, "Connection refused")

    def buy(sku: Annotated[str, AfterValidator(in_catalogue)]): ...

    result = await result_of(buy, sku="a")
    assert (result.error_type, result.severity) == ("ConnectionRefusedError", Severity.TRANSIENT)
