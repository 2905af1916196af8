"""The limits of a model that is run by its name, as far as its user has not given them."""

from bisect import bisect_left
from dataclasses import replace

from dflash_trt.bundle.limits import LimitArgs, Limits
from dflash_trt.quant.kinds import INT8
from dflash_trt.runtime.sizing.plan import Footprint

# Memory goes to a long context first, which an agent cannot do without. Its side requests can wait their turn.
_ON_A_CPU = (2048, 4096, 8192, 16384, 24576, 32768)
_ON_A_GPU = (*_ON_A_CPU, *range(40960, 131073, 8192))
# What is left goes to slots, and then to the pool if there is one.
_SLOTS_ON_A_CPU, _SLOTS_WITHOUT_A_POOL, _SLOTS_WITH_A_POOL = (2, 4), (2, 4, 8), (2, 4, 8, 16, 32, 64)
FEW_SLOTS = 4  # More than these may take only half of what is left, or the pool would have no room for their requests
POOL_STEP = 8192  # tokens. A little more or less free memory then gives the same pool
POOL_SHARE = 0.95  # of a GPU's memory, up to which the pool grows. The plan's error grows with the slots
SHORTEST_EXACT = 65536  # tokens. If the model's own type holds fewer, the cache is int8
GPU_RESERVE_BYTES = 10**9  # for the libraries' own memory, which the plan does not count
HOST_SHARE = 0.5  # of a machine's memory, which has other work too


def largest_limits(footprint: Footprint, memory: int, wanted: LimitArgs) -> Limits:
    """Give the largest limits that leave some of that memory to spare, or the smallest if none does."""
    budget = memory - GPU_RESERVE_BYTES if footprint.is_on_a_gpu else int(HOST_SHARE * memory)

    def fitting(candidates: list[Limits]) -> list[Limits]:
        return [limits for limits in candidates if footprint.fits(limits, budget)]

    candidates = _candidates(footprint, wanted)
    found = fitting(candidates)
    if not (footprint.is_on_a_gpu and footprint.has_our_kernels):
        return found[-1] if found else candidates[0]

    enough = LimitArgs(min(SHORTEST_EXACT, candidates[-1].max_model_len), 1)
    if not fitting([Limits.from_args(footprint.stack, enough).on_gpu()]):
        found = fitting(_candidates(footprint, replace(wanted, kv_cache_dtype=INT8.name))) or found
    if not found:
        return candidates[0]
    halfway = (footprint.plan(found[-1].for_slots(1)).total_bytes + budget) // 2
    modest = [limits for limits in found if limits.max_num_seqs <= FEW_SLOTS or footprint.fits(limits, halfway)]
    limits = found[-1] if wanted.max_num_seqs else modest[-1]
    return (
        limits
        if wanted.max_total_tokens
        else _with_the_largest_pool(footprint, limits, min(budget, POOL_SHARE * memory))
    )


def _candidates(footprint: Footprint, wanted: LimitArgs) -> list[Limits]:
    """List the limits to choose from, from the smallest to the largest. A pool holds one whole request so far."""
    has_pool = footprint.is_on_a_gpu and footprint.has_our_kernels
    lengths = _ON_A_GPU if footprint.is_on_a_gpu else _ON_A_CPU
    crowds = _SLOTS_WITH_A_POOL if has_pool else _SLOTS_WITHOUT_A_POOL if footprint.is_on_a_gpu else _SLOTS_ON_A_CPU
    most = min(footprint.stack.max_positions, wanted.max_total_tokens or lengths[-1])
    candidates = []
    for length, slots in [*((length, 1) for length in lengths), *((lengths[-1], slots) for slots in crowds)]:
        length, slots = wanted.max_model_len or min(length, most), wanted.max_num_seqs or slots
        total = wanted.max_total_tokens or length * (1 if has_pool else slots)
        limits = Limits.from_args(footprint.stack, LimitArgs(length, slots, total, wanted.kv_cache_dtype))
        candidates.append(limits.on_gpu() if footprint.is_on_a_gpu else limits)
    return candidates


def _with_the_largest_pool(footprint: Footprint, limits: Limits, budget: float) -> Limits:
    whole = limits.max_model_len * limits.max_num_seqs
    sizes = [*range(limits.max_total_tokens + POOL_STEP, whole, POOL_STEP), whole]
    fit = bisect_left(
        sizes, True, key=lambda size: not footprint.fits(replace(limits, max_total_tokens=size), int(budget))
    )
    return replace(limits, max_total_tokens=sizes[fit - 1]) if fit else limits
