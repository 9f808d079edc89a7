"""What the server reads from a classifier's folder, and from the training rows beside it."""

import gc
import os
import shutil

import pytest

from benchmarks.serving.servers import mpd_server
from mpd import MPDClassifier
from mpd.storage import loading
from mpd.storage.loading import load_classifier
from mpd.storage.rows import data_folder
from mpd.storage.saving import save_classifier
from tests import tiny
from tests.serving_support import TEXTS, Held, classify, in_process
from tests.stored_folders import FORMAT_1


def nearest(server, **options):
    (result,) = classify(server, ["rain"], explain=True, **options).json()["results"]
    return [row["text"] for row in result["nearest"]]


@pytest.mark.parametrize("show_examples", [False, True])
def test_the_rows_beside_a_folder_are_read_only_to_be_shown(tiny_folder, monkeypatch, show_examples):
    (reads := Held(monkeypatch, loading, "read_rows")).go.set()
    with in_process({"topics": tiny_folder}, show_examples=show_examples) as server:
        shown = nearest(server)
    assert {folder for *_, folder in reads.calls} == ({data_folder(tiny_folder)} if show_examples else set())
    assert bool(shown) == show_examples and set(shown) <= set(tiny.examples()[0])


@pytest.mark.parametrize("show_examples", [False, True])
def test_the_rows_inside_an_older_folder_are_shown_only_on_request(show_examples):
    with in_process({"plain": FORMAT_1 / "plain"}, show_examples=show_examples) as server:
        assert bool(nearest(server)) == show_examples


def test_missing_rows_are_reported_and_the_classifier_is_served(tiny_folder, tmp_path, caplog):
    folder = shutil.copytree(tiny_folder, tmp_path / "topics")
    with in_process({"topics": folder}, show_examples=True) as server:
        assert nearest(server) == []
    assert f"missing from {data_folder(folder)}" in caplog.text


@pytest.mark.slow
def test_answers_outlast_the_overwriting_of_every_file(tiny_model, tmp_path):
    MPDClassifier(model=tiny_model("bert")).fit(*tiny.examples()).save(folder := tmp_path / "topics")
    gc.collect()  # closes the encoder that training opened, so that the server opens its own
    with in_process({"topics": folder}) as server:
        before = classify(server, TEXTS).json()["results"]
        for path in filter(os.path.isfile, folder.rglob("*")):
            os.truncate(path, 0)  # in place, as a `cp` does
        assert classify(server, TEXTS).json()["results"] == before


@pytest.mark.slow
def test_a_glob_of_folders_skips_their_rows(tiny_folder, tmp_path):
    for name in "one", "two":
        save_classifier(load_classifier(tiny_folder), tmp_path / name)
    matched = sorted(tmp_path.glob("*"))
    assert len(matched) == 4
    with mpd_server(*matched, "--show-examples") as server:
        assert [model["name"] for model in server.http.get("/v1/models").json()["models"]] == ["one", "two"]
        assert nearest(server, model="two")
