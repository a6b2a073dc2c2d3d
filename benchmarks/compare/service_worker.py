"""One uvicorn worker: `service_worker.py APP SETTINGS [guarded]`. It prints its port."""

import importlib
import json
import socket
import sys

import uvicorn
import workload


def main(app, settings, guarded=False):
    if guarded:
        from money import keep_to_loopback

        keep_to_loopback()
    build = importlib.import_module(f"services.{app}").build
    app = build(workload.tools(workload.SERVICE_RESULT_SIZE), **json.loads(settings))
    config = uvicorn.Config(app, loop="asyncio", http="h11", ws="none", log_level="warning")
    # asyncio turns off Nagle's algorithm only on a socket that names its protocol.
    listener = socket.socket(proto=socket.IPPROTO_TCP)
    listener.bind(("127.0.0.1", 0))
    listener.listen(config.backlog)
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(config).run([listener])


if __name__ == "__main__":
    main(*sys.argv[1:])
