"""Label-word search: one word a class, ranked as whole assignments, or a group of words a class.

A word's rise in a class is its mean logit on that class's rows, minus the mean over the classes.
"""

import numpy as np

from mpd.encoders import Encoder

LIKELY = 200  # words that are likeliest at a class's masks; a rare word's rise is mostly noise
SHORTLIST = 30  # of those, the ones with the highest rise, which the beam search tries
BEAM = 50  # assignments kept from one class to the next
GROUP = 5  # words for a broad class
_BLOCK = 8192  # words scored at once


class WholeWords:
    """The whole words that are one token where they follow a space."""

    def __init__(self, encoder: Encoder) -> None:
        tokenizer, self.encoder = encoder.tokenizer, encoder
        decoded = tokenizer.decode_batch([[token] for token in range(tokenizer.get_vocab_size())])
        words = sorted(word for word in {word.strip().lstrip("▁Ġ") for word in decoded} if word.isalpha())
        tokens = [
            found.ids
            for found in tokenizer.encode_batch_fast([f" {word}" for word in words], add_special_tokens=False)
        ]
        whole = {
            ids[0]: word
            for word, ids in zip(words, tokens, strict=True)
            if len(ids) == 1
            and ids[0] != encoder.spec.special.unknown
            and (len(word) > 1 or not word.isascii())
        }
        self.ids, self.words = np.array(list(whole)), list(whole.values())

    def logits(self, states: np.ndarray) -> np.ndarray:
        """`[N, words]`, from transformed `states[N, H]`."""
        blocks = map(self.encoder.word_rows, np.split(self.ids, range(_BLOCK, len(self.ids), _BLOCK)))
        return np.hstack([states @ rows.T + biases for rows, biases in blocks])


def word_groups(logits: np.ndarray, targets: np.ndarray, words: list[str]) -> list[list[str]]:
    """Several words for each class, which suits broad classes: those with the highest rise over noise."""
    labels, logits = targets.argmax(axis=1), logits - logits.mean(axis=1, keepdims=True)
    means = _class_means(logits, targets)
    rises = (means - means.mean(axis=0)) / ((logits - means[labels]).std(axis=0) + 1e-6)
    spellings = _case_groups(words)
    size, unused, groups = min(GROUP, (spellings.max() + 1) // len(means)), np.arange(len(words)), []
    for mean, rise in zip(means, rises, strict=True):
        ranked = _likely_by_rise(unused, mean, rise)
        chosen = ranked[np.sort(np.unique(spellings[ranked], return_index=True)[1])[:size]]
        groups.append([words[word] for word in chosen])
        unused = unused[~np.isin(spellings[unused], spellings[chosen])]
    return groups


def rank_assignments(logits: np.ndarray, targets: np.ndarray, words: list[str]) -> list[list[str]]:
    """Lists of a word for each class, those with the least training loss first.

    The head centres its scores, so a word counts by how far it rises in a class, not by how common it is.
    """
    labels, means = targets.argmax(axis=1), _class_means(logits, targets)
    centred, rises = logits - means.mean(axis=0), means - means.mean(axis=0)
    spellings = _case_groups(words)

    shortlists: list[np.ndarray] = []
    for mean, rise in zip(means, rises, strict=True):
        unused = np.flatnonzero(~np.isin(spellings, [spellings[options[0]] for options in shortlists]))
        shortlists.append(_likely_by_rise(unused, mean, rise)[:SHORTLIST])

    # Beam search over the classes: each tries its shortlist while the other classes' words stay fixed.
    beam = np.array([[options[0] for options in shortlists]])
    for index, options in enumerate(shortlists):
        others = np.delete(beam, index, axis=1)
        rest = np.logaddexp.reduce(centred[:, others], axis=2)  # [N, beam]
        own = np.take_along_axis(centred, beam[:, labels].T, axis=1)
        tried = centred[:, None, options]
        right = np.where((labels == index)[:, None, None], tried, own[..., None])
        losses = (np.logaddexp(rest[..., None], tried) - right).mean(axis=0)  # [beam, options]
        losses[(spellings[others][..., None] == spellings[options]).any(axis=1)] = np.inf
        best = np.argsort(losses, axis=None, kind="stable")[: min(BEAM, np.isfinite(losses).sum())]
        parents, chosen = np.unravel_index(best, losses.shape)
        beam = beam[parents]
        beam[:, index] = options[chosen]
    return [[words[word] for word in assignment] for assignment in beam]


def _class_means(logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    labels = targets.argmax(axis=1)
    return np.stack([logits[labels == index].mean(axis=0) for index in range(targets.shape[1])])


def _case_groups(words: list[str]) -> np.ndarray:
    """An id for each word. Words that differ only in letter case share one."""
    return np.unique([word.casefold() for word in words], return_inverse=True)[1]


def _likely_by_rise(unused: np.ndarray, mean: np.ndarray, rise: np.ndarray) -> np.ndarray:
    """A class's likeliest words among `unused`, those that rise most first."""
    likely = unused[np.argsort(-mean[unused], kind="stable")[:LIKELY]]
    return likely[np.argsort(-rise[likely], kind="stable")]
