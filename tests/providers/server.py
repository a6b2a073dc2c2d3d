"""A scripted HTTP server on loopback, with control over every byte that it sends."""

import asyncio
import contextlib
import json
from dataclasses import dataclass, field

from agentloop import Client, Provider

HANG = object()
"""Among a reply's chunks: send nothing more until the client hangs up."""
CUT = object()
"""Among a reply's chunks: drop the connection."""
CORRUPT = object()
"""Among a reply's chunks: break HTTP's framing."""


@dataclass
class ScriptedReply:
    chunks: object
    """Bytes, pauses in seconds, events to wait for, HANG, CUT and CORRUPT."""
    status: int = 200
    headers: dict = field(default_factory=dict)


@dataclass
class Received:
    path: str
    headers: dict
    raw: bytes

    @property
    def body(self):
        return json.loads(self.raw.decode())


def as_json(body, status=200, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return ScriptedReply(
        [json.dumps(body).encode()], status, {"content-type": "application/json"} | headers
    )


def as_events(*events):
    def framed(event):
        return f"data: {json.dumps(event)}\n\n".encode() if isinstance(event, dict) else event

    return ScriptedReply(list(map(framed, events)), 200, {"content-type": "text/event-stream"})


class Server:
    """Sends `replies` in turn, and repeats the last.

    One may be a function of the request, or the bytes to send before the connection is closed.
    """

    def __init__(self, ssl=None):
        self.replies = []
        self.requests = []
        self.connections = 0
        self._ssl = ssl
        self._handlers = set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0, ssl=self._ssl)
        port = self._server.sockets[0].getsockname()[1]
        self.url = f"http{'s' if self._ssl else ''}://127.0.0.1:{port}"
        return self

    async def __aexit__(self, *exc_info):
        self._server.close()
        for handler in self._handlers:
            handler.cancel()
        await asyncio.gather(*self._handlers, return_exceptions=True)

    def client(self, api="openai-chat", **settings):
        """A client whose prefix "acme" is this server."""
        return Client(providers={"acme": self.provider(api)}, **settings)

    def provider(self, api, **settings):
        return Provider(**{"api": api, "base_url": self.url, "api_key": "test-key"} | settings)

    async def all_closed(self):
        if self._handlers:
            _, still_open = await asyncio.wait(self._handlers, timeout=20)
            assert not still_open

    async def _serve(self, reader, writer):
        self.connections += 1
        self._handlers.add(asyncio.current_task())
        ended = (asyncio.IncompleteReadError, OSError, asyncio.CancelledError)
        with contextlib.closing(writer), contextlib.suppress(*ended):
            while await self._answer(reader, writer):
                pass

    async def _answer(self, reader, writer):
        first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
        headers = {k.lower(): v for k, _, v in (line.partition(": ") for line in lines)}
        raw = await reader.readexactly(int(headers.get("content-length", 0)))
        self.requests.append(request := Received(first.split()[1], headers, raw))
        reply = self.replies.pop(0) if len(self.replies) > 1 else self.replies[0]
        reply = reply(request) if callable(reply) else reply
        if reply is HANG:
            await reader.read()
        if isinstance(reply, bytes):
            writer.write(reply)
        if reply is HANG or reply is CUT or isinstance(reply, bytes):
            return False
        fields = "".join(f"{name}: {value}\r\n" for name, value in reply.headers.items())
        writer.write(
            f"HTTP/1.1 {reply.status} X\r\n{fields}transfer-encoding: chunked\r\n\r\n".encode()
        )
        for chunk in reply.chunks:
            if chunk is HANG:
                await reader.read()
            if chunk is HANG or chunk is CUT:
                return False
            if isinstance(chunk, bytes):
                writer.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
                await writer.drain()
            elif chunk is CORRUPT:
                writer.write(b"not a chunk\r\n")
            elif isinstance(chunk, asyncio.Event):
                await chunk.wait()
            else:
                await asyncio.sleep(chunk)
        writer.write(b"0\r\n\r\n")
        return True


class Tunnel(Server):
    """A proxy that answers CONNECT, for addresses on loopback only."""

    refusal = None

    async def _answer(self, reader, writer):
        first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
        headers = {k.lower(): v for k, _, v in (line.partition(": ") for line in lines)}
        self.requests.append(Received(first, headers, b""))
        writer.write(self.refusal or b"HTTP/1.1 200 OK\r\n\r\n")
        if self.refusal:
            return False
        port = int(first.split()[1].removeprefix("127.0.0.1:"))
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)

        async def copy(source, sink):
            with contextlib.closing(sink):
                while data := await source.read(2**16):
                    sink.write(data)

        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))
        return False
