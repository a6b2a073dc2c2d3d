"""`RetryStrategy` and `Behavior`: the interface that every retry strategy implements."""

from abc import ABC, abstractmethod
from enum import Enum
from typing import Any, Generic

from typing_extensions import TypeVar

from agentloop._types.calls import CallArgs

T = TypeVar("T", default=Any, covariant=True)


class Behavior(Enum):
    """What to do with a model's output."""

    RETRY = "retry"
    RETURN = "return"


class RetryStrategy(ABC, Generic[T]):
    """Judges each answer. A strategy must be stateless, because concurrent runs share it."""

    @abstractmethod
    async def decide(
        self, call_args: CallArgs, attempt_number: int, model_output: str
    ) -> tuple[Behavior, CallArgs, T | None]:
        """Accept the output, ask again, or raise to give up.

        Args:
            call_args: The arguments of the attempt just made, without its reply.
                `call_args.context.attempts[-1]` describes the attempt.
            attempt_number: The attempt's number, from 0.
            model_output: The text of its reply.

        Returns:
            `(Behavior.RETURN, call_args, result)` or `(Behavior.RETRY, next_call_args, None)`.
        """
