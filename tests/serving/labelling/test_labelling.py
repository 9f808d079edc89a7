"""The labelling server: its file, its learner, and whom it answers."""

import json
import os
import shlex
import signal
import stat
import threading
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.labelling import PageClient, mpd_label
from benchmarks.serving.servers import wait_until
from mpd import MPDClassifier, MPDError, Task
from mpd.dataset import Dataset
from mpd.inference.embedder import Embedder
from mpd.serving.labelling import learner
from mpd.serving.labelling.label_file import LabelFile
from mpd.serving.labelling.page import LabellingPage
from mpd.storage.loading import load_classifier
from mpd.storage.saving import save_classifier
from mpd.tables.examples import read_examples
from tests import tiny
from tests.serving.labelling.conftest import LABEL_OF, POOL
from tests.stored_folders import with_head, with_limits


def label_truly(client, count):
    """Gives the texts, in the order in which they were shown."""
    view, shown = client.ask("next"), []
    for _ in range(count):
        shown += view["texts"]
        view = client.send_step("label", row=view["row"], label=LABEL_OF[shown[-1]])
    return shown


def settled(client):
    wait_until(lambda: not (now := client.ask("status"))["retraining"] and now["read"] == now["pool"])
    return client.ask("next")


def rows_of(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False).values.tolist()


@pytest.mark.slow
def test_from_names_alone_it_learns_what_mpd_add_makes_of_its_file(start, from_names, mpd):
    _, client = start()
    assert settled(client)["status"]["accuracy"] is None
    label_truly(client, 1)
    assert "not learn" not in settled(client)["status"]["note"]
    label_truly(client, 20)
    view = settled(client)
    from_names.save("start")
    mpd("add", "start", "labels.csv", "--out", "taught")
    taught = MPDClassifier.load("taught")
    assert view["status"]["accuracy"] == taught.check()["accuracy"] > 0.6
    assert {one["name"]: one["probability"] for one in view["classes"]} == pytest.approx(
        taught.classify(view["texts"])[0]["probabilities"], abs=0.01
    )
    assert view["classes"][0]["name"] == taught.predict(view["texts"])[0]


@pytest.mark.slow
def test_a_kill_loses_no_label_and_a_restart_carries_on(tiny_folder, mpd, tiny_model):
    tiny.write_rows("pool.jsonl", [*POOL[:12], POOL[0], " ", tiny.examples()[0][0]], [None] * 15)
    command = tiny_folder, "pool.jsonl", "--out", "labels.csv"
    with mpd_label(*command) as (process, client):
        assert "labels.csv" in mpd("label", *command, "--port", 0, fails=True)  # a second one is refused
        first = label_truly(client, 7)
        process.kill()
    assert rows_of("labels.csv") == [[text, LABEL_OF[text]] for text in first]
    with mpd_label(*command) as (process, client):
        assert client.ask("status").items() >= {"labelled": 7, "left": 5}.items()
        assert sorted(first + label_truly(client, 5)) == sorted(POOL[:12])
        assert client.ask("next")["row"] is None
        process.send_signal(signal.SIGINT)
        assert "holds 12 labels" in process.stdout.read() and process.wait() == 0
    assert "3 classes" in mpd("train", "labels.csv", "--model", tiny_model(), "--out", "new")


@pytest.mark.slow
def test_the_command_that_it_prints_learns_its_file(tiny_folder, mpd):
    Path("pool.csv").write_text("text\n=rain+wind\n")
    Path("labels.csv").write_text("text,label\nsome other text,\n")
    with mpd_label(tiny_folder, "pool.csv", "--out", "labels.csv", "--exact-cells") as (process, client):
        client.send_step("label", row=0, label="weather")
        process.send_signal(signal.SIGINT)
        command = shlex.split(process.stdout.read().partition("To learn them: mpd")[2])
    assert rows_of("labels.csv") == [["some other text", ""], ["=rain+wind", "weather"]]
    mpd(*command)
    assert load_classifier("NEW").first.examples.texts[-1] == "=rain+wind"


@pytest.mark.slow
def test_labels_go_on_while_the_learner_is_held_up(start, monkeypatch):
    go_on, embed = threading.Event(), Embedder.embed

    def held(*arguments):
        assert threading.current_thread() is threading.main_thread() or go_on.wait(120)
        return embed(*arguments)

    monkeypatch.setattr(Embedder, "embed", held)
    _, client = start()
    try:
        assert len(set(label_truly(client, learner.SLICE + 2))) == learner.SLICE + 2
        view = client.ask("next")
        assert view["status"]["read"] == learner.SLICE
        assert view["classes"] == [{"name": name, "probability": None} for name in tiny.TOPICS]
    finally:
        go_on.set()
    assert settled(client)["classes"][0]["probability"] > 1 / 3


