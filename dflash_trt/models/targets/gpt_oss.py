"""gpt-oss: experts with biases and a clamped gate, and attention with sinks, over a window in every second layer."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from dflash_trt.models.config import ExpertsConfig, SlidingConfig
from dflash_trt.models.layers.attention import SelfAttention
from dflash_trt.models.layers.decoder import DecoderLayer
from dflash_trt.models.layers.experts import RoutedMlp
from dflash_trt.models.layers.rope import Rotation
from dflash_trt.models.layers.weighted import InFloat32
from dflash_trt.models.settings import Factor, HeadCount, HeadSize, Positions, StackSettings, Width
from dflash_trt.models.targets.base import TargetSettings
from dflash_trt.ops.attention.attention import Rows
from dflash_trt.ops.experts.sizes import ExpertSizes

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class GptOssConfig(ExpertsConfig, SlidingConfig):
    ignored = ("experts_per_token",)

    num_key_value_heads: HeadCount = 8
    head_dim: HeadSize = 64
    max_position_embeddings: Positions = 131072
    rms_norm_eps: float = Field(1e-5, ge=1e-20, le=1)
    sliding_window: Positions = 128
    attention_bias: bool = True
    num_experts_per_tok: int = Field(4, ge=1)
    moe_intermediate_size: Width = Field(validation_alias="intermediate_size")
    swiglu_alpha: Factor = 1.702
    swiglu_limit: Factor = 7.0

    @model_validator(mode="before")
    @classmethod
    def _with_its_own_rope(cls, values: Any) -> Any:
        rope = values.get("rope_parameters") or ({} if values.get("rope_scaling") else _YARN)
        return values | {"rope_parameters": {"rope_theta": 150000.0} | rope if isinstance(rope, dict) else rope}

    def slides_by_default(self, layer: int) -> bool:
        return layer % 2 == 0


class SinkAttention(SelfAttention, InFloat32):
    """Attention in which each head has a score for no key, which takes its share of the softmax and adds nothing."""

    has_sinks = True

    def __init__(self, settings: StackSettings, window: int | None) -> None:
        super().__init__(settings, window)
        self.sinks = nn.Parameter(torch.zeros(settings.heads))

    def queries(self, projected: Tensor, rotation: Rotation) -> Rows:
        return replace(super().queries(projected, rotation), sinks=self.sinks)


class GptOss(TargetSettings):
    architectures: ClassVar[dict[str, str]] = {"gpt_oss": "GptOssForCausalLM"}
    config_class = GptOssConfig
    stores_experts_transposed = True

    experts: ExpertSizes

    @classmethod
    def fields_from(cls, config: GptOssConfig) -> dict[str, Any]:
        gate = {"activation": "clamped", "alpha": config.swiglu_alpha, "limit": config.swiglu_limit}
        return {
            "windows": config.windows(),
            "experts": config.expert_sizes().model_copy(update=gate),
            "intermediate_size": config.num_experts_per_tok * config.intermediate_size,  # what one token goes through
        }

    def layer(self, index: int) -> nn.Module:
        mlp = RoutedMlp(self.hidden_size, self.experts, biased=True, interleaved=True)
        return DecoderLayer(self, SinkAttention(self, self.window(index)), mlp)

    def stored_name(self, name: str) -> str:
        return super().stored_name(name.replace(".mlp.gate.", ".mlp.router."))
