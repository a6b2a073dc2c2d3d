"""Fuzz each parser with atheris: `nox -s fuzz -- [--seconds N] [--jobs N] [TARGET ...]`.

A finding is an exception that is not one of ours, or time that grows faster than the input. Its
input is left in .nox/findings, and `--replay FILE TARGET` runs it again.
"""

import argparse
import asyncio
import contextlib
import importlib
import inspect
import logging
import random
import re
import shutil
import subprocess
import sys
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import atheris

from benchmarks.fuzz.mutations import mutate_json
from benchmarks.fuzz.targets import MODULES

FINDINGS = Path(".nox/findings")
next_stretch = 0.0


def load(name):
    """A target as a plain function, and its seeds. No input may make it open a connection."""
    # Never left, because the library imports its codecs when they are first used.
    atheris.instrument_imports(include=["agentloop"], enable_loader_override=False).__enter__()
    module = importlib.import_module(f"benchmarks.fuzz.targets.{MODULES[name]}")
    logging.getLogger("agentloop").setLevel(logging.ERROR)
    (target, seeds), loop, strays = module.TARGETS[name], asyncio.new_event_loop(), []

    def refuse_connections(event, arguments):
        if event not in ("socket.connect", "socket.getaddrinfo"):
            return
        address = arguments[1] if event == "socket.connect" else arguments[:2]
        if address != getattr(module, "ADDRESS", None):
            strays.append(address)
            raise PermissionError("A fuzzed input may not open a connection.")

    def finished(value):
        return loop.run_until_complete(value) if inspect.iscoroutine(value) else value

    def run(data):
        finished(target(data))
        assert not strays, strays

    sys.addaudithook(refuse_connections)
    return run, list(finished(seeds()))


def check(target, data):
    """A quarter of the time goes on stretched inputs."""
    global next_stretch
    target(data)
    if data and (began := time.process_time()) >= next_stretch:
        check_growth(target, data, random.Random(zlib.crc32(data)))
        next_stretch = time.process_time() + 3 * (time.process_time() - began)


def check_growth(target, data, choose):
    """Repeat a slice of the input. Eight times the size may not take twenty times as long."""
    events = [match.span() for match in re.finditer(rb"data:.*\n\n", data)]
    start = choose.randrange(len(data))
    end = start + choose.choice((1, 2, 4, 8, 16, 64))
    if events and choose.random() < 0.5:
        start, end = choose.choice(events)
    unit = data[start:end]

    def seconds(size):
        stretched = data[:start] + unit * (size // len(unit)) + data[end:]
        began = time.process_time()
        target(stretched)
        return time.process_time() - began

    for _ in range(3):  # a slow reading must repeat
        if (large := seconds(160_000)) < 0.3 or large < 20 * seconds(20_000):
            return
    raise AssertionError(f"Repeating {unit!r} at byte {start} takes more than linear time.")


def fuzz(name, seconds):
    target, seeds = load(name)

    def mutate(data, size, seed):
        changed = mutate_json(data, seed) if seed % 3 else None
        return (changed or atheris.Mutate(data, size))[:size]

    shutil.rmtree(corpus := FINDINGS / f"corpus-{name}", ignore_errors=True)
    corpus.mkdir()
    for number, seed in enumerate(seeds):
        (corpus / str(number)).write_bytes(seed)
        with contextlib.suppress(Exception):  # the fuzzer reports it, and keeps the input
            target(seed)  # instrumenting what this imports is slow, and is no part of the search
    flags = [f"-max_total_time={seconds}", "-max_len=8000", f"-artifact_prefix={FINDINGS}/{name}-"]
    atheris.Setup(
        [sys.argv[0], *flags, "-timeout=120", str(corpus)],
        lambda data: check(target, data),
        custom_mutator=mutate,
    )
    atheris.Fuzz()


def fuzz_apart(name, seconds):
    """Whether it found something. libFuzzer ends its process, so each target gets one."""
    command = [sys.executable, "-m", __spec__.name, "--here", f"--seconds={seconds}", name]
    ran = subprocess.run(command, capture_output=True, text=True, errors="replace")
    report = ran.stderr.splitlines()[-1]
    if ran.returncode:
        report = ran.stdout[-3000:] or ran.stderr[-3000:]
        report += "".join(re.findall(r"Test unit written to .*", ran.stderr))
    print(f"{name}: {report}", flush=True)
    return ran.returncode != 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", help=", ".join(MODULES))
    parser.add_argument("--seconds", type=int, default=60, help="for each target")
    parser.add_argument("--jobs", type=int, default=2, help="how many targets run at once")
    parser.add_argument("--replay", type=Path)
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.targets) - set(MODULES):
        parser.error(f"There is no target {min(unknown)!r}. Choose from: {', '.join(MODULES)}.")
    if min(options.seconds, options.jobs) < 1:
        parser.error("--seconds and --jobs are 1 or more.")
    if options.replay and len(options.targets) != 1:
        parser.error("--replay needs one target.")
    FINDINGS.mkdir(parents=True, exist_ok=True)
    if options.replay:
        return check(load(options.targets[0])[0], options.replay.read_bytes())
    if options.here:
        return fuzz(options.targets[0], options.seconds)
    with ThreadPoolExecutor(options.jobs) as pool:
        found = pool.map(lambda name: fuzz_apart(name, options.seconds), options.targets or MODULES)
        return int(sum(found) > 0)


if __name__ == "__main__":
    sys.exit(main())
