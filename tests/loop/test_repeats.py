import itertools
import socket
import subprocess
import uuid

import httpx
import pytest

from agentloop import Agent, FixableError, Limits, tool
from agentloop.testing import ScriptedModel
from tests.loop.scripts import call, notes, playing, results


def same(args):
    return call("work")


def varied(args):
    return call("work", job=len(args.messages))


@pytest.mark.parametrize(
    ("script", "outcome", "reason", "steps"),
    [
        (same, ValueError("no"), "repeated_failure", 3),
        (varied, ValueError("no"), "repeated_failure", 9),
        (lambda args: call("unknown"), None, "repeated_failure", 3),
        (same, "Error: no", "no_progress", 10),
    ],
)
async def test_a_run_in_circles_is_warned_and_then_stopped(script, outcome, reason, steps):
    model = ScriptedModel(script)
    result = await Agent(model, tools=[playing(outcome)]).run("Go")
    assert (result.stop_reason, len(model.calls)) == (reason, steps)
    assert not notes(model.calls[-2])
    assert "will be stopped" in notes(model.calls[-1])[0]


async def test_a_request_id_in_the_error_does_not_hide_a_repeat():
    work = playing(*(ValueError(f"refused, request {uuid.UUID(int=7**n)}") for n in range(40, 45)))
    result = await Agent(ScriptedModel(same), tools=[work]).run("Go")
    assert (result.stop_reason, len(work.times)) == ("repeated_failure", 3)


async def test_repeats_can_be_turned_off():
    agent = Agent(ScriptedModel(same), tools=[playing(ValueError())], limits=Limits(repeats=None))
    result = await agent.run("Go")
    assert (result.stop_reason, notes(result)) == ("step_limit", [])


async def test_a_research_run_survives_five_dead_urls():
    async def fetch(url: str):
        async with httpx.AsyncClient(trust_env=False, verify=False) as client:
            return (await client.get(url)).text

    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        urls = [f"http://127.0.0.1:{dead.getsockname()[1]}/{page}" for page in range(5)]
        model = ScriptedModel([*(call("fetch", url=url) for url in urls), "Done."])
        result = await Agent(model, tools=[fetch]).run("Go")
    assert (result.output, [r.severity for r in results(result)]) == ("Done.", ["fixable"] * 5)


async def test_an_edit_and_test_cycle_survives_five_failures():
    def edit(text: str):
        return "saved"

    test = playing(*[subprocess.CalledProcessError(1, ["pytest"])] * 5, "passed")
    cycles = ([call("edit", text=str(n)), call("work")] for n in range(6))
    model = ScriptedModel([*itertools.chain(*cycles), "Done."])
    result = await Agent(model, tools=[edit, test]).run("Go")
    assert (result.output, notes(result)) == ("Done.", [])


async def test_a_job_can_be_polled_twenty_times():
    model = ScriptedModel([*(call("work") for _ in range(20)), "Done."])
    result = await Agent(model, tools=[tool(playing("running"), polls=True)]).run("Go")
    assert (result.output, notes(result)) == ("Done.", [])


async def repeat(outcomes, script=None, **options):
    """Make one call for each outcome, and then answer."""
    script = script or [call("work", job=1) for _ in outcomes]
    work = tool(playing(*outcomes), **options)
    result = await Agent(ScriptedModel([*script, "Done."]), tools=[work]).run("Go")
    return result.stop_reason, len(work.function.times)


def series(form):
    return [form.format(n=n, id=uuid.uuid5(uuid.NAMESPACE_OID, str(n))) for n in range(1, 31)]


@pytest.mark.parametrize(
    ("form", "calls"),
    [
        ("locked at 2026-03-01T10:00:{n:02}.{n}Z", 3),
        ("rejected (attempt {n})", 3),
        ("gave up after {n}.5s, trace {id}", 3),
        ("<Job object at 0x7f3a2b1c{n:04x}> is closed", 3),
        ("rejected; {n} failures so far", 9),
        ("error #{n} in worker-{n}", 9),
    ],
)
async def test_a_changing_time_or_counter_does_not_hide_a_repeated_failure(form, calls):
    assert await repeat([ValueError(text) for text in series(form)]) == ("repeated_failure", calls)


async def test_a_changing_time_does_not_hide_a_tool_that_fails_for_any_arguments():
    errors = [ValueError(text) for text in series("[10:00:{n:02}] rejected, request {id}")]
    script = [call("work", job=n) for n in range(30)]
    assert await repeat(errors, script) == ("repeated_failure", 9)


