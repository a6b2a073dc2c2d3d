"""An MCP server that uses no SDK, so that it can send what an SDK would refuse to.

Run `raw_server.py` for stdio, or `raw_server.py PORT` for HTTP. TOOLS holds its listing.
"""

import gzip
import json
import os
import sys
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOOLS = json.loads(os.environ.get("TOOLS", '[{"name": "send"}]'))


def arguments_of(request):
    return request.get("params", {}).get("arguments", {})


def reply_to(request):
    arguments = arguments_of(request)
    match request["method"]:
        case "initialize":
            info = {"name": "raw", "version": "1"}
            result = {"protocolVersion": "2025-06-18", "capabilities": {}, "serverInfo": info}
            body = {"result": result}
        case "tools/list":
            body = {"result": {"tools": TOOLS}}
        case "tools/call":
            text = arguments.get("text", "x") * arguments.get("times", 1)
            body = {"result": {"content": [{"type": "text", "text": text}]}}
        case _:
            body = {"error": {"code": -32601, "message": "Method not found"}}
    envelope = {"jsonrpc": "2.0", "id": request["id"]}
    reply = body | envelope if arguments.get("id_last") else envelope | body
    return json.dumps(reply, ensure_ascii=False).encode()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        arguments = arguments_of(request)
        body = reply_to(request) if "id" in request else b""
        self.send_response(arguments.get("status", 200) if body else 202)
        if arguments.get("events"):
            body = b"data: " + body + b"\n\n"
        kind = "text/event-stream" if arguments.get("events") else "application/json"
        self.send_header("content-type", kind)
        if arguments.get("gzip"):
            self.send_header("content-encoding", "gzip")
            body = gzip.compress(body, 1)
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(body)
            while arguments.get("endless"):
                self.wfile.write(b" " * 65_536)

    def log_message(self, *args):
        pass


if __name__ == "__main__":
    if len(sys.argv) == 1:
        for request in map(json.loads, sys.stdin.buffer):
            if "id" in request:
                if noise := arguments_of(request).get("noise"):
                    sys.stdout.buffer.write(b"." * noise + b"\n")
                sys.stdout.buffer.write(reply_to(request) + b"\r\n")
                sys.stdout.buffer.flush()
    else:
        server = ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler)
        print(server.server_port, flush=True)
        server.serve_forever()
