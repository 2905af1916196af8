"""What a kind of drafter provides: the layers of its body, and a head that scores candidates."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from dflash_trt.base.errors import SettingError
from dflash_trt.models.drafters.config import BlockSize, DrafterConfig, Tap
from dflash_trt.models.layers.context_attention import ContextAttention, LayerMask
from dflash_trt.models.layers.decoder import DecoderLayer
from dflash_trt.models.layers.mlp import Mlp
from dflash_trt.models.settings import MAX_LAYERS, MAX_POSITIONS, Factor, Positions, StackSettings

Tables = Mapping[str, Tensor]
# For a drafter that does not say how long its training texts were. The released ones learnt from a few thousand tokens,
# and those of them that have a window have this one.
DEFAULT_WINDOW = 2048
SHORTEST_WINDOW = 256  # that is chosen unasked
# A full window holds more keys than most of a drafter's training texts did, which spreads its attention thin.
SHARPNESS = 1.25


class CandidateHead:
    """Scores the likeliest tokens at each depth. This one, DFlash's, takes the depths to be independent."""

    # If set, each depth has exactly this many candidates, which share all of its probability.
    pool_size: int | None = None
    trains_body_alone = False  # whether the logits get a loss without `bias` too

    def stored_tables(self) -> dict[str, tuple[str, tuple[int, ...]]]:
        """Give the name in the checkpoint and the shape of each of the head's weights."""
        return {}

    def tables_from(self, stored: dict[str, Tensor], head: Callable[[], Tensor]) -> dict[str, Tensor]:
        """Give the tables that a round reads, from the checkpoint's and the target's output head [V, H]."""
        return stored

    def table_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: shape for name, (_, shape) in self.stored_tables().items()}

    def for_the_anchor(self, tables: Tables, anchor: Tensor) -> Tensor | None:
        """Give what the body takes about anchors [B] beside their embeddings, as [B, n]."""
        return None

    def scores(self, tables: Tables, hidden: Tensor, logits: Tensor, tokens: Tensor, anchor: Tensor) -> Tensor:
        """Score the candidates [B, D, k] after each parent, from hidden states [B, D, H]. Gives [B, D, P, k].

        P is k, or 1 if the parent makes no difference.
        """
        return logits[:, :, None]

    def exact_chain(self, tables: Tables, hidden: Tensor, logits: Tensor, anchor: Tensor) -> Tensor | None:
        """Give the authors' greedy drafts [B, D] from all the logits [B, D, V], or None if a pool gives the same."""
        return None

    def first_tables(self, embedding: Tensor, rng: torch.Generator) -> dict[str, Tensor]:
        """Give the weights that training starts from, with which the head changes nothing."""
        return {}

    def bias(self, tables: Tables, hidden: Tensor, previous: Tensor, vocabulary: Tensor | slice) -> Tensor | None:
        """Give what the head adds in training to `vocabulary`'s logits [n, D, V], after the true `previous` [n, D]."""
        return None


def parents_of(tokens: Tensor, anchor: Tensor) -> Tensor:
    """Give the candidates [B, D, k] one depth up from tokens [B, D, k]. At the first, they are all the anchor [B]."""
    return torch.cat([anchor[:, None, None].expand(-1, 1, tokens.shape[2]), tokens[:, :-1]], dim=1)


def token_codes(embedding: Tensor, rank: int, rng: torch.Generator) -> Tensor:
    """Project embeddings to codes [V, rank] of unit size. Like tokens start alike, which helps with little data."""
    rows = embedding.float().cpu()
    codes = rows @ torch.randn(rows.shape[1], rank, generator=rng)
    return torch.nn.functional.normalize(codes - codes.mean(0), dim=1) * rank**0.5


class DrafterSettings(StackSettings):
    """A drafter's resolved settings. Each kind is a subclass."""

    architectures: ClassVar[tuple[str, ...]]  # the first is the class in the authors' package
    labels: ClassVar[tuple[str, ...]] = ()  # that a config's `projector_type` or `speculators_model_type` gives it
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
    trained_length: Positions | None = None  # the median of its training texts, if that is known
    window: int | None = Field(None, ge=0)  # that export gave its layers: 0 for none, and None in older bundles
    sharpness: Factor = 1.0  # multiplies the queries once that window is full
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
        is_labelled = any(values.get(key) in cls.labels for key in ("projector_type", "speculators_model_type"))
        return is_labelled or bool(set(values.get("architectures", ())) & set(cls.architectures))

    @classmethod
    def new_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Turn DFlash's config into that of a new drafter of this kind. Each kind that can be trained adds its own."""
        return config

    def resized(self, vocab_size: int) -> "DrafterSettings":
        has_whole_head = self.head_vocab_size == self.vocab_size
        head = vocab_size if has_whole_head else self.head_vocab_size
        return self.model_copy(update={"vocab_size": vocab_size, "head_vocab_size": head})

    def with_window(self, window: int | None, target_positions: int) -> "DrafterSettings":
        """Apply `--draft-window`. Without it, each layer that has no window gets one that suits its training.

        A drafter fails beyond the lengths that it has learnt, and the taps carry the distant context anyway.
        """
        if window is not None and not (window == 0 or self.block_size < window <= MAX_POSITIONS):
            raise SettingError(
                f"--draft-window is {window}. Give more than the block of {self.block_size}, or 0 for none."
            )
        size = self.usual_window if window is None else window

        def narrowed(mask: LayerMask) -> LayerMask:
            stays = not 0 < size < (mask.window or target_positions) or (mask.window and window is None)
            return mask if stays else mask.model_copy(update={"window": size})

        masks = tuple(map(narrowed, self.masks))
        sharpness = SHARPNESS if self.trained_length and masks != self.masks else 1.0
        return self.model_copy(update={"masks": masks, "window": size, "sharpness": sharpness})

    @property
    def usual_window(self) -> int:
        return max(SHORTEST_WINDOW, -(-self.trained_length // 64) * 64) if self.trained_length else DEFAULT_WINDOW

    def spellings(self, name: str) -> tuple[str, ...]:
        """Give the names that checkpoints may have for a tensor. Some lack the `.weight` that saving a module adds."""
        return name, name.removesuffix(".weight")

    @property
    def depth(self) -> int:
        """How many tokens one pass drafts."""
        return self.block_size if self.drafts_from_anchor else self.block_size - 1

    @property
    def input_size(self) -> int:
        """The values that the body takes for each row: its embedding, and then any for the kind's own use."""
        return self.hidden_size

    @property
    def output_size(self) -> int:
        """The values that it gives for each row: the hidden state, and then any for the kind's own use."""
        return self.hidden_size

    def constants(self) -> dict[str, tuple[tuple[int, ...], int]]:
        """Give the shape and the one value of each tensor that a checkpoint may hold only to say how it computes."""
        return {}

    def bridge(self) -> nn.Module | None:
        """Build what runs the layers in place of the plain loop, if the kind adds something between them."""
        return None

    @property
    def tap_width(self) -> int:
        return len(self.taps) * self.hidden_size

    def layer(self, index: int) -> nn.Module:
        return DecoderLayer(self, ContextAttention(self, self.masks[index]), Mlp(self))

    def candidate_head(self) -> CandidateHead:
        return CandidateHead()
