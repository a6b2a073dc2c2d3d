"""The same bare loop over aiohttp."""

import json

import aiohttp

from contenders import floor


class Contender(floor.Contender):
    def __init__(self, tools, steps=None):
        super().__init__(tools)
        self.session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))

    async def post(self, body):
        async with self.session.post(self.url, json=body, raise_for_status=True) as response:
            return json.loads(await response.read())

    async def stream(self, prompt, pieces):
        body = self.fields | {"messages": floor.opening(prompt), "stream": True}
        async with self.session.post(self.url, json=body) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    for choice in json.loads(line[6:])["choices"]:
                        pieces.append(choice["delta"].get("content") or "")
        return "".join(pieces)
