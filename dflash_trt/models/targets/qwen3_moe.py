"""Qwen3 with a mixture of experts in place of its feed-forward blocks, as in Qwen3-Coder-30B-A3B."""

from typing import Any, ClassVar, Literal

from pydantic import Field
from torch import nn

from dflash_trt.models.config import ExpertsConfig, StackConfig
from dflash_trt.models.layers.attention import SelfAttention
from dflash_trt.models.layers.decoder import DecoderLayer
from dflash_trt.models.layers.experts import RoutedMlp
from dflash_trt.models.settings import HeadCount
from dflash_trt.models.targets.base import TargetSettings
from dflash_trt.ops.experts.sizes import ExpertSizes


class Qwen3MoeConfig(ExpertsConfig, StackConfig):
    ignored = ("max_window_layers", "sliding_window", "shared_expert_intermediate_size", "use_qk_norm")

    num_key_value_heads: HeadCount = 4
    use_sliding_window: Literal[False] = False
    norm_topk_prob: bool = False
    decoder_sparse_step: int = Field(1, ge=1)
    mlp_only_layers: list[int] = Field(default_factory=list)

    def dense_layers(self) -> tuple[int, ...]:
        layers = range(self.num_hidden_layers)
        return tuple(i for i in layers if i in self.mlp_only_layers or (i + 1) % self.decoder_sparse_step)


class Qwen3Moe(TargetSettings):
    architectures: ClassVar[dict[str, str]] = {"qwen3_moe": "Qwen3MoeForCausalLM"}
    config_class = Qwen3MoeConfig

    experts: ExpertSizes
    dense_layers: tuple[int, ...]
    shares_add_up: bool = True  # to 1, over the experts that a token has chosen

    @classmethod
    def fields_from(cls, config: Qwen3MoeConfig) -> dict[str, Any]:
        return {
            "qk_norm": True,
            "experts": config.expert_sizes(),
            "dense_layers": config.dense_layers(),
            "shares_add_up": config.norm_topk_prob,
        }

    def layer(self, index: int) -> nn.Module:
        if index in self.dense_layers:
            return super().layer(index)
        mlp = RoutedMlp(self.hidden_size, self.experts)
        mlp.shares_add_up = self.shares_add_up
        return DecoderLayer(self, SelfAttention(self, None), mlp)
