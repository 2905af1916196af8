"""The torch definition itself: with kernels and CUDA graphs on a GPU, and the oracle on a CPU."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from dflash_trt.backends.base import Backend
from dflash_trt.backends.capabilities import Capabilities
from dflash_trt.backends.ranks.group import TensorParallelGroup
from dflash_trt.base.device import is_gpu
from dflash_trt.base.progress import log
from dflash_trt.bundle.limits import PREFILL_ROWS, Limits
from dflash_trt.bundle.manifest import Manifest
from dflash_trt.models.layers.attention import Attention
from dflash_trt.models.layers.linear import ExactLinear, matrices
from dflash_trt.models.layers.weighted import ReadWeight, fill, stream_weights
from dflash_trt.ops import autotune
from dflash_trt.ops.all_reduce.all_reduce import AllReduce
from dflash_trt.ops.operation import TORCH, TunedLayer
from dflash_trt.quant.packed import Packed

MOST_EXPANDED_BYTES = 4 << 30


@runtime_checkable
class HasPackedWeights(Protocol):
    """A reader that gives quantised matrices on the device. Naming its class would import onnx."""

    def packed(self, name: str) -> Packed | None: ...


class TorchBackend(Backend):
    name = "torch"
    capabilities = Capabilities(prefill_writes_ssm_state=True)

    def __init__(
        self,
        manifest: Manifest,
        readers: Mapping[str, ReadWeight],
        limits: Limits,
        device: torch.device,
        threads: int | None = None,
        cuda_graphs: bool = True,
        quantize_activations: bool = False,
        tp_group: TensorParallelGroup | None = None,
    ) -> None:
        super().__init__(manifest, limits, device, cuda_graphs, tp_group=tp_group, graphs=readers)
        self.capabilities = replace(self.capabilities, quantizes_activations=quantize_activations)
        self.threads = threads or torch.get_num_threads()
        if is_gpu(device) and (reason := autotune.obstacle(device)):
            log.warning("Our kernels are not used. %s.", reason)
        # The context graph is a part of the drafter, whose weights serve for both.
        graphs = [graph for graph in readers if graph != "context"]
        self.modules = {graph: self.manifest.module(graph) for graph in graphs}
        for graph in graphs:  # before any weights are loaded, so that autotuning has the memory
            self._choose_candidates(self.modules[graph], readers[graph])
        for graph in graphs:
            if graph == "tower" and is_gpu(device):  # it is seldom used, and the cache needs the room
                stream_weights(self.modules[graph], readers[graph], lambda weight, like: weight.to(device, like.dtype))
            else:
                self._load(self.modules[graph], readers[graph])
        layers = (layer for model in self.modules.values() for layer in model.modules())
        self.runner.reads_span = any(isinstance(layer, Attention) and layer.candidate == TORCH for layer in layers)
        if self.runner.reads_span and self.runner.stream:  # a mask for a whole chunk of a long prompt takes gigabytes
            self.capabilities = replace(self.capabilities, longest_chunk=PREFILL_ROWS)

    @property
    def description(self) -> str:
        return super().description + ("" if self.runner.stream else f", {self.threads} threads")

    def _choose_candidates(self, model: nn.Module, read: ReadWeight) -> None:
        if self.manifest.is_quantised and isinstance(read, HasPackedWeights) and self._keeps_packed():
            for matrix in matrices(model).values():
                matrix.held_as = matrix.format(self.manifest.quantization)
        for layer in model.modules():
            if isinstance(layer, TunedLayer) and (problem := layer.problem):
                layer.candidate = self.candidate_for(problem)
            if isinstance(layer, AllReduce) and self.tp_group:
                layer.all_reduce = self.tp_group.all_reduce

    def _load(self, model: nn.Module, read: ReadWeight) -> None:
        for name, matrix in matrices(model).items():
            if matrix.held_as and isinstance(read, HasPackedWeights) and (packed := read.packed(f"{name}.weight")):
                matrix.pack(packed)
        fill(model, read, self.device)
        for part in model.modules() if is_gpu(self.device) else ():
            if isinstance(part, ExactLinear):
                part.narrow(self.dtype)

    def _keeps_packed(self) -> bool:
        """Whether weights stay quantised. A CPU would expand them at every step, so a small model is expanded once."""
        expanded = sum(self.manifest.weight_counts().values()) * self.dtype.itemsize
        return is_gpu(self.device) or expanded > MOST_EXPANDED_BYTES

    def run(
        self, graph: str, inputs: Sequence[Tensor], state: Sequence[Tensor] = (), **more: Tensor | int | None
    ) -> Sequence[Tensor]:
        with self.phases(f"{graph} graph"):
            if graph == "context":
                self.modules["drafter"].inject(*inputs, state)  # type: ignore[operator]
                return ()
            result = self.modules[graph](*self.signatures[graph].as_arguments(inputs, state), **more)
        return result if isinstance(result, tuple) else (result,)

    def run_round(self, inputs: Sequence[Tensor], state: Sequence[Tensor], updates: Tensor) -> Sequence[Tensor]:
        return self.run("target", inputs, state, room_for_updates=updates)

    def run_chunk(self, inputs: Sequence[Tensor], state: Sequence[Tensor], committed: int | None) -> Sequence[Tensor]:
        return self.run("target", inputs, state, committed=committed)

    @contextmanager
    def active(self) -> Iterator[None]:
        usual = torch.get_num_threads()
        torch.set_num_threads(self.threads)
        try:
            with super().active():
                yield
        finally:
            torch.set_num_threads(usual)
