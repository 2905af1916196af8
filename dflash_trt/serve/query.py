"""What a request comes to, whichever dialect it was written in."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from dflash_trt.base.validation import without_nulls
from dflash_trt.text.chat.tools import NO_TOOLS, Json, ToolUse
from dflash_trt.text.prompts import Message, Prompt

MAX_CHOICES = 16  # n times the number of prompts


@dataclass(frozen=True)
class Thinking:
    """What a request says about reasoning. None leaves it to the server."""

    is_on: bool | None = None
    effort: str | None = None  # as one of OpenAI's levels
    budget: int | None = None  # of tokens

    @classmethod
    def at(cls, effort: str | None) -> "Thinking":
        """Give the setting for one of OpenAI's levels of effort, which also says whether to think."""
        return cls(None if effort is None else effort != "none", effort)

    def or_else(self, other: "Thinking") -> "Thinking":
        return Thinking(**without_nulls(vars(other)) | without_nulls(vars(self)))


@dataclass(frozen=True)
class Query:
    """One conversation, or else some raw prompts."""

    settings: Json = field(default_factory=dict)  # fields of Options. Those that the request did not set are None
    n: int = 1
    prompts: Sequence[Prompt] = ()
    messages: list[Message] | None = None
    use: ToolUse = NO_TOOLS
    thinking: Thinking = Thinking()
    continues: bool = False  # whether the last message is the start of the answer
    truncates: bool = False  # whether the oldest messages are left out of too long a conversation
    owner: tuple[object, ...] = ()  # its key and its end user, whose prefixes no other may reuse
