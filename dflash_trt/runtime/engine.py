"""A loaded bundle. One thread owns the models, and any thread may ask it for text."""

import asyncio
import json
import queue
import threading
import weakref
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import replace
from typing import Any

from dflash_trt.backends.base import Backend
from dflash_trt.base.errors import BusyError, DFlashError, PromptTooLongError, RequestError
from dflash_trt.base.options import Options
from dflash_trt.base.progress import log
from dflash_trt.runtime.answer import Answer, Result, Send, Update
from dflash_trt.runtime.async_answers import Answers
from dflash_trt.runtime.jobs import Job, JobMaker
from dflash_trt.runtime.scheduler import Load, Scheduler
from dflash_trt.runtime.sequence import Sequence
from dflash_trt.text.chat.model import ChatModel
from dflash_trt.text.chat.offers import offered
from dflash_trt.text.chat.tools import Tool
from dflash_trt.text.pictures import Picture, tiles_of
from dflash_trt.text.prompts import Message, Prompt
from dflash_trt.text.tokenizer import Tokenizer, as_messages, with_read_messages

DEFAULT_QUEUE = 256
AFTER_A_FAILURE_S = 3


class EngineThread(threading.Thread):
    """The thread that runs the scheduler while there is work, and tells every waiting request if it cannot go on."""

    def __init__(self, backend: Backend, build: Callable[[], Scheduler], closes_backend: bool) -> None:
        super().__init__(name="dflash-trt", daemon=True)
        self.backend, self._build, self._closes_backend = backend, build, closes_backend
        self._changed, self._ready = threading.Condition(), threading.Event()
        self.error: Exception | None = None
        if backend.workers:
            backend.workers.on_failure(self._set_error)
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


class Stream(Iterator[Update], AbstractContextManager["Stream"]):
    """An answer's updates as they come. Closing it early, or dropping it, cancels the request."""

    def __init__(self, engine: "Engine", job: Job) -> None:
        self._engine = engine  # keeps it open
        self._inbox: queue.SimpleQueue[Update | Exception] = queue.SimpleQueue()
        (self._sequence,) = engine.submit([(job, self._inbox.put)])
        self._cancel = weakref.finalize(self, engine.cancel, self._sequence)
        self._result: Result | None = None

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

    def __exit__(self, *_: object) -> None:
        self.close()


