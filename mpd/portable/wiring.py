"""Which of a graph's inputs gives each slot of each template its tokens."""

from dataclasses import replace

from tokenizers.normalizers import NFC

from mpd.inference.embedder import Embedder
from mpd.inference.reader import Reader
from mpd.portable.inputs import Input, reads_spaces
from mpd.portable.operators import StandardGraph
from mpd.portable.prompts import Tokens
from mpd.portable.vocabulary import is_byte_level, spellings
from mpd.portable.wordpiece import retokenised
from mpd.prompts.tokens import CHARACTERS_PER_TOKEN
from mpd.prompts.words import word_cache

# It follows a full stop that was added for the masked model, and that the sentence model must not see.
# Preparation has removed any control code from the text itself.
_MARKER = "\x01"


def input_names(index: int) -> tuple[str, str]:
    """The names of the ids and the mask of a graph's input, counted from 0."""
    suffix = f"_{index + 1}" if index else ""
    return f"input_ids{suffix}", f"attention_mask{suffix}"


class Wiring:
    """Declares a graph's inputs as they are needed. Slots that tokenise a text alike share one."""

    def __init__(self, g: StandardGraph, embedder: Embedder) -> None:
        self._g, self._embedder = g, embedder
        self._derived = [one for one in embedder.readers[1:] if _can_derive(embedder, one)]
        self._marker = _MARKER if self._derived and embedder.first.preparation.full_stops[0] else ""
        self._known: dict[tuple[int, int, bool], Tokens] = {}
        self.declared: dict[Input, Tokens] = {}

    def tokens(self, reader: Reader, text: int, space: bool) -> Tokens:
        if (key := (id(reader), text, space)) not in self._known:
            self._known[key] = (
                self._derive(reader) if reader in self._derived else self._read(reader, text, space)
            )
        return self._known[key]

    def _read(self, reader: Reader, text: int, space: bool) -> Tokens:
        g, marker = self._g, self._marker * (reader is self._embedder.first)
        wanted = Input.of(reader, text, space, self._embedder.pairs, marker)
        if wanted not in self.declared:
            self.declared[wanted] = Tokens.read(g, *input_names(len(self.declared)))
        tokens = self.declared[wanted]
        if not marker:
            return tokens
        is_marker = g("Equal", tokens.ids, spellings(reader.encoder.tokenizer).index(marker.encode()))
        return Tokens.of(g, tokens.ids, g("And", tokens.present, g("Not", is_marker)))

    def _derive(self, reader: Reader) -> Tokens:
        tokenizers = self._embedder.first.encoder.tokenizer, reader.encoder.tokenizer
        first, characters = next(iter(self.declared.values())), reader.max_length * CHARACTERS_PER_TOKEN
        return retokenised(self._g, first, *tokenizers, characters, self._marker)

    def texts(self, reader: Reader) -> list[tuple[Tokens, bool]]:
        """Each text that the reader reads, once, with whether it lacks a leading space that would matter."""
        slots = sorted(slot for one in reader.layouts for slot in zip(one.texts, one.spaces, strict=True))
        matters = reads_spaces(reader.encoder.tokenizer)
        return [
            (self.tokens(reader, text, space), matters and not space) for text, space in dict(slots).items()
        ]


def _can_derive(embedder: Embedder, reader: Reader) -> bool:
    """Whether the graph can make this reader's tokens from those of the first."""
    source, steps = embedder.first.encoder.tokenizer, embedder.first.preparation
    return (
        not embedder.pairs
        and reader.preparation == replace(steps, full_stops=(False, False))
        and (steps.normalise or not steps.full_stops[0])
        and word_cache(reader.encoder.tokenizer) is not None
        and is_byte_level(source)
        and isinstance(source.normalizer, NFC | None)
        and sum(_MARKER.encode() in piece for piece in spellings(source)) == 1
    )
