"""Reading files as people save them, and naming them by their content."""

import hashlib
import io
import json
import mmap
import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from dflash_trt.base.errors import DFlashError
from dflash_trt.base.staging import staged_file

MAX_SETTINGS_BYTES = 16 << 20
MAX_NESTING = 32


def decode_text(data: bytes, name: object) -> str:
    """Decode UTF-8 or UTF-16 text, without its byte-order mark and with plain newlines."""
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeError as error:
        raise DFlashError(f"{name} is not UTF-8 text ({error}). Save it as UTF-8.") from None


def refuse_lfs_pointer(start: bytes, name: object) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise DFlashError(f"{name} is a Git LFS pointer, not the file itself. Run `git lfs pull` there.")


def _too_large(path: Path, max_bytes: int) -> DFlashError:
    return DFlashError(f"{path} is over the limit of {max_bytes >> 20} MiB for such a file.")


def refuse_large_file(path: Path, max_bytes: int) -> None:
    """Refuse a file that is over the limit, without reading it. Any other fault is left for the reading to report."""
    with suppress(OSError):
        if path.stat().st_size > max_bytes:
            raise _too_large(path, max_bytes)


def read_text(path: Path, max_bytes: int = MAX_SETTINGS_BYTES) -> str:
    refuse_large_file(path, max_bytes)
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)  # a pipe has no size
    except OSError as error:
        raise DFlashError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(data) > max_bytes:
        raise _too_large(path, max_bytes)
    refuse_lfs_pointer(data, path)
    return decode_text(data, path)


def parse_json(text: str | bytes, name: object, **hooks: Any) -> Any:
    try:
        value = json.loads(text, **hooks)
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
    """Map a large file, whose bytes are read as they are used and take no memory that the system cannot have back."""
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
    """Give a short, stable name for a combination of settings."""
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:16]


def inside(folder: Path, name: object, named_by: object, *, stores: Collection[Path] = ()) -> Path:
    """Give the file that `named_by` calls `name`, provided that it lies in `folder` or links into one of `stores`."""
    if isinstance(name, str) and 0 < len(name) < 256 and not set(name) & set("\\:\0"):
        relative = PurePosixPath(name)
        plain = name.isprintable() and not relative.is_absolute() and ".." not in relative.parts
        if plain and any((folder / name).resolve().is_relative_to(p.resolve()) for p in (folder, *stores)):
            return folder / name
    raise DFlashError(f"{named_by} names {name!r:.80}, which is not a path inside {folder}. Get a clean copy of it.")


def cache_folder() -> Path:
    """Give the folder where measurements and bundles are kept between runs."""
    if chosen := os.environ.get("DFLASH_TRT_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dflash-trt"
