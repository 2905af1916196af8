"""Building engines that are known to work: the fastest form first, each checked on its GPU if that is here."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from dflash_trt.backends.trtllm import build as trtllm
from dflash_trt.base.errors import DFlashError
from dflash_trt.base.machine import Gpu, release_memory
from dflash_trt.base.progress import log
from dflash_trt.bundle.engine_sets import ENGINES, EngineRecord
from dflash_trt.bundle.graphs import StoredWeights
from dflash_trt.bundle.limits import Limits
from dflash_trt.bundle.manifest import Bundle
from dflash_trt.engines.build import build_engine_set, possible_builds, write_engines
from dflash_trt.export.writer import write_graph_files
from dflash_trt.runtime.sizing.plan import must_build_without_weights
from dflash_trt.verify import checks
from dflash_trt.verify.route_trial import routes_by_speed


class Builds:
    """The forms in which a bundle's engines can be built here."""

    def __init__(
        self,
        bundle: Bundle,
        limits: Limits,
        gpu: Gpu | None,
        target_backend: str,
        sm: int | None = None,
        kv_inject: str | None = None,
        model: str | Path | None = None,
    ) -> None:
        self._bundle, manifest = bundle, bundle.manifest
        self._build_target: Callable[[Path], None] | None = None
        if target_backend == "trtllm":
            trtllm.refuse_unsupported(manifest)
            self._build_target = partial(
                trtllm.build_target, manifest, model, limits.without_pool().without_our_kernels(manifest.all_state)
            )
        # A rank's share and TensorRT-LLM's weights are in no file of the bundle.
        stripped = must_build_without_weights(bundle, can=target_backend == "tensorrt" and not bundle.whole)
        self.records = possible_builds(bundle, limits, sm, gpu.sm if gpu else None, kv_inject, target_backend, stripped)
        self._device = gpu.device if gpu and gpu.sm == self.records[0].sm else None
        if self._device and self._device.type == "cuda" and torch.cuda.device_count() < manifest.ranks:
            self._device = None  # they can be built here, but not run

    def by_speed(self) -> list[str]:
        """As `routes_by_speed`. The GPU must be here."""
        assert self._device is not None
        return routes_by_speed(self._bundle, self.records, self._device)

    def build(self, ranking: Sequence[str] | None = None) -> Path:
        """The first in the ranking that works. Without one they are timed, if there is anything to choose."""
        records = self.records
        if (
            ranking is None
            and self._device
            and not self._bundle.whole
            and len({record.kv_inject for record in records}) > 1
        ):
            ranking = self.by_speed()
        if ranking is not None:
            records = [record for route in ranking for record in records if record.attention == route]
        if not records:
            raise DFlashError("No form of attention works with this TensorRT; see above. Use --backend torch.")
        *preferred, last = records if self._device else records[:1]
        for record in preferred:
            try:
                return self._build(record)
            except Exception as error:  # TensorRT, Triton and a C compiler can each fail in their own way
                log.warning("Leaving out %s: %.300s", record.attention, error)
            release_memory()
        return self._build(last)

    def _build(self, record: EngineRecord) -> Path:
        build_target = partial(_build_shares, self._bundle, record) if self._bundle.whole else self._build_target
        with build_engine_set(self._bundle, record, build_target) as engines:
            if self._device:
                checks.check_engines(self._bundle, engines, self._device)
                release_memory()
            else:
                log.info("The engines have not been run. On the device, check them with `dflash-trt verify`.")
        return self._bundle.folder / ENGINES / record.folder_name


def _build_shares(bundle: Bundle, record: EngineRecord, folder: Path) -> None:
    """Each rank's share of the target is written as a graph of its own, for as long as its build takes."""
    manifest = bundle.manifest.with_stored_formats()
    for rank in range(manifest.ranks):
        with tempfile.TemporaryDirectory(dir=folder) as temporary:
            share, weights = (
                Bundle(Path(temporary), manifest, rank=rank),
                StoredWeights(replace(bundle, rank=rank), "target"),
            )
            write_graph_files(share.folder, "target", weights, manifest, lambda _: None)
            write_engines(share, record, ["target"], folder)
