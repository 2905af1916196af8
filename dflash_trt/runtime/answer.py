"""What a request's caller is told: its tokens as text, update by update, and then its result."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Literal

from dflash_trt.base.options import Options
from dflash_trt.decode.outcome import Outcome, TokenLogprobs
from dflash_trt.text.chat.parsing import AnswerParser, joined, text_of_kind
from dflash_trt.text.chat.tools import ToolCall
from dflash_trt.text.chat.turns import Part, Text
from dflash_trt.text.prompts import Message
from dflash_trt.text.streaming import Detokenizer, StopMatcher

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Timings:
    """Seconds spent waiting for a slot, until the first token, and from there to the last."""

    queue_s: float
    prefill_s: float
    decode_s: float


class Parsed:
    """Text as the chat format divides it. After a raw prompt, all of it is content."""

    parts: list[Part]  # in their order, for this package's own server

    @property
    def reasoning(self) -> str:
        return text_of_kind(self.parts, "reasoning")

    @property
    def content(self) -> str:
        return text_of_kind(self.parts, "content")

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [part for part in self.parts if isinstance(part, ToolCall)]


@dataclass(frozen=True)
class Result(Parsed):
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
    stop_string: str | None = None  # that ended it
    reasoning_tokens: int = 0
    parts: list[Part] = field(default_factory=list, repr=False, compare=False)

    @property
    def message(self) -> Message:
        """The answer as the next message of its conversation."""
        calls = [call.for_template() for call in self.tool_calls]
        optional = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.content} | {key: value for key, value in optional.items() if value}

    @property
    def acceptance_length(self) -> float:
        """Mean tokens a round, the target's own token included."""
        return fmean(self.rounds) if self.rounds else 1.0


@dataclass(frozen=True)
class Update(Parsed):
    """What the prefill or one round added. The last update has the result."""

    text: str
    token_ids: list[int]
    drafted: int  # how many draft tokens the round verified
    logprobs: list[TokenLogprobs]
    result: Result | None = None
    looked_up: int = 0  # how many of its accepted drafts came from lookup
    parts: list[Part] = field(default_factory=list, repr=False, compare=False)
    cached_tokens: int = field(default=0, repr=False, compare=False)  # as in the result, for this package's own server


Send = Callable[[Update | Exception], object]


@dataclass(eq=False)
class Answer:
    """One request's answer. The scheduler's thread calls `take` as a round ends, and `deliver` when it has time."""

    prompt_ids: list[int]
    options: Options
    limit: int
    stop_ids: frozenset[int]
    decode: Callable[[Sequence[int]], str]
    send: Send
    parser: AnswerParser | None = None
    closed: bool = False  # nothing more will be sent
    streamed: bool = True  # if not, only the last update is sent
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)
    submitted: float = field(default_factory=time.perf_counter)

    def __post_init__(self) -> None:
        self._detokenizer = Detokenizer(self.decode, self.prompt_ids[-1:] if self.options.raw else ())
        self._stops = StopMatcher(self.options.stop_strings)
        self._undelivered: list[tuple[Outcome, int, int, float]] = []
        self._updates: list[Update] = []
        self._parts: list[Part] = []  # of the update that is being read
        self._count, self._cached_tokens, self._admitted, self._first_token = 0, 0, 0.0, 0.0

    def note_admission(self, cached_tokens: int) -> None:
        """Record the request's first admission. One that follows a preemption does not count."""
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
            parts: list[Part] = joined(self._parts) if self.parser else [Text("content", text)]
            self._parts = []
            tokens, looked_up = outcome.tokens[:kept], min(foretold, kept - 1)
            update = Update(text, tokens, drafted, logprobs, None, looked_up, parts, self._cached_tokens)
            self._updates.append(update)
            if reason:
                update = replace(update, result=self._result(reason, moment))
                self.closed = True
            if reason or self.streamed:
                self.send(update)

    def detach(self) -> None:
        """Let go of the caller."""
        self.send = lambda _: None

    def fail(self, error: Exception) -> None:
        if not self.closed:
            self.closed = True
            self.send(error)

    def _read(self, tokens: list[int]) -> tuple[str, int, FinishReason | None]:
        """Turn tokens into text one by one, so that the end falls where plain decoding would put it."""
        text = ""
        for kept, token in enumerate(tokens, 1):
            self._count += 1
            is_stop = token in self.stop_ids
            is_last = is_stop or self._count >= self.limit
            piece = ("" if is_stop else self._detokenizer.push(token)) + (self._detokenizer.flush() if is_last else "")
            is_answer = self._parse(None if is_stop else token)
            text += self._stops.push(piece, armed=is_answer and self._count >= self.options.min_tokens)
            is_over = is_stop or bool(self.parser and self.parser.has_made_its_call)
            if is_last or is_over or self._stop_string:
                self._parts += self.parser.end(is_cut_off=not is_over) if self.parser else []
                return text + self._stops.flush(), kept, "stop" if is_over or self._stop_string else "length"
        return text, len(tokens), None

    def _parse(self, token: int | None) -> bool:
        """Pass a token to the parser, and give whether a stop string counts in its text."""
        if self.parser is None:
            return True
        was_answering = self.parser.is_answering
        self._parts += [] if token is None else self.parser.push(token)
        return was_answering or self.parser.stop_string is not None

    @property
    def _stop_string(self) -> str | None:
        return (self.parser.stop_string if self.parser else None) or self._stops.stopped

    def _result(self, reason: FinishReason, ended: float) -> Result:
        updates, admitted, first_token = self._updates, self._admitted, self._first_token
        return Result(
            prompt_ids=self.prompt_ids,
            token_ids=[token for update in updates for token in update.token_ids],
            text="".join(update.text for update in updates),
            finish_reason=reason,
            rounds=[len(update.token_ids) for update in updates[1:]],
            timings=Timings(admitted - self.submitted, first_token - admitted, ended - first_token),
            cached_tokens=self._cached_tokens,
            logprobs=[entry for update in updates for entry in update.logprobs],
            looked_up=sum(update.looked_up for update in updates),
            prompt_logprobs=_with_top(self.prompt_logprobs, self.options.prompt_logprobs),
            stop_string=self._stop_string,
            reasoning_tokens=self.parser.reasoning_tokens if self.parser else 0,
            parts=joined(part for update in updates for part in update.parts),
        )


def _with_top(entries: list[TokenLogprobs], top: int | None) -> list[TokenLogprobs]:
    return [] if top is None else [TokenLogprobs(entry.logprob, entry.top[:top]) for entry in entries]


def acceptance_by_position(rounds: list[list[int]], depth: int) -> list[float]:
    """Give the share of all the answers' rounds that accepted each draft position."""
    counts = [count for answer in rounds for count in answer]
    return [sum(count > position for count in counts) / max(1, len(counts)) for position in range(1, depth + 1)]
