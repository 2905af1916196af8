"""Digests beside cached files that native code loads. Given a damaged one, it may crash and say nothing."""

from contextlib import suppress
from pathlib import Path

from dflash_trt.base.errors import DFlashError
from dflash_trt.base.files import sha256
from dflash_trt.base.staging import staged_file


def write_digest(path: Path) -> None:
    """Record what a file holds now. If that fails, the file is only made again."""
    with suppress(OSError, DFlashError), staged_file(_digest_path(path)) as temporary:
        temporary.write_text(sha256(path))


def is_intact(path: Path) -> bool:
    """Say whether a file exists, and holds what it did at `write_digest`."""
    with suppress(OSError):
        return _digest_path(path).read_bytes() == sha256(path).encode()
    return False


def _digest_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.sha256")
