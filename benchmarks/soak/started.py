"""One started run, with followers that come and go, and a user who may send to it or cancel it."""

import asyncio
import random

from agentloop import (
    Discarded,
    ModelError,
    RunFinished,
    StepStarted,
    TextDelta,
    ToolFinished,
    UserMessage,
)


async def follow(conversation, choose):
    """The result or error, the last step's text, and the calls that were seen to finish."""
    cursor, text, finished = None, "", []
    while True:
        await asyncio.sleep(choose.uniform(0, 0.03))
        left = choose.randint(1, 6)
        try:
            async with conversation.follow(after=cursor) as events:
                async for event in events:
                    match event:
                        case TextDelta():
                            text += event.text
                        case StepStarted() | Discarded():
                            text = ""
                        case ToolFinished():
                            finished.append(event.call.id)
                        case RunFinished():
                            return event.result, text, finished
                    cursor, left = events.cursor, left - 1
                    if not left:
                        break
                else:
                    raise AssertionError("A follower's stream ended before its run.")
        except ModelError as error:
            return error, text, finished


async def abandon(conversation, choose):
    """A follower whose task is cancelled, as when its client disconnects."""
    task = asyncio.create_task(follow(conversation, random.Random(choose.random())))
    await asyncio.wait([task], timeout=choose.uniform(0, 0.1))
    task.cancel()
    await asyncio.wait([task])
    if not task.cancelled():
        task.result()


async def steer(conversation, note, choose):
    """Whether the note was accepted, and whether a cancel was."""
    await asyncio.sleep(choose.uniform(0, 0.1))
    sent = choose.random() < 0.4 and await conversation.send(note)
    return sent, choose.random() < 0.2 and await conversation.cancel()


async def started_run(own, other, prompt, choose):
    """How it ended. `other` is the conversation as another worker has it, or `own` again."""
    note = f"{prompt} note"
    await own.start(prompt, deps=random.Random(choose.random()))
    *followers, (sent, cancelled), _ = await asyncio.gather(
        follow(own, choose),
        follow(other, choose),
        steer(choose.choice((own, other)), note, choose),
        abandon(other, choose),
    )
    waiting = [message.content for message in await other.waiting_messages()]
    said = [m.content for m in other.messages if isinstance(m, UserMessage) and not m.internal]
    if said + waiting != [prompt, *[note] * sent]:
        raise AssertionError(f"send returned {sent}. The history has {said}, and {waiting} wait.")

    endings = {getattr(end, "stop_reason", type(end).__name__) for end, _, _ in followers}
    if len(endings) != 1 or (endings == {"cancelled"} and not cancelled):
        raise AssertionError(f"cancel returned {cancelled}, and the followers saw {endings}.")
    calls = sorted(call.id for m in other.messages for call in getattr(m, "tool_calls", ()))
    for result, text, finished in followers if endings == {"completed"} else ():
        if not text == result.output == ", ".join(said) or sorted(finished) != calls:
            raise AssertionError(
                f"A follower saw {text!r} and the calls {finished}. The answer is "
                f"{result.output!r}, to {said}, after the calls {calls}."
            )
    return str(endings.pop())
