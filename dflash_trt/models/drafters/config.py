"""The config that all drafters share, in the spelling of DFlash's authors with `dflash_config` moved to the top."""

from typing import Annotated, Any

from pydantic import Field, model_validator

from dflash_trt.models.config import QwenConfig
from dflash_trt.models.settings import MAX_LAYERS, Factor, HeadSize, LayerCount, Positions
from dflash_trt.ops.rows import DECODE_ROWS

BlockSize = Annotated[int, Field(ge=2, le=DECODE_ROWS)]
Tap = Annotated[int, Field(ge=0, lt=MAX_LAYERS)]


def default_taps(count: int, target_layers: int) -> tuple[int, ...]:
    """Choose taps as the authors do: evenly spread from layer 1 to the third from last."""
    if count == 1:
        return (target_layers // 2,)
    return tuple(max(0, round(1 + k * (target_layers - 4) / (count - 1))) for k in range(count))


class DrafterConfig(QwenConfig):
    head_dim: HeadSize = 128
    block_size: BlockSize = 16
    mask_token_id: int = Field(ge=0)
    target_layer_ids: list[Tap] | None = Field(None, min_length=1, max_length=MAX_LAYERS)
    num_target_layers: LayerCount | None = None
    input_embedding_scale: Factor = 1.0
    output_multiplier: Factor = 1.0
    final_logit_softcapping: float = Field(0, ge=0, le=1e6)
    is_causal: bool | None = None
    causal: bool | None = None
    trained_with_thinking: bool | None = None
    trained_length: Positions | None = None
    is_neox_style: bool = True
    projector_type: str = Field("dflash", pattern="^dflash$")  # each kind has its own
    # ModelOpt's names for a window on every layer, which is not causal unless the config says so.
    use_swa: bool = False
    swa_window_size: Positions | None = None
    # Two names for drafting from the anchor's row too.
    sample_from_anchor: bool | None = None
    shift_label: bool | None = None

    @model_validator(mode="after")
    def _is_consistent(self) -> "DrafterConfig":
        if self.mask_token_id >= self.vocab_size:
            raise ValueError(f"`mask_token_id` should be below the vocabulary's size, {self.vocab_size}")
        if not self.target_layer_ids and not self.num_target_layers:
            raise ValueError("`target_layer_ids` and `num_target_layers` are both missing. Add one")
        if {self.causal, self.is_causal} == {True, False}:
            raise ValueError("`causal` should be the same as `is_causal`")
        if {self.sample_from_anchor, self.shift_label} == {True, False}:
            raise ValueError("`sample_from_anchor` should be the same as `shift_label`")
        return self

    def windows(self) -> tuple[int | None, ...]:
        if not self.use_swa:
            return super().windows()
        window, sliding = self.swa_window_size or self.sliding_window, self.sliding_layers()
        return tuple(window if slides or not any(sliding) else None for slides in sliding)

    def defaults_taken(self) -> dict[str, float]:
        """Give the fields that shape the drafts, are not stated, and cannot be seen from the tensors."""
        bases = (self.rope_theta, self.rope_parameters.rope_theta, self.rope_scaling and self.rope_scaling.rope_theta)
        shaping = ["block_size", *["sliding_window"] * (any(self.windows()) and not self.swa_window_size)]
        taken = {name: getattr(self, name) for name in shaping if name not in self.model_fields_set}
        return taken if any(bases) else taken | {"rope_theta": self._rope()["rope_theta"]}

    def drafts_from_anchor(self) -> bool:
        return bool(self.sample_from_anchor or self.shift_label)

    def drafter_fields(self) -> dict[str, Any]:
        """Give the fields of DrafterSettings that all kinds have."""
        stated = self.is_causal if self.causal is None else self.causal
        masks = [
            {"causal": slides if stated is None else stated, "window": window}
            for slides, window in zip(self.sliding_layers(), self.windows(), strict=True)
        ]
        return self.stack_fields() | {
            "qk_norm": True,
            "block_size": self.block_size,
            "mask_token_id": self.mask_token_id,
            "taps": self.target_layer_ids or default_taps(self.num_hidden_layers, self.num_target_layers or 0),
            "masks": masks,
            "target_layers": self.num_target_layers,
            "embedding_scale": self.input_embedding_scale,
            "logit_multiplier": self.output_multiplier,
            "logit_cap": self.final_logit_softcapping or None,
            "interleaved_rope": not self.is_neox_style,
            "thinking": self.trained_with_thinking,
            "trained_length": self.trained_length,
            "drafts_from_anchor": self.drafts_from_anchor(),
        }
