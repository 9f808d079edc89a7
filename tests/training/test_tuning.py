"""Fine-tuning, demonstrations and regression, on tiny models."""

import json
import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file
from scipy.stats import pearsonr

from mpd import MPDClassifier, MPDError, Task
from mpd.dataset import Dataset
from mpd.encoders.checkpoint import load_checkpoint
from mpd.encoders.source import find_model
from mpd.files import work_folder
from mpd.inference.embedder import Embedder
from mpd.inference.stage import Stage
from mpd.storage.loading import load_classifier
from mpd.tasks.label_space import LabelSpace
from mpd.training.rows import training_rows
from mpd.training.settings import Settings
from mpd.training.train import train
from mpd.training.trainer import Trainer
from mpd.training.tuning import PROGRESS_FILES, FinetuneOptions, tunable_model
from mpd.training.tuning.finetune import choose_schedule, hold_out
from mpd.training.tuning.loop import Schedule
from mpd.training.tuning.snapshots import Progress
from tests import tiny

TEXTS, LABELS = tiny.examples()
NEW, NEW_LABELS = tiny.examples(10, seed=7)
TEMPLATE = "{text} It was {mask}."


@pytest.fixture
def finetune(mpd, tiny_model):
    tiny.write_rows("dev.jsonl", *tiny.examples(4, seed=3))
    Path("one.toml").write_text(f'templates = ["{TEMPLATE}"]')

    def run(out, *flags, fails=False):
        usual = {"--dev": "dev.jsonl", "--model": tiny_model(), "--rate": 1e-3, "--steps": 40}
        common = [word for flag, value in usual.items() if flag not in flags for word in (flag, value)]
        return mpd("finetune", "train.jsonl", *common, "--keep-tuned", "--out", out, *flags, fails=fails)

    return run


def graded(count, seed):
    """Texts whose label is how many of their eight words are about sport."""
    rng = random.Random(seed)
    labels = [index % 9 for index in range(count)]
    words = [
        rng.choices(tiny.TOPICS["sport"], k=k) + rng.choices(tiny.TOPICS["food"], k=8 - k) for k in labels
    ]
    return [" ".join(rng.sample(row, 8)) for row in words], labels


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--passes", "separate"],
        ["--method", "standard"],
        ["--lora", 4, "--rate", 3e-3],
        ["--head", "mpd"],
        ["--ensemble"],
    ],
    ids=lambda flags: " ".join(map(str, flags)),
)
def test_a_tuned_model_learns_and_is_an_ordinary_folder(finetune, mpd, flags):
    assert "chosen step" in finetune("m", "--verbose", *flags) and not Path("m.tuning").exists()
    tuned = MPDClassifier.load("m")
    assert tuned.score(NEW, NEW_LABELS) > 0.85 and len(tuned.choices_["models"]) == (
        3 if "--ensemble" in flags else 1
    )
    assert load_classifier("m").seen.contains(TEXTS + tiny.examples(4, seed=3)[0]).all()
    mpd("export", "m", "--precision", "fp32", "--out", "exact")
    exact = MPDClassifier.load("exact").predict_proba(NEW)
    assert np.abs(exact - tuned.predict_proba(NEW)).mean() < 0.05


@pytest.mark.slow
def test_tuned_scores_are_the_label_words_logits_in_transformers(finetune):
    finetune("m", "--task", "one.toml", "--precision", "fp32", "--device", "cpu", "--lora", 4)
    model = transformers.AutoModelForMaskedLM.from_pretrained("m/checkpoint")
    tokenizer = transformers.AutoTokenizer.from_pretrained("m/checkpoint")
    words = [tokenizer.encode(f" {word}", add_special_tokens=False)[0] for word in tiny.TOPICS]
    expected = []
    for text in NEW[:4]:
        inputs = tokenizer(TEMPLATE.format(text=f"{text}.", mask="<mask>"), return_tensors="pt")
        expected.append(
            model(**inputs).logits[inputs.input_ids == tokenizer.mask_token_id][0, words].detach().numpy()
        )
    offsets = MPDClassifier.load("m").decision_function(NEW[:4]) - expected  # the empty text's calibration
    np.testing.assert_allclose(offsets, np.broadcast_to(offsets[0], offsets.shape), atol=1e-3)


