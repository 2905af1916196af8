"""Opening a bundle on the best backend that works. A failure leads to the next, and is remembered."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from dflash_trt.backends.choice import ENGINE_BACKENDS, obstacles
from dflash_trt.base.errors import DFlashError, SettingError
from dflash_trt.base.machine import Gpu, find_gpu, release_memory
from dflash_trt.base.progress import log
from dflash_trt.bundle.limits import DEFAULT_POOL, KV_CACHE_DTYPES, Limits, PoolWishes
from dflash_trt.bundle.manifest import Bundle
from dflash_trt.engines.library import FULL, find_engines, installed_flavours
from dflash_trt.named.cache import CachedBundle
from dflash_trt.named.notes import RouteNotes
from dflash_trt.runtime.loading import Models
from dflash_trt.runtime.sizing.choice import chosen_limits
from dflash_trt.runtime.sizing.plan import Footprint

if TYPE_CHECKING:
    from dflash_trt.verify.building import Builds

Started = TypeVar("Started")


@dataclass(frozen=True)
class Wishes:
    """The flags that say how to open something. With no `default_slots`, there are as many as serving takes."""

    backend: str = "auto"
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    threads: int | None = None
    cuda_graphs: bool = True
    default_slots: int | None = 1
    pool: PoolWishes = DEFAULT_POOL
    quantize_activations: bool = False
    chat_template: Path | None = None
    tensor_parallel_size: int = 1

    def gpu(self) -> Gpu | None:
        return None if self.backend == "onnxruntime" else find_gpu()

    @property
    def slots_to_size_for(self) -> int | None:
        """A model's limits are chosen for serving, so that one build does for every command."""
        return self.max_num_seqs or (self.default_slots if self.default_slots != 1 else None)


