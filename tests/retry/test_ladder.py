import datetime
import enum
import json
from dataclasses import dataclass
from typing import Literal

import pytest
from pydantic import BaseModel

from agentloop import (
    Agent,
    AssistantMessage,
    Ladder,
    RaiseEffort,
    RaiseMaxTokens,
    RaiseTemperature,
    Reply,
    RetriesExhausted,
    SelfCorrect,
    SwitchModel,
    Usage,
    get_response,
)
from agentloop.testing import ScriptedModel

GOOD = '{"title": "Q3", "pages": 2}'


class Report(BaseModel):
    title: str
    pages: int


class Tree(BaseModel):
    name: str
    children: list["Tree"] = []


class Colour(enum.Enum):
    RED = "red"


@dataclass
class Point:
    x: int


async def read(check, text):
    response = await get_response("?", model=ScriptedModel([text]), retry_strategy=Ladder(check))
    return response.result


async def test_each_remedy_buys_one_attempt_and_their_changes_accumulate():
    small, big = ScriptedModel(["a", "b", "c"], name="small"), ScriptedModel([GOOD], name="big")
    ladder = Ladder(
        Report,
        RaiseTemperature(0.7),
        SelfCorrect(),
        (SwitchModel(big), RaiseMaxTokens(900), RaiseEffort("high")),
    )
    response = await get_response("Report", model=small, retry_strategy=ladder)

    assert response.result == Report(title="Q3", pages=2)
    assert [call.temperature for call in small.calls] == [None, 0.7, 0.7]
    assert [len(call.messages) for call in small.calls] == [1, 1, 3]
    (last,) = big.calls
    assert (last.temperature, last.max_tokens, last.effort) == (0.7, 900, "high")
    assert last.messages[1] == AssistantMessage("b", internal=True)
    assert [a.model for a in response.attempts] == ["small", "small", "small", "big"]
    assert [a.accepted for a in response.attempts] == [False, False, False, True]
    assert response.usage.model_calls == 4
    assert response.usage.output_tokens == sum(a.usage.output_tokens for a in response.attempts)


async def test_a_raise_never_lowers_a_setting():
    model = ScriptedModel(["x", "1"])
    remedies = RaiseTemperature(0.2), RaiseMaxTokens(10), RaiseEffort("low")
    settings = {"temperature": 1.0, "max_tokens": 500, "effort": "high"}
    await get_response("?", model=model, retry_strategy=Ladder(int, remedies), **settings)
    assert {name: getattr(model.calls[1], name) for name in settings} == settings


async def test_self_correction_names_the_field_at_fault():
    model = ScriptedModel(['Sure: {"title": "Q3", "pages": "many"}', GOOD])
    await get_response("?", model=model, output_type=Report)
    correction = model.calls[1].messages[-1]
    assert correction.internal
    assert "pages: Input should be a valid integer" in correction.content


async def test_an_empty_reply_is_corrected_without_being_sent_back():
    model = ScriptedModel([" ", GOOD])
    await get_response("?", model=model, output_type=Report)
    assert [type(m).__name__ for m in model.calls[1].messages] == ["UserMessage", "UserMessage"]


async def test_out_of_remedies_it_raises_with_all_that_was_paid_for():
    with pytest.raises(RetriesExhausted, match="3 attempts") as raised:
        await get_response("?", model=ScriptedModel(["a", "b", "c"]), output_type=Report)
    assert isinstance(raised.value, ValueError)
    assert [attempt.text for attempt in raised.value.attempts] == ["a", "b", "c"]
    assert raised.value.usage.model_calls == 3


async def test_a_truncated_reply_is_rejected_even_if_it_passes_the_check():
    cut = Reply(message=AssistantMessage("12"), finish_reason="length")
    model = ScriptedModel([cut, "123"])
    response = await get_response("?", model=model, retry_strategy=Ladder(int, RaiseMaxTokens(99)))
    assert response.result == 123


@pytest.mark.parametrize(
    "text",
    [
        GOOD,
        f"\ufeff {GOOD}\r\n",
        f"```json\n{GOOD}\n```",
        f"Here:\r\n```\r\n{GOOD}\r\n```\r\nDone.",
        f"```json\n{GOOD}",
        f"As [1] says, use {{braces}} or [brackets: {GOOD} - that's all :-}}",
        f'The shape is {{"title": "a longer example", "pages": "a number"}}, so: {GOOD}',
        f'It starts {{"title": ... like so: {GOOD}',
        f'A 5" disk \ud83d holds {GOOD}',
    ],
)
async def test_json_is_found_among_prose(text):
    assert await read(Report, text) == Report(title="Q3", pages=2)


async def test_brackets_and_fences_inside_strings_are_text():
    title = 'a } " ```json {"title": "inner", "pages": 9}``` ['
    body = json.dumps({"title": title, "pages": 1})
    assert (await read(Report, f"```json\n{body}\n```")).title == title


@pytest.mark.parametrize(
    ("check", "text"),
    [
        (Tree, '{"name": 5, "children": [{"name": "leaf"}]}'),
        (Tree, 'So {"name": "root", "children": [{"name": "leaf"}],}'),
        (Tree, 'So {"name": "root", "children": [{"name": "leaf"}'),
        (Tree, 'So {name: "root", children: [{"name": "leaf"}]}'),
        (list[int], 'Here: {"rows": [1, 2], "more": [3]}'),
        (list[int], 'Here: {"code": "```[1]```"}'),
    ],
)
async def test_a_fragment_of_a_wrong_answer_is_not_an_answer(check, text):
    with pytest.raises(RetriesExhausted):
        await read(check, text)


