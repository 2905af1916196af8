"""Gemma 4, dense or with experts. Its few layers of full attention have wider heads and a RoPE of their own."""

from collections.abc import Iterator
from typing import Any, ClassVar, Literal

import torch
from pydantic import ConfigDict, Field, model_validator
from torch import Tensor, nn

from dflash_trt.base.validation import Foreign, Record
from dflash_trt.models.config import SlidingConfig, StackConfig
from dflash_trt.models.layers.attention import SelfAttention, Step
from dflash_trt.models.layers.decoder import SandwichLayer
from dflash_trt.models.layers.experts import Experts
from dflash_trt.models.layers.linear import ExactLinear
from dflash_trt.models.layers.mlp import Mlp
from dflash_trt.models.layers.norm import FixedNorm, RMSNorm
from dflash_trt.models.layers.weighted import InFloat32
from dflash_trt.models.settings import Factor, HeadCount, HeadSize, Positions, StackSettings, Width
from dflash_trt.models.shards import Divider
from dflash_trt.models.targets.base import TargetSettings
from dflash_trt.models.targets.gemma4_tower import GemmaTower, UnifiedTower
from dflash_trt.models.tower import TowerSettings
from dflash_trt.ops.experts.mixing import Addends
from dflash_trt.ops.experts.sizes import ExpertSizes


class ProportionalRope(Foreign):
    """RoPE in which every pair of values keeps the frequency that it has in a whole head, but only the first turn."""

    model_config = ConfigDict(extra="forbid")

    rope_type: Literal["proportional"] = "proportional"
    rope_theta: float = Field(1e6, ge=2, le=1e12)
    partial_rotary_factor: float = Field(0.25, ge=0, le=1)


class HeadsOfALayer(Foreign):
    model_config = ConfigDict(extra="forbid")

    head_dim: HeadSize | None = None
    num_key_value_heads: HeadCount | None = None


class Gemma4Config(SlidingConfig):
    ignored = ("vocab_size_per_layer_input",)

    num_key_value_heads: HeadCount = 4
    head_dim: HeadSize = 256
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    max_position_embeddings: Positions = 131072
    sliding_window: Positions = 512
    attention_k_eq_v: bool = False
    use_bidirectional_attention: Literal["vision"] | None = None
    tie_word_embeddings: bool = True
    final_logit_softcapping: Factor | None = None
    full_rope: ProportionalRope = ProportionalRope.model_validate({})
    # The heads of the full layers, in the older spelling and in the newer.
    global_head_dim: HeadSize = 512
    num_global_key_value_heads: HeadCount | None = None
    per_layer_config: dict[str, HeadsOfALayer] | None = None
    # The small models have these. The first needs token ids in every layer, and the second one cache for several.
    hidden_size_per_layer_input: Literal[0]
    num_kv_shared_layers: Literal[0] = 0
    enable_moe_block: bool = False
    num_experts: int = Field(1, ge=1, le=4096)
    top_k_experts: int = Field(1, ge=1)
    moe_intermediate_size: Width = 1

    @model_validator(mode="before")
    @classmethod
    def _with_ropes_apart(cls, values: Any) -> Any:
        if not isinstance(ropes := values.get("rope_parameters"), dict):
            return values
        return values | {
            "rope_parameters": ropes.get("sliding_attention", ropes),
            "full_rope": ropes.get("full_attention", {}),
        }

    @model_validator(mode="after")
    def _layers_are_regular(self) -> "Gemma4Config":
        if self.windows()[-1]:
            raise ValueError("The last of `layer_types` should be full_attention")
        heads = [self._heads_of(layer) for layer in range(self.num_hidden_layers)]
        usual = (self.head_dim, self.num_key_value_heads)
        if heads != [usual if window else heads[-1] for window in self.windows()]:
            raise ValueError("`per_layer_config` should give all full layers the same heads, and change no others")
        if self.num_attention_heads % heads[-1][1] or self.top_k_experts > self.num_experts:
            raise ValueError(
                "The full layers' KV heads should divide the heads, and `top_k_experts` be within `num_experts`"
            )
        return self

    def slides_by_default(self, layer: int) -> bool:
        return (layer + 1) % 6 != 0 and layer + 1 < self.num_hidden_layers

    def _heads_of(self, layer: int) -> tuple[int, int]:
        """Give a layer's head size and its number of KV heads."""
        given = HeadsOfALayer()
        if self.per_layer_config is not None:
            given = {k.lstrip("0") or "0": heads for k, heads in self.per_layer_config.items()}.get(str(layer), given)
        elif not self.windows()[layer]:
            kv_heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
            given = HeadsOfALayer(head_dim=self.global_head_dim, num_key_value_heads=kv_heads)
        return given.head_dim or self.head_dim, given.num_key_value_heads or self.num_key_value_heads

    def full_attention(self) -> "FullAttention":
        head_size, kv_heads = self._heads_of(self.num_hidden_layers - 1)
        rope = {"rope_type": "default", "rope_theta": self.full_rope.rope_theta}
        rope["turning_share"] = self.full_rope.partial_rotary_factor
        return FullAttention(head_size=head_size, kv_heads=kv_heads, rope=rope)

    def expert_sizes(self) -> ExpertSizes | None:
        sizes = {"count": self.num_experts, "chosen": self.top_k_experts, "width": self.moe_intermediate_size}
        return ExpertSizes(activation="gelu", **sizes) if self.enable_moe_block else None


