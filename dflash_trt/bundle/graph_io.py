"""The names, types and shapes of each graph's inputs and outputs.

Letters are symbolic: B slots, S rows, W the span, N rows of a head, C the rows of a cache, and R8 those of
the ring for a window of 8. A pool has P pages of T rows, and each slot lists M of them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from dflash_trt.bundle.manifest import Manifest
from dflash_trt.models.settings import StackSettings
from dflash_trt.models.state import LayerState, Shape, update_width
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
    stack: StackSettings | None = None
    writes_memory: bool = False  # of recurrent layers, as our plugin does

    @cached_property
    def state(self) -> dict[str, Port]:
        """Every layer's tensors."""
        dtype = next(iter(self.inputs.values())).dtype
        return {
            f"{name}_{index}": Port(own_dtype, shape)
            for index, layer in enumerate(self.layers)
            for name, (own_dtype, shape) in layer.tensors(dtype).items()
        }

    @cached_property
    def caches(self) -> dict[str, Port]:
        """The tensors that a step writes. Each is also an output, with `new_` before its name, in the same memory."""
        written = ("key_cache", "value_cache", *["memory"] * self.writes_memory)
        return {name: port for name, port in self.state.items() if name.startswith(written)}

    def caches_of(self, state: Sequence[Tensor]) -> list[Tensor]:
        return [tensor for name, tensor in zip(self.state, state, strict=True) if name in self.caches]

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

    target_state = manifest.state["target"]
    width = update_width(target_state)
    writes_memory = with_plugins and manifest.traits.has_delta_node
    updates = {"updates": Port(torch.float32, ("B", LONGEST_ROUND if writes_memory else "S", width))} if width else {}
    every = {
        "target": Signature(
            {"embeddings": rows, "position": per_slot, "depth": depth, "ancestors": ancestors, "span": span},
            {"hidden": rows, "taps": taps, **updates},
            target_state,
            manifest.target,
            writes_memory,
        ),
        "head": head(manifest.target.vocab_size),
    }
    if drafter:
        block, drafter_state = Port(dtype, ("B", drafter.block_size, hidden)), manifest.state["drafter"]
        every["drafter"] = Signature(
            {"taps": taps, "position": per_slot, "count": per_slot, "block": block, "span": span},
            {"hidden": Port(dtype, ("B", drafter.depth, hidden))},
            drafter_state,
            drafter,
        )
        every["context"] = Signature({"taps": taps, "position": per_slot}, {}, drafter_state, drafter)
        every["draft_head"] = head(manifest.draft_vocab_size or 0)
    return {graph: every[graph] for graph in manifest.graphs}
