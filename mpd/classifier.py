"""The public class. It follows scikit-learn's conventions, but does not need scikit-learn."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import fields, replace
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from mpd.errors import MPDError, not_fitted, require
from mpd.evaluation.comparison import compare
from mpd.evaluation.labelled import evaluate_classifier
from mpd.evaluation.metrics import accuracy, best_guesses, evaluate
from mpd.inference import explain
from mpd.inference.predictor import in_slices
from mpd.inference.scores import Scores
from mpd.inference.trained import Trained
from mpd.prompts.texts import Text, as_texts, select_texts
from mpd.storage.folder import load_classifier, save_classifier
from mpd.tasks.labels import as_classes, as_labels, as_numbers, matrix_classes, refuse_missing, target_matrix
from mpd.tasks.task import Task, load_task
from mpd.training.calibration import CONFIDENCE, calibrate
from mpd.training.checking import check
from mpd.training.distillation import AUTO, DistillOptions
from mpd.training.editing import add_examples
from mpd.training.search import SearchOptions
from mpd.training.settings import DEFAULT_MODEL, Settings
from mpd.training.suggestion import suggest
from mpd.training.train import train
from mpd.training.training_set import TrainingSet
from mpd.training.tuning import FinetuneOptions

if TYPE_CHECKING:
    from mpd.serving.labelling.page import LabellingPage

Rows = tuple[Iterable[Any], Iterable[Any]]  # texts, and their labels

_PARAMETERS = [field.name for field in fields(Settings)]

log = logging.getLogger("mpd")


class MPDClassifier:
    """A text classifier from a few examples. The parameters are the flags of `mpd train`.

    `X` is a list, array or column of texts; for pairs, a list of 2-tuples or a table of two columns.
    """

    task: Task | str | PathLike[str] | None
    model: str | PathLike[str]
    progress: bool

    def __init__(
        self,
        task: Task | str | PathLike[str] | None = None,
        model: str | PathLike[str] = AUTO,
        *,
        recipe: str = "auto",
        shots: int | None = None,
        seed: int = 0,
        precision: str = "auto",
        passes: str = "shared",
        sentence_model: str | None = "auto",
        max_length: int | None = None,
        windows: int = 1,
        demonstrations: int = 0,
        strip: Sequence[str] = (),
        language: str = "auto",
        device: str = "auto",
        threads: int | None = None,
        progress: bool = False,
    ) -> None:
        given = locals()
        vars(self).update({name: given[name] for name in _PARAMETERS})

    def fit(
        self,
        X: Iterable[Any] = (),
        y: Iterable[Any] | None = None,
        *,
        classes: Sequence[Any] | Mapping[Any, str] | None = None,
        unlabelled: Iterable[Any] | None = None,
        skip_blank: bool = False,
    ) -> Self:
        """Train on texts `X` and labels `y`. Lists of labels make it multi-label; no `y` makes it zero-shot.

        `classes` lists the classes' names, or maps each name to a description. `unlabelled` are more texts to
        learn from. A missing or blank text is an error, unless `skip_blank` leaves its row out.
        """
        names = (
            [] if classes is None else as_labels(list(classes) if isinstance(classes, Mapping) else classes)
        )
        descriptions = (
            dict(zip(names, classes.values(), strict=True)) if isinstance(classes, Mapping) else None
        )
        texts, kept = select_texts(X, None, skip_blank)
        pool, in_pool = select_texts(() if unlabelled is None else unlabelled, None, skip_blank)
        if blank := kept.count(False) + in_pool.count(False):
            log.warning("Rows left out, as their text is blank: %d.", blank)
        labels = columns = None
        if y is not None:
            y = list(y) if isinstance(y, Iterator) else y
            labels, columns = as_labels(y, names, kept), matrix_classes(y, names)
            refuse_missing(labels, names)
        trained = train(
            texts, labels, self._settings, columns or names, unlabelled=pool, descriptions=descriptions
        )
        self._fitted = replace(trained, matrix=columns is not None)
        return self

    def finetune(self, X: Iterable[Any], y: Iterable[Any], dev: Rows | None = None, **options: Any) -> Self:
        """As `fit`, but the language model learns too. `options` are the flags of `mpd finetune`."""
        require("train", "torch", "transformers", "onnx", "peft")
        from mpd.training.tuning.finetune import finetune

        self._fitted = finetune(*self._training_sets(X, y, dev), self._settings, FinetuneOptions(**options))
        return self

    def search(self, X: Iterable[Any], y: Iterable[Any], dev: Rows | None = None, **options: Any) -> Task:
        """The best label words and templates found. `options` are `generator`, `templates` and `minutes`."""
        require("train", "torch", "transformers", "onnx")
        from mpd.training.search.stages import search

        *_, best = search(*self._training_sets(X, y, dev), self._settings, SearchOptions(**options))
        return best.task

    def add_examples(
        self,
        X: Iterable[Any] = (),
        y: Iterable[Any] = (),
        *,
        rename: Mapping[Any, Any] | None = None,
        remove: Iterable[Any] = (),
        drop_limits: bool = False,
    ) -> Self:
        """Learn more rows, and any new classes in them, without encoding the old rows again.

        `rename` maps old names to new ones, and merges two classes if the new name is taken. `drop_limits`
        lets the result go without the limits that `calibrate` stored, where they can't be proved again.
        """
        if (
            not isinstance(rename, Mapping | None)
            or isinstance(remove, str)
            or not isinstance(remove, Iterable)
        ):
            raise MPDError('rename is a dict such as {"old": "new"}, and remove is a list of classes.')
        rows = self._texts(X), self._labels(y), self.progress
        self._fitted = add_examples(
            self._trained, *rows, rename=rename or {}, remove=remove, drop_limits=drop_limits
        )
        return self

    def distill(
        self,
        X: Iterable[Any],
        model: str | PathLike[str] = AUTO,
        agreement: float | None = None,
        *,
        drop_limits: bool = False,
        **options: Any,
    ) -> Self:
        """A new, faster classifier that answers as this one does; with `agreement`, a cascade.

        `drop_limits` is as in `add_examples`, and `options` are the other flags of `mpd distill`.
        """
        from mpd.training.distillation.distill import distill

        shared = {name: getattr(self, name) for name in ("seed", "device", "threads", "progress")}
        chosen = DistillOptions(model, agreement, drop_limits=drop_limits, **shared | options)
        student = distill(self._trained, X, chosen)
        return self._copy_with(student.trained)

    def calibrate(
        self,
        X: Iterable[Any] | None = None,
        y: Iterable[Any] | None = None,
        accuracy: float | None = 0.95,
        max_novelty: float | None = None,
        confidence: float = CONFIDENCE,
    ) -> Self:
        """A new classifier, which answers only where it is right at least `accuracy` of the time.

        The rows must be new to it. With none, it uses cross-validated scores of its training rows.
        """
        rows = None if X is None else self._texts(X), None if y is None else self._labels(y)
        trained, _ = calibrate(self._trained, *rows, accuracy, max_novelty, confidence, self.progress)
        return self._copy_with(trained)

    def suggest(self, X: Iterable[Any], count: int = 50, sample: int | None = None) -> list[int]:
        """The indices in `X` of the texts most worth labelling, the best first."""
        return suggest(self._trained, self._texts(X), count, self.progress, sample)

    def label(self, X: Iterable[Any], out: str | PathLike[str], port: int = 0) -> "LabellingPage":
        """Serve the page of `mpd label` in the background. The result has its `url`, and `close` stops it."""
        from mpd.serving.labelling.page import LabellingPage

        return LabellingPage(self._trained, self._texts(X), Path(_path(out)), port)

    @property
    def classes_(self) -> np.ndarray:
        return _array(self._trained.predictor.classes)

    @property
    def choices_(self) -> dict[str, Any]:
        """The models, templates and hyperparameters that training chose."""
        return self._trained.summary()

    @property
    def threshold_(self) -> float | None:
        """The confidence threshold that `calibrate` stored, or None."""
        return self._trained.predictor.threshold

    def predict(
        self,
        X: Iterable[Any],
        threshold: float | None = None,
        max_novelty: float | None = None,
        *,
        skip_blank: bool = False,
    ) -> np.ndarray:
        """The labels. A text gets None if its confidence is below `threshold` or its novelty over the limit.

        Where a limit is left out, the one that `calibrate` stored applies. With no limit, every text gets a
        class, as scikit-learn expects. With `skip_blank`, a missing or blank text gets None, not an error.
        """
        scores, kept = self._score_filled(X, threshold, max_novelty, skip_blank)
        limits = threshold, max_novelty, scores.threshold, scores.max_novelty
        if any(limit is not None for limit in limits):
            return _array(_with_gaps(scores.labels(threshold, max_novelty), kept))
        labels = scores.labels(0, 1)
        if self._trained.matrix and not skip_blank:
            return target_matrix(labels, scores.classes).astype(int)
        if scores.kind == "single" and all(kept):
            return self.classes_[scores.probabilities.argmax(axis=1)]
        return _array(_with_gaps(labels, kept))

    def predict_proba(self, X: Iterable[Any]) -> np.ndarray:
        """`[texts, classes]`, in the order of `classes_`."""
        return self._score(X).probabilities

    def decision_function(self, X: Iterable[Any]) -> np.ndarray:
        """The raw scores, `[texts, classes]`; for two classes, the second's less the first's, `[texts]`."""
        scores = self._score(X)
        binary = scores.kind == "single" and len(scores.classes) == 2
        return scores.fused[:, 1] - scores.fused[:, 0] if binary else scores.fused

    def novelty(self, X: Iterable[Any]) -> np.ndarray:
        """Out-of-distribution scores from 0 to 1: the share of training texts that are more typical."""
        return np.asarray(self._score(X, novelty=True).novelty)

    def classify(
        self,
        X: Iterable[Any],
        threshold: float | None = None,
        top_k: int | None = None,
        max_novelty: float | None = None,
        *,
        skip_blank: bool = False,
    ) -> list[dict[str, Any]]:
        """For each text: `label`, `confidence`, the `top_k` `probabilities`, and whether it was `cut`.

        With `skip_blank`, a missing or blank text gets None for its label and confidence, not an error.
        """
        scores, kept = self._score_filled(X, threshold, max_novelty, skip_blank)
        records = _with_gaps(scores.records(threshold, top_k, max_novelty), kept)
        return [
            one or {"label": None, "confidence": None, "probabilities": {}, "cut": False} for one in records
        ]

    def explain(
        self, X: Iterable[Any], top_k: int = explain.CLASSES, neighbours: int = explain.NEIGHBOURS
    ) -> list[dict[str, Any]]:
        """As `classify`, with the parts of the `top_k` classes' scores, and the nearest training rows."""
        trained = self._trained
        jobs = in_slices(trained.predictor.prepare, self._texts(X), None)
        return [one for _, job in jobs for one in explain.explain(trained, job, None, top_k, neighbours)]

    def score(self, X: Iterable[Any], y: Iterable[Any]) -> float:
        """The accuracy; with several labels a text, the share of texts whose labels are all right.

        For a regression it is Pearson's correlation. Every text counts, whatever `calibrate` stored.
        """
        texts, labels = self._texts(X), self._labels(y)
        if len(texts) != len(labels) or not texts:
            raise MPDError(
                f"There are {len(texts)} texts and {len(labels)} labels. Give one label for each text."
            )
        scores = self._score(texts)
        if scores.kind == "regression":
            return evaluate(as_numbers(labels), scores)["pearson"]
        return accuracy(
            as_classes(labels, scores.classes, self._trained.task.exact_labels), best_guesses(scores)
        )

    def evaluate(
        self,
        X: Iterable[Any],
        y: Iterable[Any],
        threshold: float | None = None,
        max_novelty: float | None = None,
    ) -> dict[str, Any]:
        """What `mpd eval --json` prints."""
        rows = self._texts(X), self._labels(y)
        return evaluate_classifier(self._trained, *rows, threshold, max_novelty, self.progress)

    def check(self) -> dict[str, Any]:
        """What `mpd check --json` prints: the expected accuracy, and the training rows that look wrong."""
        return check(self._trained)

    def compare(
        self, new: "MPDClassifier", X: Iterable[Any], y: Iterable[Any] | None = None
    ) -> dict[str, Any]:
        """What `mpd compare --json` prints, with this classifier as the old one."""
        if not isinstance(new, MPDClassifier):
            raise MPDError(f"Expected another MPDClassifier, not {type(new).__name__}.")
        labels = None if y is None else self._labels(y)
        return compare(self._trained, new._trained, self._texts(X), labels, self.progress)

    def save(
        self, folder: str | PathLike[str], *, overwrite: bool = False, keep_examples: bool = True
    ) -> None:
        """Write a classifier folder. The rows go to `DIR.data` beside it, unless `keep_examples` is false."""
        save_classifier(self._trained, Path(_path(folder)), overwrite, keep_examples)

    @classmethod
    def load(
        cls,
        folder: str | PathLike[str],
        *,
        device: str = "auto",
        threads: int | None = None,
        encoder: str | None = None,
    ) -> Self:
        """From a folder, or from a repository on the Hugging Face hub, given as `owner/name[@revision]`.

        `encoder` is the URL of the classifier's remote encoder, if that has moved.
        """
        trained = load_classifier(_path(folder), device, threads, encoder)
        loaded = cls(**trained.settings(), device=device, threads=threads)
        loaded._fitted = trained
        return loaded

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _PARAMETERS}

    def set_params(self, **params: Any) -> Self:
        if unknown := sorted(set(params) - set(_PARAMETERS)):
            raise MPDError(
                f"MPDClassifier has no parameter {unknown[0]!r}. It has: {', '.join(_PARAMETERS)}."
            )
        vars(self).update(params)
        return self

    def __repr__(self) -> str:
        defaults = MPDClassifier().get_params()
        changed = {name: value for name, value in self.get_params().items() if value != defaults[name]}
        return f"MPDClassifier({', '.join(f'{name}={value!r}' for name, value in changed.items())})"

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_fitted")

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import ClassifierTags, InputTags, RegressorTags, Tags, TargetTags

        regression = load_task(self.task).regression
        return Tags(
            estimator_type="regressor" if regression else "classifier",
            target_tags=TargetTags(required=regression),
            classifier_tags=None if regression else ClassifierTags(multi_label=True),
            regressor_tags=RegressorTags() if regression else None,
            input_tags=InputTags(one_d_array=True, string=True),
        )

    @property
    def _settings(self) -> Settings:
        # scikit-learn takes only a plain string as a default, and `DEFAULT_MODEL` is not one.
        model: Any = DEFAULT_MODEL if self.model == AUTO else self.model
        return Settings(**self.get_params() | {"model": model})

    @property
    def _trained(self) -> Trained:
        if not self.__sklearn_is_fitted__():
            raise not_fitted("This MPDClassifier is not trained yet. Call fit, or MPDClassifier.load.")
        return self._fitted

    def _copy_with(self, trained: Trained) -> Self:
        other = copy(self)
        other._fitted = trained
        return other

    def _training_sets(
        self, X: Iterable[Any], y: Iterable[Any], dev: Rows | None
    ) -> tuple[TrainingSet, TrainingSet | None]:
        if dev is not None and not (isinstance(dev, tuple | list) and len(dev) == 2):
            raise MPDError("dev is a pair: (texts, labels).")
        refuse_missing(labels := as_labels(y))
        rows = TrainingSet.of(load_task(self.task), as_texts(X), labels).first_shots(self._settings.shots)
        return rows, None if dev is None else rows.dev(as_texts(dev[0]), as_labels(dev[1]))

    def _texts(self, X: Iterable[Any]) -> list[Text]:
        return as_texts(X, self._trained.predictor.pairs)

    def _labels(self, y: Iterable[Any]) -> list[Any]:
        predictor = self._trained.predictor
        labels = as_labels(y, predictor.classes if predictor.kind == "multi" else ())
        refuse_missing(labels, predictor.classes)
        return labels

    def _score(self, X: Iterable[Any], novelty: bool = False) -> Scores:
        return self._trained.predictor.score(self._texts(X), self.progress, novelty)

    def _score_filled(
        self, X: Iterable[Any], threshold: float | None, max_novelty: float | None, skip_blank: bool
    ) -> tuple[Scores, list[bool]]:
        """The scores of the texts that are not skipped as blank, and which those are."""
        predictor = self._trained.predictor
        novelty = predictor.check(threshold, max_novelty)
        texts, kept = select_texts(X, predictor.pairs, skip_blank)
        return predictor.score(texts, self.progress, novelty), kept


def _with_gaps(answers: list[Any], kept: list[bool]) -> list[Any]:
    """The answers in their rows' places, with None for each row that was not kept."""
    remaining = iter(answers)
    return [next(remaining) if is_kept else None for is_kept in kept]


def _path(path: str | PathLike[str]) -> str:
    if not isinstance(path, str | PathLike):
        raise MPDError(f"Expected a path, not {path!r}.")
    return fspath(path)


def _array(labels: list[Any]) -> np.ndarray:
    """A numeric array for numbers and booleans, and an object array for strings, lists and None."""
    if all(isinstance(label, int | float) for label in labels):
        return np.array(labels)
    return np.fromiter(labels, object, len(labels))
