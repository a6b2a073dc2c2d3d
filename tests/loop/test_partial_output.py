import asyncio
import copy
import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentloop import (
    Agent,
    AssistantMessage,
    Discarded,
    PartialOutput,
    Reply,
    TextDelta,
    ToolCall,
)
from agentloop.stores import SQLiteStore
from agentloop.testing import ScriptedModel

ANSWER = {"title": 'a "b" \\ é 😀 {[', "rows": [{"n": -1.5e-7, "ok": True}, None, [], 120]}


class Pieces:
    """Streams its text in pieces of one size. With a gate, it waits there halfway."""

    name = "pieces"

    def __init__(self, text, size=1, gate=None, finish_reason="stop"):
        self.text, self.size, self.gate, self.finish_reason = text, size, gate, finish_reason

    async def generate(self, call_args, on_event=None):
        for at in range(0, len(self.text), self.size):
            if self.gate and at >= len(self.text) // 2:
                await self.gate.wait()
            await on_event(TextDelta(self.text[at : at + self.size]))
        return Reply(message=AssistantMessage(self.text), finish_reason=self.finish_reason)


async def read(stream):
    async with stream as events:
        return [event async for event in events]


def values_in(events):
    return [event.value for event in events if isinstance(event, PartialOutput)]


async def values(text, size=1, **options):
    agent = Agent(Pieces(text, size, **options))
    return values_in(await read(agent.stream("?", partial_output=True)))


def is_start_of(part, whole):
    if isinstance(part, dict) and isinstance(whole, dict):
        return is_start_of([*map(list, part.items())], [*map(list, whole.items())])
    if isinstance(part, list) and isinstance(whole, list) and 0 < len(part) <= len(whole):
        last = len(part) - 1
        return part[:last] == whole[:last] and is_start_of(part[last], whole[last])
    if isinstance(part, str) and isinstance(whole, str):
        return whole.startswith(part)
    return part == whole or (part == [] and isinstance(whole, list))


async def test_a_small_answer_updates_at_each_change():
    assert await values('{"a": "hi", "n": [12, true]}') == [
        {},
        {"a": ""},
        {"a": "h"},
        {"a": "hi"},
        {"a": "hi", "n": []},
        {"a": "hi", "n": [12]},
        {"a": "hi", "n": [12, True]},
    ]


async def test_they_are_added_only_on_request_and_change_no_other_event():
    agent = Agent(Pieces('{"a": "hi"}'))
    plain = await read(agent.stream("?"))
    more = await read(agent.conversation().stream("?", partial_output=True))
    assert [e for e in more if e.type != "partial_output"][:-1] == plain[:-1]
    assert more[2].to_dict() == {"type": "partial_output", "value": {}}


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e300, 1e300) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=12,
)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(JSON, st.integers(1, 9), st.booleans(), st.sampled_from([None, 1]))
def test_each_value_extends_the_one_before_up_to_the_whole_answer(value, size, ascii, indent):
    seen = asyncio.run(values(json.dumps([value], ensure_ascii=ascii, indent=indent), size))
    assert seen[-1] == [value]
    assert all(is_start_of(a, b) and a != b for a, b in pairwise(seen))


@pytest.mark.parametrize("size", [1, 4, 1000])
@pytest.mark.parametrize(
    "around",
    [
        "\ufeff@",
        "```json\r\n@\r\n```",
        'As [1] and [a link](x) say, "use {braces}" [ ] or {}: @ See [2].',
        "An open [ bracket, and then @",
        '@ Another would be {"a": 1}.',
    ],
)
async def test_the_answer_is_found_among_other_text(around, size):
    seen = await values(around.replace("@", json.dumps(ANSWER)), size)
    assert seen[-1] == ANSWER
    assert all(is_start_of(value, ANSWER) for value in seen)


