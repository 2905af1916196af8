"""The torch definition itself: with kernels and CUDA graphs on a GPU, and the oracle on a CPU."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from dflash_trt.backends.abilities import Abilities
from dflash_trt.backends.base import Backend
from dflash_trt.backends.ranks.peers import Peers
from dflash_trt.base.progress import log
from dflash_trt.bundle.limits import PREFILL_ROWS, Limits
from dflash_trt.bundle.manifest import Manifest
from dflash_trt.models.layers.attention import Attention
from dflash_trt.models.layers.linear import ExactLinear, matrices
from dflash_trt.models.layers.weighted import ReadWeight, fill
from dflash_trt.ops import trials
from dflash_trt.ops.operation import TORCH, Operating
from dflash_trt.ops.rank_sum.rank_sum import RankSum
from dflash_trt.quant.packed import Packed

MOST_EXPANDED_BYTES = 4 << 30


@runtime_checkable
class HasPackedWeights(Protocol):
    """A bundle's reader. Naming its class would import onnx, which the GPU check does without."""

    def packed(self, name: str) -> Packed | None: ...


class TorchBackend(Backend):
    name = "torch"
    abilities = Abilities(carries_memory=True)

    def __init__(
        self,
        manifest: Manifest,
        readers: Mapping[str, ReadWeight],
        limits: Limits,
        device: torch.device,
        threads: int | None = None,
        cuda_graphs: bool = True,
        may_round: bool = False,
        peers: Peers | None = None,
    ) -> None:
        super().__init__(manifest, limits, device, cuda_graphs, peers=peers)
        self.abilities = replace(self.abilities, rounds_activations=may_round)
        self.threads = threads or torch.get_num_threads()
        if device.type != "cpu" and (reason := trials.obstacle(device)):
            log.warning("Our kernels are not used. %s.", reason)
        # The context graph is a part of the drafter, whose weights serve for both.
        graphs = [graph for graph in readers if graph != "context"]
        self.modules = {graph: self.manifest.module(graph) for graph in graphs}
        for graph in graphs:  # before any weights are loaded, so that trials have the memory
            self._choose_candidates(self.modules[graph], readers[graph])
        for graph in graphs:
            self._load(self.modules[graph], readers[graph])
        attention = [
            layer for model in self.modules.values() for layer in model.modules() if isinstance(layer, Attention)
        ]
        self.runner.reads_span = any(layer.candidate == TORCH for layer in attention)
        if self.runner.reads_span and self.runner.stream:  # a mask for a whole chunk of a long prompt takes gigabytes
            self.limits = replace(limits, prefill_rows=min(limits.prefill_rows, PREFILL_ROWS))

    @property
    def description(self) -> str:
        return super().description + ("" if self.runner.stream else f", {self.threads} threads")

    def _choose_candidates(self, model: nn.Module, read: ReadWeight) -> None:
        if self.manifest.is_quantised and isinstance(read, HasPackedWeights) and self._keeps_packed():
            for matrix in matrices(model).values():
                matrix.held_as = matrix.format(self.manifest.quantization)
        for layer in model.modules():
            if isinstance(layer, Operating) and (trial := layer.trial):
                layer.candidate = self.candidate_for(trial)
            if isinstance(layer, RankSum) and self.peers:
                layer.add_up = self.peers.add_up

    def _load(self, model: nn.Module, read: ReadWeight) -> None:
        for name, matrix in matrices(model).items():
            if matrix.held_as and isinstance(read, HasPackedWeights) and (packed := read.packed(f"{name}.weight")):
                matrix.pack(packed.map(lambda tensor: tensor.to(self.device)))
        fill(model, read, self.device)
        for part in model.modules() if self.device.type != "cpu" else ():
            if isinstance(part, ExactLinear):
                part.narrow(self.dtype)

    def _keeps_packed(self) -> bool:
        """A CPU would expand the weights at every step, so there a small model is expanded once."""
        expanded = sum(self.manifest.weight_counts().values()) * self.dtype.itemsize
        return self.device.type != "cpu" or expanded > MOST_EXPANDED_BYTES

    def run(
        self, graph: str, inputs: Sequence[Tensor], state: Sequence[Tensor] = (), *more: Tensor
    ) -> Sequence[Tensor]:
        with self.phases(f"{graph} graph"):
            if graph == "context":
                self.modules["drafter"].inject(*inputs, state)  # type: ignore[operator]
                return ()
            result = self.modules[graph](*inputs, *([state] if state else []), *more)
        return result if isinstance(result, tuple) else (result,)

    def run_round(self, inputs: Sequence[Tensor], state: Sequence[Tensor], updates: Tensor) -> Sequence[Tensor]:
        return self.run("target", inputs, state, updates)

    @contextmanager
    def active(self) -> Iterator[None]:
        usual = torch.get_num_threads()
        torch.set_num_threads(self.threads)
        try:
            with super().active():
                yield
        finally:
            torch.set_num_threads(usual)
