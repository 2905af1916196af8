"""What a request's caller is told: its tokens as text, update by update, and then its result."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Literal

from dflash_trt.base.options import Options
from dflash_trt.decode.outcome import Outcome, TokenLogprobs
from dflash_trt.text.streaming import Detokenizer, StopMatcher

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Timings:
    """Seconds spent waiting for a slot, until the first token, and from there to the last."""

    queue_s: float
    prefill_s: float
    decode_s: float


@dataclass(frozen=True)
class Result:
    prompt_ids: list[int]
    token_ids: list[int]  # ends with the stop token, if there was one
    text: str
    finish_reason: FinishReason
    rounds: list[int]  # the tokens that each round emitted; the first token comes from prefill
    timings: Timings
    cached_tokens: int  # of the prompt, which needed no prefill
    logprobs: list[TokenLogprobs]
    looked_up: int = 0  # the accepted drafts that came from lookup. The others came from the drafter
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)  # for each token but the first

    @property
    def acceptance_length(self) -> float:
        """Mean tokens a round, the target's own token included."""
        return fmean(self.rounds) if self.rounds else 1.0


@dataclass(frozen=True)
class Update:
    """What the prefill or one round added. The last update has the result."""

    text: str
    token_ids: list[int]
    drafted: int  # how many draft tokens the round verified
    logprobs: list[TokenLogprobs]
    result: Result | None = None
    looked_up: int = 0  # how many of its accepted drafts came from lookup


Send = Callable[[Update | Exception], object]


@dataclass(eq=False)
class Answer:
    """The scheduler's thread calls `take` as soon as a round ends, and `deliver` when it has time."""

    prompt_ids: list[int]
    options: Options
    limit: int
    stop_ids: frozenset[int]
    decode: Callable[[Sequence[int]], str]
    send: Send
    closed: bool = False  # nothing more will be sent
    streamed: bool = True  # if not, only the last update is sent
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)
    submitted: float = field(default_factory=time.perf_counter)

    def __post_init__(self) -> None:
        self._detokenizer = Detokenizer(self.decode, self.prompt_ids[-1:] if self.options.raw else ())
        self._stops = StopMatcher(self.options.stop_strings)
        self._undelivered: list[tuple[Outcome, int, int, float]] = []
        self._updates: list[Update] = []
        self._count, self._admitted, self._first_token = 0, 0.0, 0.0

    def note_admission(self, cached_tokens: int) -> None:
        """Only the first counts, if it is set aside and admitted again."""
        if not self._admitted:
            self._admitted, self._cached_tokens = time.perf_counter(), cached_tokens

    def take(self, outcome: Outcome, drafted: int, foretold: int) -> None:
        self._undelivered.append((outcome, drafted, foretold, time.perf_counter()))

    def deliver(self) -> None:
        waiting, self._undelivered = self._undelivered, []
        for outcome, drafted, foretold, moment in waiting:
            if self.closed:
                return
            self._first_token = self._first_token or moment
            text, kept, reason = self._read(outcome.tokens)
            logprobs = _with_top(outcome.logprobs[:kept], self.options.logprobs)
            update = Update(text, outcome.tokens[:kept], drafted, logprobs, looked_up=min(foretold, kept - 1))
            self._updates.append(update)
            if reason:
                update = replace(update, result=self._result(reason, moment))
                self.closed = True
            if reason or self.streamed:
                self.send(update)

    def detach(self) -> None:
        """Let go of the caller. The request stays in its slot for long after it has ended."""
        self.send = lambda _: None

    def fail(self, error: Exception) -> None:
        if not self.closed:
            self.closed = True
            self.send(error)

    def _read(self, tokens: list[int]) -> tuple[str, int, FinishReason | None]:
        """Token by token, so that the end falls where plain decoding would put it."""
        text = ""
        for kept, token in enumerate(tokens, 1):
            self._count += 1
            is_stop = token in self.stop_ids
            is_last = is_stop or self._count >= self.limit
            piece = ("" if is_stop else self._detokenizer.push(token)) + (self._detokenizer.flush() if is_last else "")
            text += self._stops.push(piece, armed=self._count >= self.options.min_tokens)
            if is_last or self._stops.stopped:
                return text + self._stops.flush(), kept, "stop" if is_stop or self._stops.stopped else "length"
        return text, len(tokens), None

    def _result(self, reason: FinishReason, ended: float) -> Result:
        updates = self._updates
        return Result(
            prompt_ids=self.prompt_ids,
            token_ids=[token for update in updates for token in update.token_ids],
            text="".join(update.text for update in updates),
            finish_reason=reason,
            rounds=[len(update.token_ids) for update in updates[1:]],
            timings=Timings(
                self._admitted - self.submitted, self._first_token - self._admitted, ended - self._first_token
            ),
            cached_tokens=self._cached_tokens,
            logprobs=[entry for update in updates for entry in update.logprobs],
            looked_up=sum(update.looked_up for update in updates),
            prompt_logprobs=_with_top(self.prompt_logprobs, self.options.prompt_logprobs),
        )


def _with_top(entries: list[TokenLogprobs], top: int | None) -> list[TokenLogprobs]:
    return [] if top is None else [TokenLogprobs(entry.logprob, entry.top[:top]) for entry in entries]


def acceptance_by_position(rounds: list[list[int]], depth: int) -> list[float]:
    """For each draft position, the share of all the answers' rounds that accepted it."""
    counts = [count for answer in rounds for count in answer]
    return [sum(count > position for count in counts) / max(1, len(counts)) for position in range(1, depth + 1)]
