"""`Default`: the strategy behind the deprecated `validator`, `converter` and `retries`."""

from collections.abc import Callable
from typing import Any

from typing_extensions import TypeVar

from agentloop._retry.ladder import TypedStrategy, exhausted_error
from agentloop._retry.strategy import Behavior
from agentloop._types.callbacks import resolved
from agentloop._types.calls import CallArgs

T = TypeVar("T", default=str, covariant=True)


class Default(TypedStrategy[T]):
    """Asks up to `retries + 1` times, with unchanged messages. Prefer `Ladder`.

    `validator(text)` runs, then `converter(text)`, which gives the result. The answer is rejected
    if the validator returns a false value or either function raises. If a temperature was set, the
    second attempt uses at least 0.2 and later ones at least 0.5.
    """

    def __init__(
        self,
        validator: Callable[[str], object] | None = None,
        converter: Callable[[str], T] | None = None,
        retries: int = 0,
    ) -> None:
        if not isinstance(retries, int) or retries < 0:
            raise ValueError(f"retries must be a whole number, 0 or more, not {retries!r}.")
        for name, function in ("validator", validator), ("converter", converter):
            if function is not None and not callable(function):
                raise TypeError(f"{name} must be a function that takes the text, not {function!r}.")
        self.validator = validator
        self.converter = converter
        self.retries = retries

    async def decide(
        self, call_args: CallArgs, attempt_number: int, model_output: str
    ) -> tuple[Behavior, CallArgs, T | None]:
        try:
            await self._require_output_type(model_output)
            if self.validator and not await resolved(self.validator(model_output)):
                raise ValueError("the validator returned false")
            result: Any = self.converter(model_output) if self.converter else model_output
            return Behavior.RETURN, call_args, await resolved(result)
        except Exception as error:
            if attempt_number >= self.retries:
                raise exhausted_error(call_args, attempt_number, error, "Raise retries") from error
        if call_args.temperature is not None:
            floor = 0.2 if attempt_number == 0 else 0.5
            call_args = call_args.replace(temperature=max(call_args.temperature, floor))
        return Behavior.RETRY, call_args, None
