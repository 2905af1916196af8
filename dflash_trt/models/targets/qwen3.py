"""Dense Qwen3: a norm on each head's query and key."""

from typing import Any, ClassVar

from dflash_trt.models.config import QwenConfig
from dflash_trt.models.settings import HeadSize
from dflash_trt.models.targets.base import TargetSettings


class Qwen3Config(QwenConfig):
    ignored = ("mlp_bias",)

    head_dim: HeadSize = 128


class Qwen3(TargetSettings):
    architectures: ClassVar[dict[str, str]] = {"qwen3": "Qwen3ForCausalLM"}
    config_class = Qwen3Config

    @classmethod
    def fields_from(cls, config: Qwen3Config) -> dict[str, Any]:
        return {"qk_norm": True, "windows": config.target_windows()}
