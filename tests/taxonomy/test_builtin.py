import errno
import socket
import subprocess
import time
from email.utils import formatdate

import httpx
import pytest

from agentloop import ErrorRegistry, ModelError
from tests.taxonomy.cases import CASES, WITHOUT_ARGUMENTS
from tests.taxonomy.shapes import caused, http, refused, severity, shaped, verdict


@pytest.mark.parametrize(
    ("expected", "exc"), [(label, exc) for label, cases in CASES.items() for exc in cases]
)
def test_evidence_decides_with_nothing_registered(expected, exc):
    found = verdict(exc, order_id=7)
    assert (found.severity, found.recognised) == (expected, True), found.rule


@pytest.mark.parametrize(
    "exc",
    [
        AttributeError("'NoneType' object has no attribute 'timeout'"),
        NameError("connection"),
        TypeError("unauthorized"),
        shaped("shop.SeatUnavailable"),
        shaped("shop.Odd", code=503, errno=111),
    ],
)
def test_likely_bugs_are_not_recognised(exc):
    found = verdict(exc)
    assert (found.severity, found.recognised) == ("fixable", False)


@pytest.mark.parametrize("said", ["invalid api key", "insufficient_quota", "ThrottlingException"])
def test_an_error_that_repeats_the_models_input_is_no_evidence(said):
    exc = http(400, {"error": said})
    assert severity(exc, status="open") != "fixable"
    assert severity(exc, status=said) == "fixable"


def test_the_rule_names_its_evidence():
    assert verdict(http(401)).rule == "the service rejected the tool's credentials (http 401)"


@pytest.mark.parametrize(
    ("exc", "seconds"),
    [
        (http(429, headers={"Retry-After": "12"}), 12),
        (http(503, headers={"retry-after-ms": "250"}), 0.25),
        (http(503, headers={"Retry-After": "Wed, 21 Oct 2015 07:28:00 GMT"}), 0),
        (http(429, {"details": [{"retryDelay": "7s"}]}), 7),
        (http(429, headers={"RateLimit-Remaining": "0", "RateLimit-Reset": "30"}), 30),
        (caused(RuntimeError(), ModelError(kind="rate_limit", retry_after=3)), 3),
        *((http(429, headers={"Retry-After": bad}), None) for bad in ("soon", "-1", "nan", "inf")),
    ],
)
def test_the_wait_is_read_wherever_the_service_put_it(exc, seconds):
    assert verdict(exc).retry_after == seconds


def test_a_date_to_retry_at_becomes_a_wait():
    exc = http(503, headers={"Retry-After": formatdate(time.time() + 3600, usegmt=True)})
    assert 3000 < verdict(exc).retry_after <= 3600


@pytest.mark.parametrize(
    ("exc", "unknown"),
    [
        (http(502), True),
        (httpx.ReadTimeout(""), True),
        (ConnectionResetError(errno.ECONNRESET, "reset"), True),
        (refused(), False),
        (socket.gaierror(socket.EAI_NONAME, "unknown"), False),
        (http(429), False),
    ],
)
def test_the_outcome_is_unknown_once_a_request_may_have_arrived_whoever_chose_the_host(
    exc, unknown
):
    own, chosen = verdict(exc), verdict(exc, url="https://api.shop.test/v1/orders")
    assert (own.severity, own.outcome_unknown) == ("transient", unknown)
    assert (chosen.severity, chosen.outcome_unknown) == ("fixable", unknown)


def test_a_body_that_has_not_been_read_is_left_alone():
    class Unread:
        status_code = 429

        @property
        def text(self):
            reads.append("text")

        content = data = text

    reads = []
    assert severity(shaped("client.HTTPError", response=Unread())) == "transient"
    assert reads == []


@pytest.mark.parametrize("status", [403, 429])
@pytest.mark.parametrize(
    ("message", "headers", "severity"),
    [
        ("Monthly quota exceeded", {}, "unfixable"),
        ("You exceeded your current quota", {"retry-after": "7"}, "transient"),
    ],
)
def test_a_spent_month_and_a_pause_are_told_apart_under_either_status(
    status, message, headers, severity
):
    request = httpx.Request("GET", "https://api.test/")
    response = httpx.Response(status, json={"message": message}, headers=headers)
    error = httpx.HTTPStatusError("failed", request=request, response=response)
    assert ErrorRegistry().classify(error).severity == severity


@pytest.mark.parametrize("name", ["InsufficientCreditError", "UnauthorizedError", "SessionTimeout"])
def test_an_applications_own_error_is_not_judged_by_its_name(name):
    assert ErrorRegistry().classify(type(name, (ValueError,), {})("no")).severity == "fixable"
    assert ErrorRegistry().classify(type(name, (Exception,), {})("no")).severity == "fixable"


def test_a_typo_inside_a_script_is_fixable(tmp_path):
    (tmp_path / "build.sh").write_text("pyhton build.py\n")
    with pytest.raises(subprocess.CalledProcessError) as failed:
        subprocess.run(["sh", "build.sh"], cwd=tmp_path, capture_output=True, check=True)
    assert ErrorRegistry().classify(failed.value).severity == "fixable"


@pytest.mark.parametrize("exc", WITHOUT_ARGUMENTS)
def test_a_bare_refusal_is_unfixable_only_if_the_model_chose_nothing(exc):
    assert severity(exc) == "unfixable"
    assert severity(exc, order_id=7) == "fixable"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("db credentials rejected: user=svc host=10.0.0.5", "unfixable"),
        ("credentials rejected: 401", "unfixable"),
        ("API key expired: see the dashboard", "unfixable"),
        ("api key missing: ask an administrator", "unfixable"),
        ("Cannot rotate it. API key k1 expired: false", "fixable"),
    ],
)
def test_a_colon_may_follow_the_word_that_decides(text, expected):
    assert verdict(RuntimeError(text), order_id=7).severity == expected
