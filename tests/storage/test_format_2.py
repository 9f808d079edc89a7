"""What format 2 added comes back as it was saved, from a folder or from a pickle."""

import copy
import gc
import json
import pickle
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import yaml
from markdown_it import MarkdownIt

from mpd import MPDError
from mpd.dataset import Dataset
from mpd.manifest import read_manifest, write_manifest
from mpd.storage.folder import read_stages
from mpd.storage.loading import load_classifier
from mpd.storage.saving import save_classifier
from mpd.tasks.label_space import LabelSpace
from tests.stored_folders import FORMAT_1, TEXTS, cascade, stored, with_head, with_limits, with_stage


def answers(model):
    return model.score(TEXTS, novelty=model.has_novelty).records()


@pytest.fixture(scope="module")
def full():
    """A cascade with limits, descriptions and a pool."""
    model = cascade("plain", "demonstrations", "two-encoders")
    pool = Dataset(["pooled words"], [], {"guide": np.ones((1, 4), np.float16)})
    limited = with_limits(model, threshold=np.float32(0.625), max_novelty=0.95)
    return with_stage(limited, pool=pool, descriptions={"food": "What is eaten"})


@pytest.fixture(scope="module")
def folder(full, tmp_path_factory):
    save_classifier(full, path := tmp_path_factory.mktemp("saved") / "cascade")
    return path


def test_everything_comes_back_and_each_encoder_is_kept_once(full, folder):
    loaded = load_classifier(folder)
    assert answers(loaded) == answers(full) and any(record["label"] is None for record in answers(full))
    assert loaded.first.descriptions == full.first.descriptions and loaded.first.pool.texts == [
        "pooled words"
    ]
    assert loaded.first.pool.features["guide"].tolist() == [[1] * 4]
    assert [stage.examples.texts for stage in loaded.stages] == [
        stage.examples.texts for stage in full.stages
    ]
    hashes = [json.loads(path.read_text())["hash"] for path in folder.rglob("encoder.json")]
    assert len(hashes) == len(set(hashes)) < sum(len(stage["readers"]) for stage in read_stages(folder))


def test_the_fingerprint_and_the_hashes_cover_the_later_stages(full, folder, tmp_path):
    other = replace(full, stages=[full.first, replace(full.stages[1], min_margin=0), full.stages[2]])
    save_classifier(other, tmp_path / "other")
    assert read_stages(tmp_path / "other")[0]["hash"] != load_classifier(folder).fingerprint
    (tmp_path / "other" / "stage-3" / "head.safetensors").write_bytes(b"")
    for read in (load_classifier, read_stages):
        with pytest.raises(MPDError, match=r"stage-3.head.safetensors is damaged"):
            read(tmp_path / "other")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda values: values["readers"][0].update(encoder="../encoder"), "encoder outside"),
        (lambda values: values.update(later_stages=values["later_stages"] * 4), "at most 8"),
        (lambda values: values.pop("head"), "not as mpd writes"),
    ],
)
def test_a_manifest_that_mpd_would_not_write_is_refused(folder, tmp_path, change, message):
    path = shutil.copytree(folder, tmp_path / "copy") / "classifier.json"
    values = read_manifest(path, 3)
    del values["hash"]
    change(values)
    write_manifest(path, 3, values, [path.parent / name for name in values["files"]])
    with pytest.raises(MPDError, match=message):
        load_classifier(path.parent)


def test_saving_needs_no_onnx(tmp_path):
    script = (
        "import sys, pathlib; sys.modules['onnx'] = None; from mpd.storage.loading import *;"
        "from mpd.storage.saving import save_classifier;"
        "save_classifier(load_classifier(sys.argv[1]), pathlib.Path(sys.argv[2]))"
    )
    subprocess.check_call([sys.executable, "-c", script, FORMAT_1 / "plain", tmp_path / "saved"])
    assert answers(load_classifier(tmp_path / "saved")) == answers(stored("plain"))


def test_a_pickle_holds_all_that_it_needs_though_the_folder_has_gone(full, folder, tmp_path):
    loaded = load_classifier(shutil.copytree(folder, tmp_path / "source"), threads=3)
    shutil.rmtree(tmp_path / "source")
    assert answers(copy.deepcopy(loaded)) == answers(full)
    (tmp_path / "pickle").write_bytes(pickle.dumps(loaded))
    script = (
        "import json, pickle, sys; model = pickle.load(open(sys.argv[1], 'rb'));"
        "print(json.dumps(model.score(sys.argv[2:]).records()))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "pickle", *TEXTS])
    assert json.loads(printed) == answers(full)


def test_an_unpickled_classifier_keeps_its_files_for_as_long_as_it_lives(tmp_path):
    model = pickle.loads(pickle.dumps(stored("tuned")))
    scratch = model.first.scratch.path
    save_classifier(model, tmp_path / "again")
    assert load_classifier(tmp_path / "again").first.checkpoints
    del model
    gc.collect()
    assert not scratch.parent.exists()


def test_the_card_describes_the_classifier_and_quotes_no_row(full, folder):
    _, metadata, text = (folder / "README.md").read_text().split("---\n", 2)
    assert yaml.safe_load(metadata)["pipeline_tag"] == "text-classification"
    for fact in ("one of 3 labels", "3 stages", "below 0.625", "`food`: `What is eaten`", "predict cascade"):
        assert fact in text
    assert not any(row in text for row in full.kept_texts)


def test_users_text_stays_text_in_the_card(tmp_path):
    classes, plain = ["<script>x</script>", "`` [a](b)\n\n# c", "![d](e)`"], stored("plain")
    model = with_head(plain, space=LabelSpace(classes))
    save_classifier(with_stage(model, descriptions={classes[0]: "<img src=x>"}), tmp_path / "odd")
    page = MarkdownIt().render((tmp_path / "odd" / "README.md").read_text())
    assert not any(tag in page for tag in ("<script", "<img", "<a ", "<h1>c"))
    assert "<code>`` [a](b) # c</code>" in page


@pytest.mark.parametrize("edit", [lambda card: "Mine.", lambda card: card + "Mine.", lambda card: card[1:]])
def test_a_card_is_renewed_until_somebody_edits_it(tmp_path, edit):
    out, card = tmp_path / "out", tmp_path / "out" / "README.md"
    save_classifier(stored("plain"), out)
    save_classifier(stored("regression"), out, overwrite=True)
    assert "a number from" in card.read_text()
    card.write_text(edited := edit(card.read_text()))
    save_classifier(load_classifier(out), out, overwrite=True)
    assert card.read_text() == edited
