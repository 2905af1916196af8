"""One prefill step: a chunk of a prompt in each of some slots, and the first tokens of those whose prompts end.

A graph runs on adjacent slots. So any others change places with the first few for the step, and then change back. That
also gives a short step the same addresses in whichever slots it runs, so that one CUDA graph serves them all.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import or_

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dflash_trt.backends.base import Backend
from dflash_trt.backends.verifier import PictureRows, Verifier
from dflash_trt.base.device import upload, upload_into
from dflash_trt.bundle.limits import CAPTURED_PREFILL_ROWS
from dflash_trt.cache.manager import CacheManager
from dflash_trt.decode.drafting import PrefilledRows, Proposer
from dflash_trt.decode.outcome import Pending, TokenLogprobs, record
from dflash_trt.decode.round import emit
from dflash_trt.ops.attention.library import FEWEST_QUERIES, PIECE_ROWS
from dflash_trt.ops.rows import DECODE_ROWS
from dflash_trt.ops.sampling import sampling
from dflash_trt.ops.sampling.sampling import SamplingFeatures
from dflash_trt.ops.slots import Slots
from dflash_trt.ops.tree import trees

LONG_CONTEXT = PIECE_ROWS  # after so many tokens, attention costs a chunk more than launching it does


@dataclass(frozen=True)
class Chunk:
    """A part of a prompt. If it has `features` it is the last, and gives the first of up to `limit` new tokens."""

    start: int
    tokens: list[int]
    features: SamplingFeatures | None = None
    limit: int = 0
    mask: np.ndarray | None = None  # of the first token, if there is a grammar
    scored: list[int] | None = None  # the prompt's tokens that follow these, if their log-probabilities are wanted
    pictures: PictureRows | None = None  # on the host, for a chunk among pictures. It shares its step with no other
    following: int = 0  # the prompt's next token, unless this is its last chunk


def facing_the_front(slots: Collection[int]) -> list[int]:
    """Order n slots such that the i-th can change places with slot i. One of the first n stays where it is."""
    others = iter(sorted(slot for slot in slots if slot >= len(slots)))
    return [place if place in slots else next(others) for place in range(len(slots))]


class Prefiller:
    captures = False  # worth it only for a server, which captures every shape as it starts

    def __init__(
        self, backend: Backend, target: Verifier, drafter: Proposer | None, slots: Slots, cache_manager: CacheManager
    ) -> None:
        self._backend, self._target, self._drafter = backend, target, drafter
        self._slots, self._cache_manager = slots, cache_manager
        self._rows = torch.arange(backend.limits.cache_rows, device=backend.device)
        self._inputs = self._rows.new_zeros(4 * backend.limits.prefill_slots + CAPTURED_PREFILL_ROWS)

    def run(self, chunks: Mapping[int, Chunk]) -> Pending | None:
        """Commit each slot's chunk. The slots must be adjacent, unless the decoder `moves_slots`."""
        runner, batch = self._backend.runner, len(chunks)
        rows = max(self._target.min_rows, runner.prefill_rows_for(max(len(chunk.tokens) for chunk in chunks.values())))
        span = self._rows[: runner.span_for(max(chunk.start for chunk in chunks.values()) + rows)]
        is_captured = self._is_captured(chunks.values(), rows, len(span))
        moves = len(self._slots.length) > 1 and (is_captured or max(chunks) - min(chunks) >= batch)
        order = facing_the_front(chunks) if moves else sorted(chunks)
        in_order = [chunks[slot] for slot in order]
        index, count, limit, following, tokens = self._uploaded(order, in_order, rows, is_captured)
        if moves:
            self._cache_manager.choose_slots(order)

        wanted = [chunk.features for chunk in in_order if chunk.features]
        read = partial(self._read, index, tokens, count, following, span, None if moves else order[0])
        if is_captured:
            logits = self._backend.stage(self._target, "prefill", (batch, rows), partial(read, True, None, None))
        else:
            first = in_order[0]
            pictures = first.pictures and self._on_the_device(first.pictures, rows)
            logits = read(bool(wanted), first.start if batch == 1 else None, pictures)
        if not wanted:
            return None

        features = reduce(or_, wanted).coarse() if runner.captures else reduce(or_, wanted)
        for slot, chunk in chunks.items() if features.masks else ():
            self._slots.allowed[slot, 0] = 255 if chunk.mask is None else torch.from_numpy(chunk.mask)
        begin = partial(self._first_tokens, index, limit, logits[0], features)
        (result,) = (
            self._backend.stage(self._target, "first token", (batch, features), begin) if is_captured else begin()
        )
        return Pending(order, runner.fetch(result))

    def prompt_logprobs(self, following: list[int]) -> list[TokenLogprobs]:
        """Give the log-probabilities of the tokens that follow the rows of the last step, which had one chunk."""
        found = []
        for start in range(0, len(following), DECODE_ROWS):
            tokens = upload([following[start : start + DECODE_ROWS]], self._backend.device)
            logits = self._target.prefill_logits(slice(start, start + tokens.shape[1]))
            found += sampling.log_probabilities(logits, tokens)[0].tolist()
        return list(map(TokenLogprobs.read, found))

    def _is_captured(self, chunks: Collection[Chunk], rows: int, span: int) -> bool:
        """Whether a step is so short that launching its kernels one by one would take longer than running them."""
        is_short = len(chunks) * rows <= CAPTURED_PREFILL_ROWS and span == self._backend.runner.spans[0]
        needs_a_library = rows >= FEWEST_QUERIES and any(chunk.start >= LONG_CONTEXT for chunk in chunks)
        is_usual = all(chunk.scored is None and chunk.pictures is None for chunk in chunks)
        return self.captures and is_short and is_usual and not needs_a_library

    def _on_the_device(self, pictures: PictureRows, rows: int) -> PictureRows:
        """Upload a chunk's features, and its placement [S, n] padded to the step's rows."""
        device, placement = self._backend.device, pictures.placement
        padded = None if placement is None else F.pad(placement, (0, 0, 0, rows - len(placement))).to(device)
        return PictureRows(padded, {row: features.to(device) for row, features in pictures.features.items()})

    def _uploaded(self, order: list[int], chunks: list[Chunk], rows: int, is_captured: bool) -> list[Tensor]:
        """Upload at once the slots [B], their counts, limits and following tokens [B], and their tokens [B, rows]."""
        values = [*order, *(len(chunk.tokens) for chunk in chunks)]
        values += [chunk.limit if chunk.features else 0 for chunk in chunks]
        values += [-1 if chunk.features else chunk.following for chunk in chunks]
        for chunk in chunks:
            values += chunk.tokens + [0] * (rows - len(chunk.tokens))
        given = upload_into(self._inputs[: len(values)], values) if is_captured else upload(values, self._rows.device)
        header, tokens = given.split([4 * len(chunks), len(chunks) * rows])
        return [*header.view(4, -1), tokens.view(-1, rows)]

    def _read(
        self,
        index: Tensor,
        tokens: Tensor,
        count: Tensor,
        following: Tensor,
        span: Tensor,
        first_slot: int | None,
        wants_logits: bool,
        committed: int | None,
        pictures: PictureRows | None,
    ) -> list[Tensor]:
        """Run both models on the slots from `first_slot` on, or else on the chosen ones. Gives any logits [B, V]."""
        here = slice(first_slot or 0, (first_slot or 0) + len(index))
        position, count = self._slots.length[index], count.clone()  # Triton would compile anew for an odd address
        if first_slot is None:
            self._cache_manager.exchange(len(index))
        if pictures is None:
            pictures = PictureRows(self._slots.placement[index] if self._backend.tower else None)
        logits, taps = self._target.prefill(here, tokens, position, count, span, wants_logits, committed, pictures)
        if self._drafter:
            self._drafter.read_chunk(
                PrefilledRows(index, here, tokens, taps, position, count, following, span, pictures)
            )
        if first_slot is None:
            self._cache_manager.exchange(len(index))
        self._slots.length.index_add_(0, index, count)
        total = taps.sum((1, 2), dtype=torch.float32)  # which, unlike a test of each value, takes no memory
        self._slots.finite.index_copy_(0, index, total.isfinite().long())
        return [] if logits is None else [logits]

    def _first_tokens(
        self, index: Tensor, limit: Tensor, logits: Tensor, features: SamplingFeatures
    ) -> Sequence[Tensor]:
        """Emit a token in each slot with a limit, taking the prompt's last as the root of a chain with no drafts."""
        slots, logits, count = self._slots.take(index), logits[:, None], limit.clamp(max=1)
        slots.length.sub_(count)
        slots.allowance.copy_(limit)
        root = trees.chain_of(slots.anchor[:, None])
        first, best = sampling.choose(logits, root, slots, features, self._backend.uses("sampling"))
        emit(slots, first, count, features, self._backend)
        self._slots.put(index, slots)
        return [record(slots, count, None, first, best, logits if features.logprobs else None)]
