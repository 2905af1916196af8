"""The limits of a model that is run by its name, as far as its user has not given them."""

from dataclasses import replace

from dflash_trt.base.errors import DFlashError
from dflash_trt.base.machine import Gpu, device_memory, host_memory
from dflash_trt.bundle.limits import DEFAULT_POOL, Limits, PoolWishes
from dflash_trt.quant.kinds import INT8
from dflash_trt.runtime.sizing.fit import fit
from dflash_trt.runtime.sizing.plan import Footprint

# Memory goes to a long context first, which an agent cannot do without. Its side requests can wait their turn.
_ON_A_CPU = (2048, 4096, 8192, 16384, 24576, 32768)
_ON_A_GPU = (*_ON_A_CPU, *range(40960, 131073, 8192))
# What is left goes to these: slots, and how many requests of the whole length the pool holds.
_CROWDS_ON_A_CPU = ((2, 2), (4, 4))
_CROWDS_ON_A_GPU = ((2, 1), (4, 1), (4, 2), (4, 4), (8, 4), (8, 8))
SHORTEST_EXACT = 65536  # tokens. If the model's own type holds fewer, the cache is int8
GPU_RESERVE_BYTES = 10**9  # for the libraries' own memory, which the plan does not count
HOST_SHARE = 0.5  # of a machine's memory, which has other work too


def chosen_limits(
    footprint: Footprint, gpu: Gpu | None, length: int | None, slots: int | None, pool: PoolWishes = DEFAULT_POOL
) -> Limits:
    footprint = footprint.on(gpu.device if gpu else None)
    memory = device_memory(gpu.device) if gpu else host_memory()
    limits = largest_limits(footprint, memory, length, slots, pool)
    if (verdict := fit(footprint, limits, memory)).fits:
        return limits
    remedies = [flags for flags in verdict.would_fit_with if not flags.startswith("--gpu-memory")]
    raise DFlashError(
        f"This model needs {footprint.plan(limits)} for {limits.max_model_len:,} tokens, and "
        f"{'the GPU' if gpu else 'this machine'} has {memory / 1e9:.1f} GB. "
        + (f"It would fit with {', or with '.join(remedies)}." if remedies else "Use a smaller model.")
    )


def largest_limits(
    footprint: Footprint, memory: int, length: int | None, slots: int | None, pool: PoolWishes
) -> Limits:
    """That leave some of that memory to spare. If none does, the smallest."""
    budget = memory - GPU_RESERVE_BYTES if footprint.is_on_a_gpu else int(HOST_SHARE * memory)

    def fitting(pool: PoolWishes) -> list[Limits]:
        candidates = _candidates(footprint, length, slots, pool)
        return [limits for limits in candidates if footprint.plan(limits).total_bytes <= budget]

    found = fitting(pool)
    if footprint.is_on_a_gpu and footprint.has_our_kernels:
        enough = min(SHORTEST_EXACT, _candidates(footprint, length, slots, pool)[-1].max_model_len)
        if footprint.plan(Limits.resolve(footprint.stack, enough, 1).on_gpu()).total_bytes > budget:
            found = fitting(replace(pool, kv_cache_dtype=INT8.name)) or found
    return found[-1] if found else _candidates(footprint, length, slots, pool)[0]


def _candidates(footprint: Footprint, length: int | None, slots: int | None, pool: PoolWishes) -> list[Limits]:
    """From the smallest to the largest."""
    lengths, crowds = (_ON_A_GPU, _CROWDS_ON_A_GPU) if footprint.is_on_a_gpu else (_ON_A_CPU, _CROWDS_ON_A_CPU)
    most = min(footprint.stack.max_positions, pool.max_total_tokens or lengths[-1])
    has_pool = footprint.is_on_a_gpu and footprint.has_our_kernels
    candidates = []
    for own, count, whole in [*((own, 1, 1) for own in lengths), *((lengths[-1], *crowd) for crowd in crowds)]:
        own, count = length or min(own, most), slots or count
        total = pool.max_total_tokens or own * (whole if has_pool else count)
        limits = Limits.resolve(footprint.stack, own, count, replace(pool, max_total_tokens=total))
        candidates.append(limits.on_gpu() if footprint.is_on_a_gpu else limits)
    return candidates
