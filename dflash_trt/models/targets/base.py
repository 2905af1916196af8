"""What a target family provides, and the module that every family's layers are stacked into."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import torch
from pydantic import SerializeAsAny
from torch import Tensor, nn

from dflash_trt.models.config import StackConfig
from dflash_trt.models.layers.attention import SelfAttention, Step
from dflash_trt.models.layers.decoder import DecoderLayer
from dflash_trt.models.layers.mlp import Mlp
from dflash_trt.models.layers.norm import RMSNorm
from dflash_trt.models.layers.rope import Rope
from dflash_trt.models.ngrams import NgramSettings
from dflash_trt.models.settings import Positions, StackSettings
from dflash_trt.models.shards import Divider
from dflash_trt.models.tower import TowerSettings
from dflash_trt.ops.experts.sizes import ExpertSizes
from dflash_trt.text.pictures import Tile


class TargetSettings(StackSettings):
    """A target's settings. Each family is a subclass, and the defaults suit a dense model with Llama's tensor names."""

    architectures: ClassVar[dict[str, str]]  # Transformers' class for each `model_type` of the family
    config_class: ClassVar[type[StackConfig]]
    unused_prefixes: ClassVar[tuple[str, ...]] = ()  # of a checkpoint's tensors that text does not need
    renamed: ClassVar[dict[str, str]] = {}  # parts of tensors' names on the hub, and what Transformers calls them now
    stores_experts_transposed: ClassVar[bool] = False  # as [E, inputs, outputs], unless they are quantised
    tower_class: ClassVar[type[TowerSettings] | None] = None

    family: str
    tied: bool
    windows: tuple[Positions | None, ...] = ()  # how many positions each layer sees; empty if all see all
    experts: ExpertSizes | None = None
    tower: SerializeAsAny[TowerSettings] | None = None  # a family that can have one narrows its type

    @property
    def architecture(self) -> str:
        return self.architectures[self.family]

    @classmethod
    @abstractmethod
    def fields_from(cls, config: Any) -> dict[str, Any]:
        """Give the settings that an instance of `config_class` implies, beyond its `stack_fields`."""

    @property
    def ngrams(self) -> NgramSettings | None:
        """The table of n-grams, if the model has one."""
        return None

    @property
    def input_size(self) -> int:
        """The values that the graph takes for each token: its embedding, and then any rows of that table."""
        return self.hidden_size + (self.ngrams.size if self.ngrams else 0)

    @property
    def tap_size(self) -> int:
        return self.hidden_size

    def is_like(self, other: "TargetSettings") -> bool:
        """Whether the two have the same text model, whatever they give a drafter and whether or not they see."""
        ours, theirs = (side.model_dump(exclude={"tower", "rope_sections", "tapped"}) for side in (self, other))
        return ours == theirs

    @property
    def rows_read_together(self) -> int:
        return self.tower.rows_read_together if self.tower else 0

    @property
    def placement_width(self) -> int:
        return self.tower.placement_width if self.tower else 0

    def placement(self, tiles: Sequence[Tile], rows: Tensor) -> Tensor:
        """Give the graph's input of that name [S, width], for some rows [S] of a prompt with those tiles."""
        assert self.tower is not None
        return self.tower.placement(tiles, rows)

    def model(self, taps: tuple[int, ...]) -> "Target":
        return Target(self, taps)

    def layer(self, index: int) -> nn.Module:
        return DecoderLayer(self, SelfAttention(self, self.window(index)), Mlp(self))

    def shard(self, ranks: int) -> "TargetSettings":
        return self.model_copy(update=self.divided(Divider(ranks)) | {"ranks": ranks})

    def divided(self, by: Divider) -> dict[str, Any]:
        """Give the settings in which a rank's shard differs from the whole model."""
        sizes: dict[str, Any] = {
            "heads": by.evenly(self.heads, "attention heads"),
            "kv_heads": by.or_copied(self.kv_heads, "KV heads"),
        }
        if self.experts:
            width = by.evenly(self.experts.width, "channels of each expert")
            sizes["experts"] = self.experts.model_copy(update={"width": width})
        return sizes | {"intermediate_size": by.evenly(self.intermediate_size, "feed-forward channels")}

    def full_layers(self) -> StackSettings | None:
        """Give the settings of the layers without a window, if their heads or their RoPE differ from the others'."""
        return None

    def embedding_norm(self) -> nn.Module:
        return nn.Identity()

    def final_norm(self) -> nn.Module:
        return RMSNorm(self.hidden_size, self.norm_epsilon, self.norm_offset)

    def drafter_defaults(self) -> dict[str, Any]:
        """Give the values that the configs of this family's drafters leave unsaid."""
        return {}

    def window(self, index: int) -> int | None:
        return self.windows[index] if index < len(self.windows) else None

    def stored_name(self, name: str) -> str:
        """Give the checkpoint's name for a tensor, from its path in our modules."""
        return name if name == "lm_head.weight" else f"model.{name}"


