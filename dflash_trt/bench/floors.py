"""Rounds and a prompt on random weights, each beside the least time that the card allows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from dflash_trt.backends.base import Backend
from dflash_trt.backends.torch.backend import TorchBackend
from dflash_trt.base.device import device_memory, is_gpu, peak_bandwidth, peak_flops, wall_seconds, within_reach
from dflash_trt.base.errors import DFlashError
from dflash_trt.base.machine import host_memory
from dflash_trt.base.options import Options
from dflash_trt.bench.synthetic import RandomWeights, random_tables
from dflash_trt.bundle.limits import LimitArgs, Limits
from dflash_trt.bundle.manifest import Manifest
from dflash_trt.bundle.ngram_table import NgramTable, RowLayout
from dflash_trt.decode.decoder import Decoder
from dflash_trt.decode.plan import PLAIN, Plan
from dflash_trt.decode.scoring import prefill_anew
from dflash_trt.models.layers.attention import Attention
from dflash_trt.models.layers.experts import StackedLinear
from dflash_trt.models.layers.linear import Linear
from dflash_trt.models.state import stateful_modules
from dflash_trt.ops.operation import ROUND_ROWS
from dflash_trt.ops.rows import DECODE_ROWS
from dflash_trt.ops.sampling.sampling import SamplingFeatures
from dflash_trt.runtime.loading import Models
from dflash_trt.runtime.sizing.fit import host_refusal
from dflash_trt.runtime.sizing.plan import Footprint

TREE = Plan(ROUND_ROWS, branching=True)
GREEDY, SAMPLED = SamplingFeatures(), SamplingFeatures(sampling=True, filters=True)
LARGEST_COSTS = 8


@dataclass(frozen=True)
class Lengths:
    """The tokens of an agent's conversation."""

    short: int = 4000
    first_prompt: int = 12000
    long: int = 100_000


def random_models(manifest: Manifest, limits: Limits, device: torch.device) -> Models:
    footprint = Footprint.of(manifest).on(device)
    if (plan := footprint.plan(limits)).total_bytes > device_memory(device):
        raise DFlashError(f"It needs {plan}, which does not fit.")
    if refusal := host_refusal(footprint, host_memory(), device_memory(device)):
        raise DFlashError(refusal)
    weights = {graph: RandomWeights(manifest, graph, device) for graph in manifest.graphs}
    tables = {name: within_reach(table, device) for name, table in random_tables(manifest).items()}
    ngrams = None
    if layout := RowLayout.of(manifest):
        words = torch.zeros(layout.settings.rows, layout.words, dtype=torch.int32)
        ngrams = NgramTable(layout, within_reach(words, device), tables)
    backend = TorchBackend(manifest, weights, limits, device)
    return Models(backend, tables, None, limits, ngrams=ngrams)  # type: ignore[arg-type]


def report_of(backend: Backend, times: list[tuple[str, float, float]]) -> dict[str, Any]:
    """Report each piece of work's name, seconds and floor, and what they ran on."""
    device = backend.device
    return {
        "kernels": {str(problem): vars(choice) for problem, choice in backend.kernel_choices.items()},
        "peaks": {"bytes_a_second": peak_bandwidth(device), "operations_a_second": peak_flops(device, backend.dtype)},
        "stages_without_graphs": backend.runner.failed_stages,
        "times": [{"work": name, "seconds": seconds, "floor_seconds": floor} for name, seconds, floor in times],
    }


def times_beside_floors(manifest: Manifest, device: torch.device, lengths: Lengths, cache_type: str) -> dict[str, Any]:
    """Time a first prompt and a long one, and each kind of round after a short context and after the long one."""
    long = min(lengths.long, manifest.target.max_positions - 64)
    limits = Limits.from_args(manifest.target, LimitArgs(long + 64, 1, kv_cache_dtype=cache_type)).on_gpu()
    models, times = random_models(manifest, limits, device), []
    backend, tokens = models.backend, torch.randint(manifest.target.vocab_size, (long,)).tolist()
    kinds = [PLAIN, Plan(manifest.depth + 1), TREE, Plan(DECODE_ROWS, branching=True)]
    with backend.active():
        decoder = models.decoder()

        def read(length: int) -> None:
            prefill_anew(decoder, 0, tokens[:length], backend.chunk_rows)

        for length, warm_ups in ((lengths.first_prompt, 1), (long, 0)):
            seconds = wall_seconds(partial(read, length), device, repeats=1, warm_ups=warm_ups)
            times.append((f"a prompt of {length:,} tokens", seconds, prompt_floor(backend, length)))
        decoder.slots.configure(0, Options(temperature=0.7, top_p=0.9), 0, [0], [], [])
        for length in (lengths.short, long):
            for kind, features in (*((kind, GREEDY) for kind in kinds), (TREE, SAMPLED)):
                name = f"a round of {kind}{', sampled,' * features.sampling} after {length:,} tokens"
                seconds = wall_seconds(partial(_round, decoder, kind, features, length), device)
                times.append((name, seconds, round_floor(backend, kind, 1, length)))
        with backend.runner.without_graphs():
            costs = {
                f"a round after {at:,}": partial(_round, decoder, TREE, GREEDY, at) for at in (lengths.short, long)
            }
            costs["a first prompt"] = partial(read, lengths.first_prompt)
            largest = {name: _largest_costs(work, device) for name, work in costs.items()}
    return report_of(backend, times) | {"largest_costs_seconds": largest}


