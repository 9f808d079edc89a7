"""`Embedder`: texts in, features out."""

from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from mpd.dataset import Dataset, Features
from mpd.encoders import Encoder
from mpd.encoders.cached import CachedEncoder
from mpd.encoders.hosted import TextEncoder
from mpd.errors import MPDError, NonFiniteError
from mpd.export.cache import cache_folder
from mpd.inference.reader import Reader
from mpd.prompts import Prompts
from mpd.texts import Text

BLOCK = 4096  # texts that are tokenised, and sorted by length, at once
MAX_WINDOWS = 256


@dataclass(frozen=True)
class Tokenized:
    """Tokenised texts. The prompts have one row for each distinct text, window or draw of demonstrations."""

    prompts: list[Prompts]  # for each pass of each reader
    rows: np.ndarray  # [N, windows or draws]: each text's rows of the prompts, padded with -1
    cut: np.ndarray  # [N], whether the text was too long to be read whole
    texts: Sequence[Text]

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def lengths(self) -> np.ndarray:
        """Each text's number of tokens, over all its passes and windows."""
        return np.append(sum(prompts.lengths for prompts in self.prompts), 0)[self.rows].sum(axis=1)

    def take(self, texts: np.ndarray) -> "Tokenized":
        rows = self.rows[texts]
        used = np.unique(rows[rows >= 0])
        renumbered = np.where(rows < 0, -1, np.searchsorted(used, rows))
        taken = [prompts.take(used) for prompts in self.prompts]
        return Tokenized(taken, renumbered, self.cut[texts], [self.texts[index] for index in texts.tolist()])

    def by_text(self, values: np.ndarray) -> np.ndarray:
        """Average values for the rows of the prompts into one for each text."""
        total = values[self.rows[:, 0]]
        if self.rows.shape[1] == 1:
            return total
        for rows in self.rows.T[1:]:
            total[rows >= 0] += values[rows[rows >= 0]]
        return (total.T / (self.rows >= 0).sum(axis=1).astype(np.float32)).T


