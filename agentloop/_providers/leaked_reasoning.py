"""Separates reasoning that a server left in a reply's text."""

import dataclasses
import re

from agentloop._types.messages import AssistantMessage

_OPEN, _CLOSE = "<think>", "</think>"
_LONE_CLOSE = re.compile(r"^ {0,3}</think>[ \t\r]*$", re.MULTILINE)
_FENCE = re.compile(r"^[ \t]*(```|~~~)", re.MULTILINE)


def separate_reasoning(message: AssistantMessage) -> AssistantMessage | None:
    """The message with leaked reasoning moved to `thinking`, or None if it has none.

    Some chat templates put `<think>` in the prompt, so the reply has only the closing tag, on a
    line of its own. An answer may mention the tag too: within a line, in a code block, after an
    opening tag, or after reasoning that was already separated.
    """
    text = message.text
    if _CLOSE not in text:
        return None
    if text.lstrip().startswith(_OPEN) and not message.thinking:
        reasoning, _, answer = text.lstrip().removeprefix(_OPEN).partition(_CLOSE)
    elif match := _LONE_CLOSE.search(text):
        reasoning, answer = text[: match.start()], text[match.end() :]
        in_code = len(_FENCE.findall(reasoning)) % 2 and _FENCE.search(answer)
        if in_code or _OPEN in reasoning or (message.thinking and reasoning.strip()):
            return None
    else:
        return None
    thinking = message.thinking + reasoning.strip()
    return dataclasses.replace(message, text=answer.lstrip(), thinking=thinking)
