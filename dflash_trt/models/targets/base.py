"""What a target family provides, and the module that every family's layers are stacked into."""

from abc import abstractmethod
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from dflash_trt.models.config import StackConfig
from dflash_trt.models.layers.attention import SelfAttention, Step
from dflash_trt.models.layers.decoder import DecoderLayer
from dflash_trt.models.layers.mlp import Mlp
from dflash_trt.models.layers.norm import RMSNorm
from dflash_trt.models.layers.rope import Rope
from dflash_trt.models.settings import Positions, StackSettings
from dflash_trt.models.shares import Divider
from dflash_trt.ops.experts.sizes import ExpertSizes


class TargetSettings(StackSettings):
    """Each family is a subclass. The defaults here are those of a dense model with Llama's tensor names."""

    architecture: ClassVar[str]  # Transformers' class
    config_class: ClassVar[type[StackConfig]]
    unused_prefixes: ClassVar[tuple[str, ...]] = ()  # of a checkpoint's tensors that text does not need
    renamed: ClassVar[dict[str, str]] = {}  # parts of tensors' names on the hub, and what Transformers calls them now
    stores_experts_transposed: ClassVar[bool] = False  # as [E, inputs, outputs], unless they are quantised

    family: str
    tied: bool
    windows: tuple[Positions | None, ...] = ()  # how many positions each layer sees; empty if all see all
    experts: ExpertSizes | None = None

    @classmethod
    @abstractmethod
    def fields_from(cls, config: Any) -> dict[str, Any]:
        """The settings that an instance of `config_class` implies, beyond its `stack_fields`."""

    def layer(self, index: int) -> nn.Module:
        return DecoderLayer(self, SelfAttention(self, self.window(index)), Mlp(self))

    def share(self, ranks: int) -> "TargetSettings":
        return self.model_copy(update=self.divided(Divider(ranks)) | {"ranks": ranks})

    def divided(self, by: Divider) -> dict[str, Any]:
        """The settings in which a rank's share differs."""
        sizes: dict[str, Any] = {
            "heads": by.evenly(self.heads, "attention heads"),
            "kv_heads": by.or_copied(self.kv_heads, "KV heads"),
        }
        if self.experts:
            width = by.evenly(self.experts.width, "channels of each expert")
            sizes["experts"] = self.experts.model_copy(update={"width": width})
        return sizes | {"intermediate_size": by.evenly(self.intermediate_size, "feed-forward channels")}

    def full_layers(self) -> StackSettings | None:
        """The settings of the layers without a window, if their heads or their RoPE differ from the others'."""
        return None

    def embedding_norm(self) -> nn.Module:
        return nn.Identity()

    def final_norm(self) -> nn.Module:
        return RMSNorm(self.hidden_size, self.norm_epsilon, self.norm_offset)

    def drafter_defaults(self) -> dict[str, Any]:
        """What the configs of this family's drafters leave unsaid."""
        return {}

    def window(self, index: int) -> int | None:
        return self.windows[index] if index < len(self.windows) else None

    def stored_name(self, name: str) -> str:
        """What the checkpoint calls a tensor, given its path in our modules."""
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
        room_for_updates: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        """One step over a prefill chunk, a chain or a tree.

        embeddings [B, S, H] follow the position [B] tokens in the caches. A row stands at position + depth [B, S],
        and sees the cache and the rows that ancestors [B, S, S] marks, itself included. span is arange(W).
        Gives the final hidden states [B, S, H] and the taps [B, S, n * H]. If there are recurrent layers,
        their updates [B, S, U] follow, for the commit, unless there is room to write them into.
        """
        positions, scale = position[:, None] + depth, self.settings.embedding_scale
        rotations = [rope(positions, embeddings.dtype) for rope in (self.rope, self.full_rope) if rope]
        step = Step(position, depth, ancestors, span, *rotations)
        step.room_for_updates = room_for_updates
        tensors = iter(state)  # each layer takes its own
        hidden, outputs = self.embedding_norm(embeddings if scale == 1 else embeddings * scale), []
        for layer in self.layers:
            hidden = layer(hidden, step, tensors)
            outputs.append(hidden)
        outputs[-1] = self.norm(hidden)  # Transformers gives the last layer's output normed, and drafters learn that
        taps = torch.cat([outputs[tap] for tap in self.taps], dim=-1)
        if step.updates and room_for_updates is None:
            return outputs[-1], taps, torch.cat(step.updates, dim=-1)
        return outputs[-1], taps
