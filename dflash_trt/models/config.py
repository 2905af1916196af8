"""The fields of config.json that every family and drafter shares, with the defaults of Transformers."""

import re
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

from pydantic import AliasChoices, ConfigDict, Field, model_validator

from dflash_trt.base.validation import Foreign
from dflash_trt.models import settings
from dflash_trt.models.settings import MAX_POSITIONS, Factor, Positions
from dflash_trt.ops.experts.sizes import ExpertSizes

FULL, SLIDING = "full_attention", "sliding_attention"

# Configs collect notes from every tool that saved them. Only names like these can change the computation.
_SOUNDS_LIKE_MATHS = re.compile(
    "rope|rotary|attention|attn|norm|scal(e|ing)|multiplier|window|softcap|bias|expert|_head|head_|clip_|conv_"
)
_HARMLESS = re.compile("attention_dropout|output_attentions|_?attn_implementation(_autoset)?")
# Trainers leave their own settings in a drafter's config.
TRAINING_NOTES = re.compile(
    r"(.*_)?(loss|train|training|anchors|dpace|distillation|teacher|warmup|ramp|dropout|gradient|optimizer|epochs|lr|ce"
    r"|learning_rate|weight_decay|prefix_weight|lambda_base|report_acc|torch_compile|attention_backend|offline)(_.*)?"
)

