"""The resolved settings of a target and a drafter, whatever the spelling of their configs."""

from dataclasses import dataclass
from typing import Any

from dflash_trt.errors import DFlashError
from dflash_trt.fields import Fields

MAX_BLOCK_SIZE = 32
MAX_LAYERS = 256
MAX_POSITIONS = 1 << 24  # positions are exact in float32 up to here
# The largest value of each size, so that an absurd file is refused before memory is taken.
MAX_SIZES = {
    "vocab_size": 1 << 21,
    "hidden_size": 1 << 16,
    "intermediate_size": 1 << 19,
    "layers": MAX_LAYERS,
    "heads": 1024,
    "kv_heads": 1024,
    "head_size": 1024,
    "max_positions": MAX_POSITIONS,
}
DTYPES = ("float32", "float16", "bfloat16")


@dataclass(frozen=True)
class StackSettings:
    """A stack of decoder layers. `rope` has the keys of Transformers' `rope_parameters`."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    norm_epsilon: float
    max_positions: int
    rope: dict[str, Any]
    qk_norm: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool

    @property
    def cache_values_per_token(self) -> int:
        return self.layers * 2 * self.kv_heads * self.head_size


@dataclass(frozen=True)
class TargetSettings(StackSettings):
    family: str
    tied: bool


@dataclass(frozen=True)
class LayerMask:
    """Which keys a drafter layer's query sees. A window of None is unlimited."""

    causal: bool
    window: int | None


@dataclass(frozen=True)
class DFlash2Settings:
    kernel_size: int
    group_size: int
    selector_rank: int
    selector_top_k: int


@dataclass(frozen=True)
class DrafterSettings(StackSettings):
    block_size: int
    mask_token_id: int
    taps: tuple[int, ...]
    masks: tuple[LayerMask, ...]
    target_layers: int | None = None
    embedding_scale: float = 1.0
    logit_multiplier: float = 1.0
    logit_cap: float | None = None
    interleaved_rope: bool = False
    drafts_from_anchor: bool = False
    # Set in the `speculators` layout only, whose checkpoints may hold a head of this many tokens.
    head_vocab_size: int | None = None
    dflash2: DFlash2Settings | None = None

    @property
    def depth(self) -> int:
        """How many tokens one pass drafts."""
        return self.block_size if self.drafts_from_anchor else self.block_size - 1

    @property
    def tap_width(self) -> int:
        return len(self.taps) * self.hidden_size


def check_bounds(settings: StackSettings, source: object) -> None:
    """For settings read back from a manifest, which did not come through a config's checks."""
    fields = Fields(vars(settings), source)
    for name, largest in MAX_SIZES.items():
        fields.integer(name, 1, largest)
    if isinstance(settings, DrafterSettings):
        fields.integer("block_size", 2, MAX_BLOCK_SIZE)
        fields.integer("mask_token_id", 0, settings.vocab_size - 1)
        Fields({"taps": list(settings.taps)}, source).integers("taps", 0, MAX_LAYERS)
        if len(settings.masks) != settings.layers:
            raise fields.error("masks", "a list with an entry for each layer")


def check_pair(target: TargetSettings, drafter: DrafterSettings) -> None:
    """Refuse a drafter that cannot have been trained for this target."""
    facts = {
        "hidden size": (drafter.hidden_size, target.hidden_size),
        "vocabulary size": (drafter.vocab_size, target.vocab_size),
        "number of target layers": (drafter.target_layers or target.layers, target.layers),
    }
    faults = [
        f"its {name} is {ours}, the target's {theirs}" for name, (ours, theirs) in facts.items() if ours != theirs
    ]
    if max(drafter.taps) >= target.layers:
        faults.append(f"it taps layer {max(drafter.taps)} of {target.layers}, counted from 0")
    if faults:
        raise DFlashError(
            f"The drafter was not trained for this target: {'; '.join(faults)}. "
            "Use the target that its model card names, or train a drafter with `dflash-trt train`."
        )
