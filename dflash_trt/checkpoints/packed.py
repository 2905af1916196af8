"""A checkpoint's tensors, with each matrix that compressed-tensors has packed under its usual name and shape."""

import torch
from torch import Tensor

from dflash_trt.checkpoints.checkpoint import Checkpoint
from dflash_trt.errors import DFlashError
from dflash_trt.kernels.packed import expand

Quantised = tuple[Tensor, Tensor]  # codes [..., outputs, inputs] from -8 to 7, and scales [..., outputs, groups]
_PACKED, _SCALE, _SHAPE = "_packed", "_scale", "_shape"
_CODES_IN_A_WORD = 8


class PackedTensors:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self.shapes = checkpoint, dict(checkpoint.shapes)
        self.packed = {name.removesuffix(_PACKED) for name in self.shapes if name.endswith(f".weight{_PACKED}")}
        for name in sorted(self.packed):
            self.shapes.pop(name + _SHAPE, None)
            words, scales = self.shapes.pop(name + _PACKED), self.shapes.pop(name + _SCALE, ())
            if not _scales_suit(words, scales):
                raise DFlashError(
                    f"{checkpoint.source}: `{name}{_SCALE}` is missing, or does not give `{name}{_PACKED}` "
                    "groups of 16, 32, 64 or 128 inputs. Download the checkpoint again, or use the unquantised one."
                )
            self.shapes[name] = (words[0], words[1] * _CODES_IN_A_WORD)

    def tensor(self, name: str) -> Tensor:
        if name not in self.packed:
            return self._checkpoint.tensor(name)
        codes, scale = self.quantised(name)
        return expand(codes, scale.float())

    def quantised(self, name: str) -> Quantised:
        words, scale = self._checkpoint.tensor(name + _PACKED), self._checkpoint.tensor(name + _SCALE)
        if words.dtype != torch.int32 or not (scale.is_floating_point() and scale.float().ge(0).all()):
            raise DFlashError(
                f"{self._checkpoint.source}: `{name}{_PACKED}` should be int32, with no negative scale. "
                "Download the checkpoint again, or use the unquantised one."
            )
        pairs = words.view(torch.uint8)  # each holds two codes plus 8, the first in its low half
        return torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(1).view(torch.int8) - 8, scale


def _scales_suit(words: tuple[int, ...], scales: tuple[int, ...]) -> bool:
    if len(words) != 2:
        return False
    outputs, inputs = words[0], words[1] * _CODES_IN_A_WORD
    return any(scales == (outputs, inputs // group) for group in (16, 32, 64, 128) if inputs % group == 0)
