import asyncio
import gc
import io
import itertools
import os
import sys

import PIL.Image
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from agentloop import (
    Agent,
    AssistantMessage,
    CallArgs,
    Image,
    Limits,
    ModelError,
    ToolCall,
    UserMessage,
    clip_results,
    dump_messages,
    keep_last_images,
    load_messages,
    summarize_history,
    trim_history,
)
from agentloop.testing import ScriptedModel
from tests.loop.scripts import call, results
from tests.providers.histories import histories
from tests.providers.history_rules import RULES
from tests.providers.wire import LOOKUP, encoded


def picture(width, height, kind="PNG", **options):
    file = io.BytesIO()
    noise = PIL.Image.frombytes("RGB", (width, height), os.urandom(width * height * 3))
    noise.save(file, kind, **options)
    return Image(file.getvalue())


def worker(steps, prepare, result=lambda page: f"page {page}: " + "word " * 100, window=None):
    """An agent that reads one page a step. With `window`, it refuses a longer request."""
    pages = itertools.count()

    def reply(args):
        if window and size_of(args) > window:
            raise ModelError("Too long.", kind="context_overflow")
        return call("read", page=page) if (page := next(pages)) < steps else "Done."

    async def read(page: int):
        return result(page)

    model = ScriptedModel(reply, cost=0)
    return Agent(model, tools=[read], prepare=prepare, limits=Limits(steps=None))


def size_of(args):
    texts = [m.content for m in args.messages if isinstance(m, UserMessage)]
    return sum(len(text.encode()) for text in texts + [r.content for r in results(args)]) // 4


def images_in(args):
    return [part for r in results(args) for part in r.content if isinstance(part, Image)]


def prefix_changes(model):
    pairs = itertools.pairwise(args.messages for args in model.calls)
    return sum(after[: len(before)] != before for before, after in pairs)


def note_taker():
    return ScriptedModel(lambda args: "Pages were read.", cost=1)


@settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(histories(), st.integers(1, 400), st.integers(0, 2), st.permutations(range(4)))
def test_every_compaction_of_a_valid_history_is_valid_for_every_api(history, size, count, order):
    prepares = [
        keep_last_images(count),
        clip_results(size // 20 + 1),
        trim_history(size),
        summarize_history(size, model=note_taker()),
    ]
    prompts = [m for m in history if isinstance(m, UserMessage) and not m.internal]

    async def check(*chosen):
        args = CallArgs(model="unused:m", messages=history)
        for prepare in chosen:
            args = await made if asyncio.iscoroutine(made := prepare(args)) else made
        assert all(task in args.messages for task in prompts[:1] + prompts[-1:])
        load_messages(dump_messages(args.messages))
        for api, rules in RULES.items():
            rules(await encoded(api, messages=args.messages, tools=[LOOKUP]))

    async def check_all():
        for prepare in prepares:
            await check(prepare)
        await check(*(prepares[at] for at in order))

    asyncio.run(check_all())


@pytest.mark.parametrize("summarised", [False, True])
async def test_one_long_run_stays_in_budget_and_seldom_changes_its_prefix(summarised):
    notes = note_taker()
    prepare = summarize_history(8000, model=notes) if summarised else trim_history(8000)
    agent = worker(300, prepare)
    result = await agent.run("The task.")

    assert len(result.messages) == 602
    assert 4000 < max(map(size_of, agent.model.calls)) <= 8000
    assert {args.messages[0].content for args in agent.model.calls} == {"The task."}
    assert results(agent.model.calls[-1])[-1] == results(result)[-1]
    assert 10 <= prefix_changes(agent.model) <= 20
    assert len(notes.calls) == (prefix_changes(agent.model) if summarised else 0)
    assert (result.usage.cost, result.usage.model_calls) == (
        len(notes.calls),
        301 + len(notes.calls),
    )


async def test_the_latest_prompt_is_kept_with_the_first():
    agent = worker(50, trim_history(2000))
    earlier = [
        UserMessage("First."),
        AssistantMessage("a"),
        UserMessage("Old."),
        AssistantMessage("b"),
    ]
    await agent.run("Now.", earlier)
    sent = [m for m in agent.model.calls[-1].messages if isinstance(m, UserMessage)]
    assert [m.content for m in sent if not m.internal] == ["First.", "Now."]


@pytest.mark.parametrize("text", ["word " * 20_000, "語" * 50_000], ids=["ascii", "cjk"])
@pytest.mark.parametrize("summarised", [False, True])
async def test_a_result_larger_than_the_budget_is_clipped_to_fit(text, summarised):
    notes = note_taker()
    prepare = summarize_history(3000, model=notes) if summarised else trim_history(3000)
    agent = worker(3, prepare, lambda page: text)
    assert results(await agent.run("Go"))[0].content == text
    assert all(size_of(args) <= 3000 for args in agent.model.calls + notes.calls)
    assert "Clipped" in results(agent.model.calls[-1])[-1].content


async def test_a_long_history_is_summarised_in_portions_that_miss_nothing():
    history = (await worker(100, ()).run("Go")).messages
    notes = note_taker()
    agent = worker(0, summarize_history(3000, model=notes))
    await agent.run("And?", history)
    assert len(notes.calls) > 3
    assert max(map(size_of, notes.calls)) <= 3000
    assert "Pages were read." in notes.calls[1].messages[0].content
    seen = "".join(dump_messages(args.messages) for args in notes.calls + agent.model.calls)
    assert [page for page in range(100) if f"page {page}:" not in seen] == []


async def test_a_reopened_conversation_finds_its_summary_and_another_does_not():
    notes = note_taker()
    agent = worker(20, summarize_history(3000, model=notes))
    history = load_messages(dump_messages((await agent.run("Go")).messages))
    made = len(notes.calls)
    await agent.run("And?", history)
    assert len(notes.calls) == made > 0
    assert "Pages were read." in agent.model.calls[-1].messages[1].content
    await agent.run("And?", [UserMessage("Another task"), *history[1:]])
    assert len(notes.calls) > made


@pytest.mark.parametrize("failure", [ModelError(kind="quota"), ""])
async def test_a_summary_that_fails_is_made_good_by_the_next(failure):
    notes = ScriptedModel(itertools.chain([failure], itertools.repeat("Pages were read.")))
    agent = worker(40, summarize_history(3000, model=notes))
    assert (await agent.run("Go")).output == "Done."
    assert max(map(size_of, agent.model.calls)) <= 3000
    assert "page 0:" in notes.calls[1].messages[0].content
    assert len(notes.calls) < 10


@pytest.mark.parametrize("summarised", [False, True])
async def test_after_an_overflow_the_budget_shrinks_and_stays_so(summarised):
    prepare = summarize_history(10**6, model=note_taker()) if summarised else trim_history(10**6)
    agent = worker(100, prepare, window=3000)
    assert (await agent.run("Go")).output == "Done."
    assert len(agent.model.calls) == 102


@pytest.mark.parametrize("prepare", [(), trim_history(10**6)])
async def test_an_overflow_that_cannot_be_mended_says_what_to_add(prepare):
    agent = worker(1, prepare, window=10)
    with pytest.raises(ModelError, match=r"prepare=trim_history"):
        await agent.run("word " * 100)
    assert len(agent.model.calls) == 1


async def test_an_overflow_is_tried_once_more_and_no_more():
    def refuse(args):
        raise ModelError(kind="context_overflow")

    history, model = (await worker(20, ()).run("Go")).messages, ScriptedModel(refuse)
    with pytest.raises(ModelError):
        await Agent(model, prepare=trim_history(10**6)).run("And?", history)
    first, second = map(size_of, model.calls)
    assert second <= first / 2


@pytest.mark.parametrize(("batch", "most", "changes"), [(None, 5, 9), (1, 3, 27), (10, 12, 2)])
async def test_only_the_last_screenshots_are_sent(batch, most, changes):
    shots, mock_up = [picture(8, 8) for _ in range(30)], picture(8, 8)
    agent = worker(30, keep_last_images(3, batch=batch), lambda page: ["Screen", shots[page]])
    result = await agent.run(["Match this", mock_up])
    for step, args in enumerate(agent.model.calls):
        assert images_in(args)[-3:] == shots[:step][-3:]
        assert mock_up in args.messages[0].content
    assert max(len(images_in(args)) for args in agent.model.calls) == most
    assert (prefix_changes(agent.model), images_in(result)) == (changes, shots)


async def test_clipping_leaves_the_history_whole_and_the_prefix_alone():
    agent = worker(3, clip_results(100))
    assert all(len(r.content) > 500 for r in results(await agent.run("Go")))
    assert all(len(r.content) < 200 for r in results(agent.model.calls[-1]))
    assert prefix_changes(agent.model) == 0


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("PNG", {}),
        ("GIF", {}),
        ("JPEG", {"progressive": True}),
        ("WEBP", {"method": 0}),
        ("WEBP", {"lossless": True, "method": 0}),
        ("WEBP", {"method": 0, "xmp": b"extended"}),
    ],
)
async def test_an_image_counts_by_its_area(kind, options):
    shot = picture(750, 500, kind, **options)  # 500 tokens, and hundreds of kilobytes
    agent = worker(12, trim_history(5600), lambda page: shot)
    await agent.run("Go")
    assert max(len(images_in(args)) for args in agent.model.calls) == 10


