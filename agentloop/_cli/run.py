"""`agentloop run`: one run of the user's own agent, and the approvals that it asks for."""

import asyncio
import contextlib
import json
import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TextIO

from agentloop._cli.endings import STOPS, BadInput
from agentloop._cli.inputs import agent_at, prompt_from, store_at
from agentloop._cli.terminal import Terminal
from agentloop._cli.timeline import Timeline
from agentloop._loop.agent import Agent
from agentloop._loop.conversation import Conversation
from agentloop._redaction import describe
from agentloop._types.events import Event
from agentloop._types.messages import ToolCall, UserMessage
from agentloop._types.serialise import dump_messages


def run(given: Namespace, runner: asyncio.Runner) -> int:
    with open(os.dup(1), "w", encoding=sys.stdout.encoding) as out:
        os.dup2(2, 1)  # what a tool or its subprocess prints is no event, so it goes to stderr
        return _run(given, runner, out)


def _run(given: Namespace, runner: asyncio.Runner, out: TextIO) -> int:
    if bool(given.store) != bool(given.id) or ((given.resume or given.tenant) and not given.store):
        raise BadInput("A stored conversation needs both --store and --id.")
    if given.resume and given.prompt:
        raise BadInput("--resume takes no prompt. Leave one of them out.")
    timeline = Timeline(Terminal(out), full=given.full)

    def write(line: str) -> None:
        print(line, file=out, flush=True)

    def report(event: Event) -> None:
        write(event.to_json()) if given.json else timeline.event(event)

    with contextlib.ExitStack() as stack:
        stack.callback(timeline.terminal.end_row)
        agent = agent_at(given.agent, given.model)
        prompt = None if given.resume else prompt_from(given.prompt)
        conversation = _opened(agent, given, runner, stack)
        if prompt and not given.json:
            timeline.message(UserMessage(prompt))
        start = conversation.run(prompt, on_event=report) if prompt else None
        try:
            result = runner.run(start or conversation.resume(on_event=report))
            while result.pending and (approvals := _ask(result.pending, timeline)):
                result = runner.run(conversation.resume(approvals=approvals, on_event=report))
        except Exception as error:
            if given.json:
                fields = {"error_type": type(error).__name__, "message": describe(error)}
                write(json.dumps({"type": "error", **fields}))
            raise
        if not given.json:
            for call in result.pending:
                timeline.pending(call)
            timeline.stop(result.stop_reason, conversation.usage, result.error)
    return STOPS[result.stop_reason][0]


def _opened(
    agent: Agent[Any], given: Namespace, runner: asyncio.Runner, stack: contextlib.ExitStack
) -> Conversation[Any]:
    """It is saved and closed with the stack, however the run ends."""
    store = store_at(given.store, given.tenant) if given.store else None
    conversation = agent.conversation(id=given.id, store=store)
    stack.callback(lambda: runner.run(agent.aclose()))
    if store:
        stack.callback(lambda: runner.run(store.aclose()))
    if given.save:
        path = Path(given.save)
        try:
            path.open("a").close()  # found out before anything is paid for
        except OSError as error:
            raise BadInput(
                f"Cannot write {given.save!r}: {error.strerror}. Choose another."
            ) from None
        stack.callback(
            lambda: conversation.messages and path.write_text(dump_messages(conversation.messages))
        )
    return conversation


def _ask(calls: Sequence[ToolCall], timeline: Timeline) -> dict[str, bool | str]:
    """Only a terminal can approve: piped text never does. With none, nothing is decided."""
    approvals: dict[str, bool | str] = {}
    timeline.terminal.end_row()
    with contextlib.ExitStack() as stack:
        if not sys.stderr.isatty():
            return approvals
        try:
            keys = sys.stdin if sys.stdin.isatty() else stack.enter_context(open("/dev/tty"))
        except OSError:
            return approvals
        asking = Timeline(Terminal(sys.stderr))
        for call in calls:
            asking.pending(call)
            asking.terminal.question("Run it? [y/N, or type a reason to deny] ")
            if not (answer := keys.readline()):
                break
            word = answer.strip()
            approvals[call.id] = {"y": True, "yes": True, "n": False, "no": False}.get(
                word.lower(), word or False
            )
    return approvals