def _round(decoder: Decoder, plan: Plan, features: SamplingFeatures, length: int) -> None:
    decoder.slots.length.fill_(length)
    decoder.launch(plan, features, 1, length).outcomes()


def prompt_floor(backend: Backend, length: int) -> float:
    """Give the seconds that the arithmetic of a prompt's products and of its full attention takes."""
    manifest = backend.manifest
    layers = (layer for layer in manifest.module("target").modules() if isinstance(layer, Attention))
    attention = sum(
        layer.query_size * min(length, 2 * layer.chosen_rows or length) for layer in layers if not layer.window
    )
    for_each_token = _weights_used(manifest, "target", 1)[0] + attention
    return 2 * length * for_each_token / peak_flops(backend.device, backend.dtype)


def round_floor(backend: Backend, plan: Plan, batch: int, length: int) -> float:
    """Give the seconds that a round takes to read its bytes, or for its products' arithmetic if that is longer."""
    weights = sum(_weights_used(backend.manifest, graph, 1)[0] for graph in _graphs_run(backend.manifest, plan))
    reading = round_bytes(backend, plan, batch, length) / peak_bandwidth(backend.device)
    return max(reading, 2 * batch * plan.rows * weights / peak_flops(backend.device, backend.dtype))


def round_bytes(backend: Backend, plan: Plan, batch: int, length: int) -> float:
    """Count the weights and the state that a round reads."""
    manifest, graphs = backend.manifest, _graphs_run(backend.manifest, plan)
    total = sum(_weights_used(manifest, graph, batch * plan.rows)[1] for graph in graphs)
    for layer in (layer for graph in graphs for layer in stateful_modules(manifest.module(graph))):
        rows = min(length, plan.rows * getattr(layer, "chosen_rows", 0) or length)  # if no two rows choose the same
        limits = Limits(rows, batch, 0, 1, rows * batch, backend.limits.kv_cache_dtype)
        total += limits.state_bytes([layer.state], backend.dtype)
    return total


def _graphs_run(manifest: Manifest, plan: Plan) -> list[str]:
    return ["target", "head", *["drafter", "draft_head" if manifest.draft_vocab_size else "head"] * plan.runs_drafter]


def _weights_used(manifest: Manifest, graph: str, rows: int) -> tuple[float, float]:
    """Count a graph's weights that so many rows go through, and their bytes. Experts are chosen at random."""
    count = size = 0.0
    for matrix in manifest.module(graph).modules():
        if isinstance(matrix, Linear):
            share = 1 - (1 - matrix.chosen / matrix.experts) ** rows if isinstance(matrix, StackedLinear) else 1
            format, itemsize = matrix.format(manifest.quantization), matrix.weight.itemsize
            count += share * matrix.weight.numel()
            size += share * matrix.weight.numel() * (format.bytes_per_weight(itemsize) if format else itemsize)
    return count, size


def _largest_costs(work: Callable[[], None], device: torch.device) -> dict[str, float]:
    """Profile the work, and give the seconds of its costliest kernels, or on a CPU of torch's operations."""
    on_cpu, kinds = not is_gpu(device), torch.profiler.ProfilerActivity
    with torch.profiler.profile(activities=[kinds.CPU if on_cpu else kinds.CUDA]) as profile:
        work()
    costs = {
        event.key[:80]: (event.self_cpu_time_total if on_cpu else event.self_device_time_total) / 1e6
        for event in profile.key_averages()
    }
    return dict(sorted(costs.items(), key=lambda cost: -cost[1])[:LARGEST_COSTS])
