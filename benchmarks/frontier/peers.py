"""The peers. Each is fitted to some rows, and gives a function from texts to labels for each back end.

A peer's settings are chosen on the split's dev rows, which our classifiers never see.
"""

import re
import tempfile
from collections.abc import Callable, Iterable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression

from benchmarks.data import Rows
from benchmarks.frontier.tasks import FrontierTask
from benchmarks.speed import peers as engines
from mpd.training.settings import SENTENCE_MODEL, SMALL_SENTENCE_MODEL

Predict = Callable[[list[str]], Any]

PENALTIES = 1, 10, 100  # scikit-learn's C
SETFIT_MODELS = {"SetFit": SMALL_SENTENCE_MODEL, "SetFit on mpnet": SENTENCE_MODEL}
SETFIT_STEPS = {"banking77": 300, "recalls": 300}  # a cap: its default epoch has up to 94,000 steps there
SETFIT_BATCH = 32  # its default in prediction
_MARKS = re.compile(r"[^\w\s]")


def tf_idf(task: FrontierTask, rows: Rows) -> Predict:
    choices = (TfidfVectorizer(ngram_range=(1, n), sublinear_tf=True).fit(rows.texts) for n in (1, 2))
    return _best(task, (_logistic(task, one.transform, rows) for one in choices))


def model2vec(task: FrontierTask, rows: Rows) -> Predict:
    from model2vec import StaticModel

    if not (folder := task.work / "model2vec").exists():
        from model2vec.distill import distill

        distill(SMALL_SENTENCE_MODEL).save_pretrained(folder)
    return _logistic(task, StaticModel.from_pretrained(folder, normalize=True).encode, rows)


def fasttext(task: FrontierTask, rows: Rows) -> Predict:
    import fasttext as library

    def spaced(text: str) -> str:
        """As its tutorial advises."""
        return _MARKS.sub(r" \g<0> ", text.lower()).replace("\n", " ")

    def predict(model: Any, texts: list[str]) -> list[str]:
        return [
            names[int(top.removeprefix("__label__"))] for (top,) in model.predict(list(map(spaced, texts)))[0]
        ]

    names, order = sorted(set(rows.labels)), np.random.default_rng(0).permutation(len(rows.texts))
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        file.writelines(f"__label__{names.index(rows.labels[i])} {spaced(rows.texts[i])}\n" for i in order)
        file.flush()
        # With under 10 threads, it leaves some of its weights unset.
        fixed = {"lr": 0.5, "bucket": 200_000, "thread": 12, "verbose": 0}
        settings = ({"epoch": epochs, "wordNgrams": n} for epochs in (25, 100) for n in (1, 2))
        models = (library.train_supervised(file.name, **fixed, **one) for one in settings)
        return _best(task, (partial(predict, model) for model in models))


def setfit(task: FrontierTask, rows: Rows, body: str) -> Predict:
    """Its body is tuned on the labelled rows with its default arguments, and its head is fitted to `rows`."""
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    if not (folder := task.folder(f"setfit-{Path(body).name}")).exists():
        model, labelled = SetFitModel.from_pretrained(body), task.rows("train-{}")
        with tempfile.TemporaryDirectory() as logs:
            quiet = {"save_strategy": "no", "report_to": "none", "show_progress_bar": False}
            steps = SETFIT_STEPS.get(task.name, -1)
            arguments = TrainingArguments(logs, max_steps=steps, **quiet)
            table = Dataset.from_dict({"text": labelled.texts, "label": labelled.labels})
            Trainer(model, arguments, table).train()
        model.save_pretrained(folder)
    return _logistic(task, SetFitModel.from_pretrained(str(folder)).encode, rows)


def setfit_back_ends(task: FrontierTask, body: str) -> dict[str, Predict]:
    """For timing alone: the untuned body stands in for the tuned one, whose shape it has."""
    import joblib
    from transformers import AutoTokenizer

    head = joblib.load(
        task.folder(f"setfit-{Path(body).name}") / "model_head.pkl"
    )  # written by `setfit` above
    tokenizer = AutoTokenizer.from_pretrained(body).backend_tokenizer
    tokenizer.enable_padding()
    tokenizer.enable_truncation(256)

    def predict(engine: engines.Engine, texts: list[str]) -> Any:
        order, vectors = np.argsort(list(map(len, texts))), []
        for rows in np.split(order, range(SETFIT_BATCH, len(order), SETFIT_BATCH)):
            encoded = tokenizer.encode_batch_fast([texts[row] for row in rows])
            ids, mask = np.array([e.ids for e in encoded]), np.array([e.attention_mask for e in encoded])
            vectors.append((mask[:, None].astype(np.float32) @ engine(ids, mask))[:, 0])
        sums = np.vstack(vectors)[np.argsort(order)]
        return head.predict(sums / np.linalg.norm(sums, axis=1, keepdims=True))

    return {
        name: partial(predict, engine)
        for name, engine in setfit_engines(body, task.work, task.threads).items()
    }


@cache
def setfit_engines(body: str, work: Path, threads: int) -> dict[str, engines.Engine]:
    builders = {
        "torch": engines.transformers,
        "ONNX Runtime int8": partial(engines.onnx_runtime, int8=True),
        "OpenVINO int8": engines.openvino,
    }
    return {
        name: build(body, work / "engines" / Path(body).name, threads) for name, build in builders.items()
    }


def _logistic(task: FrontierTask, encode: Callable[[list[str]], Any], rows: Rows) -> Predict:
    dev = task.rows("dev-{}")
    features, held_out = encode(rows.texts), encode(dev.texts)
    heads = (LogisticRegression(C=penalty, max_iter=200).fit(features, rows.labels) for penalty in PENALTIES)
    best = max(heads, key=lambda head: head.score(held_out, dev.labels))
    return lambda texts: best.predict(encode(texts))


def _best(task: FrontierTask, candidates: Iterable[Predict]) -> Predict:
    dev = task.rows("dev-{}")
    return max(candidates, key=lambda predict: np.mean(np.asarray(predict(dev.texts)) == dev.labels))


PEERS = {"TF-IDF": tf_idf, "fastText": fasttext, "model2vec": model2vec}
PEERS |= {name: partial(setfit, body=body) for name, body in SETFIT_MODELS.items()}
TAUGHT = ", taught"  # ends the name of a peer that also has our teacher's labels for the pool


def train_peers(task: FrontierTask, names: Iterable[str]) -> None:
    """The taught ones wait until there is a teacher. SetFit on mpnet has none, to save time."""
    labelled, teacher = task.rows("train-{}"), task.results("teacher")
    lessons = {"": labelled}
    if teacher:
        lessons[TAUGHT] = Rows(labelled.texts + task.pool, labelled.labels + teacher["pool_labels"])
    for name in names:
        for ending, rows in lessons.items():
            if not task.results(name + ending) and name + ending != "SetFit on mpnet" + TAUGHT:
                task.record(name + ending, PEERS[name](task, rows)(task.rows("test").texts))
