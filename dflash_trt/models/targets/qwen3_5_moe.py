"""The Qwen3.5 and 3.6 hybrids with experts, such as 35B-A3B. Every token also goes through one shared expert."""

from typing import Any, ClassVar

from torch import Tensor, nn

from dflash_trt.models.config import ExpertsConfig, StackConfig
from dflash_trt.models.layers.experts import RoutedMlp
from dflash_trt.models.layers.linear import ExactLinear
from dflash_trt.models.layers.mlp import Mlp
from dflash_trt.models.settings import HeadCount, Width
from dflash_trt.models.shares import Divider
from dflash_trt.models.targets.qwen3_5 import Qwen35, Qwen35Config
from dflash_trt.ops.experts.sizes import ExpertSizes


class Qwen35MoeConfig(ExpertsConfig, Qwen35Config):
    ignored: ClassVar[tuple[str, ...]] = ("norm_topk_prob",)

    intermediate_size: Width = 1  # it has no dense block
    num_key_value_heads: HeadCount = 2
    shared_expert_intermediate_size: Width = 512


class WithSharedExpert(RoutedMlp):
    def __init__(self, settings: "Qwen35Moe") -> None:
        super().__init__(settings.hidden_size, settings.experts)
        self.shared_expert = Mlp(settings, settings.shared_width)
        self.shared_expert_gate = ExactLinear(settings.hidden_size, 1)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) + self.shared_expert_gate(x).sigmoid().to(x.dtype) * self.shared_expert(x)


class Qwen35Moe(Qwen35):
    architecture = "Qwen3_5MoeForConditionalGeneration"
    config_class: ClassVar[type[StackConfig]] = Qwen35MoeConfig

    experts: ExpertSizes
    shared_width: Width

    @classmethod
    def fields_from(cls, config: Any) -> dict[str, Any]:
        experts, shared = config.expert_sizes(), config.shared_expert_intermediate_size
        one_token = experts.chosen * experts.width + shared  # which sizes the scratch space, and a new drafter
        return super().fields_from(config) | {
            "experts": experts,
            "shared_width": shared,
            "intermediate_size": one_token,
        }

    def feed_forward(self) -> nn.Module:
        return WithSharedExpert(self)

    def divided(self, by: Divider) -> dict[str, Any]:
        return {"shared_width": by.evenly(self.shared_width, "channels of the shared expert")} | super().divided(by)


class Qwen35MoeText(Qwen35Moe):
    """The text model saved by itself."""

    architecture = "Qwen3_5MoeForCausalLM"
