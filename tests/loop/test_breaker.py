import asyncio

from agentloop import Agent, CircuitBreaker, Limits, TransientError, UnfixableError, tool
from agentloop.testing import ScriptedModel
from tests.loop.scripts import call, error_types, playing, results


def guarded(work, **settings):
    model = ScriptedModel(lambda args: "Done." if results(args) else call("work"))
    return Agent(model, tools=[work], breaker=CircuitBreaker(**settings))


async def test_500_runs_do_not_each_find_out_that_a_backend_is_down(clock):
    work = playing(TransientError("backend down"))
    agent = guarded(tool(work, idempotent=True), failures=5)
    done = await asyncio.gather(*(agent.run("Go") for _ in range(500)))
    assert {result.stop_reason for result in done} == {"unfixable_error"}
    assert len(work.times) <= 500  # those under way together; not 3 tries each
    before, late = clock(), await agent.run("Go")
    assert (error_types(late), clock()) == (["CircuitOpen"], before)
    assert "backend down" in late.error.message


async def test_after_the_pause_one_call_probes():
    work = playing(UnfixableError(), "ok")
    agent = guarded(work, failures=1, pause=0.05)
    await agent.run("Go")
    await asyncio.sleep(0.06)
    done = await asyncio.gather(*(agent.run("Go") for _ in range(3)))
    assert [error_types(each) for each in done] == [[None], ["CircuitOpen"], ["CircuitOpen"]]
    assert (await agent.run("Go")).output == "Done."


async def test_fixable_failures_never_count():
    agent = guarded(playing(ValueError()), failures=1)
    assert [error_types(await agent.run("Go")) for _ in range(3)] == [["ValueError"]] * 3


async def test_one_tenants_bad_key_does_not_close_the_tool_for_others():
    agent = guarded(playing(UnfixableError(), "ok"), failures=1, key=lambda context: context.deps)
    seen = [error_types(await agent.run("Go", deps=tenant)) for tenant in "aba"]
    assert seen == [["UnfixableError"], [None], ["CircuitOpen"]]


async def test_the_oldest_circuit_is_forgotten():
    settings = {"failures": 1, "key": lambda context: context.deps, "max_circuits": 2}
    agent = guarded(playing(UnfixableError()), **settings)
    seen = [error_types(await agent.run("Go", deps=tenant))[0] for tenant in "abcca"]
    assert seen[3:] == ["CircuitOpen", "UnfixableError"]


async def test_cancellations_never_open_a_circuit(clock):
    child = Agent(ScriptedModel(lambda args: "Paid.", delay=5))
    billing = child.as_tool(name="billing", idempotent=False)
    model = ScriptedModel(lambda args: "Done." if results(args) else call("billing", task="Pay"))
    agent = Agent(model, tools=[billing], breaker=CircuitBreaker(failures=1))
    await agent.run("Go", limits=Limits(seconds=1))
    assert (await agent.run("Go")).output == "Done."


async def test_one_runs_limit_does_not_open_a_sub_agents_circuit():
    pay = tool(playing("paid"), idempotent=False)
    child = Agent(ScriptedModel(lambda a: "Paid." if results(a) else call("work")), tools=[pay])
    model = ScriptedModel(lambda args: "Done." if results(args) else call("billing", task="Pay"))
    agent = Agent(model, tools=[child.as_tool(name="billing")], breaker=CircuitBreaker(failures=1))
    assert (await agent.run("Go", limits=Limits(steps=2))).stop_reason == "unfixable_error"
    assert (await agent.run("Go")).output == "Done."
