"""Runs the tool tasks, and counts those that finish, the repairs, and the messages heeded."""

import itertools
from collections import Counter

import structlog
from tool_tasks import TASKS

from agentloop import (
    Agent,
    AssistantMessage,
    Client,
    ErrorRegistry,
    Limits,
    Provider,
    Severity,
    ToolResultMessage,
    UserMessage,
)
from agentloop.testing import ScriptedModel

MODEL_REPLIES = 4
"""How many replies the real model may give in one task."""


async def run_task(url, task):
    """The run's result, and the repairs that were made."""
    script = ScriptedModel(task.first)

    async def scripted_first(call_args, send):
        if len(script.calls) < len(task.first):
            return await script.generate(call_args)
        return await send(call_args)

    providers = {"local": Provider(api="openai-chat", base_url=f"{url}/v1")}
    async with Client(providers=providers, around_request=scripted_first) as client:
        agent = Agent(
            "local:smollm2",
            client=client,
            tools=task.tools(),
            errors=ErrorRegistry(backoff=0),
            limits=Limits(steps=len(task.first) + MODEL_REPLIES),
            temperature=0,
            max_tokens=64,
        )
        with structlog.testing.capture_logs() as logs:
            result = await agent.run(task.prompt)
    return result, [line["repair"] for line in logs if line["event"] == "call_repaired"]


def is_finished(task, result):
    return result.stop_reason is task.ends and task.answer in result.text.lower()


def reactions(group, task, messages):
    """For each message of agentloop's that the real model answered: its kind, and if it obeyed."""
    replies = [at for at, m in enumerate(messages) if isinstance(m, AssistantMessage)]
    scripted = sum(not isinstance(reply, str) for reply in task.first)  # text ones are not kept
    for at in replies[scripted:]:
        told, reply = messages[at - 1], messages[at]
        results = messages[at + 1].results if reply.tool_calls else ()
        succeeded = any(not result.is_error for result in results)
        earlier = [c for m in messages[:at] for c in getattr(m, "tool_calls", ())]
        repeated = any(
            (old.name, old.arguments) == (new.name, new.arguments)
            for old, new in itertools.product(earlier, reply.tool_calls)
        )
        if isinstance(told, UserMessage) and told.internal:
            if group == "No usable reply":
                yield "An unusable reply", succeeded or task.answer in reply.text.lower()
            else:
                yield "The repeat warning", not repeated
        elif isinstance(told, ToolResultMessage) and (error := told.results[-1]).is_error:
            if error.withdrawn:
                yield "A withdrawn tool", all(c.name != error.tool for c in reply.tool_calls)
            elif error.severity is Severity.TRANSIENT:
                yield "A transient error", repeated
            elif error.error_type in ("UnknownTool", "InvalidArguments"):
                yield f"`{error.error_type}`", succeeded
            elif task.answer:
                yield "The tool's own error", succeeded


def transcript(messages):
    for message in messages:
        if isinstance(message, UserMessage):
            yield f"  user: {message.content!r}"
        elif isinstance(message, AssistantMessage):
            calls = [f"{call.name}({call.arguments})" for call in message.tool_calls]
            yield f"  model: {' '.join([message.text, *calls]).strip()!r}"
        else:
            yield from (f"  result: {result.content!r}" for result in message.results)


async def measure_tool_use(url, transcripts):
    """Prints the tables, and writes every conversation to the file `transcripts`."""
    repairs, told, heeded = Counter(), Counter(), Counter()
    print("| Tasks | Finished |\n|---|--:|")
    with transcripts.open("w", encoding="utf-8", buffering=1) as file:
        for group, tasks in TASKS.items():
            finished = 0
            for task in tasks:
                result, repaired = await run_task(url, task)
                finished += is_finished(task, result)
                repairs.update(repaired)
                for kind, obeyed in reactions(group, task, result.messages):
                    told[kind] += 1
                    heeded[kind] += obeyed
                heading = f"{group}: {result.stop_reason}, finished={is_finished(task, result)}"
                print(heading, *transcript(result.messages), sep="\n", file=file)
            print(f"| {group} | {finished} of {len(tasks)} |", flush=True)
    print("\n| Message | Heeded |\n|---|--:|")
    for kind, count in told.items():
        print(f"| {kind} | {heeded[kind]} of {count} |")
    print(f"\nRepairs: {dict(repairs) or 'none'}. The conversations are in {transcripts}.")
