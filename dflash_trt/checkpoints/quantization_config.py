"""The `quantization_config` of a checkpoint that comes quantised. One format is read, and the others are named."""

from typing import Any, Literal

from pydantic import Field

from dflash_trt.errors import DFlashError
from dflash_trt.validation import Foreign, checked

_REMEDY = (
    "Use the unquantised checkpoint with `export --quantize`, "
    "or one that compressed-tensors stored with symmetric 4-bit weights in groups (W4A16)."
)


class _Weights(Foreign):
    type: Literal["int"] = "int"
    num_bits: Literal[4]
    symmetric: Literal[True] = True
    strategy: Literal["group"] = "group"
    group_size: Literal[16, 32, 64, 128]
    actorder: Literal["weight", "static", False] = False  # the other orders regroup the inputs at run time


class _Scheme(Foreign):
    weights: _Weights
    input_activations: None = None
    output_activations: None = None


class _CompressedTensors(Foreign):
    format: Literal["pack-quantized"]
    config_groups: dict[str, _Scheme] = Field(min_length=1)
    # A rotated stream would give the drafter taps that it was not trained on.
    transform_config: dict[str, Any] = Field(default_factory=dict, max_length=0)
    sparsity_config: dict[str, Any] = Field(default_factory=dict, max_length=0)


def stated_quantization(values: dict[str, Any]) -> Any:
    return values.get("quantization_config") or values.get("quantization")


def int4_group(values: dict[str, Any], source: str) -> int | None:
    """The fewest inputs that share a scale, or None if the config states no quantisation."""
    if not (stated := stated_quantization(values)):
        return None
    method = stated.get("quant_method") if isinstance(stated, dict) else None
    if method != "compressed-tensors":
        raise DFlashError(f"{source} is already quantised, by the method {method!r:.40}, which is not read. {_REMEDY}")
    try:
        config = checked(_CompressedTensors, stated, f"The `quantization_config` of {source}")
    except DFlashError as error:
        raise DFlashError(f"{error} {_REMEDY}") from None
    return min(scheme.weights.group_size for scheme in config.config_groups.values())
