"""Qwen2 and Qwen2.5: biases on the query, key and value projections."""

from typing import Any

from dflash_trt.models.config import QwenConfig
from dflash_trt.models.targets.base import TargetSettings


class Qwen2Config(QwenConfig):
    ignored = ("attention_bias", "mlp_bias")

    tie_word_embeddings: bool = False


class Qwen2(TargetSettings):
    architecture = "Qwen2ForCausalLM"
    config_class = Qwen2Config

    @classmethod
    def fields_from(cls, config: Qwen2Config) -> dict[str, Any]:
        return {"qkv_bias": True, "tied": config.tie_word_embeddings, "windows": config.target_windows()}
