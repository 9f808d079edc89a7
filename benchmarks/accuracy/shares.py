"""What a pool adds or costs when its classes are unequal, or its texts are about something else.

A task's pool and training rows are embedded once. Each draw takes from them the labelled rows, the test rows
and the pool, whose labels stay hidden. Each class's recall counts by its share of the pool.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from benchmarks.accuracy.cell import Cell
from benchmarks.accuracy.methods import Method
from mpd.dataset import Dataset
from mpd.inference.model import Model
from mpd.tasks.label_space import LabelSpace
from mpd.training.recipes import POOL_VECTORS, FitOptions, auto
from mpd.training.settings import SENTENCE_MODEL, SMALL_SENTENCE_MODEL
from mpd.training.trainer import Trainer

DRAWS = 8
POOL_ROWS, TEST_SHOTS, MAX_CLASSES = 600, 100, 24  # of a task with more classes, each draw takes so many
POOLS = "even", "70%", "95%", "Zipf", "off topic", "half strays"
# For each task, the most rows of a class that are embedded. The default models are far slower than MiniLM.
CLASS_ROWS = {
    "MiniLM": {
        **{"agnews": 500, "sst2": 800, "trec": 400, "sst5": 400, "spam": 1000, "banking77": 48},
        **{"clinc150": 36, "subj": 700, "cr": 700, "mpqa": 700},
        **{"yahoo": 160, "dbpedia": 80, "mr": 160},
    },
    "default": {"sst2": 130, "agnews": 90},
}
STRAYS = {"MiniLM": 500, "default": 60}


def with_drawn_pools(cell: Cell, models: str, kind: str) -> dict[str, Any]:
    """Means over the draws, without and with the pool, and the gain of the worst draw."""
    if (cell.task, models) not in cell.bench.embedded:
        cell.bench.embedded[cell.task, models] = _embed(cell, models)
    found = np.array([_draw(cell, *cell.bench.embedded[cell.task, models], kind, n) for n in range(DRAWS)])
    names = "accuracy_no_pool", "balanced_no_pool", "accuracy", "balanced"
    measures = dict(zip(names, found.mean(axis=0), strict=True))
    gains = found[:, 2] - found[:, 0]
    measures |= {"gain": gains.mean(), "worst_gain": gains.min()}
    return {name: round(float(value), 4) for name, value in measures.items()}


def _embed(cell: Cell, models: str) -> tuple[Dataset, Dataset, FitOptions]:
    """The task's rows, another task's texts, and the label words and names, all embedded.

    The models and templates are those that training chooses from one row of each class.
    """
    bench = cell.bench
    patterns = "pool.jsonl", "train-[0-9]*.jsonl"
    if not (bench.data / cell.task / "pool.jsonl").exists():
        patterns = "dev-*.jsonl", "train-*.jsonl"
    files = [path.stem for pattern in patterns for path in sorted((bench.data / cell.task).glob(pattern))]
    rows = bench.rows(cell.task, *files).shots(CLASS_ROWS[models][cell.task])
    strays = bench.rows("sst2" if len(cell.classes) > MAX_CLASSES else "clinc150", "pool")
    named = {"model": SMALL_SENTENCE_MODEL} if models == "MiniLM" else {}
    trainer = Trainer.of(Model([cell.train(rows.shots(1), **named)[0]]))
    texts = trainer.embedder.embedded(Dataset(rows.texts + strays.texts[: STRAYS[models]]))
    if "pooled" not in texts.features:
        vectors = cell.train(rows.shots(1), model=SENTENCE_MODEL)[0].embedder.embed(texts.texts)["pooled"]
        texts = replace(texts, features={**texts.features, POOL_VECTORS: vectors})
    own = replace(texts.take(slice(len(rows.texts))), labels=rows.labels, space=trainer.space)
    return own, texts.take(slice(len(own), None)), trainer.options()


def _draw(
    cell: Cell, rows: Dataset, strays: Dataset, options: FitOptions, kind: str, draw: int
) -> list[float]:
    """Accuracy and balanced accuracy without the pool, and then with it."""
    rng = np.random.default_rng([cell.seed, cell.shots, draw])
    kept = np.sort(rng.permutation(len(rows.space.classes))[:MAX_CLASSES])
    space = LabelSpace([rows.space.classes[index] for index in kept])
    names = [one.take(np.flatnonzero(one.targets[:, kept].any(axis=1))) for one in options.names]
    options = replace(options, names=[replace(one, space=space) for one in names])
    train, test, rest = [], [], []
    for index in kept:
        own = rng.permutation(np.flatnonzero(rows.targets[:, index]))
        end = cell.shots + min(TEST_SHOTS, (len(own) - cell.shots) // 4)
        train += list(own[: cell.shots])
        test += list(own[cell.shots : end])
        rest.append(own[end:])

    sizes = np.array(list(map(len, rest)))
    shares = _shares(kind, sizes, draw, rng)
    total = min(POOL_ROWS, (np.maximum(sizes, np.median(sizes)) / shares).min())
    counts = np.minimum(np.round(total * shares).astype(int), sizes)
    drawn = rng.permutation(np.concatenate([own[:count] for own, count in zip(rest, counts, strict=True)]))
    pool = replace(rows.take(drawn), labels=[])
    if kind == "off topic":
        pool = strays
    elif kind == "half strays":
        half = min(len(pool) // 2, len(strays))
        pool = pool.take(slice(half)).concat(strays.take(slice(half)))
        pool = pool.take(rng.permutation(len(pool)))

    rows = replace(rows, features={n: v for n, v in rows.features.items() if n != POOL_VECTORS}, space=space)
    labelled, tested, found = rows.take(train) if train else Dataset(space=space), rows.take(test), []
    for unlabelled in Dataset(), pool:
        logits = auto.fit(labelled, replace(options, pool=unlabelled)).head.logits(tested.features)
        right = tested.targets[np.arange(len(tested)), logits.argmax(axis=1)]
        recalls = right.astype(float) @ tested.targets / np.maximum(tested.targets.sum(axis=0), 1)
        found += [recalls @ counts / counts.sum(), recalls.mean()]
    return found


def _shares(kind: str, sizes: np.ndarray, draw: int, rng: np.random.Generator) -> np.ndarray:
    """Each class's share of the pool. One class in eight is common, and those with enough rows take turns."""
    count = len(sizes)
    if kind == "Zipf":
        weights = 1 / (1 + rng.permutation(count))
        return weights / weights.sum()
    if not kind.endswith("%"):
        return np.full(count, 1 / count)
    share, common = int(kind[:-1]) / 100, max(1, count // 8)
    shares = np.full(count, (1 - share) / (count - common))
    shares[np.roll(np.flatnonzero(sizes >= sizes.max() / 3), -draw)[:common]] = share / common
    return shares


SHARES: dict[str, Method] = {
    f"{models}, {kind} pool": partial(with_drawn_pools, models=models, kind=kind)
    for models in CLASS_ROWS
    for kind in POOLS
}
