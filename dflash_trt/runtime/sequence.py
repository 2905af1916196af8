"""The one owner of a request's tokens, slot and progress."""

import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace

import numpy as np

from dflash_trt.base.errors import DFlashError
from dflash_trt.base.progress import log
from dflash_trt.cache.index import Point
from dflash_trt.decode.masks import Constraint
from dflash_trt.decode.outcome import Outcome, TokenLogprobs
from dflash_trt.decode.prefill import Chunk
from dflash_trt.ops.sampling.sampling import SamplingFeatures
from dflash_trt.policy.choice import Track
from dflash_trt.runtime.answer import Answer
from dflash_trt.text.pictures import Tile

MAX_SAVED_POINTS = 5
SETTLED_ROWS = 64  # so many rows after the last picture, every row has the same placement


@dataclass(eq=False)
class Sequence:
    """A request in the engine. It stays in its slot after its end, so that a later prompt can reuse what is cached."""

    answer: Answer
    call: object  # the same for requests that were submitted together, which may always share a prefix
    constraint: Constraint | None = None
    branch_points: tuple[int, ...] = ()  # where the chat template says that later prompts will part from this one
    tiles: tuple[Tile, ...] = ()  # of its prompt's pictures
    pause_at: int | None = None  # the number of generated tokens at which its thinking may have to be ended
    slot: int | None = None
    num_cached_tokens: int = 0  # how many of `tokens` the slot's state has committed
    refilled_at: int = 0  # before this length, the drafter's rings still hold rows of another text
    in_flight: int = 0  # the most tokens that the steps which the host has not read yet can add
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
        return max(0, self.to_read - self.num_cached_tokens)

    @property
    def is_among_pictures(self) -> bool:
        return bool(self.tiles) and self.num_cached_tokens < self.tiles[-1].end + SETTLED_ROWS

    def keys(self, length: int) -> np.ndarray:
        """Give the first tokens as caches compare them. A picture's rows hold its hash, in words that no id can be."""
        keys = np.array(self.tokens[:length], np.int64)
        for tile in self.tiles:
            rows = keys[tile.start : tile.end]
            rows[:] = np.resize(np.frombuffer(tile.picture.digest, np.int64) | np.int64(-1 << 63), len(rows))
        return keys

    def let_go(self) -> None:
        """Keep only what the cache needs. The request stays in its slot for long after it has ended."""
        self.answer.detach()
        self.tiles = tuple(replace(tile, picture=tile.picture.without_data()) for tile in self.tiles)

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.prompt)

    def is_ready(self, within: float = 0) -> bool:
        """Whether its grammar, if it has one, knows what may come next. This waits up to `within` seconds for that."""
        return not self.constraint or self.constraint.is_ready(within)

    @property
    def is_scored(self) -> bool:
        """Whether its prompt's log-probabilities are still to come, which takes running every token."""
        return self.options.prompt_logprobs is not None and not self.generated

    @property
    def room(self) -> int:
        """How many more tokens the device may emit for it, unless the host steps in."""
        has_stopped = self.generated > 0 and self.tokens[-1] in self.answer.stop_ids
        return 0 if has_stopped else max(0, self.answer.limit - self.generated)

    @property
    def ahead(self) -> int:
        """The most tokens that the device can have for it beyond `tokens`."""
        return self.in_flight and min(self.in_flight, self.room)

    @property
    def is_done(self) -> bool:
        """Whether it needs no more steps."""
        return self.answer.closed or not self.room

    @contextmanager
    def on_its_own(self) -> Iterator[None]:
        """Fail this request alone if there is a fault in the work for it. The others go on."""
        try:
            yield
        except Exception as error:
            self._end_with(error)

    def _end_with(self, error: Exception) -> None:
        if not isinstance(error, DFlashError):
            log.error("A request has failed.", exc_info=error)
            error = RuntimeError(f"The request has failed: {error}")
        self.spoiled = True
        with suppress(Exception):  # the fault may lie in how it is sent
            self.answer.fail(error)

    def next_chunk(self, rows: int) -> Chunk:
        """Give the prompt's next chunk, of up to `rows` tokens. A chunk ends where a point is to be saved."""
        start = self.num_cached_tokens
        end = min(start + rows, self.to_read, *(length for length in self.points_wanted if length > start))
        features = SamplingFeatures.of([self.options], bool(self.constraint)) if end == self.to_read else None
        mask = self.constraint.next_mask if self.constraint else None
        scored = self.prompt[start + 1 : end + 1] if self.is_scored else None
        thinking_left = self.answer.parser.thinking_left() if self.answer.parser else None
        self.pause_at = self.generated + thinking_left if thinking_left else None
        allowance = min(self.answer.limit, self.pause_at or self.answer.limit) - self.generated
        following = 0 if features else self.tokens[end]
        return Chunk(start, self.tokens[start:end], features, allowance, mask, scored, following=following)

    def resume(self) -> None:
        """Go on after a pause. Close thinking that has used its budget, and have prefill read what is not cached."""
        parser = self.answer.parser
        closing = parser.end_of_thinking() if parser and parser.thinking_left() == 0 else []
        if closing and self.generated + len(closing) < self.answer.limit:
            self.tokens += closing
            certain = [TokenLogprobs(0.0, [(token, 0.0)]) for token in closing]
            self.answer.take(Outcome(closing, True, True, certain, (0, 0)), 0, 0)
            self.answer.deliver()
            if self.constraint:
                self.constraint.advance(closing)
        self.to_read = len(self.tokens)

    def start_over(self) -> None:
        """Reset a request that has lost its slot. In its next one, all its tokens so far are read as a prompt."""
        if self.is_scored:
            self.answer.prompt_logprobs.clear()
        self.slot, self.num_cached_tokens, self.to_read, self.points = None, 0, len(self.tokens), {}
        self.refilled_at = 0

    def keep_points(self, points: Mapping[int, Point]) -> None:
        """Add saved points, up to a limit.

        Of too many, the newest stays, and landmarks go last. The first of those is the end of the system prompt.
        """
        self.points |= points
        while len(self.points) > MAX_SAVED_POINTS:
            older = sorted(self.points)[:-1]
            del self.points[next((at for at in older if not self.points[at].is_landmark), older[1])]

    def advance(self, outcome: Outcome) -> int:
        """Take what the last chunk or a round generated, and give how many of those tokens lookup foretold.

        The newest token is the anchor, and is not cached yet.
        """
        match = self.track.match
        foretold = match.judge(self.tokens, outcome.tokens)
        match.start, match.length = outcome.match
        self.tokens += outcome.tokens
        self.num_cached_tokens = len(self.tokens) - 1
        self.spoiled |= not (outcome.finite and outcome.drafts_finite)
        if self.constraint and not self.is_done:
            self.constraint.advance(outcome.tokens)
        return foretold