def test_the_standard_head_is_a_linear_layer_on_the_tokenizers_own_pair(tiny_model):
    pairs, labels = tiny.pair_examples(1)
    checkpoint = load_checkpoint(find_model(tiny_model()), pooled=True)
    tunable = tunable_model.standard(checkpoint, *training_rows(Task(), Dataset(pairs, labels)), Settings())
    found = Stage(Embedder([tunable.reader], pairs=True), tunable.head()).score(pairs).probabilities
    for pair, row in zip(pairs, found, strict=True):
        state = checkpoint.model(
            **checkpoint.original_tokenizer(*pair, return_tensors="pt")
        ).last_hidden_state[0, 0]
        np.testing.assert_allclose(row, torch.softmax(tunable.rows[0] @ state, 0).detach(), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--lora", 2, "--demonstrations", 2]], ids=["whole", "lora"])
def test_an_interrupted_run_resumes_to_the_same_weights(finetune, mpd, monkeypatch, tiny_model, flags):
    flags = [*flags, "--device", "cpu", "--sentence-model", tiny_model("sentence"), "--task", "one.toml"]
    finetune("whole", *flags)
    save = Progress.save

    def save_and_fail(self, *arguments):
        save(self, *arguments)
        raise OSError("the disk is full")

    with monkeypatch.context() as patch:
        patch.setattr(Progress, "save", save_and_fail)
        assert "disk is full" in finetune("resumed", *flags, fails=True)
    assert not Path("resumed").exists()
    assert "other rows or settings" in finetune("resumed", *flags, "--seed", 1, fails=True)
    finetune("resumed", *flags)
    whole, resumed = (load_file(f"{name}/checkpoint/model.safetensors") for name in ("whole", "resumed"))
    assert all(np.array_equal(whole[name], resumed[name]) for name in whole)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["prompt", "standard"])
def test_tuning_and_its_result_see_nothing_of_what_is_stripped(finetune, method):
    flags = "--method", method, "--task", "one.toml", "--steps", 3, "--strip", "html", "--device", "cpu"
    finetune("plain", *flags)
    tiny.write_rows("train.jsonl", [f"<p>{text}</p>" for text in TEXTS], LABELS)
    finetune("marked", *flags)
    found = MPDClassifier.load("marked").decision_function([f"<b>{text}</b>" for text in NEW])
    assert np.array_equal(found, MPDClassifier.load("plain").decision_function(NEW))


@pytest.mark.slow
def test_dev_chooses_the_step(finetune):
    texts, labels = tiny.examples(4, seed=3)
    tiny.write_rows("dev.jsonl", texts, labels[1:] + labels[:1])  # so that all learning does harm
    finetune("m", "--task", "one.toml", "--steps", 60)
    assert MPDClassifier.load("m").choices_["chosen_step"] == 20


@pytest.mark.slow
@pytest.mark.parametrize("dev", [None, tiny.examples(4, seed=3)], ids=["held out", "dev"])
def test_a_tuned_model_that_is_worse_gives_way_to_the_frozen_one(tiny_model, caplog, tmp_path, dev):
    classifier = MPDClassifier(model=tiny_model(), device="cpu")
    classifier.finetune(TEXTS, LABELS, dev, method="standard", steps=1, rate=1e-9).save(tmp_path / "m")
    assert "Tuning did not help" in caplog.text and not (tmp_path / "m" / "checkpoint").exists()
    texts, labels = dev or ([], [])
    frozen = MPDClassifier(model=tiny_model(), device="cpu").fit(TEXTS + texts, LABELS + labels)
    found = MPDClassifier.load(tmp_path / "m", device="cpu").predict_proba(NEW)
    np.testing.assert_allclose(found, frozen.predict_proba(NEW), atol=1e-3)


