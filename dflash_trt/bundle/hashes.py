"""The sizes and hashes that a bundle and its engines record, and finding the files that no longer have them."""

from contextlib import suppress
from pathlib import Path

from dflash_trt.base.errors import DFlashError
from dflash_trt.base.files import cache_folder, fingerprint, inside, read_json_object, sha256, write_json
from dflash_trt.base.progress import log
from dflash_trt.base.validation import Record

REMEMBERED_FROM_BYTES = 16 << 20  # a smaller file is hashed in no time
ANNOUNCED_FROM_BYTES = 1 << 30


class FileRecord(Record):
    size: int
    sha256: str


def file_records(folder: Path) -> dict[str, FileRecord]:
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {
        path.relative_to(folder).as_posix(): FileRecord(size=path.stat().st_size, sha256=_hash_of(path, afresh=True))
        for path in paths
    }


def changed_files(folder: Path, records: dict[str, FileRecord], afresh: bool = False) -> list[str]:
    """Unless `afresh`, a large file is hashed once, and again only when its size or its times change."""
    paths = {name: inside(folder, name, "A list of files") for name in records}
    return [name for name, path in paths.items() if _hash_of(path, afresh) != records[name].sha256]


def _hash_of(path: Path, afresh: bool) -> str:
    status = path.stat()
    if status.st_size < REMEMBERED_FROM_BYTES:
        return sha256(path)
    note = cache_folder() / "hashes" / f"{fingerprint(status.st_dev, status.st_ino)}.json"
    state = [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    with suppress(DFlashError, KeyError):
        if not afresh and (known := read_json_object(note))["state"] == state:
            return str(known["sha256"])
    if status.st_size >= ANNOUNCED_FROM_BYTES:
        log.info("Hashing %s.", path.name)
    digest = sha256(path)
    with suppress(DFlashError):  # a read-only home only means hashing again
        write_json(note, {"state": state, "sha256": digest})
    return digest
