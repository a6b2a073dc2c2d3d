"""One run's memory of one tool: its transient failures, and whether it was withdrawn."""

from dataclasses import dataclass

from agentloop._types.stops import Failure


@dataclass(slots=True)
class Tries:
    used: int = 0
    """Earlier steps in a row in which the tool failed transiently and never succeeded."""
    not_before: float = 0
    withdrawn: Failure | None = None
    failed_in_step: bool = False
    succeeded_in_step: bool = False

    def end_step(self) -> None:
        if self.succeeded_in_step:
            self.used = 0
        elif self.failed_in_step:
            self.used += 1
        self.failed_in_step = self.succeeded_in_step = False
