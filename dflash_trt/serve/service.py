"""What a server holds: the engine, its names, defaults and metrics, and the calls in progress."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from dflash_trt.base.errors import DFlashError, RequestError
from dflash_trt.base.options import Options
from dflash_trt.bundle.manifest import Manifest
from dflash_trt.runtime.engine import Engine
from dflash_trt.runtime.jobs import Job
from dflash_trt.runtime.sampling_defaults import with_sampling_defaults
from dflash_trt.serve.answers import Answers
from dflash_trt.serve.metrics import Metrics
from dflash_trt.serve.query import MAX_CHOICES, Query
from dflash_trt.text.chat.tools import Json


class UnavailableError(DFlashError):
    """The server is shutting down, or its engine has failed."""


@dataclass(frozen=True)
class Defaults:
    sampling: Json = field(default_factory=dict)
    template: Json = field(default_factory=dict)
    keep_text: bool = True  # whether control tokens that a message spells out stay text


def default_names(typed: str | Path, manifest: Manifest) -> tuple[str, ...]:
    """The target's hub id if it has one, and the bundle or model as its folder is named and as it was typed."""
    source = manifest.target_source
    return tuple(
        dict.fromkeys(
            [*([source.name] if source.revision else []), Path(typed).resolve().name, str(Path(typed)), str(typed)]
        )
    )


class Service:
    def __init__(self, engine: Engine, names: Sequence[str], defaults: Defaults) -> None:
        self.engine, self.names, self.defaults = engine, names, defaults
        self.metrics = Metrics(engine, names[0])
        self.draining = False
        self.calls: set[Answers] = set()

    def warm_up(self) -> None:
        """The first rounds page the weights in. No client should pay for that."""
        for temperature in (0.0, 1.0):
            self.engine.generate([0], Options(max_new_tokens=4, ignore_eos=True, temperature=temperature))

    @property
    def failure(self) -> Exception | None:
        return self.engine.failure

    def require_available(self) -> None:
        if self.failure or self.draining:
            raise UnavailableError("The engine has failed." if self.failure else "The server is shutting down.")

    def jobs(self, query: Query) -> list[Job]:
        """`n` for each prompt. Tokenising and compiling a grammar take a while, so this is not for the event loop."""
        settings = query.settings | {
            "thinking_token_budget": None if query.thinking.budget == -1 else query.thinking.budget
        }
        engine, options = self.engine, Options(**with_sampling_defaults(settings, self.defaults.sampling))
        if query.n * max(1, len(query.prompts)) > MAX_CHOICES:
            raise RequestError(f"`n` times the number of prompts must be from 1 to {MAX_CHOICES}.", "n")
        if query.continues and (options.is_constrained or query.use.needs_grammar):
            raise RequestError("An answer that is already begun cannot be held to a schema. Leave one out.", "messages")
        partings: tuple[int, ...] = ()
        if query.messages is None:
            prompts = [engine.encode(prompt, options) for prompt in query.prompts]
        else:
            prompts = [self.encode_chat(query)]
            engine.require_room(prompts[0])
            partings = engine.partings(prompts[0], query.messages, query.use.tools, self._template_options(query))
        seeds = [None if options.seed is None else (options.seed + choice) % 2**64 for choice in range(query.n)]
        seeded = [replace(options, seed=seed) for seed in seeds]
        jobs = (engine.job(ids, own, query.use, query.continues) for ids in prompts for own in seeded)
        return [replace(job, partings=partings) for job in jobs]

    def encode_chat(self, query: Query) -> list[int]:
        chat, messages, template = self.engine.chat, query.messages or [], self._template_options(query)
        self.engine.require_room(messages, query.use.tools, template)
        encode = chat.encode_begun if query.continues else chat.encode
        return encode(messages, query.use.tools, template, self.defaults.keep_text)

    def _template_options(self, query: Query) -> Json:
        prompter, thinking = self.engine.chat.prompter, query.thinking
        is_on = False if query.continues or thinking.budget == 0 else thinking.is_on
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
        """Leaving the block, for any reason, frees the slots."""
        self.require_available()
        answers = Answers(self.engine, self.metrics, jobs)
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
