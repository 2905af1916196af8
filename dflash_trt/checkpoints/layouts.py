"""How each quantised format lays a matrix out. A class for each says which tensors it has, and reads them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from dflash_trt.checkpoints.checkpoint import Checkpoint
from dflash_trt.quant.kinds import FP4, FP8, INT4, INT8, Kind, kind_with
from dflash_trt.quant.packed import in_pairs, nibbles
from dflash_trt.quant.stated import Stated

_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # where in a word each of eight adjacent outputs lies


class Layout(ABC):
    """A reader of one quantised matrix. Its methods raise ValueError for tensors that do not fit together."""

    # What follows the matrix's stem in the names of its tensors. A layout is recognised by those that it needs.
    needed: ClassVar[tuple[str, ...]]
    optional: ClassVar[tuple[str, ...]] = ()
    weight_suffix: ClassVar[str] = ".weight"  # of the unquantised tensor
    kinds: ClassVar[Mapping[str, Kind]]  # by the type that the codes are stored in

    def __init__(self, checkpoint: Checkpoint, stem: str) -> None:
        self.checkpoint, self.stem = checkpoint, stem

    @property
    def name(self) -> str:
        """The name of the unquantised tensor."""
        return self.stem + self.weight_suffix

    @property
    def kind(self) -> Kind:
        if (stored := self.checkpoint.types[self.stem + self.needed[0]]) not in self.kinds:
            raise ValueError(f"its codes have the type {stored}")
        return self.kinds[stored]

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The shape [outputs, inputs], with the experts before them for a stack."""

    def codes(self) -> Tensor:
        """Give the codes as `Packed` has them."""
        return self._read(self.needed[0]).view(torch.uint8)

    @abstractmethod
    def scale(self) -> Tensor:
        """Give the scales as float32 [blocks of outputs, blocks of inputs]."""

    def zero(self) -> Tensor | None:
        """Give the zero points, if there are any. They are shaped like the scales, and are for signed codes."""
        return None

    def _has(self, suffix: str) -> bool:
        return self.stem + suffix in self.checkpoint.shapes

    def _read(self, suffix: str) -> Tensor:
        return self.checkpoint.tensor(self.stem + suffix)

    def _shape(self, suffix: str) -> tuple[int, ...]:
        return self.checkpoint.shapes[self.stem + suffix]

    def _floats(self, suffix: str) -> Tensor:
        """Read scales as float32. Those that are stored as bytes are powers of two."""
        stored = self._read(suffix)
        return torch.exp2(stored.float() - 127) if stored.dtype == torch.uint8 else stored.float()


class Scaled(Layout):
    """FP8 and int8 as compressed-tensors and ModelOpt write them, and ModelOpt's NVFP4 and MXFP4."""

    needed: ClassVar[tuple[str, ...]] = (".weight", ".weight_scale")
    optional = (".weight_scale_2",)
    kinds: ClassVar = {"F8_E4M3": FP8, "I8": INT8, "U8": FP4}

    @property
    def shape(self) -> tuple[int, ...]:
        outputs, stored_inputs = self._shape(".weight")
        return outputs, stored_inputs * self.kind.in_a_byte

    def scale(self) -> Tensor:
        scale = self._floats(self.needed[1])
        scale = scale.reshape(-1, 1) if scale.dim() < 2 else scale.reshape(len(scale), -1)
        return scale * self._floats(".weight_scale_2") if self._has(".weight_scale_2") else scale


class BlockFp8(Scaled):
    needed = (".weight", ".weight_scale_inv")  # despite its name, it multiplies


class CompressedTensors(Layout):
    """Integers packed into words, or NVFP4 and MXFP4 packed into bytes."""

    needed: ClassVar[tuple[str, ...]] = (".weight_packed", ".weight_scale")
    optional: ClassVar[tuple[str, ...]] = (".weight_shape", ".weight_zero_point", ".weight_global_scale")
    kinds: ClassVar = {"I32": INT4, "U8": FP4}

    @cached_property
    def kind(self) -> Kind:
        if super().kind is FP4:
            return FP4
        inputs = (
            int(self._read(".weight_shape")[1]) if self._has(".weight_shape") else self._shape(".weight_packed")[1] * 8
        )
        return _integer_kind(inputs / self._shape(".weight_packed")[1])

    @property
    def shape(self) -> tuple[int, ...]:
        outputs, words = self._shape(".weight_packed")
        return outputs, words * self.kind.in_a_byte * (1 if self.kind is FP4 else 4)

    def codes(self) -> Tensor:
        # Integers are stored unsigned, around the middle of their range. Signed ones differ in the top bit.
        return super().codes() ^ self.kind.top_bits

    def scale(self) -> Tensor:
        scale = self._floats(".weight_scale")
        return scale / self._floats(".weight_global_scale") if self._has(".weight_global_scale") else scale

    def zero(self) -> Tensor | None:
        if not self._has(".weight_zero_point"):
            return None
        stored = self._read(".weight_zero_point")
        if stored.dtype != torch.int32:
            return stored.float()
        outputs = self._shape(".weight_packed")[0]  # along which they are packed
        return _centred(_unpacked(stored.T, self.kind), self.kind).T[:outputs]


