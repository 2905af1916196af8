"""No kernel is trusted. On the device at hand, each is checked against its torch function and timed against it."""

import timeit
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec
from itertools import pairwise
from statistics import median

import torch
from filelock import FileLock
from torch import Tensor

from dflash_trt.base.errors import DFlashError
from dflash_trt.base.files import cache_folder, fingerprint, read_json_object, write_json
from dflash_trt.base.machine import gpu_identity, has_c_compiler
from dflash_trt.base.progress import log
from dflash_trt.base.validation import Record, checked
from dflash_trt.ops.operation import TORCH, TRITON, Case, Trial

TIMED_RUNS = 7
COPIED_BYTES = 256 << 20  # to measure the bandwidth
_SLOWER = "Without its kernels, expect a quantised model or a mixture of experts to run about ten times slower"
NO_COMPILER = f"Triton needs a C compiler and Python's headers (on Ubuntu: apt install gcc python3-dev). {_SLOWER}"
_TOLERANCES = {torch.float32: 2e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}
_ROUNDED_TOLERANCE = 4e-2  # of a candidate that rounds the activations


@dataclass(frozen=True)
class Verdict:
    candidate: str  # that does the work
    reason: str


class Showing(Record):
    """How one candidate did."""

    turn_s: float = 0  # of its work in an agent's turn
    bandwidth_share: float = 0  # in a round, if reading is what limits it
    failure: str | None = None


def obstacle(device: torch.device) -> str | None:
    """Why no kernel can be tried there."""
    if device.type == "cpu":
        return "kernels need a GPU"
    if not find_spec("triton"):
        return f"Triton is not installed (pip install triton). {_SLOWER}"
    return None if has_c_compiler() else NO_COMPILER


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


def host_seconds(run: Callable[[], object]) -> float:
    return min(timeit.repeat(run, number=1, repeat=3))


@cache
def bandwidth(device: torch.device) -> float:
    """Bytes a second that a plain copy moves."""
    source, copy = torch.empty(2, COPIED_BYTES, dtype=torch.uint8, device=device)
    return 2 * COPIED_BYTES / seconds(lambda: copy.copy_(source))


def verdict_on(
    trial: Trial, dtype: torch.dtype, device: torch.device, may_round: bool = False, afresh: bool = False
) -> Verdict:
    """The fastest candidate that is right. Unless `afresh`, what an earlier start found on this device stands."""
    if not trial.on_the_host and (reason := obstacle(device)):
        return Verdict(TORCH, reason)
    with ExitStack() as turn:
        with suppress(OSError):  # ranks take turns, so that those with the same card reach the same verdict
            turn.enter_context(FileLock(cache_folder() / "trials" / ".lock"))
        return _decided(trial, _showings(trial, dtype, device, may_round, afresh))


def _showings(
    trial: Trial, dtype: torch.dtype, device: torch.device, may_round: bool, afresh: bool
) -> dict[str, Showing]:
    libraries = [name for name, module in trial.libraries(may_round).items() if find_spec(module)]
    cases, showings = cache(lambda: trial.cases(dtype, device)), {}
    for candidate in dict(trial.on_the_host) or (TORCH, TRITON, *libraries):
        path = (
            cache_folder() / "trials" / f"{fingerprint(gpu_identity(device), repr(trial), str(dtype), candidate)}.json"
        )
        with suppress(DFlashError):
            if not afresh:
                showings[candidate] = checked(Showing, read_json_object(path), path)
                continue
        try:
            showings[candidate] = _showing(trial, cases(), candidate, device)
        except torch.OutOfMemoryError:  # which says nothing about the next start
            showings[candidate] = Showing(failure="had too little memory for its trial")
            continue
        except Exception as error:  # an assembler that does not know the GPU, sizes that a library lacks, and more
            showings[candidate] = Showing(failure=f"cannot run: {error!s:.200}")
        with suppress(DFlashError):  # a read-only home only means trying again
            write_json(path, showings[candidate].model_dump())
        if device.type != "cpu":
            torch.cuda.synchronize()  # which raises if CUDA is now broken, so that no other candidate gets the blame
    return showings


def _showing(trial: Trial, cases: Sequence[Case], candidate: str, device: torch.device) -> Showing:
    least_tolerance = _ROUNDED_TOLERANCE if trial.may_round(candidate) else 0
    timed = host_seconds if trial.on_the_host else seconds
    with torch.no_grad():
        for case in cases if candidate != TORCH else ():
            pairs = zip(case.work(candidate), case.work(TORCH), strict=True)
            if not all(_agree(found, expected, least_tolerance) for found, expected in pairs):
                return Showing(failure="gives other results than torch")
        times = [timed(partial(case.work, candidate)) for case in cases]
    turn_s = sum(time * case.times_a_turn for time, case in zip(times, cases, strict=True))
    read = cases[0].bytes_read
    return Showing(turn_s=turn_s, bandwidth_share=read and read / times[0] / bandwidth(device))


def _decided(trial: Trial, showings: dict[str, Showing]) -> Verdict:
    right = {name: showing for name, showing in showings.items() if not showing.failure}
    best = min(right, key=lambda name: right[name].turn_s * dict(trial.on_the_host).get(name, 1), default=TORCH)
    if best == TORCH and TRITON in showings and (failure := showings[TRITON].failure):
        log.warning("The kernel for %s %s, so torch does its work more slowly. Please report it.", trial, failure)
    reasons = []
    for name, showing in showings.items():
        if showing.failure:
            reasons.append(f"{name} {showing.failure}")
        elif name != TORCH:
            speed = f" at {right[TORCH].turn_s / showing.turn_s:.2f} times the speed of torch" if TORCH in right else ""
            speed = f", and takes {showing.turn_s * 1e3:.0f} ms for its trial's turn" if trial.on_the_host else speed
            share = f", with {showing.bandwidth_share:.0%} of the card's bandwidth" if showing.bandwidth_share else ""
            reasons.append(f"{name} is right{speed}{share}")
    return Verdict(best, "; ".join(reasons))


def _agree(found: Tensor, expected: Tensor, least_tolerance: float) -> bool:
    if not expected.is_floating_point():
        return torch.equal(found, expected)
    error, tolerance = (
        (found.float() - expected.float()).norm(dim=-1),
        max(_TOLERANCES[expected.dtype], least_tolerance),
    )
    return bool((error <= tolerance * expected.float().norm(dim=-1)).all())
