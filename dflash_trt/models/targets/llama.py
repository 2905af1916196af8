"""Llama, and the many models that borrow its class."""

from typing import Any

from dflash_trt.models.config import StackConfig
from dflash_trt.models.settings import Positions
from dflash_trt.models.targets.base import TargetSettings


class LlamaConfig(StackConfig):
    ignored = ("sliding_window", "use_sliding_window", "max_window_layers")

    max_position_embeddings: Positions = 2048
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False


class Llama(TargetSettings):
    architecture = "LlamaForCausalLM"
    config_class = LlamaConfig

    @classmethod
    def fields_from(cls, config: LlamaConfig) -> dict[str, Any]:
        return {
            "qkv_bias": config.attention_bias,
            "output_bias": config.attention_bias,
            "mlp_bias": config.mlp_bias,
            "tied": config.tie_word_embeddings,
        }