@pytest.mark.parametrize("form", ["no order {n}", "no order {id}", "404 for /find?q={id}"])
async def test_errors_that_name_different_arguments_are_different(form):
    async def find(what: str):
        raise LookupError(what)

    model = ScriptedModel([*(call("find", what=text) for text in series(form)), "Done."])
    result = await Agent(model, tools=[find]).run("Go")
    assert (result.output, notes(result)) == ("Done.", [])


async def test_errors_are_compared_before_redaction():
    errors = [ValueError(f"no page /find?q={letter}") for letter in "abcdefghijkl"]
    assert await repeat(errors) == ("completed", 12)


@pytest.mark.parametrize(
    ("form", "idempotent"),
    [
        ("3 passed in 0.{n}s", None),
        ('{{"rows": [], "elapsed_ms": {n}, "request_id": "{id}"}}', None),
        ('{{"status": "ok", "checked": "2026-03-01T10:00:{n:02}Z"}}', None),
        ("row\n" * 2_000 + "took {n:02} ms", None),
        ("{id}", False),
        ("Sent, receipt {n}", False),
        ("queued as msg_{n}", False),
        ('{{"ok": true, "messageId": {n}, "ts": "1767225600.{n:06}"}}', False),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_a_changing_duration_or_receipt_is_not_progress(form, idempotent):
    assert await repeat(series(form), idempotent=idempotent) == ("no_progress", 10)


@pytest.mark.parametrize("idempotent", [None, False])
@pytest.mark.parametrize(
    "form",
    [
        "{n}",
        '{{"count": {n}, "took": "3 ms"}}',
        "page {n} of 30",
        "times: {n}",
        "{n}% done, {n} s left",
        "a{n} b{n} c{n} d{n} e{n} f{n}",
        "row\n" * 500 + "{n}" + "row\n" * 500,
    ],
    ids=lambda value: value[:30],
)
async def test_pages_and_counters_are_progress(form, idempotent):
    assert await repeat(series(form), idempotent=idempotent) == ("completed", 30)


@pytest.mark.parametrize("form", ["2026-03-01T10:00:{n:02}", "{id}"])
async def test_a_time_or_an_id_that_is_the_whole_result_is_progress(form):
    assert await repeat(series(form)) == ("completed", 30)


async def test_a_rising_percentage_in_an_error_is_not_a_repeat():
    assert await repeat([ValueError(t) for t in series("only {n}% built")]) == ("completed", 30)


async def test_many_different_edits_with_the_same_failing_check_finish():
    def edit(text: str):
        return "saved"

    check = playing(*[ValueError("the check failed")] * 12, "passed")
    cycles = ([call("edit", text=str(n)), call("work")] for n in range(13))
    model = ScriptedModel([*itertools.chain(*cycles), "Done."])
    result = await Agent(model, tools=[edit, check]).run("Go")
    assert (result.output, notes(result)) == ("Done.", [])


async def test_the_same_edit_with_the_same_failing_check_is_stopped():
    def edit(text: str):
        return "saved"

    model = ScriptedModel([*(c for _ in range(9) for c in (call("edit", text="a"), call("work")))])
    result = await Agent(model, tools=[edit, playing(ValueError("failed"))]).run("Go")
    assert (result.stop_reason, len(model.calls)) == ("repeated_failure", 6)


async def test_not_ready_errors_between_polls_finish():
    status = tool(playing("running"), name="status", polls=True)
    download = playing(*[ValueError("not ready")] * 12, "the file")
    cycles = ([call("status"), call("work")] for _ in range(13))
    model = ScriptedModel([*itertools.chain(*cycles), "Done."])
    result = await Agent(model, tools=[status, download]).run("Go")
    assert (result.output, notes(result)) == ("Done.", [])


@pytest.mark.parametrize(
    ("first", "second", "runs"),
    [(1, True, 2), ({"on": [0]}, {"on": [False]}, 2), (1, 1.0, 1), (True, True, 1)],
)
async def test_a_boolean_is_not_the_same_argument_as_a_number(first, second, runs):
    sent = []

    @tool(idempotent=False)
    async def send(value):
        sent.append(value)

    script = [[call("send", value=first), call("send", value=second)], "Done."]
    await Agent(ScriptedModel(script), tools=[send]).run("Go")
    assert len(sent) == runs


async def test_calls_with_1_and_true_are_counted_apart():
    async def check(value):
        raise FixableError("No.")

    script = [*(call("check", value=value) for value in (1, True, 1, True)), "Done."]
    assert (await Agent(ScriptedModel(script), tools=[check]).run("Go")).output == "Done."
