"""The cache of built encoders, on disks that are damaged, read-only or full."""

import functools
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from mpd import MPDError
from mpd.encoders.stored import check_encoder, read_spec
from mpd.export.cache import cached_array, locate_encoder
from mpd.files import Scratch
from tests.open_files import no_rename_of_open_files

pytestmark = pytest.mark.slow


@pytest.fixture
def build(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("MPD_CACHE", str(tmp_path))
    monkeypatch.setattr("mpd.export.cache._temporary_cache", functools.cache(Scratch))
    model = tiny_model()
    return lambda: Path(locate_encoder(model, "fp32", "cpu"))


def test_a_damaged_cache_is_built_again(build):
    weights = build() / "weights.safetensors"
    whole = weights.read_bytes()
    weights.write_bytes(whole[:-9])
    build()
    assert weights.read_bytes() == whole


def test_a_read_only_cache_is_used_if_it_is_complete_and_otherwise_skipped(build, caplog):
    folder = build()
    lock = Path(f"{folder}.lock")
    lock.unlink(missing_ok=True)
    lock.mkdir()  # it can't be opened even by root, whom permissions don't stop
    assert build() == folder
    expected = read_spec(folder).hash
    shutil.rmtree(folder)
    assert check_encoder(build()).hash == expected and not folder.exists()
    assert "Set MPD_CACHE" in caplog.text


def test_a_new_build_is_closed_before_it_is_renamed(build):
    with no_rename_of_open_files():
        build()


def test_a_cached_array_is_computed_again_if_its_file_is_damaged_or_unwritable(tmp_path):
    path, expected, calls = tmp_path / "arrays" / "a.safetensors", np.arange(600.0).reshape(-1, 3), []

    def read(path):
        np.testing.assert_array_equal(cached_array(path, lambda: calls.append(1) or expected), expected)
        return len(calls)

    assert (read(path), read(path)) == (1, 1)
    path.write_bytes(path.read_bytes()[:-9])
    assert (read(path), read(path)) == (2, 2)
    path.write_bytes(path.read_bytes()[:-9] + bytes(9))
    assert (read(path), read(path / "below-a-file")) == (3, 4)


def test_a_full_disk_gives_one_line_and_leaves_nothing(build, tmp_path, caplog):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(MPDError, match=r"^[^\n]*too large[^\n]*$"):
            build()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not [path for path in tmp_path.iterdir() if path.suffix != ".lock"]
    assert "built for this run only" in caplog.text  # which fails too, as the limit is on every file


def test_what_a_killed_build_left_is_removed(build, tmp_path):
    folder = build()
    work = tmp_path / f".{folder.name}.mpd"
    work.mkdir()
    folder.rename(work / "new")
    assert build() == folder and not work.exists()


@pytest.mark.usefixtures("build")
def test_a_model_that_int8_harms_is_refused_in_int8_and_otherwise_runs_in_fp32(tiny_model, tmp_path, caplog):
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    for layer in range(3):  # huge weights on a unit that never fires leave int8 few steps for the others
        weights[f"roberta.encoder.layer.{layer}.intermediate.dense.bias"][0] = -100
        weights[f"roberta.encoder.layer.{layer}.output.dense.weight"][:, 0] = 20
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    with pytest.raises(MPDError, match=r"centred cosine 0\.(8|9[0-4]).*--precision fp32"):
        locate_encoder(str(model), "int8", "cpu")
    assert read_spec(Path(locate_encoder(str(model), "auto", "cpu"))).precision == "fp32"
    assert "runs in fp32" in caplog.text
    caplog.set_level("INFO", "mpd"), caplog.clear()
    locate_encoder(str(model), "auto", "cpu")
    assert "Building" not in caplog.text
