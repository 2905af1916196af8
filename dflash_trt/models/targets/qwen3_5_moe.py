"""The Qwen3.5 and 3.6 hybrids with experts, such as 35B-A3B. Every token also goes through one shared expert."""

from typing import Any, ClassVar

from torch import Tensor, nn

from dflash_trt.models.config import ExpertsConfig, StackConfig
from dflash_trt.models.layers.experts import RoutedMlp
from dflash_trt.models.layers.linear import ExactLinear
from dflash_trt.models.layers.mlp import Mlp
from dflash_trt.models.settings import HeadCount, Width
from dflash_trt.models.shards import Divider
from dflash_trt.models.targets.qwen3_5 import Qwen35, Qwen35Config
from dflash_trt.ops.experts.mixing import Addends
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

    def shared(self, x: Tensor) -> Addends:
        return Addends(self.shared_expert(x).flatten(0, 1), x.flatten(0, 1), self.shared_expert_gate.weight)


class Qwen35Moe(Qwen35):
    architectures: ClassVar[dict[str, str]] = {
        "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration",
        "qwen3_5_moe_text": "Qwen3_5MoeForCausalLM",
    }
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
