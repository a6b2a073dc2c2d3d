"""start, follow, send, cancel and rewind. A second built-in store stands for another worker."""

import asyncio

import pytest
from pydantic import BaseModel

from agentloop import (
    Agent,
    AgentLoopError,
    AssistantMessage,
    CannotResume,
    Context,
    ConversationBusy,
    Discarded,
    Ladder,
    Limits,
    ModelError,
    Reply,
    RunInterrupted,
    SelfCorrect,
    TextDelta,
    UnfixableError,
    UserMessage,
    tool,
)
from agentloop.fastapi import transcript, wait_for_runs
from agentloop.stores import SQLiteStore
from agentloop.testing import ScriptedModel
from tests.loop.scripts import call, error_types, forever, playing
from tests.stores.conftest import file, schema, server  # noqa: F401


class TwoMethods:
    """A custom store, as written for the first release."""

    def __init__(self, store):
        self.read, self.lease = store.read, store.lease


@pytest.fixture(params=["memory", "custom", "file", "schema"])
async def open_pair(request):
    """Gives two objects for one conversation: as far apart as the kind of store allows."""
    if request.param == "memory":
        yield lambda agent: [agent.conversation()] * 2
    else:
        custom = request.param == "custom"
        place = request.getfixturevalue("file" if custom else request.param)
        async with place.open() as one, place.open() as other:
            stores = [TwoMethods(one)] * 2 if custom else [one, other]
            yield lambda agent: [agent.conversation(id="c", store=store) for store in stores]
            await wait_for_runs(0)
    assert not [task for task in asyncio.all_tasks() if task.get_name().startswith("agentloop")]


class Puppet:
    """A model that streams what the test feeds it. A Reply or an exception ends the call."""

    name = "puppet"

    def __init__(self):
        self.feed, self.calls = asyncio.Queue(), []

    def say(self, *items):
        for item in items:
            self.feed.put_nowait(item)

    async def generate(self, call_args, on_event=None):
        self.calls.append(call_args)
        text = ""
        while isinstance(item := await self.feed.get(), str):
            text += item
            await (on_event(TextDelta(item)) if on_event else asyncio.sleep(0))
        if isinstance(item, Exception):
            raise item
        return Reply(message=AssistantMessage(text, tool_calls=item))


def text_of(events):
    text = attempt = ""
    for event in events:
        if event.type == "step_started":
            text, attempt = text + attempt, ""
        attempt = "" if isinstance(event, Discarded) else attempt + getattr(event, "text", "")
    return text + attempt


async def read(stream, until=None):
    """The events, as far as the first that makes the text end with `until`, and their cursor."""
    events = []
    async with stream:
        async for event in stream:
            events.append(event)
            if until and text_of(events).endswith(until):
                break
    return events, stream.cursor


async def finish(conversation):
    return (await read(conversation.follow()))[0][-1].result


async def test_a_started_run_is_followed_while_it_streams_and_afterwards(open_pair):
    async def which_run(context: Context):
        return context.run_id

    here, there = open_pair(Agent(model := Puppet(), tools=[which_run]))
    run_id = await here.start("Go")
    await there.load()
    assert there.messages == (UserMessage("Go"),)
    model.say("Let me ", "look. ")
    first, cursor = await read(there.follow(), until="look. ")
    model.say("Now. ", [call("which_run")], "It is ", "done.", [])
    rest, cursor = await read(there.follow(after=cursor))
    late, _ = await read(there.follow())

    assert text_of(first + rest) == text_of(late) == "Let me look. Now. It is done."
    assert [event.type for event in late] == [
        *("step_started", "text_delta", "tool_started", "tool_finished"),
        *("step_started", "text_delta", "run_finished"),
    ]
    result = rest[-1].result
    assert (result.output, result.run_id, late[3].result.content) == ("It is done.", run_id, run_id)
    assert (result.messages, result.usage.model_calls) == (here.messages, 2)
    assert await read(there.follow(after=cursor)) == ([], cursor)


