"""IBM's Granite 3 with experts. Constant factors scale its embeddings, scores, branches and logits."""

from typing import Any, ClassVar

from pydantic import Field
from torch import Tensor, nn

from dflash_trt.models.config import ExpertsConfig, StackConfig
from dflash_trt.models.layers.attention import SelfAttention
from dflash_trt.models.layers.decoder import DecoderLayer
from dflash_trt.models.layers.experts import RoutedMlp
from dflash_trt.models.settings import Factor, Positions, Width
from dflash_trt.models.targets.base import TargetSettings
from dflash_trt.ops.experts.sizes import ExpertSizes


class GraniteMoeConfig(ExpertsConfig, StackConfig):
    max_position_embeddings: Positions = 2048
    num_experts_per_tok: int = Field(2, ge=1)
    moe_intermediate_size: Width = Field(validation_alias="intermediate_size")
    embedding_multiplier: Factor = 1.0
    attention_multiplier: Factor = 1.0
    residual_multiplier: Factor = 1.0
    logits_scaling: Factor = 1.0


class DampedLayer(DecoderLayer):
    def __init__(self, settings: "GraniteMoe") -> None:
        super().__init__(settings, SelfAttention(settings, None), RoutedMlp(settings.hidden_size, settings.experts))
        self.damping = settings.residual_multiplier

    def finish(self, hidden: Tensor, attended: Tensor) -> Tensor:
        hidden = hidden + attended * self.damping
        return hidden + self.summed(self.mlp(self.post_attention_layernorm(hidden))) * self.damping


class GraniteMoe(TargetSettings):
    architectures: ClassVar[dict[str, str]] = {"granitemoe": "GraniteMoeForCausalLM"}
    config_class = GraniteMoeConfig
    renamed: ClassVar[dict[str, str]] = {
        "input_linear.weight": "experts.gate_up_proj",
        "output_linear.weight": "experts.down_proj",
        "router.layer.": "router.",
    }

    experts: ExpertSizes
    residual_multiplier: float

    @classmethod
    def fields_from(cls, config: GraniteMoeConfig) -> dict[str, Any]:
        return {
            "experts": config.expert_sizes(),
            "intermediate_size": config.num_experts_per_tok * config.intermediate_size,  # what one token goes through
            "embedding_scale": config.embedding_multiplier,
            "attention_scale": config.attention_multiplier,
            "residual_multiplier": config.residual_multiplier,
            "logit_multiplier": 1 / config.logits_scaling,
        }

    def layer(self, index: int) -> nn.Module:
        return DampedLayer(self)

    def stored_name(self, name: str) -> str:
        return super().stored_name(name.replace(".mlp.gate.", ".mlp.router.").replace(".mlp.", ".block_sparse_moe."))