# For each type of RoPE, the numbers that it needs and those that it may have.
ROPE_FIELDS = {
    "default": ((), ()),
    "linear": (("factor",), ()),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"), ()),
    "yarn": (
        ("factor",),
        ("original_max_position_embeddings", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"),
    ),
}


def may_change_the_maths(values: dict[str, Any]) -> list[str]:
    suspects = [name for name, value in values.items() if value and _SOUNDS_LIKE_MATHS.search(name)]
    return [name for name in suspects if not (_HARMLESS.fullmatch(name) or TRAINING_NOTES.fullmatch(name))]


def not_understood(name: str) -> str:
    return (
        f"`{name:.60}` may change the computation and is not supported. "
        "Use a checkpoint without it, or remove it if it is only a note"
    )


class RopeConfig(Foreign):
    model_config = ConfigDict(extra="forbid")

    rope_type: Literal["default", "linear", "llama3", "yarn"] = Field(
        "default", validation_alias=AliasChoices("rope_type", "type")
    )
    type: Any = None  # older configs have both spellings
    rope_theta: float | None = Field(None, ge=2, le=1e12)
    partial_rotary_factor: float = Field(1, ge=1, le=1)
    truncate: bool = True
    original_max_position_embeddings: Positions | None = None
    factor: Factor | None = None
    low_freq_factor: Factor | None = None
    high_freq_factor: Factor | None = None
    attention_factor: Factor | None = None
    beta_fast: Factor | None = None
    beta_slow: Factor | None = None
    mscale: Factor | None = None
    mscale_all_dim: Factor | None = None

    def numbers(self) -> dict[str, float]:
        general = {"rope_type", "type", "rope_theta", "partial_rotary_factor", "truncate"}
        return self.model_dump(exclude=general, exclude_none=True)

    @model_validator(mode="after")
    def _numbers_suit_the_type(self) -> "RopeConfig":
        needed, optional = ROPE_FIELDS[self.rope_type]
        numbers = self.numbers()
        if missing := set(needed) - numbers.keys():
            raise ValueError(f"It should have `{min(missing)}`")
        if unknown := numbers.keys() - {*needed, *optional}:
            raise ValueError(not_understood(min(unknown)))
        if self.rope_type == "llama3" and numbers["high_freq_factor"] <= numbers["low_freq_factor"]:
            raise ValueError("`high_freq_factor` should be above `low_freq_factor`")
        return self


class StackConfig(Foreign):
    """The config of a stack of layers. Each family adds its own fields, and restates those whose defaults differ."""

    ignored: ClassVar[tuple[str, ...]] = ()  # fields that Transformers' class of the family never reads
    refuses_unknown_fields: ClassVar[bool] = True  # if their names sound as if they changed the computation

    vocab_size: settings.VocabSize
    hidden_size: settings.Width
    intermediate_size: settings.Width
    num_hidden_layers: settings.LayerCount
    num_attention_heads: settings.HeadCount
    num_key_value_heads: settings.HeadCount | None = None
    head_dim: settings.HeadSize | None = None
    attention_bias: bool = False
    tie_word_embeddings: bool = False
    hidden_act: Literal["silu", "swish"] = "silu"
    rms_norm_eps: float = Field(1e-6, ge=1e-20, le=1)
    max_position_embeddings: int = Field(32768, ge=2, le=MAX_POSITIONS)
    partial_rotary_factor: float = Field(1, ge=1, le=1)
    rope_theta: float | None = Field(None, ge=2, le=1e12)
    rope_scaling: RopeConfig | None = None
    rope_parameters: RopeConfig = RopeConfig.model_validate({})

    @model_validator(mode="after")
    def _is_understood(self) -> "StackConfig":
        unknown = set(may_change_the_maths(self.model_extra or {})) - set(self.ignored)
        if unknown and self.refuses_unknown_fields:
            raise ValueError(not_understood(min(unknown)))
        if self.num_attention_heads % (self.num_key_value_heads or 1):
            raise ValueError(f"`num_key_value_heads` should divide the {self.num_attention_heads} attention heads")
        return self

    def stack_fields(self) -> dict[str, Any]:
        """Give the fields of StackSettings that are read the same way in every family."""
        rope, positions = self._rope(), self.max_position_embeddings
        if rope["rope_type"] == "yarn":  # model cards add YaRN without raising the number of positions
            stretched = int(rope["original_max_position_embeddings"] * rope["factor"])
            positions = min(max(positions, stretched), MAX_POSITIONS)
        return {
            "vocab_size": self.vocab_size,
            "hidden_size": self.hidden_size,
            "intermediate_size": self.intermediate_size,
            "layers": self.num_hidden_layers,
            "heads": self.num_attention_heads,
            "kv_heads": self.num_key_value_heads or self.num_attention_heads,
            "head_size": self.head_dim or self.hidden_size // self.num_attention_heads,
            "norm_epsilon": self.rms_norm_eps,
            "max_positions": positions,
            "rope": rope,
            "qkv_bias": self.attention_bias,
            "output_bias": self.attention_bias,
        }

    def rotary_share(self) -> float:
        """Give the part of each head that RoPE turns, which a config can state in three places."""
        stated = [
            rope
            for rope in (self.rope_scaling, self.rope_parameters)
            if rope and "partial_rotary_factor" in rope.model_fields_set
        ]
        return (stated[0] if stated else self).partial_rotary_factor

    def _rope(self) -> dict[str, Any]:
        has_scaling = self.rope_scaling is not None and self.rope_scaling.model_fields_set
        given = self.rope_scaling if self.rope_scaling and has_scaling else self.rope_parameters
        # A model card's `rope_scaling` may have been added to a config that keeps the base in `rope_parameters`.
        base = given.rope_theta or self.rope_theta or self.rope_parameters.rope_theta or 10000
        rope: dict[str, Any] = {"rope_type": given.rope_type, "rope_theta": float(base)}
        if given.rope_type == "yarn":
            rope |= {"original_max_position_embeddings": self.max_position_embeddings, "truncate": given.truncate}
        if self.rotary_share() < 1:
            rope["partial_rotary_factor"] = self.rotary_share()
        return dict(sorted((rope | given.numbers()).items()))


class MixedConfig(StackConfig):
    """The config of a family with several types of layer. Each subclass says which types it knows."""

    layer_types: Sequence[str] | None = None

    @model_validator(mode="after")
    def _describes_every_layer(self) -> "MixedConfig":
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError(f"`layer_types` should have an entry for each of the {self.num_hidden_layers} layers")
        return self


class SlidingConfig(MixedConfig):
    """The config of a family in which some layers may see only a window."""

    sliding_window: Positions
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    @abstractmethod
    def slides_by_default(self, layer: int) -> bool: ...

    def sliding_layers(self) -> list[bool]:
        if self.layer_types is not None:
            return [kind == SLIDING for kind in self.layer_types]
        return [self.slides_by_default(layer) for layer in range(self.num_hidden_layers)]

    def windows(self) -> tuple[int | None, ...]:
        """Give how many positions each layer sees, its own included. None is all of them."""
        return tuple(self.sliding_window if slides else None for slides in self.sliding_layers())


class QwenConfig(SlidingConfig):
    """What Qwen2, Qwen3 and the drafters, which are made of Qwen3's layers, have in common."""

    num_key_value_heads: settings.HeadCount = 32
    use_sliding_window: bool = False
    sliding_window: int = Field(4096, ge=0, le=MAX_POSITIONS)
    max_window_layers: int = Field(28, ge=0)

    @model_validator(mode="after")
    def _has_no_empty_window(self) -> "QwenConfig":
        if 0 in self.windows():
            raise ValueError("`sliding_window` should be at least 1")
        return self

    def slides_by_default(self, layer: int) -> bool:
        return self.use_sliding_window and layer >= self.max_window_layers

    def windows(self) -> tuple[int | None, ...]:
        # A window that is stated for a layer that is said to slide is more specific than the switch.
        is_stated = "sliding_window" in self.model_fields_set or "use_sliding_window" not in self.model_fields_set
        return super().windows() if self.use_sliding_window or is_stated else (None,) * self.num_hidden_layers

    def target_windows(self) -> tuple[int | None, ...]:
        return self.windows() if any(self.windows()) else ()


class ExpertsConfig(Foreign):
    """What most mixtures of experts have in common."""

    num_experts: int = Field(ge=1, le=4096, validation_alias=AliasChoices("num_experts", "num_local_experts"))
    num_local_experts: Any = None  # a config may have both spellings
    num_experts_per_tok: int = Field(8, ge=1)
    moe_intermediate_size: settings.Width

    @model_validator(mode="after")
    def _has_enough_experts(self) -> "ExpertsConfig":
        if self.num_experts_per_tok > self.num_experts:
            raise ValueError(f"`num_experts_per_tok` should be at most the {self.num_experts} experts")
        return self

    def expert_sizes(self) -> ExpertSizes:
        return ExpertSizes(count=self.num_experts, chosen=self.num_experts_per_tok, width=self.moe_intermediate_size)
