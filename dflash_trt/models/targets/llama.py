"""Llama, and the many models that borrow its class."""

from typing import Any, ClassVar

from dflash_trt.models.config import StackConfig
from dflash_trt.models.settings import Positions
from dflash_trt.models.targets.base import TargetSettings


class LlamaConfig(StackConfig):
    ignored: ClassVar[tuple[str, ...]] = ("sliding_window", "use_sliding_window", "max_window_layers")

    max_position_embeddings: Positions = 2048
    mlp_bias: bool = False


class Llama(TargetSettings):
    architectures: ClassVar[dict[str, str]] = {"llama": "LlamaForCausalLM"}
    config_class: ClassVar[type[StackConfig]] = LlamaConfig

    @classmethod
    def fields_from(cls, config: LlamaConfig) -> dict[str, Any]:
        return {"mlp_bias": config.mlp_bias}
