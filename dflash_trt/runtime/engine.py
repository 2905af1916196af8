"""A loaded bundle. One thread owns the models, and any thread may ask it for text."""

import asyncio
import json
import queue
import threading
import weakref
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from typing import Any

from dflash_trt.backends.base import Backend
from dflash_trt.base.errors import BusyError, DFlashError, PromptTooLongError, RequestError
from dflash_trt.base.options import Options
from dflash_trt.base.progress import log
from dflash_trt.runtime.answer import Answer, Result, Send, Update
from dflash_trt.runtime.jobs import Job, JobMaker
from dflash_trt.runtime.scheduler import Load, Scheduler
from dflash_trt.runtime.sequence import Sequence
from dflash_trt.text.chat.history import with_parsed_calls
from dflash_trt.text.chat.model import ChatModel
from dflash_trt.text.chat.offers import offered
from dflash_trt.text.chat.tools import Tool
from dflash_trt.text.prompts import Message, Prompt
from dflash_trt.text.tokenizer import Tokenizer, as_messages

DEFAULT_QUEUE = 256
AFTER_A_FAILURE_S = 3


class Worker(threading.Thread):
    """Runs the scheduler while there is work, and tells every waiting request if it cannot go on."""

    def __init__(self, backend: Backend, build: Callable[[], Scheduler], closes_backend: bool) -> None:
        super().__init__(name="dflash-trt", daemon=True)
        self.backend, self._build, self._closes_backend = backend, build, closes_backend
        self._changed, self._ready = threading.Condition(), threading.Event()
        self.error: Exception | None = None
        if backend.followers:
            backend.followers.on_failure(self._set_error)
        self.start()
        self._ready.wait()
        if self.error:
            raise self.error

    def run(self) -> None:
        try:
            with self.backend.active():
                self.scheduler = self._build()
                self._ready.set()
                while self._wait_for_work():
                    self.scheduler.step()
                self.backend.save_compiled_kernels()
        except Exception as error:
            if self._ready.is_set() and not (self.error or isinstance(error, DFlashError)):
                log.exception("The engine has failed.")
                error = RuntimeError(f"The engine has failed: {error}")
            self._set_error(error)
        if self._ready.is_set() and self.error:
            self.scheduler.close(self.error)
        if self._closes_backend:
            self.backend.close()
        self._ready.set()

    def submit(self, sequences: list[Sequence]) -> None:
        with self._changed:
            if self.error:
                raise self.error
            self.scheduler.submit(sequences)
            self._changed.notify()

    def stop(self) -> None:
        patience = AFTER_A_FAILURE_S if self.error else None  # a GPU that hangs may never let go of the thread
        self._set_error(BusyError("The engine is closed."))
        if threading.current_thread() is not self:
            self.join(patience)

    def _set_error(self, error: Exception) -> None:
        with self._changed:
            self.error = self.error or error
            self._changed.notify()

    def _wait_for_work(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self.error or self.scheduler.has_work)
            return self.error is None


