"""Request bodies. Whatever a client sends, only user and assistant text reaches the history."""

import json
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    StrictBool,
    ValidationError,
    model_validator,
)
from pydantic.alias_generators import to_camel
from pydantic_core import InitErrorDetails, PydanticCustomError

from agentloop._types.exceptions import FixableError
from agentloop._types.messages import AssistantMessage, Message, UserMessage

_MAX_ERRORS = 10
_MAX_DEPTH = 100
_Id = Annotated[str, Field(min_length=1, max_length=256)]


class _LimitedBody(BaseModel):
    max_messages: ClassVar[int] = 1000
    max_chars: ClassVar[int] = 200_000

    @model_validator(mode="wrap")
    @classmethod
    def _validate(cls, body: Any, parse: ModelWrapValidatorHandler[Self]) -> Self:
        """Validate the body, and remove the input from any error.

        FastAPI echoes the input in its 422, however large, and fails on a NaN or a lone surrogate.
        """
        problems: list[tuple[str, str, tuple[int | str, ...]]]
        try:
            cls._check_list_lengths(body)
            _check_depth(body)
            parsed = parse(body)
            parsed._check()
            return parsed
        except ValidationError as error:
            problems = [(e["type"], e["msg"], e["loc"]) for e in error.errors()[:_MAX_ERRORS]]
        except ValueError as error:
            problems = [("value_error", str(error), ())]
        raise ValidationError.from_exception_data(
            cls.__name__,
            [
                InitErrorDetails(type=PydanticCustomError(type, message), loc=loc, input=None)
                for type, message, loc in problems
            ],
        )

    @classmethod
    def _check_list_lengths(cls, body: Any) -> None:
        """This runs before validation, so that a huge list is rejected without being parsed."""
        for name in ("history", "messages", "resume") if isinstance(body, dict) else ():
            if isinstance(body.get(name), list) and len(body[name]) > cls.max_messages:
                raise ValueError(
                    f"{name} has {len(body[name]):,} entries, and the limit is "
                    f"{cls.max_messages:,}. Leave out the oldest, or start a new conversation"
                )

    def _check(self) -> None:
        """Raises ValueError if the parsed body cannot be run."""

    def _check_text_length(self, texts: Iterable[str]) -> None:
        if (total := sum(map(len, texts))) > self.max_chars:
            raise ValueError(
                f"the text totals {total:,} characters, and the limit is {self.max_chars:,}. "
                "Send less, or start a new conversation"
            )


def _check_depth(body: object) -> None:
    """The body may be sent back to the client, and encoding deep JSON overflows the stack."""
    level: list[Any] = [body]
    for _ in range(_MAX_DEPTH):
        members = (v.values() if type(v) is dict else v for v in level if type(v) in (dict, list))
        if not (level := [value for values in members for value in values]):
            return
    raise ValueError(f"the body is nested too deeply. Keep it within {_MAX_DEPTH} levels")


def _history(turns: Iterable[tuple[str, str]]) -> tuple[Message, ...]:
    kinds: dict[str, type[UserMessage | AssistantMessage]]
    kinds = {"user": UserMessage, "assistant": AssistantMessage}
    return tuple(kinds[role](text) for role, text in turns if role in kinds and text.strip())


class ChatMessage(BaseModel):
    """An earlier message. Any other field is ignored."""

    role: Literal["user", "assistant"]
    content: str


class ChatRequest(_LimitedBody):
    """A prompt, and optionally the text of the conversation so far.

    Subclass it to add fields, or to change `max_messages` (1,000) and `max_chars` (200,000).
    """

    prompt: str
    turns: list[ChatMessage] = Field(default=[], alias="history", fail_fast=True)

    @property
    def history(self) -> tuple[Message, ...]:
        """The earlier messages, to pass to `agent.run` or `agent.stream`."""
        return _history((turn.role, turn.content) for turn in self.turns)

    def _check(self) -> None:
        self._check_text_length([self.prompt, *(turn.content for turn in self.turns)])
        if not self.prompt.strip():
            raise ValueError("the prompt is empty. Send some text")


