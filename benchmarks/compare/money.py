"""Putting one contender, at its defaults, through each failure scenario."""

import os
import re
import socket
import sys

import scenarios

_strays = []


def keep_to_loopback():
    """Refuse, and later report, any contact with another host. It is too slow for timed cases."""

    def audit(event, arguments):
        if event == "socket.getaddrinfo":
            host = arguments[0]
        elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
            host = arguments[1][0]
        else:
            return
        if host not in ("127.0.0.1", b"127.0.0.1"):
            _strays.append(host)
            raise PermissionError(f"The benchmark keeps to loopback, and {host!r} is outside it.")

    sys.addaudithook(audit)


async def endings(build):
    import httpx
    import workload

    server = os.environ["OPENAI_BASE_URL"].removesuffix("/v1")
    figures = {}
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))  # ours, and never listening
        for name, scenario in scenarios.SCENARIOS.items():
            run = os.urandom(4).hex()
            backend = f"{server}/backend/{run}/{name}"
            if name == "down":
                backend = f"http://127.0.0.1:{dead.getsockname()[1]}/"
            contender = build(scenarios.tools(name, backend))
            prompt = workload.prompt(scenario=name, run=run)
            answer, error = None, ""
            try:
                answer = await (
                    contender.stream(prompt, []) if name == "cut" else contender.run(prompt)
                )
            except Exception as raised:
                error = f"{type(raised).__name__}: {raised}"
            counts = httpx.get(f"{server}/counts/{run}").json()
            figures[name] = {
                "calls": counts["calls"],
                "tokens": counts.get("tokens", 0),
                "fault": fault(scenario, answer, error, "cut_off" in counts),
                "ending": (error or answer)[:300],
            }
    if _strays:
        raise AssertionError(f"The contender tried to reach {_strays}.")
    return figures


def fault(scenario, answer, error, cut_off):
    """What was wrong with how a run ended, if anything."""
    if cut_off:
        return "never stops"
    if not error:
        return None if answer == scenarios.ANSWER else "wrong answer"
    if scenario.cause is None:
        return "gives up"
    return None if re.search(scenario.cause, error) else "cause lost"
