"""A bundle's engines: one folder for each device and build, with a record of what it was built for."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from dflash_trt.base.errors import DFlashError
from dflash_trt.base.files import inside, read_json_object, write_json
from dflash_trt.base.validation import Record, checked
from dflash_trt.bundle.graph_io import Port, Signature, signatures
from dflash_trt.bundle.hashes import FileRecord, changed_files
from dflash_trt.bundle.limits import LimitArgs, Limits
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
    ranks: int = 1  # each has an engine of its shard of the target
    stripped: bool = False  # whether the engines get their large weights from the bundle as they load
    format_version: int = RECORD_VERSION

    @property
    def attention(self) -> str:
        if self.kv_inject == "native":
            return "TensorRT's own attention"
        return "our plugin, stored in the engine" if self.embedded else "our plugin, run from Python"

    def is_stripped(self, graph: str) -> bool:
        return self.stripped and graph != "tower"  # whose weights TensorRT keeps on the host

    def reads_span(self, manifest: Manifest) -> bool:
        """Whether the engines take a span. The plugin needs none, since it reads each slot's length on the device."""
        return self.kv_inject == "native" or not manifest.traits.attends_in_our_node

    def signatures(self, manifest: Manifest) -> dict[str, Signature]:
        return signatures(manifest.as_stored(self.limits), with_plugins=self.kv_inject == "plugin")

    def inputs_of(self, signature: Signature, manifest: Manifest) -> dict[str, Port]:
        reads_span = self.reads_span(manifest)
        return {name: port for name, port in signature.all_inputs.items() if name != "span" or reads_span}

    @property
    def folder_name(self) -> str:
        kind = f"{self.flavour}-{self.version}-sm{self.sm}"
        sizes = f"{self.limits.max_model_len}x{self.limits.max_num_seqs}"
        suffix = "-int8" * self.limits.has_int8_cache + f"-{self.ranks}ranks" * (self.ranks > 1)
        return f"{kind}-{self.target_backend}-{sizes}{suffix}"

    def write(self, folder: Path) -> None:
        write_json(folder / RECORD, self.model_dump(mode="json"))


@dataclass(frozen=True)
class EngineSet:
    folder: Path
    record: EngineRecord
    bundle_folder: Path
    damaged: tuple[str, ...] = ()  # its files that do not have their recorded sizes

    def path(self, name: str) -> Path:
        return inside(self.folder, name, self.folder / RECORD)

    def require_intact(self, afresh: bool = False) -> None:
        if changed := changed_files(self.folder, self.record.files, afresh):
            raise DFlashError(f"{self.path(changed[0])} has changed since it was built. Run `dflash-trt build` again.")

    @property
    def is_built(self) -> bool:
        return bool(self.record.files)

    def faults(self, bundle: Bundle, versions: dict[str, str], sm: int, wanted: LimitArgs) -> list[str]:
        """Say why these engines cannot serve here, given each installed flavour's version."""
        length, slots = wanted.max_model_len or 0, wanted.max_num_seqs or 0
        record, faults = self.record, []
        if versions.get(record.flavour) != record.version:
            here = ", ".join(f"{name} {version}" for name, version in versions.items())
            faults.append(f"built with {record.flavour} {record.version}, and this is {here}")
        if record.ranks != bundle.manifest.ranks:
            faults.append(f"built for --tensor-parallel-size {record.ranks}")
        if record.sm != sm:
            faults.append(f"built for sm {record.sm}, and this GPU is sm {sm}")
        if record.graph_hashes != bundle.graph_hashes:
            faults.append("built from other graphs than the bundle's")
        if record.limits.max_model_len < length or record.limits.max_num_seqs < slots:
            faults.append(f"built for {record.limits.max_num_seqs} sequences of {record.limits.max_model_len} tokens")
        if 0 < record.limits.max_total_tokens < (wanted.max_total_tokens or 0):
            faults.append(f"built for a pool of {record.limits.max_total_tokens} tokens")
        if record.limits.kv_cache_dtype != wanted.kv_cache_dtype:
            faults.append(f"built for --kv-cache-dtype {record.limits.kv_cache_dtype}")
        return faults + [f"{name} is missing or cut off" for name in self.damaged]


def engine_sets(bundle: Bundle) -> list[EngineSet]:
    """Read the records of a bundle's engines, the newest first."""
    paths = sorted(bundle.folder.glob(f"{ENGINES}/[!.]*/{RECORD}"), key=lambda p: p.stat().st_mtime, reverse=True)
    found = [EngineSet(path.parent, _read_record(path), bundle.folder) for path in paths]
    return [replace(engines, damaged=tuple(_damaged_files(engines))) for engines in found]


def _damaged_files(engines: EngineSet) -> Iterator[str]:
    for name, file in engines.record.files.items():
        if not engines.path(name).is_file() or engines.path(name).stat().st_size != file.size:
            yield name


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
