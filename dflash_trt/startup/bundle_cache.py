"""Where the bundles of models that were run by name are kept."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from dflash_trt.base.errors import DFlashError
from dflash_trt.base.files import cache_folder, fingerprint, read_json_object, write_json
from dflash_trt.base.progress import log
from dflash_trt.base.staging import explaining_write_errors, remove_abandoned, remove_folder
from dflash_trt.base.versions import VERSION
from dflash_trt.bundle.manifest import Bundle, Manifest
from dflash_trt.checkpoints.checkpoint import COMPAT_TOKENIZER, is_hub_id
from dflash_trt.models.drafters.mtp import MTP
from dflash_trt.quant.kinds import INT4

_TARGET_NOTE = "target-files.json"
_NAMING = 2  # part of every name since release 0.2.0. With another, all models would be exported again


def bundles_folder() -> Path:
    return cache_folder() / "bundles"


@dataclass(frozen=True)
class Variant:
    """The flags that say what is exported for a model's name."""

    draft: str | None = None
    quantize: str | None = None
    revision: str | None = None
    draft_revision: str | None = None
    language_model_only: bool = False
    draft_window: int | None = None

    @property
    def flags(self) -> list[str]:
        """The flags that are given, of those that cannot apply to a bundle."""
        names = ("draft", "quantize", "revision", "draft_revision")
        return [f"--{name.replace('_', '-')}" for name in names if getattr(self, name)]


@dataclass(frozen=True)
class CachedBundle:
    """A bundle in the cache, named MODEL-SETTINGS.FILES. The last part changes when a local checkpoint's files do."""

    folder: Path

    @classmethod
    def of(cls, model: str, variant: Variant, dtype: str) -> "CachedBundle":
        draft, revisions = variant.draft, [variant.revision, variant.draft_revision]
        sources = [_located(model), *([] if draft is None else [draft if draft == MTP else _located(draft)])]
        label = re.sub(r"[^\w.-]", "_", Path(sources[0]).name, flags=re.ASCII).lstrip(".")[:80]
        # Later flags are part of a name only if they are given, so that earlier names stay as they are.
        later = [*revisions * any(revisions), *["language model only"] * variant.language_model_only]
        later += [] if variant.draft_window is None else [f"window {variant.draft_window}"]
        settings = fingerprint(sources, variant.quantize, dtype, _NAMING, *later)[:8]
        files = fingerprint([_files_of(source) for source in sources if isinstance(source, Path)])[:8]
        return cls(bundles_folder() / f"{label}-{settings}.{files}")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the bundle's lock, so that only one process at a time exports it, builds for it or removes it."""
        lock = FileLock(self.folder.with_name(f".{self.folder.stem}.lock"))
        with explaining_write_errors(self.folder):
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(timeout=0)
            except Timeout:
                log.info("Waiting for another process, which is preparing the same model.")
                lock.acquire()
            except OSError:
                if not self.folder.exists():  # where nothing can be written, what is there needs no lock
                    raise
        try:
            remove_abandoned(self.folder.parent)
            yield
        finally:
            lock.release()

    def remove_outdated(self) -> None:
        """Remove the bundles that were made from earlier files of the same checkpoints."""
        for other in cached_bundles():
            if other != self and other.folder.stem == self.folder.stem:
                other.remove()

    def remove(self) -> None:
        remove_folder(self.folder)

    def note_target(self, identity: str) -> None:
        write_json(self.folder / _TARGET_NOTE, {"files": identity, "release": VERSION})

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.folder.rglob("*") if path.is_file())

    @property
    def manifest(self) -> Manifest | None:
        """The bundle's manifest, or None if the bundle is damaged or from a newer release."""
        with suppress(DFlashError):
            return Bundle.open(self.folder).manifest
        return None

    def is_called(self, names: set[str]) -> bool:
        return self.folder.name in names or bool((manifest := self.manifest) and manifest.target_source.name in names)


def cached_bundles() -> list[CachedBundle]:
    return [CachedBundle(path) for path in sorted(bundles_folder().glob("[!.]*")) if path.is_dir()]


def cached_as(name: str) -> list[CachedBundle]:
    """Find cached bundles by a model's name or folder, or by the name of a folder in the cache."""
    names = {name, str(Path(name).expanduser().resolve())}
    return [cached for cached in cached_bundles() if cached.is_called(names)]


def target_identity(model: str) -> str:
    """Give a fingerprint that changes when a local checkpoint's files do. For a hub id, the manifest has the commit."""
    return fingerprint(model if is_hub_id(model) else _files_of(Path(model).expanduser().resolve()))


def bundles_of_target(model: str) -> Iterator[Bundle]:
    """Yield the undamaged bundles that were exported from the model's files, with any drafter.

    Those in int4 from another release are left out, since releases differ in how well they fit it.
    """
    identity = target_identity(model)  # only when the first is asked for, and so after an export has opened the files
    for cached in cached_bundles():
        with suppress(DFlashError):
            if (note := read_json_object(cached.folder / _TARGET_NOTE)).get("files") == identity:
                (bundle := Bundle.open(cached.folder)).require_intact()
                if bundle.manifest.quantization != INT4.name or note.get("release") == VERSION:
                    yield bundle


def _located(source: str) -> str | Path:
    return source if is_hub_id(source) else Path(source).expanduser().resolve()


def _files_of(checkpoint: Path) -> list[tuple[str, int, int]]:
    folder = checkpoint.parent if checkpoint.is_file() else checkpoint
    found = [*folder.glob("*"), *folder.glob(f"{COMPAT_TOKENIZER}/*")]
    paths = sorted(path for path in found if path.suffix in (".json", ".safetensors", ".jinja", ".pt"))
    return [
        (path.relative_to(folder).as_posix(), path.stat().st_size, path.stat().st_mtime_ns)
        for path in paths
        if path.is_file()
    ]
