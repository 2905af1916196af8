"""A model's first few layers, which are built, checked and timed in place of the whole."""

import math
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor

from dflash_trt.backends.base import Backend
from dflash_trt.backends.deployment import Deployment
from dflash_trt.backends.graph_verifier import GraphVerifier
from dflash_trt.backends.tensorrt.backend import TensorRtBackend
from dflash_trt.backends.torch.backend import TorchBackend
from dflash_trt.base.device import graph_seconds
from dflash_trt.base.errors import DFlashError
from dflash_trt.bundle.graphs import StoredWeights
from dflash_trt.bundle.limits import Limits
from dflash_trt.bundle.manifest import Bundle
from dflash_trt.engines.build import build_graphs
from dflash_trt.export.writer import write_graph_files
from dflash_trt.ops.operation import ROUND_ROWS, TURN_PROMPT_ROWS, TURN_ROUNDS, Random
from dflash_trt.ops.tree.layout import chain_layout
from dflash_trt.verify.expected import CONTEXT, TOLERANCES, relative_error

TURN_CONTEXT = 100_000  # the most tokens before the turn that is timed. Attention decides among routes only at length
FIRST_CHUNK = 40  # longer than any round, so that the step writes the SSM state too


class Sample:
    """A target's first layers, as many as hold every kind of state, with the bundle's matrices and no drafter."""

    def __init__(self, bundle: Bundle, folder: Path, like: Deployment) -> None:
        manifest, states = bundle.manifest, bundle.manifest.state["target"]
        layers = min(manifest.target.layers, max(2, *(states.index(state) + 1 for state in states)))
        changes = {"target": manifest.target.model_copy(update={"layers": layers, "tower": None}), "drafter": None}
        self._bundle = Bundle(folder, manifest.with_stored_formats().model_copy(update=changes).with_declared_state())
        self._weights, self._device = StoredWeights(bundle, "target", device=like.device), like.device
        length = min(like.backend_limits.max_model_len, TURN_CONTEXT)
        self._limits = Limits(length, 1, max_total_tokens=length, kv_cache_dtype=like.limits.kv_cache_dtype).on_gpu()
        write_graph_files(folder, "target", StoredWeights(bundle, "target"), self._bundle.manifest, lambda _: None)

    def turn_seconds(self, deployment: Deployment) -> float:
        """Time an agent's turn. Engines that disagree with torch raise an error."""
        expected, torch_seconds = self._on_torch
        if deployment.engines is None:
            return torch_seconds
        manifest, record = self._bundle.manifest, deployment.engines.record
        limits = replace(record.limits, max_model_len=self._limits.max_model_len).for_slots(1)
        record = record.model_copy(update={"limits": limits})
        engines = build_graphs(self._bundle, record, ["target"], self._bundle.folder)
        found, seconds = _run(TensorRtBackend(manifest, engines, limits, self._device, False, ["target"]))
        error = relative_error(found, expected, outliers=CONTEXT // 8)
        if not (found.isfinite().all() and error <= TOLERANCES[manifest.dtype]):
            raise DFlashError(f"Its results are {f'off by {error:.2g}' if math.isfinite(error) else 'not finite'}.")
        return seconds

    @cached_property
    def _on_torch(self) -> tuple[Tensor, float]:
        return _run(TorchBackend(self._bundle.manifest, {"target": self._weights}, self._limits, self._device))


def _run(backend: Backend) -> tuple[Tensor, float]:
    """Give the hidden states of a prompt's second chunk, and the seconds of a turn.

    That chunk depends on what the first has left in the caches, so a cache that is not updated in place shows.
    """
    device, limits, runner = backend.device, backend.limits, backend.runner
    chunk_rows = min(backend.chunk_rows, limits.largest_prefill(backend.manifest.depth)["S"])
    runner.recording = True  # so that TensorRT-RTX compiles each shape's own kernels before it is timed

    with backend.active():
        embedding = Random(device).normal(chunk_rows, backend.manifest.target.input_size, dtype=backend.dtype)
        target, position = GraphVerifier(backend, embedding, 1), torch.zeros(1, dtype=torch.long, device=device)
        for tokens in torch.arange(min(FIRST_CHUNK + CONTEXT, chunk_rows), device=device).split(FIRST_CHUNK):
            count, span = position.new_full((1,), len(tokens)), torch.arange(runner.span_for(64), device=device)
            target.prefill(slice(1), tokens[None], position, count, span, wants_logits=False)
            position = position + count
        hidden = target.prefilled.to("cpu", torch.float32, copy=True)

        def seconds(rows: int) -> float:
            committed = max(0, limits.max_model_len - rows)
            position = torch.full((1,), committed, device=device)
            span = torch.arange(runner.span_for(max(limits.max_model_len, rows)), device=device)
            inputs = (embedding[None, :rows], position, *chain_layout(1, rows, device), span)
            return graph_seconds(partial(backend.run_chunk, inputs, target.state.tensors(slice(1)), committed))

        return hidden, TURN_ROUNDS * seconds(ROUND_ROWS) + TURN_PROMPT_ROWS / chunk_rows * seconds(chunk_rows)
