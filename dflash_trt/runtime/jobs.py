"""Everything that is checked and compiled for a request before the engine's thread sees it."""

import json
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from importlib.metadata import version
from itertools import islice
from typing import Any

from packaging.version import Version

from dflash_trt.backends.base import Backend
from dflash_trt.base.errors import RequestError
from dflash_trt.base.options import MAX_GRAMMAR_LENGTH, MAX_LISTED_TOKENS, Options
from dflash_trt.decode.masks import Constraint
from dflash_trt.text.chat import grammars
from dflash_trt.text.chat.depth import require_shallow
from dflash_trt.text.chat.lark import Lark
from dflash_trt.text.chat.model import ChatModel
from dflash_trt.text.chat.parsing import AnswerParser
from dflash_trt.text.chat.tools import NO_TOOLS, ToolUse

# An overflow in native code would end the process. This is enough for any chain of references that fits the limit on
# length, even one of a kind that `require_shallow` does not follow. Only the pages that are touched take memory.
COMPILING_STACK_BYTES = 256 << 20
_SIZING_STACK = threading.Lock()


@dataclass(frozen=True)
class Job:
    prompt_ids: list[int]
    options: Options
    stop_ids: frozenset[int]
    constraint: Constraint | None
    parser: AnswerParser | None  # a raw prompt has none
    partings: tuple[int, ...] = ()  # as in `Sequence`


class JobMaker:
    """Any thread may use it."""

    def __init__(self, chat: ChatModel, backend: Backend) -> None:
        self._chat, self._vocab_size = chat, chat.tokenizer.vocab_size
        self._own_stop_ids = list(dict.fromkeys([*chat.stop_ids, *backend.manifest.stop_token_ids]))
        self._scores_prompts = backend.abilities.scores_prompts
        self._vocabulary: Any = None
        self._wrapping = threading.Lock()
        self._compiled = lru_cache(maxsize=32)(self._compile)  # an agent sends the same tools with every turn

    def __call__(self, prompt_ids: list[int], options: Options, use: ToolUse = NO_TOOLS, is_begun: bool = False) -> Job:
        """An answer `is_begun` if the prompt ends with the start of its text."""
        stop_ids = self._token_ids(options.stop_token_ids, "stop_token_ids")
        stop_ids |= frozenset(() if options.ignore_eos else self._own_stop_ids)
        if options.logit_bias:  # a copy, which the caller cannot change while the request waits
            options = replace(options, logit_bias=dict(options.logit_bias))
        self._token_ids(options.logit_bias or (), "logit_bias")
        if options.min_tokens and len(stop_ids) == self._vocab_size:
            raise RequestError("Every token is a stop token, so `min_tokens` leaves none to choose.", "min_tokens")
        if options.prompt_logprobs is not None and not self._scores_prompts:
            raise RequestError("This backend's target cannot score a prompt. Use another backend.", "prompt_logprobs")
        needs_grammar = options.is_constrained or use.needs_grammar
        constraint = self._constraint(prompt_ids, options, use, stop_ids) if needs_grammar else None
        parser = None if options.raw else AnswerParser(self._chat, prompt_ids, options, use, is_begun)
        return Job(prompt_ids, options, stop_ids, constraint, parser)

    def _token_ids(self, given: Any, field: str) -> frozenset[int]:
        ids = list(islice(given, MAX_LISTED_TOKENS + 1))
        if len(ids) > MAX_LISTED_TOKENS or not all(isinstance(t, int) and 0 <= t < self._vocab_size for t in ids):
            raise RequestError(
                f"`{field}` must be up to {MAX_LISTED_TOKENS} ids from 0 to {self._vocab_size - 1}.", field
            )
        return frozenset(map(int, ids))

    def _constraint(
        self, prompt_ids: list[int], options: Options, use: ToolUse, stop_ids: frozenset[int]
    ) -> Constraint:
        for name in ("ignore_eos", "min_tokens"):
            if getattr(options, name):
                raise RequestError(
                    f"`{name}` cannot go with a grammar, which says itself when to end. Leave it out.", name
                )
        field = "response_format" if options.is_constrained else "tools"
        try:
            source = self._grammar(prompt_ids, options, use)
            if len(source) > MAX_GRAMMAR_LENGTH:
                raise ValueError(f"it is over the limit of {MAX_GRAMMAR_LENGTH >> 20} MiB")
            # llguidance miscounts when it takes back an ordinary token that a grammar names by its id.
            can_roll_back = "<[" not in (options.grammar or "")
            constraint = Constraint(self._compiled(source).deep_copy(), self._vocab_size, stop_ids, can_roll_back)
            if constraint.error:
                raise ValueError(constraint.error)
        except (ValueError, TypeError, LookupError, RecursionError) as error:
            reason = " ".join(str(error).split())
            raise RequestError(f"This schema or grammar cannot be enforced: {reason:.300}", field) from None
        return constraint

    def _grammar(self, prompt_ids: list[int], options: Options, use: ToolUse) -> str:
        schema = None if options.json_schema is None else dict(options.json_schema)
        answer = grammars.constraint(schema, options.regex, options.choice, options.grammar)
        if options.raw:
            return json.dumps({"grammars": [answer]})
        added = self._chat.tokenizer.backend.added_tokens_decoder
        vocabulary = self._wrapped_vocabulary()
        control = {
            t.content: token
            for token, t in added.items()
            if token < self._vocab_size and vocabulary.is_special_token(token)
        }
        return grammars.whole_answer(Lark(control), self._chat.format, self._chat.opening(prompt_ids), answer, use)

    def _compile(self, source: str) -> Any:
        from llguidance import LLMatcher

        require_shallow(source)
        matcher = _on_a_large_stack(partial(LLMatcher, self._wrapped_vocabulary(), source, log_level=0))
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        return matcher

    def _wrapped_vocabulary(self) -> Any:
        """This takes seconds, so it waits for the first grammar."""
        from llguidance.hf import from_tokenizer

        if not self._own_stop_ids:
            raise ValueError("this model has no stop token to end it with")
        with self._wrapping:
            if self._vocabulary is None:
                # Before 1.7 it takes a single stop token, and TensorRT-LLM pins 0.7.29. The first ends a turn.
                takes_several = Version(version("llguidance")) >= Version("1.7")
                stops: Any = self._own_stop_ids if takes_several else self._own_stop_ids[0]
                self._vocabulary = from_tokenizer(self._chat.tokenizer.backend, self._vocab_size, stops)
        return self._vocabulary


def _on_a_large_stack(work: Callable[[], Any]) -> Any:
    with ThreadPoolExecutor(1) as thread, _SIZING_STACK:
        usual = threading.stack_size(COMPILING_STACK_BYTES)
        try:
            done = thread.submit(work)
        finally:
            threading.stack_size(usual)
    return done.result()
