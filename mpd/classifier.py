"""The public class. It follows scikit-learn's conventions, but does not need scikit-learn."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from itertools import compress
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from mpd.dataset import Dataset
from mpd.encoders.hosted.function import PRECOMPUTED, FunctionEncoder, Precomputed, as_names
from mpd.errors import MPDError, not_fitted, require
from mpd.evaluation.bounds import CONFIDENCE
from mpd.evaluation.metrics import accuracy, evaluate
from mpd.evaluation.shares import bin_counts, estimate_shares
from mpd.inference import explain
from mpd.inference.model import Model
from mpd.inference.scores import Scores, check_top_k
from mpd.records import join_records, refuse_label_field, with_fields
from mpd.storage import pickling  # noqa: F401 (it registers how a model is pickled)
from mpd.storage.loading import load_classifier
from mpd.storage.saving import save_classifier
from mpd.tables.logs import Log
from mpd.tasks.hierarchy import as_paths
from mpd.tasks.label_space import LabelSpace
from mpd.tasks.labels import as_labels, matrix_classes, refuse_missing
from mpd.tasks.task import Task, load_task
from mpd.texts import Text, as_texts, select_texts
from mpd.training.distillation import AUTO, DistillOptions
from mpd.training.rows import training_sets
from mpd.training.search import SearchOptions
from mpd.training.settings import DEFAULT_MODEL, Runtime, Settings, parameters_of
from mpd.training.tuning import FinetuneOptions

if TYPE_CHECKING:
    from mpd.serving.labelling.page import LabellingPage

TextsAndLabels = tuple[Iterable[Any], Iterable[Any]]

_TASK_PARAMETERS = "ordered", "hierarchy", "none_label"  # each is a short way to set that field of the task
_PARAMETERS = [*Settings.__annotations__, *_TASK_PARAMETERS]

log = logging.getLogger("mpd")


class MPDClassifier:
    """A text classifier from a few examples. The parameters are the flags of `mpd train`.

    `X` is a list, array or column of texts; for pairs, a list of 2-tuples or a table of two columns. A text
    with several fields is a dict. `model` may also be a function from texts to vectors, or "precomputed" if
    `X` is a matrix of vectors.
    """

    task: Task | str | PathLike[str] | None
    model: str | PathLike[str] | Callable[[list[str]], Any]
    progress: bool
    max_calls: int | None

    def __init__(
        self,
        task: Task | str | PathLike[str] | None = None,
        model: str | PathLike[str] | Callable[[list[str]], Any] = AUTO,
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
        valid_labels: Sequence[Any] | None = None,
        ordered: Sequence[Any] | None = None,
        hierarchy: bool = False,
        none_label: Any = None,
        text_prefix: str | None = None,
        api: str | None = None,
        llm: str | None = None,
        max_calls: int | None = None,
        speed: float | None = None,
        latency: float | None = None,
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
        sample_weight: Iterable[float] | None = None,
    ) -> Self:
        """Train on texts `X` and labels `y`. Lists of labels make it multi-label; no `y` makes it zero-shot.

        `classes` lists the classes' names, or maps each name to a description. `unlabelled` are more texts to
        learn from. A missing or blank text is an error, unless `skip_blank` leaves its row out.
        `sample_weight` says how much each labelled row counts beside the others.
        """
        from mpd.training.frontier import train_within

        names = (
            [] if classes is None else as_labels(list(classes) if isinstance(classes, Mapping) else classes)
        )
        descriptions = (
            dict(zip(names, classes.values(), strict=True)) if isinstance(classes, Mapping) else None
        )
        if self.model == PRECOMPUTED:
            X, unlabelled = as_names(X), as_names(() if unlabelled is None else unlabelled)
        X, fields = with_fields(X)
        unlabelled, pool_fields = with_fields(() if unlabelled is None else unlabelled)
        fields = fields or pool_fields
        texts, kept = select_texts(join_records(X, fields), None, skip_blank)
        pool, in_pool = select_texts(join_records(unlabelled, fields), None, skip_blank)
        if blank := kept.count(False) + in_pool.count(False):
            log.warning("Rows left out, as their text is blank: %d.", blank)
        labels, columns = [], None
        if y is not None:
            y = list(y) if isinstance(y, Iterator) else y
            y = as_paths(y, kept) if load_task(self._settings.task).hierarchy else y
            labels, columns = as_labels(y, names, kept), matrix_classes(y, names)
            refuse_missing(labels, names)
            if fields:
                refuse_label_field(list(compress(X, kept)), labels)
        rows = Dataset(texts, labels)
        if sample_weight is not None:
            rows = rows.weighted(sample_weight, kept)
        model = train_within(rows, self._settings, columns or names, pool, descriptions)
        self._fitted = replace(model, matrix=columns is not None, text_columns=fields)
        return self

    def finetune(
        self, X: Iterable[Any], y: Iterable[Any], dev: TextsAndLabels | None = None, **options: Any
    ) -> Self:
        """As `fit`, but the language model learns too. `options` are the flags of `mpd finetune`."""
        require("train", "torch", "transformers", "peft")
        from mpd.training.tuning.finetune import finetune

        X, fields = with_fields(X)
        model = finetune(*self._training_sets(X, y, dev), self._settings, FinetuneOptions(**options))
        self._fitted = replace(model, text_columns=fields)
        return self

    def search(
        self, X: Iterable[Any], y: Iterable[Any], dev: TextsAndLabels | None = None, **options: Any
    ) -> Task:
        """The best label words and templates found. `options` are `generator`, `templates` and `minutes`."""
        require("train", "torch", "transformers")
        from mpd.training.search.search import search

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
        none_label: Any = None,
    ) -> Self:
        """Learn more rows, and any new classes in them, without encoding the old rows again.

        `rename` maps old names to new ones, and merges two classes if the new name is taken. `drop_limits`
        lets the result go without the limits that `calibrate` stored, where they can't be proved again.
        """
        from mpd.training.editing import add_examples

        if (
            not isinstance(rename, Mapping | None)
            or isinstance(remove, str)
            or not isinstance(remove, Iterable)
        ):
            raise MPDError('rename is a dict such as {"old": "new"}, and remove is a list of classes.')
        self._fitted = add_examples(
            self._model,
            self._rows(X, y),
            self.progress,
            rename=rename or {},
            remove=remove,
            none_label=none_label,
            drop_limits=drop_limits,
        )
        return self

    def distill(
        self,
        X: Iterable[Any],
        model: str | PathLike[str] = AUTO,
        agreement: float | None = None,
        *,
        answers: Iterable[Any] | None = None,
        labels: Iterable[Any] | None = None,
        descriptions: Mapping[Any, str] | None = None,
        drop_limits: bool = False,
        **options: Any,
    ) -> Self:
        """A new, faster classifier that answers as this one does; with `agreement`, a cascade.

        With an LLM's `answers` to `X`, it learns from those instead, and need not be trained. `descriptions`
        then describe the classes, and true `labels` measure the accuracy.
        `drop_limits` is as in `add_examples`, and `options` are the other flags of `mpd distill`.
        """
        from mpd.training.distillation.distill import distill
        from mpd.training.distillation.from_log import distill_log

        names = ["seed", "device", "threads", "progress", "max_calls"]
        shared = {name: getattr(self, name) for name in names + ["api", "llm"] * (answers is not None)}
        chosen = DistillOptions(model, agreement, drop_limits=drop_limits, **shared | options)
        if answers is not None:
            if (task := load_task(self._settings.task)) != task.of(LabelSpace([], task.exact_labels)):
                raise MPDError("A log has plain classes, so leave out ordered, hierarchy and none_label.")
            logged, classes = Log.of(X, answers, labels), self._settings.valid_labels or ()
            student = distill_log(logged, chosen, classes, descriptions)
        elif labels is not None or descriptions:
            raise MPDError("labels and descriptions are for learning from a log. Give its answers too.")
        else:
            student = distill(self._model, self._texts(X), chosen)
        return self._copy_with(student.model)

    def calibrate(
        self,
        X: Iterable[Any] | None = None,
        y: Iterable[Any] | None = None,
        accuracy: float | str | None = AUTO,
        max_novelty: float | None = None,
        confidence: float = CONFIDENCE,
        *,
        min_recall: Mapping[Any, float] | None = None,
        min_precision: Mapping[Any, float] | None = None,
        none_label: Any = None,
    ) -> Self:
        """A new classifier, which answers only where it is right at least `accuracy` of the time.

        `min_recall` and `min_precision` promise those for some classes, as in `{"spam": 0.9}`. With either,
        no accuracy is promised unless it is given; otherwise it is 0.95.
        The rows must be new to it. With none, it uses cross-validated scores of its training rows.
        """
        from mpd.training.calibration import calibrate

        if (X is None) != (y is None):
            raise MPDError("Give both texts and their labels, or neither, to calibrate on the training rows.")
        rows = None if X is None or y is None else self._rows(X, y)
        rates = min_recall, min_precision
        promised: Any = accuracy if accuracy != AUTO else 0.95 if rates == (None, None) else None
        model = self._model.with_none_label(none_label)
        model, _ = calibrate(model, rows, promised, max_novelty, confidence, self.progress, *rates)
        return self._copy_with(model)

    def class_shares(self, X: Iterable[Any]) -> list[dict[str, Any]]:
        """The estimated true `share` of `X` and its `interval`, for each `label` whose share can be told."""
        scores = self._score(X)
        counts = bin_counts(scores.probabilities[scores.readable]).tolist()
        return estimate_shares(self._model.classes, self._model.limits.confusion, counts)

    def suggest(self, X: Iterable[Any], count: int = 50, sample: int | None = None) -> list[int]:
        """The indices in `X` of the texts most worth labelling, the best first."""
        from mpd.training.suggestion import suggest

        return suggest(self._model, self._texts(X), count, self.progress, sample)

    def label(
        self, X: Iterable[Any], out: str | PathLike[str], port: int = 0, exact_cells: bool = False
    ) -> "LabellingPage":
        """Serve the page of `mpd label` in the background. The result has its `url`, and `close` stops it."""
        from mpd.serving.labelling.page import LabellingPage

        return LabellingPage(self._model, self._texts(X), Path(_path(out)), port, exact_cells)

    @property
    def classes_(self) -> np.ndarray:
        return _array(self._model.classes)

    @property
    def choices_(self) -> dict[str, Any]:
        """The models, templates and hyperparameters that training chose."""
        return self._model.first.summary()

    @property
    def threshold_(self) -> float | None:
        """The confidence threshold that `calibrate` stored, or None."""
        return self._model.limits.threshold

    @property
    def class_thresholds_(self) -> dict[Any, float]:
        """The thresholds that `calibrate` stored for single classes."""
        return {self._model.classes[index]: value for index, value in self._model.limits.class_thresholds}

    def predict(
        self,
        X: Iterable[Any],
        threshold: float | None = None,
        max_novelty: float | None = None,
        *,
        skip_blank: bool = False,
    ) -> np.ndarray:
        """The labels. A text gets None if its confidence is below `threshold` or its novelty over the limit.

        Where a limit is left out, the one that `calibrate` stored applies. A text that the model can't read
        gets None too, unless `threshold` is 0 and `max_novelty` is 1. With `skip_blank`, so does a missing or
        blank text, which is otherwise an error.
        """
        scores, kept = self._score_non_blank(X, threshold, max_novelty, skip_blank)
        labels, space = _with_gaps(scores.labels(threshold, max_novelty), kept), scores.space
        limits = threshold, max_novelty, scores.limits.threshold, scores.limits.max_novelty
        if any(limit is not None for limit in limits):
            return _array(labels)
        if self._model.matrix and not skip_blank:  # an unreadable text has no label, so its row is zeros
            return (scores.given & ~scores.refused()[:, None]).astype(int)
        if space.kind == "single" and None not in labels:
            return self.classes_[space.decide(scores.probabilities, scores.limits.class_thresholds)]
        return _array(labels)

    def predict_proba(self, X: Iterable[Any]) -> np.ndarray:
        """`[texts, classes]`, in the order of `classes_`."""
        return self._score(X).probabilities

    def decision_function(self, X: Iterable[Any]) -> np.ndarray:
        """The raw scores, `[texts, classes]`; for two classes, the second's less the first's, `[texts]`."""
        scores = self._score(X)
        fused = scores.fused
        if (stage := self._model.first).discounts_novel:  # so that they rank texts as the probabilities do
            rows = (scores.probabilities != stage.head.probabilities(fused)).any(axis=1)
            logits = stage.head.temperature * np.log(scores.probabilities[rows])
            fused[rows] = logits + (fused[rows] - logits).mean(axis=1, keepdims=True)
        binary = scores.space.kind == "single" and len(scores.space.classes) == 2
        return fused[:, 1] - fused[:, 0] if binary else fused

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

        A cascade adds `stage`, a limit on novelty adds `novelty`, and an unreadable text has a `reason`.
        With `skip_blank`, a missing or blank text gets None for its label and confidence, not an error.
        If a cascade's hosted stage gives no answer, the stage before stands in, and `fallback` is true.
        """
        check_top_k(top_k)
        scores, kept = self._score_non_blank(X, threshold, max_novelty, skip_blank, fallback=True)
        records = _with_gaps(scores.records(threshold, top_k, max_novelty), kept)
        absent = dict.fromkeys(
            name for name in ("novelty", "stage", "fallback") if getattr(scores, name) is not None
        )
        return [
            one or {"label": None, "confidence": None, "probabilities": {}, "cut": False, **absent}
            for one in records
        ]

    def explain(
        self, X: Iterable[Any], top_k: int = explain.CLASSES, neighbours: int = explain.NEIGHBOURS
    ) -> list[dict[str, Any]]:
        """As `classify`, with warnings, the words that decided, the `top_k` classes and the nearest rows."""
        return explain.explain(self._model, self._texts(X), top_k, neighbours)

    def score(self, X: Iterable[Any], y: Iterable[Any]) -> float:
        """The accuracy; with several labels a text, the share of texts whose labels are all right.

        For a regression it is Pearson's correlation. No text is refused, whatever `calibrate` stored.
        """
        if not (rows := self._rows(X, y)):
            raise MPDError("There are no texts. Give at least one.")
        labels, scores = self._model.space.match(rows.labels), self._score(rows.texts)
        if scores.space.kind == "regression":
            return evaluate(labels, scores)["pearson"]
        return accuracy(labels, scores.predictions)

    def evaluate(
        self,
        X: Iterable[Any],
        y: Iterable[Any],
        threshold: float | None = None,
        max_novelty: float | None = None,
        *,
        none_label: Any = None,
    ) -> dict[str, Any]:
        """What `mpd eval --json` prints."""
        from mpd.evaluation.labelled import evaluate_model

        rows = self._rows(X, y)
        return evaluate_model(self._model, rows, threshold, max_novelty, self.progress, none_label).metrics

    def check(self) -> dict[str, Any]:
        """What `mpd check --json` prints: the expected accuracy, and the training rows that look wrong."""
        from mpd.training.checking import check

        return check(self._model)

    def compare(
        self, new: "MPDClassifier", X: Iterable[Any], y: Iterable[Any] | None = None
    ) -> dict[str, Any]:
        """What `mpd compare --json` prints, with this classifier as the old one."""
        from mpd.evaluation.comparison import compare

        if not isinstance(new, MPDClassifier):
            raise MPDError(f"Expected another MPDClassifier, not {type(new).__name__}.")
        rows = Dataset(self._texts(X)) if y is None else self._rows(X, y)
        return compare(self._model, new._model, rows, self.progress)

    def save(
        self,
        folder: str | PathLike[str],
        *,
        overwrite: bool = False,
        keep_examples: bool = True,
        portable: bool = False,
    ) -> None:
        """Write a classifier folder. The rows go to `DIR.data` beside it, unless `keep_examples` is false.

        With `portable` it writes standard ONNX and tokenizers instead, for programs that have no mpd.
        """
        if portable:
            from mpd.portable.folder import save_portable

            save_portable(self._model, Path(_path(folder)), overwrite)
        else:
            save_classifier(self._model, Path(_path(folder)), overwrite, keep_examples)

    @classmethod
    def load(
        cls,
        folder: str | PathLike[str],
        *,
        device: str = "auto",
        threads: int | None = None,
        encoder: str | Callable[[list[str]], Any] | None = None,
        max_calls: int | None = None,
    ) -> Self:
        """From a folder, or from a repository on the Hugging Face hub, given as `owner/name[@revision]`.

        `encoder` is the URL of the classifier's remote or hosted model, or the function that it was trained
        with. `max_calls` caps the calls to a hosted model.
        """
        model = load_classifier(_path(folder), device, threads, encoder)
        model.limit_calls(max_calls)
        loaded = cls(**parameters_of(model.first), device=device, threads=threads, max_calls=max_calls)
        loaded._fitted = model
        return loaded

    @classmethod
    def from_pretrained(
        cls,
        model: str | PathLike[str],
        *,
        classes: Sequence[Any] | None = None,
        precision: str = "auto",
        device: str = "auto",
        threads: int | None = None,
    ) -> Self:
        """From a `...ForSequenceClassification` model, with its own head. `classes` rename its labels."""
        from mpd.training.existing import import_classifier

        imported = import_classifier(_path(model), Runtime(device, threads, precision), classes)
        return cls(**parameters_of(imported.first), device=device, threads=threads)._copy_with(imported)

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

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle from an earlier release lacks the parameters that were added since."""
        vars(self).update(MPDClassifier().get_params() | state)
        if self.__sklearn_is_fitted__():  # a folder holds neither the cap nor a function
            self._fitted.limit_calls(self.max_calls)
            encoder = self._fitted.stages[-1].embedder.first.encoder  # in a cascade, the teacher's
            if isinstance(encoder, FunctionEncoder) and callable(self.model):
                encoder.connect(self.model)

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
        params = self.get_params() | {"model": model}
        given = {name: params.pop(name) for name in _TASK_PARAMETERS}
        given = {name: value for name, value in given.items() if value is not None and value is not False}
        if given:
            params["task"] = replace(load_task(self.task), **given)
        return Settings(**params)

    @property
    def _model(self) -> Model:
        if not self.__sklearn_is_fitted__():
            raise not_fitted("This MPDClassifier is not trained yet. Call fit, or MPDClassifier.load.")
        return self._fitted

    def _copy_with(self, model: Model) -> Self:
        other = copy(self)
        other._fitted = model
        return other

    def _training_sets(
        self, X: Iterable[Any], y: Iterable[Any], dev: TextsAndLabels | None
    ) -> tuple[Task, Dataset, Dataset | None]:
        if dev is not None and not (isinstance(dev, tuple | list) and len(dev) == 2):
            raise MPDError("dev is a pair: (texts, labels).")
        settings = self._settings
        if (task := load_task(settings.task)).hierarchy:
            y, dev = as_paths(y), dev and (dev[0], as_paths(dev[1]))
        refuse_missing(labels := as_labels(y))
        if settings.has_outside_model:
            raise MPDError("Tuning and search need a model's weights, so they take no api or vectors.")
        X, fields = with_fields(X)
        if fields:
            refuse_label_field(list(X), labels)
        rows = Dataset.labelled(as_texts(join_records(X, fields)), labels)
        held = Dataset.labelled(as_texts(join_records(dev[0], fields)), as_labels(dev[1])) if dev else None
        return training_sets(task, rows, held, settings.valid_labels, settings.shots)

    def _texts(self, X: Iterable[Any]) -> list[Text]:
        return as_texts(self._joined(X), self._model.pairs)

    def _joined(self, X: Iterable[Any]) -> Iterable[Any]:
        if isinstance(self._model.first.embedder.first.encoder, Precomputed):
            return as_names(X)
        return join_records(X, self._model.text_columns)

    def _rows(self, X: Iterable[Any], y: Iterable[Any]) -> Dataset:
        texts, space = self._texts(X), self._model.space
        y = as_paths(y) if space.hierarchy else y
        refuse_missing(labels := as_labels(y, () if space.exclusive else space.classes), space.classes)
        return Dataset.labelled(texts, labels)

    def _score(self, X: Iterable[Any], novelty: bool = False) -> Scores:
        return self._model.score(self._texts(X), self.progress, novelty)

    def _score_non_blank(
        self,
        X: Iterable[Any],
        threshold: float | None,
        max_novelty: float | None,
        skip_blank: bool,
        fallback: bool = False,
    ) -> tuple[Scores, list[bool]]:
        """The scores of the texts that are not blank, and for each row of `X` whether it was kept."""
        model = self._model
        novelty = model.check_limits(threshold, max_novelty)
        texts, kept = select_texts(self._joined(X), model.pairs, skip_blank)
        return model.score(texts, self.progress, novelty, fallback), kept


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
