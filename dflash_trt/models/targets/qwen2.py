"""Qwen2 and Qwen2.5: biases on the query, key and value projections."""

from typing import Any, ClassVar

from dflash_trt.models.config import QwenConfig
from dflash_trt.models.targets.base import TargetSettings


class Qwen2Config(QwenConfig):
    ignored = ("mlp_bias",)

    attention_bias: Any = None  # Transformers never reads it


class Qwen2(TargetSettings):
    architectures: ClassVar[dict[str, str]] = {"qwen2": "Qwen2ForCausalLM"}
    config_class = Qwen2Config

    @classmethod
    def fields_from(cls, config: Qwen2Config) -> dict[str, Any]:
        return {"qkv_bias": True, "output_bias": False, "windows": config.target_windows()}
