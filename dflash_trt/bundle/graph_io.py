"""The names, types and shapes of each graph's inputs and outputs.

Letters are symbolic: B slots, S rows, W the span, N rows of a head, C the rows of a cache, G those for groups' keys,
and R8 those of the ring for a window of 8.
A pool has P pages of T rows, and each slot lists M of them. A tile of a picture has I rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from dflash_trt.bundle.manifest import Manifest
from dflash_trt.models.drafters.mtp import Mtp
from dflash_trt.models.settings import StackSettings
from dflash_trt.models.state import LayerState, Shape, noted_width, update_width
from dflash_trt.models.tower import TowerSettings
from dflash_trt.ops.rows import LONGEST_ROUND


@dataclass(frozen=True)
class Port:
    dtype: torch.dtype
    shape: Shape

    def sized(self, sizes: dict[str, int]) -> tuple[int, ...]:
        return tuple(sizes[size] if isinstance(size, str) else size for size in self.shape)


@dataclass(frozen=True)
class Signature:
    inputs: dict[str, Port]
    outputs: dict[str, Port]
    layers: tuple[LayerState, ...] = ()
    stack: StackSettings | TowerSettings | None = None
    writes_ssm_state: bool = False  # of recurrent layers, as our plugin does

    @cached_property
    def state(self) -> dict[str, Port]:
        """Every layer's tensors."""
        dtype = next(iter(self.inputs.values())).dtype
        return {
            f"{name}_{index}": Port(state_dtype, shape)
            for index, layer in enumerate(self.layers)
            for name, (state_dtype, shape) in layer.tensors(dtype).items()
        }

    @cached_property
    def caches(self) -> dict[str, Port]:
        """The tensors that a step writes. Each is also an output, with `new_` before its name, in the same memory."""
        written = ("key_cache", "value_cache", *["memory"] * self.writes_ssm_state)
        return {name: port for name, port in self.state.items() if name.startswith(written)}

    def caches_of(self, state: Sequence[Tensor]) -> list[Tensor]:
        return [tensor for name, tensor in zip(self.state, state, strict=True) if name in self.caches]

    def as_arguments(self, inputs: Sequence[Any], state: Sequence[Any]) -> list[Any]:
        """Order them as the module takes them: the state as one list, before an input that only some families have."""
        common = len(inputs) - ("placement" in self.inputs)
        return [*inputs[:common], *([state] if state else []), *inputs[common:]]

    @property
    def all_inputs(self) -> dict[str, Port]:
        return self.inputs | self.state

    @property
    def all_outputs(self) -> dict[str, Port]:
        return self.outputs | {f"new_{name}": port for name, port in self.caches.items()}


def signatures(manifest: Manifest, with_plugins: bool = False) -> dict[str, Signature]:
    dtype, drafter, hidden = manifest.torch_dtype, manifest.drafter, manifest.target.hidden_size
    rows, taps = Port(dtype, ("B", "S", hidden)), Port(dtype, ("B", "S", manifest.tap_width))
    per_slot, span = Port(torch.int64, ("B",)), Port(torch.int64, ("W",))
    depth, ancestors = Port(torch.int64, ("B", "S")), Port(torch.bool, ("B", "S", "S"))

    def head(vocab_size: int) -> Signature:
        return Signature({"hidden": Port(dtype, ("N", hidden))}, {"logits": Port(torch.float32, ("N", vocab_size))})

    def step(stack: StackSettings, input_size: int, state: tuple[LayerState, ...], writes_ssm_state: bool) -> Signature:
        """Describe a target's graph, or an MTP head's."""
        embeddings, outputs = Port(dtype, ("B", "S", input_size)), {"hidden": rows, "taps": taps}
        inputs = {"embeddings": embeddings, "position": per_slot, "depth": depth, "ancestors": ancestors, "span": span}
        if width := manifest.target.placement_width:
            inputs["placement"] = Port(torch.int64, ("B", "S", width))
        if width := noted_width(state):
            outputs["noted"] = Port(dtype, ("B", "S", width))
        if width := update_width(state):
            outputs["updates"] = Port(torch.float32, ("B", LONGEST_ROUND if writes_ssm_state else "S", width))
        return Signature(inputs, outputs, state, stack, writes_ssm_state)

    target, writes_ssm_state = manifest.target, with_plugins and manifest.traits.has_delta_node
    every = {
        "target": step(target, target.input_size, manifest.state["target"], writes_ssm_state),
        "head": head(target.vocab_size),
        "draft_head": head(manifest.draft_vocab_size or 0),
    }
    if isinstance(drafter, Mtp):
        every["drafter"] = step(drafter, drafter.input_size, manifest.state["drafter"], False)
    elif drafter:
        block, drafter_state = Port(dtype, ("B", drafter.block_size, drafter.input_size)), manifest.state["drafter"]
        every["drafter"] = Signature(
            {"taps": taps, "position": per_slot, "count": per_slot, "block": block, "span": span},
            {"hidden": Port(dtype, ("B", drafter.depth, drafter.output_size))},
            drafter_state,
            drafter,
        )
        every["context"] = Signature({"taps": taps, "position": per_slot}, {}, drafter_state, drafter)
    if tower := manifest.target.tower:
        patches, places = (
            Port(dtype, ("I", tower.merge**2, tower.patch_values)),
            Port(torch.int64, ("I", tower.merge**2, 4)),
        )
        every["tower"] = Signature(
            {"patches": patches, "places": places}, {"features": Port(dtype, ("I", hidden))}, stack=tower
        )
    return {graph: every[graph] for graph in manifest.graphs}