class ResumeRequest(_LimitedBody):
    """Answers to pending calls, by call id. With none, it asks for the run to continue.

    `approvals` holds true, or false or a reason to deny. `results` holds the values of external
    calls, and `errors` the text of those that failed. It has the same limits as `ChatRequest`.
    """

    approvals: dict[_Id, StrictBool | str] = {}
    values: dict[_Id, Any] = Field(default={}, alias="results")
    errors: dict[_Id, str] = {}

    @property
    def results(self) -> dict[str, object]:
        """To pass to `start`, `stream` or `resume`. The model is told of an error, and goes on."""
        return self.values | {id: FixableError(text) for id, text in self.errors.items()}

    def _check(self) -> None:
        answers = [self.approvals, self.values, self.errors]
        self._check_text_length(json.dumps(each, ensure_ascii=False) for each in answers)
        if self.values.keys() & self.errors.keys():
            raise ValueError("a call has both a result and an error. Send one of them")


class AGUIPart(BaseModel):
    """Text, or an attachment."""

    model_config = ConfigDict(extra="allow")

    type: str
    text: str = ""


class AGUIToolCall(BaseModel):
    """A call that the client has been shown. It is never run."""

    model_config = ConfigDict(extra="allow")

    id: _Id


class AGUIMessage(BaseModel):
    """A message as the client holds it."""

    # Unknown fields are kept, because a snapshot has to give the client its own messages back.
    model_config = ConfigDict(extra="allow", alias_generator=to_camel)

    id: _Id
    role: str
    content: str | Annotated[list[AGUIPart], Field(max_length=100)] | dict[str, Any] | None = None
    tool_calls: Annotated[list[AGUIToolCall], Field(max_length=1000, fail_fast=True)] | None = None

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return "\n".join(part.text for part in self.content if part.type == "text")
        return self.content if isinstance(self.content, str) else ""


class AGUIDecision(BaseModel):
    """A person's decision on a tool call."""

    approved: StrictBool
    reason: str = ""


class AGUIResume(BaseModel):
    """The answer to one interrupt."""

    model_config = ConfigDict(alias_generator=to_camel)

    interrupt_id: _Id
    status: Literal["resolved", "cancelled"]
    payload: AGUIDecision | None = None

    @property
    def decision(self) -> bool | str:
        if self.status == "cancelled" or self.payload is None:
            return False
        return self.payload.approved or self.payload.reason or False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.status == "resolved" and self.payload is None:
            raise ValueError('a resolved interrupt needs the payload {"approved": true or false}')
        return self


class AGUIRequest(_LimitedBody):
    """AG-UI's `RunAgentInput`. It has the same limits as `ChatRequest`.

    The client's system messages, tool calls and results, tools, context and state do not reach
    the model. To read one of the last three yourself, declare it in a subclass.
    """

    model_config = ConfigDict(alias_generator=to_camel)

    thread_id: _Id
    run_id: _Id
    protocol_version: _Id | None = None
    messages: list[AGUIMessage] = Field(fail_fast=True)
    resume: Annotated[list[AGUIResume], Field(fail_fast=True)] | None = None

    @property
    def prompt(self) -> str | None:
        """The user's new message, or None if the request only answers interrupts."""
        turns = self._turns
        return turns[-1].text if turns and turns[-1].role == "user" else None

    @property
    def history(self) -> tuple[Message, ...]:
        """The text before the prompt, for a conversation that is not stored."""
        if self.prompt is None:  # a resumed run would treat the client's last message as its answer
            return ()
        return _history((message.role, message.text) for message in self._turns[:-1])

    @property
    def approvals(self) -> dict[str, bool | str]:
        """The answers to interrupts, to pass to a stored conversation's `stream`."""
        return {entry.interrupt_id: entry.decision for entry in self.resume or ()}

    @property
    def _turns(self) -> list[AGUIMessage]:
        return [message for message in self.messages if message.role in ("user", "assistant")]

    def _check(self) -> None:
        reasons = [reason for reason in self.approvals.values() if isinstance(reason, str)]
        self._check_text_length([*reasons, *(message.text for message in self._turns)])
        if self.prompt is None:
            if not self.resume:
                raise ValueError("end the messages with the user's, or answer an interrupt")
            return
        parts = self._turns[-1].content
        if isinstance(parts, list) and any(part.type != "text" for part in parts):
            raise ValueError("the last message has an attachment. Send text alone")
        if not self.prompt.strip():
            raise ValueError("the last message is empty. Send some text")
