"""Reading files as people save them, and writing so that nothing is left half-written."""

import errno
import hashlib
import io
import json
import mmap
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from dflash_trt.errors import DFlashError

MAX_SETTINGS_BYTES = 16 << 20
MAX_NESTING = 32


def decode_text(data: bytes, name: object) -> str:
    """UTF-8 or UTF-16 text, without its byte-order mark and with plain newlines."""
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeError as error:
        raise DFlashError(f"{name} is not UTF-8 text ({error}). Save it as UTF-8.") from None


def refuse_lfs_pointer(start: bytes, name: object) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise DFlashError(f"{name} is a Git LFS pointer, not the file itself. Run `git lfs pull` there.")


def read_text(path: Path, max_bytes: int = MAX_SETTINGS_BYTES) -> str:
    too_large = DFlashError(f"{path} is over the limit of {max_bytes >> 20} MiB for such a file.")
    try:
        if path.stat().st_size > max_bytes:
            raise too_large
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)  # a pipe has no size
    except OSError as error:
        raise DFlashError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(data) > max_bytes:
        raise too_large
    refuse_lfs_pointer(data, path)
    return decode_text(data, path)


def parse_json(text: str | bytes, name: object) -> Any:
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column" if "\n" in error.doc else "column"
        raise DFlashError(f"{name}: not valid JSON ({error.msg}: {where} {error.colno}).") from None
    except RecursionError:
        raise DFlashError(f"{name}: JSON nested more than {MAX_NESTING} deep.") from None
    except ValueError as error:
        raise DFlashError(f"{name}: not valid JSON ({str(error)[:80]}).") from None
    level = [value]
    for _ in range(MAX_NESTING + 1):
        groups = (v.values() if isinstance(v, dict) else v for v in level if isinstance(v, dict | list))
        if not (level := [child for group in groups for child in group]):
            return value
    raise DFlashError(f"{name}: JSON nested more than {MAX_NESTING} deep.")


def read_json_object(path: Path) -> dict[str, Any]:
    value = parse_json(read_text(path), path)
    if not isinstance(value, dict):
        raise DFlashError(f"{path} must hold a JSON object. Restore it from its source.")
    return value


def write_json(path: Path, value: object, indent: int | None = 2) -> None:
    with staged_file(path) as temporary:
        temporary.write_text(json.dumps(value, indent=indent) + "\n", encoding="utf-8")


def mapped(path: Path) -> mmap.mmap:
    """A large file's bytes, read as they are used. They take no memory that the system cannot have back."""
    try:
        with path.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except (OSError, ValueError) as error:
        raise DFlashError(f"Cannot read {path} ({error}). Copy it again, or make it anew.") from None


def sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 22):
            digest.update(chunk)
    return digest.hexdigest()


def fingerprint(*values: object) -> str:
    """A short, stable name for a combination of settings."""
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:16]


def inside(folder: Path, name: object, named_by: object, *, stores: Collection[Path] = ()) -> Path:
    """The file that `named_by` calls `name`, provided that it lies in `folder` or links into one of `stores`."""
    if isinstance(name, str) and 0 < len(name) < 256 and not set(name) & set("\\:\0"):
        relative = PurePosixPath(name)
        plain = name.isprintable() and not relative.is_absolute() and ".." not in relative.parts
        if plain and any((folder / name).resolve().is_relative_to(p.resolve()) for p in (folder, *stores)):
            return folder / name
    raise DFlashError(f"{named_by} names {name!r:.80}, which is not a path inside {folder}. Get a clean copy of it.")


def cache_folder() -> Path:
    """Where measurements and the demo's bundle are kept between runs."""
    if chosen := os.environ.get("DFLASH_TRT_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dflash-trt"


def require_space(folder: Path, needed: int, purpose: str, remedy: str = "choose another disk") -> None:
    existing = next(p for p in (folder.absolute(), *folder.absolute().parents) if p.exists())
    if (free := shutil.disk_usage(existing).free) < needed:
        raise DFlashError(
            f"Not enough disk space for {purpose}: {needed / 1e9:.2f} GB needed in {folder}, "
            f"{free / 1e9:.2f} GB free. Free some space or {remedy}."
        )


def require_replaceable(folder: Path, is_ours: bool, kind: str) -> None:
    """Refuse an output folder unless it is new, empty or our own earlier output."""
    if folder.exists() and not is_ours and (not folder.is_dir() or any(folder.iterdir())):
        raise DFlashError(f"{folder} holds something that is not {kind}. Choose a new or empty folder.")
    if Path.cwd().is_relative_to(folder.resolve()) or os.path.ismount(folder.resolve()):
        raise DFlashError(
            f"{folder} is replaced as a whole, which a working directory or a mount point cannot be. "
            "Name a new folder inside it."
        )


def carry_over(old: Path, new: Path, ours: Collection[str]) -> None:
    """Copy what the user added to an output folder into the one that replaces it."""
    for path in old.iterdir() if old.exists() else ():
        if path.name in ours or (new / path.name).exists():
            continue
        if path.is_dir() and not path.is_symlink():
            shutil.copytree(path, new / path.name, symlinks=True, copy_function=_link_or_copy)
        else:
            _link_or_copy(path, new / path.name)


def _link_or_copy(source: str | Path, destination: str | Path) -> None:
    """Engines are large, and a hard link takes no space."""
    try:
        os.link(source, destination, follow_symlinks=False)
    except (OSError, NotImplementedError):
        shutil.copy2(source, destination, follow_symlinks=False)


@contextmanager
def _explaining_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise DFlashError(f"The disk filled up while writing {path}. Free some space.") from None
        if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST):
            raise DFlashError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None
        raise


@contextmanager
def staged_file(path: Path) -> Iterator[Path]:
    """Yield a temporary sibling, which becomes `path` if the block succeeds."""
    temporary = path.with_name(f".{path.name}.{os.getpid()}.partial")
    with _explaining_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


@contextmanager
def staged_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty temporary sibling, which replaces `folder` if the block succeeds."""
    folder = folder.resolve()
    with _explaining_write_errors(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        stage = Path(tempfile.mkdtemp(prefix=f".{folder.name}.", suffix=".partial", dir=folder.parent))
        new, old = stage / "new", stage / "old"
        try:
            new.mkdir()
            yield new
            if folder.exists():
                folder.rename(old)
            new.rename(folder)
        finally:
            if old.exists() and not folder.exists():
                old.rename(folder)
            shutil.rmtree(stage, ignore_errors=True)
