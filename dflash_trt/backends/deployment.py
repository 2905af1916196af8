"""One way of running a bundle on this machine, and opening its backend."""

from contextlib import ExitStack
from dataclasses import dataclass, replace

import torch

from dflash_trt.backends.base import Backend, explaining_memory_errors
from dflash_trt.backends.ranks.group import TensorParallelGroup
from dflash_trt.backends.ranks.workers import Workers
from dflash_trt.backends.tensorrt.backend import TensorRtBackend
from dflash_trt.backends.trtllm.backend import TrtLlmBackend
from dflash_trt.base.device import devices_for
from dflash_trt.base.machine import default_threads
from dflash_trt.bundle.engine_sets import EngineSet
from dflash_trt.bundle.limits import Limits
from dflash_trt.bundle.manifest import Bundle


@dataclass(frozen=True)
class Deployment:
    backend: str
    device: torch.device
    limits: Limits  # that requests keep within
    engines: EngineSet | None = None  # which may still have to be built
    threads: int | None = None
    cuda_graphs: bool = True
    quantize_activations: bool = False
    language_model_only: bool = False

    def __str__(self) -> str:
        return f"{self.backend} with {self.engines.record.attention}" if self.engines else self.backend

    @property
    def kv_inject(self) -> str | None:
        return self.engines.record.kv_inject if self.engines else None

    @property
    def needs_build(self) -> bool:
        return self.engines is not None and not self.engines.is_built

    @property
    def backend_limits(self) -> Limits:
        """The limits of the backend's shapes. Engines keep those that they were built for, except the pool's size."""
        if self.engines is None:
            return self.limits
        return replace(self.engines.record.limits, max_total_tokens=self.limits.max_total_tokens)

    @property
    def allocated_limits(self) -> Limits:
        return self.backend_limits.for_slots(self.limits.max_num_seqs)

    def open(self, bundle: Bundle) -> Backend:
        """Load the models. With several ranks, this starts the others."""
        if self.engines:
            self.engines.require_intact()
        if bundle.manifest.ranks == 1:
            return self.open_rank(bundle, None)
        others = enumerate(devices_for(bundle.manifest.ranks, self.device)[1:], 1)
        orders = [(replace(self, device=device), replace(bundle, rank=rank)) for rank, device in others]
        workers = Workers(orders, self.device)
        with ExitStack() as unless_all_goes_well:
            unless_all_goes_well.callback(workers.close)
            backend = self.open_rank(bundle, workers.tp_group)
            workers.wait_until_ready()
            unless_all_goes_well.pop_all()
        backend.lead(workers)
        return backend

    @explaining_memory_errors()
    def open_rank(self, bundle: Bundle, tp_group: TensorParallelGroup | None) -> Backend:
        """Load the part that this process runs."""
        manifest, limits, device = bundle.manifest, self.backend_limits, self.device
        graphs = ["target"] if bundle.rank else list(manifest.graphs)
        if "tower" in graphs and (self.language_model_only or self.backend == "trtllm"):  # which takes only token ids
            graphs.remove("tower")
        threads = max(1, (self.threads or default_threads()) // manifest.ranks)
        if self.engines and self.backend == "trtllm":
            return TrtLlmBackend(manifest, self.engines, limits, device, graphs)
        if self.engines:
            return TensorRtBackend(manifest, self.engines, limits, device, self.cuda_graphs, graphs, tp_group)
        if self.backend == "onnxruntime":
            from dflash_trt.backends.onnxruntime.backend import OnnxRuntimeBackend

            return OnnxRuntimeBackend(bundle, limits, threads, graphs)
        from dflash_trt.backends.torch.backend import TorchBackend
        from dflash_trt.bundle.graphs import StoredWeights

        readers = {graph: StoredWeights(bundle, graph, device=device) for graph in graphs}
        settings = threads, self.cuda_graphs, self.quantize_activations
        return TorchBackend(manifest, readers, limits, device, *settings, tp_group)
