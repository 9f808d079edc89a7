"""Changing a classifier's precision: rebuild its encoders, and refit its head on their features."""

import logging
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

from mpd.encoders import hosted
from mpd.encoders.opening import is_url, open_encoder
from mpd.encoders.source import find_model
from mpd.errors import MPDError
from mpd.evaluation.metrics import accuracy
from mpd.export.cache import cached_encoder
from mpd.inference.model import Model
from mpd.inference.reader import Reader
from mpd.inference.stage import Stage
from mpd.training.calibration import carry_limits, check_provable
from mpd.training.settings import Runtime
from mpd.training.trainer import Trainer

COMPARED_ROWS = 256
CASCADE_PROMISE = "promised_agreement", "cascade_agreement"  # among a cascade's choices

log = logging.getLogger("mpd")


def change_precision(old: Model, runtime: Runtime, drop_limits: bool = False) -> Model:
    """Rebuild every stage at the runtime's precision. A stage with no training rows keeps its head.

    The scores change, so a threshold is proved again. What can't be is refused, unless `drop_limits`.
    """
    precision = runtime.precision
    if drop_limits:
        old = old.without_limits().map_stages(_without_promise)
    changes = any(_changes(reader, precision) for stage in old.stages for reader in stage.embedder.readers)
    if changes:
        check_provable(old)
    promised = old.first.choices.get("promised_agreement")
    if changes and promised and old.first.min_margin is not None:
        raise MPDError(
            f"This cascade's agreement of {promised:g} was proved at its present precision. Export its "
            f"teacher in {precision}, and distil that with --precision {precision}. To go on without the "
            "promise, add --drop-limits."
        )
    new = old.map_stages(lambda stage: _change_stage(old, stage, runtime))
    return carry_limits(old, new, progress=True) if changes else new


def agreement(old: Model, new: Model) -> str:
    """A sentence that compares the two classifiers on some training rows."""
    texts = old.kept_texts[:COMPARED_ROWS]
    if old.hosted:
        return "A hosted model is not called to compare the two: check the new folder with mpd eval."
    if not texts:
        return "There are no training rows to compare the two on: check the new folder with mpd eval."
    before, after = old.score(texts, progress=True), new.score(texts, progress=True)
    change = abs(before.probabilities - after.probabilities).max()
    same = (
        ""
        if old.space.kind == "regression"
        else f"{accuracy(before.predictions, after.predictions):.1%} of predictions agree, and "
    )
    return f"On {len(texts)} training rows, {same}no probability moved by more than {change:.3f}."


def _without_promise(stage: Stage) -> Stage:
    return replace(
        stage, choices={k: value for k, value in stage.choices.items() if k not in CASCADE_PROMISE}
    )


def _changes(reader: Reader, precision: str) -> bool:
    """Whether the encoder has another form at this precision. A static one is a table of integers."""
    spec = reader.encoder.spec
    fixed = spec.static or spec.precision == hosted.PRECISION or (precision == "fp16" and not spec.family.gpu)
    return not fixed and precision != spec.precision


def _change_stage(model: Model, old: Stage, runtime: Runtime) -> Stage:
    pairs = zip_longest(old.embedder.readers, old.checkpoints)
    embedder = replace(
        old.embedder, readers=[_rebuilt(reader, weights, runtime) for reader, weights in pairs]
    )
    if not any(_changes(reader, runtime.precision) for reader in old.embedder.readers):
        return old
    if old.examples is None:
        reason = "the model was tuned with it" if old.checkpoints else "there are no training rows"
        log.info("The head is kept as it is: %s.", reason)
        return replace(old, embedder=embedder)
    examples, pool = (embedder.embedded(rows, progress=True) for rows in (old.examples, old.pool))
    return replace(Trainer.of(model, old), embedder=embedder, examples=examples, pool=pool).refitted(old)


def _rebuilt(reader: Reader, checkpoint: Path | None, runtime: Runtime) -> Reader:
    spec, precision = reader.encoder.spec, runtime.precision
    if is_url(reader.location):
        raise MPDError(
            f"The encoder is at {reader.location}. Export it there, and train against the new one."
        )
    if not _changes(reader, precision):
        if precision != spec.precision and not (spec.static or spec.precision == hosted.PRECISION):
            log.warning("%s stays in %s, as mpd has no GPU path for it.", spec.model, spec.precision)
        return reader
    if checkpoint:
        source = replace(find_model(str(checkpoint)), name=spec.model)
    elif (source := find_model(spec.model, spec.revision)).revision != spec.revision:
        raise MPDError(f"The model in {spec.model} has changed since training. Restore it, or train again.")
    location = str(cached_encoder(replace(source, with_head=spec.with_head), precision))
    return replace(reader, encoder=open_encoder(location, runtime.device, runtime.threads), location=location)
