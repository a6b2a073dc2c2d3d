"""A scripted model, used when there is no API key. Delete it from your copy."""

import json
import re

from agentloop import CallArgs, ToolCall, ToolResult, ToolResultMessage, UserMessage
from agentloop.testing import ScriptedModel

_POLICY = (
    "You can send back anything within thirty days of its delivery, used or not. Pack it in any "
    "box, and put the order's number inside. We pay the postage. Once it has reached us, the money "
    "goes back to the card that you paid with, which takes most banks three to five working days. "
    "If it arrived damaged, keep it, send us a photograph, and we will post you another."
)


def scripted_model() -> ScriptedModel:
    return ScriptedModel(_reply, delay=0.04)


def _reply(call_args: CallArgs) -> str | ToolCall:
    match call_args.messages[-3:]:
        case [*_, ToolResultMessage([result])]:
            return _after(result)
        case [ToolResultMessage([result]), _, UserMessage(internal=True)]:  # a correction
            return str(_after(result)).partition(" I guarantee")[0]
        case [*_, UserMessage(str(text), internal=False)]:
            return _asked(text)
    return "Sorry, I cannot help with that."


def _asked(text: str) -> str | ToolCall:
    if "policy" in text.lower():
        return _POLICY
    if not (number := re.search(r"\b\d{4}\b", text)):
        return f"I am scripted, and have no line for “{text[:200]}”. Try a suggestion below."
    names = {"refund": "refund", "track": "track_parcel"}
    name = next((name for word, name in names.items() if word in text.lower()), "find_order")
    return ToolCall(name=name, arguments={"order_id": int(number[0])})


def _after(result: ToolResult) -> str | ToolCall:
    if result.error_type == "OrderNotFound":
        return ToolCall(name="list_orders")
    if result.is_error:
        return "All right, I have changed nothing."
    if result.tool == "refund":
        return f"Done: {result.content}."
    found = json.loads(str(result.content))
    if result.tool == "list_orders":
        orders = " and ".join(f"{order['id']} ({order['item']})" for order in found)
        return f"I cannot find that order. Yours are {orders}."
    said = f"Your {found['item'].lower()} has been {found['status']}."
    return f"{said} I guarantee it for tomorrow!" if found["status"] == "shipped" else said
