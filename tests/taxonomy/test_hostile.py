"""Nothing that a tool can raise, and no arguments, may break or stall judging and describing."""

import asyncio
from collections.abc import Mapping

import pytest

from agentloop import ErrorRegistry, Severity
from agentloop._redaction import MAX_ERROR_CHARS, describe, redact
from tests.taxonomy.shapes import caused, http, refused, severity, shaped


def wrapped(exc, times, wrap):
    for _ in range(times):
        exc = wrap(exc)
    return exc


@pytest.mark.parametrize(
    "wrap",
    [lambda e: caused(RuntimeError("x"), e), RuntimeError, lambda e: ExceptionGroup("x", [e, e])],
)
def test_evidence_is_found_a_thousand_deep(wrap):
    exc = wrapped(http(401), 1_000, wrap)
    assert severity(exc) == "unfixable"
    assert describe(exc).startswith(type(exc).__name__)


def test_a_message_that_doubles_at_each_level_is_not_built():
    exc = wrapped(http(401), 200, lambda e: ValueError(e, e))
    assert severity(exc) == "unfixable"
    assert describe(exc).startswith("ValueError")


def test_a_cycle_ends():
    first, second = RuntimeError(), http(503)
    caused(first, caused(second, first))
    assert severity(first) == "transient"
    assert "503" in describe(first)
    member = ValueError()
    group = ExceptionGroup("", [member])
    assert severity(caused(member, group)) == "fixable"
    assert describe(group).startswith("ExceptionGroup")


def test_a_chain_that_never_ends_is_given_up():
    class Endless(Exception):
        @property
        def __cause__(self):
            return Endless()

    assert severity(Endless()) == "fixable"


def test_one_bad_member_among_thousands_decides():
    group = ExceptionGroup("", [ValueError(n) for n in range(2_000)] + [http(401)])
    assert severity(group) == "unfixable"
    assert describe(group).endswith("and 1996 more")


@pytest.mark.parametrize(
    "unit",
    ["a", "a:", "://a:", "?a=", "password='", "eyJ", " ", "\n", "\\", 'File "a', "a.", "-p "],
)
def test_ten_megabytes_of_anything_are_judged_and_capped(unit):
    text = unit * (10_000_000 // len(unit))
    assert severity(ConnectionError(text), text=text[:50_000]) in ("transient", "fixable")
    assert len(describe(ValueError(text))) <= MAX_ERROR_CHARS
    assert len(redact(text, 100)) <= 100


@pytest.mark.parametrize("failure", [RuntimeError, SystemExit, asyncio.CancelledError])
def test_what_can_be_read_still_counts_when_the_rest_raises(failure):
    class Hostile(ConnectionError):
        def __getattribute__(self, name):
            raise failure

        def __str__(self):
            raise failure

    errors = ErrorRegistry()
    outcome = errors.classify(Hostile(), arguments={"n": 1}).severity, describe(Hostile())
    assert outcome == (Severity.TRANSIENT, "Hostile")
    errors.register("Hostile", Severity.UNFIXABLE)
    assert errors.classify(Hostile()).severity is Severity.UNFIXABLE


def test_attributes_of_the_wrong_kind_are_no_evidence():
    loop = []
    loop.append(loop)
    odd = {"status_code": "x", "response": 7, "headers": [1], "body": loop, "cmd": 3, "url": b"?"}
    assert severity(shaped("odd.AuthenticationError", **odd), n=1) == "unfixable"


def test_a_host_is_found_in_deeply_nested_or_cyclic_arguments():
    nested = wrapped("https://api.shop.test", 2_000, lambda inner: {"next": [inner]})
    assert severity(refused(), given=nested) == "fixable"
    loop = {"url": "https://api.shop.test"}
    loop["self"] = loop
    assert severity(refused(), given=loop) == "fixable"


def test_arguments_too_many_to_read_stop_no_run_over_a_host():
    assert severity(refused(), rows=[*range(1_000_000), "https://api.shop.test"]) == "fixable"
    assert severity(OSError(28, "No space left"), rows=list(range(1_000_000))) == "unfixable"


def test_a_large_payload_does_not_hide_that_the_backend_is_the_tools_own():
    rows = [{"name": f"row {n}", "price": n} for n in range(1_000)]
    assert severity(http(401), rows=rows, text="word " * 2_000_000) == "unfixable"


def test_arguments_that_raise_are_survived():
    class Unreadable(Mapping):
        __getitem__ = __iter__ = __len__ = lambda *_: 1 / 0

    assert ErrorRegistry().classify(http(401), arguments=Unreadable()).recognised
