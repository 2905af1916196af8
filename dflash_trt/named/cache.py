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
from dflash_trt.bundle.manifest import Bundle
from dflash_trt.checkpoints.checkpoint import is_hub_id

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

    @property
    def flags(self) -> list[str]:
        """Those that are given."""
        return [f"--{name.replace('_', '-')}" for name, value in vars(self).items() if value]


@dataclass(frozen=True)
class CachedBundle:
    """Its folder is named MODEL-SETTINGS.FILES. The last part changes when a local checkpoint's files do."""

    folder: Path

    @classmethod
    def of(cls, model: str, variant: Variant, dtype: str) -> "CachedBundle":
        draft, revisions = variant.draft, [variant.revision, variant.draft_revision]
        sources = [
            source if is_hub_id(source) else Path(source).expanduser().resolve() for source in (model, draft) if source
        ]
        label = re.sub(r"[^\w.-]", "_", Path(sources[0]).name, flags=re.ASCII).lstrip(".")[:80]
        settings = fingerprint(sources, variant.quantize, dtype, _NAMING, *revisions * any(revisions))[:8]
        files = fingerprint([_files_of(source) for source in sources if isinstance(source, Path)])[:8]
        return cls(bundles_folder() / f"{label}-{settings}.{files}")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Only one process at a time exports it, builds for it or removes it."""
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
        """Those that were made from earlier files of the same checkpoints."""
        for other in cached_bundles():
            if other != self and other.folder.stem == self.folder.stem:
                other.remove()

    def remove(self) -> None:
        remove_folder(self.folder)

    def note_target(self, identity: str) -> None:
        write_json(self.folder / _TARGET_NOTE, {"files": identity})

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.folder.rglob("*") if path.is_file())

    @property
    def model(self) -> str | None:
        """None if it is damaged."""
        with suppress(DFlashError):
            return Bundle.open(self.folder).manifest.target_source.name
        return None


def cached_bundles() -> list[CachedBundle]:
    return [CachedBundle(path) for path in sorted(bundles_folder().glob("[!.]*")) if path.is_dir()]


def cached_as(name: str) -> list[CachedBundle]:
    """By a model's name or folder, or by the name of a folder in the cache."""
    names = {name, str(Path(name).expanduser().resolve())}
    return [cached for cached in cached_bundles() if names & {cached.folder.name, cached.model}]


def target_identity(model: str) -> str:
    """It changes when a local checkpoint's files do. For a hub id, the manifest has the commit."""
    return fingerprint(model if is_hub_id(model) else _files_of(Path(model).expanduser().resolve()))


def bundles_of_target(identity: str) -> Iterator[Bundle]:
    """The undamaged ones that were exported from those files, with any drafter."""
    for cached in cached_bundles():
        with suppress(DFlashError):
            if read_json_object(cached.folder / _TARGET_NOTE).get("files") == identity:
                (bundle := Bundle.open(cached.folder)).require_intact()
                yield bundle


def _files_of(checkpoint: Path) -> list[tuple[str, int, int]]:
    folder = checkpoint.parent if checkpoint.is_file() else checkpoint
    paths = sorted(path for path in folder.glob("*") if path.suffix in (".json", ".safetensors", ".jinja", ".pt"))
    return [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths if path.is_file()]
