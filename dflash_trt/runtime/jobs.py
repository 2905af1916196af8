"""Everything that is checked and compiled for a request before the engine's thread sees it."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from dflash_trt.backends.base import Backend
from dflash_trt.base.errors import RequestError
from dflash_trt.base.options import MAX_GRAMMAR_LENGTH, MAX_LISTED_TOKENS, Options
from dflash_trt.decode.masks import Constraint
from dflash_trt.runtime.grammar_cache import Grammar, GrammarCache, refusing
from dflash_trt.text.chat import grammars
from dflash_trt.text.chat.lark import Lark
from dflash_trt.text.chat.model import ChatModel
from dflash_trt.text.chat.parsing import AnswerParser
from dflash_trt.text.chat.tools import NO_TOOLS, ToolUse


@dataclass(frozen=True)
class Job:
    prompt_ids: list[int]
    options: Options
    stop_ids: frozenset[int]
    grammar: Grammar | None
    parser: AnswerParser | None  # a raw prompt has none
    constraint: Constraint | None = None  # once the grammar is compiled
    branch_points: tuple[int, ...] = ()  # as in `Sequence`


class JobMaker:
    """The maker of jobs, which checks requests and compiles their grammars. Any thread may use it."""

    def __init__(self, chat: ChatModel, backend: Backend) -> None:
        self._chat, self._vocab_size = chat, chat.tokenizer.vocab_size
        self._eos_ids = list(dict.fromkeys([*chat.stop_ids, *backend.manifest.stop_token_ids]))
        self._scores_prompts = backend.capabilities.scores_prompts
        self.grammars = GrammarCache(chat.tokenizer, self._eos_ids)

    def __call__(self, prompt_ids: list[int], options: Options, use: ToolUse = NO_TOOLS) -> Job:
        return self.with_constraints(self.choices([prompt_ids], [options], use), threading.Event())[0]

    def choices(
        self, prompts: Sequence[list[int]], variants: Sequence[Options], use: ToolUse, is_begun: bool = False
    ) -> list[Job]:
        """Check a request, and make a job for each prompt and variant of its options. No grammar is compiled yet.

        There are several prompts only if they are raw. An answer `is_begun` if the prompt ends with its start.
        """
        options = variants[0]
        stop_ids = self._token_ids(options.stop_token_ids, "stop_token_ids")
        stop_ids |= frozenset(() if options.ignore_eos else self._eos_ids)
        if options.logit_bias:  # a copy, which the caller cannot change while the request waits
            variants = [replace(variant, logit_bias=dict(options.logit_bias)) for variant in variants]
        self._token_ids(options.logit_bias or (), "logit_bias")
        if options.min_tokens and len(stop_ids) == self._vocab_size:
            raise RequestError("Every token is a stop token, so `min_tokens` leaves none to choose.", "min_tokens")
        if options.prompt_logprobs is not None and not self._scores_prompts:
            raise RequestError("This backend's target cannot score a prompt. Use another backend.", "prompt_logprobs")
        grammar = self._grammar(prompts[0], options, use) if options.is_constrained or use.needs_grammar else None

        def parser(ids: list[int]) -> AnswerParser | None:
            return None if options.raw else AnswerParser(self._chat, ids, options, use, is_begun)

        return [Job(ids, variant, stop_ids, grammar, parser(ids)) for ids in prompts for variant in variants]

    def with_constraints(self, choices: list[Job], is_unwanted: threading.Event) -> list[Job]:
        """Compile the grammar that a request's jobs share, if they have one."""
        if (grammar := choices[0].grammar) is None:
            return choices
        start = self.grammars.compiled(grammar, is_unwanted)
        return [replace(job, constraint=start.for_an_answer(job.stop_ids)) for job in choices]

    def _token_ids(self, given: Any, field: str) -> frozenset[int]:
        ids = list(islice(given, MAX_LISTED_TOKENS + 1))
        if len(ids) > MAX_LISTED_TOKENS or not all(isinstance(t, int) and 0 <= t < self._vocab_size for t in ids):
            raise RequestError(
                f"`{field}` must be up to {MAX_LISTED_TOKENS} ids from 0 to {self._vocab_size - 1}.", field
            )
        return frozenset(map(int, ids))

    def _grammar(self, prompt_ids: list[int], options: Options, use: ToolUse) -> Grammar:
        for name in ("ignore_eos", "min_tokens"):
            if getattr(options, name):
                raise RequestError(
                    f"`{name}` cannot go with a grammar, which says itself when to end. Leave it out.", name
                )
        with refusing(field := "response_format" if options.is_constrained else "tools"):
            source = self._source(prompt_ids, options, use)
            if len(source) > MAX_GRAMMAR_LENGTH:
                raise ValueError(f"it is over the limit of {MAX_GRAMMAR_LENGTH >> 20} MiB")
        # llguidance miscounts when it takes back an ordinary token that a grammar names by its id.
        return Grammar(source, field, "<[" not in (options.grammar or ""), options.cache_salt)

    def _source(self, prompt_ids: list[int], options: Options, use: ToolUse) -> str:
        schema = None if options.json_schema is None else dict(options.json_schema)
        answer = grammars.constraint(schema, options.regex, options.choice, options.grammar)
        added = self._chat.tokenizer.backend.added_tokens_decoder
        is_special = self.grammars.vocabulary().is_special_token
        control = {t.content: token for token, t in added.items() if token < self._vocab_size and is_special(token)}
        g = Lark(control)
        if options.raw and answer:
            return g.finished(g.inner(answer))
        return grammars.whole_answer(g, self._chat.format, self._chat.opening(prompt_ids), answer, use)
