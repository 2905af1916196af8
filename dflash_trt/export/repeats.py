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
from dflash_trt.models.layers.decoder import DecoderLayer

_ENTER, _LEAVE, _REPEAT = "Enter", "Leave", "Repeat"


class Repeats:
    """`module` and `signature` are what is to be traced. `expand` then makes the graph that of the whole model."""

    def __init__(self, module: nn.Module, signature: Signature) -> None:
        self.module, self.signature = deepcopy(module), signature
        layers: Any = getattr(self.module, "layers", ())
        kinds = [_kind_of(layer) for layer in layers if isinstance(layer, DecoderLayer)]
        self._first_of_kind = [kinds.index(kind) for kind in kinds]
        for index, first in enumerate(self._first_of_kind):
            if first == index:
                _mark(layers[index], index)
            else:
                layers[index] = _Repeat(index)

        firsts = sorted(set(self._first_of_kind)) or range(len(signature.layers))
        self.signature = replace(signature, layers=tuple(signature.layers[index] for index in firsts))
        # The traced state, by its names in the whole model.
        self.state_names = [name for name in signature.state if int(name.rpartition("_")[2]) in firsts]

    def expand(self, graph: ir.Graph, inputs: dict[str, ir.Value]) -> None:
        """`inputs` are the traced state and weights by name. Those of the other layers are added to it."""
        marks = {(node.op_type, node.attributes.get_int("layer")): node for node in graph if _is_mark(node)}
        nodes, traced = list(graph), dict(inputs)
        for index, first in enumerate(self._first_of_kind):
            if first != index:
                enter, leave, repeat = marks[_ENTER, first], marks[_LEAVE, first], marks[_REPEAT, index]
                own = {enter.outputs[0]: _input_of(repeat)}
                for name, value in traced.items():
                    if renamed := _in_layer(name, first, index):
                        own[value] = inputs[renamed] = ir.val(renamed, value.dtype, value.shape)
                graph.insert_before(repeat, _copies(islice(nodes, nodes.index(enter) + 1, nodes.index(leave)), own))
                repeat.replace_input_with(0, own[_input_of(leave)])
        for mark in marks.values():
            mark.outputs[0].replace_all_uses_with(_input_of(mark), replace_graph_outputs=True)
            graph.remove(mark, safe=True)


def _kind_of(layer: nn.Module) -> object:
    """Everything that tracing could depend on. How a checkpoint holds a matrix is not part of that."""
    settings = [
        (type(part), {name: value for name, value in vars(part).items() if name[0] != "_" and name != "came_as"})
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
    """The name of that weight or state tensor of layer `first`, in layer `index`. None if it is not that layer's."""
    if name.startswith(prefix := f"layers.{first}."):
        return f"layers.{index}.{name.removeprefix(prefix)}"
    stem, _, number = name.rpartition("_")
    return f"{stem}_{index}" if "." not in name and number == str(first) else None


def _copies(nodes: Iterable[ir.Node], own: dict[Any, Any]) -> Sequence[ir.Node]:
    """`own` has the values to use in place of the nodes' inputs, and gets those of their outputs."""
    copies = []
    for node in nodes:
        inputs, attributes = [own.get(value, value) for value in node.inputs], node.attributes.values()
        copies.append(copy := ir.Node(node.domain, node.op_type, inputs, attributes, num_outputs=len(node.outputs)))
        for original, value in zip(node.outputs, copy.outputs, strict=True):
            own[original], value.type, value.shape = value, original.type, original.shape
    return copies
