"""Write your own retry strategy: accept an answer only if it cites sources that exist.

    python examples/custom_strategy.py

The model is scripted, so this needs no key. For a real one, put "provider:name" in its place.
"""

import asyncio
import re

from agentloop import (
    AssistantMessage,
    Behavior,
    CallArgs,
    RetriesExhausted,
    RetryStrategy,
    UserMessage,
    get_response,
)
from agentloop.testing import ScriptedModel

SOURCES = {1: "Orders ship within two days.", 2: "Returns are free for 30 days."}


class CitesSources(RetryStrategy[list[int]]):
    """Returns the cited numbers. It keeps no state, so concurrent runs can share it."""

    async def decide(
        self, call_args: CallArgs, attempt_number: int, model_output: str
    ) -> tuple[Behavior, CallArgs, list[int] | None]:
        known = set(call_args.context.deps)
        cited = {int(number) for number in re.findall(r"\[(\d{1,9})\]", model_output)}
        if cited and cited <= known:
            return Behavior.RETURN, call_args, sorted(cited)
        if attempt_number == 2:  # giving up is the strategy's job
            raise RetriesExhausted("Three answers in a row cited no source, or a false one.")
        correction = UserMessage(f"Answer again, citing only these: {sorted(known)}.")
        messages = (*call_args.messages, AssistantMessage(model_output), correction)
        return Behavior.RETRY, call_args.replace(messages=messages), None


model = ScriptedModel(["Yes, they are.", "Yes, for 30 days [7].", "Yes, for 30 days [2]."])


async def main() -> None:
    listing = "\n".join(f"[{number}] {text}" for number, text in SOURCES.items())
    response = await get_response(
        "Are returns free?",
        instructions=f"Answer from these sources, and cite them as [n].\n{listing}",
        model=model,
        retry_strategy=CitesSources(),
        deps=SOURCES,
    )
    for attempt in response.attempts:
        print(f"{'accepted' if attempt.accepted else 'rejected'}: {attempt.text}")
    print(f"Sources: {response.result}")


if __name__ == "__main__":
    asyncio.run(main())
