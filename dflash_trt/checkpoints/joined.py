"""A checkpoint's tensors with each layer's experts joined, whether it stores them so or one by one."""

import re
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from dflash_trt.base.errors import DFlashError
from dflash_trt.checkpoints.checkpoint import Checkpoint
from dflash_trt.checkpoints.packed import PackedTensors
from dflash_trt.models.targets.base import TargetSettings
from dflash_trt.quant.packed import MatrixFormat, Packed

_ONE_EXPERT = re.compile(r"(.+\.experts)\.\d+\.(?:gate|up|down)_proj\.weight")
_JOINED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


class JoinedTensors:
    """A layer's `experts.gate_up_proj` is [E, 2 * I, H], with the gate first, and its `experts.down_proj` [E, H, I]."""

    def __init__(self, checkpoint: Checkpoint, target: TargetSettings | None = None) -> None:
        self._source, self._stored = checkpoint.source, PackedTensors(checkpoint)
        self._own_names = {_renamed(name, target.renamed if target else {}): name for name in self._stored.shapes}
        self.shapes = {name: self._stored.shapes[own] for name, own in self._own_names.items()}
        self._transposed = set()
        for name, shape in self.shapes.items():
            if target and target.stores_experts_transposed and len(shape) == 3 and name not in self._stored.layouts:
                self._transposed.add(name)
                self.shapes[name] = (shape[0], shape[2], shape[1])
        self._parts: dict[str, list[str]] = {}
        found = defaultdict(list)
        for name in self.shapes:
            if match := _ONE_EXPERT.fullmatch(name):
                found[match[1]].append(name)
        for layer, names in found.items():
            for joined, matrices in _JOINED.items():
                self._join(layer, joined, matrices, experts=-(-len(names) // 3))

    def tensor(self, name: str) -> Tensor:
        tensor = self._together(name, [self._stored.tensor(part) for part in self._parts_of(name)])
        return tensor.mT if name in self._transposed else tensor

    def format(self, name: str) -> MatrixFormat | None:
        """None if it is not quantised, or not there, or if its experts are not all of one kind."""
        parts = self._parts_of(name) if name in self.shapes else []
        return MatrixFormat.common_to([self._stored.format(part) for part in parts])

    def packed(self, name: str) -> Packed:
        """Its tensors have the same first axes as the unquantised one."""
        parts = [self._stored.packed(part) for part in self._parts_of(name)]
        return Packed.joined(parts, lambda *tensors: torch.cat(tensors).unflatten(0, self.shapes[name][:-1]))

    def _parts_of(self, name: str) -> list[str]:
        return self._parts.get(name) or [self._own_names[name]]

    def _together(self, name: str, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts)).unflatten(0, self.shapes[name][:2]) if name in self._parts else parts[0]

    def _join(self, layer: str, joined: str, matrices: tuple[str, ...], experts: int) -> None:
        parts = [f"{layer}.{expert}.{matrix}.weight" for expert in range(experts) for matrix in matrices]
        shape = self.shapes.get(parts[0], ())
        for part in parts:
            if len(shape) != 2 or self.shapes.pop(part, None) != shape:
                raise DFlashError(
                    f"{self._source}: `{part}` is missing, or has another shape than the other experts. "
                    "Download the checkpoint again."
                )
        self._parts[f"{layer}.{joined}"] = [self._own_names[part] for part in parts]
        self.shapes[f"{layer}.{joined}"] = (experts, len(matrices) * shape[0], shape[1])


def _renamed(name: str, replacements: dict[str, str]) -> str:
    for old, new in replacements.items():
        name = name.replace(old, new)
    return name
