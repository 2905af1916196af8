"""Tracing each kind of layer once. The other layers of a kind are copies of its nodes, with weights of their own."""

from collections.abc import Iterable, Sequence
from copy import deepcopy
from dataclasses import replace
from itertools import islice
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn

from dflash_trt.base.onnx_builder import DOMAIN
from dflash_trt.bundle.graph_io import Signature
from dflash_trt.models.layers.decoder import RepeatedLayer

_ENTER, _LEAVE, _REPEAT = "Enter", "Leave", "Repeat"
_FROM_THE_CHECKPOINT = ("came_as", "input_scale")


class Repeats:
    """The `module` and `signature` to trace, with one layer of each kind. `expand` makes the whole model's graph."""

    def __init__(self, module: nn.Module, signature: Signature) -> None:
        self.module, self.signature = deepcopy(module), signature
        layers: Any = getattr(self.module, "layers", ())
        kinds = [_kind_of(layer) for layer in layers if isinstance(layer, RepeatedLayer)]
        self._first_of_kind = [kinds.index(kind) for kind in kinds]
        for index, first in enumerate(self._first_of_kind):
            if first == index:
                _mark(layers[index], index)
            else:
                layers[index] = _Repeat(index)

        firsts = [index for index in range(len(signature.layers)) if not kinds or index in self._first_of_kind]
        self.signature = replace(signature, layers=tuple(signature.layers[index] for index in firsts))
        # The traced state, by its names in the whole model.
        self.state_names = [name for name in signature.state if int(name.rpartition("_")[2]) in firsts]

    def expand(self, graph: ir.Graph, inputs: dict[str, ir.Value]) -> None:
        """Copy in the layers that were not traced, and add their state and weights by name to the traced `inputs`."""
        marks = {(node.op_type, node.attributes.get_int("layer")): node for node in graph if _is_mark(node)}
        nodes, traced = list(graph), dict(inputs)
        for index, first in enumerate(self._first_of_kind):
            if first != index:
                enter, leave, repeat = marks[_ENTER, first], marks[_LEAVE, first], marks[_REPEAT, index]
                values = {enter.outputs[0]: _input_of(repeat)}
                for name, value in traced.items():
                    if renamed := _in_layer(name, first, index):
                        values[value] = inputs[renamed] = ir.val(renamed, value.dtype, value.shape)
                graph.insert_before(repeat, _copies(islice(nodes, nodes.index(enter) + 1, nodes.index(leave)), values))
                repeat.replace_input_with(0, values[_input_of(leave)])
        for mark in marks.values():
            mark.outputs[0].replace_all_uses_with(_input_of(mark), replace_graph_outputs=True)
            graph.remove(mark, safe=True)


def _kind_of(layer: nn.Module) -> object:
    """Give everything about a layer that tracing could depend on, which excludes how a checkpoint holds a matrix."""
    settings = [
        (
            type(part),
            {name: value for name, value in vars(part).items() if name[0] != "_" and name not in _FROM_THE_CHECKPOINT},
        )
        for part in layer.modules()
    ]
    return settings, [(name, weight.shape, weight.dtype) for name, weight in layer.named_parameters()]


def _marked(kind: str, hidden: Tensor, layer: int) -> Tensor:
    return torch.onnx.ops.symbolic(
        f"{DOMAIN}::{kind}", [hidden], {"layer": layer}, dtype=hidden.dtype, shape=hidden.shape, version=1
    )


def _mark(layer: nn.Module, index: int) -> None:
    forward = layer.forward
    layer.forward = lambda hidden, *context: _marked(_LEAVE, forward(_marked(_ENTER, hidden, index), *context), index)


class _Repeat(nn.Module):
    def __init__(self, index: int) -> None:
        super().__init__()
        self._index = index

    def forward(self, hidden: Tensor, *_: object) -> Tensor:
        return _marked(_REPEAT, hidden, self._index)


def _is_mark(node: ir.Node) -> bool:
    return node.domain == DOMAIN and node.op_type in (_ENTER, _LEAVE, _REPEAT)


def _input_of(mark: ir.Node) -> ir.Value:
    assert mark.inputs[0] is not None
    return mark.inputs[0]


def _in_layer(name: str, first: int, index: int) -> str | None:
    """Rename a weight or state tensor of layer `first` for layer `index`. Gives None if it is another layer's."""
    if name.startswith(prefix := f"layers.{first}."):
        return f"layers.{index}.{name.removeprefix(prefix)}"
    stem, _, number = name.rpartition("_")
    return f"{stem}_{index}" if "." not in name and number == str(first) else None


def _copies(nodes: Iterable[ir.Node], values: dict[Any, Any]) -> Sequence[ir.Node]:
    """Copy nodes. `values` maps their inputs to those of the copies, and gains the same for their outputs."""
    copies = []
    for node in nodes:
        inputs, attributes = [values.get(value, value) for value in node.inputs], node.attributes.values()
        copies.append(copy := ir.Node(node.domain, node.op_type, inputs, attributes, num_outputs=len(node.outputs)))
        for original, value in zip(node.outputs, copy.outputs, strict=True):
            values[original], value.type, value.shape = value, original.type, original.shape
    return copies
