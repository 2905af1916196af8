"""Muse Glimmer: gated attention over windows, and every fourth layer over everything with no RoPE."""

from collections.abc import Iterator
from typing import Any, ClassVar, Literal

from pydantic import Field, model_validator
from torch import Tensor, nn

from dflash_trt.models.config import SlidingConfig
from dflash_trt.models.layers.attention import SelfAttention, Step
from dflash_trt.models.layers.decoder import SandwichLayer
from dflash_trt.models.layers.mlp import Mlp
from dflash_trt.models.layers.norm import FixedNorm, RMSNorm
from dflash_trt.models.settings import Factor, HeadCount, HeadSize, Positions, StackSettings
from dflash_trt.models.targets.base import TargetSettings


class MuseGlimmerConfig(SlidingConfig):
    num_key_value_heads: HeadCount = 2
    head_dim: HeadSize = 128
    hidden_activation: Literal["silu", "swish"] = "silu"
    max_position_embeddings: Positions = 131072
    rms_norm_eps: float = Field(1e-5, ge=1e-20, le=1)
    post_norm_eps: float = Field(1e-8, ge=1e-20, le=1)
    sliding_window: Positions = 2048
    attention_bias: Literal[False] = False
    qk_scale_factor: Factor = 3.87
    output_multiplier: Factor = 26**-0.5
    final_logit_softcapping: Factor = 20.0
    layer_rope_theta: list[float] | None = None

    def slides_by_default(self, layer: int) -> bool:
        return (self.num_hidden_layers - 1 - layer) % 4 != 0

    @model_validator(mode="after")
    def _only_windows_have_rope(self) -> "MuseGlimmerConfig":
        has_rope = self.layer_rope_theta or map(self.slides_by_default, range(self.num_hidden_layers))
        if list(map(bool, has_rope)) != list(map(bool, self.windows())):
            raise ValueError("`layer_rope_theta` should be 0 for the layers of full attention, and for no others")
        return self


class GatedAttention(SelfAttention):
    def __init__(self, settings: "MuseGlimmer", window: int | None) -> None:
        super().__init__(settings, window)
        self.q_norm = FixedNorm(self.head_size, settings.norm_epsilon, settings.query_gain)
        self.k_norm = FixedNorm(self.head_size, settings.norm_epsilon)

    def projections(self) -> dict[str, int]:
        return super().projections() | {"gate_proj": self.query_size}

    def forward(self, x: Tensor, step: Step, state: Iterator[Tensor]) -> Tensor:
        query, key, value, gate = self.qkv_proj.parts(x)
        return self.o_proj(self.attend(query, key, value, step, state) * gate.sigmoid())


class MuseGlimmer(TargetSettings):
    architectures: ClassVar[dict[str, str]] = {"muse_glimmer": "MuseGlimmerForConditionalGeneration"}
    config_class = MuseGlimmerConfig
    norm_offset = 1.0
    unused_prefixes = ("model.vision_",)

    query_gain: float
    later_norm_epsilon: float

    @classmethod
    def fields_from(cls, config: MuseGlimmerConfig) -> dict[str, Any]:
        return {
            "windows": config.windows(),
            "query_gain": config.qk_scale_factor,
            "later_norm_epsilon": config.post_norm_eps,
            "logit_multiplier": config.output_multiplier,
            "logit_cap": config.final_logit_softcapping,
        }

    def layer(self, index: int) -> nn.Module:
        return SandwichLayer(self, GatedAttention(self, self.window(index)), Mlp(self), self.later_norm_epsilon)

    def full_layers(self) -> StackSettings:
        return self.model_copy(update={"rope": self.rope | {"turning_share": 0}})

    def embedding_norm(self) -> nn.Module:
        return FixedNorm(self.hidden_size, self.norm_epsilon)

    def final_norm(self) -> nn.Module:
        return RMSNorm(self.hidden_size, self.norm_epsilon)  # the one norm whose weight has no offset
