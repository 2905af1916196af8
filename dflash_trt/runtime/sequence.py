"""The one owner of a request's tokens, slot and progress."""

import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from dflash_trt.base.errors import DFlashError
from dflash_trt.base.progress import log
from dflash_trt.cache.index import Point
from dflash_trt.decode.decoder import Chunk
from dflash_trt.decode.masks import Constraint
from dflash_trt.decode.outcome import Outcome, TokenLogprobs
from dflash_trt.ops.sampling.sampling import Needs
from dflash_trt.policy.choice import Track
from dflash_trt.runtime.answer import Answer

MAX_SAVED_POINTS = 5


@dataclass(eq=False)
class Sequence:
    """It stays in its slot after it has ended, so that a later prompt can reuse what the slot holds."""

    answer: Answer
    call: object  # the same for requests that were submitted together, which may always share a prefix
    constraint: Constraint | None = None
    partings: tuple[int, ...] = ()  # where the chat template says that later prompts will part from this one
    pause_at: int | None = None  # the number of generated tokens at which its thinking may have to be ended
    slot: int | None = None
    held: int = 0  # how many of `tokens` the slot's state has committed
    points_wanted: dict[int, bool] = field(default_factory=dict)  # by length, and whether each is a landmark
    points: dict[int, Point] = field(default_factory=dict)
    hashes: list[int] = field(default_factory=list)  # under which a router knows of its tokens
    track: Track = field(default_factory=Track)
    ended_at: float | None = None  # when it gave its slot up
    spoiled: bool = False  # something was not finite, so no other request may reuse its state

    def __post_init__(self) -> None:
        self.prompt, self.options = self.answer.prompt_ids, self.answer.options
        self.tokens = list(self.prompt)  # and then those generated
        self.to_read = len(self.prompt)  # how many of them prefill takes
        self.seed = secrets.randbits(64) if self.options.seed is None else self.options.seed

    @property
    def is_running(self) -> bool:
        return self.slot is not None and self.ended_at is None

    @property
    def prompt_left(self) -> int:
        return max(0, self.to_read - self.held)

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.prompt)

    @property
    def is_scored(self) -> bool:
        """Whether its prompt's log-probabilities are still to come, which takes running every token."""
        return self.options.prompt_logprobs is not None and not self.generated

    @property
    def is_done(self) -> bool:
        """Whether it needs no more steps."""
        has_stopped = self.generated > 0 and self.tokens[-1] in self.answer.stop_ids
        return self.answer.closed or has_stopped or self.generated >= self.answer.limit

    def end_with(self, error: Exception) -> None:
        """Something has gone wrong in the work for this request alone. The others go on."""
        if not isinstance(error, DFlashError):
            log.error("A request has failed.", exc_info=error)
            error = RuntimeError(f"The request has failed: {error}")
        self.spoiled = True
        with suppress(Exception):  # the fault may lie in how it is sent
            self.answer.fail(error)

    def next_chunk(self, rows: int) -> Chunk:
        """Up to that many tokens of the prompt. A chunk ends where a point is to be saved."""
        end = min(self.held + rows, self.to_read, *(length for length in self.points_wanted if length > self.held))
        needs = Needs.of([self.options], bool(self.constraint)) if end == self.to_read else None
        mask = self.constraint.next_mask if self.constraint else None
        scored = self.prompt[self.held + 1 : end + 1] if self.is_scored else None
        thinking_left = self.answer.parser.thinking_left() if self.answer.parser else None
        self.pause_at = self.generated + thinking_left if thinking_left else None
        allowance = min(self.answer.limit, self.pause_at or self.answer.limit) - self.generated
        return Chunk(self.held, self.tokens[self.held : end], needs, allowance, mask, scored)

    def resume(self) -> None:
        """After its pause. Thinking that has used its budget is closed, and prefill reads all that is not held yet."""
        parser = self.answer.parser
        closing = parser.end_of_thinking() if parser and parser.thinking_left() == 0 else []
        if closing and self.generated + len(closing) < self.answer.limit:
            self.tokens += closing
            certain = [TokenLogprobs(0.0, [(token, 0.0)]) for token in closing]
            self.answer.take(Outcome(closing, True, True, certain, (0, 0)), 0, 0)
            self.answer.deliver()
            if self.constraint:
                self.constraint.advance(closing)
        if self.constraint:
            self.constraint.is_ready(within=None)
        self.to_read = len(self.tokens)

    def start_over(self) -> None:
        """It has lost its slot. In its next one, all its tokens so far are read as a prompt."""
        if self.is_scored:
            self.answer.prompt_logprobs.clear()
        self.slot, self.held, self.to_read, self.points = None, 0, len(self.tokens), {}

    def keep_points(self, points: Mapping[int, Point]) -> None:
        """Of too many, the newest stays, and landmarks go last. The first of those is the end of the system prompt."""
        self.points |= points
        while len(self.points) > MAX_SAVED_POINTS:
            older = sorted(self.points)[:-1]
            del self.points[next((at for at in older if not self.points[at].is_landmark), older[1])]

    def advance(self, outcome: Outcome) -> int:
        """Take what the last chunk or a round generated, and give how many of those tokens lookup foretold.

        The newest token is the anchor, and is not held yet.
        """
        match = self.track.match
        foretold = match.judge(self.tokens, outcome.tokens)
        match.start, match.length = outcome.match
        self.tokens += outcome.tokens
        self.held = len(self.tokens) - 1
        self.spoiled |= not (outcome.finite and outcome.drafts_finite)
        if self.constraint and not self.is_done:
            self.constraint.advance(outcome.tokens)
        return foretold
