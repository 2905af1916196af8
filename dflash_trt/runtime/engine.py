"""A loaded bundle. One thread owns the models, and any thread may ask it for text."""

import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager

from dflash_trt.backends.base import Backend
from dflash_trt.errors import BusyError, DFlashError, RequestError
from dflash_trt.options import Options
from dflash_trt.progress import log
from dflash_trt.prompts import Prompt
from dflash_trt.runtime.answer import Answer, Result, Send, Update
from dflash_trt.runtime.scheduler import Load, Scheduler
from dflash_trt.runtime.sequence import Sequence
from dflash_trt.tokenizer import Tokenizer

DEFAULT_QUEUE = 256
MAX_CHARACTERS_PER_TOKEN = 64  # longer text cannot fit, and is refused without being tokenised


class Worker(threading.Thread):
    """Runs the scheduler while there is work, and tells every waiting request if it cannot go on."""

    def __init__(self, backend: Backend, build: Callable[[], Scheduler]) -> None:
        super().__init__(name="dflash-trt", daemon=True)
        self.backend, self._build = backend, build
        self._changed, self._ready = threading.Condition(), threading.Event()
        self.error: Exception | None = None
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
            if self._ready.is_set() and not isinstance(error, DFlashError):
                log.exception("The engine has failed.")
                error = RuntimeError(f"The engine has failed: {error}")
            self._set_error(error)
        if self._ready.is_set() and self.error:
            self.scheduler.fail_all(self.error)
        self._ready.set()

    def submit(self, sequences: list[Sequence]) -> None:
        with self._changed:
            if self.error:
                raise self.error
            self.scheduler.submit(sequences)
            self._changed.notify()

    def stop(self) -> None:
        self._set_error(BusyError("The engine is closed."))
        if threading.current_thread() is not self:
            self.join()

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

    def __init__(self, engine: "Engine", prompt_ids: list[int], options: Options) -> None:
        self._engine = engine  # keeps it open
        self._inbox: queue.SimpleQueue[Update | Exception] = queue.SimpleQueue()
        (self._sequence,) = engine.submit([(prompt_ids, options, self._inbox.put)])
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
        self.backend = description
        self.max_model_len, self.max_num_seqs = max_model_len, worker.scheduler.decoder.slot_count

    def generate(self, prompt: Prompt, options: Options | None = None) -> Result:
        return self.stream(prompt, options).result()

    def stream(self, prompt: Prompt, options: Options | None = None) -> Stream:
        """Start answering text, chat messages or token ids. The request is queued at once."""
        options = options or Options()
        return Stream(self, self.encode(prompt, options), options)

    def generate_many(self, prompts: Iterable[Prompt], options: Options | None = None) -> Iterator[Result]:
        """Results in the prompts' order, with as many answered at once as there are slots."""
        return (stream.result() for stream in self.streams(prompts, options))

    def encode(self, prompt: Prompt, options: Options | None = None) -> list[int]:
        """The token ids that a prompt stands for. Refuses one that leaves no room for an answer."""
        options = options or Options()
        remedy = f"The limit is {self.max_model_len} with the answer: shorten it, or raise --max-model-len."
        if _characters(prompt) > MAX_CHARACTERS_PER_TOKEN * self.max_model_len:
            raise RequestError(f"The prompt has far too many tokens. {remedy}", "prompt")
        ids = self.tokenizer.encode(prompt, raw=options.raw, template_options=options.chat_template_kwargs)
        if len(ids) >= self.max_model_len:
            raise RequestError(f"The prompt has {len(ids)} tokens. {remedy}", "prompt")
        return ids

    def close(self) -> None:
        """End every open request with an error, and stop the thread."""
        self._stop()

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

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

    def submit(self, jobs: Iterable[tuple[list[int], Options, Send]]) -> list[Sequence]:
        """Queue all these encoded prompts or none. Each `send` is called on the engine's thread and must not block."""
        sequences, call, vocab_size = [], object(), self.tokenizer.vocab_size
        for ids, options, send in jobs:
            stop_ids = frozenset(options.stop_token_ids)
            if not all(isinstance(token, int) and 0 <= token < vocab_size for token in stop_ids):
                raise RequestError(f"`stop_token_ids` must be from 0 to {vocab_size - 1}.", "stop_token_ids")
            if not options.ignore_eos:
                stop_ids |= frozenset(self._worker.backend.manifest.stop_token_ids)
            room = self.max_model_len - len(ids)
            limit = min(options.max_new_tokens or room, room)
            sequences.append(Sequence(Answer(ids, options, limit, stop_ids, self.tokenizer, send), call))
        self._worker.submit(sequences)
        return sequences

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


def _characters(prompt: object) -> int:
    if isinstance(prompt, list):
        return sum(_characters(item.get("content")) if isinstance(item, dict) else 1 for item in prompt)
    return len(prompt) if isinstance(prompt, str) else 0
