"""Replays recorded agent runs, and counts those that agentloop would have stopped early.

The folder holds `*.jsonl.gz` files with one run on each line. docs/benchmarks.md has the format.
"""

import argparse
import asyncio
import gzip
import json
import logging
import sys
from collections import Counter, defaultdict
from pathlib import Path

from agentloop import Agent, Context, ErrorRegistry, Limits, ToolCall, tool
from agentloop.mcp import ToolError
from agentloop.testing import ScriptedModel

ERROR_TYPES = {"plain": RuntimeError, "MCP": ToolError}
MAX_SUCCESSES_CUT = 4


def exchanges(turns):
    """Split a recording into the model's replies to each prompt. An answer ends an exchange."""
    replies = []
    for turn in turns:
        if "user" not in turn:
            replies.append(turn.get("calls", []))
        if replies and not turn.get("calls"):
            yield replies
            replies = []
    if replies:
        yield replies


class Replay:
    """Plays the part of the model and of every tool in one recording."""

    def __init__(self, turns, error_type):
        self.turns, self.error_type = turns, error_type
        recorded = sorted({call["tool"] for turn in turns for call in turn.get("calls", [])})
        self.names = {name: f"tool{n}" for n, name in enumerate(recorded)}
        self.calls, self.waiting, self.played = [], [], 0
        self.executed = set()

    def reply(self, call_args):
        if not self.waiting:
            return "The recording ends here."
        self.played += 1
        return [self.tool_call(call) for call in self.waiting.pop(0)] or "An answer."

    def tool_call(self, call):
        self.calls.append(call)
        name, arguments = self.names[call["tool"]], {"recorded": call["arguments"]}
        return ToolCall(id=f"call_{len(self.calls) - 1}", name=name, arguments=arguments)

    async def execute(self, context: Context, recorded: dict):
        index = int(context.call_id.removeprefix("call_"))
        call = self.calls[index]
        self.executed.add(index)
        if call["is_error"]:
            raise self.error_type(call["result"])
        return call["result"]

    async def run(self):
        """Return how many of the recorded replies were played."""
        conversation = Agent(
            ScriptedModel(self.reply),
            tools=[tool(self.execute, name=name) for name in self.names.values()],
            errors=ErrorRegistry(backoff=0),
            limits=Limits(steps=None),
        ).conversation()
        for replies in exchanges(self.turns):
            self.waiting = replies
            if (await conversation.run("A prompt.")).stop_reason != "completed":
                break
        return self.played

    def lost_a_call(self):
        """Whether a call that worked in the recording did not run, as its tool was withdrawn."""
        return any(not c["is_error"] and n not in self.executed for n, c in enumerate(self.calls))


async def score(path, error_type):
    totals = Counter()
    with gzip.open(path, "rt", encoding="utf-8-sig") as lines:
        for run in map(json.loads, filter(str.strip, lines)):
            recorded = sum(map(len, exchanges(run["turns"])))
            replay = Replay(run["turns"], error_type)
            played = await replay.run()
            outcome = "passed" if run["success"] else "failed"
            totals[outcome] += 1
            totals[f"{outcome} cut"] += played < recorded or replay.lost_a_call()
            totals[f"{outcome} calls"] += recorded
            totals[f"{outcome} saved"] += recorded - played
    return totals


def row(errors, source, totals):
    saved = totals["failed saved"] / max(totals["failed calls"], 1)
    counts = (f"{totals[name]:,}" for name in ("passed", "passed cut", "failed", "failed cut"))
    return "| " + " | ".join([errors, source, *counts, f"{saved:.1%}"]) + " |"


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    paths = sorted(parser.parse_args().folder.glob("*.jsonl.gz"))
    if not paths:
        parser.error("The folder has no *.jsonl.gz file.")
    logging.disable()
    print("| Errors | Runs | Successful | Cut | Failed | Cut | Failed runs' model calls saved |")
    print("|---|---|--:|--:|--:|--:|--:|")
    overall = defaultdict(Counter)
    for errors, error_type in ERROR_TYPES.items():
        for path in paths:
            totals = await score(path, error_type)
            overall[errors] += totals
            print(row(errors, path.name.removesuffix(".jsonl.gz"), totals), flush=True)
        print(row(errors, "all", overall[errors]))
    if any(totals["passed cut"] > MAX_SUCCESSES_CUT for totals in overall.values()):
        sys.exit(f"More than {MAX_SUCCESSES_CUT} successful runs were cut.")


if __name__ == "__main__":
    asyncio.run(main())
