"""The names, types and shapes of each graph's inputs and outputs, caches aside.

Letters are symbolic: B slots, S rows, W the span, N rows of a head, C cache rows.
"""

from dataclasses import dataclass

import torch

from dflash_trt.bundle.manifest import Manifest
from dflash_trt.models.settings import StackSettings

Shape = tuple[int | str, ...]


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
    stack: StackSettings | None = None  # whose caches the graph updates

    @property
    def cache_names(self) -> list[tuple[str, str]]:
        """Each cache's name as an input and as an output, in the order of the stacked caches."""
        layers = range(self.stack.layers if self.stack else 0)
        return [(f"{kind}_cache_{i}", f"new_{kind}_cache_{i}") for i in layers for kind in ("key", "value")]

    @property
    def all_inputs(self) -> dict[str, Port]:
        return self.inputs | {name: self.cache for name, _ in self.cache_names}

    @property
    def all_outputs(self) -> dict[str, Port]:
        return self.outputs | {name: self.cache for _, name in self.cache_names}

    @property
    def cache(self) -> Port:
        rows = next(iter(self.inputs.values()))
        return Port(rows.dtype, ("B", self.stack.kv_heads, "C", self.stack.head_size) if self.stack else ())


def signatures(manifest: Manifest) -> dict[str, Signature]:
    dtype, drafter, hidden = getattr(torch, manifest.dtype), manifest.drafter, manifest.target.hidden_size
    rows, taps = Port(dtype, ("B", "S", hidden)), Port(dtype, ("B", "S", drafter.tap_width))
    per_slot, span = Port(torch.int64, ("B",)), Port(torch.int64, ("W",))
    depth, ancestors = Port(torch.int64, ("B", "S")), Port(torch.bool, ("B", "S", "S"))
    block = Port(dtype, ("B", drafter.block_size, hidden))

    def head(vocab_size: int) -> Signature:
        return Signature({"hidden": Port(dtype, ("N", hidden))}, {"logits": Port(torch.float32, ("N", vocab_size))})

    return {
        "target": Signature(
            {"embeddings": rows, "position": per_slot, "depth": depth, "ancestors": ancestors, "span": span},
            {"hidden": rows, "taps": taps},
            manifest.target,
        ),
        "head": head(manifest.target.vocab_size),
        "drafter": Signature(
            {"taps": taps, "position": per_slot, "count": per_slot, "block": block, "span": span},
            {"hidden": Port(dtype, ("B", drafter.depth, hidden))},
            drafter,
        ),
        **({"draft_head": head(manifest.draft_vocab_size)} if manifest.draft_vocab_size else {}),
    }
