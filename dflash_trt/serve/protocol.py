"""From a request's JSON to prompts and options. A field that cannot be honoured is refused by name."""

from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Literal

from pydantic import ConfigDict, Field

from dflash_trt.errors import RequestError
from dflash_trt.options import MAX_LOGPROBS, Options
from dflash_trt.prompts import Message, Prompt
from dflash_trt.validation import Foreign, checked_request, expecting

MAX_CHOICES = 16  # n times the number of prompts
COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions

# These go to Options under the same names, and are checked there.
_SAMPLING = {
    "temperature", "top_p", "min_p", "seed", "stop", "presence_penalty", "frequency_penalty", "repetition_penalty",
}  # fmt: skip
# These label a request and ask nothing of the answer.
_LABELS = {"user", "metadata", "safety_identifier", "prompt_cache_key"}
# Values that ask for what happens anyway.
_NEUTRAL: dict[str, list[Any]] = {
    "add_generation_prompt": [True],
    "best_of": [1],
    "echo": [False],
    "functions": [[]],
    "function_call": ["none"],
    "include_stop_str_in_output": [False],
    "length_penalty": [1],
    "logit_bias": [{}],
    "modalities": [["text"]],
    "parallel_tool_calls": [True, False],
    "response_format": [{"type": "text"}],
    "service_tier": ["auto", "default"],
    "skip_special_tokens": [True],
    "store": [False],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "use_beam_search": [False],
}
_TokenLimit = Annotated[int, Field(ge=1, lt=2**31)]
_Ids = Annotated[list[int], Field(fail_fast=True)]
_Batch = Annotated[list[str | _Ids], Field(fail_fast=True)]
_Alternatives = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]


class StreamOptions(Foreign):
    model_config = ConfigDict(extra="forbid")

    include_usage: Any = False
    continuous_usage_stats: Any = False
    include_obfuscation: Any = False


class Call(Foreign):
    """The fields that both routes take."""

    chat: ClassVar[bool]

    model: str | None = None
    n: int = Field(1, ge=1)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: _TokenLimit | None = None
    min_tokens: int = 0
    top_k: int = 0
    ignore_eos: bool = False
    stop_token_ids: _Ids = Field(default_factory=list)

    @abstractmethod
    def prompts(self) -> list[Prompt]: ...

    @abstractmethod
    def options(self, template_defaults: dict[str, Any]) -> Options: ...

    def _options(self, **own: Any) -> Options:
        sampling = self.model_dump(include=_SAMPLING | {"min_tokens", "ignore_eos", "stop_token_ids"})
        top_k = 0 if self.top_k == -1 else self.top_k  # -1 is vLLM's way to say none
        return Options(top_k=top_k, **sampling, **own)


class TextPart(Foreign):
    text: str


class ChatMessage(Foreign):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[str | list[TextPart], expecting("a string or a list of text parts")]

    def for_template(self) -> Message:
        others = self.model_extra or {}
        for name in ("tool_calls", "function_call", "audio"):
            if others.get(name):
                raise RequestError(f"`{name}` in a message is not supported. Leave it out.", "messages")
        text = self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        kept = {name: others[name] for name in ("name", "reasoning_content") if isinstance(others.get(name), str)}
        return {"role": "system" if self.role == "developer" else self.role, "content": text, **kept}


class ChatCall(Call):
    chat = True

    messages: list[ChatMessage] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: _TokenLimit | None = None
    logprobs: bool = False
    top_logprobs: _Alternatives = 0
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def prompts(self) -> list[Prompt]:
        return [[message.for_template() for message in self.messages]]

    def options(self, template_defaults: dict[str, Any]) -> Options:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
        return self._options(
            max_new_tokens=self.max_completion_tokens or self.max_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
            chat_template_kwargs=template_defaults | self.chat_template_kwargs,
        )


class CompletionCall(Call):
    chat = False

    prompt: Annotated[str | _Ids | _Batch, expecting("text, token ids, or a list of either")]
    logprobs: _Alternatives | None = None

    def prompts(self) -> list[Prompt]:
        prompt: Any = self.prompt
        is_batch = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        return prompt if is_batch else [prompt]

    def options(self, template_defaults: dict[str, Any]) -> Options:
        limit = self.max_tokens or max(COMPLETION_TOKENS, self.min_tokens)
        return self._options(max_new_tokens=limit, logprobs=self.logprobs, raw=True)


def parse_call(kind: type[Call], body: object) -> Call:
    call = checked_request(kind, body)
    for name, value in (call.model_extra or {}).items():
        if name not in _SAMPLING | _LABELS and value not in _NEUTRAL.get(name, []):
            raise RequestError(f"`{name:.60}` is not supported with this value. Leave it out.", name[:60])
    if call.n * len(call.prompts()) > MAX_CHOICES:
        raise RequestError(f"`n` times the number of prompts must be from 1 to {MAX_CHOICES}.", "n")
    return call
