"""Time `classify` and `describe` on the errors that cost them most.

    python benchmarks/failures/timing.py

Both run on the event loop. Each figure is the median of 7 runs, in milliseconds of CPU, with a
classifier installed and after the patterns are compiled. The exit status is 1 if `classify` takes
over 25 ms for any error, or the two together over 50 ms.
"""

import statistics
import sys
import time

import httpx

from agentloop import ErrorRegistry
from agentloop._redaction import describe

HUGE = 10_000_000
PROSE = "The api key of your account has a limit, and the server sent an error to the user. "
ORDER = {"order_id": 7}


def answer(status, text):
    request = httpx.Request("GET", "https://api.shop.test/orders")
    response = httpx.Response(status, text=text, request=request)
    return httpx.HTTPStatusError(text, request=request, response=response)


def linked(exc, depth, attribute, text):
    for _ in range(depth):
        wrapper = RuntimeError(text)
        setattr(wrapper, attribute, exc)
        exc = wrapper
    return exc


def nested(depth, width):
    exc = RuntimeError(PROSE * 100)
    for _ in range(depth):
        exc = ExceptionGroup(PROSE, [exc, *(RuntimeError(PROSE) for _ in range(width - 1))])
    return exc


def group(count, make):
    return ExceptionGroup("failed", [make(n) for n in range(count)])


def cases():
    yield "an ordinary 401", answer(401, '{"error": "invalid_token"}'), ORDER
    yield "an ordinary error text", RuntimeError("Lookup failed: fetch failed"), ORDER
    yield "10,000 causes", linked(answer(503, "down"), 10_000, "__cause__", PROSE * 100), ORDER
    yield "10,000 quoted contexts", linked(OSError(), 10_000, "__context__", PROSE * 100), ORDER
    yield "groups 2,000 deep", nested(2_000, 2), ORDER
    yield "groups 50 deep and 1,000 wide", nested(50, 1_000), ORDER
    yield "a group of 100,000", group(100_000, ValueError), ORDER
    yield "a group of 5,000 answers", group(5_000, lambda n: answer(400 + n % 30, PROSE)), ORDER
    yield "a group of 5,000 classes", group(5_000, lambda n: type("E", (Exception,), {})()), ORDER
    for unit in (PROSE, "a ", "a.b:80 ", "http://a.b/ ", "Error_Code ", "天気 "):
        text = unit * (HUGE // len(unit))
        yield f"10 MB of {unit[:12]!r}", RuntimeError(text), {"text": text}
    yield "a 10 MB body", answer(403, PROSE * (HUGE // len(PROSE))), ORDER
    yield "a 10 MB key", KeyError("k" * HUGE), ORDER
    rows = [{"name": f"row {n}", "link": f"https://a{n}.shop.test/x"} for n in range(100_000)]
    yield "100,000 rows of arguments", answer(401, PROSE * 20), {"rows": rows}
    yield "100,000 numbers as arguments", RuntimeError("Rate limited"), {"n": [*range(100_000)]}
    texts = {"texts": [f"{n} {PROSE * 40}" for n in range(1_000)]}
    yield "a group and 3 MB of arguments", group(99, lambda n: RuntimeError("HTTP 503")), texts


def milliseconds(function, *args, **options):
    took = []
    for _ in range(7):
        start = time.thread_time()
        function(*args, **options)
        took.append(1000 * (time.thread_time() - start))
    return statistics.median(took)


def main():
    errors = ErrorRegistry()
    errors.classifier(lambda facts: None)
    start = time.thread_time()
    errors.classify(RuntimeError(PROSE), arguments=ORDER)
    print(f"Compiling the patterns, once: {1000 * (time.thread_time() - start):.0f} ms\n")
    print(f"{'':36}classify  describe")
    is_within = True
    for name, exc, arguments in cases():
        judging = milliseconds(errors.classify, exc, tool="look", arguments=arguments)
        describing = milliseconds(describe, exc)
        print(f"{name:36}{judging:8.1f}{describing:10.1f}")
        is_within &= judging <= 25 and judging + describing <= 50
    return 0 if is_within else 1


if __name__ == "__main__":
    sys.exit(main())