@pytest.mark.parametrize(
    ("text", "last"),
    [
        ('Like {"example": "a long one"}:\n```json\n{"a": 1}\n```', {"a": 1}),
        ('{"a": 1} and [1, 2, 3, 4, 5, 6, and so on]', {"a": 1}),
        ('"Hello," she said: {"a": 1}', {"a": 1}),
        (r'["\ud83d", "\ud83d\n"]', ["\ud83d", "\ud83d\n"]),
        ("42", 42),
        ("null", None),
        ("```\n[]\n```", []),
        ('"a [1, 2] b"', "a [1, 2] b"),
    ],
)
async def test_the_last_value_is_the_answer(text, last):
    assert (await values(text))[-1] == last


@pytest.mark.parametrize("text", ["No JSON [1] here.", "NaN", "[1e999]", f"[{'9' * 5000}]"])
async def test_text_with_no_json_gives_none(text):
    assert await values(text, 7) == []


async def test_deep_nesting_is_followed_to_its_limit():
    deep = "[" * 500 + "]" * 500
    assert json.dumps((await values(deep, 50))[-1]) == deep
    assert json.dumps((await values("[" * 100_000, 50))[-1]) == deep


async def test_values_share_nothing():
    kept = []
    async with Agent(Pieces(json.dumps(ANSWER))).stream("?", partial_output=True) as events:
        async for event in events:
            if isinstance(event, PartialOutput):
                kept.append(copy.deepcopy(event.value))
                for row in event.value.get("rows", [])[:1]:
                    row.clear()
    assert kept == await values(json.dumps(ANSWER))
    assert kept[-1] == ANSWER


@pytest.mark.parametrize("answer", [{"text": "word " * 20_000}, [{"n": n} for n in range(8000)]])
async def test_the_values_of_a_long_answer_add_up_to_a_multiple_of_its_size(answer):
    seen = await values(text := json.dumps(answer), 16)
    assert seen[-1] == answer
    assert sum(len(json.dumps(value)) for value in seen) < 30 * len(text)


async def test_a_long_answer_that_is_cut_off_is_given_to_its_end():
    agent = Agent(Pieces('["' + "a" * 9001, 16, finish_reason="length"))
    async with agent.stream("?", partial_output=True) as events:
        seen = [(event, events.cursor) async for event in events]
    (_, after_text), (partial, after_partial), (finished, _) = seen[-3:]
    assert (partial.value, finished.type) == (["a" * 9001], "run_finished")
    assert after_partial == after_text


async def test_a_discarded_attempt_or_a_new_step_starts_afresh():
    model = ScriptedModel([['{"plan": [', ToolCall(name="gone")], '{"a": "x"}', '{"a": 1}'])
    agent = Agent(model, output_type=dict[str, int])
    events = await read(agent.stream("?", partial_output=True))
    at = events.index(Discarded())
    assert values_in(events[:at])[-3:] == [{"plan": []}, {}, {"a": "x"}]
    assert values_in(events[at:]) == [{}, {"a": 1}]


async def test_a_follower_continues_from_a_cursor_in_the_middle_of_an_answer(tmp_path):
    gate, text = asyncio.Event(), json.dumps(ANSWER)
    async with SQLiteStore(tmp_path / "db") as store:
        agent = Agent(Pieces(text, gate=gate))
        await agent.conversation(id="c", store=store).start("?")
        follow = agent.conversation(id="c", store=store).follow
        async with follow(partial_output=True) as events:
            async for half in events:
                if isinstance(half, PartialOutput):
                    break
        async with follow(events.cursor, partial_output=True) as again:
            first = await anext(again)
            first = first if isinstance(first, PartialOutput) else await anext(again)
            assert is_start_of(half.value, first.value)
            gate.set()
            assert values_in([event async for event in again])[-1] == ANSWER
        later = await read(follow(events.cursor, partial_output=True))
        assert values_in(later) == [ANSWER]
        assert values_in(await read(follow(events.cursor))) == []


@pytest.mark.parametrize("text", ['{"a": 1}', "42"])
async def test_a_follower_gets_the_answer_after_any_cursor_but_the_last(text):
    conversation = Agent(Pieces(text)).conversation()
    async with conversation.stream("?", partial_output=True) as events:
        cursors = [events.cursor async for _ in events]
    for cursor in cursors[:-1]:
        rest = await read(conversation.follow(cursor, partial_output=True))
        assert (values_in(rest), rest[-1].type) == ([json.loads(text)], "run_finished")
