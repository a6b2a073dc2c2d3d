"""Measures the CPU time that describing one error takes, for errors built to be slow."""

import subprocess
import time

from agentloop import FixableError
from agentloop._redaction import describe

UNITS = [
    *("an ordinary sentence, ", "a", " ", "\n", "\\", "é", "a:", "a.", "a/a@", "--", "-p ", "<a"),
    *("://", "://a:", "%3A%2F%2F", "?a=", "?a=,", "?cursor=a", "eyJ", "eyJ-", "sk-", "Basic "),
    *("pwd=", "pwd={", "pwd ", "password='", "token ", "token\n", "key ", "a_key=", "a_key='"),
    *("_key,", "key_", "('", "mysql ", "login ", '  File "a', "\n  at ", "\\n  at a", "\\n  at /"),
    *(
        "[parameters: (",
        "nonnumeric port: '",
        "-u ",
        "cookie:",
        "bearer ",
        "?",
        "a_key ",
        "a_key:",
        "--pwd ",
    ),
]


def failed_program(text):
    return subprocess.CalledProcessError(1, text, stderr=text)


def rejected_request(text):
    error = RuntimeError(text)
    error.status_code, error.body = 400, {"errors": list(range(100_000))}
    return error


def nested(exc, depth, wrap):
    for _ in range(depth):
        exc = wrap(exc)
    return exc


def chained(cause):
    error = RuntimeError()
    error.__cause__ = cause
    return error


def cases():
    yield "A short message", "", ValueError("No order 7 for this customer.")
    for unit in UNITS:
        for size in 6_000, 10_000_000:
            text = unit * (size // len(unit))
            yield "Hostile text, up to 10 MB", unit, ValueError(text)
            yield "Hostile text, up to 10 MB", unit, FixableError(text)
        program = failed_program(unit * (100_000 // len(unit)))
        yield "A program with a hostile command and output", unit, program
        group = nested(program, 6, lambda e: ExceptionGroup("tasks", [e] * 5))
        yield "Groups of those, 5 wide and 6 deep", unit, group
    wide = nested(KeyError(), 100, lambda e: ExceptionGroup("tasks", [e] * 5_000))
    yield "Groups 5,000 wide and 100 deep", "", wide
    yield "A chain of 10,000 causes", "", nested(KeyError(), 10_000, chained)
    doubling = nested(KeyError(), 100, lambda e: ValueError(e, e))
    yield "Arguments that double 100 times", "", ExceptionGroup("tasks", [doubling] * 5)
    yield "Five large response bodies", "", ExceptionGroup("tasks", [rejected_request("no")] * 5)


def milliseconds(exc):
    start = time.process_time()
    describe(exc)
    return (time.process_time() - start) * 1000


if __name__ == "__main__":
    print(
        f"{milliseconds(ValueError('token=1')):6.1f} ms  The first error, which compiles patterns"
    )
    worst = {}
    for name, unit, exc in cases():
        median = sorted(milliseconds(exc) for _ in range(3))[1]
        worst[name] = max(worst.get(name, (0, "")), (median, unit))
    for name, (median, unit) in worst.items():
        print(f"{median:6.1f} ms  {name}", repr(unit) if unit else "")
