"""ONNX Runtime on the CPU, running the bundle's graphs as they are, with caches updated in place."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import onnx_ir as ir
import onnxruntime as ort
import torch
import torch.nn.functional as F
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass
from torch import Tensor

from dflash_trt.backends.abilities import Abilities
from dflash_trt.backends.base import Backend, copy_all
from dflash_trt.backends.onnxruntime.fused_experts import fuse_experts
from dflash_trt.backends.onnxruntime.steady_attention import SUM_BLOCK, make_steady
from dflash_trt.backends.onnxruntime.widened_fp4 import widen_fp4
from dflash_trt.base.errors import DFlashError
from dflash_trt.base.onnx_builder import ONNX_TYPES
from dflash_trt.bundle.graphs import read_graph
from dflash_trt.bundle.limits import Limits
from dflash_trt.bundle.manifest import Bundle, Manifest
from dflash_trt.models.state import Cache
from dflash_trt.quant.kinds import INT4, INT8

MAX_BINDINGS = 128
_Binding = tuple[Any, list[Tensor], list[Tensor]]  # ONNX Runtime's, and the buffers of its inputs and outputs


class OnnxRuntimeBackend(Backend):
    name = "onnxruntime"

    def __init__(self, bundle: Bundle, limits: Limits, threads: int) -> None:
        super().__init__(bundle.manifest, limits, torch.device("cpu"))
        self.threads = threads
        self._sessions = {graph: _session(bundle, graph, threads) for graph in bundle.manifest.graphs}
        self._bindings: dict[object, _Binding] = {}
        self.abilities = Abilities(rounds_activations=_has_integer_kernels(bundle.manifest))
        self._pads_odd_rows = False
        if _needs_steady_attention(bundle.manifest):
            # Attention has several rows even in a plain step, if heads share their keys.
            min_rows = 1 if bundle.manifest.target.heads > bundle.manifest.target.kv_heads else 2
            self.abilities = replace(self.abilities, tree_barrier=SUM_BLOCK, min_rows=min_rows)
            self._pads_odd_rows = not self._odd_rows_are_steady()

    @property
    def description(self) -> str:
        return f"{super().description}, {self.threads} threads"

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
        """Some CPUs' integer kernels take rows in pairs, and sum a row that is left over in another order."""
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
    """The head's or the target's inputs with one more row, which no other row sees."""
    order = [*range(rows.shape[-2]), 0]
    if not layout:
        return [rows[order]]
    position, depth, ancestors, span = layout
    return [rows[:, order], position, depth[:, order], F.pad(ancestors[:, order], (0, 1)), span]


def session_options(threads: int) -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    options.enable_mem_pattern = False  # it would keep a plan for every shape ever run
    # Each graph has its own workers, which must stop spinning when the next graph starts.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    return options


def _can_be_steady(manifest: Manifest) -> bool:
    """The last bits that rings, recurrent layers and experts give depend on where the rounds end.

    So do those of a matrix with zeros, which a checkpoint that came quantised may have.
    """
    target = manifest.target
    has_plain_caches = all(isinstance(state, Cache) for state in manifest.state["target"])
    return has_plain_caches and not target.experts and not target.full_layers() and not manifest.came_quantised


def _has_integer_kernels(manifest: Manifest) -> bool:
    return manifest.quantization in (INT8.name, INT4.name) and _can_be_steady(manifest)


def _needs_steady_attention(manifest: Manifest) -> bool:
    return _has_integer_kernels(manifest) and manifest.dtype == "float32"


def _session(bundle: Bundle, graph: str, threads: int) -> Any:
    path, options = bundle.path(f"{graph}.onnx"), session_options(threads)
    model = read_graph(bundle, graph)
    if graph == "target" and _needs_steady_attention(bundle.manifest):
        make_steady(model, bundle.manifest.target)
    fuse_experts(model, bundle.manifest.target.hidden_size)
    RemoveUnusedNodesPass()(model)
    widen_fp4(model)
    for tidy in (RemoveUnusedNodesPass, NameFixPass):
        tidy()(model)
    if not _can_be_steady(bundle.manifest):  # integer kernels round activations, and would make those bits matter
        options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.parent.resolve()))
    try:
        return ort.InferenceSession(ir.to_proto(model).SerializeToString(), options, providers=["CPUExecutionProvider"])
    except Exception as error:  # its error types share no base
        raise DFlashError(
            f"ONNX Runtime {ort.__version__} cannot load {path}: {str(error)[:300]}. "
            "Upgrade it, check the bundle with `dflash-trt verify`, or use --backend torch."
        ) from None
