"""Refusing a run that would not fit in memory, before its slow part starts."""

from mpd.dataset import Dataset
from mpd.encoders import EncoderSpec
from mpd.errors import MPDError
from mpd.machine import free_memory

# Bytes at the peak of fitting a head, counted from the arrays that it holds at once.
PER_FEATURE = 4  # a row's features in fp16, twice over while rows are concatenated
PER_COLUMN = 16  # a row of the design matrix in float32, with its blocks, a fold's copy and temporaries
PER_SCORE = 20  # a row's target and score for a class: booleans, weights, logits and temporaries
# For fine-tuning:
COPIES = 4  # of a tuned weight: its gradient, Adam's two moments, and the best so far
STATES = 26  # vectors of the model's width that a layer keeps for each token
SLACK = 1.2


def check_fitting_memory(rows: Dataset, spec: EncoderSpec, templates: int) -> None:
    layers, classes = max(len(spec.layers), 1), len(rows.space.classes)
    features = spec.width * (templates * (layers + 1) if spec.masked else 1)
    per_row = PER_FEATURE * features + PER_COLUMN * layers * spec.width + PER_SCORE * classes
    shots = max(1, (free := free_memory() or 0) // per_row // classes // 2)
    work = f"Training on {len(rows):,} rows in {classes:,} classes"
    _check(work, len(rows) * per_row, free, f"Use fewer rows of each class, as with --shots {shots}.")


def check_tuning_memory(
    spec: EncoderSpec, weights: int, tuned: int, tokens: int, longest: int, free: int | None
) -> None:
    """For a model of `weights` parameters, `tuned` of which learn, in batches of up to `tokens` tokens."""
    states = max(tokens, longest) * spec.depth * (STATES * spec.width + 3 * spec.heads * longest)
    remedy = "Try a smaller --model or, in mpd finetune, --lora 8 or a lower --max-length."
    _check(f"Tuning {spec.model}", int(4 * SLACK * (weights + COPIES * tuned + states)), free, remedy)


def _check(work: str, needed: int, free: int | None, remedy: str) -> None:
    if free and needed > free:
        raise MPDError(
            f"{work} needs about {needed / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB are free. {remedy}"
        )