class CompressedStack(CompressedTensors):
    """A layer's experts in one tensor, which has them as its first axis."""

    needed = ("_packed", "_scale")
    optional = ("_shape", "_zero_point", "_global_scale")
    weight_suffix = ""

    @property
    def shape(self) -> tuple[int, ...]:
        experts, outputs, _ = self.checkpoint.shapes[self.stem + "_packed"]
        return experts, outputs, super().shape[1]

    def _has(self, suffix: str) -> bool:
        return super()._has(suffix.removeprefix(".weight"))

    def _shape(self, suffix: str) -> tuple[int, ...]:
        experts, outputs, columns = super()._shape(suffix.removeprefix(".weight"))
        return experts * outputs, columns

    def _read(self, suffix: str) -> Tensor:
        stored = super()._read(suffix.removeprefix(".weight"))
        if suffix.endswith("_shape"):
            return stored.flatten()[-2:]
        if suffix.endswith("_global_scale"):  # one for all experts, or one for each
            return stored.reshape(-1, 1).repeat_interleave(self._shape("_packed")[0] // stored.numel(), dim=0)
        return stored.flatten(0, 1)


class Awq(Layout):
    """AWQ's int4 layout, whose words run along the outputs in an order of their own."""

    needed = (".qweight", ".scales", ".qzeros")
    kinds: ClassVar = {"I32": INT4}

    @property
    def shape(self) -> tuple[int, ...]:
        inputs, words = self._shape(".qweight")
        return 8 * words, inputs

    def codes(self) -> Tensor:
        return in_pairs(self._by_output(".qweight")).contiguous() ^ INT4.top_bits

    def scale(self) -> Tensor:
        return self._floats(".scales").T

    def zero(self) -> Tensor:
        return _centred(self._by_output(".qzeros"), INT4)

    def _by_output(self, suffix: str) -> Tensor:
        return _unpacked(self._read(suffix), INT4).unflatten(1, (-1, 8))[:, :, _AWQ_PLACES].flatten(1).T


class Gptq(Layout):
    """GPTQ's layout, in which the codes' words run along the inputs and the zeros' along the outputs."""

    needed = (".qweight", ".scales", ".qzeros")
    optional = (".g_idx",)
    kinds: ClassVar = {"I32": INT4}
    zero_is_less_by = 1

    @property
    def kind(self) -> Kind:
        super().kind  # noqa: B018, which refuses codes that are not in words
        return _integer_kind(self._shape(".qweight")[1] / self._shape(".qzeros")[1])

    @property
    def shape(self) -> tuple[int, ...]:
        words, outputs = self._shape(".qweight")
        return outputs, words * 4 * self.kind.in_a_byte

    def codes(self) -> Tensor:
        if self._has(".g_idx") and self._read(".g_idx").diff().lt(0).any():
            raise ValueError("the inputs of a group are not adjacent (`desc_act`)")
        return self._read(".qweight").T.contiguous().view(torch.uint8) ^ self.kind.top_bits

    def scale(self) -> Tensor:
        return self._floats(".scales").T

    def zero(self) -> Tensor:
        # GPTQModel takes the ones off whole words, so a zero of 0 has borrowed from its neighbour.
        ones = self.zero_is_less_by * (0x11111111 if self.kind is INT4 else 0x01010101)
        return _centred(_unpacked(self._read(".qzeros") + ones, self.kind).T, self.kind)


class GptqV2(Gptq):
    zero_is_less_by = 0


class Mxfp4Stack(Layout):
    """A layer's experts, as gpt-oss has them."""

    needed = ("_blocks", "_scales")
    weight_suffix = ""
    kinds: ClassVar = {"U8": FP4}

    @property
    def shape(self) -> tuple[int, ...]:
        experts, outputs, groups, pairs = self._shape("_blocks")
        return experts, outputs, groups * pairs * 2

    def codes(self) -> Tensor:
        return super().codes().flatten(2).flatten(0, 1)

    def scale(self) -> Tensor:
        return self._floats("_scales").flatten(0, 1)


def layouts_of(stated: Stated | None) -> list[type[Layout]]:
    """List the layouts to look for. AWQ and GPTQ name their tensors alike, so only the config tells them apart."""
    by_words: dict[str, type[Layout]] = {"awq": Awq, "gptq": Gptq, "gptq_v2": GptqV2}
    by_config = [by_words[stated.words]] if stated and stated.words else []
    return [CompressedTensors, CompressedStack, Scaled, BlockFp8, Mxfp4Stack, *by_config]


def _integer_kind(codes_in_a_word: float) -> Kind:
    if codes_in_a_word not in (4, 8):
        raise ValueError("its codes have neither 4 nor 8 bits")
    return kind_with(32 // int(codes_in_a_word))


def _unpacked(words: Tensor, kind: Kind) -> Tensor:
    """Unpack int32 [m, n] into uint8 [m, n * codes in a word], the lowest bits first."""
    stored = words.reshape(-1).view(torch.uint8).view(len(words), -1)
    return nibbles(stored) if kind is INT4 else stored


def _centred(unsigned: Tensor, kind: Kind) -> Tensor:
    return unsigned.float() - 2 ** (kind.bits - 1)
