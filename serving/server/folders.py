"""Reading the folders that are served: a classifier's, or an encoder's."""

import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import cast

from mpd.encoders import Encoder, stored
from mpd.encoders.opening import open_encoder
from mpd.errors import MPDError
from mpd.files import Scratch
from mpd.serving.server.models import Loading
from mpd.storage import folder
from mpd.storage.loading import load_folder as load_classifier_folder
from mpd.storage.rows import data_folder


def check_folder(path: Path) -> None:
    if not any((path / manifest).is_file() for manifest in (folder.MANIFEST, stored.MANIFEST)):
        what = "is not a classifier's folder, nor an encoder's" if path.exists() else "does not exist"
        raise MPDError(f"{path} {what}. Make one with mpd train or mpd export.")


def load_folder(
    path: Path, loading: Loading, open_encoders: Collection[Encoder]
) -> Trained | stored.StoredEncoder:
    """Weights are mapped from their files, so a `cp` over the folder would take them from the running model.

    So a private copy is loaded, and deleted at once: its files live on for as long as they are open.
    """
    check_folder(path)
    known = {encoder.spec.hash for encoder in open_encoders if isinstance(encoder, stored.StoredEncoder)}
    scratch = Scratch()
    _copy(path, copy := scratch.path / path.name, known)
    try:
        if not (copy / folder.MANIFEST).exists():
            return cast(stored.StoredEncoder, open_encoder(str(copy), loading.device, loading.threads))
        data = data_folder(path if loading.show_examples else copy)  # the copy has none
        trained = load_classifier_folder(copy, data, loading.device, loading.threads)
        return trained if loading.show_examples else trained.without_rows()
    except MPDError as error:
        raise MPDError(str(error).replace(str(copy), str(path))) from None


def stamp(path: Path) -> list[tuple[str, int, int, int]]:
    """Changes whenever a file in the folder does."""
    try:
        files = [(str(file), file.stat()) for file in sorted(path.rglob("*"))]
    except OSError:  # it is being replaced
        return []
    # On Windows, st_ctime is the time of creation.
    return [(name, stat.st_ino, stat.st_size, stat.st_ctime_ns + stat.st_mtime_ns) for name, stat in files]


def _copy(source: Path, target: Path, known: Collection[str]) -> None:
    """What is only checked, and never read again, is linked: an encoder that is open, and a checkpoint."""
    is_known = (source / stored.MANIFEST).is_file() and stored.read_spec(source).hash in known
    if is_known or (source.name in names.CHECKPOINTS and not (source / folder.MANIFEST).exists()):
        with suppress(OSError):  # Windows allows links only to some users
            return target.symlink_to(source, target_is_directory=True)
    target.mkdir()
    for entry in source.iterdir():
        if entry.is_file():
            shutil.copyfile(entry, target / entry.name)
        elif entry.name in names.OURS:
            _copy(entry, target / entry.name, known)
