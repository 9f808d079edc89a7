"""Writing beside a target and renaming, so that a failure loses nothing."""

import shutil
import tempfile
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path

from mpd.errors import MPDError


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yield a path at which to make a file or folder, which then takes the place of `target`."""
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=f".{target.name}.", dir=target.parent))
    new, old = scratch / "new", scratch / "old"
    try:
        yield new
        if new.is_dir() and target.is_dir():
            target.rename(old)  # a rename can't replace a folder that has files
        new.replace(target)
    finally:
        if old.exists() and not target.exists():
            old.rename(target)
        shutil.rmtree(scratch)


def check_target(folder: Path, overwrite: bool, marker: str) -> None:
    """Refuse to replace anything but an empty folder or, when asked, one of ours: one that holds `marker`."""
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    if not (folder / marker).is_file():
        raise MPDError(f"{folder} exists and has no {marker}, so it is left alone. Choose another folder.")
    if not overwrite:
        raise MPDError(f"{folder} exists. Choose another folder, or pass --overwrite (overwrite=True).")


def keep_others(old: Path, new: Path, ours: Container[str]) -> None:
    """Copy whatever a user has put into a folder of ours that is about to be replaced."""
    if old.is_dir():
        shutil.copytree(
            old,
            new,
            symlinks=True,
            dirs_exist_ok=True,
            ignore=lambda at, names: [name for name in names if at == str(old) and name in ours],
        )
