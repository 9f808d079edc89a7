"""Safe writing: one writer at a time, in a private folder beside the target, and then an atomic rename.

`staged` writes a file or folder, `claimed` reserves its name beforehand, `work_folder` keeps a long run's
progress, and `Scratch` holds temporary files.
"""

import os
import shutil
import stat
import tempfile
import threading
import weakref
from collections.abc import Container, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from mpd.errors import MPDError

_WORK_LOCK, _WORK_MARKER = "_lock", "_mpd"  # readers of a folder of tables skip names that start with "_"

_claims: set[tuple[Path, int, int]] = set()  # each with the process and the thread that holds it


@contextmanager
def claimed(target: Path) -> Iterator[Path]:
    """Lock `target` for writing, or fail at once if another writer has it. The lock is reentrant.

    Yields a hidden, private work folder beside the target, which is removed at the end. If the process is
    killed, the system frees the lock, and the next writer removes the folder's contents.
    """
    target = target.resolve()
    work, claim = target.parent / f".{target.name}.mpd", (target, os.getpid(), threading.get_ident())
    if claim in _claims:
        yield work
        return
    with ExitStack() as stack:
        with _writing(target):
            if target.is_dir() and not os.access(target, os.W_OK):
                raise MPDError(f"{target} is read-only. Choose another folder.")
            make_private_folder(work)
            if not (lock := _try_lock(work)):
                raise MPDError(f"Another run is writing {target}. Wait for it, or choose another name.")
            stack.callback(_remove, work, lock)
            _clean_up(work, target, everything=True)  # after a run that was killed
            stack.callback(_clean_up, work, target, everything=True)
        _claims.add(claim)
        stack.callback(_claims.remove, claim)
        yield work


@contextmanager
def staged(target: Path, inputs: Iterable[Path | None] = ()) -> Iterator[Path]:
    """Yield a path at which to make a file or folder, which is then renamed to `target`.

    The result is no more readable than what it replaces, or than any of the `inputs` that it was made from.
    """
    target = target.resolve()
    with claimed(target) as work, _writing(target):
        new = work / "new"
        try:
            yield new
            restrict_access(new, target, inputs)
            if new.is_dir() and target.is_dir():
                target.rename(work / "old")  # a rename can't replace a folder that has files
            new.replace(target)
        finally:
            _clean_up(work, target)


@contextmanager
def work_folder(folder: Path, progress: str) -> Iterator[Path]:
    """A locked, private folder for a run that can be resumed. It is removed when the run succeeds.

    After an error or a kill it is kept for the next run, if it has a file that matches the glob `progress`.
    """
    with _writing(folder):
        is_free = not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))
        if not is_free and not (folder / _WORK_MARKER).exists():
            raise MPDError(
                f"{folder} is in the way: the run keeps its progress there. Move or delete it, or choose "
                "another --out. If an earlier version of mpd left it, only that version can resume it."
            )
        make_private_folder(folder)
        (folder / _WORK_MARKER).touch()
        if not (lock := _try_lock(folder, _WORK_LOCK)):
            raise MPDError(f"Another run is writing {folder}. Wait for it, or choose another --out.")
    succeeded = False
    try:
        yield folder
        succeeded = True
    finally:
        if not succeeded and any(folder.glob(progress)):
            lock.release()
        else:
            # The progress goes first and the marker last, in case this process is killed in between.
            _delete(list(folder.glob(progress)))
            _delete(set(folder.iterdir()) - {folder / _WORK_LOCK, folder / _WORK_MARKER})
            _delete([folder / _WORK_MARKER])
            _remove(folder, lock)