def test_skips_undo_and_new_classes(start, tmp_path):
    _, client = start(POOL[:3])
    assert client.post("undo", json={}).json() == {"error": "There is nothing to undo."}
    first = client.ask("next")
    second = client.send_step("skip", row=first["row"])
    third = client.send_step("label", row=second["row"], label=" lost  things ")
    assert "lost things" in [one["name"] for one in third["classes"]]
    assert client.send_step("label", row=third["row"], label="SPORT")["row"] is None
    assert rows_of(tmp_path / "labels.csv") == [[*second["texts"], "lost things"], [*third["texts"], "sport"]]
    undone = [client.send_step("undo") for _ in range(3)]
    assert [view["texts"] for view in undone] == [third["texts"], second["texts"], first["texts"]]
    assert rows_of(tmp_path / "labels.csv") == [] and len(undone[-1]["classes"]) == 3


def test_a_label_that_cant_be_saved_does_not_count(start, tmp_path, monkeypatch):
    _, client = start()
    [saved] = label_truly(client, 1)
    step = {"row": client.ask("next")["row"], "label": "food"}

    def full_disk(_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full_disk)
        assert "No space left" in client.post("label", json=step).json()["error"]
    assert client.ask("status")["labelled"] == 1
    assert rows_of(tmp_path / "labels.csv") == [[saved, LABEL_OF[saved]]]
    (tmp_path / "labels.csv").write_text("text,label\nedited,food\n")
    assert "Another program has changed" in client.post("label", json=step).json()["error"]
    assert rows_of(tmp_path / "labels.csv") == [["edited", "food"]]


def test_other_sites_and_bad_requests_are_refused(start, tmp_path):
    page, client = start()
    step = {"row": 0, "label": "food"}
    for headers in (
        {"X-Token": ""},
        {"Origin": "http://shop.example"},
        {"Origin": "null"},
        {"Host": "shop.example"},
    ):
        replies = client.get("next", headers=headers), client.post("label", json=step, headers=headers)
        assert [reply.status_code for reply in replies] == [403, 403]
    assert client.get("", headers={"Host": "127.0.0.1.shop.example"}).status_code == 403
    assert "frame-ancestors 'none'" in client.get("").headers["Content-Security-Policy"]
    assert "Access-Control-Allow-Origin" not in client.options("label").headers
    for change in {"row": -1}, {"row": True}, {"label": ["food"]}, {"label": " "}, {"label": "a" * 201}:
        assert client.post("label", json=step | change).status_code == 422
    assert [client.post("label", content=body).status_code for body in (b"[]", b"{", b"\xff")] == [422] * 3
    assert rows_of(tmp_path / "labels.csv") == []
    assert client.post("label", json=step, headers={"Origin": page.url.rstrip("/")}).status_code == 200


@pytest.mark.slow
def test_a_classifier_without_its_rows_still_suggests_and_says_what_it_lacks(tiny_folder, tmp_path):
    whole = load_classifier(tiny_folder)
    bare = replace(whole.without_rows(), missing_rows="Its rows are in router.data, which is missing.")
    texts = [*POOL[:5], *whole.first.examples.texts]
    with LabellingPage(bare, texts, tmp_path / "labels.csv") as page, PageClient(page.url) as client:
        status = settled(client)["status"]
        assert status["left"] == 5 and "router.data" in status["note"]
        label_truly(client, 2)
        view = settled(client)
    assert "router.data" in view["status"]["note"] and view["classes"][0]["probability"] > 1 / 3
    assert len(rows_of(tmp_path / "labels.csv")) == 2


@pytest.mark.parametrize("fault", ["damaged", "unwritable"])
@pytest.mark.slow
def test_it_learns_with_a_broken_cache(start, tmp_path, monkeypatch, fault):
    monkeypatch.setenv("MPD_CACHE", str(cache := tmp_path / "cache"))
    if fault == "unwritable":
        cache.write_text("A file is where the folder should be.")
    page, client = start()
    settled(client)
    if fault == "damaged":  # while the page is open, and again for a restart
        [database] = cache.rglob("*.sqlite")
        database.write_bytes(damaged := database.read_bytes()[:5000] + b"\xff" * 20_000)
    label_truly(client, 12)
    assert settled(client)["status"]["accuracy"] is not None
    page.close()
    if fault == "damaged":
        database.write_bytes(damaged)
    status = settled(start()[1])["status"]
    assert status["labelled"] == 12 and status["accuracy"] is not None


