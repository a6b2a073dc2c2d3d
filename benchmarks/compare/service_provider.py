"""The mock server over TLS: `service_provider.py CA_FILE PROTOCOL ...`. It prints its port.

It writes its authority's certificate to CA_FILE, and offers the protocols by ALPN.
"""

import asyncio
import functools
import gc
import ssl
import sys

import server
import trustme
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection


class Http2(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport = transport
        self.bodies, self.unsent = {}, {}
        self.h2 = H2Connection(H2Configuration(client_side=False))
        self.h2.initiate_connection()
        self.flush()

    def data_received(self, data):
        for event in self.h2.receive_data(data):
            match event:
                case events.RequestReceived(stream_id=id):
                    self.bodies[id] = bytearray()
                case events.DataReceived(stream_id=id):
                    self.bodies[id] += event.data
                    self.h2.acknowledge_received_data(event.flow_controlled_length, id)
                case events.StreamEnded(stream_id=id):
                    reply, latency = server.post(self.bodies.pop(id))
                    self.unsent[id] = bytearray()
                    asyncio.get_running_loop().call_later(latency, self.respond, id, reply)
                case events.StreamReset(stream_id=id):
                    self.unsent.pop(id, None)
        self.flush()

    def respond(self, id, reply):
        if id not in self.unsent:
            return
        if isinstance(reply, bytes):  # the only reply that is not paced is a refusal
            print(reply.decode(), file=sys.stderr)
            self.h2.send_headers(id, [(":status", "400")], end_stream=True)
            del self.unsent[id]
            self.flush()
            return
        self.h2.send_headers(id, [(":status", "200"), ("content-type", "text/event-stream")])
        server.pace(reply, functools.partial(self.send, id))

    def send(self, id, data):
        if id not in self.unsent or self.transport.is_closing():
            return False
        self.unsent[id] += data
        self.flush()
        return not data.endswith(server.DONE)

    def flush(self):
        """Send as much as the client's windows allow."""
        for id, data in [item for item in self.unsent.items() if item[1]]:
            window = self.h2.local_flow_control_window
            while data and (room := min(window(id), self.h2.max_outbound_frame_size)) > 0:
                last = len(data) <= room and data.endswith(server.DONE)
                self.h2.send_data(id, bytes(data[:room]), end_stream=last)
                del data[:room]
                if last:
                    del self.unsent[id]
        self.transport.write(self.h2.data_to_send())


class Negotiated(asyncio.Protocol):
    """Hands a connection to the protocol that ALPN chose, and counts it."""

    def connection_made(self, transport):
        http2 = transport.get_extra_info("ssl_object").selected_alpn_protocol() == "h2"
        server.counts["connections"]["HTTP/2" if http2 else "HTTP/1.1"] += 1
        protocol = Http2() if http2 else server.Connection()
        transport.set_protocol(protocol)
        protocol.connection_made(transport)


async def main(ca_file, *protocols):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.cert_pem.write_to_path(ca_file)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    context.set_alpn_protocols(protocols)
    loop = asyncio.get_running_loop()
    listener = await loop.create_server(Negotiated, "127.0.0.1", 0, ssl=context, backlog=1024)
    print(listener.sockets[0].getsockname()[1], flush=True)
    gc.freeze()
    await listener.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