class Target(nn.Module):
    """A target without its embedding table and head."""

    def __init__(self, settings: TargetSettings, taps: tuple[int, ...]) -> None:
        super().__init__()
        self.settings, self.taps = settings, taps
        self.rope = Rope(settings)
        self.full_rope = Rope(full) if (full := settings.full_layers()) else None
        self.embedding_norm = settings.embedding_norm()
        self.layers = nn.ModuleList(settings.layer(index) for index in range(settings.layers))
        self.norm = settings.final_norm()

    def forward(
        self,
        embeddings: Tensor,
        position: Tensor,
        depth: Tensor,
        ancestors: Tensor,
        span: Tensor,
        state: list[Tensor],
        placement: Tensor | None = None,
        room_for_updates: Tensor | None = None,
        committed: int | None = None,
    ) -> tuple[Tensor, ...]:
        """Run one step over a prefill chunk, a chain or a tree.

        embeddings [B, S, H] follow the position [B] tokens in the caches. A row stands at position + depth [B, S],
        and sees the cache and the rows that ancestors [B, S, S] marks, itself included. span is arange(W).
        Gives the final hidden states [B, S, H] and the taps [B, S, n * H]. For the commit, what any histories and
        groups have noted [B, S, X] follows, and then any recurrent layers' updates [B, S, U], unless there is room
        to write those into.
        A family with pictures may take `placement` [B, S, n], which its tower's settings explain.
        `committed` is the position of one slot's chunk, which lets attention use a library.
        """
        positions = position[:, None] + depth
        if placement is not None and self.settings.rope_axes:
            positions = positions[:, :, None] + placement[:, :, :3]
        rotations = [rope(positions, embeddings.dtype) for rope in (self.rope, self.full_rope) if rope]
        step = Step(position, depth, ancestors, span, *rotations)
        step.placement, step.room_for_updates, step.committed = placement, room_for_updates, committed
        hidden, tapped = self._through_the_layers(embeddings, step, iter(state))  # each layer takes its own tensors
        results = [hidden, torch.cat([tapped[tap] for tap in self.taps], dim=-1)]
        if step.noted:
            results.append(torch.cat([rows for of_a_kind in step.noted.values() for rows in of_a_kind], dim=-1))
        if step.updates and room_for_updates is None:
            results.append(torch.cat(step.updates, dim=-1))
        return tuple(results)

    def _through_the_layers(
        self, embeddings: Tensor, step: Step, tensors: Iterator[Tensor]
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """Give the final hidden states, and what each tapped layer gives the drafter."""
        scale = self.settings.embedding_scale
        hidden, tapped = self.embedding_norm(embeddings if scale == 1 else embeddings * scale), {}
        for index, layer in enumerate(self.layers):
            hidden = layer(hidden, step, tensors)
            if index in self.taps:
                tapped[index] = hidden
        # Transformers gives the last layer's output normed, and drafters learn that.
        hidden = tapped[len(self.layers) - 1] = self.norm(hidden)
        return hidden, tapped
