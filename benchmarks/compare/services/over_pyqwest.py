"""pyqwest behind agentloop's transport seam: enough of a transport to measure it, and no more."""

import os
import time
from pathlib import Path

import pyqwest

from agentloop import Client
from agentloop._providers.client import models_of
from agentloop._providers.transports import HttpResponse


class Transport:
    def __init__(self):
        self.inner = pyqwest.HTTPTransport(
            tls_ca_cert=Path(os.environ["SSL_CERT_FILE"]).read_bytes(),
            enable_gzip=False,
            enable_brotli=False,
            enable_zstd=False,
            follow_redirects=False,
            enable_otel=False,
        )

    async def send(self, request):
        request.sent_at = time.monotonic()
        headers = pyqwest.Headers(request.headers)
        outgoing = pyqwest.Request(request.method, request.url, headers, request.body)
        return Response(await self.inner.execute(outgoing))

    async def aclose(self):
        await self.inner.aclose()


class Response(HttpResponse):
    def __init__(self, inner):
        self.inner, self.chunks, self.status = inner, inner.content, inner.status
        self.headers = [(name.encode(), value.encode()) for name, value in inner.headers.items()]

    async def read(self):
        async for chunk in self.chunks:
            if data := bytes(chunk):
                return data
        return b""

    async def aclose(self):
        await self.inner.aclose()


def client():
    made = Client()
    models_of(made).connections._open = Transport
    return made
