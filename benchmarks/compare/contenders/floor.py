"""A bare loop: no validation, timeouts, limits or retries, over one small httpx pool a request."""

import base64
import contextlib
import json
import os
import ssl

from workload import INSTRUCTIONS, MODEL

_TYPES = {int: "integer", float: "number", bool: "boolean", str: "string"}


def declaration(tool):
    hints = {name: hint for name, hint in tool.__annotations__.items() if name != "return"}
    properties = {name: {"type": _TYPES.get(hint, "array")} for name, hint in hints.items()}
    parameters = {"type": "object", "properties": properties}
    function = {"name": tool.__name__, "description": tool.__doc__, "parameters": parameters}
    return {"type": "function", "function": function}


class Contender:
    def __init__(self, tools, steps=None):
        self.tools = {tool.__name__: tool for tool in tools}
        self.fields = {"model": MODEL, "tools": [declaration(tool) for tool in tools]}
        self.url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
        self.settings = {"verify": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), "timeout": None}
        self.idle = []

    @contextlib.contextmanager
    def client(self):
        import httpx  # here, so that the loop over aiohttp does not pay for it

        client = self.idle.pop() if self.idle else httpx.AsyncClient(**self.settings)
        yield client
        self.idle.append(client)

    async def post(self, body):
        with self.client() as client:
            response = await client.post(self.url, json=body)
        if response.is_error:
            raise RuntimeError(response.text)
        return response.json()

    async def run(self, prompt, history=()):
        messages = [*opening(prompt), *history]
        while True:
            reply = await self.post(self.fields | {"messages": messages})
            message = reply["choices"][0]["message"]
            if not message.get("tool_calls"):
                return message["content"]
            messages.append(message)
            for call in message["tool_calls"]:
                tool = self.tools[call["function"]["name"]]
                try:
                    result = await tool(**json.loads(call["function"]["arguments"]))
                except Exception as error:
                    result = repr(error)
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})

    async def stream(self, prompt, pieces):
        body = self.fields | {"messages": opening(prompt), "stream": True}
        with self.client() as client:
            async with client.stream("POST", self.url, json=body) as response:
                async for line in response.aiter_lines():
                    if line.startswith("data: {"):
                        for choice in json.loads(line[6:])["choices"]:
                            pieces.append(choice["delta"].get("content") or "")
        return "".join(pieces)

    async def carry_on(self, prompt, steps):
        history = []
        for at, (name, arguments, text, picture) in enumerate(steps):
            function = {"name": name, "arguments": json.dumps(arguments)}
            call = {"id": f"call_{at:024}", "type": "function", "function": function}
            history.append({"role": "assistant", "content": None, "tool_calls": [call]})
            history.append({"role": "tool", "tool_call_id": call["id"], "content": text})
            if picture:
                url = "data:image/png;base64," + base64.b64encode(picture).decode()
                part = {"type": "image_url", "image_url": {"url": url}}
                history.append({"role": "user", "content": [part]})
        return await self.run(prompt, history)


def opening(prompt):
    return [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": prompt}]