@dataclass(frozen=True)
class Embedder:
    """Runs texts through one or more language models, and puts their features side by side.

    Most callers need only `embed`. Scoring calls `tokenize` and `encode` apart, to batch by tokens.
    """

    readers: Sequence[Reader]
    pairs: bool = False  # whether each text is a pair
    windows: int = 1  # the most windows in which a long text is read

    @property
    def first(self) -> Reader:
        """The main model's reader. Any others add a sentence vector, or the members of an ensemble."""
        return self.readers[0]

    @property
    def pass_encoders(self) -> list[Encoder]:
        """The encoder for each of `Tokenized.prompts`."""
        return [reader.encoder for reader in self.readers for _ in reader.layouts]

    def embed(self, texts: Sequence[Text], progress: bool = False) -> Features:
        """The features of any number of texts, in fp16, the precision in which they are stored."""
        features: dict[str, np.ndarray] = {}
        for rows, tokenized in self.in_blocks(texts, "Encoding" if progress else None):
            for name, values in self.encode(tokenized.prompts).items():
                if not np.isfinite(values).all():
                    raise NonFiniteError(
                        "The model gave NaN or infinite states. Train with --precision fp32."
                    )
                if name not in features:
                    features[name] = np.empty((len(texts), *values.shape[1:]), np.float16)
                features[name][rows] = tokenized.by_text(values)
        return features

    def embedded(self, rows: Dataset, progress: bool = False) -> Dataset:
        """The rows with this embedder's features, beside any others that they have."""
        return replace(rows, features={**rows.features, **self.embed(rows.texts, progress)})

    def cached(self) -> "Embedder":
        """The same embedder, which looks for a text's features on disk before it runs the model."""
        readers = [
            reader
            if isinstance(reader.encoder, CachedEncoder | TextEncoder)  # a hosted one has its own cache
            else replace(reader, encoder=CachedEncoder(reader.encoder, cache_folder() / "features"))
            for reader in self.readers
        ]
        return replace(self, readers=readers)

    def unreadable(self, texts: Sequence[Text], scripts: Collection[int] = ()) -> np.ndarray:
        """`[N]`: the texts that none of the models can read, even after training on texts in `scripts`."""
        return np.all([reader.unreadable(texts, scripts) for reader in self.readers], axis=0)

    def tokenize(self, texts: Sequence[Text]) -> Tokenized:
        """Tokenise one or more texts. Repeats are tokenised, and later encoded, once."""
        if not 1 <= self.windows <= MAX_WINDOWS:
            raise MPDError(f"windows is a number from 1 to {MAX_WINDOWS}, not {self.windows}.")
        distinct: dict[Text, int] = {}
        readers, rows = self.readers, np.full((len(texts), self.windows), -1, np.int64)
        if self.windows == 1:
            rows[:, 0] = [distinct.setdefault(text, len(distinct)) for text in texts]
        else:
            before_split, _ = self.first.preparation.for_windows()  # it strips HTML and quotes
            readers = [replace(one, preparation=one.preparation.for_windows()[1]) for one in readers]
            for index, text in enumerate(map(before_split, texts)):
                windows = readers[0].windows(text, self.windows)
                rows[index, : len(windows)] = [distinct.setdefault(one, len(distinct)) for one in windows]
        if (draws := self.first.draws) > 1:
            rows = rows * draws + np.arange(draws)
        built = [reader.prompts(list(distinct)) for reader in readers]
        cut = np.zeros(len(distinct) * draws + 1, bool)  # the last entry is for the padding of -1
        for _, by_reader in built:
            cut[:-1] |= by_reader
        every_pass = [prompts for passes, _ in built for prompts in passes]
        return Tokenized(every_pass, rows, np.logical_or.reduce(cut[rows], axis=1), texts)

    def encode(self, prompts: Sequence[Prompts]) -> Features:
        """float32 features for each row of `Tokenized.prompts`."""
        passes = zip(self.pass_encoders, prompts, strict=True)
        return join_passes([encoder.encode(rows) for encoder, rows in passes])

    def in_blocks(self, texts: Sequence[Text], title: str | None) -> Iterator[tuple[np.ndarray, Tokenized]]:
        """Tokenised blocks, with their indices in `texts`. With a `title`, they drive a progress bar."""
        if title is None:
            yield from self._prefetched(texts)
            return
        from tqdm import tqdm

        with tqdm(desc=title, total=len(texts), unit="text", delay=2, leave=False, disable=None) as bar:
            for rows, block in self._prefetched(texts):
                longest_first = np.argsort(-block.lengths, kind="stable")
                parts = np.array_split(longest_first, min(32, -(-len(block) // 32)))
                if isinstance(encoder := self.first.encoder, TextEncoder):
                    parts = np.split(longest_first, range(encoder.step, len(block), encoder.step))
                for part in parts:
                    yield rows[part], block.take(part)
                    bar.update(len(part))

    def _prefetched(self, texts: Sequence[Text]) -> Iterator[tuple[np.ndarray, Tokenized]]:
        """While the caller runs the model on one block, a thread tokenises the next."""
        with ThreadPoolExecutor(1) as pool:
            ahead = None
            for start in range(0, len(texts), BLOCK):
                block = ahead.result() if ahead else self.tokenize(texts[:BLOCK])
                if following := texts[start + BLOCK : start + 2 * BLOCK]:
                    ahead = pool.submit(self.tokenize, following)
                yield start + np.arange(len(block)), block


def join_passes(outputs: Sequence[Features]) -> Features:
    """The features of several passes as one, with their templates side by side."""
    if len(outputs) == 1:
        return outputs[0]
    names = dict.fromkeys(name for output in outputs for name in output)
    return {name: np.concatenate([o[name] for o in outputs if name in o], axis=1) for name in names}
