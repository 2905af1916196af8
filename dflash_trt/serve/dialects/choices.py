"""What /v1/chat/completions and /v1/completions share: vLLM's fields, and a reply that is a list of choices."""

import re
from abc import abstractmethod
from collections import Counter
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

from pydantic import ConfigDict, Field

from dflash_trt.base.errors import DFlashError, RequestError
from dflash_trt.base.files import parse_json
from dflash_trt.base.options import MAX_LISTED_TOKENS, MAX_LOGPROBS
from dflash_trt.base.validation import Foreign, expecting
from dflash_trt.runtime.answer import Update
from dflash_trt.serve.dialects.base import SAMPLING, Call, Exchange, Reply, TokenLimit, new_id, to_json
from dflash_trt.serve.dialects.conversation import AnswerFormat, listed
from dflash_trt.serve.dialects.logprobs import by_token_id
from dflash_trt.text.chat.tools import Json

# These label a request or give a hint, and any answer honours them.
_LABELS = {
    "user", "metadata", "safety_identifier", "prompt_cache_key", "prompt_cache_retention", "request_id", "store",
    "prompt_cache_options", "verbosity", "prediction", "service_tier", "id_slot",
}  # fmt: skip
_NAMED_AS_A_LABEL = re.compile(r"(?!.*token)(.*[_-])?(id|metadata|tags|session|conversation|client|agent)|.*[a-z]Id")
# Values that ask for what happens anyway.
_NEUTRAL: dict[str, list[Any]] = {
    "add_generation_prompt": [True],
    "best_of": [1],
    "echo": [False],
    "functions": [[]],
    "function_call": ["none"],
    "include_reasoning": [True],
    "include_stop_str_in_output": [False],
    "length_penalty": [1],
    "modalities": [["text"]],
    "parallel_tool_calls": [True, False],
    "priority": [0],
    "skip_special_tokens": [True],
    "spaces_between_special_tokens": [True, False],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "use_beam_search": [False],
}
Alternatives = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
_TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]


class StreamOptions(Foreign):
    model_config = ConfigDict(extra="forbid")

    include_usage: Any = False
    continuous_usage_stats: Any = False
    include_obfuscation: Any = False


class StructuredOutputs(Foreign):
    model_config = ConfigDict(extra="forbid")

    json_schema: Json | str | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: Any = None
    choice: Any = None
    grammar: Any = None

    def settings(self) -> Json:
        try:
            schema = parse_json(self.json_schema, "`json`") if isinstance(self.json_schema, str) else self.json_schema
        except DFlashError as error:
            raise RequestError(str(error), "structured_outputs") from None
        schema = {"type": "object"} if self.json_object and schema is None else schema
        return {"json_schema": schema, "regex": self.regex, "choice": self.choice, "grammar": self.grammar}


class ChoicesCall(Call):
    """A request for a list of choices. A field that cannot be honoured is refused by name."""

    adds_special_tokens: ClassVar[bool]

    n: int = Field(1, ge=1)
    stream_options: StreamOptions = StreamOptions()
    max_tokens: Annotated[TokenLimit | Literal[-1], expecting("at least 1, or -1 for no limit")] | None = None
    min_tokens: int = 0
    top_k: int | None = None
    ignore_eos: bool = False
    stop_token_ids: Annotated[list[int], listed(MAX_LISTED_TOKENS)] = Field(default_factory=list)
    logit_bias: Annotated[dict[_TokenId, float], Field(max_length=MAX_LISTED_TOKENS)] = Field(default_factory=dict)
    prompt_logprobs: Alternatives | None = None
    response_format: AnswerFormat = AnswerFormat()
    structured_outputs: StructuredOutputs = StructuredOutputs()
    # llama.cpp's.
    cache_prompt: bool = True
    repeat_penalty: float | None = None

    def settings(self) -> Json:
        neutral = _NEUTRAL | {"add_special_tokens": [self.adds_special_tokens]}
        for name, value in (self.model_extra or {}).items():
            is_a_label = name in _LABELS or _NAMED_AS_A_LABEL.fullmatch(name[:60])
            if not (is_a_label or name in SAMPLING or value in neutral.get(name, [])):
                message = f"`{name:.60}` is not supported with this value. Leave it out."
                raise RequestError(message, name[:60], for_log="A field is not supported.")
        if self.stream and self.prompt_logprobs is not None:
            raise RequestError("`prompt_logprobs` cannot be streamed. Leave out `stream`.", "prompt_logprobs")
        names = SAMPLING | {"min_tokens", "top_k", "ignore_eos", "stop_token_ids", "prompt_logprobs"}
        settings = {name: getattr(self, name, None) for name in names} | self.structured_outputs.settings()
        settings["cache_salt"] = self.cache_salt if self.cache_prompt else new_id("")
        if settings["repetition_penalty"] is None:
            settings["repetition_penalty"] = self.repeat_penalty
        if (schema := self.response_format.enforced_schema()) is not None:
            if settings["json_schema"] is not None:
                raise RequestError("`response_format` and `structured_outputs` both give a schema.", "response_format")
            settings["json_schema"] = schema
        return settings | {"logit_bias": {int(token): bias for token, bias in self.logit_bias.items()} or None}


