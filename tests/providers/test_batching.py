"""Under load, streams are read in batches. These tests lengthen a batch, and do not time one."""

import asyncio
import contextlib

import pytest
import uvloop

from agentloop import Agent, Client, Limits, TextDelta
from tests.providers.server import CUT, HANG, Server, as_events
from tests.providers.wire import ask, chunk, text_events, text_reply, visible_text

BATCHING = "agentloop._providers.transports.batching"
END = text_events("openai-chat")


@pytest.fixture
def endless_batches(monkeypatch):
    monkeypatch.setattr(f"{BATCHING}.BATCH_SECONDS", 3600)


@contextlib.asynccontextmanager
async def other_streams(count):
    """They have another client, because the load is the event loop's."""
    async with Server() as server, contextlib.AsyncExitStack() as stack:
        server.replies = [as_events(chunk(content="a"), HANG)]
        agent = Agent("acme:m", client=server.client())
        for _ in range(count):
            await next_text(await stack.enter_async_context(agent.stream("Hi")))
        yield


async def next_text(events):
    while not isinstance(event := await anext(events), TextDelta):
        pass
    return event.text


@contextlib.asynccontextmanager
async def after_first_token(server, *rest, **settings):
    """Yields a task that waits for the second token, once the server is free to send the rest."""
    go = asyncio.Event()
    opening = chunk(role="assistant"), 0.01, chunk(reasoning="Hm"), 0.01, chunk(content="first")
    server.replies = [as_events(*opening, go, *rest), text_reply()]
    async with Agent("acme:m", client=server.client(**settings)).stream("Hi") as events:
        assert await next_text(events) == "first"
        go.set()
        second = asyncio.create_task(next_text(events))
        yield second
        second.cancel()
        await asyncio.wait([second])


@pytest.mark.parametrize("secure", [False, True])
async def test_under_load_only_the_first_token_is_read_at_once(
    endless_batches, tls, new_http, secure
):
    async with (
        Server(tls if secure else None) as server,
        other_streams(7),
        after_first_token(server, chunk(content="second"), HANG, http=new_http()) as second,
    ):
        await asyncio.wait([second], timeout=0.2)
        assert not second.done()


@pytest.mark.parametrize(
    ("others", "settings"), [(0, {}), (6, {}), (7, {"batch_streams": False})], ids=str
)
async def test_with_few_streams_or_batching_off_nothing_waits(
    endless_batches, server, built_in, others, settings
):
    rest = chunk(content="second"), HANG
    async with (
        other_streams(others),
        after_first_token(server, *rest, http=built_in, **settings) as second,
    ):
        assert await second == "second"


async def test_streams_that_have_ended_are_no_longer_load(endless_batches, server):
    async with other_streams(8):
        pass
    async with after_first_token(server, chunk(content="second"), HANG) as second:
        assert await second == "second"


@pytest.mark.parametrize("rest", [[chunk(content="b" * 2**16)] * 2, [chunk(content="b"), CUT]])
async def test_a_full_batch_or_a_closed_connection_does_not_wait(
    endless_batches, server, http, rest
):
    async with other_streams(7), after_first_token(server, *rest, HANG, http=http) as second:
        assert (await second).startswith("b")


async def test_a_connection_is_not_held_up_when_it_is_reused(endless_batches, server, http):
    padded = chunk(content="b") | {"padding": "x" * 2**15}
    server.replies = [as_events(chunk(content="a"), 0.02, padded, *END), text_reply()]
    client = server.client(http=http)
    async with other_streams(7):
        assert (await ask(client, lambda event: None)).message.text == "ab"
        assert ((await ask(client)).message.text, server.connections) == ("Hello", 1)


@pytest.mark.parametrize("secure", [False, True])
async def test_every_chat_of_a_crowd_gets_its_own_text(tls, new_http, secure):
    def paced(request):
        name = request.body["messages"][0]["content"]
        tokens = [part for at in range(20) for part in (chunk(content=f"{name}{at} "), 0.01)]
        return as_events(*tokens, *END)

    async def chat(name):
        async with agent.stream(name) as events:
            text = visible_text([event async for event in events])
        assert text == "".join(f"{name}{at} " for at in range(20))

    async with Server(tls if secure else None) as server:
        server.replies = [paced]
        agent = Agent("acme:m", client=server.client(http=new_http(), max_attempts=1))
        for _ in range(2):
            await asyncio.gather(*map(chat, "abcdefghijkl"))
        assert server.connections == 12


@pytest.mark.parametrize("http", ["httpx", "aiohttp"])
@pytest.mark.parametrize(
    ("rest", "reason"), [(HANG, "time_limit"), (CUT, "completed")], ids=["stopped", "cut"]
)
def test_a_held_stream_can_be_stopped_or_cut_on_uvloop(endless_batches, http, rest, reason):
    async def run():
        async with Server() as server, other_streams(7):
            server.replies = [as_events(chunk(content="a"), 0.05, rest), as_events(*END)]
            agent = Agent("acme:m", client=server.client(http=http))
            return await agent.run("Hi", on_event=lambda event: None, limits=Limits(seconds=1.5))

    assert uvloop.run(run()).stop_reason == reason


def test_the_setting_must_be_true_or_false():
    with pytest.raises(TypeError, match="batch_streams must be True or False, not 60"):
        Client(batch_streams=60)