class Engine(AbstractContextManager["Engine"]):
    """A loaded bundle, made by `dflash_trt.load`. Requests from several threads share its rounds.

    The members after `close` are for this package's own commands and server, and may change between releases.
    """

    def __init__(self, thread: EngineThread, tokenizer: Tokenizer, max_model_len: int, description: str) -> None:
        self._thread, self.tokenizer = thread, tokenizer
        self._stop = weakref.finalize(self, thread.stop)
        self.backend, self.chat = description, ChatModel(tokenizer, thread.backend.tower)
        self.job, drafter = JobMaker(self.chat, thread.backend), thread.backend.manifest.drafter
        # A drafter guesses well only in the mode that it was trained in.
        thinking = drafter.thinking if drafter else None
        self.template_defaults = {} if thinking is None else {"enable_thinking": thinking}
        self.max_model_len, self.max_num_seqs = max_model_len, thread.scheduler.decoder.slot_count
        self.max_total_tokens = thread.scheduler.decoder.limits.max_total_tokens or max_model_len * self.max_num_seqs
        self._needs_points = thread.scheduler.decoder.cache_manager.needs_points

    def generate(self, prompt: Prompt, options: Options | None = None) -> Result:
        return self.stream(prompt, options).result()

    def stream(self, prompt: Prompt, options: Options | None = None) -> Stream:
        """Start answering text, chat messages or token ids. The request is queued at once."""
        return Stream(self, self._job_for(prompt, _checked(options)))

    async def astream(self, prompt: Prompt, options: Options | None = None) -> AsyncIterator[Update]:
        """Stream an answer in asyncio. The request is queued when reading starts; closing the iterator cancels it."""
        job = await asyncio.to_thread(self._job_for, prompt, _checked(options))
        with closing(Answers(self, [job])) as answers:
            async for _, update in answers:
                yield update

    def generate_many(self, prompts: Iterable[Prompt], options: Options | None = None) -> Iterator[Result]:
        """Give results in the prompts' order, answering as many at once as there are slots."""
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            raise DFlashError("`generate_many` takes a list of prompts. For one prompt, use `generate`.")
        return (stream.result() for stream in self.streams(prompts, options))

    def encode(self, prompt: Prompt, options: Options | None = None) -> list[int]:
        """Give the token ids that a prompt stands for, and refuse one that leaves no room for an answer."""
        options = _checked(options)
        template_options, tools = self._template_options(options), offered(options.tools).tools
        self.require_room(prompt := with_read_messages(prompt), template_options, tools)
        if tools and options.raw:
            raise RequestError("`tools` need the chat template. Leave out `raw`.", "tools")
        ids = self.chat.encode(prompt, tools, template_options, raw=options.raw, scope=options.cache_salt)
        self.require_room(ids)
        return ids

    def close(self) -> None:
        """End every open request with an error, stop the thread, and free the caches."""
        self._stop()

    def __exit__(self, *_: object) -> None:
        self.close()

    def branch_points(
        self, prompt_ids: list[int], messages: list[Message], tools: tuple[Tool, ...], options: Mapping[str, Any]
    ) -> tuple[int, ...]:
        """Find where later prompts will part from this one, if the model cannot go back to any length."""
        if self._needs_points:
            with suppress(RequestError):
                return self.chat.branch_points(prompt_ids, messages, tools, options)
        return ()

    def _job_for(self, prompt: Prompt, options: Options) -> Job:
        prompt = with_read_messages(prompt)
        ids, use = self.encode(prompt, options), offered(options.tools)
        job = self.job(ids, options, use)
        if options.raw or not (self._needs_points and (messages := as_messages(prompt))):
            return job
        return replace(job, branch_points=self.branch_points(ids, messages, use.tools, self._template_options(options)))

    def _template_options(self, options: Options) -> dict[str, Any]:
        return {**self.template_defaults, **(options.chat_template_kwargs or {})}

    def streams(self, prompts: Iterable[Prompt], options: Options | None) -> Iterator[Stream]:
        """Yield a stream for each prompt, to be read in turn. The next few are queued, to keep the slots full."""
        ahead = self.max_num_seqs + min(self._thread.scheduler.max_queued // 2, 4 * self.max_num_seqs)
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
            tiles = tiles_of(job.prompt_ids)
            ids = list(job.prompt_ids) if tiles else job.prompt_ids  # a result does not keep the pictures' data
            answer = Answer(ids, job.options, limit, job.stop_ids, self.tokenizer.decode, send, job.parser)
            sequences.append(Sequence(answer, call, job.constraint, job.branch_points, tiles))
        self._thread.submit(sequences)
        return sequences

    def require_room(self, prompt: object, *beside: object) -> None:
        """Refuse a prompt that is too long. Text and what is `beside` it are judged roughly, before tokenising."""
        most = self.max_model_len
        if isinstance(prompt, list | tuple) and all(isinstance(item, int) for item in prompt[:1]):
            size = f"{len(prompt)}" if len(prompt) >= most else None
        else:
            rows = self.chat.sight.rows_in(prompt) if isinstance(prompt, list) else 0
            is_far_over = rows >= most or self.tokenizer.has_far_over(most, _text_in([prompt, beside]))
            size = "far too many" if is_far_over else None
        if size:
            raise PromptTooLongError(
                f"The prompt is too long: it has {size} tokens. "
                f"The limit is {most} with the answer: shorten it, or raise --max-model-len."
            )

    def cancel(self, sequence: Sequence) -> None:
        self._thread.scheduler.cancel(sequence)

    def load(self) -> Load:
        return self._thread.scheduler.load()

    def timed_phases(self) -> AbstractContextManager[dict[str, float]]:
        return self._thread.backend.phases.timed()

    @property
    def failure(self) -> Exception | None:
        return self._thread.error

    @property
    def drafter_overflowed(self) -> bool:
        return self._thread.scheduler.flights.drafter_overflowed


def _checked(options: object) -> Options:
    if options is not None and not isinstance(options, Options):
        raise DFlashError(
            f"`options` is a {type(options).__name__}. Give an Options, such as Options(max_new_tokens=32)."
        )
    return options or Options()


def _text_in(value: object) -> str:
    """Give all the text that messages, tools and options hold, wherever it stands."""
    try:
        return json.dumps(value, ensure_ascii=False, default=_fields_of, separators=(",", ":"), skipkeys=True)
    except (TypeError, ValueError, RecursionError):  # which tokenising then explains
        return ""


def _fields_of(value: object) -> object:
    return None if isinstance(value, Picture) else vars(value)
