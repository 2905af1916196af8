"""The drafter as the round knows it: features in, ranked candidates out."""

from collections.abc import Mapping

import torch
from torch import Tensor

from dflash_trt.backends.base import Backend
from dflash_trt.backends.caches import DenseCache
from dflash_trt.backends.verifier import run_head
from dflash_trt.bundle.limits import MIN_SPAN
from dflash_trt.decode import ranking, sampling
from dflash_trt.decode.state import State
from dflash_trt.decode.trees import Candidates

# The drafter knows the noise that the target will add. It leans on it this much; any value is exact.
NOISE_WEIGHT = 0.7
SAMPLED_CANDIDATES = 32


class Proposer:
    def __init__(self, backend: Backend, tables: Mapping[str, Tensor], slots: int) -> None:
        self._backend, self._tables = backend, tables
        self.settings = settings = backend.manifest.drafter
        self._head = settings.candidate_head()
        self.cache = DenseCache(settings, slots, backend)
        self._embedding = tables.get("draft_embedding", tables["embedding"])
        self._vocabulary = tables.get("draft_vocabulary")
        self._masks = torch.full((slots, settings.block_size), settings.mask_token_id, device=backend.device)
        self._short_span = torch.arange(MIN_SPAN, device=backend.device)
        self._noise_groups = ranking.grouped(torch.empty(settings.vocab_size, device="meta")).shape[-1]

    def inject(self, slots: slice, taps: Tensor, position: Tensor, count: Tensor) -> None:
        """Add count [B] rows of taps [B, S, n * H] to the cache. Context never attends, so any span does."""
        taps = taps.expand(-1, max(taps.shape[1], self._backend.min_rows), -1)
        self._run(slots, taps, position, count, self._masks[slots], self._short_span)

    def logits(self, state: State, span: Tensor, depth: int) -> tuple[Tensor, Tensor]:
        """Inject the first B slots' pending taps and draft: hidden states [B, depth, H] and their logits."""
        slots, settings = slice(len(state.anchor)), self.settings
        block = torch.cat([state.anchor[:, None], self._masks[slots, 1:]], dim=1)
        taps, count = state.pending[:, : settings.depth + 1], state.pending_count
        hidden = self._run(slots, taps, state.length - count, count, block, span)[:, :depth]
        logits = run_head(self._backend, "head" if self._vocabulary is None else "draft_head", hidden)
        if settings.logit_multiplier != 1:
            logits = logits * settings.logit_multiplier
        if settings.logit_cap:
            logits = torch.tanh(logits / settings.logit_cap) * settings.logit_cap
        return hidden, logits

    def width(self, wanted: int, sampled: bool) -> int:
        """How many candidates each depth has, if `wanted` could be used."""
        if self._head.pool_size:
            return self._head.pool_size
        available = self.settings.vocab_size if self._vocabulary is None else len(self._vocabulary)
        return min(available, max(wanted, SAMPLED_CANDIDATES if sampled else 1))

    def propose(
        self, state: State, span: Tensor, depth: int, tree_rows: int | None, sampled: bool
    ) -> tuple[Candidates, Tensor]:
        """The candidates for `depth` positions, and the sum of their logits [B], which shows an overflow.

        They are for a tree of `tree_rows` rows, or for a chain if that is None.
        """
        wanted = tree_rows - 1 if tree_rows else 1
        hidden, logits = self.logits(state, span, depth)
        if (width := self.width(wanted, sampled)) == 1:
            values, tokens = (part[..., None] for part in ranking.argmax(logits))
        else:
            values, tokens = ranking.top_k(logits, width)
        tokens = tokens if self._vocabulary is None else self._vocabulary[tokens]
        scores = self._head.scores(self._tables, hidden, values, tokens, state.anchor)
        if sampled:
            positions = state.length[:, None] + torch.arange(1, depth + 1, device=span.device)
            noise = (
                sampling.gumbel(state.seed, positions, tokens % self._noise_groups)
                * (state.temperature > 0)[:, None, None]
            )
            scores = scores / sampling.temperatures(state)[..., None] + NOISE_WEIGHT * noise[:, :, None]
        if tree_rows:  # a tree compares depths, so it needs probabilities
            scores = scores.log_softmax(-1)
            if not self._head.pool_size:
                scores = scores + (values.logsumexp(-1) - logits.logsumexp(-1))[:, :, None, None]
            scores = scores.nan_to_num(-1e30).clamp(-1e30, 0)
        return Candidates(tokens, scores), values.sum((1, 2))

    def _run(self, slots: slice, taps: Tensor, position: Tensor, count: Tensor, block: Tensor, span: Tensor) -> Tensor:
        embeddings = torch.embedding(self._embedding, block).to(self._backend.dtype)
        return self._backend.run("drafter", (taps, position, count, embeddings, span), self.cache.view(slots))[0]