async def test_every_cursor_of_a_stream_gives_exactly_the_rest(open_pair):
    thinking = AssistantMessage("a b ", thinking="x y", tool_calls=[call("work"), call("missing")])
    here, there = open_pair(Agent(ScriptedModel([thinking, "c d"]), tools=[playing("ok")]))
    async with here.stream("Go") as stream:
        seen = [(event, stream.cursor) async for event in stream]
    events = [event for event, _ in seen]

    def calls(events):
        return sorted((event.type, event.call.id) for event in events if hasattr(event, "call"))

    for count, (_, cursor) in enumerate(seen, 1):
        both = events[:count] + (await read(there.follow(after=cursor)))[0]
        assert (text_of(both), calls(both)) == ("x ya b c d", calls(events))
        assert [event.type for event in both].count("run_finished") == 1


@pytest.mark.parametrize(
    "end", [[], ModelError(kind="server", retry_after=0)], ids=["rejected", "retried"]
)
async def test_a_follower_that_saw_an_attempt_is_told_to_discard_it(open_pair, end):
    here, there = open_pair(Agent(model := Puppet(), output_type=int))
    await here.start("Count")
    model.say("seven")
    first, cursor = await read(there.follow(), until="seven")
    async with there.follow(after=cursor) as attached:
        model.say(end, "777777", [])
        stayed = [event async for event in attached]
    returned, _ = await read(there.follow(after=cursor))
    assert text_of(first + stayed) == text_of(first + returned) == "777777"
    assert attached.result.output == 777777


class Order(BaseModel):
    id: int


@pytest.mark.parametrize(
    ("settings", "output"),
    [({"output_type": Order}, Order(id=7)), ({"retry_strategy": Ladder(lambda t: [len(t)])}, [9])],
)
async def test_a_follower_gets_the_output(open_pair, settings, output):
    here, there = open_pair(Agent(ScriptedModel(['{"id": 7}']), **settings))
    await here.start("Go")
    assert (await finish(there)).output == output


async def test_with_no_run_there_is_nothing_to_follow_steer_or_cancel(open_pair):
    here, there = open_pair(Agent(ScriptedModel(["Hi."])))
    for _ in range(2):
        assert (await there.send("Hello?"), await there.cancel()) == (False, False)
        if not here.messages:
            assert await read(there.follow()) == ([], "")
            await here.run("Hi")
    assert len((await finish(there)).messages) == 2


async def test_start_raises_as_run_would(open_pair):
    here, there = open_pair(Agent(Puppet()))
    with pytest.raises(CannotResume, match="nothing to resume"):
        await here.start()
    await here.start("Go")
    for attempt in there.start("Again"), there.run("Again"), there.rewind(0):
        with pytest.raises(ConversationBusy):
            await attempt
    assert await there.cancel()


async def test_a_started_runs_exception_reaches_its_followers(open_pair):
    script = [ModelError("bad key", kind="auth"), KeyError("postgres://a:hunter2@db/x"), "Hi."]
    here, there = open_pair(Agent(ScriptedModel(script)))
    await here.start("Go")
    with pytest.raises(ModelError, match="bad key") as raised:
        await read(there.follow())
    assert raised.value.kind == "auth"
    await here.start()
    with pytest.raises(AgentLoopError, match="KeyError") as raised:
        await read(there.follow())
    assert "hunter2" not in str(raised.value)
    await there.load()
    assert transcript(there)[-1]["stop_reason"] == "failed"
    await here.start()
    assert (await finish(there)).output == "Hi."


async def test_a_message_arrives_after_the_open_steps_results(open_pair):
    async def work():
        assert await there.send("One.") and await there.send("Two.")

    model = ScriptedModel([call("work"), "Done."])
    here, there = open_pair(Agent(model, tools=[work]))
    result = await here.run("Go")
    assert error_types(result) == [None]
    assert model.calls[1].messages[3:] == (UserMessage("One."), UserMessage("Two."))


async def test_a_run_goes_on_if_a_message_waits_when_the_model_answers(open_pair):
    async def answer(args):
        assert await there.send("And in words?")
        return "7"

    model = ScriptedModel([answer, "seven", "8"])
    here, there = open_pair(Agent(model, retry_strategy=Ladder(int, SelfCorrect())))
    result = await here.run("Count")
    assert (result.output, [a.accepted for a in result.attempts]) == (8, [True, False, True])
    assert model.calls[1].messages[1:] == (AssistantMessage("7"), UserMessage("And in words?"))


