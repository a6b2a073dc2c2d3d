"""A Chat Completions server that misbehaves on a seeded share of requests. It prints its port."""

import asyncio
import contextlib
import json
import random
import re

FAULTS = {"none": 85, "429": 4, "500": 4, "quota": 0.5, "cut": 3, "unfinished": 2, "stall": 1.5}
PACED = 0.3
"""The share of replies that come a piece at a time, so that a follower can join midway."""
choose = random.Random(0)


def head(status, kind="application/json"):
    fields = f"content-type: {kind}\r\nretry-after-ms: 5\r\ntransfer-encoding: chunked"
    return f"HTTP/1.1 {status} X\r\n{fields}\r\n\r\n".encode()


def framed(*texts):
    return [b"%x\r\n%b\r\n" % (len(text), text.encode()) for text in (*texts, "")]


def reply_to(request):
    """Two calls in one step, and then what the user has said, so that a mixed-up answer shows."""
    messages = request["messages"]
    said = re.findall(r"run \d+(?: note)?", str([m for m in messages if m["role"] == "user"]))
    if not any(message["role"] == "assistant" for message in messages):
        functions = ({"name": name, "arguments": "{}"} for name in ("read", "write"))
        calls = [{"index": at, "id": f"c{at}", "function": f} for at, f in enumerate(functions)]
        message, finish = {"tool_calls": calls}, "tool_calls"
    else:
        message, finish = {"content": ", ".join(said)}, "stop"
    if not request.get("stream"):
        body = json.dumps({"choices": [{"message": message, "finish_reason": finish}]})
        return [head(200), *framed(body[:20], body[20:])]
    deltas = [{"content": piece} for piece in re.findall("...?|.", message.get("content", ""))]
    choices = [{"delta": delta} for delta in deltas or [message]]
    choices.append({"delta": {}, "finish_reason": finish})
    events = [f"data: {json.dumps({'choices': [choice]})}\n\n" for choice in choices]
    return [head(200, "text/event-stream"), *framed(*events, "data: [DONE]\n\n")]


async def answer(reader, writer):
    """Returns whether the connection stays open."""
    fields = (await reader.readuntil(b"\r\n\r\n")).lower()
    length = int(fields.partition(b"content-length:")[2].split()[0])
    pieces = reply_to(json.loads(await reader.readexactly(length)))
    [fault] = choose.choices(list(FAULTS), FAULTS.values())
    if fault in ("429", "500", "quota"):
        error = {"message": "No.", "code": "insufficient_quota" if fault == "quota" else None}
        pieces = [head(500 if fault == "500" else 429), *framed(json.dumps({"error": error}))]
    elif fault != "none":
        pieces = pieces[:2] + pieces[-1:] * (fault == "unfinished")
    if choose.random() < PACED:
        while len(pieces) > 2:
            writer.write(pieces.pop(0))
            await writer.drain()
            await asyncio.sleep(0.02)
    writer.write(b"".join(pieces))
    if fault == "stall":
        await reader.read()
    return fault not in ("cut", "stall")


async def serve(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError, OSError):
        while await answer(reader, writer):
            pass


async def main():
    server = await asyncio.start_server(serve, "127.0.0.1", 0, backlog=1024)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
