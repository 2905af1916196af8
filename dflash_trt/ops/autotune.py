"""No kernel is trusted. On the device at hand, each is checked against its torch function and timed against it."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec

import torch
from filelock import FileLock
from torch import Tensor

from dflash_trt.base.device import (
    CaptureError,
    device_identity,
    graph_seconds,
    has_faulted,
    is_gpu,
    peak_bandwidth,
    require_working,
    wall_seconds,
)
from dflash_trt.base.files import cache_folder
from dflash_trt.base.machine import has_c_compiler
from dflash_trt.base.memo import Memo
from dflash_trt.base.progress import log
from dflash_trt.base.validation import Record
from dflash_trt.ops.operation import TORCH, TRITON, Case, Problem

_SLOWER = "Without its kernels, expect a quantised model or a mixture of experts to run about ten times slower"
NO_COMPILER = f"Triton needs a C compiler and Python's headers (on Ubuntu: apt install gcc python3-dev). {_SLOWER}"
_TOLERANCES = {torch.float32: 2e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}


@dataclass(frozen=True)
class KernelChoice:
    candidate: str  # that does the work
    reason: str
    failed: tuple[str, ...] = ()  # the candidates that were wrong, or could not run


class Measurement(Record):
    """How one candidate did."""

    turn_s: float = 0  # of its work in an agent's turn
    bandwidth_share: float = 0  # in a round, if reading is what limits it
    failure: str | None = None


def obstacle(device: torch.device) -> str | None:
    """Say why no kernel can be tried on that device, if there is a reason."""
    if not is_gpu(device):
        return "kernels need a GPU"
    if not find_spec("triton"):
        return f"Triton is not installed (pip install triton). {_SLOWER}"
    return None if has_c_compiler() else NO_COMPILER


def choose_kernel(
    problem: Problem, dtype: torch.dtype, device: torch.device, quantize_activations: bool = False, afresh: bool = False
) -> KernelChoice:
    """Choose the fastest candidate that is right. Unless `afresh`, what an earlier start found here stands."""
    if not problem.on_the_host and (reason := obstacle(device)):
        return KernelChoice(TORCH, reason)
    with ExitStack() as turn:
        with suppress(OSError):  # ranks take turns, so that those with the same card reach the same verdict
            turn.enter_context(FileLock(cache_folder() / ".autotune.lock"))
        return _decided(problem, _measurements(problem, dtype, device, quantize_activations, afresh))


def _measurements(
    problem: Problem, dtype: torch.dtype, device: torch.device, quantize_activations: bool, afresh: bool
) -> dict[str, Measurement]:
    libraries = [name for name, module in problem.libraries(dtype, quantize_activations).items() if find_spec(module)]
    cases, measurements = cache(lambda: problem.cases(dtype, device)), {}
    for candidate in dict(problem.on_the_host) or (TORCH, TRITON, *libraries):
        memo = Memo(Measurement, device_identity(device), repr(problem), str(dtype), candidate)
        # A kernel that has faulted is left out at every size, since each further fault would cost a new start.
        fault_memo = Memo(Measurement, device_identity(device), type(problem).__name__, candidate)
        if not afresh and (known := fault_memo.read() or memo.read()):
            measurements[candidate] = known
            continue
        try:
            measurements[candidate] = memo.write(_measure(problem, cases(), candidate, device))
        except Exception as error:  # an assembler that does not know the GPU, sizes that a library lacks, and more
            measurements[candidate] = Measurement(failure=f"cannot run: {error!s:.200}")
            # Anything else, such as a full disk or a missing header, may have passed by the next start.
            if has_faulted():
                fault_memo.write(measurements[candidate])
            elif isinstance(error, CaptureError) and not error.may_pass:
                memo.write(measurements[candidate])
            require_working(f"{candidate}'s kernel for {problem}")
    return measurements


def _measure(problem: Problem, cases: Sequence[Case], candidate: str, device: torch.device) -> Measurement:
    least_tolerance = problem.rounding_error(candidate)
    timed = partial(wall_seconds, device=device, repeats=2) if problem.on_the_host else graph_seconds
    with torch.no_grad():
        for case in cases if candidate != TORCH else ():
            pairs = zip(case.work(candidate), case.work(TORCH), strict=True)
            if not all(_agree(found, expected, least_tolerance) for found, expected in pairs):
                return Measurement(failure="gives other results than torch")
        times = [timed(partial(case.work, candidate)) for case in cases]
    turn_s = sum(time * case.times_a_turn for time, case in zip(times, cases, strict=True))
    read = cases[0].bytes_read
    return Measurement(turn_s=turn_s, bandwidth_share=read and read / times[0] / peak_bandwidth(device))


def _decided(problem: Problem, measurements: dict[str, Measurement]) -> KernelChoice:
    right = {name: measurement for name, measurement in measurements.items() if not measurement.failure}
    best = min(right, key=lambda name: right[name].turn_s * dict(problem.on_the_host).get(name, 1), default=TORCH)
    reasons = []
    for name, measurement in measurements.items():
        if measurement.failure:
            reasons.append(f"{name} {measurement.failure}")
            log.warning("For %s, %s. Going on with %s, which may be slower.", problem, reasons[-1], best)
        elif name != TORCH:
            reason = f"{name} is right"
            if problem.on_the_host:
                reason += f", and takes {measurement.turn_s * 1e3:.0f} ms for a turn"
            elif TORCH in right:
                reason += f" at {right[TORCH].turn_s / measurement.turn_s:.2f} times the speed of torch"
            if measurement.bandwidth_share:
                reason += f", with {measurement.bandwidth_share:.0%} of the card's bandwidth"
            reasons.append(reason)
    return KernelChoice(best, "; ".join(reasons), tuple(name for name in measurements if name not in right))


def _agree(found: Tensor, expected: Tensor, least_tolerance: float) -> bool:
    if not expected.is_floating_point():
        return torch.equal(found, expected)
    error = (found.float() - expected.float()).norm(dim=-1)
    tolerance = max(_TOLERANCES[expected.dtype], least_tolerance)
    return bool((error <= tolerance * expected.float().norm(dim=-1)).all())
