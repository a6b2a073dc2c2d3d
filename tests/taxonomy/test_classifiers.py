import asyncio
import errno
import logging
import subprocess

import pytest

from agentloop import Agent, ErrorFacts, ErrorRegistry, FixableError, Severity, ToolCall, tool
from agentloop.mcp import ToolError
from agentloop.testing import ScriptedModel
from tests.taxonomy.shapes import caused, http, refused, shaped


def facts_of(exc, **arguments):
    errors, seen = ErrorRegistry(), []
    errors.classifier(seen.append)
    errors.classify(exc, tool="look", arguments=arguments)
    return seen[0]


def test_a_classifier_gets_the_facts_of_the_whole_chain():
    answer = http(403, {"error": {"type": "billing", "code": "plan_expired"}}, {"Retry-After": "4"})
    exc = caused(RuntimeError("Lookup failed"), answer)
    facts = facts_of(exc, order_id=7)
    assert isinstance(facts, ErrorFacts)
    assert (facts.exception, facts.tool, facts.arguments) == (exc, "look", {"order_id": 7})
    assert (facts.status, facts.code, facts.retry_after) == (403, "plan_expired", 4)
    assert (facts.target, facts.chosen_by_model) == ("api.shop.test", False)
    assert "Lookup failed" in facts.text
    assert "billing" in facts.text
    assert "Lookup failed" not in repr(facts)


@pytest.mark.parametrize(
    ("exc", "code", "target", "chosen"),
    [
        (refused(), "ECONNREFUSED", "api.shop.test", "https://api.shop.test/v1"),
        (PermissionError(errno.EACCES, "no", "/srv/a.md"), "EACCES", "/srv/a.md", "a.md"),
        (subprocess.CalledProcessError(2, ["render", "x"]), "2", "render", "render x"),
        (shaped("db.Error", sqlstate="40P01"), "40P01", None, "postgresql://db.test/shop"),
        (ToolError("No such order", code=-32602), "-32602", None, "https://news.test"),
    ],
)
def test_the_target_is_a_host_a_path_or_a_command(exc, code, target, chosen):
    facts = facts_of(exc, given="cats")
    assert (facts.status, facts.code, facts.target) == (None, code, target)
    assert not facts.chosen_by_model
    assert facts_of(exc, given=chosen).chosen_by_model


def test_classifiers_run_in_order_between_registered_and_built_in_rules():
    errors = ErrorRegistry()
    errors.register(KeyError, Severity.UNFIXABLE)

    @errors.classifier
    def gateway(facts):
        return Severity.TRANSIENT if facts.status == 401 else None

    errors.classifier(lambda facts: None if facts.status == 503 else Severity.FIXABLE)
    found = errors.classify(http(401, headers={"Retry-After": "2"}))
    assert (found.severity, found.retry_after) == ("transient", 2)
    assert "gateway" in found.rule
    assert gateway.__name__ == "gateway"
    assert errors.classify(http(402)).severity == "fixable"
    assert errors.classify(http(503)).severity == "transient"
    assert errors.classify(caused(RuntimeError(), KeyError())).severity == "unfixable"


def test_a_marker_comes_first_but_relayed_text_does_not():
    errors = ErrorRegistry(defaults=False)
    errors.classifier(lambda facts: Severity.UNFIXABLE)
    assert errors.classify(FixableError()).severity == "fixable"
    found = errors.classify(ToolError("no"))
    assert (found.severity, found.from_text) == ("unfixable", False)


@pytest.mark.parametrize("broken", [lambda facts: 1 / 0, lambda facts: True])
def test_a_classifier_that_raises_or_returns_nonsense_is_logged_and_passes(broken, caplog):
    errors = ErrorRegistry()
    errors.classifier(broken)
    with caplog.at_level(logging.WARNING):
        assert errors.classify(http(401)).severity == "unfixable"
    assert "error_rule_failed" in caplog.text


@pytest.mark.parametrize("given", [asyncio.sleep, "gateway"])
def test_only_a_plain_function_can_be_a_classifier(given):
    with pytest.raises(TypeError, match="plain function"):
        ErrorRegistry().classifier(given)


async def test_a_classifier_sees_a_call_that_ran_past_its_timeout():
    @tool(timeout=0.01)
    async def wait():
        await asyncio.sleep(10)

    errors = ErrorRegistry()
    agent = Agent(ScriptedModel([ToolCall(name="wait")]), tools=[wait], errors=errors)

    @errors.classifier
    def slow(facts):
        return Severity.UNFIXABLE if isinstance(facts.exception, TimeoutError) else None

    assert "slow" in (await agent.run("Go")).error.rule
