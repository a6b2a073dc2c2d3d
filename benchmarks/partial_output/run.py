"""Measures what partial output costs a reader, and how long it holds the event loop at a time."""

import asyncio
import json
import time

from agentloop import Agent, AssistantMessage, Reply, TextDelta
from agentloop.fastapi import RunResponse

DELTA_CHARS = 4
DELTAS_PER_READ = 256
"""How many deltas the model gives between waits, as from one read of a socket."""


def rows(size):
    return json.dumps([{"id": 100_000 + n, "name": "a lamp"} for n in range(size // 34)])


def one_string(size):
    return json.dumps({"text": "some words\n" * (size // 12)})


class Streaming:
    name = "streaming"

    def __init__(self, text):
        self.text = text

    async def generate(self, call_args, on_event=None):
        for count, at in enumerate(range(0, len(self.text), DELTA_CHARS)):
            await on_event(TextDelta(self.text[at : at + DELTA_CHARS]))
            if count % DELTAS_PER_READ == 0:
                await asyncio.sleep(0)
        return Reply(message=AssistantMessage(self.text))


async def iterate(stream):
    async with stream as events:
        return sum([event.type == "partial_output" async for event in events])


async def respond(stream):
    count = 0

    async def send(message):
        nonlocal count
        count += message.get("body", b"").count(b"event: partial_output\n")

    await RunResponse(stream, show="output")({"type": "http"}, asyncio.Event().wait, send)
    return count


async def measure(reader, text, partial_output):
    """CPU seconds in all, the most between two turns of another task, and the events' count."""
    began, longest = time.process_time(), 0
    stream = Agent(Streaming(text)).stream("?", partial_output=partial_output)
    reading = asyncio.create_task(reader(stream))
    while not reading.done():
        turn = time.process_time()
        await asyncio.sleep(0)
        longest = max(longest, time.process_time() - turn)
    return time.process_time() - began, longest, reading.result()


async def main():
    print("| Answer | Reader | Events | CPU without, s | CPU with, s | Pause without, ms | with |")
    for shape, size in (rows, 250_000), (rows, 1_000_000), (one_string, 1_000_000):
        for reader in iterate, respond:
            plain, plain_pause, _ = await measure(reader, shape(size), False)
            cpu, pause, count = await measure(reader, shape(size), True)
            print(
                f"| {shape.__name__}, {size / 1e6} MB | {reader.__name__} | {count} | {plain:.2f} "
                f"| {cpu:.2f} | {plain_pause * 1000:.0f} | {pause * 1000:.0f} |"
            )


if __name__ == "__main__":
    asyncio.run(main())
