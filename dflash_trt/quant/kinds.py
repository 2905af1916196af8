"""The kinds of number that a quantised matrix can hold. Everything else asks this table about them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Kind:
    name: str
    bits: int
    is_float: bool
    largest: float  # value of a code
    onnx_type: str
    first_sm: int = 0  # the first compute capability whose tensor cores, and so TensorRT's own GEMMs, take it
    can_be_rounded_to: bool = True  # by `--quantize`

    @property
    def in_a_byte(self) -> int:
        return 8 // self.bits

    @property
    def top_bits(self) -> int:
        """The top bit of each code in a byte. Flipping it turns a signed integer unsigned, around the middle."""
        return 0 if self.is_float else 0x88 if self.bits == 4 else 0x80


INT4 = Kind("int4", 4, is_float=False, largest=7, onnx_type="INT4")
INT8 = Kind("int8", 8, is_float=False, largest=127, onnx_type="INT8")
FP8 = Kind("fp8", 8, is_float=True, largest=448, onnx_type="FLOAT8E4M3FN", first_sm=89)
FP4 = Kind("fp4", 4, is_float=True, largest=6, onnx_type="FLOAT4E2M1", first_sm=100, can_be_rounded_to=False)

# Engines name a kind by its place here, so a new one goes at the end.
KINDS = {kind.name: kind for kind in (INT4, INT8, FP8, FP4)}
ROUNDED_KINDS = tuple(kind.name for kind in KINDS.values() if kind.can_be_rounded_to)
NO_ROUNDING = "none"  # not even of the drafter for a target that came quantised
QUANTIZE_CHOICES = (*ROUNDED_KINDS, NO_ROUNDING)


def kind_with(bits: int, is_float: bool = False) -> Kind:
    return next(kind for kind in KINDS.values() if (kind.bits, kind.is_float) == (bits, is_float))
