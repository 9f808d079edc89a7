"""Windows refuses to rename a folder while a file in it is open or mapped. This checks for that on Linux."""

import os
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

_watchers = []


def open_files():
    """The paths that this process has open or mapped."""
    paths = {os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()}
    maps = (line.split(maxsplit=5) for line in Path("/proc/self/maps").read_text().splitlines())
    return {Path(path) for path in paths | {fields[5] for fields in maps if len(fields) == 6}}


def _on_event(event, arguments):
    if event == "os.rename" and _watchers:
        moved = [Path(os.fsdecode(path)).resolve() for path in arguments[:2]]
        _watchers[-1].append([path for path in open_files() if any(map(path.is_relative_to, moved))])


sys.addaudithook(_on_event)  # a hook can't be removed, so it does nothing unless a test is watching


@contextmanager
def no_rename_of_open_files():
    """Fail if the block renames nothing, or renames or replaces something that has an open file."""
    if sys.platform != "linux":
        pytest.skip("needs /proc")
    _watchers.append(renames := [])
    try:
        yield
    finally:
        _watchers.pop()
    assert renames, "nothing was renamed"
    assert not any(renames), f"open during a rename: {[path for paths in renames for path in paths]}"
