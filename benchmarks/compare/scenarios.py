"""The failure scenarios in the table of model calls, and the tool that they use."""

from typing import NamedTuple

CUT_OFF = 100
"""The mock model refuses to answer one run more often than this."""
CUT_OFF_TEXT = "The benchmark cut this run off."
SHIPPED = "It shipped on Tuesday."
ANSWER = "Your order shipped on Tuesday, and should reach you by Friday."


class Scenario(NamedTuple):
    title: str
    cause: str | None
    """If no answer is possible, a pattern that the run's error must match."""


SCENARIOS = {
    "bad_key": Scenario("A tool's key is refused (401)", r"401"),
    "down": Scenario("A tool's backend is down", r"(?i)connect"),
    "one_503": Scenario("A tool's backend gives one 503", None),
    "wrong_type": Scenario("An argument has the wrong type", None),
    "wrong_value": Scenario("A tool rejects an argument (`ValueError`)", None),
    "for_ever": Scenario("A tool fails the same way for ever", r"unreadable"),
    "quota": Scenario("The provider's quota is spent (429)", r"(?i)quota"),
    "cut": Scenario("A stream is cut midway", None),
}


def tools(scenario, backend):
    import httpx

    async def find_order(order_id: int) -> str:
        """Look up an order.

        Args:
            order_id: The number on the receipt.
        """
        if order_id < 0:
            raise ValueError("order_id must be positive")
        if scenario == "for_ever":
            raise RuntimeError("the order's record is unreadable")
        async with httpx.AsyncClient() as client:
            return (await client.get(backend)).raise_for_status().text

    return [find_order]
