"""Whether some models fit a card, and if not, what would."""

import math
from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from dflash_trt.base.errors import SettingError
from dflash_trt.bundle.limits import Limits
from dflash_trt.bundle.shares import MOST_RANKS
from dflash_trt.quant.kinds import INT4, INT8
from dflash_trt.runtime.sizing.plan import Footprint

SHORTEST_USEFUL = 1024  # tokens. A shorter context is not suggested


@dataclass(frozen=True)
class Fit:
    gpu_memory_bytes: int
    needed_bytes: int
    fits: bool
    longest_context: int  # with the same number of slots. It is 0 if none fits
    would_fit_with: list[str]  # flags, each entry being enough by itself


def fit(footprint: Footprint, limits: Limits, available: int) -> Fit:
    """`limits` are a GPU's, from `Limits.on_gpu`."""
    needed = footprint.plan(limits).total_bytes
    remedies = _remedies(footprint, limits, available) if needed > available else []
    return Fit(available, needed, needed <= available, _longest(footprint, limits, available), remedies)


def _remedies(footprint: Footprint, limits: Limits, available: int) -> list[str]:
    remedies = _smaller_limits(footprint, limits, available)
    if footprint.has_our_kernels and _fits(footprint, replace(limits, kv_cache_dtype=INT8.name), available):
        remedies.append("--kv-cache-dtype int8")
    for kind in (INT8.name, INT4.name):
        smaller = replace(footprint, quantization=kind)
        if smaller.weights_bytes >= footprint.weights_bytes:
            continue
        if _fits(smaller, limits, available):
            remedies.append(f"--quantize {kind}")
            break
        remedies += [f"--quantize {kind} {flags}" for flags in _smaller_limits(smaller, limits, available)]
    if ranks := _fewest_gpus(footprint, limits, available):
        remedies.append(f"--tensor-parallel-size {ranks}")
    if not remedies and (ranks := _fewest_gpus(replace(footprint, quantization=INT4.name), limits, available)):
        remedies.append(f"--quantize {INT4.name} --tensor-parallel-size {ranks}")
    return remedies or [f"--gpu-memory {math.ceil(footprint.plan(limits).total_bytes / 1e9)}"]


def _fewest_gpus(footprint: Footprint, limits: Limits, available: int) -> int | None:
    """Of those that are more than it has."""
    for ranks in range(footprint.stack.ranks + 1, MOST_RANKS + 1) if footprint.is_on_a_gpu else ():
        with suppress(SettingError):
            if _fits(footprint.among(ranks), limits, available):
                return ranks
    return None


def _smaller_limits(footprint: Footprint, limits: Limits, available: int) -> list[str]:
    """A shorter context, fewer slots, or failing those one slot with a shorter context."""
    length, is_shared = _longest(footprint, limits, available), limits.whole_requests < limits.max_num_seqs
    shorter = f"--max-model-len {length}" + f" --max-total-tokens {length * limits.whole_requests}" * is_shared
    slots = _largest(limits.max_num_seqs, lambda count: _fits(footprint, limits.for_slots(count), available))
    remedies = [shorter] if length >= SHORTEST_USEFUL else []
    remedies += [f"--max-num-seqs {slots}"] if slots else []
    if footprint.has_our_kernels and _fits(
        footprint, replace(limits, max_total_tokens=limits.max_model_len), available
    ):
        remedies.append(f"--max-total-tokens {limits.max_model_len}")
    if not remedies and (alone := _longest(footprint, limits.for_slots(1), available)) >= SHORTEST_USEFUL:
        return [f"--max-num-seqs 1 --max-model-len {alone}"]
    return remedies


def _longest(footprint: Footprint, limits: Limits, available: int) -> int:
    """The pool goes on holding as many whole requests."""

    def fits(length: int) -> bool:
        own = replace(limits, max_model_len=length, max_total_tokens=length * limits.whole_requests)
        return _fits(footprint, own, available)

    return _largest(footprint.stack.max_positions, fits)


def _fits(footprint: Footprint, limits: Limits, available: int) -> bool:
    return footprint.plan(limits).total_bytes <= available


def _largest(most: int, is_small_enough: Callable[[int], bool]) -> int:
    """From 1 to `most`, or else 0."""
    return bisect_left(range(1, most + 1), True, key=lambda size: not is_small_enough(size))
