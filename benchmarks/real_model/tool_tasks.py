"""Small tasks for a shop assistant, and the faults that are injected into them.

Every task declares the same five tools, so the server can reuse the start of its prompt.
"""

import functools
from dataclasses import dataclass, field
from typing import Literal

from agentloop import StopReason, ToolCall, TransientError, UnfixableError, tool

STOCK = {"lamp": 14, "desk": 37, "chair": 52, "mug": 208}
ORDERS = {"2031": "shipped", "7754": "cancelled", "A-88": "delayed", "5120": "packed"}
CELSIUS = {"Oslo": 4, "Cairo": 31, "Rome": 25, "Munich": 12}


def get_stock(item: str):
    """Count an item in stock."""
    if item.lower() not in STOCK:
        raise ValueError(f"unknown item {item!r}. The items are: {', '.join(STOCK)}")
    return f"{STOCK[item.lower()]} in stock"


def get_order(order_id: str):
    """Get an order's status."""
    if order_id not in ORDERS:
        raise ValueError(f"there is no order {order_id}")
    return ORDERS[order_id]


def get_weather(city: str, unit: Literal["C", "F"] = "C"):
    """Get a city's temperature."""
    if city not in CELSIUS:
        raise ValueError(f"unknown city {city!r}. Use its English name")
    return f"{CELSIUS[city] if unit == 'C' else round(CELSIUS[city] * 1.8 + 32)} {unit}"


def add(numbers: list[int]):
    """Add numbers."""
    return sum(numbers)


def book_table(guests: int, time: str):
    """Book a table."""
    if not (len(time) == 5 and time[2] == ":"):
        raise ValueError("time must be HH:MM on the 24-hour clock, such as 09:30")
    return "booked: table 46"


@dataclass(frozen=True)
class Task:
    prompt: str
    answer: str = ""
    """What the final answer must contain. If empty, the task is impossible, and any will do."""
    first: tuple = ()
    """Scripted replies that stand in for the model's first ones, to inject its mistakes."""
    raises: tuple = ()
    """What the first calls of any tool raise."""
    options: dict = field(default_factory=dict)
    ends: StopReason = StopReason.COMPLETED

    def tools(self):
        errors = iter(self.raises)

        def with_faults(function):
            @functools.wraps(function)
            async def faulty(**arguments):
                if error := next(errors, None):
                    raise error
                return function(**arguments)

            return tool(faulty, **self.options)

        return [with_faults(each) for each in (get_stock, get_order, get_weather, add, book_table)]


def call(name, /, **arguments):
    return ToolCall(name=name, arguments=arguments)


LAMPS, DESKS = "How many of the item lamp are in stock?", "How many of the item desk are in stock?"
ORDER, CAIRO = "What is the status of order 2031?", "What is the temperature in Cairo?"
SUM, TABLE = "Add 318, 457 and 129.", "Book a table for 3 at 7 pm. Which table is it?"
BUSY, RESET = TransientError("503 Service Unavailable"), TransientError("connection reset")
BAD_KEY, BROKEN = UnfixableError("401: invalid API key"), ValueError("the record is unreadable")
OPTIONAL = {"optional": True}

TASKS = {
    "No fault": [
        Task(LAMPS, "14"),
        Task(ORDER, "shipped"),
        Task("Has order A-88 been sent?", "delayed"),
        Task(CAIRO, "31"),
        Task("How warm is Rome, in Fahrenheit?", "77"),
        Task(SUM, "904"),
        Task("Book a table for 2 at 18:30. Which table is it?", "46"),
    ],
    "The tool rejects a value": [
        Task("How many chairs are in stock?", "52", (call("get_stock", item="chairs"),)),
        Task("How warm is München?", "12", (call("get_weather", city="München"),)),
        Task(TABLE, "46", (call("book_table", guests=3, time="7 pm"),)),
    ],
    "An invalid call": [
        Task(LAMPS, "14", (call("check_stock", item="lamp"),)),
        Task(CAIRO, "31", (call("temperature", city="Cairo"),)),
        Task(ORDER, "shipped", (call("get_order"),)),
        Task(DESKS, "37", (call("get_stock", name="desk"),)),
        Task(SUM, "904", (call("add", numbers="318, 457, 129"),)),
        Task(CAIRO, "31", (call("get_weather", city="Cairo", unit="celsius"),)),
        Task(DESKS, "37", (ToolCall(name="get_stock", malformed="{item: desk"),)),
    ],
    "No usable reply": [
        Task(ORDER, "shipped", ('{"name": "get_order", "arguments": {"order_id": "2031"}}',)),
        Task(LAMPS, "14", (call("get_stock", item="lamp"), "")),
    ],
    "A transient error": [
        Task(LAMPS, "14", raises=(BUSY,)),
        Task(ORDER, "shipped", raises=(RESET,)),
        Task(CAIRO, "31", raises=(BUSY, BUSY)),
        Task(DESKS, "37", raises=(BUSY, RESET), options={"idempotent": True}),
    ],
    "An unfixable error": [
        Task(ORDER, raises=(BAD_KEY,), ends=StopReason.UNFIXABLE_ERROR),
        Task(CAIRO, raises=(BAD_KEY,), ends=StopReason.UNFIXABLE_ERROR),
        Task(LAMPS, raises=(BAD_KEY,), options=OPTIONAL),
        Task(CAIRO, raises=(BAD_KEY,), options=OPTIONAL),
    ],
    "A loop": [
        Task("What is the status of order 9999?", "", (call("get_order", order_id="9999"),) * 2),
        Task(LAMPS, "", (call("get_stock", item="lamp"),) * 2, (BROKEN,) * 9),
        Task("How many mugs are in stock?", "208", (call("get_stock", item="mugs"),) * 2),
        Task(ORDER, "shipped", (call("get_order", order_id="2031"),) * 9),
    ],
}
