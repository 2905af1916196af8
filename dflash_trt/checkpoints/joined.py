"""A checkpoint's tensors with each layer's experts joined and a tied table under both names, however it stores them."""

import re
from collections import defaultdict

import torch
from torch import Tensor

from dflash_trt.base.errors import DFlashError
from dflash_trt.checkpoints.checkpoint import Checkpoint
from dflash_trt.checkpoints.packed import PackedTensors
from dflash_trt.models.targets.base import TargetSettings
from dflash_trt.quant.packed import MatrixFormat, Packed

_TABLES = ("embed_tokens.weight", "lm_head.weight")
_ONE_EXPERT = re.compile(r"(.+\.experts)\.\d+\.(?:gate|up|down)_proj\.weight")
_JOINED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


class JoinedTensors:
    """Tensors in which `experts.gate_up_proj` is [E, 2 * I, H], gate first, and `experts.down_proj` is [E, H, I]."""

    def __init__(self, checkpoint: Checkpoint, target: TargetSettings | None = None) -> None:
        self._source, self._stored = checkpoint.source, PackedTensors(checkpoint)
        self._own_names = {_renamed(name, target.renamed if target else {}): name for name in self._stored.shapes}
        if target and target.tied:  # the one table may be stored under either name
            tables = [checkpoint.text_name(target.stored_name(name)) for name in _TABLES]
            if table := next(filter(None, map(self._own_names.get, tables)), None):
                self._own_names = dict.fromkeys(tables, table) | self._own_names
        self.shapes = {name: self._stored.shapes[stored] for name, stored in self._own_names.items()}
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
        parts = [self._stored.tensor(part) for part in self._parts_of(name)]
        tensor = torch.cat(parts).unflatten(0, self.shapes[name][:2]) if name in self._parts else parts[0]
        return tensor.mT if name in self._transposed else tensor

    def format(self, name: str) -> MatrixFormat | None:
        """Give a tensor's format, or None if it is unquantised or absent, or its experts are not all of one kind."""
        parts = self._parts_of(name) if name in self.shapes else []
        return MatrixFormat.common_to([self._stored.format(part) for part in parts])

    def packed(self, name: str) -> Packed:
        """Read a quantised matrix, whose tensors have the same first axes as the unquantised one."""
        parts = [self._stored.packed(part) for part in self._parts_of(name)]
        return Packed.joined(parts, lambda *tensors: torch.cat(tensors).unflatten(0, self.shapes[name][:-1]))

    def input_scales(self, name: str) -> list[float | None]:
        """Give the scale of the inputs for each of a matrix's experts, or for the one matrix."""
        return [self._stored.input_scale(part) for part in self._parts_of(name)]

    def _parts_of(self, name: str) -> list[str]:
        return self._parts.get(name) or [self._own_names[name]]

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
