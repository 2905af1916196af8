"""Which backends can run here, and opening one."""

import shutil
from contextlib import ExitStack
from dataclasses import dataclass, replace
from importlib.util import find_spec

import torch

from dflash_trt.backends.base import Backend
from dflash_trt.backends.ranks.followers import Followers
from dflash_trt.backends.ranks.peers import Peers
from dflash_trt.backends.tensorrt.backend import TensorRtBackend
from dflash_trt.backends.trtllm.backend import TrtLlmBackend
from dflash_trt.backends.trtllm.library import trtllm_obstacle
from dflash_trt.base.errors import DFlashError, SettingError
from dflash_trt.base.machine import Gpu, default_threads, devices_for, find_gpu
from dflash_trt.base.progress import log
from dflash_trt.bundle.engine_sets import EngineSet
from dflash_trt.bundle.limits import DEFAULT_SERVING_SLOTS, Limits, PoolWishes
from dflash_trt.bundle.manifest import Bundle, Manifest
from dflash_trt.engines.library import find_engines, installed_flavours

ENGINE_BACKENDS = ("tensorrt", "trtllm")


def obstacles(backend: str, manifest: Manifest | None = None) -> list[str]:
    """What keeps a backend from running on this machine, each with its remedy."""
    found = []
    if backend in ENGINE_BACKENDS and not find_gpu():
        found.append(
            "torch sees no NVIDIA GPU: check the driver and that torch is a CUDA build, or use --backend onnxruntime"
        )
    if backend == "tensorrt" and not installed_flavours():
        found.append('TensorRT is not installed: in the checkout, run `pip install ".[tensorrt]"` or `".[rtx]"`')
    if backend == "trtllm" and (obstacle := trtllm_obstacle()):
        found.append(obstacle)
    if backend == "onnxruntime" and not find_spec("onnxruntime"):
        found.append("ONNX Runtime is not installed: with Python 3.11 or later, run `pip install onnxruntime`")
    if backend in ("onnxruntime", "trtllm") and manifest and manifest.ranks > 1:
        found.append("it has only one rank: use --backend torch, or leave out --tensor-parallel-size")
    if backend == "onnxruntime" and manifest and manifest.dtype == "bfloat16":
        found.append(
            "ONNX Runtime has no bfloat16 kernels for the CPU: export with --dtype float32, or use --backend torch"
        )
    return found


@dataclass(frozen=True)
class Route:
    """How a bundle is to run here."""

    backend: str
    device: torch.device
    limits: Limits
    engines: EngineSet | None = None

    @property
    def allocated_limits(self) -> Limits:
        """Engines have caches of the length that they were built for."""
        if self.engines is None:
            return self.limits
        built = self.engines.record.limits.for_slots(self.limits.max_num_seqs)
        return replace(built, max_total_tokens=self.limits.max_total_tokens)

    def open(self, bundle: Bundle, threads: int | None, cuda_graphs: bool, may_round: bool) -> Backend:
        """With several ranks, this starts the others."""
        if may_round and self.backend != "torch":
            raise SettingError("--quantize-activations needs --backend torch.")
        if self.engines:
            self.engines.require_intact()
        ranks = bundle.manifest.ranks
        settings = max(1, (threads or default_threads()) // ranks), cuda_graphs, may_round
        if ranks == 1:
            return self.open_own(bundle, *settings, None)
        others = enumerate(devices_for(ranks, self.device)[1:], 1)
        followers = Followers(
            [(replace(self, device=device), replace(bundle, rank=rank), *settings) for rank, device in others],
            self.device,
        )
        with ExitStack() as unless_all_goes_well:
            unless_all_goes_well.callback(followers.close)
            backend = self.open_own(bundle, *settings, followers.peers)
            followers.wait_until_ready()
            unless_all_goes_well.pop_all()
        backend.followers = followers
        return backend

    def open_own(
        self, bundle: Bundle, threads: int, cuda_graphs: bool, may_round: bool, peers: Peers | None
    ) -> Backend:
        """The part that this process runs."""
        if self.engines:
            backend = open_engines(bundle.manifest, self.engines, self.device, cuda_graphs, peers)
            backend.limits = replace(backend.limits, max_total_tokens=self.limits.max_total_tokens)
            return backend
        if self.backend == "onnxruntime":
            from dflash_trt.backends.onnxruntime.backend import OnnxRuntimeBackend

            return OnnxRuntimeBackend(bundle, self.limits, threads)
        from dflash_trt.backends.torch.backend import TorchBackend
        from dflash_trt.bundle.graphs import StoredWeights

        readers = {graph: StoredWeights(bundle, graph) for graph in _graphs_of(bundle.manifest, peers)}
        return TorchBackend(bundle.manifest, readers, self.limits, self.device, threads, cuda_graphs, may_round, peers)


def open_engines(
    manifest: Manifest, engines: EngineSet, device: torch.device, cuda_graphs: bool, peers: Peers | None
) -> Backend:
    if engines.record.target_backend == "trtllm":
        return TrtLlmBackend(manifest, engines, device)
    return TensorRtBackend(manifest, engines, device, cuda_graphs, _graphs_of(manifest, peers), peers)


def _graphs_of(manifest: Manifest, peers: Peers | None) -> tuple[str, ...]:
    return ("target",) if peers and peers.rank else manifest.graphs


def route_for(
    bundle: Bundle, name: str, length: int | None, slots: int | None, default_slots: int | None, pool: PoolWishes
) -> Route:
    """With no number of slots at all, it has as many as serving takes."""
    manifest, gpu = bundle.manifest, find_gpu()
    wanted = default_slots if slots is None else slots
    limits = Limits.resolve(manifest.target, length, DEFAULT_SERVING_SLOTS if wanted is None else wanted, pool)
    name = _best(bundle, gpu, length, slots, pool) if name == "auto" else name
    if found := obstacles(name, manifest):
        raise DFlashError(f"The {name} backend cannot run: {'; '.join(found)}.")
    if name == "onnxruntime":
        return Route(name, torch.device("cpu"), limits.without_pool())
    if name == "torch" or not gpu:
        return Route(name, gpu.device, limits.on_gpu()) if gpu else Route(name, torch.device("cpu"), limits)
    engines = find_engines(bundle, name, gpu.sm, length, slots, pool)
    built, total = engines.record.limits, pool.max_total_tokens
    length, slots = length or min(built.max_model_len, total or built.max_model_len), wanted or built.max_num_seqs
    within = replace(pool, max_total_tokens=total or built.max_total_tokens or None)
    limits = Limits.resolve(manifest.target, length, min(slots, built.max_num_seqs), within)
    if not built.max_total_tokens:
        return Route(name, gpu.device, limits.without_pool(), engines)
    return Route(name, gpu.device, limits, engines)


def _best(bundle: Bundle, gpu: Gpu | None, length: int | None, slots: int | None, pool: PoolWishes) -> str:
    if not gpu:
        if shutil.which("nvidia-smi"):
            log.warning(
                "Running on the CPU: there is an NVIDIA driver, but torch sees no GPU. See `dflash-trt doctor`."
            )
        return "torch" if obstacles("onnxruntime", bundle.manifest) or pool.kv_cache_dtype != "auto" else "onnxruntime"
    reasons = []
    for name in ENGINE_BACKENDS:
        if not obstacles(name):
            try:
                find_engines(bundle, name, gpu.sm, length, slots, pool)
                return name
            except DFlashError as error:
                reasons.append(error)
    log.warning(
        "Using torch. %s", reasons[0] if reasons else "With TensorRT installed, `dflash-trt build` makes engines."
    )
    return "torch"
