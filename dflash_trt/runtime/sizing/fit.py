"""Whether some models fit a card, and if not, what would."""

import math
from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from dflash_trt.base.errors import SettingError
from dflash_trt.bundle.limits import Limits
from dflash_trt.bundle.shards import MOST_RANKS
from dflash_trt.quant.kinds import INT4, INT8
from dflash_trt.runtime.sizing.plan import Footprint

SHORTEST_USEFUL = 1024  # tokens. A shorter context is not suggested
HOST_RESERVE_BYTES = 6 * 10**9  # beside pinned tables: for this process, the host tier and the system


def fit(footprint: Footprint, limits: Limits, available: int) -> dict[str, Any]:
    """Report whether the models fit a card. `limits` are a GPU's, from `Limits.on_gpu`."""
    needed = footprint.plan(limits).total_bytes
    return {
        "fits": needed <= available,
        "gpu_memory_bytes": available,
        "needed_bytes": needed,
        "longest_context": _longest(footprint, limits, available),  # with as many slots. It is 0 if none fits
        "would_fit_with": _remedies(footprint, limits, available) if needed > available else [],  # each enough alone
    }


def refusal(footprint: Footprint, limits: Limits, available: int) -> str:
    """Say that the models do not fit, and with which flags they would."""
    remedies = [flags for flags in _remedies(footprint, limits, available) if not flags.startswith("--gpu-memory")]
    return (
        f"This model needs {footprint.plan(limits)} for {limits.max_model_len:,} tokens, and "
        f"{'the GPU' if footprint.is_on_a_gpu else 'this machine'} has {available / 1e9:.1f} GB. "
        + (f"It would fit with {', or with '.join(remedies)}." if remedies else "Use a smaller model.")
    )


def host_refusal(footprint: Footprint, host_memory: int, gpu_memory: int) -> str | None:
    """Say so if the host has no room for a table of n-grams that is to be pinned there."""

    def needed(candidate: Footprint) -> int:
        return candidate.bytes_left_on_the_host + HOST_RESERVE_BYTES

    if not (footprint.is_on_a_gpu and footprint.ngrams_on_the_host_bytes) or needed(footprint) <= host_memory:
        return None
    shortest = Limits(SHORTEST_USEFUL, 1, max_total_tokens=SHORTEST_USEFUL).on_gpu()
    rounded = (replace(footprint, quantization=kind.name) for kind in (INT8, INT4))
    kinds = [each.quantization for each in rounded if needed(each) <= host_memory and each.fits(shortest, gpu_memory)]
    return (
        f"This model keeps a table of {footprint.ngram_bytes / 1e9:.1f} GB in the host's memory, for which the host "
        f"needs {needed(footprint) / 1e9:.0f} GB. It has {host_memory / 1e9:.1f} GB. "
        + (f"It would fit with --quantize {kinds[0]}." if kinds else "Use a machine with more memory.")
    )


def _remedies(footprint: Footprint, limits: Limits, available: int) -> list[str]:
    remedies = _smaller_limits(footprint, limits, available)
    if footprint.has_our_kernels and footprint.fits(replace(limits, kv_cache_dtype=INT8.name), available):
        remedies.append("--kv-cache-dtype int8")
    for kind in (INT8.name, INT4.name):
        smaller = replace(footprint, quantization=kind)
        if smaller.weights_bytes >= footprint.weights_bytes:
            continue
        if smaller.fits(limits, available):
            remedies.append(f"--quantize {kind}")
            break
        remedies += [f"--quantize {kind} {flags}" for flags in _smaller_limits(smaller, limits, available)]
    if not remedies and footprint.whole and footprint.whole.drafter:
        alone = footprint.without_drafter()
        further = [""] if alone.fits(limits, available) else _smaller_limits(alone, limits, available)
        remedies += [f"--draft none {flags}".rstrip() for flags in further]
    if ranks := _fewest_gpus(footprint, limits, available):
        remedies.append(f"--tensor-parallel-size {ranks}")
    if not remedies and (ranks := _fewest_gpus(replace(footprint, quantization=INT4.name), limits, available)):
        remedies.append(f"--quantize {INT4.name} --tensor-parallel-size {ranks}")
    return remedies or [f"--gpu-memory {math.ceil(footprint.plan(limits).total_bytes / 1e9)}"]


def _fewest_gpus(footprint: Footprint, limits: Limits, available: int) -> int | None:
    """Find the fewest GPUs that the models fit, among counts above the present one."""
    for ranks in range(footprint.stack.ranks + 1, MOST_RANKS + 1) if footprint.is_on_a_gpu else ():
        with suppress(SettingError):
            if footprint.among(ranks).fits(limits, available):
                return ranks
    return None


def _smaller_limits(footprint: Footprint, limits: Limits, available: int) -> list[str]:
    """List flags that would fit: a shorter context, fewer slots, or failing those one slot with a shorter context."""
    length, shares_pool = _longest(footprint, limits, available), limits.whole_requests < limits.max_num_seqs
    shorter = f"--max-model-len {length}" + f" --max-total-tokens {length * limits.whole_requests}" * shares_pool
    slots = _largest(limits.max_num_seqs, lambda count: footprint.fits(limits.for_slots(count), available))
    remedies = [shorter] if length >= SHORTEST_USEFUL else []
    remedies += [f"--max-num-seqs {slots}"] if slots else []
    if footprint.has_our_kernels and footprint.fits(replace(limits, max_total_tokens=limits.max_model_len), available):
        remedies.append(f"--max-total-tokens {limits.max_model_len}")
    if not remedies and (alone := _longest(footprint, limits.for_slots(1), available)) >= SHORTEST_USEFUL:
        return [f"--max-num-seqs 1 --max-model-len {alone}"]
    return remedies


def _longest(footprint: Footprint, limits: Limits, available: int) -> int:
    """Find the longest context that fits, with a pool that goes on holding as many whole requests."""

    def fits(length: int) -> bool:
        resized = replace(limits, max_model_len=length, max_total_tokens=length * limits.whole_requests)
        return footprint.fits(resized, available)

    return _largest(footprint.stack.max_positions, fits)


def _largest(most: int, is_small_enough: Callable[[int], bool]) -> int:
    """Find the largest size from 1 to `most` that is small enough, or else give 0."""
    return bisect_left(range(1, most + 1), True, key=lambda size: not is_small_enough(size))