def test_a_calibrated_classifier_learns(tiny_folder, tmp_path):
    rows, model = Dataset(*tiny.examples(20, seed=3)), load_classifier(tiny_folder)
    limited = with_limits(
        model, threshold=0.9, max_novelty=0.99, promise={"accuracy": 0.9, "confidence": 0.95}
    )
    save_classifier(replace(limited, calibration=rows), tmp_path / "calibrated")
    limited = load_classifier(tmp_path / "calibrated")
    with LabellingPage(limited, POOL, tmp_path / "labels.csv") as page, PageClient(page.url) as client:
        client.send_step("label", row=0, label="music")
        view = settled(client)
    assert view["status"]["accuracy"] is not None
    assert {one["name"]: one["probability"] for one in view["classes"]}["music"] > 0


@pytest.mark.parametrize(("exact", "expected"), [(False, ["food", "sport"]), (True, ["Food", "SPORT"])])
def test_labels_are_matched_as_the_classifier_matches_them(tiny_folder, tmp_path, exact, expected):
    model = load_classifier(tiny_folder)
    model = with_head(model, space=replace(model.space, exact=exact))
    (path := tmp_path / "labels.jsonl").write_text(json.dumps({"text": POOL[0], "label": "Food"}) + "\n")
    with LabellingPage(model, POOL, path) as page, PageClient(page.url) as client:
        client.send_step("label", row=0, label="SPORT")
        rows = client.send_step("history", find="", count=9)["rows"]
    assert sorted(name for row in rows for name in row["saved"]) == expected


def test_a_label_from_an_earlier_run_is_corrected_in_place(start, tmp_path):
    rows = [{"id": 7, "text": text, "label": "food"} for text in POOL[:3]]
    original = "".join(json.dumps(row, separators=(",", ":")) + "\n" for row in rows)
    (path := tmp_path / "labels.jsonl").write_text(original)
    _, client = start(out="labels.jsonl")
    [found] = client.send_step("history", find=POOL[1].upper(), count=9)["rows"]
    client.send_step("label", row=found["row"], label="sport", saved=["food"])
    lines = path.read_text().splitlines()
    assert lines[::2] == original.splitlines()[::2] and json.loads(lines[1]) == rows[1] | {"label": "sport"}
    client.send_step("remove", row=found["row"], saved=["sport"])
    assert path.read_text().splitlines() == lines[::2]
    assert [client.send_step("undo")["saved"] for _ in range(2)] == [["sport"], ["food"]]
    assert path.read_text() == original


def test_no_tab_replaces_or_undoes_a_label_that_it_has_not_seen(start, tmp_path):
    _, client = start()
    one, other = {"X-Tab": "one"}, {"X-Tab": "other"}
    client.post("label", json={"row": 0, "label": "food"}, headers=one)
    assert "nothing to undo" in client.post("undo", json={}, headers=other).json()["error"]
    for route in "label", "remove":
        reply = client.post(route, json={"row": 0, "label": "sport"}, headers=other)
        assert reply.status_code == 409 and reply.json()["view"]["saved"] == ["food"]
    client.post("label", json={"row": 0, "label": "sport", "saved": ["food"]}, headers=other)
    assert "“sport”" in client.post("undo", json={}, headers=one).json()["error"]
    assert [label for _, label in rows_of(tmp_path / "labels.csv")] == ["sport"]


def test_blank_labels_and_a_class_like_an_excel_error_survive_a_restart(start, tmp_path):
    (path := tmp_path / "labels.csv").write_text(f"text,label\n{POOL[0]},\n{POOL[1]},#N/A\n\n,\ngone\n")
    page, client = start([f" {POOL[0]}", POOL[1]])
    view = client.ask("next")
    assert view["texts"] == [POOL[0]] and "#N/A" in [one["name"] for one in view["classes"]]
    assert client.send_step("label", row=view["row"], label="food")["row"] is None
    assert (page.labelled, page.blank_rows) == (2, 1)
    assert rows_of(path) == [[POOL[0], "food"], [POOL[1], "#N/A"], ["", ""], ["gone", ""]]


def test_mpd_add_reads_every_class_that_the_page_accepts(start, tmp_path):
    _, client = start()
    names = ["#N/A", "NaN", "<NA>", "=1+1", "[urgent] mail"]
    for row, name in enumerate(names):
        client.send_step("label", row=row, label=name)
    for name in '["a", "b"]', '{"a": 1}', "[]":
        assert client.post("label", json={"row": 9, "label": name}).status_code == 422
    assert [label.lower() for label in read_examples(tmp_path / "labels.csv").labels] == [
        name.lower() for name in names
    ]


