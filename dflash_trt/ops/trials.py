"""No kernel is trusted. On the device at hand, each is checked against its torch function and timed against it."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import pairwise
from statistics import median

import torch
from torch import Tensor

from dflash_trt.base.progress import log
from dflash_trt.ops.operation import TORCH, TRITON, Trial

TIMED_RUNS = 7
_TOLERANCES = {torch.float32: 2e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}


@dataclass(frozen=True)
class Verdict:
    candidate: str  # that does the work
    reason: str


def obstacle(device: torch.device) -> str | None:
    """Why no kernel can be tried there."""
    if device.type != "cuda":
        return "kernels need a GPU"
    return None if find_spec("triton") else "Triton is not installed"


def seconds(run: Callable[[], object]) -> float:
    """As a CUDA graph, where the time of Python's launches does not count."""
    run()  # which compiles, and allocates what a capture may not
    graph, events = torch.cuda.CUDAGraph(), [torch.cuda.Event(enable_timing=True) for _ in range(TIMED_RUNS + 1)]
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        run()
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return median(start.elapsed_time(end) for start, end in pairwise(events)) / 1e3


def verdict_on(trial: Trial, dtype: torch.dtype, device: torch.device) -> Verdict:
    if reason := obstacle(device):
        return Verdict(TORCH, reason)
    try:
        with torch.no_grad():
            works = trial.cases(dtype, device)
            if not all(_agree(*pair) for work in works for pair in zip(work(TRITON), work(TORCH), strict=True)):
                log.warning(
                    "The kernel for %s gives wrong results on this GPU, and is not used. Please report it.", trial
                )
                return Verdict(TORCH, "the kernel gives other results than torch")
            speed_up = seconds(lambda: works[0](TORCH)) / seconds(lambda: works[0](TRITON))
    except Exception as error:  # a missing C compiler, an assembler that does not know the GPU, and more
        log.warning("The kernel for %s cannot run, so torch does its work more slowly: %.200s", trial, error)
        return Verdict(TORCH, f"the kernel cannot run: {error!s:.200}")
    reason = f"the kernel is right, and runs at {speed_up:.2f} times the speed of torch"
    return Verdict(TRITON if speed_up > 1 else TORCH, reason)


def _agree(found: Tensor, expected: Tensor) -> bool:
    if not expected.is_floating_point():
        return torch.equal(found, expected)
    error = (found.float() - expected.float()).norm(dim=-1)
    return bool((error <= _TOLERANCES[expected.dtype] * expected.float().norm(dim=-1)).all())