class Routes:
    """For a bundle that `is_cached`, limits are chosen and engines are built. Any other is taken as it is."""

    def __init__(self, bundle: Bundle, is_cached: bool, gpu: Gpu | None, wishes: Wishes) -> None:
        self._bundle, self._is_cached, self._gpu, self._wishes = bundle, is_cached, gpu, wishes
        self._notes = (
            RouteNotes(bundle, gpu, replace(wishes, backend="", threads=None, chat_template=None)) if gpu else None
        )

    def start(self, start: Callable[[Models], Started]) -> Started:
        """`start` is part of the attempt, since engines can fail as late as their first round."""
        backends = self._in_order()
        for backend in backends:
            try:
                started = start(self._with_its_template(self._open(backend)))
            except SettingError:
                raise
            except Exception as error:  # TensorRT, CUDA and Triton each fail in their own way
                if backend == backends[-1]:
                    raise
                self._give_up(backend, error)
            else:
                if self._notes:
                    self._notes.note_failure(backend, None)
                return started
            release_memory()
        raise AssertionError("the last backend has returned or raised")

    def _with_its_template(self, models: Models) -> Models:
        if self._wishes.chat_template:
            models.tokenizer.use_chat_template(self._wishes.chat_template)
        return models

    def _in_order(self) -> list[str]:
        """If all have failed before, torch is tried again, and so says why."""
        if self._wishes.backend != "auto" or not self._notes or self._wishes.quantize_activations:
            return ["torch" if self._wishes.backend == "auto" and self._notes else self._wishes.backend]
        usable = [name for name in ENGINE_BACKENDS if not obstacles(name)]
        backends = [*(name for name in usable if self._built_limits(name)), "torch"]
        may_build = self._is_cached and not self._bundle.whole  # a trial of routes runs on one GPU
        if backends == ["torch"] and may_build and "tensorrt" in usable and self._engines_hold_the_cache():
            backends.insert(self._torch_is_fastest(self._notes), "tensorrt")
        elif backends == ["torch"]:
            return ["auto"]  # which takes torch, and says what engines would need
        for backend in backends:
            if reason := self._notes.failure_of(backend):
                log.warning(
                    "Leaving out %s, which failed here before: %s To try again, give --backend %s.",
                    backend,
                    reason,
                    backend,
                )
        return [backend for backend in backends if not self._notes.failure_of(backend)] or ["torch"]

    def _engines_hold_the_cache(self) -> bool:
        """Without the plugin they read no int8, and a short context is too high a price for any speed."""
        return _has_plugin() or not self._sized().rounds_cache

    def _torch_is_fastest(self, notes: RouteNotes) -> bool:
        if notes.ranking is None and not notes.failure_of("tensorrt"):
            try:
                with CachedBundle(self._bundle.folder).locked():
                    notes.note_ranking(self._builds("tensorrt").by_speed())
            except SettingError:
                raise
            except Exception as error:
                notes.note_failure("tensorrt", _reason(error))
            release_memory()
        return notes.ranking is not None and notes.ranking[0] == "torch"

    def _give_up(self, backend: str, error: Exception) -> None:
        log.warning("Going on without %s. %s", backend, _reason(error))
        if self._notes:
            self._notes.note_failure(backend, _reason(error))

    def _open(self, backend: str) -> Models:
        wishes = self._wishes
        open_with = partial(
            Models.open,
            self._bundle,
            backend,
            threads=wishes.threads,
            cuda_graphs=wishes.cuda_graphs,
            quantize_activations=wishes.quantize_activations,
        )
        if not self._is_cached:
            return open_with(
                wishes.max_model_len, wishes.max_num_seqs, default_slots=wishes.default_slots, pool=wishes.pool
            )
        limits = self._limits(backend)
        length, slots = limits.max_model_len, wishes.max_num_seqs or wishes.default_slots or limits.max_num_seqs
        pool = PoolWishes(wishes.pool.max_total_tokens or limits.max_total_tokens or None, limits.kv_cache_dtype)
        models = open_with(length, slots, pool=pool)
        log.info("There is room for %s.", models.limits)
        return models

    def _limits(self, backend: str) -> Limits:
        """Engines are built now, unless they are there or another process has built them meanwhile."""
        if backend not in ENGINE_BACKENDS or obstacles(backend):
            return self._sized()
        with CachedBundle(self._bundle.folder).locked():
            if not self._built_limits(backend):
                ranking = self._notes.ranking if self._notes and self._wishes.backend == "auto" else None
                self._builds(backend).build(ranking)
        limits = self._built_limits(backend)
        assert limits is not None
        return limits

    def _built_limits(self, backend: str) -> Limits | None:
        assert self._gpu is not None
        length, pool = self._wishes.max_model_len, self._wishes.pool
        slots = self._wishes.slots_to_size_for if self._is_cached else self._wishes.max_num_seqs
        may_be_int8 = self._is_cached and pool.kv_cache_dtype == "auto"
        for dtype in KV_CACHE_DTYPES if may_be_int8 else (pool.kv_cache_dtype,):
            with suppress(DFlashError):
                wanted = replace(pool, kv_cache_dtype=dtype)
                built = find_engines(self._bundle, backend, self._gpu.sm, length, slots, wanted).record.limits
                length = length or min(built.max_model_len, pool.max_total_tokens or built.max_model_len)
                return replace(built, max_model_len=length, max_num_seqs=slots or built.max_num_seqs)
        return None

    def _builds(self, backend: str) -> "Builds":
        from dflash_trt.verify.building import Builds  # a deployed runtime loads no exporter

        return Builds(self._bundle, self._sized(backend == "tensorrt" and _has_plugin()), self._gpu, backend)

    def _sized(self, has_our_kernels: bool = True) -> Limits:
        footprint, wishes = replace(Footprint.of_bundle(self._bundle), has_our_kernels=has_our_kernels), self._wishes
        return chosen_limits(footprint, self._gpu, wishes.max_model_len, wishes.slots_to_size_for, wishes.pool)


def _has_plugin() -> bool:
    return FULL in installed_flavours() and find_spec("triton") is not None


def _reason(error: Exception) -> str:
    return f"{error!s:.400}" if isinstance(error, DFlashError) else f"{type(error).__name__}: {error!s:.400}."
