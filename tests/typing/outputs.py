"""Only type-checked. A wrong line carries an ignore, which strict mode reports if it is unused."""

from typing import Any, Literal, assert_type

from pydantic import BaseModel

from agentloop import (
    Agent,
    Behavior,
    CallArgs,
    Context,
    Conversation,
    Ladder,
    Model,
    RetryStrategy,
    SelfCorrect,
    SwitchModel,
    get_response,
    tool,
)
from agentloop.testing import ScriptedModel

MODEL = "openai:gpt-5"


class Report(BaseModel):
    title: str


class Counted(RetryStrategy[int]):
    async def decide(
        self, call_args: CallArgs, attempt_number: int, model_output: str
    ) -> tuple[Behavior, CallArgs, int | None]:
        return Behavior.RETURN, call_args, len(model_output)


def words(text: str) -> list[str]:
    return text.split()


async def score(text: str) -> float:
    return float(text)


@tool(idempotent=True)
async def find(order_id: int, context: Context[Report]) -> str:
    assert_type(context.deps, Report)
    return context.deps.title


async def outputs_keep_their_type() -> None:
    assert_type((await Agent(MODEL, tools=[find, words]).run("")).output, str)
    assert_type((await Agent(MODEL, output_type=Report).run("")).output, Report)
    assert_type((await Agent(MODEL, output_type=list[Report]).run("")).output, list[Report])
    assert_type((await Agent(MODEL, output_type=Report | None).run("")).output, Report | None)
    assert_type((await Agent(MODEL, output_type=Literal["a"]).run("")).output, Literal["a"])
    assert_type((await Agent(MODEL, retry_strategy=Counted()).run("")).output, int)

    agent = Agent(MODEL, retry_strategy=Ladder(Report, SelfCorrect(), (SwitchModel(MODEL),)))
    assert_type((await agent.run("")).output, Report)
    assert_type((await agent.replace(temperature=1).conversation().resume()).output, Report)
    async with agent.stream("") as events:
        assert_type(events.result.output, Report)


async def responses_keep_their_type() -> None:
    assert_type((await get_response("", model=MODEL)).result, str)
    assert_type((await get_response("", model=MODEL, output_type=Report)).result, Report)
    assert_type((await get_response("", model=MODEL, retry_strategy=Ladder(Report))).result, Report)
    assert_type(Ladder(words), Ladder[list[str]])
    assert_type(Ladder(score), Ladder[float])


async def a_tool_keeps_its_signature(context: Context[Report]) -> Model:
    assert_type(await find(7, context), str)
    await find("7", context)  # type: ignore[arg-type]  # pyright: ignore
    return ScriptedModel(["a Model"])


class Shop:
    name = "shop"


class Branch(Shop): ...


class Reporter(Agent[Report]): ...


def greeting(context: Context[Shop]) -> str:
    return context.deps.name


def on_topic(report: Report, context: Context[Shop]) -> None: ...


async def replace_follows_the_output(agent: Agent[Report], changes: dict[str, Any]) -> None:
    assert_type(agent.replace(output_type=int), Agent[int])
    assert_type(agent.replace(output_type=list[int], temperature=1), Agent[list[int]])
    assert_type(agent.replace(output_type=int | None), Agent[int | None])
    assert_type(agent.replace(retry_strategy=Counted()), Agent[int])
    assert_type(agent.replace(retry_strategy=Ladder(words)), Agent[list[str]])
    assert_type(agent.replace(output_type=None), Agent[Any])
    assert_type(agent.replace(retry_strategy=None), Agent[Any])
    assert_type(Reporter(MODEL).replace(model=MODEL, retry_strategy=Ladder(Report)), Reporter)
    await agent.replace(**changes).run("")
    agent.replace(temprature=1)  # type: ignore[call-overload]  # pyright: ignore
    agent.replace(temperature="hot")  # type: ignore[call-overload]  # pyright: ignore


async def deps_are_checked_once_their_type_is_known() -> None:
    agent: Agent[Report, Shop] = Agent(MODEL, output_type=Report)
    await agent.run("", deps=Branch())
    await agent.run("", deps="shop")  # type: ignore[arg-type]  # pyright: ignore
    agent.stream("", deps=1)  # type: ignore[arg-type]  # pyright: ignore
    await agent.replace(output_type=int).run("", deps=1)  # type: ignore[arg-type]  # pyright: ignore
    conversation = agent.conversation()
    await conversation.resume()
    await conversation.run("", deps=1)  # type: ignore[arg-type]  # pyright: ignore
    await conversation.resume(deps=1)  # type: ignore[arg-type]  # pyright: ignore
    await conversation.start(deps=1)  # type: ignore[arg-type]  # pyright: ignore
    await conversation.wrap_up(deps=1)  # type: ignore[arg-type]  # pyright: ignore
    await conversation.send("", deps=1)  # type: ignore[arg-type]  # pyright: ignore
    await Agent[str, Shop](MODEL).run("", deps=1)  # type: ignore[arg-type]  # pyright: ignore


async def annotations_without_deps_accept_any(typed: Agent[Report, Shop]) -> Conversation[Report]:
    plain: Agent = Agent(MODEL, instructions=greeting)
    await plain.run("", deps=1)
    await Agent(MODEL, instructions=lambda context: context.deps.name).run("", deps=1)
    await Agent(MODEL, instructions="Be brief.").run("", deps=1)
    agents: list[Agent[Report]] = [typed]
    return agents[0].conversation()


class Wrapper(Agent[Report]):
    def __init__(self, **settings: Any) -> None:
        super().__init__(MODEL, output_type=Report, **settings)


async def settings_can_be_passed_on(settings: dict[str, Any], kind: type[Report] | None) -> None:
    await Agent(MODEL, **settings).run("")
    await Agent(model=MODEL, output_type=kind).run("")
    await get_response("", model=MODEL, **settings)
    Agent(MODEL, temprature=1)  # type: ignore[call-overload]  # pyright: ignore


def verify_gets_the_checked_type() -> None:
    assert_type(Ladder(Report, verify=on_topic), Ladder[Report])
    assert_type(Ladder(Report, verify=lambda report, context: report.title), Ladder[Report])
    Ladder(words, verify=on_topic)  # type: ignore[arg-type]  # pyright: ignore
