"""What an MCP server sends: its list of tools, and a call's result."""

import asyncio
import contextlib
import json
import socket

from agentloop import Agent, Limits, ToolCall, dump_messages, load_messages
from agentloop.mcp import ServerRefused, ServerUnavailable, connect
from agentloop.testing import ScriptedModel

LISTENER = socket.create_server(("127.0.0.1", 0))
ADDRESS = LISTENER.getsockname()
"""The only address to which this target may connect."""
OPENING = {
    "protocolVersion": "2025-06-18",
    "capabilities": {"tools": {}},
    "serverInfo": {"name": "fuzzed", "version": "1"},
}
results, servers = {"initialize": json.dumps(OPENING).encode()}, []


async def serve(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError, OSError):
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        status, body = 405, b""
        if head.startswith(b"post"):
            length = int(head.partition(b"content-length:")[2].split()[0])
            request, status = json.loads(await reader.readexactly(length)), 202
            if "id" in request:
                outcome = b'"error": {"code": -32601, "message": "No such method"}'
                if (result := results.get(request["method"])) is not None:
                    outcome = b'"result": ' + result
                id = json.dumps(request["id"]).encode()
                status, body = 200, b'{"jsonrpc": "2.0", "id": %b, %b}' % (id, outcome)
        fields = f"content-type: application/json\r\ncontent-length: {len(body)}"
        writer.write(
            f"HTTP/1.1 {status} X\r\n{fields}\r\nconnection: close\r\n\r\n".encode() + body
        )
        await writer.drain()


async def mcp(data):
    """A listing, and on the next line a result. The server is refused, or its tool can be used."""
    if not servers:
        servers.append(await asyncio.start_server(serve, sock=LISTENER))
    results["tools/list"], _, results["tools/call"] = data.partition(b"\n")
    with contextlib.suppress(ServerRefused, ServerUnavailable):
        url = f"http://127.0.0.1:{ADDRESS[1]}/mcp"
        async with connect(url, connect_timeout=2, timeout=2) as tools:
            calls = [ToolCall(name=each.name, arguments={"count": "7"}) for each in tools[:1]]
            agent = Agent(ScriptedModel([calls or "Hi"]), tools=tools, limits=Limits(steps=1))
            messages = (await agent.run("Go")).messages
            assert len(load_messages(dump_messages(messages))) == len(messages)


def seeds():
    schema = {"type": "object", "properties": {"count": {"type": "integer"}}, "required": ["count"]}
    listed = {"name": "a.b", "description": "A", "inputSchema": schema}
    content = [
        {"type": "text", "text": "401 Unauthorized"},
        {"type": "image", "data": "R0lGODlh", "mimeType": "image/gif"},
        {"type": "resource_link", "name": "n", "uri": "a:b"},
        {"type": "resource", "resource": {"uri": "a:b/c", "blob": "JVBERi0="}},
    ]
    for more, result in (
        ({"annotations": {"readOnlyHint": True}}, {"isError": True}),
        ({"outputSchema": schema}, {"structuredContent": {"count": 7}}),
    ):
        lines = {"tools": [listed | more]}, {"content": content, **result}
        yield "\n".join(map(json.dumps, lines)).encode()


TARGETS = {"mcp": (mcp, seeds)}
