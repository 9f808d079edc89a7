"""Encoding many texts for training, and keeping the features of unlabelled ones for later commands."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from mpd.encoders import Features
from mpd.encoders.cached import CachedEncoder
from mpd.errors import MPDError
from mpd.export.cache import cache_folder
from mpd.inference import reader
from mpd.inference.predictor import in_slices
from mpd.inference.reader import Reader
from mpd.prompts.texts import Text


def read_features(readers: Sequence[Reader], texts: Sequence[Text], windows: int, progress: bool) -> Features:
    """Encode the texts. The features are in fp16, the precision in which they are stored."""
    features: Features = {}
    prepare = partial(reader.prepare, readers, windows=windows)
    for rows, job in in_slices(prepare, texts, "Encoding" if progress else None):
        for name, values in reader.encode(readers, job.prompts).items():
            if not np.isfinite(values).all():
                raise MPDError("The model gave NaN or infinite states. Train with --precision fp32.")
            if name not in features:
                features[name] = np.empty((len(texts), *values.shape[1:]), np.float16)
            features[name][rows] = job.by_text(values)
    return features


def with_feature_cache(readers: Sequence[Reader]) -> list[Reader]:
    """Return readers that look for a text's features on disk before they run the model."""
    return [
        one
        if isinstance(one.encoder, CachedEncoder)
        else replace(one, encoder=CachedEncoder(one.encoder, cache_folder() / "features"))
        for one in readers
    ]
