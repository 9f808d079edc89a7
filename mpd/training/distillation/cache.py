"""A cache of trained students, so that another run on the same pool does not train them again."""

import logging
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from mpd.errors import MPDError
from mpd.export.cache import cache_folder
from mpd.inference.model import Model
from mpd.inference.stage import Stage
from mpd.manifest import value_hash
from mpd.storage.loading import load_classifier
from mpd.storage.saving import save_classifier
from mpd.training.distillation import DistillOptions

RECIPE = 5  # raise this when students are trained in another way, so that they are trained anew
KEPT = 12  # students, of up to 500 MB each; the least recently used are evicted

log = logging.getLogger("mpd")


def cached_student(key: Any, train: Callable[[Path], Stage], options: DistillOptions, scratch: Path) -> Model:
    """The student that is cached under `key`, with its files in `scratch`.

    If it is missing or damaged, `train` is called with a work folder, which a killed run leaves for the next.
    """
    home = cache_folder() / "students" / value_hash([RECIPE, key])[:24]
    try:
        home.parent.mkdir(parents=True, exist_ok=True)
        Path(f"{home}.lock").touch()
        home.mkdir(mode=0o700, exist_ok=True)
    except OSError as error:
        log.warning("This student can't be kept for later runs in %s (%s).", home.parent, error.strerror)
        home = scratch / "uncached" / home.name
        home.parent.mkdir(exist_ok=True)
    with FileLock(f"{home}.lock"):
        home.mkdir(mode=0o700, exist_ok=True)
        home.touch()
        try:
            student = _copy(home, options, scratch)
            log.info("A student on %s is kept from an earlier run.", student.first.summary()["models"][0])
        except (MPDError, FileNotFoundError):
            shutil.rmtree(home / "student", ignore_errors=True)
            save_classifier(Model([train(home / "work")]), home / "student")
            shutil.rmtree(home / "work", ignore_errors=True)
            student = _copy(home, options, scratch)
    _evict(home.parent)
    return student


def _copy(home: Path, options: DistillOptions, scratch: Path) -> Model:
    """Load a copy, as the cache may evict a student that is still in use."""
    copy = shutil.copytree(home / "student", scratch / home.name, dirs_exist_ok=True)
    return load_classifier(copy, "cpu" if options.device == "cpu" else "auto", options.threads)


def _evict(folder: Path) -> None:
    homes = sorted(
        (path for path in folder.iterdir() if path.is_dir()), key=lambda path: path.stat().st_mtime
    )
    for home in homes[:-KEPT]:
        try:
            with FileLock(f"{home}.lock", timeout=0):
                shutil.rmtree(home, ignore_errors=True)
        except Timeout:
            continue  # another run is training it
