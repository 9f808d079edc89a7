"""A portable tokenizer prepares a raw text as the library does."""

from dataclasses import replace
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers

from mpd.characters import mostly_capitals, plain_spacing
from mpd.portable.inputs import Input
from mpd.portable.vocabulary import spellings
from mpd.prompts.preparation import Preparation
from mpd.storage.loading import load_classifier

PARTS = [*"ab é1.,!?-\"')*%_\t\n\r\xa0\u200b\u200d\u2028\x1c猫か😀—…。", "e\u0301", "\x1b[1m", "rain", "می"]


@pytest.fixture(scope="module")
def both(tiny_folder):
    """A function that gives a byte-level reader, whose tokens show every character, and its portable form."""
    original = load_classifier(tiny_folder, "cpu").first.embedder.first

    @cache
    def make(full_stop, space):
        reader = replace(original, preparation=Preparation(True, (full_stop, False)))
        return reader, Tokenizer.from_str(Input.of(reader, 0, space, False).tokenizer)

    return make


@settings(max_examples=600, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(PARTS), max_size=9).map("".join), st.booleans(), st.booleans())
def test_a_raw_text_gets_the_tokens_of_the_prepared_text(both, text, full_stop, space):
    reader, portable = both(full_stop, space)
    found = portable.encode(text).ids  # no text may make it fail
    if plain_spacing(text).strip() and not mostly_capitals(text):
        assert found == reader.encoder.tokenizer.encode(" " * space + reader.prepared([text])[0].strip()).ids


def test_a_vocabulary_with_maltese_letters_is_not_read_as_bytes():
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in ("Ġ", "Ċ", "▁Это")]))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    assert [piece.decode() for piece in spellings(tokenizer)] == ["Ġ", "Ċ", " Это"]
