"""What a server holds: the engine, its names, defaults and metrics, and the calls in progress."""

import asyncio
import hashlib
import json
import math
from bisect import bisect_left
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from threading import Event

from dflash_trt.base.errors import DFlashError, PromptTooLongError, RequestError
from dflash_trt.base.options import Options
from dflash_trt.bundle.manifest import Manifest
from dflash_trt.runtime.async_answers import Answers
from dflash_trt.runtime.engine import Engine
from dflash_trt.runtime.generation_config import with_sampling_defaults
from dflash_trt.runtime.jobs import Job
from dflash_trt.serve.dialects.content import question_in
from dflash_trt.serve.lanes import Lanes
from dflash_trt.serve.metrics import Metrics
from dflash_trt.serve.query import MAX_CHOICES, Query
from dflash_trt.text.chat.history import split_after_system
from dflash_trt.text.chat.sight import with_notes
from dflash_trt.text.chat.tools import Json
from dflash_trt.text.pictures import pictures_in

MAX_LOGPROB_ENTRIES = 2_000_000  # in a reply, for its prompts and again for its answers


class UnavailableError(DFlashError):
    """The server is shutting down, or its engine has failed."""


class UnknownModelError(RequestError):
    """A request names a model that is not served."""


@dataclass(frozen=True)
class Defaults:
    sampling: Json = field(default_factory=dict)
    template: Json = field(default_factory=dict)
    keep_text: bool = True  # whether control tokens that a message spells out stay text


def default_names(typed: str | Path, manifest: Manifest) -> tuple[str, ...]:
    """Give the names to serve: any hub id of the target, and the bundle or model by its folder and as typed."""
    source = manifest.target_source
    return tuple(
        dict.fromkeys(
            [*([source.name] if source.revision else []), Path(typed).resolve().name, str(Path(typed)), str(typed)]
        )
    )


def _scope(owner: object, salt: object) -> str:
    """Name whose caches a request may use. Caches keep the name, so it is short however long the client's are."""
    return hashlib.sha256(json.dumps([owner, salt]).encode()).hexdigest()


