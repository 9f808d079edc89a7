"""Fine-tuning, demonstrations and regression, on tiny models."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file
from scipy.stats import pearsonr

from mpd import MPDClassifier, MPDError, Task
from mpd.encoders.checkpoint import load_checkpoint
from mpd.encoders.source import find_model
from mpd.storage.loading import load_classifier
from mpd.training.settings import Settings
from mpd.training.tuning import tunable_model
from mpd.training.tuning.loop import Schedule
from mpd.training.tuning.snapshots import Progress, work_folder
from tests import tiny

TEXTS, LABELS = tiny.examples()
NEW, NEW_LABELS = tiny.examples(10, seed=7)
TEMPLATE = "{text} It was {mask}."


@pytest.fixture
def finetune(mpd, tiny_model):
    tiny.write_rows("dev.jsonl", *tiny.examples(4, seed=3))
    Path("one.toml").write_text(f'templates = ["{TEMPLATE}"]')

    def run(out, *flags, fails=False):
        common = "train.jsonl", "--dev", "dev.jsonl", "--model", tiny_model(), "--rate", 1e-3, "--steps", 40
        return mpd("finetune", *common, "--out", out, *flags, fails=fails)

    return run


def graded(count, seed):
    """Texts whose label is how many of their eight words are about sport."""
    rng = random.Random(seed)
    labels = [index % 9 for index in range(count)]
    words = [
        rng.choices(tiny.TOPICS["sport"], k=k) + rng.choices(tiny.TOPICS["food"], k=8 - k) for k in labels
    ]
    return [" ".join(rng.sample(row, 8)) for row in words], labels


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
    assert "chosen step" in finetune("m", *flags) and not Path("m.tuning").exists()
    tuned = MPDClassifier.load("m")
    assert tuned.score(NEW, NEW_LABELS) > 0.85 and len(tuned.choices_["models"]) == (
        3 if "--ensemble" in flags else 1
    )
    mpd("export", "m", "--precision", "fp32", "--out", "exact")
    exact = MPDClassifier.load("exact").predict_proba(NEW)
    assert np.abs(exact - tuned.predict_proba(NEW)).mean() < 0.05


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
    tunable = tunable_model.standard(checkpoint, TrainingSet.of(Task(), pairs, labels), Settings())
    found = (
        Predictor([tunable.reader], tunable.head(), ["different", "same"], True).score(pairs).probabilities
    )
    for pair, row in zip(pairs, found, strict=True):
        state = checkpoint.model(
            **checkpoint.original_tokenizer(*pair, return_tensors="pt")
        ).last_hidden_state[0, 0]
        np.testing.assert_allclose(row, torch.softmax(tunable.rows[0] @ state, 0).detach(), atol=1e-5)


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


@pytest.mark.parametrize("method", ["prompt", "standard"])
def test_tuning_and_its_result_see_nothing_of_what_is_stripped(finetune, method):
    flags = "--method", method, "--task", "one.toml", "--steps", 3, "--strip", "html", "--device", "cpu"
    finetune("plain", *flags)
    tiny.write_rows("train.jsonl", [f"<p>{text}</p>" for text in TEXTS], LABELS)
    finetune("marked", *flags)
    found = MPDClassifier.load("marked").decision_function([f"<b>{text}</b>" for text in NEW])
    assert np.array_equal(found, MPDClassifier.load("plain").decision_function(NEW))


def test_dev_chooses_the_step(finetune):
    texts, labels = tiny.examples(4, seed=3)
    tiny.write_rows("dev.jsonl", texts, labels[1:] + labels[:1])  # so that all learning does harm
    finetune("m", "--task", "one.toml", "--steps", 60)
    assert MPDClassifier.load("m").choices_["chosen_step"] == 20


def test_every_epoch_has_every_row_once():
    epochs = [
        np.concatenate([Schedule(6, 8, 1e-3, 0).rows(21, step) for step in steps])
        for steps in (range(3), range(3, 6))
    ]
    assert all(sorted(rows) == list(range(21)) for rows in epochs) and list(epochs[0]) != list(epochs[1])


def test_what_cannot_work_is_refused_before_it_starts(finetune, monkeypatch, tmp_path):
    assert "only one of" in finetune("m", "--ensemble", "--head", "mpd", fails=True)
    assert "--no-examples" in finetune("m", "--demonstrations", 1, "--no-examples", fails=True)
    with work_folder(Path("m")):
        assert "Another run" in finetune("m", fails=True)
    Path("mine.tuning").mkdir()
    assert "in the way" in finetune("mine", fails=True)
    (tmp_path / "limit").write_text("1000000\n")
    monkeypatch.setattr("mpd.training.tuning.footprint.CGROUP_LIMIT", tmp_path / "limit")
    assert "--lora 8" in finetune("m", "--device", "cpu", fails=True)
    tiny.write_rows("dev.jsonl", ["rain"], ["hail"])
    assert "'hail'" in finetune("m", fails=True)
    for name in "train.jsonl", "dev.jsonl":
        tiny.write_rows(name, TEXTS, [index % 2 for index in range(len(TEXTS))])
    assert "mpd search" in finetune("m", fails=True)
    assert not Path("m").exists() and not Path("m.tuning").exists()


@pytest.mark.parametrize("command", ["train", "finetune"])
def test_a_regression_follows_its_scale(mpd, tiny_model, command):
    tiny.write_rows("train.jsonl", *graded(90, 0))
    texts, labels = graded(45, 1)
    tiny.write_rows("test.jsonl", texts, list(map(str, labels)))
    flags = ["--rate", 1e-3] * (command == "finetune")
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


def test_demonstrations_are_one_a_class_from_the_nearer_half(shown, tiny_model):
    predictor, tokenizer = load_classifier(shown), transformers.AutoTokenizer.from_pretrained(tiny_model())
    (reader,) = predictor.readers
    pool, texts = reader.demonstrations, reader.prepared(TEXTS)
    rows = pool.extend(texts[:1], reader.retriever.unit_vectors(texts[:1]))
    (prompts,) = predictor.prepare(TEXTS[:1]).prompts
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


def test_demonstrations_fit_the_length_and_ignore_the_batch(shown, tiny_model):
    classifier, texts = MPDClassifier.load(shown), [*NEW[:5], "rain " * 500]
    assert classifier.get_params()["demonstrations"] == 3
    alone = np.concatenate([classifier.predict_proba([text]) for text in texts])
    assert np.array_equal(classifier.predict_proba(texts[::-1])[::-1], alone)
    job = load_classifier(shown).prepare(texts)
    assert job.prompts[0].lengths.max() <= 96 and job.cut.tolist() == [False] * 5 + [True]
    assert len(classifier.explain(texts[:1])[0]["nearest"]) == 3
    with pytest.raises(MPDError, match="without them"):
        classifier.save(shown.with_name("bare"), keep_examples=False)
    with pytest.raises(MPDError, match="don't fit in 40 tokens"):
        MPDClassifier(Task([TEMPLATE]), tiny_model(), demonstrations=1, max_length=40).fit(TEXTS, LABELS)