def make_private_folder(folder: Path) -> None:
    """Create a folder that only its owner can enter, or make an existing one so."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if (mode := folder.stat().st_mode) & 0o077:
        with suppress(OSError):  # some file systems have no permissions
            folder.chmod(stat.S_IMODE(mode) & ~0o077)


def open_private(path: Path) -> IO[bytes]:
    """Open a file for writing. If it is new, only its owner can read it."""
    return open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600))


def restrict_access(new: Path, replaced: Path, inputs: Iterable[Path | None] = ()) -> None:
    """Take away access to `new` from those who can't read the file that it replaces, or one of its inputs."""
    sources = [path.stat() for path in inputs if path and path.is_file()]  # a pipe's mode says nothing
    if replaced.exists():
        sources.append(replaced.stat())
        if os.name == "posix":
            with suppress(OSError):  # only a member of the group may do this
                os.chown(new, -1, sources[-1].st_gid)
    found = new.stat()
    mode = stat.S_IMODE(found.st_mode)
    for source in sources:
        if not source.st_mode & stat.S_IROTH:
            mode &= ~stat.S_IRWXO
        if not source.st_mode & (stat.S_IRGRP if source.st_gid == found.st_gid else stat.S_IROTH):
            mode &= ~stat.S_IRWXG
    if mode != stat.S_IMODE(found.st_mode):
        new.chmod(mode)


class Scratch:
    """A private temporary folder, `path`, that is removed when this object is garbage-collected.

    Creating one also removes the folders that killed processes left behind.
    """

    def __init__(self) -> None:
        with _writing(Path(tempfile.gettempdir())):
            root = Path(tempfile.mkdtemp(prefix="mpd-scratch-")).resolve()
            weakref.finalize(self, _remove, root, _try_lock(root), os.getpid())
            self.path = root / "files"
            self.path.mkdir()  # last, so that a folder which has it is either locked or abandoned
        for other in root.parent.glob("mpd-scratch-*"):
            with suppress(OSError):
                is_ours = other != root and other.lstat().st_uid == root.stat().st_uid
                if is_ours and (other / "files").exists() and (lock := _try_lock(other)):
                    _remove(other, lock)


def check_target(folder: Path, overwrite: bool, marker: str) -> None:
    """Raise unless `folder` is missing or empty, or `overwrite` is set and it holds the file `marker`."""
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    if not (folder / marker).is_file():
        raise MPDError(f"{folder} exists and has no {marker}, so it is left alone. Choose another folder.")
    if not overwrite:
        raise MPDError(f"{folder} exists. Choose another folder, or pass --overwrite (overwrite=True).")


def keep_others(old: Path, new: Path, ours: Container[str]) -> None:
    """Copy the user's own files, those not named in `ours`, from a folder to its replacement."""
    if old.is_dir():
        shutil.copytree(
            old,
            new,
            symlinks=True,
            dirs_exist_ok=True,
            ignore=lambda at, names: [name for name in names if at == str(old) and name in ours],
        )


@contextmanager
def _writing(target: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # safetensors and tokenizers, written in Rust, raise the system's errors under types of their own.
        if isinstance(error, MPDError) or not (isinstance(error, OSError) or "(os error " in str(error)):
            raise
        cause = getattr(error, "strerror", None) or str(error)[:200]
        raise MPDError(f"Can't write {target}: {cause}. Check the free space and the permissions.") from error


def _try_lock(folder: Path, name: str = "lock") -> Any:
    """Acquire and return the folder's lock, or return None if it is held."""
    from filelock import FileLock, Timeout  # slow to import, and only writers need it

    lock = FileLock(folder / name, thread_local=False)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        return None
    return lock


def _clean_up(work: Path, target: Path, everything: bool = False) -> None:
    """Restore the old folder if it was never replaced. Delete what `staged` made, or all but the lock."""
    if (work / "old").exists() and not target.exists():
        (work / "old").rename(target)
    _delete(set(work.glob("*")) - {work / "lock"} if everything else (work / "old", work / "new"))


def _delete(paths: Iterable[Path]) -> None:
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)  # Windows can't delete a file that is mapped
        else:
            path.unlink(missing_ok=True)


def _remove(folder: Path, lock: Any, owner: int | None = None) -> None:
    """Release the folder's lock and remove the folder, unless it holds an old target that wasn't restored."""
    if owner not in (None, os.getpid()):  # a forked child leaves its parent's files alone
        return
    shutil.rmtree(folder / "files", ignore_errors=True)
    with suppress(OSError):
        os.unlink(lock.lock_file)
    lock.release()
    with suppress(OSError):
        folder.rmdir()
