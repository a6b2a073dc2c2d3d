"""Runs an httpx or httpx2 `Auth` over any transport."""

import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from datetime import timedelta
from typing import Any

from agentloop._providers.transports import HttpRequest, HttpResponse, Transport, library_of
from agentloop._providers.transports.over_httpx import HttpxResponse


async def send_with_auth(transport: Transport, request: HttpRequest) -> HttpResponse:
    """A flow may make several requests, such as one for a token. The last response is returned."""
    auth: Any = request.auth
    library = library_of(auth, "Auth")
    if getattr(transport, "library", None) is library:
        return await transport.send(request)  # so that the flow sees what the user's client adds
    first = library.Request(
        request.method, request.url, headers=request.headers, content=request.body
    )
    async with aclosing(auth.async_auth_flow(first)) as flow:
        outgoing = await anext(flow)
        while True:
            request.method, request.url = outgoing.method, str(outgoing.url)
            request.headers, request.body = outgoing.headers, await outgoing.aread()
            request.sent_at, began = 0.0, time.monotonic()
            response = await transport.send(request)
            seen = library.Response(
                response.status, headers=response.headers, content=_body(response), request=outgoing
            )
            seen.elapsed = timedelta(seconds=time.monotonic() - began)
            try:
                outgoing = await flow.asend(seen)
                await seen.aread()
            except StopAsyncIteration:
                if not seen.is_stream_consumed:
                    return response
                await response.aclose()
                return HttpxResponse(seen, None)
            except BaseException:
                await response.aclose()
                raise
            await response.aclose()


async def _body(response: HttpResponse) -> AsyncIterator[bytes]:
    while chunk := await response.read():
        yield chunk
