"""What a server holds: the engine, its names and metrics, and the calls in progress."""

import asyncio
import dataclasses
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from dflash_trt.bundle.manifest import Manifest
from dflash_trt.errors import DFlashError
from dflash_trt.options import Options
from dflash_trt.runtime.engine import Engine
from dflash_trt.serve.answers import Answers
from dflash_trt.serve.metrics import Metrics


class UnavailableError(DFlashError):
    """The server is shutting down, or its engine has failed."""


def default_names(bundle: Path, manifest: Manifest) -> tuple[str, ...]:
    """The target's hub id if it has one, and the bundle as its folder is named and as it was typed."""
    source = manifest.target_source
    return tuple(dict.fromkeys([*([source.name] if source.revision else []), bundle.resolve().name, str(bundle)]))


class Service:
    def __init__(self, engine: Engine, names: Sequence[str], template_defaults: dict[str, Any]) -> None:
        self.engine, self.names, self.template_defaults = engine, names, template_defaults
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

    @asynccontextmanager
    async def answering(self, prompts: list[list[int]], options: Options, n: int) -> AsyncIterator[Answers]:
        """Answer each prompt n times. Leaving the block, for any reason, frees the slots."""
        self.require_available()
        seeds = [None if options.seed is None else (options.seed + choice) % 2**64 for choice in range(n)]
        jobs = [(ids, dataclasses.replace(options, seed=seed)) for ids in prompts for seed in seeds]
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
