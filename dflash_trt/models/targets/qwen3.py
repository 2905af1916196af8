"""Dense Qwen3: a norm on each head's query and key."""

from typing import Any

from dflash_trt.models.config import QwenConfig
from dflash_trt.models.settings import HeadSize
from dflash_trt.models.targets.base import TargetSettings


class Qwen3Config(QwenConfig):
    ignored = ("mlp_bias",)

    head_dim: HeadSize = 128
    attention_bias: bool = False
    tie_word_embeddings: bool = False


class Qwen3(TargetSettings):
    architecture = "Qwen3ForCausalLM"
    config_class = Qwen3Config

    @classmethod
    def fields_from(cls, config: Qwen3Config) -> dict[str, Any]:
        return {
            "qk_norm": True,
            "qkv_bias": config.attention_bias,
            "output_bias": config.attention_bias,
            "tied": config.tie_word_embeddings,
            "windows": config.target_windows(),
        }