class ChoicesReply(Reply):
    id_prefix: ClassVar[str]
    whole_kind: ClassVar[str]
    chunk_kind: ClassVar[str]
    nothing: ClassVar[Json]  # as a chunk's choice says it

    def __init__(self, exchange: Exchange, call: ChoicesCall) -> None:
        super().__init__(exchange)
        self._call = call
        self._head = {"id": new_id(self.id_prefix), "created": exchange.created, "model": exchange.model}
        self._pieces: list[list[Json]] = [[] for _ in range(exchange.choices)]

    @abstractmethod
    def piece(self, index: int, update: Update) -> Json | None:
        """Give a chunk's choice without its index, or None if there is nothing to say yet."""

    @abstractmethod
    def joined(self, pieces: list[Json]) -> Json:
        """Join the pieces into the text or message of a whole choice."""

    def opening(self) -> list[Json]:
        return []

    def sign_of_life(self) -> Json:
        unfinished = (index for index in range(len(self._pieces)) if index not in self.exchange.results)
        return self.chunk([{"index": next(unfinished, 0), **self.nothing, "logprobs": None, "finish_reason": None}])

    def add(self, index: int, update: Update) -> list[Json]:
        if (piece := self.piece(index, update)) is None:
            return []
        self._pieces[index].append(piece)
        return [self.chunk([{"index": index, **piece}])]

    def closing(self) -> list[Json]:
        return [self.chunk([]) | self._totals()] if self._call.stream_options.include_usage else []

    def failure(self, error: Json) -> list[Json]:
        return [{"error": error}]

    def whole(self) -> Json:
        choices = []
        for index, pieces in enumerate(self._pieces):
            ending = {"logprobs": _joined_logprobs(pieces), "finish_reason": pieces[-1]["finish_reason"]}
            choices.append({"index": index, **self.joined(pieces), **ending, **self.scored_prompt(index)})
        return {**self._head, "object": self.whole_kind, "choices": choices, **self._totals()}

    def as_text(self, events: list[Json], is_last: bool = False) -> str:
        return "".join(f"data: {to_json(event)}\n\n" for event in events) + "data: [DONE]\n\n" * is_last

    def chunk(self, choices: list[Json]) -> Json:
        chunk, wanted = {**self._head, "object": self.chunk_kind, "choices": choices}, self._call.stream_options
        if wanted.continuous_usage_stats:
            return chunk | {"usage": self._usage()}
        return chunk | {"usage": None} if wanted.include_usage else chunk

    def scored_prompt(self, index: int) -> Json:
        if (top := self._call.prompt_logprobs) is None:
            return {}
        result, tokenizer = self.exchange.results[self.exchange.first_choice(index)], self.exchange.chat.tokenizer
        scored = zip(result.prompt_ids[1:], result.prompt_logprobs, strict=True)
        return {"prompt_logprobs": [None, *(partial(by_token_id, tokenizer, *pair, top) for pair in scored)]}

    def _usage(self) -> Json:
        exchange = self.exchange
        new_tokens = 0 if self._call.max_tokens == 0 else exchange.new_tokens
        return {
            "prompt_tokens": exchange.prompt_tokens,
            "completion_tokens": new_tokens,
            "total_tokens": exchange.prompt_tokens + new_tokens,
            "prompt_tokens_details": {"cached_tokens": exchange.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": exchange.reasoning_tokens},
        }

    def _totals(self) -> Json:
        """Give the usage, and the speculation figures in the form that aiperf reads."""
        if not self.exchange.rounds:
            return {"usage": self._usage()}
        drafted, accepted = zip(*self.exchange.rounds, strict=True)
        histogram = Counter(accepted)
        speculation = {
            "mean_acceptance_length": 1 + sum(accepted) / len(accepted),
            "draft_acceptance_rate": sum(accepted) / sum(drafted),
            "num_accepted_draft_tokens": sum(accepted),
            "num_draft_tokens": sum(drafted),
            "num_spec_steps": len(drafted),
            "num_spec_tokens": max(drafted),
            "acceptance_histogram": [histogram[count] for count in range(max(drafted) + 1)],
        }
        return {"usage": self._usage(), "metrics": {"speculative_decoding": speculation}}


def _joined_logprobs(pieces: list[Json]) -> Json | None:
    if not (parts := [piece["logprobs"] for piece in pieces if piece["logprobs"]]):
        return None
    return {key: None if first is None else [i for part in parts for i in part[key]] for key, first in parts[0].items()}
