"""Ranking deployments by their speed on this GPU, and remembering those that have failed on it."""

import math
from collections.abc import Sequence
from contextlib import ExitStack

from dflash_trt.backends.deployment import Deployment
from dflash_trt.base.device import device_identity, release_memory, require_working
from dflash_trt.base.errors import DiskError, SettingError, reason_of
from dflash_trt.base.memo import Memo
from dflash_trt.base.progress import log
from dflash_trt.base.staging import scratch_folder
from dflash_trt.base.validation import Record
from dflash_trt.bundle.engine_sets import RECORD
from dflash_trt.bundle.manifest import Bundle
from dflash_trt.startup.machine import Machine

MEMORY_STEP = 2 * 10**9  # so much more memory, or less, is a reason to try again


class Timing(Record):
    turn_s: float


class Failure(Record):
    reason: str


class Tuner:
    """What starts have learnt about a bundle here. A new card, or a new version of any library, starts afresh."""

    def __init__(self, bundle: Bundle, machine: Machine) -> None:
        self._bundle, self._key = bundle, (bundle.graph_hashes, device_identity(machine.device))
        self._memory = [round(size / MEMORY_STEP) for size in (machine.memory, machine.host_memory)]

    def without_failures(self, deployments: Sequence[Deployment]) -> list[Deployment]:
        """Leave out the deployments that failed before. The last is always tried again, and so says why it fails."""
        kept = []
        for deployment in deployments[:-1]:
            if failure := self._failure(deployment).read():
                retry = f"To try again, give --backend {deployment.backend}."
                log.warning("Leaving out %s, which failed here before. %s %s", deployment, failure.reason, retry)
            else:
                kept.append(deployment)
        return [*kept, deployments[-1]]

    def is_undecided(self, deployments: Sequence[Deployment]) -> bool:
        """Whether a choice among engines that are still to be built waits for their timings."""
        unbuilt = [deployment.engines for deployment in deployments if deployment.engines and deployment.needs_build]
        kinds = {deployment.kv_inject for deployment in deployments}
        if not unbuilt or self._bundle.whole or (len(kinds) == 1 and not unbuilt[0].record.stripped):
            return False  # engines without weights are always tried small first, since not every TensorRT has them
        return not all(self._timing(deployment).read() for deployment in deployments)

    def by_speed(self, deployments: Sequence[Deployment]) -> list[Deployment]:
        """Sort the deployments by their timings, the fastest first. Engines that are built already stay first."""
        if not any(deployment.needs_build for deployment in deployments):
            return list(deployments)
        return sorted(deployments, key=self._turn_seconds)

    def time(self, deployments: Sequence[Deployment]) -> list[Deployment]:
        """Build, check and time a few layers in each way, and give those that work."""
        from dflash_trt.startup.sample import Sample  # a deployed runtime loads no exporter

        working, seconds = list[Deployment](), dict[str | None, float]()
        with ExitStack() as cleanup:
            sample = None
            for deployment in deployments:
                # Both forms of the plugin run the same kernels, so the second is timed only if the first has failed.
                kind = deployment.kv_inject
                try:
                    if sample is None:
                        folder = cleanup.enter_context(scratch_folder(self._bundle.folder / "sample"))
                        sample = Sample(self._bundle, folder, deployments[0])
                    seconds[kind] = seconds.get(kind) or sample.turn_seconds(deployment)
                except Exception as error:  # TensorRT, Triton and a C compiler each fail in their own way
                    if deployment.engines:
                        self.give_up(deployment, error, is_last=deployment is deployments[-1] and not working)
                    else:  # torch can run without having been timed
                        working.append(deployment)
                else:
                    self._timing(deployment).write(Timing(turn_s=seconds[kind]))
                    log.info("On %s, a few layers take %.0f ms of a turn.", deployment, seconds[kind] * 1e3)
                    working.append(deployment)
                release_memory()
        return working

    def give_up(self, deployment: Deployment, error: Exception, is_last: bool) -> None:
        """Remember the failure, unless it may pass by itself. Raise it if no other deployment could do better."""
        if isinstance(error, SettingError):
            raise error
        if not isinstance(error, DiskError | OSError):
            self._failure(deployment).write(Failure(reason=reason_of(error)))
        if is_last:
            raise error
        require_working(deployment)
        log.warning("Going on without %s. %s", deployment, reason_of(error))

    def note_success(self, deployment: Deployment) -> None:
        self._failure(deployment).forget()

    def _turn_seconds(self, deployment: Deployment) -> float:
        return timing.turn_s if (timing := self._timing(deployment).read()) else math.inf

    def _timing(self, deployment: Deployment) -> Memo[Timing]:
        return Memo(Timing, self._key, str(deployment), deployment.limits.kv_cache_dtype)

    def _failure(self, deployment: Deployment) -> Memo[Failure]:
        """File a failure under its circumstances. Engines that are built anew get a new chance."""
        engines = deployment.engines
        built_at = engines and engines.is_built and engines.path(RECORD).stat().st_mtime_ns
        limits = deployment.backend_limits if deployment.needs_build else deployment.allocated_limits
        return Memo(Failure, self._key, str(deployment), vars(limits), deployment.cuda_graphs, self._memory, built_at)
