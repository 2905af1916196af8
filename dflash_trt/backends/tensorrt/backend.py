"""TensorRT engines over preallocated buffers, on one stream."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dflash_trt.backends.base import Backend, copy_all
from dflash_trt.backends.capabilities import Capabilities
from dflash_trt.backends.ranks.group import TensorParallelGroup
from dflash_trt.base.device import current_stream
from dflash_trt.base.digests import is_intact, write_digest
from dflash_trt.base.errors import DFlashError
from dflash_trt.base.files import mapped
from dflash_trt.base.staging import staged_file
from dflash_trt.bundle.engine_sets import EngineSet, engine_stem
from dflash_trt.bundle.graph_io import Port
from dflash_trt.bundle.limits import LARGE_BATCH, Limits
from dflash_trt.bundle.manifest import Manifest
from dflash_trt.engines.dtypes import torch_dtype
from dflash_trt.engines.library import RTX, import_tensorrt
from dflash_trt.engines.placeholders import has_placeholders, refit
from dflash_trt.ops.rows import DECODE_ROWS


class TensorRtBackend(Backend):
    name = "tensorrt"
    capabilities = Capabilities(min_rows=2, specialises_shapes=True)  # a profile that admits one row doubles the engine

    def __init__(
        self,
        manifest: Manifest,
        engines: EngineSet,
        limits: Limits,
        device: torch.device,
        cuda_graphs: bool = True,
        graphs: Sequence[str] | None = None,
        tp_group: TensorParallelGroup | None = None,
    ) -> None:
        record, graphs = engines.record, graphs or manifest.graphs
        super().__init__(manifest, limits, device, cuda_graphs, record.kv_inject == "plugin", tp_group, graphs)
        writes_ssm_state = self.signatures["target"].writes_ssm_state
        self.capabilities = replace(self.capabilities, prefill_writes_ssm_state=writes_ssm_state)
        self.engine_set, self._trt = engines, import_tensorrt(record.flavour)
        self.runner.reads_span = record.reads_span(manifest)
        if record.kv_inject == "plugin" and not record.embedded:
            from dflash_trt.engines.plugin import register

            register(self._trt)
        self._logger = self._trt.Logger(self._trt.Logger.WARNING)
        self._runtime = self._trt.Runtime(self._logger)
        self._inputs = {graph: record.inputs_of(self.signatures[graph], manifest) for graph in graphs}
        self._engines = {graph: self._load(graph) for graph in graphs}
        # Engines run one after another, so all their contexts share one scratch buffer.
        scratch = max(engine.device_memory_size_v2 for engine in self._engines.values())
        self._scratch = torch.empty(max(scratch, 1), dtype=torch.uint8, device=device)
        self._contexts: dict[object, Any] = {}
        self._layouts: dict[int, object] = {}  # what each context was last bound to
        self._kernel_caches: dict[str, Any] = {}
        self._runtime_configs: list[Any] = []
        self._decode_rows = self.limits.largest(manifest.depth)["S"]
        for graph in graphs:  # those for work outside CUDA graphs, so that no request waits for one
            for profile, _ in enumerate(self.limits.profiles(graph)):
                self._context(graph, profile, {})

    @property
    def identity(self) -> object:
        return super().identity, self.engine_set.record.model_dump()

    def run(self, graph: str, inputs: Sequence[Tensor], state: Sequence[Tensor] = ()) -> Sequence[Tensor]:
        signature = self.signatures[graph]
        staged, outputs = self.runner.buffers(graph, inputs)
        copy_all(staged, inputs)
        given = dict(zip(signature.all_inputs, [*staged, *state], strict=True))
        bound = {name: given[name] for name in self._inputs[graph]}
        results = dict(zip(signature.all_outputs, [*outputs, *signature.caches_of(state)], strict=True))

        context = self._context(graph, self._profile(graph, staged[0]), bound)
        layout = _layout(bound)
        if self._layouts.get(id(context)) != layout:
            for name, tensor in bound.items():
                _require(context.set_input_shape(name, tuple(tensor.shape)), f"take {list(tensor.shape)} for {name}")
            for name, tensor in (bound | results).items():
                _require(context.set_tensor_address(name, tensor.data_ptr()), f"bind {name}")
            self._layouts[id(context)] = layout
        with self.phases(f"{graph} graph"):
            _require(context.execute_async_v3(self.stream_handle), f"run the {graph} engine")
        return outputs

    def save_compiled_kernels(self) -> None:
        for graph, cache in self._kernel_caches.items():
            # A bundle that cannot be written to only means compiling again.
            with suppress(DFlashError):
                with staged_file(path := self._path(graph, ".kernels")) as temporary:
                    temporary.write_bytes(cache.serialize())
                write_digest(path)

    def _path(self, graph: str, suffix: str) -> Path:
        return self.engine_set.path(engine_stem(graph, self.tp_group.rank if self.tp_group else 0) + suffix)

    def _profile(self, graph: str, first_input: Tensor) -> int:
        profiles = self.limits.profiles(graph)
        if "prefill" in profiles and first_input.shape[1] > self._decode_rows:
            return profiles.index("prefill")
        is_large = first_input.shape[:-1].numel() > LARGE_BATCH * DECODE_ROWS // 2
        return profiles.index("large batch") if is_large and "large batch" in profiles else 0

    @property
    def stream_handle(self) -> int:
        """The current stream. That is the runner's, except while a deployment is being timed."""
        return int(current_stream(self.device).cuda_stream) if self.runner.stream else 0

    def _context(self, graph: str, profile: int, bound: dict[str, Tensor]) -> Any:
        # A CUDA graph is void once its context changes, so each recorded layout keeps its own.
        recording = self.runner.recording
        key = (graph, profile, _layout(bound) if recording else None)
        if key not in self._contexts:
            context = self._engines[graph].create_execution_context(self._context_setting(graph, recording))
            _require(context is not None, f"create a context for the {graph} engine")
            _require(context.set_optimization_profile_async(profile, self.stream_handle), "select a profile")
            context.set_device_memory(self._scratch.data_ptr(), len(self._scratch))
            if self.tp_group and graph == "target":  # which waits for all ranks, and they make the same contexts
                _require(context.set_communicator(self.tp_group.communicator()), "join the other ranks")
            self._contexts[key] = context
        return self._contexts[key]

    def _context_setting(self, graph: str, recording: bool) -> Any:
        """Give the setting for a context that uses our scratch buffer, and shares TensorRT-RTX's compiled kernels."""
        strategy = self._trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if self.engine_set.record.flavour != RTX:
            return strategy
        config = self._engines[graph].create_runtime_config()
        config.set_execution_context_allocation_strategy(strategy)
        if recording:  # by default it runs a slow kernel until a shape's own is ready, and that would be recorded
            eager = self._trt.DynamicShapesKernelSpecializationStrategy.EAGER
            config.dynamic_shapes_kernel_specialization_strategy = eager
        if graph not in self._kernel_caches:
            self._kernel_caches[graph] = config.create_runtime_cache()
            if is_intact(saved := self._path(graph, ".kernels")):  # one from another device is simply rejected
                self._kernel_caches[graph].deserialize(saved.read_bytes())
        _require(config.set_runtime_cache(self._kernel_caches[graph]), "share compiled kernels")
        self._runtime_configs.append(config)  # it must outlive its context
        return config

    def _load(self, graph: str) -> Any:
        path, signature = self._path(graph, ".engine"), self.signatures[graph]
        with mapped(path) as data:
            engine = self._runtime.deserialize_cuda_engine(data)
        if engine is None:
            raise DFlashError(f"TensorRT cannot load {path}. Free GPU memory, or run `dflash-trt build` again.")
        ports, fixed = self._inputs[graph] | signature.all_outputs, self.limits.state_sizes(signature.layers)
        found = {engine.get_tensor_name(index) for index in range(engine.num_io_tensors)}
        # Past this point a wrong type or size gives wrong numbers and no error.
        for name in sorted(found | ports.keys()):
            if name not in found or name not in ports or not _matches(engine, name, ports[name], fixed):
                raise DFlashError(
                    f"{path} does not match the bundle in its tensor `{name}`. Run `dflash-trt build` again."
                )
        if self.engine_set.record.is_stripped(graph) and has_placeholders(self.manifest.module(graph)):
            refit(self._trt, engine, self._logger, self.engine_set.bundle_folder / f"{graph}.weights")
        if graph == "tower":  # it is seldom used, so its weights stay on the host and leave their room to the cache
            engine.weight_streaming_budget_v2 = 0
        return engine


def _matches(engine: Any, name: str, port: Port, fixed: dict[str, int]) -> bool:
    theirs, ours = tuple(engine.get_tensor_shape(name)), [fixed.get(str(size), size) for size in port.shape]
    sizes_fit = all(size in (-1, wanted) or isinstance(wanted, str) for size, wanted in zip(theirs, ours, strict=False))
    return sizes_fit and len(theirs) == len(ours) and torch_dtype(engine.get_tensor_dtype(name)) == port.dtype


def _layout(bound: dict[str, Tensor]) -> object:
    return tuple((tensor.shape, tensor.data_ptr()) for tensor in bound.values())


def _require(succeeded: bool, action: str) -> None:
    """Raise an error if a call has failed. TensorRT reports that by its return value, and the reason in its log."""
    if not succeeded:
        raise DFlashError(f"TensorRT failed to {action}; its log above says why. Try --backend torch.")
