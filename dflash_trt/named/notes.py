"""What earlier starts have learnt about running a bundle on this GPU, so that none of it is repeated."""

from contextlib import suppress

from pydantic import Field

from dflash_trt.base.errors import DFlashError
from dflash_trt.base.files import cache_folder, fingerprint, read_json_object, write_json
from dflash_trt.base.machine import Gpu, device_memory, gpu_identity, host_memory
from dflash_trt.base.validation import Record, checked
from dflash_trt.bundle.engine_sets import ENGINES, RECORD
from dflash_trt.bundle.manifest import Bundle

MEMORY_STEP = 2 * 10**9  # so much more memory, or less, is a reason to try again


class _Learnt(Record):
    ranking: list[str] | None = None  # of the routes, by speed
    failures: dict[str, str] = Field(default_factory=dict)  # reasons, by the backend and the circumstances


class RouteNotes:
    """A new card, a new version of any library or another bundle starts them afresh."""

    def __init__(self, bundle: Bundle, gpu: Gpu, settings: object) -> None:
        graphs = [bundle.graph_hash(graph) for graph in bundle.manifest.graphs]
        self._path = cache_folder() / "routes" / f"{fingerprint(graphs, gpu_identity(gpu.device))}.json"
        memory = [round(size / MEMORY_STEP) for size in (device_memory(gpu.device), host_memory())]
        self._bundle, self._circumstances = bundle, (settings, memory)
        try:
            self._learnt = checked(_Learnt, read_json_object(self._path), self._path)
        except DFlashError:
            self._learnt = _Learnt()

    @property
    def ranking(self) -> list[str] | None:
        return self._learnt.ranking

    def note_ranking(self, ranking: list[str]) -> None:
        self._save(ranking=ranking)

    def failure_of(self, backend: str) -> str | None:
        return self._learnt.failures.get(self._key(backend))

    def note_failure(self, backend: str, reason: str | None) -> None:
        """None says that it works after all."""
        if reason != self.failure_of(backend):
            failures = self._learnt.failures | {self._key(backend): reason}
            self._save(failures={key: own for key, own in failures.items() if own})

    def _key(self, backend: str) -> str:
        """Engines that are built anew get a new chance."""
        built = sorted(path.stat().st_mtime_ns for path in self._bundle.folder.glob(f"{ENGINES}/[!.]*/{RECORD}"))
        return fingerprint(backend, self._circumstances, built)

    def _save(self, **changes: object) -> None:
        self._learnt = self._learnt.model_copy(update=changes)
        with suppress(DFlashError):  # a read-only home only means trying again
            write_json(self._path, self._learnt.model_dump())
