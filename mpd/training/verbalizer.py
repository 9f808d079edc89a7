"""The verbalizer: label words are tokenised, expanded and calibrated, and folded into the head's rows."""

from collections.abc import Sequence

import numpy as np

from mpd.encoders import Encoder
from mpd.errors import MPDError
from mpd.head import LabelWords
from mpd.prompts import MASK

NEIGHBOURS = 10  # words that expansion averages
MIN_RATIO = 0.2  # below this share of the mean, dividing by an empty text's logit is unsafe

Pieces = list[list[tuple[int, ...]]]  # token ids, for each template and word


def verbalize(
    encoder: Encoder,
    templates: Sequence[str],
    words: Sequence[Sequence[str]],
    empty: np.ndarray,
    expand: bool,
    as_in_paper: bool = False,
) -> LabelWords:
    """Score each class by the language model's logits for its `words` at the mask.

    `empty[P, H]` is the transformed state of an empty text, whose scores are subtracted. `expand` adds each
    word's nearest words. The paper uses only a word's first piece, and divides by the empty text's scores.
    """
    spellings = [word for of_class in words for word in of_class]
    classes = np.repeat(np.arange(len(words)), list(map(len, words)))
    spaces = [" " * template.partition(MASK)[0][-1:].isspace() for template in templates]
    pieces = [[_token_ids(encoder, space + word) for word in spellings] for space in spaces]
    if clash := _first_clash(pieces, classes):
        both = " and ".join(repr(spellings[index]) for index in clash)
        raise MPDError(f"The model can't tell the label words {both} apart. Give one class another word.")
    if as_in_paper:
        firsts = [[_token_ids(encoder, word)[:1] for word in spellings]] * len(pieces)
        pieces = pieces if _first_clash(firsts, classes) else firsts

    mixes = _mixes(encoder, pieces, expand)
    share, folded = 1 / (len(pieces) * np.bincount(classes)[classes]), []
    for of_template, state in zip(pieces, empty, strict=True):
        sizes = [len(mixes[ids][0]) for ids in of_template]
        rows, biases = encoder.word_rows(np.concatenate([mixes[ids][0] for ids in of_template]))
        weights = np.concatenate([mixes[ids][1] for ids in of_template]) * np.repeat(share, sizes)
        baseline = rows @ state + biases
        if as_in_paper and baseline.min() > MIN_RATIO * abs(baseline.mean()):
            weights *= baseline.mean() / baseline
        else:
            biases = biases - baseline
        terms = np.column_stack([rows, biases]) * weights[:, None]
        folded.append(np.add.reduceat(terms, np.cumsum(sizes) - sizes))
    stacked = np.array(folded, np.float32)
    return LabelWords(stacked[..., :-1].copy(), stacked[..., -1].copy(), classes, spellings)


def _token_ids(encoder: Encoder, word: str) -> tuple[int, ...]:
    encoding = encoder.tokenizer.encode(word, add_special_tokens=False)
    # SentencePiece may give a lone word-start mark, which says nothing about the word.
    ids = [id_ for id_, token in zip(encoding.ids, encoding.tokens, strict=True) if token not in ("▁", "Ġ")]
    if not ids or encoder.spec.special.unknown in ids:
        raise MPDError(
            f"{encoder.spec.model} can't spell the label word {word.strip()!r}. Choose another word or model."
        )
    return tuple(ids)


def _first_clash(pieces: Pieces, classes: np.ndarray) -> tuple[int, int] | None:
    """Two words of different classes that have the same tokens, if there are any."""
    for of_template in pieces:
        seen: dict[tuple[int, ...], int] = {}
        for index, ids in enumerate(of_template):
            other = seen.setdefault(tuple(sorted(ids)), index)
            if classes[other] != classes[index]:
                return other, index
    return None


def _mixes(
    encoder: Encoder, pieces: Pieces, expand: bool
) -> dict[tuple[int, ...], tuple[np.ndarray, np.ndarray]]:
    """For each word, the tokens whose logits are averaged, and their weights."""
    mixes = {ids: (np.array(ids), np.full(len(ids), 1 / len(ids))) for words in pieces for ids in words}
    if expand and (whole := [ids for ids in mixes if len(ids) == 1]):
        nearest, cosines = encoder.neighbours(np.array(whole)[:, 0], NEIGHBOURS)
        weights = np.exp(cosines) / np.exp(cosines).sum(axis=1, keepdims=True)
        mixes.update(zip(whole, zip(nearest, weights, strict=True), strict=True))
    return mixes