class Gemma4UnifiedConfig(Gemma4Config):
    max_position_embeddings: Positions = 262144
    sliding_window: Positions = 1024
    hidden_size_per_layer_input: Literal[0] = 0


class FullAttention(Record):
    head_size: HeadSize
    kv_heads: HeadCount
    rope: dict[str, Any]


class NormedValueAttention(SelfAttention):
    def __init__(self, settings: StackSettings, window: int | None) -> None:
        super().__init__(settings, window)
        self.v_norm = FixedNorm(self.head_size, settings.norm_epsilon)

    def forward(self, x: Tensor, step: Step, state: Iterator[Tensor]) -> Tensor:
        query, key, *projected = self.qkv_proj.parts(x)
        value = self.v_norm(self.by_head(projected[0] if projected else key)).flatten(2)
        # The kernel takes keys that are laid out like the values.
        return self.o_proj(self.attend(query, key.contiguous(), value, step, state))


class KeysAsValuesAttention(NormedValueAttention):
    """Attention that projects keys and values as one. Both are cached, since their norms differ and only keys turn."""

    def projections(self) -> dict[str, int]:
        return {"q_proj": self.query_size, "k_proj": self.key_size}


class Gemma4Layer(SandwichLayer):
    def __init__(self, settings: "Gemma4", attention: nn.Module) -> None:
        super().__init__(settings, attention, Mlp(settings), settings.norm_epsilon)
        self.layer_scalar = nn.Parameter(torch.ones(1))

    def finish(self, hidden: Tensor, attended: Tensor) -> Tensor:
        return super().finish(hidden, attended) * self.layer_scalar


class Router(InFloat32):
    def __init__(self, settings: StackSettings, experts: int) -> None:
        super().__init__()
        size = settings.hidden_size
        self.norm, self.proj = FixedNorm(size, settings.norm_epsilon, size**-0.5), ExactLinear(size, experts)
        self.scale, self.per_expert_scale = nn.Parameter(torch.ones(size)), nn.Parameter(torch.ones(experts))

    def forward(self, rows: Tensor) -> Tensor:
        return self.proj(self.norm(rows.float()) * self.scale)


