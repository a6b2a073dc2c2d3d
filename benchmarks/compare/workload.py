"""The tools that every contender is given, and what the mock model asks of them."""

MODEL = "mock-model"  # a vendor's model name would switch on price tables and dialects
INSTRUCTIONS = "You are a support agent. Use the tools, then answer briefly."
SERVICE_RESULT_SIZE = 500
_FILLER = 'The parcel left the "North" depot at 09:41 and is due on Tuesday.\n'


def prompt(**script):
    """A prompt that tells the mock model what to do, as `steps=10 size=0`."""
    return " ".join(f"{name}={value}" for name, value in script.items())


def call_at(step):
    """The name and arguments of the call that the model makes at a step, counted from 0."""
    return (
        ("find_order", {"order_id": step}),
        ("search_help", {"query": f"late parcel {step}", "limit": 3}),
        ("track_parcel", {"carrier": "north", "code": f"N{step}"}),
        ("check_stock", {"skus": [f"A{step}", f"B{step}"]}),
        ("quote_refund", {"order_id": step, "amount": 12.5, "express": True}),
    )[step % 5]


def result_of(name, values, size):
    head = f"{name}{list(values)}"
    return head + (_FILLER * (size // len(_FILLER) + 1))[: max(size - len(head), 0)]


def answer_after(steps):
    return f"Done after {steps} steps."


def pieces(count):
    return [f" word{at}" for at in range(count)]


def tools(size=0):
    """Five tools whose results are `size` characters long, or as short as they can be."""

    async def find_order(order_id: int) -> str:
        """Look up an order.

        Args:
            order_id: The number on the receipt.
        """
        return result_of("find_order", [order_id], size)

    async def search_help(query: str, limit: int = 5) -> str:
        """Search the help pages.

        Args:
            query: What to look for.
            limit: The most pages to return.
        """
        return result_of("search_help", [query, limit], size)

    async def track_parcel(carrier: str, code: str) -> str:
        """Say where a parcel is.

        Args:
            carrier: The carrier's name.
            code: The tracking code.
        """
        return result_of("track_parcel", [carrier, code], size)

    async def check_stock(skus: list[str]) -> str:
        """Count what is in stock.

        Args:
            skus: The products' codes.
        """
        return result_of("check_stock", [skus], size)

    async def quote_refund(order_id: int, amount: float, express: bool = False) -> str:
        """Work out a refund, without paying it.

        Args:
            order_id: The number on the receipt.
            amount: How much, in dollars.
            express: Whether to pay today.
        """
        return result_of("quote_refund", [order_id, amount, express], size)

    return [find_order, search_help, track_parcel, check_stock, quote_refund]
