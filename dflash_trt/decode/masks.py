"""Which tokens a request's grammar allows after each row of a step. This is worked out on the host, by llguidance."""

import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from copy import copy
from typing import Any

import numpy as np

from dflash_trt.ops.slots import mask_bytes

SLOW_MASK_S = 0.01  # a grammar that takes longer over one mask gets no drafts, and waits on a thread of its own

_DEAD_END = "no text can complete it, as with a pattern that matches nothing or references that go round in a circle"
_SLOW_WORK = ThreadPoolExecutor(1, "dflash-trt-grammar")


class Constraint:
    """One answer's place in its grammar. Making it works out the first mask, so that is not for the engine's thread.

    Drafts are tried on a second matcher, since an error that one causes cannot be taken back.
    """

    def __init__(self, matcher: Any, vocab_size: int, can_roll_back: bool) -> None:
        self._matcher, self._stop_ids, self._can_roll_back = matcher, frozenset[int](), can_roll_back
        self._is_shared = False  # with other answers, until this one advances
        self._for_drafts: Any = None
        self.next_mask = np.empty(mask_bytes(vocab_size), np.uint8)
        self._pending: Future[None] | None = None
        self._is_slow = False
        self._fill(self._matcher, self.next_mask)
        self._is_slow = False  # the first takes longer, and says nothing about the others

    def for_an_answer(self, stop_ids: frozenset[int]) -> "Constraint":
        """Give a copy at the same place. It takes no memory for a matcher while it waits in the queue."""
        other = copy(self)
        other._stop_ids, other._is_shared, other.next_mask = stop_ids, True, self.next_mask.copy()
        return other

    @property
    def error(self) -> str | None:
        """Say why the grammar cannot go on, as when it has passed one of llguidance's limits."""
        if not (self.is_ready() and self._matcher.is_error()):
            return None
        reason = self._matcher.get_error().partition("\n")[0]
        return _DEAD_END if reason.startswith("NoExtension") else reason

    def is_ready(self, within: float = 0.0) -> bool:
        """Whether `next_mask` is there, or comes within that many seconds."""
        return not (self._pending and wait([self._pending], within).not_done)

    def advance(self, tokens: list[int]) -> None:
        """Follow tokens that were emitted."""
        if tokens[-1] not in self._stop_ids:
            must_queue = self._is_slow or not self.is_ready()  # the one thread for slow work keeps the order
            self._pending = _SLOW_WORK.submit(self._advance, tokens) if must_queue else None
            if not self._pending:
                self._advance(tokens)

    def walk(
        self, tokens: list[int], parents: list[int], masks: np.ndarray, reached: np.ndarray, deadline: float
    ) -> None:
        """Fill in masks [S, bytes] for the rows of a tree that the grammar allows, and mark those in reached [S].

        Rows come likeliest first. Those that the deadline cuts off count as wrong drafts, so the text is the same.
        """
        masks[0], reached[0] = self.next_mask, True

        def visit(matcher: Any, parent: int) -> None:
            for row, token in enumerate(tokens[parent + 1 :], parent + 1):
                is_allowed = parents[row] == parent and masks[parent, token >> 3] >> (token & 7) & 1
                has_time = not self._is_slow and time.perf_counter() < deadline
                if is_allowed and token not in self._stop_ids and has_time and not matcher.is_error():
                    after = matcher if self._can_roll_back else matcher.deep_copy()
                    after.consume_token(token)
                    self._fill(after, masks[row])
                    reached[row] = not after.is_error()
                    visit(after, row)
                    after.rollback(1)

        if len(tokens) > 1:
            if self._for_drafts is None or self._for_drafts.is_error():
                self._for_drafts = self._matcher.deep_copy()
            visit(self._for_drafts, 0)

    def _advance(self, tokens: list[int]) -> None:
        if self._is_shared:
            self._matcher, self._is_shared = self._matcher.deep_copy(), False
        self._matcher.consume_tokens(tokens)
        if self._for_drafts is not None:
            self._for_drafts.consume_tokens(tokens)
        self._fill(self._matcher, self.next_mask)

    def _fill(self, matcher: Any, mask: np.ndarray) -> None:
        started = time.thread_time()
        matcher.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)
        self._is_slow = time.thread_time() - started > SLOW_MASK_S
