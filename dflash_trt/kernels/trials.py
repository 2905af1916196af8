"""No kernel is trusted. On the device at hand, each is checked against its torch function and timed against it."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec

import torch
from torch import Tensor

from dflash_trt.base.progress import log

Work = Callable[[bool], list[Tensor]]  # the same work by the kernel if true, and by torch if false
_TOLERANCES = {torch.float32: 2e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}


@dataclass(frozen=True)
class Verdict:
    use_kernel: bool
    reason: str


def obstacle(device: torch.device) -> str | None:
    """Why no kernel can be tried there."""
    if device.type != "cuda":
        return "kernels need a GPU"
    return None if find_spec("triton") else "Triton is not installed"


def seconds(run: Callable[[], object]) -> float:
    """As part of a CUDA graph, where the time of Python's launches does not count."""
    from triton.testing import do_bench_cudagraph

    return float(do_bench_cudagraph(run, rep=5, return_mode="median")) / 1e3


def try_kernel(name: str, device: torch.device, cases: Callable[[], list[Work]]) -> Verdict:
    """All the cases must agree, and the first is timed."""
    if reason := obstacle(device):
        return Verdict(False, reason)
    try:
        with torch.no_grad():
            works = cases()
            if not all(_agree(*pair) for work in works for pair in zip(work(True), work(False), strict=True)):
                log.warning("The %s kernel gives wrong results on this GPU, and is not used. Please report it.", name)
                return Verdict(False, "the kernel gives other results than torch")
            speed_up = seconds(lambda: works[0](False)) / seconds(lambda: works[0](True))
    except Exception as error:  # a missing C compiler, an assembler that does not know the GPU, and more
        log.warning("The %s kernel cannot run, so torch does its work more slowly: %.200s", name, error)
        return Verdict(False, f"the kernel cannot run: {error!s:.200}")
    return Verdict(speed_up > 1, f"the kernel is right, and runs at {speed_up:.2f} times the speed of torch")


def _agree(found: Tensor, expected: Tensor) -> bool:
    if not expected.is_floating_point():
        return torch.equal(found, expected)
    error = (found.float() - expected.float()).norm(dim=-1)
    return bool((error <= _TOLERANCES[expected.dtype] * expected.float().norm(dim=-1)).all())