@pytest.mark.parametrize("prompt", [None, "Hello again."])
async def test_the_next_run_gets_a_message_that_a_stopped_run_did_not(open_pair, prompt):
    async def work():
        await there.send("Hurry.")
        raise UnfixableError

    here, there = open_pair(Agent(ScriptedModel([call("work"), "Done.", "Done."]), tools=[work]))
    assert (await here.run("Go")).stop_reason == "unfixable_error"
    await there.start(prompt)
    said = [message.content for message in (await finish(here)).messages[3:-1]]
    assert said == ["Hurry.", prompt][: 2 if prompt else 1]
    assert (await here.run("Bye")).messages.count(UserMessage("Hurry.")) == 1


async def test_a_sent_message_is_listed_as_waiting_until_it_is_in_the_history(open_pair):
    here, there = open_pair(Agent(model := Puppet()))
    assert await there.waiting_messages() == ()
    await here.start("Go")
    model.say("So")
    await read(there.follow(), until="So")
    sent = UserMessage("One\nmore"), UserMessage("Two")
    assert all([await there.send(message) for message in sent])
    assert await there.waiting_messages() == sent and there.messages == (UserMessage("Go"),)
    await there.cancel()
    await finish(there)
    assert await there.waiting_messages() == sent

    model.say("Done.", [])
    await here.resume()
    assert await there.waiting_messages() == ()
    assert [message for message in there.messages if message in sent] == list(sent)


async def test_a_repeated_approval_reports_the_same_failure_as_the_first(open_pair):
    pay = tool(playing(ConnectionResetError()), idempotent=False, needs_approval=True)
    here, there = open_pair(Agent(ScriptedModel([call("work")]), tools=[pay]))
    [held] = (await here.run("Go")).pending
    first = await here.resume(approvals={held.id: True})
    shown = transcript(here)
    await there.start(approvals={held.id: True})
    assert (await finish(there)).error == first.error
    await there.load()
    assert transcript(there) == shown


async def test_too_many_waiting_messages_are_refused_and_the_rest_are_kept(open_pair):
    here, there = open_pair(Agent(model := Puppet()))
    await here.start("Go")
    model.say("So")
    await read(there.follow(), until="So")
    assert all([await there.send(f"{n}\n\0\ud800") for n in range(32)])
    with pytest.raises(ConversationBusy, match="at most 32"):
        await there.send("One more.")
    model.say([], "Done.", [])
    sent = [message.content for message in (await finish(there)).messages[2:-1]]
    assert sent == [f"{n}\n\0\ud800" for n in range(32)]


@pytest.mark.parametrize("streamed", [True, False])
async def test_cancel_keeps_the_streamed_text_and_frees_the_conversation(open_pair, streamed):
    here, there = open_pair(Agent(model := Puppet()))
    model.say("Once upon")
    if streamed:
        async with here.stream("Tell") as stream:
            await anext(stream), await anext(stream)
            assert await there.cancel()
            assert [event.type async for event in stream] == ["run_finished"]
    else:
        await here.start("Tell")
        await read(there.follow(), until="upon")
        assert await there.cancel()
    events, _ = await read(there.follow())
    result = events[-1].result
    assert (result.stop_reason, result.text, text_of(events)) == ("cancelled", *["Once upon"] * 2)
    assert result.messages[-1].cut_short
    await there.load()
    shown = {"role": "assistant", "content": "Once upon", "cut_off": True}
    assert transcript(there)[-1].items() >= {**shown, "stop_reason": "cancelled"}.items()
    model.say("The end.", [])
    assert (await there.resume()).output == "The end."
    assert transcript(there)[-2]["cut_off"]


async def test_cancel_reaches_a_stream_that_has_only_just_been_entered(open_pair):
    here, _ = open_pair(Agent(Puppet()))
    async with here.stream("Go") as stream:
        assert await here.cancel()
        assert [event async for event in stream][-1].result.stop_reason == "cancelled"


async def test_cancel_lets_a_payment_finish_and_its_unknown_outcome_is_reported(open_pair):
    @tool(idempotent=False)
    async def pay():
        reached.set()
        await interrupted.wait()
        raise TimeoutError

    async def wait():
        try:
            await forever()
        finally:
            interrupted.set()

    reached, interrupted = asyncio.Event(), asyncio.Event()
    here, there = open_pair(Agent(ScriptedModel([[call("wait"), call("pay")]]), tools=[pay, wait]))
    await here.start("Pay")
    await reached.wait()
    await asyncio.sleep(0.05)
    assert await there.cancel()
    result = await finish(there)
    assert (result.stop_reason, error_types(result)[1]) == ("cancelled", "TimeoutError")
    assert result.error.tool == "pay"
    assert "may have taken effect" in result.error.message
    assert (await there.resume()).stop_reason == "unfixable_error"


