"""/v1/completions."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import Field

from dflash_trt.base.errors import RequestError
from dflash_trt.base.validation import expecting
from dflash_trt.decode.outcome import TokenLogprobs
from dflash_trt.runtime.answer import Update
from dflash_trt.serve.dialects.base import Exchange, Reply
from dflash_trt.serve.dialects.choices import Alternatives, ChoicesCall, ChoicesReply
from dflash_trt.serve.dialects.logprobs import ForCompletion
from dflash_trt.serve.query import Query
from dflash_trt.text.chat.tools import Json

DEFAULT_TOKENS = 16  # as OpenAI's

_Ids = Annotated[list[int], Field(fail_fast=True)]
_Batch = Annotated[list[str | _Ids], Field(fail_fast=True)]


class CompletionCall(ChoicesCall):
    adds_special_tokens = True

    prompt: Annotated[str | _Ids | _Batch, expecting("text, token ids, or a list of either")]
    max_tokens: Annotated[int, Field(ge=-1, lt=2**31)] | None = None  # -1 is no limit
    logprobs: Alternatives | None = None
    echo: bool = False

    def query(self) -> Query:
        if self.thinking_token_budget not in (None, -1):
            raise RequestError("`thinking_token_budget` goes with messages. Leave it out.", "thinking_token_budget")
        if self.max_tokens == 0 and not self.echo:
            raise RequestError("`max_tokens` is 0, which goes only with `echo`. Give at least 1.", "max_tokens")
        limit = max(DEFAULT_TOKENS, self.min_tokens) if self.max_tokens is None else max(1, self.max_tokens)
        settings = self.settings() | {
            "max_new_tokens": None if self.max_tokens == -1 else limit,
            "logprobs": self.logprobs,
            "raw": True,
        }
        if self.echo and self.logprobs is not None:
            settings["prompt_logprobs"] = max(self.logprobs, self.prompt_logprobs or 0)
        prompt: Any = self.prompt
        is_batch = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        return Query(settings, self.n, prompts=prompt if is_batch else [prompt])

    def reply(self, exchange: Exchange) -> Reply:
        return _CompletionReply(exchange, self)


class _CompletionReply(ChoicesReply):
    id_prefix, whole_kind, chunk_kind = "cmpl-", "text_completion", "text_completion"
    nothing: ClassVar[Json] = {"text": ""}
    _call: CompletionCall

    def __init__(self, exchange: Exchange, call: CompletionCall) -> None:
        super().__init__(exchange, call)
        self._logprobs = [ForCompletion(exchange.chat.tokenizer) for _ in range(exchange.choices)]

    def piece(self, index: int, update: Update) -> Json | None:
        if self._call.echo:
            return self._with_its_prompt(index, update)
        if not (update.text or update.logprobs or update.result):
            return None
        logprobs = self._logprobs[index](update.token_ids, update.logprobs) if update.logprobs else None
        return {
            "text": update.text,
            "logprobs": logprobs,
            "finish_reason": update.result and update.result.finish_reason,
        }

    def joined(self, pieces: list[Json]) -> Json:
        return {"text": "".join(piece["text"] for piece in pieces)}

    def _with_its_prompt(self, index: int, update: Update) -> Json | None:
        """Give the prompt and its answer in one piece, since the prompt's log-probabilities come with the result."""
        if (result := update.result) is None:
            return None
        if self._call.max_tokens == 0:
            result = replace(result, text="", token_ids=[], logprobs=[], finish_reason="length")
        prompt, logprobs = self.exchange.query.prompts[index // self._call.n], None
        if not isinstance(prompt, str):
            prompt = self.exchange.chat.tokenizer.decode(result.prompt_ids, skip_special=False)
        if (top := self._call.logprobs) is not None:
            scored = self.exchange.results[self.exchange.first_choice(index)].prompt_logprobs
            if (self._call.prompt_logprobs or 0) > top:
                scored = [TokenLogprobs(entry.logprob, entry.top[:top]) for entry in scored]
            logprobs = self._logprobs[index](result.prompt_ids + result.token_ids, [None, *scored, *result.logprobs])
        return {"text": prompt + result.text, "logprobs": logprobs, "finish_reason": result.finish_reason}