@pytest.mark.parametrize("piece", ["[", '{"a":', '["', "```", "[1] ", '{"\\', "{ "])
async def test_a_megabyte_of_noise_is_rejected(piece):
    with pytest.raises(RetriesExhausted) as raised:
        await read(Report, piece * (1_000_000 // len(piece)))
    assert len(str(raised.value)) < 3_000


@pytest.mark.parametrize(
    ("check", "text", "result"),
    [
        (int, " 0\n", 0),
        (bool, "false", False),
        (list[int], "As [1] shows: [4, 5, 6]", [4, 5, 6]),
        (list[int], "[]", []),
        (Report | None, "null", None),
        (Literal["yes", "no"], "no", "no"),
        (Colour, "red", Colour.RED),
        (datetime.date, "2030-01-02", datetime.date(2030, 1, 2)),
        (Point, '{"x": 1}', Point(1)),
        (str, "plain {text", "plain {text"),
        (json.loads, '{"a": 1}', {"a": 1}),
        (lambda text: None, "anything", None),
    ],
)
async def test_a_check_gives_its_result_even_a_falsy_one(check, text, result):
    assert await read(check, text) == result


async def test_checks_and_remedies_may_be_async():
    async def check(text):
        return int(text)

    async def hint(call_args, model_output, error):
        return call_args.replace(instructions=f"{model_output}: {type(error).__name__}")

    model = ScriptedModel(["seven", "7"])
    assert (await get_response("?", model=model, retry_strategy=Ladder(check, hint))).result == 7
    assert model.calls[1].instructions == "seven: ValueError"


async def test_a_bug_in_a_check_propagates():
    with pytest.raises(KeyError):
        await read(lambda text: {}[text], "x")


async def test_a_ladder_over_a_type_supplies_the_schema_unless_one_is_given():
    model = ScriptedModel(lambda call_args: GOOD)
    await get_response("?", model=model, retry_strategy=Ladder(Report))
    await get_response("?", model=model, retry_strategy=Ladder(Report), output_type=Point)
    await get_response("?", model=model, retry_strategy=Ladder(json.loads))
    assert [c.output_schema and c.output_schema["title"] for c in model.calls] == [
        "Report",
        "Point",
        None,
    ]


def looks_right(text) -> bool:
    return True


@pytest.mark.parametrize(
    ("mistake", "fix"),
    [
        (lambda: Ladder(looks_right), "raise ValueError to reject"),
        (lambda: Ladder(Report, SelfCorrect), r"SelfCorrect\(\)"),
        (lambda: Ladder(SelfCorrect()), "check first"),
        (lambda: Ladder(RaiseTemperature(1)), "check first"),
        (lambda: Ladder(Report, "retry"), "not a remedy"),
        (lambda: Ladder(ScriptedModel), "cannot be an output type"),
        (lambda: RaiseTemperature(-1), "0 or more"),
        (lambda: RaiseEffort("huge"), "one of"),
        (lambda: Agent("openai:x", retry_strategy=Report), r"Ladder\(check"),
        (lambda: Agent("openai:x", retry_strategy=Ladder(int, SwitchModel("opnai:y"))), "openai:y"),
    ],
)
def test_a_mistake_is_refused_at_once_with_its_fix(mistake, fix):
    with pytest.raises((TypeError, ValueError), match=fix):
        mistake()


async def test_a_remedy_that_forgets_to_return_is_named():
    ladder = Ladder(int, lambda call_args, output, error: None)
    with pytest.raises(TypeError, match="Return call_args.replace"):
        await get_response("?", model=ScriptedModel(["x"]), retry_strategy=ladder)


@pytest.mark.parametrize(("first", "shown"), [("Paris.", True), ('{"town": "Paris"}', False)])
async def test_self_correction_shows_the_schema_to_a_model_that_wrote_no_json(first, shown):
    class Capital(BaseModel):
        city: str

    model = ScriptedModel([first, '{"city": "Paris"}'])
    await get_response("Where?", model=model, output_type=Capital)
    assert ('"required": ["city"]' in model.calls[1].messages[-1].content) is shown


class Count(BaseModel):
    n: int


@pytest.mark.parametrize(
    ("kind", "reply"),
    [
        (list[int], "I found no orders in the export [2]."),
        (list[int], "Use int[] and read row[0]."),
        (list[Count], "I still need to:\n- [ ] look them up"),
        (list[Count], 'It was [] before. Now: [{"n": "many"}]'),
        (Count, 'Format: {"n": 0}\n```json\n{"n": "many"}\n```'),
    ],
)
async def test_punctuation_or_an_example_is_not_taken_for_the_answer(kind, reply):
    with pytest.raises(RetriesExhausted):
        await get_response("?", model=ScriptedModel([reply]), retry_strategy=Ladder(kind))


@pytest.mark.parametrize(
    ("kind", "reply", "result"),
    [
        (list[int], "The ids: [2]", [2]),
        (list[int], "Here\n[2]\nas asked [1].", [2]),
        (list[int], "There are none, so [] it is.", []),
        (Count, 'In the form {"n": "<a whole number>"}, it is {"n": 4}', Count(n=4)),
    ],
)
async def test_a_short_answer_is_still_found(kind, reply, result):
    response = await get_response("?", model=ScriptedModel([reply]), retry_strategy=Ladder(kind))
    assert response.result == result


async def test_raising_max_tokens_never_goes_below_the_providers_default():
    cut = Reply(message=AssistantMessage("["), usage=Usage(output_tokens=16_384))
    model = ScriptedModel([cut, "7"])
    await get_response("?", model=model, retry_strategy=Ladder(int, RaiseMaxTokens(8000)))
    assert model.calls[1].max_tokens is None
