"""ONNX Runtime on the CPU, running the bundle's graphs as they are, with caches updated in place."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import onnxruntime as ort
import torch
import torch.nn.functional as F
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass
from torch import Tensor

from dflash_trt.backends.base import Backend, copy_all
from dflash_trt.backends.capabilities import Capabilities
from dflash_trt.backends.onnxruntime.fused_experts import fuse_experts
from dflash_trt.backends.onnxruntime.gemm_problem import OURS, CpuGemmProblem
from dflash_trt.backends.onnxruntime.native.library import native_library
from dflash_trt.backends.onnxruntime.native.matrices import Narrow
from dflash_trt.backends.onnxruntime.native.rewriting import Operators
from dflash_trt.backends.onnxruntime.sessions import new_session
from dflash_trt.backends.onnxruntime.steady_attention import SUM_BLOCK, make_steady
from dflash_trt.backends.onnxruntime.widened_fp4 import widen_fp4
from dflash_trt.base.errors import DFlashError
from dflash_trt.base.onnx_builder import ONNX_TYPES
from dflash_trt.base.progress import progress_bar
from dflash_trt.bundle.graphs import StoredWeights, read_graph
from dflash_trt.bundle.limits import Limits
from dflash_trt.bundle.manifest import Bundle, Manifest
from dflash_trt.models.state import Cache
from dflash_trt.quant.kinds import INT4, INT8

MAX_BINDINGS = 128
_Binding = tuple[Any, list[Tensor], list[Tensor]]  # ONNX Runtime's, and the buffers of its inputs and outputs


class OnnxRuntimeBackend(Backend):
    name = "onnxruntime"

    def __init__(self, bundle: Bundle, limits: Limits, threads: int, graphs: Sequence[str] = ()) -> None:
        manifest, graphs = bundle.manifest, graphs or bundle.manifest.graphs
        super().__init__(manifest, limits, torch.device("cpu"), graphs=graphs)
        self.threads = threads
        library = native_library() if manifest.dtype == "float32" else None
        self._operators = Operators(library, threads) if library else None
        self._gemms: dict[torch.dtype, CpuGemmProblem] = {}
        self._allows_integer_kernels = manifest.quantization in (INT8.name, INT4.name) and _can_be_steady(manifest)
        self._has_our_attention = bool(library) and manifest.traits.attends_in_our_node
        with progress_bar("Loading", None, unit="graph", leave=False, iterable=graphs) as counted:
            self._sessions = {graph: self._session(bundle, graph) for graph in counted}
        self._bindings: dict[object, _Binding] = {}
        is_steadied = self.capabilities.quantizes_activations and manifest.dtype == "float32"
        if is_steadied and not self._has_our_attention:
            # Attention has several rows even in a plain step, if heads share their keys.
            min_rows = 1 if manifest.target.heads > manifest.target.kv_heads else 2
            self.capabilities = replace(self.capabilities, tree_barrier=SUM_BLOCK, min_rows=min_rows)
        self._pads_odd_rows = is_steadied and not self._odd_rows_are_steady()

    def _session(self, bundle: Bundle, graph: str) -> Any:
        model, manifest = read_graph(bundle, graph), bundle.manifest
        if self._operators:
            self._operators.take_gemms(model, StoredWeights(bundle, graph), self._is_faster_with_ours)
        if self._operators and self._has_our_attention:
            self._operators.take_attention(model)
        elif graph == "target" and self._allows_integer_kernels and manifest.dtype == "float32":
            make_steady(model, manifest.target)
        fuse_experts(model, manifest.target.hidden_size)
        RemoveUnusedNodesPass()(model)
        widen_fp4(model)
        RemoveUnusedNodesPass()(model)
        NameFixPass()(model)
        if self._allows_integer_kernels and any(node.op_type == "DequantizeLinear" for node in model.graph):
            self.capabilities = Capabilities(quantizes_activations=True)
        library = self._operators.library if self._operators else None
        try:
            return new_session(model, bundle.folder, self.threads, library, self._allows_integer_kernels)
        except Exception as error:  # its error types share no base
            raise DFlashError(
                f"ONNX Runtime {ort.__version__} cannot load {bundle.path(f'{graph}.onnx')}: {str(error)[:300]}. "
                "Upgrade it, check the bundle with `dflash-trt verify`, or use --backend torch."
            ) from None

    def _is_faster_with_ours(self, matrix: Narrow) -> bool:
        """Whether autotuning chooses our GEMM for the matrix. The first matrix of each type is tuned for them all."""
        assert self._operators is not None
        _, outputs, inputs = matrix.values.shape
        problem = CpuGemmProblem(
            matrix.dtype, outputs, inputs, self.threads, self._operators.library, self._allows_integer_kernels
        )
        return self.candidate_for(self._gemms.setdefault(matrix.dtype, problem)) == OURS

    @property
    def description(self) -> str:
        return f"{super().description}, {self.threads} threads" + ", with our kernels" * bool(self._operators)

    def run(self, graph: str, inputs: Sequence[Tensor], state: Sequence[Tensor] = ()) -> Sequence[Tensor]:
        if self._pads_odd_rows and graph in ("target", "head") and inputs[0].shape[:-1].numel() % 2:
            outputs = self._run(graph, _with_first_row_again(*inputs), state)
            return [output[..., :-1, :] for output in outputs]
        return self._run(graph, inputs, state)

    def _run(self, graph: str, inputs: Sequence[Tensor], state: Sequence[Tensor]) -> Sequence[Tensor]:
        key = (graph, tuple(map(Tensor.data_ptr, state)), *(x.shape for x in inputs))
        # Binding every layer's caches takes longer than the rest of a round's bookkeeping.
        found = self._bindings.pop(key) if key in self._bindings else self._bind(graph, inputs, state)
        binding, staged, outputs = self._bindings[key] = found  # last, as the one most recently used
        if len(self._bindings) > MAX_BINDINGS:
            del self._bindings[next(iter(self._bindings))]
        copy_all(staged, inputs)
        with self.phases(f"{graph} graph"):
            self._sessions[graph].run_with_iobinding(binding)
        return outputs

    @contextmanager
    def active(self) -> Iterator[None]:
        """Keep torch to this thread: its idle workers spin, on the cores that ONNX Runtime needs."""
        usual = torch.get_num_threads()
        torch.set_num_threads(1)
        # That call also set the default for threads to come, which another thread can set back.
        restore = threading.Thread(target=torch.set_num_threads, args=(usual,))
        restore.start()
        restore.join()
        try:
            with super().active():
                yield
        finally:
            torch.set_num_threads(usual)

    def _odd_rows_are_steady(self) -> bool:
        """Whether a row left over from pairs keeps its bits. Some CPUs' integer kernels sum it in another order."""
        rows = torch.randn(6, self.manifest.target.hidden_size, generator=torch.Generator().manual_seed(0))
        in_pairs = self._run("head", [rows], ())[0].clone()
        return all(torch.equal(self._run("head", [rows[:count]], ())[0], in_pairs[:count]) for count in (1, 3, 5))

    def _bind(self, graph: str, inputs: Sequence[Tensor], state: Sequence[Tensor]) -> _Binding:
        signature, binding = self.signatures[graph], self._sessions[graph].io_binding()
        staged, outputs = self.runner.buffers(graph, inputs)
        for bind, names, tensors in (
            (binding.bind_input, signature.all_inputs, [*staged, *state]),
            (binding.bind_output, signature.all_outputs, [*outputs, *signature.caches_of(state)]),
        ):
            for name, tensor in zip(names, tensors, strict=True):
                bind(name, "cpu", 0, int(ONNX_TYPES[tensor.dtype]), tensor.shape, tensor.data_ptr())
        return binding, staged, outputs


def _with_first_row_again(rows: Tensor, *layout: Tensor) -> list[Tensor]:
    """Give the head's or the target's inputs with one more row, which no other row sees."""
    order = [*range(rows.shape[-2]), 0]
    if not layout:
        return [rows[order]]
    position, depth, ancestors, span, *placed = layout
    padded = [rows[:, order], position, depth[:, order], F.pad(ancestors[:, order], (0, 1)), span]
    return padded + [placement[:, order] for placement in placed]


def _can_be_steady(manifest: Manifest) -> bool:
    """Whether the target can give the same last bits wherever the rounds end.

    Rings, recurrent layers and experts cannot. Nor can a matrix with zeros, which a checkpoint that came quantised
    may have. Integer kernels round the activations, and would make those bits matter.
    """
    target = manifest.target
    has_plain_caches = all(isinstance(state, Cache) for state in manifest.state["target"])
    return has_plain_caches and not target.experts and not target.full_layers() and not manifest.came_quantised
