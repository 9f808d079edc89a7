"""Changing a classifier's precision: rebuild its encoders, and refit its head on their features."""

import logging
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

from mpd.encoders import static
from mpd.encoders.cuda import CPU_ONLY
from mpd.encoders.opening import is_url, open_encoder
from mpd.encoders.source import find_model
from mpd.errors import MPDError
from mpd.evaluation.metrics import accuracy
from mpd.export.cache import cached_encoder
from mpd.inference.reader import Reader
from mpd.inference.trained import EncodedRows, Trained
from mpd.training.calibration import carry_limits, check_provable, without_limits
from mpd.training.features import read_features
from mpd.training.head_trainer import HeadTrainer

COMPARED_ROWS = 256
CASCADE_PROMISE = "promised_agreement", "cascade_agreement"  # among a cascade's choices

log = logging.getLogger("mpd")


def change_precision(
    old: Trained, precision: str, device: str, threads: int | None, drop_limits: bool = False
) -> Trained:
    """Rebuild every stage at `precision`. A stage with no training rows keeps its head.

    The scores change, so a threshold is proved again. What can't be is refused, unless `drop_limits`.
    """
    if drop_limits:
        choices = {name: value for name, value in old.choices.items() if name not in CASCADE_PROMISE}
        old = replace(without_limits(old), choices=choices)
    readers = [reader for stage in old.predictor.stages for reader in stage.readers]
    changes = any(_changes(reader, precision) for reader in readers)
    if changes:
        check_provable(old)
    if changes and old.next_stage and (promised := old.choices.get("promised_agreement")):
        raise MPDError(
            f"This cascade's agreement of {promised:g} was proved at its present precision. Export its "
            f"teacher in {precision}, and distil that with --precision {precision}. To go on without the "
            "promise, add --drop-limits."
        )
    new = old.map_stages(lambda stage: _change_stage(stage, precision, device, threads))
    return carry_limits(old, new, progress=True) if changes else new


def _changes(reader: Reader, precision: str) -> bool:
    """Whether the encoder has another form at this precision. A static one is a table of integers."""
    spec = reader.encoder.spec
    fixed = spec.architecture == static.ARCHITECTURE or (
        precision == "fp16" and spec.architecture in CPU_ONLY
    )
    return not fixed and precision != spec.precision


def _change_stage(old: Trained, precision: str, device: str, threads: int | None) -> Trained:
    predictor = old.predictor
    readers = [
        _rebuilt(reader, checkpoint, precision, device, threads)
        for reader, checkpoint in zip_longest(predictor.readers, old.checkpoints)
    ]
    if not any(_changes(reader, precision) for reader in predictor.readers):
        return old
    if old.examples is None:
        log.info(
            "The head is kept as it is: %s.",
            "the model was tuned with it" if old.checkpoints else "there are no training rows",
        )
        return replace(old, predictor=replace(predictor, readers=readers))

    def read_again(rows: EncodedRows) -> EncodedRows:
        """Encode the rows again, keeping the features of any model that is not among the readers."""
        features = read_features(readers, rows.texts, predictor.windows, True)
        return EncodedRows(rows.texts, rows.labels, rows.features | features)

    moved = replace(
        old,
        predictor=replace(predictor, readers=readers),
        examples=read_again(old.examples),
        pool=old.pool and read_again(old.pool),
    )
    return replace(HeadTrainer.of(moved).refit(moved), hashes=old.hashes, text_columns=old.text_columns)


def agreement(old: Trained, new: Trained) -> str:
    """A sentence that compares the two classifiers on some training rows."""
    texts = old.kept_texts[:COMPARED_ROWS]
    if not texts:
        return "There are no training rows to compare the two on: check the new folder with mpd eval."
    before, after = old.predictor.score(texts, progress=True), new.predictor.score(texts, progress=True)
    change = abs(before.probabilities - after.probabilities).max()
    same = (
        ""
        if before.kind == "regression"
        else f"{accuracy(before.labels(0, 1), after.labels(0, 1)):.1%} of predictions agree, and "
    )
    return f"On {len(texts)} training rows, {same}no probability moved by more than {change:.3f}."


def _rebuilt(
    reader: Reader, checkpoint: Path | None, precision: str, device: str, threads: int | None
) -> Reader:
    spec = reader.encoder.spec
    if is_url(reader.location):
        raise MPDError(
            f"The encoder is at {reader.location}. Export it there, and train against the new one."
        )
    if not _changes(reader, precision):
        if precision != spec.precision and spec.architecture != static.ARCHITECTURE:
            log.warning("%s stays in %s, as mpd has no GPU path for it.", spec.model, spec.precision)
        return reader
    if checkpoint:
        source = replace(find_model(str(checkpoint)), name=spec.model)
    elif (source := find_model(spec.model, spec.revision)).revision != spec.revision:
        raise MPDError(f"The model in {spec.model} has changed since training. Restore it, or train again.")
    location = str(cached_encoder(source, precision))
    return replace(reader, encoder=open_encoder(location, device, threads), location=location)
