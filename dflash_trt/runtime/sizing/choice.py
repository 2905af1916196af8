"""The length and the number of slots for a model that was given neither."""

from dflash_trt.base.errors import DFlashError
from dflash_trt.base.machine import Gpu, device_memory, host_memory
from dflash_trt.bundle.limits import Limits
from dflash_trt.runtime.sizing.fit import fit
from dflash_trt.runtime.sizing.plan import Footprint

# (length, slots), in the order in which memory is best spent. An agent needs a long context first.
# Then it gains from a few slots, since its side requests would else push its conversation out of the cache.
_ON_ANY_DEVICE = [(2048, 1), (4096, 1), (8192, 1), (16384, 1), (24576, 1), (32768, 1), (32768, 2), (32768, 4)]
_ON_A_GPU = [*_ON_ANY_DEVICE, (65536, 4), (131072, 4), (131072, 8)]
GPU_RESERVE_BYTES = 10**9  # for the libraries' own memory, which the plan does not count
HOST_SHARE = 0.5  # of a machine's memory, which has other work too


def chosen_limits(footprint: Footprint, gpu: Gpu | None, length: int | None, slots: int | None) -> Limits:
    """The largest that fit, keeping the length or the slots if they are given."""
    most, steps = footprint.stack.max_positions, _ON_A_GPU if gpu else _ON_ANY_DEVICE
    candidates = [Limits.resolve(footprint.stack, length or min(own, most), slots or count) for own, count in steps]
    if gpu:
        candidates = [limits.on_gpu() for limits in candidates]
    memory = device_memory(gpu.device) if gpu else host_memory()
    budget = memory - GPU_RESERVE_BYTES if gpu else int(HOST_SHARE * memory)
    if fitting := [limits for limits in candidates if footprint.plan(limits).total_bytes <= budget]:
        return fitting[-1]
    least = fit(footprint, candidates[0], memory)
    if least.fits:
        return candidates[0]
    remedies = [flags for flags in least.would_fit_with if not flags.startswith("--gpu-memory")]
    raise DFlashError(
        f"This model needs {footprint.plan(candidates[0])} for {candidates[0].max_model_len:,} tokens, and "
        f"{'the GPU' if gpu else 'this machine'} has {memory / 1e9:.1f} GB. "
        + (f"It would fit with {', or with '.join(remedies)}." if remedies else "Use a smaller model.")
    )
