"""The sizes and hashes that a bundle and its engines record, and finding the files that no longer have them."""

from pathlib import Path

from dflash_trt.base.files import inside, sha256
from dflash_trt.base.memo import Memo
from dflash_trt.base.progress import log
from dflash_trt.base.validation import Record

REMEMBERED_FROM_BYTES = 16 << 20  # a smaller file is hashed in no time
ANNOUNCED_FROM_BYTES = 1 << 30


class FileRecord(Record):
    size: int
    sha256: str


class FileHash(Record):
    state: tuple[int, int, int]  # the file's size and times when it was hashed
    sha256: str


def file_records(folder: Path) -> dict[str, FileRecord]:
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {
        path.relative_to(folder).as_posix(): FileRecord(size=path.stat().st_size, sha256=_hash_of(path, afresh=True))
        for path in paths
    }


def changed_files(folder: Path, records: dict[str, FileRecord], afresh: bool = False) -> list[str]:
    """List the files whose hashes differ. Unless `afresh`, a large one is hashed again only if its status changes."""
    paths = {name: inside(folder, name, "A list of files") for name in records}
    return [name for name, path in paths.items() if _hash_of(path, afresh) != records[name].sha256]


def _hash_of(path: Path, afresh: bool) -> str:
    status = path.stat()
    if status.st_size < REMEMBERED_FROM_BYTES:
        return sha256(path)
    memo, state = Memo(FileHash, status.st_dev, status.st_ino), (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    if not afresh and (known := memo.read()) and known.state == state:
        return known.sha256
    if status.st_size >= ANNOUNCED_FROM_BYTES:
        log.info("Hashing %s.", path.name)
    return memo.write(FileHash(state=state, sha256=sha256(path))).sha256
