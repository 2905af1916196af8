"""What a request can ask for."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, create_model

from dflash_trt.base.errors import RequestError
from dflash_trt.base.validation import checked_request, expecting

MAX_LOGPROBS = 20
MAX_STOPS, MAX_STOP_LENGTH = 32, 256
MAX_LISTED_TOKENS = 1024  # in `stop_token_ids`, and in `logit_bias`
MAX_CHOICES, MAX_GRAMMAR_LENGTH = 4096, 1 << 20
MAX_SALT_LENGTH = 1024
MAX_TOOLS = 512
_MAX_COUNT = 2**31 - 1


def _within(low: float, high: float) -> Any:
    return Field(strict=True, ge=low, le=high)


_Switch = Annotated[bool, BeforeValidator(bool)]  # as anywhere in Python, None or 0 is false
_TokenId = Annotated[int, Field(strict=True)]  # True would index a tensor as a mask
_Stop = Annotated[str, Field(strict=True, min_length=1, max_length=MAX_STOP_LENGTH)]
_Source = Annotated[str, Field(strict=True, min_length=1, max_length=MAX_GRAMMAR_LENGTH)]
_Stops = Annotated[
    _Stop | Annotated[Sequence[_Stop], Field(max_length=MAX_STOPS)],
    expecting(f"up to {MAX_STOPS} strings of 1 to {MAX_STOP_LENGTH} characters"),
]


@dataclass(frozen=True, kw_only=True)
class Options:
    """How to answer one prompt. The defaults decode greedily, until a stop token or the context's end."""

    max_new_tokens: Annotated[int, _within(1, _MAX_COUNT)] | None = None
    temperature: Annotated[float, _within(0, 100)] = 0.0
    top_k: Annotated[int, _within(0, _MAX_COUNT)] = 0
    top_p: Annotated[float, _within(0, 1)] = 1.0
    min_p: Annotated[float, _within(0, 1)] = 0.0
    seed: Annotated[int, _within(-(2**63), 2**64 - 1)] | None = None
    stop: _Stops = ()
    stop_token_ids: Iterable[int] = ()  # the engine checks these against its vocabulary
    ignore_eos: _Switch = False
    min_tokens: Annotated[int, _within(0, _MAX_COUNT)] = 0
    presence_penalty: Annotated[float, _within(-2, 2)] = 0.0
    frequency_penalty: Annotated[float, _within(-2, 2)] = 0.0
    repetition_penalty: Annotated[float, _within(0.01, 100)] = 1.0
    logprobs: Annotated[int, _within(0, MAX_LOGPROBS)] | None = None
    raw: _Switch = False
    chat_template_kwargs: Mapping[str, Any] | None = None
    logit_bias: (
        Annotated[Mapping[_TokenId, Annotated[float, _within(-100, 100)]], Field(max_length=MAX_LISTED_TOKENS)] | None
    ) = None
    prompt_logprobs: Annotated[int, _within(0, MAX_LOGPROBS)] | None = None
    # At most one of these four, which the answer then keeps to.
    json_schema: Mapping[str, Any] | None = None
    regex: _Source | None = None
    choice: Annotated[Sequence[_Source], Field(min_length=1, max_length=MAX_CHOICES)] | None = None
    grammar: _Source | None = None
    # Only requests with the same one reuse each other's prefixes.
    cache_salt: Annotated[str, Field(strict=True, min_length=1, max_length=MAX_SALT_LENGTH)] | None = None
    tools: Annotated[Sequence[Mapping[str, Any]], Field(max_length=MAX_TOOLS)] | None = None  # as OpenAI describes them
    thinking_token_budget: Annotated[int, _within(0, _MAX_COUNT)] | None = None  # after which reasoning is closed

    def __post_init__(self) -> None:
        if isinstance(self.stop_token_ids, Iterator):  # which only the first request could read
            object.__setattr__(self, "stop_token_ids", tuple(islice(self.stop_token_ids, MAX_LISTED_TOKENS + 1)))
        checked_request(_OptionsModel, vars(self))
        if self.min_tokens > (self.max_new_tokens or _MAX_COUNT):
            raise RequestError("`min_tokens` is above the limit on new tokens. Lower it.", "min_tokens")
        if len(given := self._constraints()) > 1:
            raise RequestError(f"`{given[0]}` and `{given[1]}` cannot both hold. Give one.", given[1])

    @property
    def is_constrained(self) -> bool:
        return bool(self._constraints())

    def _constraints(self) -> list[str]:
        return [name for name in ("json_schema", "regex", "choice", "grammar") if getattr(self, name) is not None]

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)


# Options stays a plain dataclass, which callers copy with `dataclasses.replace`. This model checks its fields.
_OptionsModel = create_model("Options", **Options.__annotations__)
