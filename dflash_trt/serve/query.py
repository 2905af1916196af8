"""What a request comes to, whichever dialect it was written in."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from dflash_trt.text.chat.tools import NO_TOOLS, Json, ToolUse
from dflash_trt.text.prompts import Message, Prompt

MAX_CHOICES = 16  # n times the number of prompts


@dataclass(frozen=True)
class Query:
    """One conversation, or else some raw prompts."""

    settings: Json = field(default_factory=dict)  # fields of Options. Those that the request did not set are None
    n: int = 1
    prompts: Sequence[Prompt] = ()
    messages: list[Message] | None = None
    use: ToolUse = NO_TOOLS
    effort: str | None = None  # how long to reason, as one of OpenAI's levels
    effort_sets_thinking: bool = True  # if not, the effort counts only where the model would think anyway
    continues: bool = False  # whether the last message is the start of the answer
