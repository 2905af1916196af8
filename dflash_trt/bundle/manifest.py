"""manifest.json, and the folder that it describes. docs/bundle.md gives the format."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from dflash_trt.errors import DFlashError
from dflash_trt.fields import from_json
from dflash_trt.files import fingerprint, inside, read_json_object, sha256, write_json
from dflash_trt.models.settings import DTYPES, DrafterSettings, TargetSettings, check_bounds, check_pair

FORMAT, FORMAT_VERSION = "dflash-trt-bundle", 1
MANIFEST, TABLES, EXPECTED, TOKENIZER = "manifest.json", "tables.safetensors", "expected.safetensors", "tokenizer"
QUANTIZATIONS = ("int8", "int4", "fp8")
_AGAIN = "Copy the bundle again, or make it anew with `dflash-trt export`."


@dataclass(frozen=True)
class Source:
    """A hub id with its commit, or an absolute folder."""

    name: str
    revision: str | None


@dataclass(frozen=True)
class FileRecord:
    size: int
    sha256: str


def file_records(folder: Path) -> dict[str, FileRecord]:
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): FileRecord(path.stat().st_size, sha256(path)) for path in paths}


def changed_files(folder: Path, records: dict[str, FileRecord]) -> list[str]:
    return [
        name for name, record in records.items() if sha256(inside(folder, name, "A list of files")) != record.sha256
    ]


@dataclass(frozen=True)
class Manifest:
    dtype: str
    quantization: str | None
    target: TargetSettings
    drafter: DrafterSettings
    target_source: Source
    drafter_source: Source
    stop_token_ids: tuple[int, ...]
    draft_vocab_size: int | None  # set if the drafter has a head of its own
    files: dict[str, FileRecord]

    @property
    def graphs(self) -> tuple[str, ...]:
        return ("target", "head", "drafter", *(["draft_head"] if self.draft_vocab_size else []))

    def write(self, folder: Path) -> None:
        values = asdict(self)
        write_json(
            folder / MANIFEST,
            {"format": FORMAT, "format_version": FORMAT_VERSION, "checksum": _checksum(values), **values},
        )


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest

    @classmethod
    def open(cls, folder: str | Path) -> "Bundle":
        """Read the manifest, and check that every file is there at its recorded size."""
        folder = Path(folder).expanduser()
        bundle = cls(folder, _read_manifest(folder))
        listed = bundle.manifest.files
        graph_files = [name + suffix for name in bundle.manifest.graphs for suffix in (".onnx", ".weights")]
        if unlisted := {TABLES, EXPECTED, *graph_files} - listed.keys():
            raise DFlashError(f"{folder / MANIFEST} does not list {min(unlisted)}. {_AGAIN}")
        for name, record in listed.items():
            path = bundle.path(name)
            if not path.is_file():
                raise DFlashError(f"{path} is missing. {_AGAIN}")
            if (size := path.stat().st_size) != record.size:
                raise DFlashError(f"{path} has {size:,} bytes, not {record.size:,}: it is cut off or changed. {_AGAIN}")
        return bundle

    def path(self, name: str) -> Path:
        return inside(self.folder, name, self.folder / MANIFEST)

    def graph_hash(self, graph: str) -> str:
        return fingerprint([self.manifest.files[graph + suffix].sha256 for suffix in (".onnx", ".weights")])

    def require_intact(self) -> None:
        if changed := changed_files(self.folder, self.manifest.files):
            raise DFlashError(f"{self.path(changed[0])} has changed since export: its hash differs. {_AGAIN}")


def is_bundle(folder: Path) -> bool:
    """Other programs write a manifest.json too, so its content decides."""
    try:
        return read_json_object(folder / MANIFEST).get("format") == FORMAT
    except DFlashError:
        return False


def _checksum(values: dict[str, Any]) -> str:
    """Of the settings that the graphs were written with. Where the checkpoints are may be edited."""
    return fingerprint({key: value for key, value in values.items() if key != "files" and not key.endswith("_source")})


def _read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        kind = "does not exist" if not folder.exists() else f"has no {MANIFEST}"
        raise DFlashError(f"{folder} is not a bundle: it {kind}. Make one with `dflash-trt export`.")
    values = read_json_object(path)
    if values.pop("format", None) != FORMAT:
        raise DFlashError(f"{path} is not the manifest of a bundle. Make one with `dflash-trt export`.")
    if (version := values.pop("format_version", None)) != FORMAT_VERSION:
        raise DFlashError(
            f"{path} has format version {version!r:.20}, and this release reads {FORMAT_VERSION}. Upgrade dflash-trt."
        )
    if values.pop("checksum", None) != _checksum(values):
        raise DFlashError(
            f"The settings in {path} have changed since export, so they no longer describe the graphs. {_AGAIN}"
        )
    try:
        manifest = from_json(Manifest, values, str(path))
        check_bounds(manifest.target, path)
        check_bounds(manifest.drafter, path)
    except DFlashError as error:
        raise DFlashError(f"{error} {_AGAIN}") from None
    check_pair(manifest.target, manifest.drafter)
    tokens = (*manifest.stop_token_ids, (manifest.draft_vocab_size or 1) - 1)
    known = manifest.dtype in DTYPES and manifest.quantization in (None, *QUANTIZATIONS)
    if not known or not all(0 <= token < manifest.target.vocab_size for token in tokens):
        raise DFlashError(f"{path} has an unknown dtype or quantisation, or a token out of range. {_AGAIN}")
    return manifest
