"""A classifier's folder is safe to ship: its rows lie beside it, in a private DIR.data."""

import pickle
import shutil
import stat
import sys
from copy import copy
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from safetensors.numpy import load_file
from sklearn.metrics.pairwise import cosine_similarity

from mpd import MPDClassifier, MPDError
from mpd.storage import saving
from mpd.storage.card import model_card
from mpd.storage.loading import load_classifier
from tests import tiny
from tests.open_files import no_rename_of_open_files
from tests.stored_folders import FORMAT_1, TEXTS, unpacked, with_embedder

MARKER = "Zq7marker"


def marked(count, seed):
    texts, labels = tiny.examples(count, seed)
    return [f"{text} {MARKER}" if row % 3 == 0 else text for row, text in enumerate(texts)], labels


def holding(root, text):
    """The top-level names under `root` in which a file holds `text`."""
    forms = text.encode(), text.lower().encode(), text.encode("utf-16-le")
    files = (path for path in Path(root).rglob("*") if path.is_file())
    return {path.relative_to(root).parts[0] for path in files if any(f in path.read_bytes() for f in forms)}


@pytest.mark.slow
def test_a_marker_in_the_texts_is_nowhere_but_in_the_data_folders_and_the_outputs(
    mpd, tiny_model, tmp_path, monkeypatch
):
    monkeypatch.setenv("MPD_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "temporary"))
    (tmp_path / "temporary").mkdir()
    for name, count, seed in ("train", 8, 0), ("pool", 60, 1), ("test", 40, 2), ("more", 2, 3):
        tiny.write_rows(f"{name}.jsonl", *marked(count, seed))
    student = "--start-from", tiny_model("sentence"), "--epochs", 0
    mpd("train", "train.jsonl", "--unlabelled", "pool.jsonl", "--model", tiny_model(), "--out", "a")
    mpd("add", "a", "more.jsonl", "--out", "a", "--overwrite")
    mpd("check", "a")
    mpd("calibrate", "a", "test.jsonl", "--accuracy", 0.8, "--out", "b")
    mpd("export", "a", "--precision", "fp32", "--out", "c")
    mpd("distill", "a", "test.jsonl", "--agreement", 0.6, *student, "--out", "d")
    mpd("finetune", "train.jsonl", "--model", tiny_model(), "--steps", 2, "--keep-tuned", "--out", "e")
    mpd("triton", "a", "a.data", "b", "d", "--out", "repository")
    mpd("score", "b", "pool.jsonl", "--out", "scored.csv")
    mpd("suggest", "a", "test.jsonl", "--count", 60, "--out", "next.xlsx")
    mpd("eval", "a", "test.jsonl")
    mpd("compare", "a", "c", "test.jsonl")
    Path("pickled").write_bytes(pickle.dumps(MPDClassifier.load("b")))
    inputs = {"train.jsonl", "pool.jsonl", "test.jsonl", "more.jsonl"}
    found = holding(tmp_path, MARKER) - {"e.data"}  # which is there if the frozen model won
    assert found == inputs | {"a.data", "b.data", "c.data", "scored.csv"}


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX modes")
def test_only_the_owner_reads_the_rows_and_git_ignores_them(tiny_folder):
    data = tiny_folder.with_name("topics.data")
    assert stat.S_IMODE(data.stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in data.iterdir()} == {0o600}
    assert (data / ".gitignore").read_text() == "*\n"


def test_a_copy_without_its_rows_answers_alike_and_says_what_it_lacks(tiny_folder, tmp_path):
    whole, moved = MPDClassifier.load(tiny_folder), shutil.copytree(tiny_folder, tmp_path / "copy")
    bare = MPDClassifier.load(moved)
    assert bare.classify(TEXTS) == whole.classify(TEXTS)
    assert bare.novelty(TEXTS).tolist() == whole.novelty(TEXTS).tolist()
    assert load_classifier(moved).seen.contains([tiny.examples()[0][0], "new"]).tolist() == [True, False]
    with pytest.raises(MPDError, match=r"missing from .*copy\.data"):
        bare.add_examples(["rain"], ["weather"])
    shutil.copytree(tiny_folder.with_name("topics.data"), tmp_path / "copy.data")
    assert MPDClassifier.load(moved).check()["rows"] == 24


def test_another_classifiers_rows_or_damaged_ones_are_never_used(tiny_folder, tiny_pair_folder, tmp_path):
    moved = shutil.copytree(tiny_folder, tmp_path / "copy")
    shutil.copytree(tiny_pair_folder.with_name("pairs.data"), tmp_path / "copy.data")
    assert load_classifier(moved).first.examples is None
    shutil.copytree(tiny_folder.with_name("topics.data"), tmp_path / "copy.data", dirs_exist_ok=True)
    for path in (tmp_path / "copy.data").glob("*.safetensors"):
        path.write_bytes(b"")
    assert "damaged" in load_classifier(moved).missing_rows
    before = set((tmp_path / "copy.data").iterdir())
    MPDClassifier.load(moved).save(moved, overwrite=True)
    assert set((tmp_path / "copy.data").iterdir()) == before


def test_overwriting_replaces_the_rows_and_a_failed_save_keeps_them(tiny_folder, tmp_path, monkeypatch):
    out, classifier = tmp_path / "out", MPDClassifier.load(tiny_folder)
    classifier.save(out)
    classifier.add_examples([f"rain {MARKER}"], ["weather"]).save(out, overwrite=True)
    assert len(load_classifier(out).first.examples.texts) == 25
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(saving, "keep_others", lambda *_: exec("raise KeyboardInterrupt"))
        MPDClassifier.load(tiny_folder).save(out, overwrite=True)
    assert len(load_classifier(out).first.examples.texts) == 25
    MPDClassifier.load(tiny_folder).save(out, overwrite=True)
    assert holding(tmp_path, MARKER) == set()
    MPDClassifier.load(out).save(out, overwrite=True, keep_examples=False)
    assert list(tmp_path.iterdir()) == [out]


def test_a_data_file_of_the_users_is_left_alone(mpd, tiny_model):
    Path("iris.data").write_text("mine")
    assert "in the way" in mpd("train", "train.jsonl", "--model", tiny_model(), "--out", "iris", fails=True)
    assert Path("iris.data").read_text() == "mine"


@pytest.mark.parametrize("version", [1, 2])
def test_saving_or_deploying_an_older_folder_takes_its_rows_out(version, mpd, tmp_path):
    source = FORMAT_1 / "plain" if version == 1 else unpacked("7bf305f", tmp_path / "released") / "pool"
    folder = shutil.copytree(source, tmp_path / "work" / "old")
    old = load_classifier(source)
    text, answers = old.first.examples.texts[0], old.score(TEXTS, novelty=True).records()
    (folder / "my-notes.txt").write_text(text)
    mpd("triton", folder, "--out", "work/repository")
    (folder / "my-notes.txt").unlink()
    MPDClassifier.load(folder).save(folder, overwrite=True)
    assert holding(tmp_path / "work", text) == {"old.data"}
    new = load_classifier(folder)
    assert (new.first.examples.texts, new.first.examples.labels) == (
        old.first.examples.texts,
        old.first.examples.labels,
    )
    assert new.first.pool.texts == old.first.pool.texts
    for made in new, load_classifier("work/repository/old/1/classifier"):
        assert made.score(TEXTS, novelty=True).records() == answers


def test_demonstrations_stay_in_the_folder_and_that_is_said(mpd, tmp_path, caplog):
    MPDClassifier.load(FORMAT_1 / "demonstrations").save(tmp_path / "shown")
    assert "holds their texts" in caplog.text
    caplog.clear()
    mpd("triton", "shown", "--out", "repository")
    assert "holds their texts" in caplog.text


def test_the_card_names_one_base_model(tmp_path):
    model = load_classifier(FORMAT_1 / "two-encoders")
    readers = [replace(reader, encoder=copy(reader.encoder)) for reader in model.first.embedder.readers]
    for name, reader in zip(["acme/large", "acme/sentences"], readers, strict=True):
        reader.encoder.spec = replace(reader.encoder.spec, model=name, revision="a" * 40)
    card = model_card(with_embedder(model, readers=readers), "router")
    assert yaml.safe_load(card.split("---\n")[1])["base_model"] == "acme/large"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_adding_onto_its_own_folder_renames_no_open_file(mpd, tiny_folder):
    MPDClassifier.load(tiny_folder).save("own")
    tiny.write_rows("more.jsonl", *tiny.examples(1, seed=3))
    with no_rename_of_open_files():
        mpd("add", "own", "more.jsonl", "--out", "own", "--overwrite", "--threads", 7)
    assert len(load_classifier("own").first.examples) == 27


def test_saving_an_older_folder_leaves_no_single_rows_vector_in_it(tmp_path):
    source = unpacked("7bf305f", tmp_path / "released") / "one-shot"
    MPDClassifier.load(source).save(tmp_path / "new")
    vectors = load_classifier(source).first.examples.features["pooled"].astype(float)

    def nearest_cosine(folder):
        centroids = load_file(folder / "novelty.safetensors")["means"]
        return cosine_similarity(centroids, vectors).max()

    assert nearest_cosine(source) > 0.9999 > nearest_cosine(tmp_path / "new")
