"""Qwen3-Next and Qwen3-Coder-Next: the layers of Qwen3.5 with experts, with two projections stored by key head."""

from typing import ClassVar, Literal

from pydantic import Field
from torch import nn

from dflash_trt.models.layers.delta_net import DeltaNet
from dflash_trt.models.layers.linear import ByHead
from dflash_trt.models.settings import Width
from dflash_trt.models.targets.qwen3_5_moe import Qwen35Moe, Qwen35MoeConfig


class Qwen3NextConfig(Qwen35MoeConfig):
    ignored = ()

    num_experts_per_tok: int = Field(10, ge=1)
    moe_intermediate_size: Width = 512
    # No released model has other values.
    norm_topk_prob: Literal[True] = True
    decoder_sparse_step: Literal[1] = 1
    mlp_only_layers: list[int] = Field(default_factory=list, max_length=0)
    use_sliding_window: Literal[False] = False


class Qwen3Next(Qwen35Moe):
    architectures: ClassVar[dict[str, str]] = {"qwen3_next": "Qwen3NextForCausalLM"}
    config_class = Qwen3NextConfig
    tower_class = None

    def layer(self, index: int) -> nn.Module:
        layer = super().layer(index)
        if isinstance(mixer := layer.self_attn, DeltaNet):
            heads = self.recurrent_state.key_heads
            mixer.in_proj.stored_as = ByHead("in_proj_qkvz", heads, order=(0, 1, 2, 3))
            mixer.in_proj_gates.stored_as = ByHead("in_proj_ba", heads, order=(1, 0))
        return layer
