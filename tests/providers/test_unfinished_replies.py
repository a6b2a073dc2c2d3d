"""A reply that is cancelled or cut off still counts its tokens."""

import asyncio
import socket

import pytest

from agentloop import (
    Agent,
    Client,
    Limits,
    ModelError,
    Provider,
    StopReason,
    TextDelta,
    Usage,
    get_response,
)
from agentloop.stores import SQLiteStore
from agentloop.testing import ScriptedModel
from tests.providers.server import CUT, HANG, as_events, as_json
from tests.providers.wire import APIS, chunk, completion, error_reply, text_events, text_reply

PROMPT, WORDS = "p" * 3000, "w" * 300
PRICES = {"m": {"input": 1e6, "output": 2e6}}


def begun(api, ending):
    events = text_events(api, WORDS)[: -3 if api == "anthropic" else -1]
    for event in events:
        event.get("usageMetadata", {}).pop("candidatesTokenCount", None)
    return as_events(*events, ending)


def assert_counted(usage, api="openai-chat", times=1, output=100):
    reported = api in ("anthropic", "gemini")
    assert usage.input_tokens == pytest.approx((10 if reported else 1000) * times, rel=0.02)
    assert usage.output_tokens == output * times
    assert usage.cost == usage.input_tokens + 2 * usage.output_tokens


def metered(seen):
    async def meter(call_args, send):
        try:
            return await send(call_args)
        finally:
            seen.append(send.usage)

    return meter


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("how", ["task", "conversation", "listener"])
async def test_a_stopped_stream_is_counted_and_stored(server, tmp_path, api, how):
    server.replies = [begun(api, HANG)]
    seen = []
    agent = Agent("acme:m", client=server.client(api, prices=PRICES, around_request=metered(seen)))

    async def stop(event):
        if isinstance(event, TextDelta):
            if how == "listener":
                raise KeyError
            task.cancel() if how == "task" else await conversation.cancel()

    async with SQLiteStore(tmp_path / "db") as store:
        conversation = agent.conversation(store=store, id="c")
        task = asyncio.create_task(conversation.run(PROMPT, on_event=stop))
        await asyncio.gather(task, return_exceptions=True)
        reopened = agent.conversation(store=store, id="c")
        await reopened.load()
    assert_counted(conversation.usage, api)
    assert [reopened.usage] == seen == [conversation.usage]


async def test_a_time_limit_counts_the_request_that_was_waiting_for_its_reply(server, http):
    server.replies = [text_reply(), HANG]
    agent = Agent("acme:m", client=server.client(prices=PRICES, http=http))
    await agent.run("Warm up")
    result = await agent.run(PROMPT, limits=Limits(seconds=0.3))
    assert result.stop_reason is StopReason.TIME_LIMIT
    assert_counted(result.usage, output=0)


@pytest.mark.parametrize("api", APIS)
async def test_cut_streams_count_whether_they_are_retried_or_given_up(server, waits, api):
    server.replies = [begun(api, CUT)]
    client = server.client(api, prices=PRICES)
    with pytest.raises(ModelError) as raised:
        await get_response(PROMPT, model="acme:m", client=client)
    assert_counted(raised.value.usage, api, times=3)

    server.replies = [begun(api, CUT), text_reply(api)]
    usage = (await get_response(PROMPT, model="acme:m", client=client)).usage
    assert (usage.model_calls, usage.output_tokens) == (1, 102)


async def test_the_arguments_of_an_unfinished_call_count(server):
    call = {"index": 0, "function": {"name": "f", "arguments": "x" * 299}}
    server.replies = [as_events(chunk(tool_calls=[call]), CUT)]
    with pytest.raises(ModelError) as raised:
        await Agent("acme:m", client=server.client(prices=PRICES, max_attempts=1)).run(PROMPT)
    assert_counted(raised.value.usage)


async def test_a_cut_stream_counts_when_the_run_is_cancelled_during_the_retry(server):
    server.replies = [begun("openai-chat", CUT), error_reply("Slow down", 429)]
    server.replies[1].headers["retry-after"] = "30"
    conversation = Agent("acme:m", client=server.client(prices=PRICES)).conversation()
    await conversation.start(PROMPT)
    while len(server.requests) < 2:
        await asyncio.sleep(0.01)
    await asyncio.sleep(0.1)
    await conversation.cancel()
    async with conversation.follow() as events:
        [event async for event in events]
    assert_counted(events.result.usage)


@pytest.mark.parametrize(
    "reply", [error_reply("No"), error_reply("Busy", 503), as_events({"error": "Busy"}), CUT]
)
async def test_a_refused_request_counts_nothing(server, waits, reply):
    server.replies = [reply]
    with pytest.raises(ModelError) as raised:
        await Agent("acme:m", client=server.client()).run(PROMPT)
    assert raised.value.usage == Usage()


async def test_a_request_that_never_left_counts_nothing(built_in):
    with socket.create_server(("127.0.0.1", 0)) as silent:  # it never completes a TLS handshake
        url = f"https://127.0.0.1:{silent.getsockname()[1]}"
        providers = {"acme": Provider(api="openai-chat", base_url=url)}
        agent = Agent(
            "acme:m", client=Client(providers=providers, http=built_in, max_concurrency=1)
        )
        connecting, queued = await asyncio.gather(
            agent.run(PROMPT, limits=Limits(seconds=0.3)),
            agent.run(PROMPT, limits=Limits(seconds=0.1)),
        )
    assert connecting.usage == queued.usage == Usage()


async def test_a_cancelled_model_object_is_counted():
    model = ScriptedModel([WORDS], name="m", delay=0.05)

    def stop(event):
        if isinstance(event, TextDelta):
            raise KeyError

    conversation = Agent(model, client=Client(prices=PRICES)).conversation()
    with pytest.raises(KeyError):
        await conversation.run(PROMPT, on_event=stop)
    assert_counted(conversation.usage)


async def test_a_reply_counts_when_around_request_raises_after_it(server):
    async def refuse(call_args, send):
        await send(call_args)
        raise PermissionError

    server.replies = [text_reply()]
    client = server.client(prices=PRICES, around_request=refuse)
    conversation = Agent("acme:m", client=client).conversation()
    with pytest.raises(PermissionError):
        await conversation.run("Hi")
    assert conversation.usage == Usage(model_calls=1, input_tokens=10, output_tokens=2, cost=14)


async def test_a_model_that_states_its_own_cost_is_priced_by_its_latest_reply(server, waits):
    usage = {"prompt_tokens": 8, "completion_tokens": 2, "cost": 5}
    server.replies = [begun("openai-chat", CUT), as_json(completion(content="Hi", usage=usage))]
    agent = Agent("acme:m", client=server.client("openrouter"))
    result = await agent.run(PROMPT, limits=Limits(cost=1))
    assert result.usage.total_tokens > 1000
    assert result.usage.cost == result.usage.total_tokens / 2
