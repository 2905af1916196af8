"""DSpark: DFlash's body, and a low-rank bias on each draft that follows from the draft before it."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from dflash_trt.models.drafters.base import CandidateHead, DrafterSettings, Tables, token_codes
from dflash_trt.models.drafters.config import DrafterConfig
from dflash_trt.models.drafters.sequential import SequentialHead

HeadType = Literal["vanilla", "gated", "rnn"]


class DSparkConfig(DrafterConfig):
    projector_type: Literal["dspark"] = "dspark"
    markov_rank: int = Field(ge=0, le=1 << 14)  # DeepSpec's own DFlash drafters have 0
    markov_head_type: HeadType = "vanilla"
    attention_mode: Literal["gqa", "mha"] = "gqa"
    # The confidence head estimates acceptance, and never changes a draft.
    enable_confidence_head: bool = False
    use_confidence_head: bool = False
    confidence_head_with_markov: bool = False
    confidence_head_alpha: float = 0

    def drafts_from_anchor(self) -> bool:
        """Whether the anchor's row drafts too. In two of DSpark's layouts it always does, and no field says so."""
        return False not in (self.sample_from_anchor, self.shift_label)

    def drafter_fields(self) -> dict[str, Any]:
        return super().drafter_fields() | self.model_dump(include={"markov_rank", "markov_head_type"})


class DSpark(DrafterSettings):
    architectures = ("DSparkDraftModel", "Qwen3DSparkModel", "DSparkSpeculator")
    labels = ("dspark",)
    config_class = DSparkConfig
    unused_prefixes = ("confidence_head.", "confidence_proj.", "logit_head.confidence_head.")
    may_copy_the_targets_tables = True
    rank_key = "markov_rank"

    markov_rank: int
    markov_head_type: HeadType

    @classmethod
    def claims(cls, values: dict[str, Any]) -> bool:
        return super().claims(values) or bool(values.get("markov_rank"))

    @classmethod
    def new_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Add the head to DFlash's config in SpecForge's layout, with the released rank or less for a small target."""
        head = {"projector_type": "dspark", "markov_rank": min(256, config["hidden_size"] // 8)}
        head |= {"markov_head_type": "vanilla", "enable_confidence_head": False}
        return config | {"architectures": [cls.architectures[0]], "dflash_config": config["dflash_config"] | head}

    def spellings(self, name: str) -> tuple[str, ...]:
        return name, f"logit_head.{name}", name.removeprefix("markov_head.")

    def candidate_head(self) -> CandidateHead:
        return MarkovHead(self) if self.markov_rank else CandidateHead()


class MarkovHead(SequentialHead):
    def __init__(self, settings: DSpark) -> None:
        super().__init__(settings)
        self._settings, self._type = settings, settings.markov_head_type
        self.state_size = settings.markov_rank if self._type == "rnn" else 0

    def stored_tables(self) -> dict[str, tuple[str, tuple[int, ...]]]:
        rank, size, vocab_size = self._settings.markov_rank, self._settings.hidden_size, self._settings.vocab_size
        tables: dict[str, tuple[str, tuple[int, ...]]] = {
            "predecessors": ("markov_head.markov_w1.weight", (vocab_size, rank)),
            "successors": ("markov_head.markov_w2.weight", (self._settings.head_vocab_size or vocab_size, rank)),
        }
        mixers = {"gated": ("gate_proj", rank, size + rank), "rnn": ("joint_proj", 3 * rank, 2 * rank + size)}
        if self._type in mixers:
            name, outputs, inputs = mixers[self._type]
            tables["mixer"] = f"markov_head.{name}.weight", (outputs, inputs)
            tables["mixer_bias"] = f"markov_head.{name}.bias", (outputs,)
        return tables

    def step(
        self, tables: Tables, level: int, hidden: Tensor, previous: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor]:
        code = tables["predecessors"][previous]
        if self._type == "vanilla":
            return code, state

        # The mixer's inputs are multiplied apart, since only the code differs from one parent to the next.
        parts = (hidden, code) if self._type == "gated" else (state, code, hidden)
        weights = tables["mixer"].split([part.shape[-1] for part in parts], dim=1)
        mixed = sum(map(F.linear, parts, weights), start=tables["mixer_bias"])
        if self._type == "gated":
            return mixed.sigmoid() * code, state
        keep, new, output = mixed.chunk(3, dim=-1)
        return output.tanh(), new.tanh().lerp(state, keep.sigmoid())

    def first_tables(self, embedding: Tensor, rng: torch.Generator) -> dict[str, Tensor]:
        codes = token_codes(embedding, self._settings.markov_rank, rng)
        return {"predecessors": codes, "successors": torch.zeros_like(codes)}

    def bias(self, tables: Tables, hidden: Tensor, previous: Tensor, vocabulary: Tensor | slice) -> Tensor:
        """Give the bias of the `vanilla` type, which is the only one that is trained, as in every release."""
        return tables["predecessors"][previous] @ tables["successors"][vocabulary].T
