"""Which way of running a model is the fastest here. A few of its layers are built, checked and timed in each."""

import math
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from dflash_trt.backends.base import Backend
from dflash_trt.backends.tensorrt.backend import TensorRtBackend
from dflash_trt.backends.torch.backend import TorchBackend
from dflash_trt.base.errors import DFlashError
from dflash_trt.base.machine import release_memory
from dflash_trt.base.progress import log
from dflash_trt.bundle.engine_sets import EngineRecord
from dflash_trt.bundle.graphs import StoredWeights
from dflash_trt.bundle.limits import Limits
from dflash_trt.bundle.manifest import Bundle, Manifest
from dflash_trt.engines.build import build_graphs
from dflash_trt.export.writer import write_graph_files
from dflash_trt.ops import trials
from dflash_trt.ops.operation import ROUND_ROWS, TURN_PROMPT_ROWS, TURN_ROUNDS, Random
from dflash_trt.ops.tree.layout import chain_layout
from dflash_trt.verify.expected import CONTEXT, TOLERANCES, relative_error

TORCH_ROUTE = "torch"
TURN_CONTEXT = 32768  # the tokens before the turn that is timed


def routes_by_speed(bundle: Bundle, records: Sequence[EngineRecord], device: torch.device) -> list[str]:
    """`TORCH_ROUTE`, and the `attention` of those records that agree with torch, the fastest first."""
    length = min(records[0].limits.max_model_len, TURN_CONTEXT)
    limits = Limits(length, 1, max_total_tokens=length, kv_cache_dtype=records[0].limits.kv_cache_dtype)
    weights, seconds = StoredWeights(bundle, "target"), dict[str, float]()
    with tempfile.TemporaryDirectory(dir=bundle.folder, prefix=".trial", suffix=".partial") as folder:
        sample = Bundle(Path(folder), _first_layers(bundle.manifest))
        write_graph_files(sample.folder, "target", weights, sample.manifest, lambda _: None)
        expected, torch_seconds = _run(TorchBackend(sample.manifest, {"target": weights}, limits.on_gpu(), device))
        for record in records:
            if not record.embedded and record.model_copy(update={"embedded": True}).attention in seconds:
                continue  # the plugin has worked in its better form, and both run the same kernels
            try:
                own = record.model_copy(update={"limits": replace(record.limits, max_model_len=length).for_slots(1)})
                seconds[record.attention] = _engine_seconds(sample, own, device, expected)
            except Exception as error:  # TensorRT, Triton and a C compiler can each fail in their own way
                log.warning("Leaving out %s: %.300s", record.attention, error)
            release_memory()
    seconds[TORCH_ROUTE] = torch_seconds
    for route, taken in seconds.items():
        log.info("With %s, %d layers take %.0f ms of a turn.", route, sample.manifest.target.layers, taken * 1e3)
    return sorted(seconds, key=seconds.__getitem__)


def _first_layers(manifest: Manifest) -> Manifest:
    """As many as hold every kind of state, with their matrices as the bundle holds them, and no drafter."""
    states = manifest.state["target"]
    layers = max(min(2, len(states)), *(states.index(state) + 1 for state in states))
    changes = {"target": manifest.target.model_copy(update={"layers": layers}), "drafter": None}
    return manifest.with_stored_formats().model_copy(update=changes).with_declared_state()


def _engine_seconds(sample: Bundle, record: EngineRecord, device: torch.device, expected: Tensor) -> float:
    engines = build_graphs(sample, record, ["target"], sample.folder)
    found, seconds = _run(TensorRtBackend(sample.manifest, engines, device, cuda_graphs=False, graphs=["target"]))
    error = relative_error(found, expected, outliers=CONTEXT // 8)
    if not (found.isfinite().all() and error <= TOLERANCES[sample.manifest.dtype]):
        raise DFlashError(f"its results are {f'off by {error:.2g}' if math.isfinite(error) else 'not finite'}.")
    return seconds


def _run(backend: Backend) -> tuple[Tensor, float]:
    """The hidden states of a short prompt, and the seconds of a turn."""
    device, limits = backend.device, backend.limits
    chunk_rows = limits.largest_prefill(backend.manifest.depth)["S"]
    backend.runner.recording = True  # so that TensorRT-RTX compiles each shape's own kernels before it is timed

    with backend.active():
        state = backend.new_state("target", 1).tensors(slice(1))
        embeddings = Random(device).normal(1, chunk_rows, backend.manifest.target.hidden_size, dtype=backend.dtype)

        def step(rows: int, end: int) -> Callable[[], Tensor]:
            position, span = (
                torch.full((1,), max(0, end - rows), device=device),
                backend.runner.span_for(max(end, rows)),
            )
            inputs = (embeddings[:, :rows], position, *chain_layout(1, rows, device), torch.arange(span, device=device))
            return lambda: backend.run("target", inputs, state)[0]

        hidden = step(min(CONTEXT, chunk_rows), 0)().to("cpu", torch.float32, copy=True)
        round_seconds, chunk_seconds = (
            trials.seconds(step(rows, limits.max_model_len)) for rows in (ROUND_ROWS, chunk_rows)
        )
    return hidden, TURN_ROUNDS * round_seconds + TURN_PROMPT_ROWS / chunk_rows * chunk_seconds
