"""Compares an export with a reference, on texts and shapes that it was not calibrated on."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mpd.encoders import Encoder
from mpd.encoders.pretrained import Pretrained
from mpd.errors import MPDError
from mpd.prompts import Prompts
from mpd.prompts.layout import build_layouts, sentence_layouts
from mpd.prompts.tokens import build_prompts

MAX_FP32_ERROR = 1e-4  # as a share of the largest value
# In int8, RoBERTa, DistilBERT and the sentence models reach 0.994 or more, XLM-R 0.986 and ModernBERT 0.970.
MIN_COSINE = {"fp32": 0.9999, "fp16": 0.99, "int8": 0.95}

_TEXTS = [
    "No.",
    "A slow start, then it never lets go.",
    "When does the night train to Lisbon leave?",
    "The council approved the new bridge by eleven votes to four.",
    "i ordered the blue one and got a green one, which is 2 sizes too small",
    "Sales of electric vans doubled in the spring, while diesel fell for the ninth month in a row.",
    "The keeper saved a penalty.",
    "We walked up from the harbour, past the school and the shuttered market, until the road gave out. " * 4,
]
_TEMPLATES = ["{text} That is {mask}.", "Subject: {mask}. {text}"]


class MismatchError(MPDError):
    """A build in int8 or fp16 can't be kept, though one in fp32 may be."""


@dataclass(frozen=True)
class Mismatch:
    error: float  # the largest difference, as a share of the largest value
    cosine: float  # the mean cosine similarity over texts, after subtracting the mean vector

    def __str__(self) -> str:
        return f"largest error {self.error:.1e}, centred cosine {self.cosine:.4f}"


def sample_prompts(model: Encoder | Pretrained, texts: Sequence[str], templates: Sequence[str]) -> Prompts:
    spec, tokenizer = model.spec, model.tokenizer
    if spec.masked:
        templates = templates[: None if spec.shares_passes else 1]
        layouts = build_layouts(templates, tokenizer, spec.special, True, spec.max_length)
    else:
        layouts = sentence_layouts("{text}", spec.text_prefix, tokenizer, spec.special, spec.max_length)
    return build_prompts(texts, tokenizer, layouts, spec.max_length)[0][0]


def check_prompts(model: Encoder | Pretrained) -> Prompts:
    """A traced graph gets a long text too, as a trace fixes any branch that depends on the length."""
    long = [] if model.spec.family.graph else [" ".join(_TEXTS * 4)]
    return sample_prompts(model, [*_TEXTS, *long], _TEMPLATES)


def check_export(exported: Encoder, reference: Encoder, name: str = "torch") -> Mismatch:
    """Raise an error unless the two agree. `name` is what the message calls the reference."""
    prompts = check_prompts(reference)
    found, expected = exported.encode(prompts), reference.encode(prompts)
    error = np.max(
        [np.abs(found[name] - values).max() / np.abs(values).max() for name, values in expected.items()]
    )
    mismatch = Mismatch(
        float(error), float(np.min([centred_cosine(found[name], expected[name]) for name in expected]))
    )
    precision = exported.spec.precision
    if not (mismatch.cosine >= MIN_COSINE[precision] and (precision != "fp32" or error <= MAX_FP32_ERROR)):
        differs = f"{exported.spec.model} in {precision} differs from {name} ({mismatch})."
        if precision == "fp32":
            raise MPDError(f"{differs} mpd can't run this model.")
        raise MismatchError(f"{differs} Use --precision fp32.")
    return mismatch


def check_batch_independence(exported: Encoder) -> None:
    """In a traced graph, padding may move a last bit, which int8 can round into a whole step."""
    prompts = sample_prompts(exported, _TEXTS[:4], _TEMPLATES)
    alone = [exported.encode(prompts.take(slice(row, row + 1))) for row in range(len(prompts))]
    for name, values in exported.encode(prompts).items():
        error = np.abs(np.concatenate([one[name] for one in alone]) - values).max()
        if error > MAX_FP32_ERROR * np.abs(values).max():
            raise MismatchError(f"{exported.spec.model} in int8 depends on the batch. Use --precision fp32.")


def centred_cosine(a: np.ndarray, b: np.ndarray) -> float:
    a, b = a - a.mean(axis=0), b - b.mean(axis=0)
    return float(np.mean((a * b).sum(-1) / (np.linalg.norm(a, axis=-1) * np.linalg.norm(b, axis=-1))))
