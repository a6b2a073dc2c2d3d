"""Serve chats from one uvicorn worker with each framework, and rewrite the docs' table."""

import argparse
import contextlib
import itertools
import json
import tempfile
from collections import defaultdict
from statistics import median
from typing import NamedTuple

import report
import rig
from run import progress


class Service(NamedTuple):
    title: str
    app: str
    """A module in services/."""
    packages: list[str]
    settings: dict | None = None
    """For the app's `build`. Ours passes them on to `Client`."""


def ours(title, extras="", packages=(), **settings):
    return Service(title, "ours", [f"{rig.ROOT}[fastapi{extras}]", *packages], settings)


SERVICES = {
    "ours": ours("agentloop"),
    "ours_aiohttp": ours("agentloop, aiohttp", ",aiohttp", http="aiohttp"),
    "ours_postgres": ours("agentloop, PostgreSQL", ",postgres", postgres=True),
    "peer_agno": Service("Agno", "peer_agno", rig.SERVICE_PACKAGES["agno"]),
    "peer_pydantic_ai": Service(
        "Pydantic AI", "peer_pydantic_ai", rig.SERVICE_PACKAGES["pydantic-ai-slim"]
    ),
}
PUBLISHED = list(SERVICES)
SERVICES["ours_pyqwest"] = ours("agentloop, pyqwest", packages=["pyqwest==0.16.0"], pyqwest=True)
RATES, SECONDS = (3, 10), 6
FIGURES = {
    "cpu": "CPU ms a chat",
    "first": "First token, ms",
    "p50": "Added delay p50, ms",
    "p99": "Added delay p99, ms",
}


def measure(name, database, http2, rate, seconds, guarded=False):
    """One worker's figures. `guarded` refuses any host but loopback, which is too slow to time."""
    service, protocols = SERVICES[name], ["h2"] * http2 + ["http/1.1"]
    with contextlib.ExitStack() as stack:
        authority = stack.enter_context(tempfile.TemporaryDirectory()) + "/ca.pem"
        provider = rig.listening("service-rig", "service_provider.py", authority, *protocols)
        port, _ = stack.enter_context(provider)
        variables = {
            "OPENAI_BASE_URL": f"https://127.0.0.1:{port}/v1",
            "SSL_CERT_FILE": authority,
            "DATABASE_URL": database or "",
        }
        arguments = [service.app, json.dumps(service.settings or {}), *["guarded"] * guarded]
        worker = rig.listening(f"service-{name}", "service_worker.py", *arguments, **variables)
        arguments = [service.app, *stack.enter_context(worker), rate, seconds]
        return rig.figures_of("service-rig", "service_load.py", *arguments, **variables)


def table(samples, rate):
    rows = [
        [
            SERVICES[name].title,
            *(report.cell(found[figure]) for figure in FIGURES),
            f"{median(found['cpu']) * rate / 1e3:.0%}",
            found["protocol"][0],
        ]
        for name, found in samples.items()
    ]
    heading = [f"{rate:g} new chats a second", *FIGURES.values(), "Of a core", "Protocol"]
    return report.table(heading, rows)


def conditions(names, given):
    return (
        f"{report.conditions(given.rounds, [name for name in names if name in rig.PEERS])} "
        f"uvicorn {rig.pins()['uvicorn']}. Chats arrive for {given.seconds:g} seconds a round."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--rates", type=float, nargs="+", default=RATES, help="new chats a second")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="for which chats arrive")
    parser.add_argument("--http2", action="store_true", help="the provider offers HTTP/2 too")
    parser.add_argument("--contenders", nargs="+", choices=SERVICES, help="write nothing")
    given = parser.parse_args()
    if min(given.rounds, *given.rates, given.seconds) <= 0:
        parser.error("--rounds, --rates and --seconds are above 0.")
    names = given.contenders or PUBLISHED

    rig.install("service-rig", rig.SERVICE_PACKAGES["rig"])
    for name in names:
        progress(f"installing {name}")
        rig.install(
            f"service-{name}", [*SERVICES[name].packages, f"uvicorn=={rig.pins()['uvicorn']}"]
        )
    stored = any("postgres" in (SERVICES[name].settings or {}) for name in names)
    samples = {rate: {name: defaultdict(list) for name in names} for rate in given.rates}
    with rig.postgres() if stored else contextlib.nullcontext() as database:
        if stored and not database:
            parser.error("PostgreSQL is not installed. Install it, or choose other --contenders.")
        for name in names:  # unmeasured: it compiles the contender's bytecode
            progress(f"warming up {name}")
            measure(name, database, given.http2, rate=0.1, seconds=0, guarded=True)
        for number in range(1, given.rounds + 1):
            for rate, name in itertools.product(given.rates, names):
                progress(f"round {number} of {given.rounds}: {name}, {rate:g} a second")
                found = measure(name, database, given.http2, rate, given.seconds)
                for figure, value in found.items():
                    samples[rate][name][figure].append(value)
    tables = [table(found, rate) for rate, found in samples.items()]
    print(made := "\n\n".join([*tables, conditions(names, given)]))
    if not given.contenders:
        report.write({"service": made})


if __name__ == "__main__":
    main()
