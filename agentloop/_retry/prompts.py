"""Splits the `messages` argument of `get_response` into instructions and a history."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from agentloop._types.exceptions import InvalidHistory
from agentloop._types.messages import AssistantMessage, Message, UserMessage
from agentloop._types.validity import check_history

Prompt: TypeAlias = str | Sequence[Message | Mapping[str, Any]]


def parse_prompt(prompt: Prompt) -> tuple[list[str], tuple[Message, ...]]:
    """The texts of the leading system messages, and the other messages."""
    if isinstance(prompt, str):
        return [], check_history([UserMessage(prompt)])
    if not isinstance(prompt, Sequence):
        raise InvalidHistory(
            f"messages must be a string or a list of messages, not a {type(prompt).__name__}."
        )
    system: list[str] = []
    messages: list[object] = []
    for index, item in enumerate(prompt):
        if not isinstance(item, Mapping):
            messages.append(item)
            continue
        role, content = item.get("role"), item.get("content")
        if role == "user" and isinstance(content, list):
            messages.append(UserMessage([_text_part(part) for part in content]))
        elif not isinstance(content, str) or item.get("tool_calls"):
            raise InvalidHistory(
                f"Message {index} must be a dict of a role and text content. For anything more, "
                "use UserMessage, AssistantMessage and ToolResultMessage."
            )
        elif role in ("system", "developer") and not messages:
            system.append(content)
        elif role in ("user", "assistant"):
            messages.append(UserMessage(content) if role == "user" else AssistantMessage(content))
        else:
            raise InvalidHistory(
                f"Message {index} has the role {role!r}. Use 'user' or 'assistant', "
                "and put 'system' messages first."
            )
    if not messages:
        raise InvalidHistory("There is nothing to answer. Pass at least one user message.")
    return system, check_history(messages)


def _text_part(part: object) -> Any:
    return part.get("text") if isinstance(part, Mapping) and part.get("type") == "text" else part