def first_or_last(count, seed):
    """Texts whose label is the topic of their first word, which a random model's mean vector hardly shows."""
    rng, labels = random.Random(seed), ["food", "sport"] * (count // 2)
    others = {"food": "sport", "sport": "food"}
    pairs = [(rng.choice(tiny.TOPICS[label]), rng.choice(tiny.TOPICS[others[label]])) for label in labels]
    return [" ".join(pair) for pair in pairs], labels


@pytest.mark.slow
def test_a_sentence_model_that_gains_from_tuning_is_kept_and_knows_its_texts(mpd, tiny_model):
    (texts, labels), new = first_or_last(48, 0), first_or_last(100, 1)
    tiny.write_rows("train.jsonl", texts, labels)
    mpd("finetune", "train.jsonl", "--model", tiny_model("sentence"), "--rate", 1e-3, "--out", "m")
    tuned, frozen = MPDClassifier.load("m"), MPDClassifier(model=tiny_model("sentence")).fit(texts, labels)
    assert tuned.score(*new) > max(frozen.score(*new) + 0.1, 0.9)
    assert tuned.choices_["held_out_accuracy"] > tuned.choices_["frozen_accuracy"]
    assert load_classifier("m").seen.contains([*texts, "rain"]).tolist() == [True] * len(texts) + [False]


@pytest.mark.slow
@pytest.mark.parametrize("kind, shots", [("sentence", 8), ("roberta", 1), ("roberta", 2)])
def test_default_flags_work_with_no_dev_rows(mpd, tiny_model, caplog, kind, shots):
    mpd("finetune", "train.jsonl", "--model", tiny_model(kind), "--shots", shots, "--out", "m")
    assert ("can't be compared" in caplog.text) == (shots == 1)
    tuned = MPDClassifier.load("m")
    assert list(tuned.classes_) == list(tiny.TOPICS)
    assert kind == "roberta" or tuned.score(NEW, NEW_LABELS) > 0.85


@pytest.mark.slow
def test_with_many_classes_and_no_model_named_the_sentence_model_is_tuned(tiny_defaults):
    words = [word for topic in tiny.TOPICS.values() for word in topic] + ["great", "bad"]
    texts = [" ".join([word] * count) for word in words for count in (2, 3, 4)]
    labels = [index // 3 for index in range(len(texts))]
    tuned = MPDClassifier(language="en").finetune(texts, labels, steps=2, keep_tuned=True)
    assert "mpnet" in tuned.choices_["models"][0] and tuned.score(texts, labels) > 0.9


@pytest.mark.parametrize("regression", [False, True])
def test_a_sentence_model_starts_from_the_frozen_head(tiny_model, regression):
    (texts, labels), new = (graded(90, 0), graded(30, 1)[0]) if regression else (tiny.examples(30), NEW)
    settings = Settings(Task(regression=regression), tiny_model("sentence"), precision="fp32", device="cpu")
    frozen = train(Dataset(texts, labels), settings)
    tunable = tunable_model.from_frozen_head(load_checkpoint(find_model(settings.model)), Trainer.of(frozen))
    found = Stage(Embedder([tunable.reader]), tunable.head()).score(new).probabilities
    assert np.abs(found - frozen.score(new).probabilities).mean() < 0.03


def test_the_schedule_follows_the_rows_unless_it_is_given(tiny_model):
    sentence, masked = (
        load_checkpoint(find_model(tiny_model(kind))).spec for kind in ("sentence", "roberta")
    )
    few, many = (choose_schedule(sentence, rows, FinetuneOptions(), 0) for rows in (50, 10_000))
    assert few.batch < many.batch and few.peak_rate < many.peak_rate and many.steps * many.batch >= 30_000
    assert choose_schedule(masked, 32, FinetuneOptions(), 0) == Schedule(100, 8, 2e-5, 0)
    given = choose_schedule(sentence, 10_000, FinetuneOptions(steps=7, batch=3, rate=0.01), 0)
    assert (given.steps, given.batch, given.peak_rate) == (7, 3, 0.01)


@pytest.mark.parametrize("seed", range(20))
def test_held_out_rows_are_stratified_share_no_text_and_empty_no_class(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, rng.choice([3, 30, 1000]), rng.integers(2, 12))
    rows = [(f"text {label} {index}", label) for label, size in enumerate(sizes) for index in range(size)]
    copies = [(text.upper(), label) for text, label in rows[::5]]
    _, dataset = training_rows(Task(), Dataset(*map(list, zip(*rows, *copies, strict=True))))
    held = hold_out(dataset, seed)
    assert np.array_equal(held[: len(rows) : 5], held[len(rows) :])
    counts = dataset.targets[: len(rows)][held[: len(rows)]].sum(axis=0)
    wanted = min(-(-len(rows) // 4), max(500, -(-len(rows) // 10)))
    assert (counts < sizes).all() and counts.sum() == min(wanted, sum(sizes - 1))
    assert np.abs(counts - counts.sum() * (sizes - 1) / max(sum(sizes - 1), 1)).max() <= 1


@pytest.mark.parametrize(("count", "held"), [(400, 100), (3000, 500), (9000, 900)])
def test_many_rows_give_a_larger_held_out_set(count, held):
    rows = Dataset(list(map(str, range(count))), [row % 2 for row in range(count)], space=LabelSpace([0, 1]))
    assert hold_out(rows, 0).sum() == held


@pytest.mark.slow
@pytest.mark.parametrize(
    "command", [["finetune", "--steps", 2, "--keep-tuned"], ["search", "--generator", "none"]]
)
def test_a_few_unreadable_rows_are_left_out_and_many_are_refused(mpd, tiny_model, caplog, command):
    flags, unreadable = (
        ["--model", tiny_model("bert"), "--device", "cpu"],
        ["雨が降る", "風が吹く", "雪が降る"],
    )
    mpd(*command, "train.jsonl", *flags, "--out", "plain")
    tiny.write_rows("few.jsonl", TEXTS + unreadable, LABELS + LABELS[:3])
    mpd(*command, "few.jsonl", *flags, "--out", "few")
    assert "can't read them: 3" in caplog.text
    if command[0] == "search":
        assert Path("few").read_text() == Path("plain").read_text()
    else:
        few, plain = (MPDClassifier.load(name).decision_function(NEW) for name in ("few", "plain"))
        assert np.array_equal(few, plain)
    tiny.write_rows("many.jsonl", TEXTS + unreadable * 4, LABELS + LABELS[:12])
    assert "can't read 12 of the 36 texts" in mpd(*command, "many.jsonl", *flags, "--out", "many", fails=True)


def test_a_work_folder_is_private_and_outlives_a_failure_only_with_progress(tmp_path):
    folder = tmp_path / "out.work"
    for name, is_kept in ("other", False), ("a.saved", True):
        with pytest.raises(KeyboardInterrupt), work_folder(folder, "*.saved"):
            (folder / name).write_text("step 3")
            raise KeyboardInterrupt
        assert folder.exists() == is_kept
    with work_folder(folder, "*.saved"):
        assert (folder / "a.saved").read_text() == "step 3"
        assert os.name != "posix" or folder.stat().st_mode & 0o077 == 0
        with pytest.raises(MPDError, match="Another run"), work_folder(folder, "*.saved"):
            pass
        assert (folder / "a.saved").exists()
    assert not any(tmp_path.iterdir())


def test_an_earlier_versions_unfinished_run_is_refused_by_name_and_left_whole(finetune):
    Path("m.tuning").mkdir()
    for name in "mpd-finetune", "model-0.safetensors":
        Path("m.tuning", name).touch()
    error = finetune("m", fails=True)
    assert "m.tuning" in error and "earlier version" in error and len(list(Path("m.tuning").iterdir())) == 2


def test_every_epoch_has_every_row_once():
    epochs = [
        np.concatenate([Schedule(6, 8, 1e-3, 0).rows(21, step) for step in steps])
        for steps in (range(3), range(3, 6))
    ]
    assert all(sorted(rows) == list(range(21)) for rows in epochs) and list(epochs[0]) != list(epochs[1])


@pytest.mark.slow
def test_what_cannot_work_is_refused_before_it_starts(finetune, monkeypatch, tiny_model):
    assert "only one of" in finetune("m", "--ensemble", "--head", "mpd", fails=True)
    assert "--no-examples" in finetune("m", "--demonstrations", 1, "--no-examples", fails=True)
    with work_folder(Path("m.tuning"), PROGRESS_FILES):
        assert "Another run" in finetune("m", fails=True)
    Path("mine.tuning").mkdir()
    Path("mine.tuning/notes.txt").touch()
    assert "in the way" in finetune("mine", fails=True)
    assert "Leave out --ensemble" in finetune(
        "m", "--model", tiny_model("sentence"), "--ensemble", fails=True
    )
    monkeypatch.setattr("mpd.training.tuning.loop.free_memory", lambda: 1_000_000)
    assert "--lora 8" in finetune("m", "--device", "cpu", fails=True)
    tiny.write_rows("dev.jsonl", ["rain"], ["hail"])
    assert "'hail'" in finetune("m", fails=True)
    for name in "train.jsonl", "dev.jsonl":
        tiny.write_rows(name, TEXTS, [index % 2 for index in range(len(TEXTS))])
    assert "mpd search" in finetune("m", fails=True)
    assert not Path("m").exists() and not Path("m.tuning").exists()


@pytest.mark.slow
@pytest.mark.parametrize("command", ["train", "finetune"])
def test_a_regression_follows_its_scale(mpd, tiny_model, command):
    tiny.write_rows("train.jsonl", *graded(90, 0))
    texts, labels = graded(45, 1)
    tiny.write_rows("test.jsonl", texts, list(map(str, labels)))
    flags = ["--rate", 1e-3, "--keep-tuned"] * (command == "finetune")
    assert "from 0 to 8" in mpd(
        command, "train.jsonl", "--regression", "--model", tiny_model(), "--out", "m", *flags
    )
    found = MPDClassifier.load("m").predict(texts)
    metrics = json.loads(mpd("eval", "m", "test.jsonl", "--json", "--report"))
    assert metrics["pearson"] == pytest.approx(pearsonr(found, labels).statistic) and metrics["pearson"] > 0.8
    assert metrics["mean_absolute_error"] < 1.3


def test_a_regression_checks_its_numbers(tiny_model):
    task = Task(label_words={5: "great", "0": "bad"}, regression=True)
    assert list(task.label_words) == ["0.0", "5.0"]
    for labels, cause in (
        ([0, "3,5"], "'3,5' is not a number"),
        ([0, 6], "outside"),
        ([1, 1], "two different"),
    ):
        with pytest.raises(MPDError, match=cause):
            MPDClassifier(task, tiny_model()).fit(TEXTS[:2], labels)
    with pytest.raises(MPDError, match="two ends"):
        Task(label_words={"low": "bad", "high": "great"}, regression=True)


@pytest.fixture(scope="module")
def shown(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shown") / "m"
    options = {
        "demonstrations": 3,
        "sentence_model": tiny_model("sentence"),
        "max_length": 96,
        "device": "cpu",
    }
    MPDClassifier(Task([TEMPLATE]), tiny_model(), **options).fit(TEXTS, LABELS).save(folder)
    return folder


@pytest.mark.slow
def test_demonstrations_are_one_a_class_from_the_nearer_half(shown, tiny_model):
    embedder = load_classifier(shown).first.embedder
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model())
    (reader,) = embedder.readers
    pool, texts = reader.demonstrations, reader.prepared(TEXTS)
    rows = pool.extend(texts[:1], reader.retriever.unit_vectors(texts[:1]))
    (prompts,) = embedder.tokenize(TEXTS[:1]).prompts
    assert len(set(rows)) == 3
    for (text, *others), ids, length in zip(rows, prompts.input_ids, prompts.lengths, strict=True):
        filled = [
            TEMPLATE.format(text=t, mask=w)
            for t, w in zip([text, *others], ["<mask>", *tiny.TOPICS], strict=True)
        ]
        assert ids[:length].tolist() == tokenizer.encode("</s>".join(filled))
        for other, label in zip(others, tiny.TOPICS, strict=True):
            ranked = [i for i in np.argsort(-pool.vectors @ pool.vectors[0]) if LABELS[i] == label and i != 0]
            assert texts.index(other) in ranked[:4]
    assert prompts.position_ids[0, : prompts.lengths[0]].tolist() == list(range(prompts.lengths[0]))


@pytest.mark.slow
def test_demonstrations_fit_the_length_and_ignore_the_batch(shown, tiny_model):
    classifier, texts = MPDClassifier.load(shown), [*NEW[:5], "rain " * 500]
    assert classifier.get_params()["demonstrations"] == 3
    alone = np.concatenate([classifier.predict_proba([text]) for text in texts])
    assert np.array_equal(classifier.predict_proba(texts[::-1])[::-1], alone)
    tokenized = load_classifier(shown).first.embedder.tokenize(texts)
    assert tokenized.prompts[0].lengths.max() <= 96 and tokenized.cut.tolist() == [False] * 5 + [True]
    assert len(classifier.explain(texts[:1])[0]["nearest"]) == 3
    with pytest.raises(MPDError, match="without them"):
        classifier.save(shown.with_name("bare"), keep_examples=False)
    with pytest.raises(MPDError, match="don't fit in 40 tokens"):
        MPDClassifier(Task([TEMPLATE]), tiny_model(), demonstrations=1, max_length=40).fit(TEXTS, LABELS)