class Stream:
    """An answer's updates as they come. Closing it early, or dropping it, cancels the request."""

    def __init__(self, engine: "Engine", job: Job) -> None:
        self._engine = engine  # keeps it open
        self._inbox: queue.SimpleQueue[Update | Exception] = queue.SimpleQueue()
        (self._sequence,) = engine.submit([(job, self._inbox.put)])
        self._cancel = weakref.finalize(self, engine.cancel, self._sequence)
        self._result: Result | None = None

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> Update:
        if not self._cancel.alive:
            raise StopIteration
        item = self._inbox.get()
        if isinstance(item, Exception) or item.result:
            self._cancel()
        if isinstance(item, Exception):
            raise item
        self._result = item.result
        return item

    def result(self) -> Result:
        """Wait for the end of the answer."""
        self._sequence.answer.streamed = False  # waking this thread would hold up every round
        with self:
            deque(self, maxlen=0)
        if self._result is None:
            raise DFlashError("The stream was closed before its answer ended.")
        return self._result

    def close(self) -> None:
        if self._cancel.alive:
            self._cancel()
            self._inbox.put(StopIteration())  # wakes a reader on another thread

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Engine:
    """Made by `dflash_trt.load`. Requests from several threads share its rounds.

    The members after `close` are for this package's own commands and server, and may change between releases.
    """

    def __init__(self, worker: Worker, tokenizer: Tokenizer, max_model_len: int, description: str) -> None:
        self._worker, self.tokenizer = worker, tokenizer
        self._stop = weakref.finalize(self, worker.stop)
        self.backend, self.chat = description, ChatModel(tokenizer)
        self.job, drafter = JobMaker(self.chat, worker.backend), worker.backend.manifest.drafter
        # A drafter guesses well only in the mode that it was trained in.
        self.template_defaults = (
            {"enable_thinking": drafter.thinking} if drafter and drafter.thinking is not None else {}
        )
        self.max_model_len, self.max_num_seqs = max_model_len, worker.scheduler.decoder.slot_count
        self.max_total_tokens = worker.scheduler.decoder.limits.max_total_tokens or max_model_len * self.max_num_seqs
        self._needs_points = worker.scheduler.decoder.memories.needs_points

    def generate(self, prompt: Prompt, options: Options | None = None) -> Result:
        return self.stream(prompt, options).result()

    def stream(self, prompt: Prompt, options: Options | None = None) -> Stream:
        """Start answering text, chat messages or token ids. The request is queued at once."""
        return Stream(self, self._job_for(prompt, _checked(options)))

    async def astream(self, prompt: Prompt, options: Options | None = None) -> AsyncIterator[Update]:
        """As `stream`, for asyncio. The request is queued when reading starts, and closing the iterator cancels it."""
        options, loop, inbox = _checked(options), asyncio.get_running_loop(), asyncio.Queue[Update | Exception]()
        job = await asyncio.to_thread(self._job_for, prompt, options)
        (sequence,) = self.submit([(job, on_loop(loop, inbox.put_nowait))])
        try:
            while True:
                if isinstance(item := await inbox.get(), Exception):
                    raise item
                yield item
                if item.result:
                    return
        finally:
            self.cancel(sequence)

    def generate_many(self, prompts: Iterable[Prompt], options: Options | None = None) -> Iterator[Result]:
        """Results in the prompts' order, with as many answered at once as there are slots."""
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            raise DFlashError("`generate_many` takes a list of prompts. For one prompt, use `generate`.")
        return (stream.result() for stream in self.streams(prompts, options))

    def encode(self, prompt: Prompt, options: Options | None = None) -> list[int]:
        """The token ids that a prompt stands for. Refuses one that leaves no room for an answer."""
        options = _checked(options)
        template_options, tools = self._template_options(options), offered(options.tools).tools
        self.require_room(prompt, template_options, tools)
        if tools and options.raw:
            raise RequestError("`tools` need the chat template. Leave out `raw`.", "tools")
        if tools and (messages := as_messages(prompt)):
            ids = self.chat.encode(list(map(with_parsed_calls, messages)), tools, template_options, keep_text=True)
        else:
            ids = self.tokenizer.encode(prompt, raw=options.raw, template_options=template_options)
        self.require_room(ids)
        return ids

    def close(self) -> None:
        """End every open request with an error, stop the thread, and free the caches."""
        self._stop()

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def partings(
        self, prompt_ids: list[int], messages: list[Message], tools: tuple[Tool, ...], options: Mapping[str, Any]
    ) -> tuple[int, ...]:
        """Only a model that cannot go back to any length needs them."""
        if self._needs_points:
            with suppress(RequestError):
                return self.chat.partings(prompt_ids, messages, tools, options)
        return ()

    def _job_for(self, prompt: Prompt, options: Options) -> Job:
        ids, use = self.encode(prompt, options), offered(options.tools)
        job = self.job(ids, options, use)
        if options.raw or not (self._needs_points and (messages := as_messages(prompt))):
            return job
        messages = list(map(with_parsed_calls, messages))
        return replace(job, partings=self.partings(ids, messages, use.tools, self._template_options(options)))

    def _template_options(self, options: Options) -> dict[str, Any]:
        return {**self.template_defaults, **(options.chat_template_kwargs or {})}

    def streams(self, prompts: Iterable[Prompt], options: Options | None) -> Iterator[Stream]:
        """A stream for each prompt, to be read in turn. The next few are queued, to keep the slots full."""
        ahead = self.max_num_seqs + min(self._worker.scheduler.max_queued // 2, 4 * self.max_num_seqs)
        streams: deque[Stream] = deque()
        for prompt in prompts:
            streams.append(self.stream(prompt, options))
            if len(streams) == ahead:
                yield streams.popleft()
        while streams:
            yield streams.popleft()

    def submit(self, jobs: Iterable[tuple[Job, Send]]) -> list[Sequence]:
        """Queue all these jobs or none. Each `send` is called on the engine's thread and must not block."""
        sequences, call = [], object()
        for job, send in jobs:
            room = self.max_model_len - len(job.prompt_ids)
            limit = min(job.options.max_new_tokens or room, room)
            answer = Answer(job.prompt_ids, job.options, limit, job.stop_ids, self.tokenizer.decode, send, job.parser)
            sequences.append(Sequence(answer, call, job.constraint, job.partings))
        self._worker.submit(sequences)
        return sequences

    def require_room(self, prompt: object, *beside: object) -> None:
        """For token ids, or before the work of tokenising text or messages and what stands `beside` them."""
        most = self.max_model_len
        if isinstance(prompt, list | tuple) and all(isinstance(item, int) for item in prompt[:1]):
            size = f"{len(prompt)}" if len(prompt) >= most else None
        else:
            size = "far too many" if self.tokenizer.has_far_over(most, _text_in([prompt, beside])) else None
        if size:
            raise PromptTooLongError(
                f"The prompt is too long: it has {size} tokens. "
                f"The limit is {most} with the answer: shorten it, or raise --max-model-len.",
                "prompt",
            )

    def cancel(self, sequence: Sequence) -> None:
        self._worker.scheduler.cancel(sequence)

    def load(self) -> Load:
        return self._worker.scheduler.load()

    def timed_phases(self) -> AbstractContextManager[dict[str, float]]:
        return self._worker.backend.phases.timed()

    @property
    def failure(self) -> Exception | None:
        return self._worker.error

    @property
    def drafter_overflowed(self) -> bool:
        return self._worker.scheduler.drafter_overflowed


def on_loop(loop: asyncio.AbstractEventLoop, receive: Send) -> Send:
    """For the engine's thread, to hand updates to an event loop."""

    def send(item: Update | Exception) -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(receive, item)

    return send


def _checked(options: object) -> Options:
    if options is not None and not isinstance(options, Options):
        raise DFlashError(
            f"`options` is a {type(options).__name__}. Give an Options, such as Options(max_new_tokens=32)."
        )
    return options or Options()


def _text_in(value: object) -> str:
    """All that messages, tools and options hold, wherever it stands."""
    try:
        return json.dumps(value, ensure_ascii=False, default=vars, separators=(",", ":"), skipkeys=True)
    except (TypeError, ValueError, RecursionError):  # which tokenising then explains
        return ""