class Service:
    def __init__(self, engine: Engine, names: Sequence[str], defaults: Defaults) -> None:
        self.engine, self.names, self.defaults = engine, names, defaults
        self.metrics = Metrics(engine, names[0])
        self.lanes, self.event_lanes, self._grammar_lanes, self._picture_lanes = (Lanes() for _ in range(4))
        self.draining = False
        self.calls: set[Answers] = set()

    def warm_up(self) -> None:
        """Run a few rounds to page the weights in, and ready the grammars' vocabulary, so that no client waits."""
        with suppress(ValueError):  # a request with a grammar is then told why
            self.engine.job.grammars.vocabulary()
        for temperature in (0.0, 1.0):
            self.engine.generate([0], Options(max_new_tokens=4, ignore_eos=True, temperature=temperature))

    def require_available(self) -> None:
        if self.engine.failure or self.draining:
            raise UnavailableError("The engine has failed." if self.engine.failure else "The server is shutting down.")

    def known_name(self, name: str | None) -> str:
        if name and name not in self.names:
            raise UnknownModelError(
                f"The model {name!r:.80} is not served here. Ask for {self.names[0]!r}, "
                "or start the server with --served-model-name.",
                for_log="That model is not served here.",
            )
        return name or self.names[0]

    async def jobs(self, query: Query, size: int, is_unwanted: Event) -> list[Job]:
        """Make `n` jobs for each prompt of a request of that size. Only a new grammar waits for others' grammars."""
        query = await self.with_checked_pictures(query, size)
        maker, jobs = self.engine.job, await self.lanes.run(size, partial(self._choices, query))
        if (grammar := jobs[0].grammar) is None:
            return jobs
        lanes = self.lanes if grammar in maker.grammars else self._grammar_lanes
        return await lanes.run(len(grammar.source), partial(maker.with_constraints, jobs, is_unwanted))

    async def with_checked_pictures(self, query: Query, size: int) -> Query:
        """Decode a request's new pictures. A faulty one is refused in the question, and elsewhere leaves a note."""
        if not (pictures := pictures_in(messages := query.messages or [])):
            return query
        sight, scope = self.engine.chat.sight, _scope(query.owner, query.settings.get("cache_salt"))
        await self.lanes.run(size, partial(sight.rows_in if query.truncates else self.engine.require_room, messages))
        for picture in pictures:  # one at a time, so that other clients' come between
            if picture.size and not picture.fault:
                work = math.prod(picture.size) + len(picture.encoded)
                await self._picture_lanes.run(work, partial(sight.check, picture, scope))
        return await self.lanes.run(size, partial(self._with_notes, query))

    def _with_notes(self, query: Query) -> Query:
        messages = query.messages or []
        if (question := question_in([message["role"] for message in messages], query.continues)) is not None:
            self.engine.chat.sight.require_whole(messages[question : question + 1])
        return replace(query, messages=list(map(with_notes, messages)))

    def _choices(self, query: Query) -> list[Job]:
        engine, options = self.engine, self._options(query)
        branch_points: tuple[int, ...] = ()
        if query.messages is None:
            prompts = [engine.encode(prompt, options) for prompt in query.prompts]
        else:
            query, prompts = self._fitted(query, options)
            template = self._template_options(query)
            branch_points = engine.branch_points(prompts[0], query.messages or [], query.use.tools, template)
        scored = 0 if options.prompt_logprobs is None else query.n * sum(map(len, prompts))
        if scored * (1 + (options.prompt_logprobs or 0)) > MAX_LOGPROB_ENTRIES:
            advice = "Ask for fewer alternatives or choices."
            raise RequestError(f"The reply would hold over {MAX_LOGPROB_ENTRIES:,} log-probabilities. {advice}", "n")
        variants = [options]
        for choice in range(1, query.n):  # the first scores the prompt for them all
            seed = None if options.seed is None else (options.seed + choice) % 2**64
            variants.append(replace(options, seed=seed, prompt_logprobs=None))
        jobs = engine.job.choices(prompts, variants, query.use, query.continues)
        return [replace(job, branch_points=branch_points) for job in jobs]

    def _options(self, query: Query) -> Options:
        budget = None if query.thinking.budget == -1 else query.thinking.budget
        settings = with_sampling_defaults(query.settings | {"thinking_token_budget": budget}, self.defaults.sampling)
        options, choices = Options(**settings), query.n * max(1, len(query.prompts))
        if choices > MAX_CHOICES:
            raise RequestError(f"`n` times the number of prompts must be from 1 to {MAX_CHOICES}.", "n")
        if query.continues and (options.is_constrained or query.use.needs_grammar):
            raise RequestError("An answer that is already begun cannot be held to a schema. Leave one out.", "messages")
        if options.logprobs is not None:
            most = MAX_LOGPROB_ENTRIES // (choices * (1 + options.logprobs))
            options = replace(options, max_new_tokens=min(options.max_new_tokens or most, most))
        if query.owner:
            options = replace(options, cache_salt=_scope(query.owner, options.cache_salt))
        return options

    def _fitted(self, query: Query, options: Options) -> tuple[Query, list[list[int]]]:
        """Give a conversation and its prompt. If it `truncates`, as few of its oldest messages go as leave room."""
        with suppress(PromptTooLongError) if query.truncates else nullcontext():
            self.engine.require_room(ids := self.encode_chat(query))
            return query, [ids]
        (system, rest), length = split_after_system(query.messages or []), self.engine.max_model_len
        room = length - min(options.max_new_tokens or length, length // 4)

        def without(count: int) -> Query:
            return replace(query, messages=system + rest[count:], truncates=False)

        def fits(count: int) -> bool:
            with suppress(PromptTooLongError):
                return len(self.encode_chat(without(count))) <= room
            return False

        return self._fitted(without(bisect_left(range(len(rest) - 1), True, key=fits)), options)

    def encode_chat(self, query: Query) -> list[int]:
        chat, messages, template = self.engine.chat, query.messages or [], self._template_options(query)
        self.engine.require_room(messages, query.use.tools, template)
        encode = chat.encode_begun if query.continues else chat.encode
        return encode(messages, query.use.tools, template, self.defaults.keep_text)

    def _template_options(self, query: Query) -> Json:
        prompter, thinking = self.engine.chat.prompter, query.thinking
        is_past_thinking = query.continues and query.messages and not query.messages[-1].get("reasoning_content")
        is_on = False if is_past_thinking or thinking.budget == 0 else thinking.is_on
        effort = "none" if is_on is False else thinking.effort  # for a model that cannot stop thinking
        return {
            **self.engine.template_defaults,
            **self.defaults.template,
            **({} if is_on is None else {"enable_thinking": is_on}),
            **(prompter.effort_options(effort) if effort else {}),
            **prompter.schema_options(query.settings.get("json_schema")),
            **(query.settings.get("chat_template_kwargs") or {}),
        }

    @asynccontextmanager
    async def answering(self, jobs: Sequence[Job]) -> AsyncIterator[Answers]:
        """Submit the jobs and yield their answers. Leaving the block, for any reason, frees the slots."""
        self.require_available()
        answers = Answers(self.engine, list(jobs), self.metrics.observer([len(job.prompt_ids) for job in jobs]))
        self.calls.add(answers)
        try:
            yield answers
        finally:
            answers.close()
            self.calls.discard(answers)

    async def drain(self, timeout: float, give_up: asyncio.Event | None = None) -> None:
        """Refuse new calls, wait for those in progress, and end any that outlast the timeout."""
        self.draining = True
        deadline = asyncio.get_running_loop().time() + timeout
        while self.calls and asyncio.get_running_loop().time() < deadline and not (give_up and give_up.is_set()):
            await asyncio.sleep(0.05)
        for answers in self.calls:
            answers.close(UnavailableError("The server shut down before this answer was complete."))