@pytest.mark.parametrize("make", [keep_last_images, clip_results, trim_history, summarize_history])
@pytest.mark.parametrize("size", [-1, 0.5, "8k", True])
def test_a_bad_size_is_refused(make, size):
    with pytest.raises(ValueError, match="whole number"):
        make(size)


async def test_summaries_stop_at_the_runs_cost_limit():
    history, notes = (await worker(200, ()).run("Go")).messages, note_taker()
    agent = worker(0, summarize_history(3000, model=notes))
    result = await agent.run("And?", history, limits=Limits(cost=2))
    assert (result.output, len(notes.calls)) == ("Done.", 2)


@pytest.mark.parametrize(
    "prepare",
    [keep_last_images(3), clip_results(50), trim_history(10**6), summarize_history(10**6)],
)
async def test_a_late_step_makes_no_more_calls_to_prepare_than_an_early_one(prepare):
    calls = []

    async def counted(args):
        seen = []
        sys.setprofile(lambda frame, event, _: seen.append(event))
        try:
            request = prepare(args)
            return request if isinstance(request, CallArgs) else await request
        finally:
            sys.setprofile(None)
            calls.append(seen.count("call"))

    async def look(page: int):
        return ["x" * 100, Image(b"GIF8\1\0\1\0")]

    script = [*(ToolCall(name="look", arguments={"page": page}) for page in range(45)), "Done."]
    await Agent(ScriptedModel(script), tools=[look], prepare=counted).run("Go")
    assert 0 < max(calls[-6:]) <= max(calls[6:12]) + 10  # a collection may run callbacks


@pytest.mark.parametrize("make", [keep_last_images, clip_results, trim_history])
async def test_a_prepare_function_made_at_each_step_does_not_pile_up_copies_of_the_history(make):
    sizes = itertools.count(10**6)
    history = [UserMessage("Hi"), AssistantMessage("Hello")] * 500
    model = ScriptedModel([*(call("read", page=page) for page in range(30)), "Done."])

    async def read(page: int):
        return page

    agent = Agent(model, tools=[read], prepare=lambda args: make(next(sizes))(args))
    conversation = agent.conversation(history)
    assert (await conversation.run("Go")).output == "Done."
    model.calls.clear()
    gc.collect()
    copies = [each for each in gc.get_referrers(history[0]) if type(each) is tuple]
    assert 0 < len(copies) < 10
