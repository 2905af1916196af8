"""Reading a bundle's ONNX graphs and the weights that they point to."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from google.protobuf.message import DecodeError
from torch import Tensor

from dflash_trt.base.device import CPU
from dflash_trt.base.errors import DFlashError
from dflash_trt.base.onnx_builder import DOMAIN, ONNX_TYPES
from dflash_trt.bundle import older
from dflash_trt.bundle.manifest import Bundle
from dflash_trt.models.shards import Cut, cuts
from dflash_trt.quant.kinds import KINDS
from dflash_trt.quant.packed import Packed, in_pairs, nibbles
from dflash_trt.quant.stored_matrix import CODES, KINDS_OF_CODES, SCALE, ZERO

_TORCH_TYPES = {int(onnx_type): dtype for dtype, onnx_type in ONNX_TYPES.items()}


def is_transposed(name: str) -> bool:
    """Whether a weight is stored as [inputs, outputs], unlike in torch. A matrix is, and a stack of experts is not."""
    return name.endswith(".weight") and ".experts." not in name


def transposed_codes(codes: Tensor, kind: str, rows: slice | Tensor = slice(None)) -> Tensor:
    """Give those rows of the codes' transpose. Codes of four bits are paired along the last axis, before and after."""
    if KINDS[kind].bits == 8:
        return codes.T[rows].contiguous()
    return torch.cat([in_pairs(nibbles(part).T[rows]) for part in codes.split(256)], dim=1)


def read_graph(bundle: Bundle, graph: str) -> ir.Model:
    """Parse a graph without its weights, and refuse it if it would read any file but its own weights."""
    path, weights = bundle.path(f"{graph}.onnx"), bundle.path(f"{graph}.weights")
    try:
        model = onnx.load(path, load_external_data=False)
    except DecodeError:
        raise DFlashError(f"{path} is damaged. Copy the bundle again, or export it anew.") from None
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    attributes = [attribute for node in nodes for attribute in node.attribute]
    attributes += [attribute for function in model.functions for attribute in function.attribute_proto]
    kinds = onnx.AttributeProto
    # Subgraphs and sparse tensors could name files too, and no export writes them.
    foreign = model.graph.sparse_initializer or any(
        a.type not in (kinds.INT, kinds.INTS, kinds.FLOAT, kinds.STRING, kinds.TENSOR) for a in attributes
    )
    tensors = [*model.graph.initializer, *(attribute.t for attribute in attributes)]
    locations = {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
    # A node of our kernels for the CPU holds an address, which only a running backend may write.
    foreign = foreign or any(node.domain.startswith(f"{DOMAIN}.") for node in nodes)
    if foreign or locations - {weights.name}:
        raise DFlashError(
            f"{path} refers to data outside {weights.name}, which is not followed. Export the bundle anew."
        )
    parsed = ir.from_proto(model)
    older.adapt_graph(parsed, bundle.manifest.format_version, bundle.manifest.target.hidden_size)
    return parsed


class StoredWeights:
    """A graph's weights by the torch definition's names, mapped from disk and dequantised on request."""

    def __init__(self, bundle: Bundle, graph: str, outputs: slice = slice(None), device: torch.device = CPU) -> None:
        """Read only those `outputs` of each matrix, or a rank's shard. Quantised ones are transposed on `device`."""
        self._outputs, self._device, self._cuts = outputs, device, dict[str, Cut]()
        if bundle.whole and graph == "target":
            whole, shard = bundle.whole.module(graph), bundle.manifest.module(graph)
            self._cuts = cuts(whole, shard, bundle.rank, bundle.manifest.ranks)
        initializers = read_graph(bundle, graph).graph.initializers
        self._tensors: dict[str, Any] = {name: value.const_value for name, value in initializers.items()}
        self._path: Path = bundle.path(f"{graph}.weights")

    def __call__(self, name: str) -> Tensor:
        if packed := self.packed(name):
            return packed.expanded()
        return cut.of(self._unquantised(name)) if (cut := self._cuts.get(name)) else self._unquantised(name)

    def has(self, name: str) -> bool:
        return name in self._tensors or name + CODES in self._tensors

    def _unquantised(self, name: str) -> Tensor:
        if name not in self._tensors and (parts := older.earlier_parts(name)):
            return torch.cat(list(map(self, parts)))
        tensor = self._read(name)
        return tensor.T[self._outputs] if tensor.dim() == 2 and is_transposed(name) else tensor

    def packed(self, name: str) -> Packed | None:
        """Give the matrix with its codes, or None if it is not stored quantised."""
        if (stored := self._tensors.get(name + CODES)) is None:
            return None
        kind, codes, cut = KINDS[KINDS_OF_CODES[stored.dtype]], self._read(name + CODES), self._cuts.get(name)
        every, width = slice(None), stored.shape[0 if is_transposed(name) else 1]
        outputs = cut.places if cut and cut.axis == 0 else self._outputs if is_transposed(name) else every
        inputs = cut.places if cut and cut.axis == 1 and isinstance(cut.places, slice) else slice(0, width)

        def by_output(suffix: str) -> Tensor:
            tensor = self._read(name + suffix)
            if tensor.dim() == 1:
                return tensor[outputs, None].contiguous()
            tensor = (tensor.T if is_transposed(name) else tensor)[outputs]
            group = width // tensor.shape[1]
            starts = torch.arange(inputs.start, inputs.stop, math.gcd(group, inputs.stop - inputs.start))
            return tensor[:, starts // group].contiguous()

        if is_transposed(name):
            codes = transposed_codes(codes[inputs].to(self._device), kind.name, outputs)
        else:
            codes = codes[outputs, inputs.start // kind.in_a_byte : inputs.stop // kind.in_a_byte].contiguous()
        zero = by_output(ZERO) if name + ZERO in self._tensors else None
        return Packed(kind.name, codes, by_output(SCALE), zero).map(lambda tensor: tensor.to(self._device))

    def _read(self, name: str) -> Tensor:
        if name not in self._tensors:
            raise DFlashError(f"{self._path} lacks `{name}`, which the manifest implies. Export the bundle anew.")
        tensor = self._tensors[name]
        mapped = np.memmap(self._path, np.uint8, "c", tensor.offset, (tensor.length,))
        data = torch.from_numpy(mapped)
        if tensor.dtype in KINDS_OF_CODES:
            return data.view(tensor.shape[0], -1)
        return data.view(_TORCH_TYPES[tensor.dtype]).view(*tensor.shape)
