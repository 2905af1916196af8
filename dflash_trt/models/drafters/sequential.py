"""Heads that add a bias to each draft's logits, which depends on the drafts before it: DSpark's and Domino's.

The bias of token t is successors[t]·u, for a short vector u that each kind works out in its own way.
"""

from abc import abstractmethod

import torch
from torch import Tensor

from dflash_trt.models.drafters.base import CandidateHead, DrafterSettings, Tables, parents_of

POOL_SIZE = 63  # with lookup's one, a power of two


class SequentialHead(CandidateHead):
    state_size = 0  # if it is 0, u depends on only the token before

    def __init__(self, settings: DrafterSettings) -> None:
        self.pool_size = min(POOL_SIZE, settings.head_vocab_size or settings.vocab_size)

    @abstractmethod
    def step(
        self, tables: Tables, level: int, hidden: Tensor, previous: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Give u [..., P, r] and the next state after each of previous [..., P], for hidden [..., 1, H] and a state."""

    def exact_chain(self, tables: Tables, hidden: Tensor, logits: Tensor, anchor: Tensor) -> Tensor:
        vocabulary = tables.get("draft_vocabulary")
        successors = tables["successors"] if vocabulary is None else tables["successors"][vocabulary]
        drafts, state = [anchor[:, None]], hidden.new_zeros(len(anchor), 1, self.state_size)
        for level in range(hidden.shape[1]):
            u, state = self.step(tables, level, hidden[:, level, None], drafts[-1], state)
            best = (logits[:, level, None] + u @ successors.T).argmax(-1)
            drafts.append(best if vocabulary is None else vocabulary[best])
        return torch.cat(drafts[1:], dim=1)

    def scores(self, tables: Tables, hidden: Tensor, logits: Tensor, tokens: Tensor, anchor: Tensor) -> Tensor:
        """Score the candidates. Each depth reads only the pool's rows of the successors, not the whole vocabulary's."""
        parents, successors = parents_of(tokens, anchor), tables["successors"][tokens].mT
        state = hidden.new_zeros(len(anchor), 1, self.state_size)
        if not self.state_size:
            return logits[:, :, None] + self.step(tables, 0, hidden[:, :, None], parents, state)[0] @ successors

        # A state depends on the whole path. Each parent's is worked out as if the best chain had led to that parent.
        by_depth, best = [], torch.zeros_like(anchor)[:, None, None]
        for level in range(hidden.shape[1]):
            u, states = self.step(tables, level, hidden[:, level, None], parents[:, level], state)
            by_depth.append(logits[:, level, None] + u @ successors[:, level])
            state = states.take_along_dim(best, dim=1)
            best = by_depth[-1].take_along_dim(best, dim=1).argmax(-1, keepdim=True)
        return torch.stack(by_depth, dim=1)
