"""Qwen3.5, 3.6 and 3.8: mostly Gated DeltaNet layers, with gated attention between them and norms of 1 + w."""

from collections.abc import Iterator
from typing import Any, ClassVar, Literal

from pydantic import Field, model_validator
from torch import Tensor, nn

from dflash_trt.models.config import MixedConfig, RopeConfig, StackConfig
from dflash_trt.models.layers.attention import SelfAttention, Step
from dflash_trt.models.layers.decoder import DecoderLayer
from dflash_trt.models.layers.delta_net import DeltaNet
from dflash_trt.models.layers.mlp import Gate, Mlp
from dflash_trt.models.settings import HeadCount, HeadSize, StackSettings
from dflash_trt.models.shards import Divider
from dflash_trt.models.state import Recurrent
from dflash_trt.models.targets.base import TargetSettings
from dflash_trt.models.targets.qwen3_5_tower import QwenTower
from dflash_trt.models.tower import TowerSettings
from dflash_trt.ops.attention.layout import Layout
from dflash_trt.ops.gate.gate import GateSpec


class MultimodalRopeConfig(RopeConfig):
    """RoPE whose sections give time, height and width their own frequencies. For text all three are the position."""

    partial_rotary_factor: float = Field(0.25, gt=0, le=1)
    mrope_section: list[int] | None = Field(None, exclude=True)
    mrope_interleaved: bool = Field(True, exclude=True)


class Qwen35Config(MixedConfig):
    num_key_value_heads: HeadCount = 4
    head_dim: HeadSize = 256
    attn_output_gate: Literal[True] = True
    output_gate_type: Literal["silu", "swish"] = "silu"
    partial_rotary_factor: float = Field(0.25, gt=0, le=1)
    rope_scaling: MultimodalRopeConfig | None = None
    rope_parameters: MultimodalRopeConfig = MultimodalRopeConfig.model_validate({})
    layer_types: list[Literal["full_attention", "linear_attention"]] | None = None
    full_attention_interval: int = Field(4, ge=1)
    linear_conv_kernel_dim: int = Field(4, ge=2, le=17)
    linear_key_head_dim: HeadSize = 128
    linear_value_head_dim: HeadSize = 128
    linear_num_key_heads: HeadCount = 16
    linear_num_value_heads: HeadCount = 32

    @model_validator(mode="after")
    def _sizes_agree(self) -> "Qwen35Config":
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("`linear_num_key_heads` should divide `linear_num_value_heads`")
        if (turned := int(self.head_dim * self.rotary_share())) < 2 or turned % 2:
            raise ValueError("`partial_rotary_factor` should turn an even number of each head's values")
        return self

    def recurrent_layers(self) -> tuple[int, ...]:
        if self.layer_types is not None:
            return tuple(index for index, kind in enumerate(self.layer_types) if kind == "linear_attention")
        return tuple(index for index in range(self.num_hidden_layers) if (index + 1) % self.full_attention_interval)


class GatedAttention(SelfAttention):
    """Attention whose `q_proj` gives each head's query and then a gate, which scales that head's output."""

    def __init__(self, settings: StackSettings, window: int | None) -> None:
        super().__init__(settings, window)
        self.gated = Gate(GateSpec("sigmoid"))

    def projections(self) -> dict[str, int]:
        return super().projections() | {"q_proj": 2 * self.query_size}

    def forward(self, x: Tensor, step: Step, state: Iterator[Tensor], layout: Layout | None = None) -> Tensor:
        paired, key, value = self.qkv_proj.parts(x)
        by_head = paired.unflatten(2, (self.query_size // self.head_size, 2 * self.head_size))
        query, gate = by_head.split([self.head_size] * 2, dim=-1)
        attended = self.by_head(self.attend(query.flatten(2), key, value, step, state, layout))
        return self.o_proj(self.gated(gate, attended).flatten(2))


class Qwen35(TargetSettings):
    """The text model, saved by itself or within a multimodal checkpoint as released."""

    architectures: ClassVar[dict[str, str]] = {
        "qwen3_5": "Qwen3_5ForConditionalGeneration",
        "qwen3_5_text": "Qwen3_5ForCausalLM",
    }
    config_class: ClassVar[type[StackConfig]] = Qwen35Config
    norm_offset = 1.0
    unused_prefixes = ("model.visual.", "mtp.")
    renamed: ClassVar[dict[str, str]] = {
        "model.language_model.visual.": "model.visual.",
        "model.mtp.": "mtp.",
    }  # as some tools save them
    tower_class: ClassVar[type[TowerSettings] | None] = QwenTower

    tower: QwenTower | None = None
    rope_sections: tuple[int, int, int] = (11, 11, 10)  # how many pairs of values time, height and width each turn
    recurrent_layers: tuple[int, ...]
    recurrent_state: Recurrent

    @classmethod
    def fields_from(cls, config: Qwen35Config) -> dict[str, Any]:
        stated = [rope.mrope_section for rope in (config.rope_scaling, config.rope_parameters) if rope]
        return {
            "qk_norm": True,
            "rope_sections": next(filter(None, stated), (11, 11, 10)),
            "recurrent_layers": config.recurrent_layers(),
            "recurrent_state": Recurrent(
                key_heads=config.linear_num_key_heads,
                key_size=config.linear_key_head_dim,
                value_heads=config.linear_num_value_heads,
                value_size=config.linear_value_head_dim,
                tail_rows=config.linear_conv_kernel_dim - 1,
            ),
        }

    @property
    def rope_axes(self) -> list[int]:
        """The axes take turns, and time has what the other two leave."""
        pairs = range(self.rotary_size // 2) if self.tower else ()
        return [pair % 3 if pair < 3 * self.rope_sections[pair % 3] else 0 for pair in pairs]

    def layer(self, index: int) -> nn.Module:
        mixer = (
            DeltaNet(self, self.recurrent_state)
            if index in self.recurrent_layers
            else GatedAttention(self, self.window(index))
        )
        return DecoderLayer(self, mixer, self.feed_forward())

    def feed_forward(self) -> nn.Module:
        return Mlp(self)

    def divided(self, by: Divider) -> dict[str, Any]:
        state = self.recurrent_state
        heads = {"key_heads": by.evenly(state.key_heads, "key heads of a recurrent layer")}
        heads["value_heads"] = state.value_heads // by.ranks
        return super().divided(by) | {"recurrent_state": state.model_copy(update=heads)}

    def stored_name(self, name: str) -> str:
        if name.startswith("layers.") and int(name.split(".")[1]) in self.recurrent_layers:
            name = name.replace(".self_attn.", ".linear_attn.")
        return super().stored_name(name)
