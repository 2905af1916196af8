"""Domino: DFlash's body, and a GRU over the drafts so far whose state corrects the next one."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from dflash_trt.models.drafters.base import CandidateHead, DrafterSettings, Tables
from dflash_trt.models.drafters.config import DrafterConfig
from dflash_trt.models.drafters.sequential import SequentialHead


class DominoConfig(DrafterConfig):
    projector_type: Literal["domino", "causal_v5"] = "domino"  # the second is its old name
    gru_hidden_dim: int = Field(ge=1, le=1 << 14)
    emb_dim: int = Field(ge=1, le=1 << 14)
    pure_draft_prefix_len: int = Field(0, ge=0)
    # Early code had these.
    use_bias_norm: Literal[False] = False
    use_bias_gate: Literal[False] = False

    def drafter_fields(self) -> dict[str, Any]:
        head = {"gru_size": self.gru_hidden_dim, "rank": self.emb_dim, "uncorrected": self.pure_draft_prefix_len}
        return super().drafter_fields() | head


class Domino(DrafterSettings):
    architectures = ("DominoDraftModel",)
    labels = ("domino", "causal_v5")
    config_class = DominoConfig

    gru_size: int
    rank: int
    uncorrected: int  # how many of the first drafts get no bias

    def spellings(self, name: str) -> tuple[str, ...]:
        return name, f"logit_head.{name}"

    def candidate_head(self) -> CandidateHead:
        return GruHead(self)


class GruHead(SequentialHead):
    def __init__(self, settings: Domino) -> None:
        super().__init__(settings)
        self._settings, self.state_size = settings, settings.gru_size

    def stored_tables(self) -> dict[str, tuple[str, tuple[int, ...]]]:
        size, state, rank = self._settings.hidden_size, self.state_size, self._settings.rank
        return {
            "gru_input": ("prefix_gru.weight_ih_l0", (3 * state, size)),
            "gru_state": ("prefix_gru.weight_hh_l0", (3 * state, state)),
            "mixer": ("embed_proj.0.weight", (rank, size + state)),
            "successors": ("embed_proj.2.weight", (self._settings.vocab_size, rank)),
        }

    def step(
        self, tables: Tables, level: int, hidden: Tensor, previous: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor]:
        from_token = F.linear(tables["embedding"][previous], tables["gru_input"]).chunk(3, dim=-1)
        from_state = F.linear(state, tables["gru_state"]).chunk(3, dim=-1)
        reset, keep = ((from_token[part] + from_state[part]).sigmoid() for part in (0, 1))
        state = (from_token[2] + reset * from_state[2]).tanh().lerp(state, keep)

        for_hidden, for_state = tables["mixer"].split([hidden.shape[-1], self.state_size], dim=1)
        u = F.silu(F.linear(hidden, for_hidden) + F.linear(state, for_state))
        return torch.zeros_like(u) if level < self._settings.uncorrected else u, state
