"""python -m benchmarks.traffic DATA [TASK ...]

Plain `mpd train` on tasks that are like production work, beside TF-IDF and SetFit. Writes traffic.jsonl.
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import average_precision_score, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

from benchmarks.data import RESULTS, SEEDS, Rows, add_results, read_recalls, read_results, read_rows
from mpd import MPDClassifier
from mpd.dataset import Dataset
from mpd.inference.embedder import Embedder
from mpd.machine import cpu_name
from mpd.tasks.hierarchy import levels_of
from mpd.tasks.label_space import LabelSpace
from mpd.training.recipes import FitOptions, auto
from mpd.training.settings import SMALL_SENTENCE_MODEL

NONE, CONFIDENT, LABELLED_TRAFFIC, DRAWS = "none", 0.7, 100, 5
GRADES = ["A1", "A2", "B1", "B2", "C1", "C2"]
SETFIT_STEPS, SETFIT_TOKENS = 300, 128
TIMED_TEXTS = 24

Figures = Iterator[dict[str, Any]]
Scorer = Callable[[list[Any]], np.ndarray]  # from texts to a score for each of the sorted classes


def tfidf(rows: Rows) -> Scorer:
    model = make_pipeline(TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True), LinearSVC())
    model.fit(rows.texts, rows.labels)
    return lambda texts: _by_class(model.decision_function(texts))


def setfit(rows: Rows) -> Scorer:
    from datasets import Dataset as Table
    from setfit import SetFitModel, Trainer, TrainingArguments

    model = SetFitModel.from_pretrained(SMALL_SENTENCE_MODEL)
    with tempfile.TemporaryDirectory() as logs:
        quiet = {"save_strategy": "no", "report_to": "none", "show_progress_bar": False}
        arguments = TrainingArguments(logs, max_steps=SETFIT_STEPS, max_length=SETFIT_TOKENS, **quiet)
        Trainer(model, arguments, Table.from_dict({"text": rows.texts, "label": rows.labels})).train()
    return partial(model.predict_proba, as_numpy=True)


def ours(rows: Rows, **options: Any) -> Scorer:
    return _cached(MPDClassifier(**options).fit(rows.texts, rows.labels)).predict_proba


CONTENDERS = {"mpd": ours, "TF-IDF": tfidf, "SetFit": setfit}


def chatbot(task: str, data: Path, contender: str) -> Figures:
    """Designers wrote the training rows, and users the test rows, about half of which fit no class."""
    rows, test = read_rows(data / task, "train-all"), read_rows(data / task, "test")
    truth = np.array([label or NONE for label in test.labels])
    scores, fits = CONTENDERS[contender](rows)(test.texts), truth != NONE
    right, confidence = np.unique(rows.labels)[scores.argmax(axis=1)] == truth, scores.max(axis=1)
    yield {"accuracy": right[fits].mean(), "auroc": roc_auc_score(fits, confidence)}
    if contender != "mpd":
        return
    yield {"confident_strays": (confidence[~fits] > CONFIDENT).mean()}
    taught = _cached(MPDClassifier(none_label=NONE).fit(rows.texts, rows.labels))
    found = []
    for seed in range(DRAWS):
        order = np.random.default_rng(seed).permutation(len(truth))
        known, rest = map(Rows(test.texts, truth.tolist()).take, np.split(order, [LABELLED_TRAFFIC]))
        grown = taught.fit(rows.texts + known.texts, rows.labels + known.labels, unlabelled=rest.texts)
        found.append(_cached(grown).score(rest.texts, rest.labels))
    yield {"all_rows": np.mean(found), "pool_strays": grown.check()["pool_strays"], "strays": 1 - fits.mean()}


def recalls(data: Path, contender: str) -> Figures:
    """Long notices, with 10 categories over 110 hazards."""
    for level in "category", "hazard":
        rows, test = (read_recalls(data, name, level) for name in ("train-all", "test"))
        answers = np.unique(rows.labels)[CONTENDERS[contender](rows)(test.texts).argmax(axis=1)]
        yield {level: (answers == test.labels).mean()}
    if contender == "mpd":
        rows, test = (read_recalls(data, name, "category", "hazard") for name in ("train-all", "test"))
        tree = MPDClassifier(hierarchy=True).fit(rows.texts, rows.labels)
        pairs = [list(map(levels_of, paths)) for paths in (tree.predict(test.texts), test.labels)]
        right = (np.array(pairs[0]) == np.array(pairs[1])).mean(axis=0)
        yield {"tree_category": right[0], "tree_hazard": right[1], "tree_models": tree.choices_["models"]}


def reading_speed(data: Path, contender: str) -> Figures:
    """CPU time on recalls, beside the same models when they read all that fits and have no lexical view."""
    texts = read_recalls(data, "test", "category").texts[:TIMED_TEXTS]
    for level in ("category", "hazard") * (contender == "mpd"):
        rows = read_recalls(data, "train-all", level)
        classifier = MPDClassifier(threads=1).fit(rows.texts, rows.labels)
        stage = classifier._model.first
        readers = [
            replace(one, max_length=min(512, one.encoder.spec.max_length)) for one in stage.embedder.readers
        ]
        whole = replace(stage, embedder=Embedder(readers), lexical=None)
        fast, slow = (_cpu_seconds(partial(one.score, texts)) for one in (stage, whole))
        read = {"models": classifier.choices_["models"], "tokens": stage.embedder.first.max_length}
        yield {f"{level}_{name}": value for name, value in (read | {"speed_up": slow / fast}).items()}


def spam(data: Path, contender: str) -> Figures:
    """Half of the training rows are spam, and 3% of the test rows."""
    test, found = read_rows(data / "spam", "test"), []
    for seed in SEEDS[:3]:
        scores = CONTENDERS[contender](read_rows(data / "spam", f"train-{seed}"))(test.texts)
        found.append(average_precision_score(np.equal(test.labels, "spam"), scores[:, 1]))
    yield {"average_precision": np.mean(found)}


def cefr(data: Path, contender: str) -> Figures:
    """Six grades of very unequal size. The figure is the mean error in grades."""
    test, found = read_rows(data / "cefr", "test"), []
    truth = np.searchsorted(GRADES, test.labels)
    for seed in SEEDS[:3]:
        rows = read_rows(data / "cefr", f"train-{seed}")
        scores = CONTENDERS[contender](rows, **{"ordered": GRADES} if contender == "mpd" else {})(test.texts)
        answers = scores.argmax(axis=1), LabelSpace.of("single", GRADES, grades=GRADES).decide(scores)
        found.append([np.abs(one - truth).mean() for one in answers])
    likeliest, median = np.mean(found, axis=0)
    yield {"error": likeliest} | ({"ordered_error": median} if contender == "mpd" else {})


def fitting(data: Path, contender: str) -> Figures:
    """CPU seconds to fit a head to more and more rows, whose vectors are those of Banking77 with noise."""
    if contender != "mpd":
        return
    rows = read_rows(data / "banking77", "train-13")
    known = MPDClassifier(model=SMALL_SENTENCE_MODEL).fit(rows.texts, rows.labels)._model.first.examples
    for count in 2_000, 20_000:
        rng = np.random.default_rng(0)
        many = known.take(rng.integers(len(known), size=count))
        vectors = many.features["pooled"] + rng.normal(0, 0.1, many.features["pooled"].shape)
        train = Dataset(many.texts, many.labels, {"pooled": vectors.astype(np.float16)}, space=many.space)
        yield {f"seconds_{count}": _cpu_seconds(partial(auto.fit, train, FitOptions()))}


TASKS = {name: partial(chatbot, name) for name in ("sofmattress", "curekart")}
TASKS |= {task.__name__: task for task in (recalls, reading_speed, spam, cefr, fitting)}


def _by_class(scores: np.ndarray) -> np.ndarray:
    return np.column_stack([-scores, scores]) if scores.ndim == 1 else scores


def _cached(classifier: MPDClassifier) -> MPDClassifier:
    """The same classifier, which keeps its features of the test texts on disk."""
    model = classifier._model.map_stages(lambda stage: replace(stage, embedder=stage.embedder.cached()))
    return classifier._copy_with(model)


def _cpu_seconds(work: Callable[[], Any]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--out", type=Path, default=RESULTS / "traffic.jsonl")
    args = parser.parse_args()
    for task in args.tasks:
        for contender in args.contenders:
            figures = {
                name: value for part in TASKS[task](args.data, contender) for name, value in part.items()
            }
            if not figures:
                continue
            key = {"task": task, "contender": contender}
            row = key | {n: round(v, 4) if isinstance(v, float) else v for n, v in figures.items()}
            kept = [old for old in read_results(args.out) if not key.items() <= old.items()]
            args.out.unlink(missing_ok=True)
            add_results(args.out, [*kept, row | {"cpu": cpu_name()}])
            print(row, flush=True)


if __name__ == "__main__":
    main()
