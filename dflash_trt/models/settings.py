"""What targets and drafters have in common once their configs are resolved: a stack of decoder layers."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field
from torch import Tensor

from dflash_trt.base.validation import Record

MAX_LAYERS = 256
MAX_POSITIONS = 1 << 24  # positions are exact in float32 up to here

# Every size has a limit, so that an absurd file is refused before memory is taken.
VocabSize = Annotated[int, Field(ge=2, le=1 << 21)]
Width = Annotated[int, Field(ge=1, le=1 << 19)]
LayerCount = Annotated[int, Field(ge=1, le=MAX_LAYERS)]
HeadCount = Annotated[int, Field(ge=1, le=1024)]
HeadSize = Annotated[int, Field(ge=2, le=1024, multiple_of=2)]
Positions = Annotated[int, Field(ge=1, le=MAX_POSITIONS)]
Factor = Annotated[float, Field(ge=1e-6, le=1e6)]


class StackSettings(Record):
    norm_offset: ClassVar[float] = 0.0  # what a norm adds to its stored weight
    activation: ClassVar[Literal["silu", "gelu"]] = "silu"  # of the feed-forward block's gate

    vocab_size: VocabSize
    hidden_size: Width
    intermediate_size: Width
    layers: LayerCount
    heads: HeadCount
    kv_heads: HeadCount
    head_size: HeadSize
    norm_epsilon: float
    max_positions: Positions
    rope: dict[str, Any]  # with the keys of Transformers' `rope_parameters`
    qk_norm: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    attention_scale: float | None = None  # of the scores. None is one over the root of the head size
    embedding_scale: float = 1.0
    logit_multiplier: float = 1.0
    logit_cap: float | None = None
    ranks: int = Field(1, exclude=True)  # with more, the sizes above are those of one rank's shard

    def finished_logits(self, logits: Tensor) -> Tensor:
        """Scale and cap the head's logits. A target and its drafter share the head, and each does this its own way."""
        if self.logit_multiplier != 1:
            logits = logits * self.logit_multiplier
        return (logits / self.logit_cap).tanh() * self.logit_cap if self.logit_cap else logits

    @property
    def rope_axes(self) -> list[int]:
        """The axis that turns each pair of values, if a position has three."""
        return []

    @property
    def rows_read_together(self) -> int:
        """The most rows of a prompt that must be prefilled in one step."""
        return 0

    @property
    def rotary_size(self) -> int:
        """How many of a head's first values RoPE turns."""
        return int(self.head_size * self.rope.get("partial_rotary_factor", 1))
