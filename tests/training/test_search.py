"""The search for label words and templates."""

import itertools
import re
import time
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import log_loss

from mpd import Task
from mpd.cli import main
from mpd.encoders.checkpoint import load_checkpoint
from mpd.encoders.source import find_model
from mpd.tasks.label_space import softmax
from mpd.tasks.task import as_toml, load_task
from mpd.training.search import search
from mpd.training.search.generator import BEAM, TemplateGenerator
from mpd.training.search.words import rank_assignments, word_groups
from tests import tiny

WORDS = st.text(min_size=1).filter(str.strip)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.text().filter(lambda text: not set(text) & set("{[<")), WORDS, WORDS, st.none() | st.floats(0, 1e30)
)
def test_a_written_task_reads_back_the_same(phrase, label, word, beta):
    task = Task([f"{{text}} {phrase} {{mask}}"], {label: [word, "b"]}, False, beta, True)
    table = tomllib.loads(as_toml(task, ["a remark"]))
    assert table.pop("format") == 1 and Task(**table) == task


@pytest.mark.parametrize("seed", range(3))
def test_the_beam_finds_the_assignment_that_trying_all_finds(seed):
    rng, words, labels = np.random.default_rng(seed), ["aa", "bb", "cc", "dd", "ee", "Ee"], np.arange(30) % 3
    logits = rng.normal(size=(30, 6)) + rng.normal(size=6)
    logits[np.arange(30), np.array([4, 0, 2])[labels]] += 1.5

    def loss(assignment):
        return log_loss(labels, softmax((logits - logits.mean(axis=0))[:, list(assignment)]))

    every = [a for a in itertools.permutations(range(6), 3) if not {4, 5} <= set(a)]
    found = [
        [words.index(word) for word in a]
        for a in rank_assignments(logits, np.eye(3, dtype=bool)[labels], words)
    ]
    assert tuple(found[0]) == min(every, key=loss) and all(tuple(a) in every for a in found)
    assert np.diff(list(map(loss, found))).min() > -1e-9


@pytest.mark.parametrize("seed", range(3))
def test_a_group_has_the_words_that_rise_in_its_class_and_each_only_once(seed):
    rng, labels = np.random.default_rng(seed), np.arange(60) % 3
    words = [f"{letter}{number}" for letter in "abczAB" for number in range(5)]
    logits = rng.normal(size=(60, 30)) + rng.normal(size=30)
    logits += 2 * (np.array(list("abc"))[labels, None] == [word[0].lower() for word in words])
    groups = word_groups(logits, np.eye(3, dtype=bool)[labels], words)
    assert [sorted(map(str.lower, group)) for group in groups] == [words[:5], words[5:10], words[10:15]]


@pytest.mark.slow
@pytest.mark.parametrize("pairs", [False, True])
def test_a_hypothesis_scores_its_mean_log_likelihood_over_all_rows(tiny_model, pairs):
    generator = TemplateGenerator(load_checkpoint(find_model(tiny_model("t5"))))
    texts, _ = tiny.pair_examples(1) if pairs else tiny.examples(1)
    form = "{text}{gaps} {text2}" if pairs else "{gaps} {text}"
    ids, mask = generator.inputs(texts, ["great", "bad", "great"], form)
    hypotheses = generator.beam_search(ids, mask, time.monotonic() + 600)
    assert len(hypotheses) == BEAM
    for hypothesis in hypotheses[0], hypotheses[-1]:
        labels = torch.tensor(hypothesis.tokens).repeat(len(ids), 1)
        log_probs = generator.model(input_ids=ids, attention_mask=mask, labels=labels).logits.log_softmax(-1)
        assert log_probs.gather(2, labels[..., None])[:, 1:].sum().item() / len(ids) == pytest.approx(
            hypothesis.score, abs=1e-3
        )


@pytest.mark.slow
def test_a_generator_fond_of_punctuation_writes_no_runs_of_it(tiny_model):
    generator = TemplateGenerator(load_checkpoint(find_model(tiny_model("t5"))))
    fondness = torch.zeros(generator.model.config.vocab_size)
    fondness[[generator.pieces.index(mark) for mark in "!?"]] = 20
    generator.model.lm_head.register_forward_hook(lambda _module, _inputs, logits: logits + fondness)
    found = generator.templates(tiny.examples(1)[0], ["great"] * 3, "{text}{gaps}", time.monotonic() + 600)
    assert any(re.search("[!?]", template) for template in found)
    assert not any(re.search("[!?] ?[!?]", template) for template in found)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["dev", "no dev", "pairs"])
def test_a_search_writes_a_task_that_trains(mpd, tiny_model, case):
    texts, labels = tiny.pair_examples() if case == "pairs" else tiny.examples()
    tiny.write_rows("codes.jsonl", texts, [sorted(set(labels)).index(label) for label in labels])
    tiny.write_rows("dev.jsonl", tiny.examples(4, seed=3)[0], [0, 1, 2] * 4)
    models = "--model", tiny_model(), "--generator", tiny_model("t5")
    flags = ["--dev", "dev.jsonl"] if case == "dev" else []
    printed = mpd("search", "codes.jsonl", *models, "--templates", 2, "--out", "t.toml", *flags)
    task = load_task("t.toml")
    assert ("on 12 dev rows" if flags else "cross-validation") in printed and printed.count(
        " tokens\n"
    ) == len(task.templates) <= 2
    assert task.pairs == (case == "pairs") and len({words[0] for words in task.label_words.values()}) == len(
        set(labels)
    )
    trained = mpd("train", "codes.jsonl", "--task", "t.toml", *models[:2], "--out", "m", "--verbose")
    assert task.label_words["0"][0] in trained
    assert "--overwrite" in mpd("search", "codes.jsonl", *models, "--out", "t.toml", fails=True)


@pytest.mark.slow
def test_the_best_so_far_outlasts_the_budget_and_an_interrupt(mpd, tiny_model, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(search, "_generate", interrupt)
    command = ["search", "train.jsonl", "--model", tiny_model(), "--generator", tiny_model("t5")]
    mpd(*command, "--minutes", 1e-9, "--out", "quick.toml")
    assert main([*command, "--out", "stopped.toml"]) == 130
    assert all(len(load_task(Path(name)).label_words) == 3 for name in ("quick.toml", "stopped.toml"))


@pytest.mark.slow
def test_a_search_sees_nothing_of_what_is_stripped(mpd, tiny_model):
    texts, labels = tiny.examples(3)
    tiny.write_rows("plain.jsonl", texts, labels)
    tiny.write_rows("marked.jsonl", [f'<p class="soup">{text}</p>' for text in texts], labels)
    flags = "--model", tiny_model(), "--generator", tiny_model("t5"), "--templates", 1, "--strip", "html"
    written = []

    def record(generator, texts, *arguments):
        written.append(texts)
        return templates(generator, texts, *arguments)[:2]

    templates = TemplateGenerator.templates
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TemplateGenerator, "templates", record)
        for name in "plain", "marked":
            mpd("search", f"{name}.jsonl", *flags, "--out", f"{name}.toml")
    assert written[0] == written[-1] and Path("plain.toml").read_text() == Path("marked.toml").read_text()