async def test_an_approval_is_started_and_followed(open_pair):
    pay = tool(playing("paid"), needs_approval=True)
    here, there = open_pair(Agent(ScriptedModel([call("work"), "Done."]), tools=[pay]))
    await here.start("Pay")
    waiting, cursor = await read(there.follow())
    [pending] = waiting[-1].result.pending
    await there.start(approvals={pending.id: True})
    events, _ = await read(here.follow(after=cursor))
    kinds = ["tool_started", "tool_finished", "step_started", "text_delta", "run_finished"]
    assert ([event.type for event in events], events[-1].result.output) == (kinds, "Done.")


async def test_a_run_that_shutdown_interrupts_is_resumed_under_its_id(open_pair):
    here, there = open_pair(Agent(model := Puppet()))
    run_id = await here.start("Go", limits=Limits(steps=5))
    model.say("Half a")
    first, cursor = await read(there.follow(), until="Half a")
    await wait_for_runs(timeout=0)
    with pytest.raises(RunInterrupted, match=r"start\(\)"):
        await read(there.follow(after=cursor))
    model.say("A whole answer.", [])
    assert await there.start() == run_id
    assert text_of(first + (await read(here.follow(after=cursor)))[0]) == "A whole answer."


async def test_a_stalled_follower_does_not_hold_the_run(open_pair):
    steps = [["word " * 200, call("work", job=n)] for n in range(3)]
    here, there = open_pair(Agent(ScriptedModel([*steps, "Done."]), tools=[playing("ok")]))
    await here.start("Go")
    async with there.follow() as stalled:
        await wait_for_runs()
        assert text_of([event async for event in stalled]) == "word " * 600 + "Done."


async def test_rewind_drops_messages_and_keeps_the_usage(open_pair):
    here, there = open_pair(Agent(model := ScriptedModel(["1", "2", "3"])))
    await here.run("One")
    await here.run("Two")
    _, cursor = await read(there.follow())
    for index in 1, -2, 4:
        with pytest.raises(CannotResume, match="not one of the user's messages"):
            await there.rewind(index)
    await there.rewind(2)
    with pytest.raises(CannotResume, match="rewound"):
        await read(here.follow(after=cursor))
    assert (await here.run("Three")).messages[:-1] == model.calls[2].messages
    assert [getattr(m, "content", None) for m in here.messages] == ["One", None, "Three", None]
    assert here.usage.model_calls == 3


async def test_rewind_withdraws_what_was_pending(open_pair):
    pay = tool(playing("paid"), needs_approval=True)
    here, there = open_pair(Agent(ScriptedModel([call("work"), "Hi."]), tools=[pay]))
    [pending] = (await here.run("Pay")).pending
    await there.rewind(0)
    await here.run("Hello")
    with pytest.raises(CannotResume):
        await there.resume(approvals={pending.id: True})


async def test_a_malformed_or_foreign_cursor_is_refused(open_pair):
    agent = Agent(ScriptedModel(lambda args: "Hi."))
    here, there = open_pair(agent)
    await here.run("Hi")
    _, own = await read(there.follow())
    _, foreign = await read(agent.stream("Hi"))
    for cursor in "7", own[:-2], own + "AAAA", "é" * 40, "A" * 10**6:
        with pytest.raises(CannotResume, match="not a cursor"):
            await read(there.follow(after=cursor))
    with pytest.raises(CannotResume, match="not from a run of this conversation"):
        await read(there.follow(after=foreign))


async def test_another_tenant_reaches_nothing():
    async with SQLiteStore(":memory:") as store:
        agent = Agent(model := Puppet())
        own, other = (agent.conversation(id="c", store=store.for_tenant(name)) for name in "ab")
        await own.start("Secret")
        model.say("Hush")
        _, cursor = await read(own.follow(), until="Hush")
        assert (await other.send("Hi"), await other.cancel()) == (False, False)
        assert (await read(other.follow()))[0] == await store.for_tenant("b").overview() == []
        with pytest.raises(CannotResume, match="not from a run"):
            await read(other.follow(after=cursor))
        assert await own.cancel()
