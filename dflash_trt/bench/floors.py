"""Rounds and a prompt on random weights, each beside the least time that the card allows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from dflash_trt.backends.torch.backend import TorchBackend
from dflash_trt.base.errors import DFlashError
from dflash_trt.base.machine import device_memory
from dflash_trt.base.options import Options
from dflash_trt.bench.synthetic import RandomWeights, fastest, random_tables
from dflash_trt.bundle.limits import Limits
from dflash_trt.bundle.manifest import Manifest
from dflash_trt.decode.decoder import Chunk, Decoder
from dflash_trt.decode.plan import PLAIN, Plan
from dflash_trt.models.layers.experts import StackedLinear
from dflash_trt.models.layers.linear import Linear
from dflash_trt.ops.operation import ROUND_ROWS
from dflash_trt.ops.sampling.sampling import Needs
from dflash_trt.runtime.loading import Models
from dflash_trt.runtime.sizing.plan import Footprint
from dflash_trt.runtime.tables import within_reach

TREE = Plan(ROUND_ROWS, branching=True)
LARGEST_COSTS = 8


@dataclass(frozen=True)
class Peaks:
    bytes_a_second: float
    operations_a_second: float

    @classmethod
    def measured(cls, device: torch.device, dtype: torch.dtype) -> "Peaks":
        side = 512 if device.type == "cpu" else 16384
        matrix = torch.ones(side, side, dtype=dtype, device=device)
        copy_s, product_s = (fastest(work, device, repeats=3) for work in (matrix.clone, lambda: matrix @ matrix))
        return cls(2 * matrix.nbytes / copy_s, 2 * side**3 / product_s)


def times_beside_floors(
    manifest: Manifest, device: torch.device, peaks: Peaks, prompt: int, context: int
) -> dict[str, Any]:
    """Of a prompt of so many tokens, and of rounds after it and after the longer context."""
    limits = Limits.resolve(manifest.target, context + 64, 1).on_gpu()
    if (plan := Footprint.of(manifest).on(device).plan(limits)).total_bytes > device_memory(device):
        raise DFlashError(f"It needs {plan}, which does not fit.")
    backend = TorchBackend(
        manifest, {graph: RandomWeights(manifest, graph, device) for graph in manifest.graphs}, limits, device
    )
    tables = {name: within_reach(table, device) for name, table in random_tables(manifest).items()}
    times = []
    with backend.active():
        decoder = Models(backend, tables, None, limits).decoder()  # type: ignore[arg-type]
        read = partial(_read_prompt, decoder, torch.randint(manifest.target.vocab_size, (prompt,)).tolist())
        floor = 2 * prompt * _weights_used(manifest, "target", 1)[0] / peaks.operations_a_second
        times.append((f"a prompt of {prompt:,} tokens", fastest(read, device, repeats=1), floor))
        decoder.configure(0, Options(temperature=0.7, top_p=0.9), 0, [0], [], [])
        for length in (prompt, context):
            for kind, needs in ((PLAIN, Needs()), (TREE, Needs()), (TREE, Needs(True, True))):
                name = f"a round of {kind}{', sampled,' * needs.sampling} after {length:,} tokens"
                floor = _round_bytes(manifest, kind, length) / peaks.bytes_a_second
                times.append((name, fastest(partial(_round, decoder, kind, needs, length), device), floor))
        with backend.runner.without_graphs():
            costs = {"a round": partial(_round, decoder, TREE, Needs(), prompt), "a prompt": read}
            largest = {name: _largest_costs(work, device) for name, work in costs.items()}
    return {
        "verdicts": {str(trial): f"{own.candidate}: {own.reason}" for trial, own in backend.verdicts.items()},
        "capture_failed": backend.runner.failed,
        "times": [{"work": name, "seconds": seconds, "floor_seconds": floor} for name, seconds, floor in times],
        "largest_costs_seconds": largest,
    }


def _read_prompt(decoder: Decoder, tokens: list[int]) -> None:
    decoder.restart(0)
    for start in range(0, len(tokens), rows := decoder.backend.limits.prefill_rows):
        decoder.prefill(0, [Chunk(start, tokens[start : start + rows])])


def _round(decoder: Decoder, plan: Plan, needs: Needs, length: int) -> None:
    decoder.slots.length.fill_(length)
    decoder.launch(plan, needs, 1, length)
    decoder.collect()


def _weights_used(manifest: Manifest, graph: str, rows: int) -> tuple[float, float]:
    """How many of a graph's weights that many rows go through, and their bytes. Experts are chosen at random."""
    count = size = 0.0
    for matrix in manifest.module(graph).modules():
        if isinstance(matrix, Linear):
            share = 1 - (1 - matrix.chosen / matrix.experts) ** rows if isinstance(matrix, StackedLinear) else 1
            format, itemsize = matrix.format(manifest.quantization), matrix.weight.itemsize
            count += share * matrix.weight.numel()
            size += share * matrix.weight.numel() * (format.bytes_per_weight(itemsize) if format else itemsize)
    return count, size


def _round_bytes(manifest: Manifest, plan: Plan, length: int) -> float:
    graphs = ["target", "head", *["drafter", "head"] * plan.runs_drafter]
    states = [state for graph in graphs for state in manifest.state.get(graph, ())]
    weights = sum(_weights_used(manifest, graph, plan.rows)[1] for graph in graphs)
    return weights + Limits(length, 1, prefill_rows=0).state_bytes(states, manifest.torch_dtype)


def _largest_costs(work: Callable[[], None], device: torch.device) -> dict[str, float]:
    """By kernel, or on a CPU by torch's operation."""
    on_cpu, kinds = device.type == "cpu", torch.profiler.ProfilerActivity
    with torch.profiler.profile(activities=[kinds.CPU if on_cpu else kinds.CUDA]) as profile:
        work()
    costs = {
        event.key[:80]: (event.self_cpu_time_total if on_cpu else event.self_device_time_total) / 1e6
        for event in profile.key_averages()
    }
    return dict(sorted(costs.items(), key=lambda cost: -cost[1])[:LARGEST_COSTS])