@pytest.mark.parametrize("name", ["labels.csv", "labels.tsv"])
def test_no_cell_is_a_live_formula_unless_exact_cells_are_asked_for(tmp_path, name):
    path, old, new = tmp_path / name, '=HYPERLINK("http://x")', "+cmd|a"

    def cells():
        return pd.read_csv(path, sep="," if "csv" in name else "\t", dtype=str).values.tolist()

    with LabelFile(path, False, exact_cells=True) as file:  # as the first release wrote it
        file.write({old: "-1", "@anna hello": "=A1"})
    assert cells() == [[old, "-1"], ["@anna hello", "=A1"]]
    with LabelFile(path, False) as file:
        assert file.earlier == {old: "-1", "@anna hello": "=A1"}
        file.write({new: "-1"})
    assert cells() == [[f"'{old}", "-1"], ["@anna hello", "'=A1"], [f"'{new}", "-1"]]
    examples = read_examples(path)
    assert (examples.texts, examples.labels) == ([old, "@anna hello", new], ["-1", "=A1", "-1"])


def test_a_new_file_is_private_and_an_old_one_keeps_its_mode_and_bytes(tmp_path):
    with LabelFile(path := tmp_path / "labels.csv", False) as file:
        file.write({"rain": "weather"})
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    path.write_bytes(old := b'\xef\xbb\xbftext,label\r\n"two\nlines","food"\n\ngoal,sport')
    path.chmod(0o640)
    with LabelFile(path, False) as file:
        assert file.earlier == {"two\nlines": "food", "goal": "sport"}
        file.write({"rain": "weather"})
    assert path.read_bytes() == old + b"\nrain,weather\r\n" and stat.S_IMODE(path.stat().st_mode) == 0o640


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", b'text,label\nrain,weather\n"goal,sport\n', "line 3: a quote is not closed"),
        ("a.csv", b"text,label\nrain, wind,weather\n", "line 2: the row has more cells"),
        ("a.csv", b"text,label\ncaf\xe9,food\n", "Save it as UTF-8"),
        ("a.jsonl", b'{"text": "rain", "label": "weather"}\n{"text"', "line 2: the row is not JSON"),
        ("a.jsonl", b'{"text": "rain"}\n', "its columns are not text, label"),
        ("a.jsonl", b'{"text": "a", "text2": "b", "label": "c"}\n', "its columns are not text, label"),
    ],
)
def test_a_broken_file_is_refused_and_left_alone(tmp_path, name, content, cause):
    (path := tmp_path / name).write_bytes(content)
    with pytest.raises(MPDError, match=cause), LabelFile(path, False):
        pass
    assert path.read_bytes() == content and list(tmp_path.iterdir()) == [path]


@pytest.mark.slow
def test_what_it_cant_work_with_is_refused_and_left_alone(start, tiny_model, from_names, tmp_path):
    (tmp_path / "inbox.csv").write_text("id,text\n1,rain\n")
    with pytest.raises(MPDError, match="its columns are not text, label"):
        start(out="inbox.csv")
    assert (tmp_path / "inbox.csv").read_text() == "id,text\n1,rain\n"
    with pytest.raises(MPDError, match=r"one of \.csv"):
        start(out="labels.xlsx")
    with pytest.raises(MPDError, match="gives numbers"):
        start(classifier=MPDClassifier(Task(regression=True), tiny_model()).fit(POOL[:6], range(6)))
    _, client = start()
    with pytest.raises(MPDError, match="Another run is writing"):
        start()
    with pytest.raises(MPDError, match="another --port"):
        from_names.label(POOL, tmp_path / "other.csv", port=client.base_url.port)


TYPED = st.text(st.sampled_from("a猫 ,;\"\t\r\n\\='[\ufeff\u2028\x85"), min_size=1, max_size=8).filter(
    str.strip
)
SEVERAL = st.lists(st.sampled_from(["a, b", 'say "c"', "猫"]), unique=True)


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".jsonl"])
@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    st.dictionaries(TYPED, st.sampled_from(["a, b", "007", "猫"]), min_size=1, max_size=4)
    | st.dictionaries(st.tuples(TYPED, TYPED), SEVERAL, min_size=1, max_size=4)
)
@pytest.mark.slow
def test_the_file_gives_back_what_was_written(tmp_path_factory, suffix, labels):
    path, pairs = (
        Path(tmp_path_factory.mktemp("labels"), f"labels{suffix}"),
        isinstance(next(iter(labels)), tuple),
    )
    for text, label in labels.items():
        with LabelFile(path, pairs) as file:
            file.write({text: label})
    with LabelFile(path, pairs) as file:
        assert file.earlier == labels
        first = next(iter(labels))
        corrected = labels | {first: ["=x"] if pairs else "=x"}
        file.write({first: corrected[first]})
    with LabelFile(path, pairs) as file:
        assert list(file.earlier.items()) == list(corrected.items())
