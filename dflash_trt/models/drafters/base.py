"""What a kind of drafter provides: the layers of its body, and a head that scores candidates."""

from collections.abc import Mapping
from typing import ClassVar

from pydantic import Field, model_validator
from torch import Tensor, nn

from dflash_trt.models.drafters.config import BlockSize, DrafterConfig, Tap
from dflash_trt.models.layers.context_attention import ContextAttention, LayerMask
from dflash_trt.models.layers.decoder import DecoderLayer
from dflash_trt.models.layers.mlp import Mlp
from dflash_trt.models.settings import MAX_LAYERS, StackSettings


class CandidateHead:
    """Scores the likeliest tokens at each depth. This one, DFlash's, takes the depths to be independent."""

    # If set, each depth has exactly this many candidates, which share all of its probability.
    pool_size: int | None = None

    def stored_tables(self) -> dict[str, tuple[str, tuple[int, ...]]]:
        """For each table that `scores` looks things up in, its name in the checkpoint and its shape."""
        return {}

    def scores(
        self, tables: Mapping[str, Tensor], hidden: Tensor, logits: Tensor, tokens: Tensor, anchor: Tensor
    ) -> Tensor:
        """For hidden states [B, D, H] and candidates [B, D, k]: their scores [B, D, P, k] after each parent.

        P is k, or 1 if the parent makes no difference.
        """
        return logits[:, :, None]


class DrafterSettings(StackSettings):
    """Each kind is a subclass."""

    architectures: ClassVar[tuple[str, ...]]  # the first is the class in the authors' package
    config_class: ClassVar[type[DrafterConfig]] = DrafterConfig
    can_be_trained: ClassVar[bool] = False

    kind: str
    block_size: BlockSize
    mask_token_id: int = Field(ge=0)
    taps: tuple[Tap, ...] = Field(min_length=1, max_length=MAX_LAYERS)
    masks: tuple[LayerMask, ...]
    target_layers: int | None = None
    interleaved_rope: bool = False
    drafts_from_anchor: bool = False
    # Set in the `speculators` layout only, whose checkpoints may hold a head of this many tokens.
    head_vocab_size: int | None = None

    @model_validator(mode="after")
    def _is_consistent(self) -> "DrafterSettings":
        if len(self.masks) != self.layers or self.mask_token_id >= self.vocab_size:
            raise ValueError("It should have a mask for each layer, and a mask token within its vocabulary")
        return self

    @property
    def depth(self) -> int:
        """How many tokens one pass drafts."""
        return self.block_size if self.drafts_from_anchor else self.block_size - 1

    @property
    def tap_width(self) -> int:
        return len(self.taps) * self.hidden_size

    def layer(self, index: int) -> nn.Module:
        return DecoderLayer(self, ContextAttention(self, self.masks[index]), Mlp(self))

    def candidate_head(self) -> CandidateHead:
        return CandidateHead()
