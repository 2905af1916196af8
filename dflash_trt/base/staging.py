"""Writing so that nothing is left half-written, even by a process that is killed.

Output is made in a hidden stage beside its place, and renamed into it. The stage's owner holds a lock in it.
"""

import errno
import os
import shutil
import tempfile
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from dflash_trt.base.errors import DFlashError, DiskError

_STAGES = ".*.partial"
PREPARED_GRAPHS = ".*.onnx"  # which a build must put beside a bundle's weights
_TEMPORARY = (_STAGES, PREPARED_GRAPHS)
_LOCKING_S = 10  # a stage that is empty and younger than this may be about to get its lock


def require_space(folder: Path, needed: int, purpose: str, remedy: str = "choose another disk") -> None:
    existing = next(p for p in (folder.absolute(), *folder.absolute().parents) if p.exists())
    if (free := shutil.disk_usage(existing).free) < needed:
        raise DiskError(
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
    ignored = shutil.ignore_patterns(*_TEMPORARY)
    for path in old.iterdir() if old.exists() else ():
        if path.name in ours or any(map(path.match, _TEMPORARY)) or (new / path.name).exists():
            continue
        if path.is_dir() and not path.is_symlink():
            shutil.copytree(path, new / path.name, symlinks=True, ignore=ignored, copy_function=_link_or_copy)
        else:
            _link_or_copy(path, new / path.name)


def _link_or_copy(source: str | Path, destination: str | Path) -> None:
    """Make a hard link, which takes no space even for a large engine, or else a copy."""
    try:
        os.link(source, destination, follow_symlinks=False)
    except (OSError, NotImplementedError):
        shutil.copy2(source, destination, follow_symlinks=False)


@contextmanager
def explaining_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as raised:
        error = raised if isinstance(raised, OSError) else raised.__context__  # torch.save hides the cause
        if not isinstance(error, OSError):
            raise
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise DiskError(f"The disk filled up while writing {path}. Free some space.") from None
        if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST):
            raise DiskError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None
        raise


@contextmanager
def staged_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which becomes `path` if the block succeeds."""
    with _stage(path) as stage:
        yield stage / "new"
        (stage / "new").replace(path)


@contextmanager
def staged_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty temporary folder, which replaces `folder` if the block succeeds."""
    folder = folder.resolve()
    with scratch_folder(folder) as new:
        yield new
        if folder.exists():
            folder.rename(new.with_name("old"))
        new.rename(folder)


@contextmanager
def scratch_folder(path: Path) -> Iterator[Path]:
    """Yield an empty temporary folder beside `path`. If the process is killed, the next call there removes it."""
    remove_abandoned(path.parent)
    with _stage(path) as stage:
        (stage / "new").mkdir()
        yield stage / "new"


def remove_folder(folder: Path) -> None:
    """Remove a folder, whole or not at all."""
    with _stage(folder) as stage:
        folder.rename(stage / "removed")


def remove_abandoned(parent: Path) -> None:
    """Clear away the stages that killed processes left there."""
    for stage in parent.glob(_STAGES):
        with suppress(OSError):  # its owner has it locked, or has just removed it
            has_work = any(path.name != "lock" for path in stage.iterdir())
            if has_work or time.time() - stage.stat().st_mtime > _LOCKING_S:
                with FileLock(stage / "lock", timeout=0):
                    _clear(stage)


@contextmanager
def _stage(path: Path) -> Iterator[Path]:
    with explaining_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        stage = Path(tempfile.mkdtemp(prefix=f".{path.name}.", suffix=".partial", dir=path.parent))
        with FileLock(stage / "lock"):
            try:
                yield stage
            finally:
                _clear(stage)


def _clear(stage: Path) -> None:
    """Remove a stage. If the work ended between the two renames, the old output goes back to its place."""
    place = stage.with_name(stage.name[1:].rsplit(".", 2)[0])
    if (stage / "old").exists() and (stage / "new").exists() and not place.exists():
        (stage / "old").rename(place)
    shutil.rmtree(stage, ignore_errors=True)
