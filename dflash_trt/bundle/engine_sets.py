"""A bundle's engines: one folder for each device and build, with a record of what it was built for."""

from dataclasses import dataclass
from pathlib import Path

from dflash_trt.base.errors import DFlashError
from dflash_trt.base.files import inside, read_json_object, write_json
from dflash_trt.base.validation import Record, checked
from dflash_trt.bundle.graph_io import Port, Signature, signatures
from dflash_trt.bundle.hashes import FileRecord, changed_files
from dflash_trt.bundle.limits import DEFAULT_POOL, Limits, PoolWishes
from dflash_trt.bundle.manifest import Bundle, Manifest

ENGINES, RECORD = "engines", "record.json"
RECORD_VERSION = 1


def engine_stem(graph: str, rank: int) -> str:
    return f"{graph}-rank{rank}" if rank else graph


class EngineRecord(Record):
    flavour: str
    version: str
    sm: int
    target_backend: str
    kv_inject: str
    limits: Limits
    graph_hashes: dict[str, str]
    files: dict[str, FileRecord]
    embedded: bool = False  # whether the plugin's kernels are stored in the engines
    ranks: int = 1  # each has an engine of its share of the target
    stripped: bool = False  # whether the engines get their large weights from the bundle as they load
    format_version: int = RECORD_VERSION

    @property
    def attention(self) -> str:
        if self.kv_inject == "native":
            return "TensorRT's own attention"
        return "our plugin, stored in the engine" if self.embedded else "our plugin, run from Python"

    def reads_span(self, manifest: Manifest) -> bool:
        """The plugin reads each slot's length on the device."""
        return self.kv_inject == "native" or not manifest.traits.attends_in_our_node

    def signatures(self, manifest: Manifest) -> dict[str, Signature]:
        return signatures(manifest.as_stored(self.limits), with_plugins=self.kv_inject == "plugin")

    def inputs_of(self, signature: Signature, manifest: Manifest) -> dict[str, Port]:
        return {
            name: port for name, port in signature.all_inputs.items() if name != "span" or self.reads_span(manifest)
        }

    @property
    def folder_name(self) -> str:
        kind = f"{self.flavour}-{self.version}-sm{self.sm}"
        sizes = f"{self.limits.max_model_len}x{self.limits.max_num_seqs}"
        return (
            f"{kind}-{self.target_backend}-{sizes}"
            + "-int8" * self.limits.rounds_cache
            + f"-{self.ranks}ranks" * (self.ranks > 1)
        )

    def write(self, folder: Path) -> None:
        write_json(folder / RECORD, self.model_dump(mode="json"))


@dataclass(frozen=True)
class EngineSet:
    folder: Path
    record: EngineRecord
    bundle_folder: Path

    def path(self, name: str) -> Path:
        return inside(self.folder, name, self.folder / RECORD)

    def require_intact(self, afresh: bool = False) -> None:
        if changed := changed_files(self.folder, self.record.files, afresh):
            raise DFlashError(f"{self.path(changed[0])} has changed since it was built. Run `dflash-trt build` again.")

    def faults(
        self,
        bundle: Bundle,
        versions: dict[str, str],
        sm: int,
        length: int,
        slots: int,
        pool: PoolWishes = DEFAULT_POOL,
    ) -> list[str]:
        """Why these engines cannot serve here, given each installed flavour's version."""
        record, faults = self.record, []
        if versions.get(record.flavour) != record.version:
            here = ", ".join(f"{name} {version}" for name, version in versions.items())
            faults.append(f"built with {record.flavour} {record.version}, and this is {here}")
        if record.ranks != bundle.manifest.ranks:
            faults.append(f"built for --tensor-parallel-size {record.ranks}")
        if record.sm != sm:
            faults.append(f"built for sm {record.sm}, and this GPU is sm {sm}")
        if record.graph_hashes != {graph: bundle.graph_hash(graph) for graph in bundle.manifest.graphs}:
            faults.append("built from other graphs than the bundle's")
        if record.limits.max_model_len < length or record.limits.max_num_seqs < slots:
            faults.append(f"built for {record.limits.max_num_seqs} sequences of {record.limits.max_model_len} tokens")
        if 0 < record.limits.max_total_tokens < (pool.max_total_tokens or 0):
            faults.append(f"built for a pool of {record.limits.max_total_tokens} tokens")
        if record.limits.kv_cache_dtype != pool.kv_cache_dtype:
            faults.append(f"built for --kv-cache-dtype {record.limits.kv_cache_dtype}")
        for name, file in record.files.items():
            if not self.path(name).is_file() or self.path(name).stat().st_size != file.size:
                faults.append(f"{name} is missing or cut off")
        return faults


def engine_sets(bundle: Bundle) -> list[EngineSet]:
    """The newest first."""
    paths = sorted(bundle.folder.glob(f"{ENGINES}/[!.]*/{RECORD}"), key=lambda p: p.stat().st_mtime, reverse=True)
    return [EngineSet(path.parent, _read_record(path), bundle.folder) for path in paths]


def _read_record(path: Path) -> EngineRecord:
    try:
        values = read_json_object(path)
        if (version := values.get("format_version")) != RECORD_VERSION:
            raise DFlashError(
                f"{path} has format version {version!r:.20}, and this release reads {RECORD_VERSION}. "
                "A later release may have built it, so consider upgrading dflash-trt."
            )
        return checked(EngineRecord, values, path)
    except DFlashError as error:
        raise DFlashError(f"{error} To go on, delete that folder and run `dflash-trt build` again.") from None
