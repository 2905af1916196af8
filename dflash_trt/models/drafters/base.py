"""What a kind of drafter provides: the layers of its body, and a head that scores candidates."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from dflash_trt.models.drafters.config import BlockSize, DrafterConfig, Tap
from dflash_trt.models.layers.context_attention import ContextAttention, LayerMask
from dflash_trt.models.layers.decoder import DecoderLayer
from dflash_trt.models.layers.mlp import Mlp
from dflash_trt.models.settings import MAX_LAYERS, StackSettings

Tables = Mapping[str, Tensor]


class CandidateHead:
    """Scores the likeliest tokens at each depth. This one, DFlash's, takes the depths to be independent."""

    # If set, each depth has exactly this many candidates, which share all of its probability.
    pool_size: int | None = None
    trains_body_alone = False  # whether the logits get a loss without `bias` too

    def stored_tables(self) -> dict[str, tuple[str, tuple[int, ...]]]:
        """For each of the head's weights, its name in the checkpoint and its shape."""
        return {}

    def scores(self, tables: Tables, hidden: Tensor, logits: Tensor, tokens: Tensor, anchor: Tensor) -> Tensor:
        """For hidden states [B, D, H] and candidates [B, D, k]: their scores [B, D, P, k] after each parent.

        P is k, or 1 if the parent makes no difference.
        """
        return logits[:, :, None]

    def exact_chain(self, tables: Tables, hidden: Tensor, logits: Tensor, anchor: Tensor) -> Tensor | None:
        """The authors' greedy drafts [B, D] from all the logits [B, D, V], if a pool can give others."""
        return None

    def first_tables(self, embedding: Tensor, rng: torch.Generator) -> dict[str, Tensor]:
        """The weights that training starts from, with which the head changes nothing."""
        return {}

    def bias(self, tables: Tables, hidden: Tensor, previous: Tensor, vocabulary: Tensor | slice) -> Tensor | None:
        """For training: what it adds to those tokens' logits [n, D, V], after the true previous tokens [n, D]."""
        return None


def parents_of(tokens: Tensor, anchor: Tensor) -> Tensor:
    """[B, D, k]: the candidates one depth up from tokens [B, D, k], which for the first are all the anchor [B]."""
    return torch.cat([anchor[:, None, None].expand(-1, 1, tokens.shape[2]), tokens[:, :-1]], dim=1)


def token_codes(embedding: Tensor, rank: int, rng: torch.Generator) -> Tensor:
    """[V, rank], of unit size. Tokens of like meaning start out alike, which counts when there is little data."""
    rows = embedding.float().cpu()
    codes = rows @ torch.randn(rows.shape[1], rank, generator=rng)
    return torch.nn.functional.normalize(codes - codes.mean(0), dim=1) * rank**0.5


class DrafterSettings(StackSettings):
    """Each kind is a subclass."""

    architectures: ClassVar[tuple[str, ...]]  # the first is the class in the authors' package
    config_class: ClassVar[type[DrafterConfig]] = DrafterConfig
    unused_prefixes: ClassVar[tuple[str, ...]] = ()  # of a checkpoint's tensors that change no draft
    may_copy_the_targets_tables: ClassVar[bool] = False  # its embedding and its head
    rank_key: ClassVar[str | None] = None  # in a config, for the width of its head's token tables

    kind: str
    block_size: BlockSize
    mask_token_id: int = Field(ge=0)
    taps: tuple[Tap, ...] = Field(min_length=1, max_length=MAX_LAYERS)
    masks: tuple[LayerMask, ...]
    target_layers: int | None = None
    interleaved_rope: bool = False
    drafts_from_anchor: bool = False
    thinking: bool | None = None  # the chat template's mode in the answers that it learnt from, if that is known
    # Set in the `speculators` layout only, whose checkpoints may hold a head of this many tokens.
    head_vocab_size: int | None = None

    @model_validator(mode="after")
    def _is_consistent(self) -> "DrafterSettings":
        if len(self.masks) != self.layers or self.mask_token_id >= self.vocab_size:
            raise ValueError("It should have a mask for each layer, and a mask token within its vocabulary")
        return self

    @classmethod
    def claims(cls, values: dict[str, Any]) -> bool:
        """Whether a config is of this kind. Its `dflash_config` has been moved to the top."""
        return bool(set(values.get("architectures", ())) & set(cls.architectures))

    @classmethod
    def new_config(cls, config: dict[str, Any]) -> dict[str, Any] | None:
        """The config of a drafter of this kind that is to be trained, from DFlash's. None if it cannot be trained."""
        return None

    def resized(self, vocab_size: int) -> "DrafterSettings":
        has_whole_head = self.head_vocab_size == self.vocab_size
        head = vocab_size if has_whole_head else self.head_vocab_size
        return self.model_copy(update={"vocab_size": vocab_size, "head_vocab_size": head})

    def spellings(self, name: str) -> tuple[str, ...]:
        """What checkpoints may call a tensor. Some lack the `.weight` that saving a module adds."""
        return name, name.removesuffix(".weight")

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
