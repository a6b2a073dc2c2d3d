"""`CircuitBreaker`: what one run learns about a failing tool, the others need not."""

import math
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace

from agentloop import _log
from agentloop._types.context import Context
from agentloop._types.events import ToolFinished
from agentloop._types.exceptions import FixableError
from agentloop._types.severity import Severity
from agentloop._types.stops import Failure


@dataclass(slots=True)
class _State:
    failures: int = 0
    reason: Failure | None = None
    """Set while the circuit is open."""
    probe_at: float = 0
    probing: bool = False


class CircuitBreaker:
    """Fails a tool's calls at once, in every run that shares it, while its backend is down.

    Args:
        failures: How many transient or unfixable failures, with no success between, open a
            tool's circuit. Fixable ones never count.
        pause: Seconds until one call is let through as a probe. Its success closes the circuit.
        key: A function of the `Context`. Each of its values has circuits of its own, so return
            the tenant where tenants have their own credentials.
        max_circuits: How many failing circuits are remembered. The least recently used go first.
    """

    def __init__(
        self,
        *,
        failures: int = 5,
        pause: float = 30,
        key: Callable[[Context], Hashable] | None = None,
        max_circuits: int = 10_000,
    ) -> None:
        for name, count in ("failures", failures), ("max_circuits", max_circuits):
            if not isinstance(count, int) or count < 1:
                raise ValueError(f"{name} is {count!r}. Pass a whole number, 1 or more.")
        if not isinstance(pause, int | float) or not 0 <= pause < math.inf:
            raise ValueError(f"pause is {pause!r}. Pass a number of seconds, 0 or more.")
        if key is not None and not callable(key):
            raise TypeError("key is a function of the Context, such as lambda c: c.deps.tenant.")
        self._failures = failures
        self._pause = pause
        self._key = key
        self._max_circuits = max_circuits
        self._circuits: OrderedDict[tuple[str, Hashable], _State] = OrderedDict()

    def _circuit(self, tool: str, context: Context) -> "Circuit":
        return Circuit(self, (tool, self._key(context) if self._key else None))

    def _count(self, key: tuple[str, Hashable], failure: Failure, *, probe: bool) -> None:
        circuit = self._circuits.setdefault(key, _State())
        self._circuits.move_to_end(key)
        if len(self._circuits) > self._max_circuits:
            self._circuits.popitem(last=False)
        circuit.failures += 1
        if probe or (circuit.reason is None and circuit.failures >= self._failures):
            circuit.reason = replace(failure, exception=None)  # a traceback holds its run
            circuit.probe_at = time.monotonic() + self._pause
            _log.warning("circuit_opened", tool=key[0], error=failure.message, seconds=self._pause)


@dataclass(slots=True)
class Circuit:
    """One try's view of its circuit."""

    breaker: CircuitBreaker
    key: tuple[str, Hashable]
    probed: _State | None = None

    def refusal(self) -> Failure | None:
        """The failure to give at once, if the call may not run."""
        state = self.breaker._circuits.get(self.key)
        if state is None or state.reason is None:
            return None
        self.breaker._circuits.move_to_end(self.key)
        wait = state.probe_at - time.monotonic()
        if wait <= 0 and not state.probing:
            return None
        return Failure(
            tool=self.key[0],
            error_type="CircuitOpen",
            message=f"CircuitOpen: not run. The tool is failing with {state.reason.message}",
            severity=Severity.UNFIXABLE,
            rule=f"its circuit is open after {state.failures} failures ({state.reason.rule})",
            retry_after=max(wait, 1),
            advice=state.reason.advice,
            from_text=state.reason.from_text,
        )

    def admit(self) -> Failure | None:
        """The same, just before the call runs. A call that is let through must `report`."""
        refusal, state = self.refusal(), self.breaker._circuits.get(self.key)
        if refusal is None and state and state.reason:
            state.probing, self.probed = True, state
        return refusal

    def report(self, outcome: ToolFinished | None) -> None:
        """A cancelled or fixable call says nothing of the backend: the next call may probe."""
        if self.probed:
            self.probed.probing = False
        if outcome is None:
            return
        if not outcome.result.is_error:
            circuit = self.breaker._circuits.pop(self.key, None)
            if circuit and circuit.reason:
                _log.info("circuit_closed", tool=self.key[0])
        elif outcome.error and _blames_backend(outcome.error):
            self.breaker._count(self.key, outcome.error, probe=self.probed is not None)


def _blames_backend(failure: Failure) -> bool:
    """A sub-agent that reaches a limit after a payment is unfixable, though nothing is down."""
    cause = failure.exception.__cause__ if failure.exception else None
    return failure.severity is not Severity.FIXABLE and not isinstance(cause, FixableError)