class LayerWithExperts(Gemma4Layer):
    """A layer whose experts work beside the dense block, and not in its place."""

    def __init__(self, settings: "Gemma4", attention: nn.Module, sizes: ExpertSizes) -> None:
        super().__init__(settings, attention)
        size, epsilon = settings.hidden_size, settings.norm_epsilon
        self.router, self.experts = Router(settings, sizes.count), Experts(size, sizes)
        self.post_feedforward_layernorm_1 = RMSNorm(size, epsilon)
        self.pre_feedforward_layernorm_2 = RMSNorm(size, epsilon)
        self.post_feedforward_layernorm_2 = RMSNorm(size, epsilon)

    def feed_forward(self, hidden: Tensor) -> Tensor:
        rows = hidden.flatten(0, 1)
        choices, best = self.experts.choose(self.router(rows))
        shares = best.softmax(-1) * self.router.per_expert_scale[choices.chosen]
        routed = self.experts(self.pre_feedforward_layernorm_2(rows), choices, shares, False, Addends())
        dense, routed = self.summed.both(self.mlp(self.pre_feedforward_layernorm(hidden)), routed.view_as(hidden))
        return self.post_feedforward_layernorm_1(dense) + self.post_feedforward_layernorm_2(routed)


class Gemma4(TargetSettings):
    architectures: ClassVar[dict[str, str]] = {
        "gemma4": "Gemma4ForConditionalGeneration",
        "gemma4_text": "Gemma4ForCausalLM",
    }
    config_class: ClassVar[type[StackConfig]] = Gemma4Config
    activation = "gelu"
    unused_prefixes = ("model.vision_", "model.embed_vision.", "model.audio_", "model.embed_audio.")
    renamed: ClassVar[dict[str, str]] = {".moe.experts.": ".experts."}  # as some quantisers have them
    tower_class: ClassVar[type[TowerSettings]] = GemmaTower

    tower: GemmaTower | None = None
    full_attention: FullAttention
    keys_are_values: bool  # in the layers of full attention

    @classmethod
    def fields_from(cls, config: Gemma4Config) -> dict[str, Any]:
        return {
            "qk_norm": True,
            "windows": config.windows(),
            "experts": config.expert_sizes(),
            "attention_scale": 1.0,
            "embedding_scale": config.hidden_size**0.5,
            "logit_cap": config.final_logit_softcapping,
            "full_attention": config.full_attention(),
            "keys_are_values": config.attention_k_eq_v,
        }

    def layer(self, index: int) -> nn.Module:
        if window := self.window(index):
            attention = NormedValueAttention(self, window)
        else:
            attention = (KeysAsValuesAttention if self.keys_are_values else NormedValueAttention)(
                self.full_layers(), None
            )
        attention.looks_ahead = bool(
            self.tower and self.tower.is_bidirectional and (window or self.tower.is_seen_whole)
        )
        return LayerWithExperts(self, attention, self.experts) if self.experts else Gemma4Layer(self, attention)

    def full_layers(self) -> StackSettings:
        return self.model_copy(update=dict(self.full_attention))

    def divided(self, by: Divider) -> dict[str, Any]:
        kv_heads = by.or_copied(self.full_attention.kv_heads, "KV heads of full attention")
        return super().divided(by) | {"full_attention": self.full_attention.model_copy(update={"kv_heads": kv_heads})}

    def drafter_defaults(self) -> dict[str, Any]:
        return {"input_embedding_scale": self.embedding_scale}


class Gemma4Unified(Gemma4):
    """The 12B, whose text model is the same."""

    architectures: ClassVar[dict[str, str]] = {
        "gemma4_unified": "Gemma4UnifiedForConditionalGeneration",
        "gemma4_unified_text": "Gemma4UnifiedForCausalLM",
    }
    config_class = Gemma4UnifiedConfig
    tower_class = UnifiedTower
    renamed: ClassVar[dict[str, str]] = {
        "model.vision_embedder.": "model.embed_vision.",
        "embed_vision.embedding_projection": "embed_vision.multimodal_embedder.embedding_projection",
    }

    tower: UnifiedTower | None = None
