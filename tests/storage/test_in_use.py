"""Folders that are written over while they are loaded, and outputs that two runs want."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from safetensors.numpy import save_file

from mpd import MPDError
from mpd.encoders.stored import map_weights
from mpd.files import Scratch, staged
from mpd.storage.loading import load_classifier
from mpd.storage.saving import output_folder, save_classifier
from tests.stored_folders import FORMAT_1, TEXTS, stored

OWN_THREADS = 5  # an encoder is shared within a process, unless its threads differ
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FORMAT_1 / "plain", tmp_path / "classifier")


def run_python(script, *arguments, **options):
    return subprocess.Popen([sys.executable, "-c", script, *arguments], stdout=subprocess.PIPE, **options)


@pytest.mark.parametrize("keep_times", [False, True])
def test_other_weights_copied_over_it_are_an_error_and_a_new_load_works(folder, keep_times):
    model, weights = load_classifier(folder, threads=OWN_THREADS), folder / "encoder/weights.safetensors"
    before, stat = model.score(TEXTS).records(), weights.stat()
    weights.write_bytes(bytes(stat.st_size))
    if keep_times:
        os.utime(weights, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    with pytest.raises(MPDError, match=r"weights\.safetensors was written over"):
        model.score(TEXTS)
    assert load_classifier(FORMAT_1 / "plain", threads=OWN_THREADS).score(TEXTS).records() == before


def test_another_head_on_the_same_encoder_copied_over_it_changes_no_answer(folder):
    model = load_classifier(folder, threads=OWN_THREADS + 1)
    before = model.score(TEXTS).records()
    shutil.copytree(FORMAT_1 / "regression", folder, dirs_exist_ok=True)
    assert model.score(TEXTS).records() == before
    with pytest.raises(MPDError, match=r"examples\.safetensors was written over"):
        model.score(TEXTS, novelty=True)


def test_a_folder_replaced_by_a_rename_changes_nothing(folder, tmp_path):
    model = load_classifier(folder, threads=OWN_THREADS + 2)
    save_classifier(stored("student"), folder, overwrite=True)
    save_classifier(model, tmp_path / "old")
    expected = stored("plain").score(TEXTS, novelty=True).records()
    for one in (model, load_classifier(tmp_path / "old")):
        assert one.score(TEXTS, novelty=True).records() == expected


@linux
def test_emptying_the_weights_in_the_middle_of_a_batch_is_no_bus_error(folder):
    script = """
import sys
from mpd.errors import MPDError
from mpd.storage.loading import load_classifier
model = load_classifier(sys.argv[1])
with model.first.embedder.first.encoder.unchanged():
    print(flush=True)
    sys.stdin.readline()
    model.first.embedder.first.encoder._output[0].sum()
try:
    sys.stdin.readline()
    model.score(["rain"])
except MPDError as error:
    print(error)
"""
    with run_python(script, folder, stdin=subprocess.PIPE, bufsize=0) as child, ThreadPoolExecutor() as pool:
        child.stdout.readline()
        emptied = pool.submit((folder / "encoder/weights.safetensors").write_bytes, b"")
        with pytest.raises(TimeoutError):
            emptied.result(0.3)
        child.stdin.write(b"\n")
        emptied.result()
        assert b"written over" in child.communicate(b"\n")[0] and child.returncode == 0


def test_links_into_different_folders_load(folder, tmp_path):
    for number, path in enumerate([path for path in folder.rglob("*") if path.is_file()]):
        (tmp_path / str(number)).mkdir()
        path.symlink_to(path.rename(tmp_path / str(number) / "blob"))
    found = load_classifier(folder, threads=OWN_THREADS + 3).score(TEXTS)
    assert found.records() == stored("plain").score(TEXTS).records()


@linux
@pytest.mark.parametrize("between_renames", [False, True])
def test_a_second_writer_is_refused_and_a_killed_ones_leftovers_go(folder, between_renames):
    script = """
import pathlib, sys
from mpd.files import staged
with staged(target := pathlib.Path(sys.argv[1])) as new:
    new.mkdir()
    if sys.argv[2] == "True":
        target.rename(new.with_name("old"))
    print(flush=True)
    sys.stdin.readline()
"""
    with run_python(script, folder, str(between_renames), stdin=subprocess.PIPE) as child:
        child.stdout.readline()
        with pytest.raises(MPDError, match="Another run is writing"):
            save_classifier(stored("regression"), folder, overwrite=True)
        child.send_signal(signal.SIGKILL)
    with output_folder(folder, overwrite=True):
        assert load_classifier(folder).space.kind == "single"
        with ThreadPoolExecutor() as pool, pytest.raises(MPDError, match="Another run is writing"):
            pool.submit(save_classifier, stored("regression"), folder, True).result()
        save_classifier(stored("regression"), folder, overwrite=True)
    assert {path.name for path in folder.parent.iterdir()} == {"classifier", "classifier.data"}
    assert load_classifier(folder).space.kind == "regression"


@linux
def test_a_killed_runs_scratch_goes_and_a_living_ones_stays(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    script = "from mpd.files import Scratch; s = Scratch(); print(s.path, flush=True); input()"
    with run_python(script, stdin=subprocess.PIPE) as child:
        theirs, first = Path(child.stdout.readline().decode().strip()), Scratch()
        assert theirs.exists()
        child.send_signal(signal.SIGKILL)
    second = Scratch()
    assert set(tmp_path.iterdir()) == {first.path.parent, second.path.parent}


@linux
def test_a_full_disk_is_one_line_and_loses_nothing(folder):
    import resource

    model, limits = stored("regression"), resource.getrlimit(resource.RLIMIT_FSIZE)
    weights = dict(map_weights(folder / "encoder/weights.safetensors"))
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))  # writes past it fail, as on a full disk
    try:
        with pytest.raises(MPDError, match=f"Can't write {folder}: {os.strerror(errno.EFBIG)}"):
            save_classifier(model, folder, overwrite=True)
        with pytest.raises(MPDError, match="Can't write"), staged(folder.parent / "weights") as new:
            save_file(weights, new)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(folder.parent.iterdir()) == [folder] and load_classifier(folder).space.kind == "single"


@linux
def test_an_output_that_cant_be_written_is_found_first(tmp_path):
    script = """
import os, pathlib, sys, filelock
from mpd.errors import MPDError
from mpd.storage.saving import output_folder
if os.getuid() == 0:  # root may write anywhere
    os.setuid(65534)
for name in sys.argv[1:]:
    try:
        with output_folder(pathlib.Path(name), True):
            print("the slow part")
    except MPDError as error:
        print(error)
"""
    with tempfile.TemporaryDirectory() as root:
        os.chmod(root, 0o777)
        Path(root, "locked").mkdir(0o555)
        printed = run_python(script, f"{root}/locked", f"{root}/locked/new").communicate()[0].decode()
    assert "locked is read-only" in printed and "new: Permission denied" in printed and "slow" not in printed
