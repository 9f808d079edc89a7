"""Remembered words give the tokenizer's own tokens."""

import random
import string

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from mpd.prompts import words

PIECES = ["[UNK]", "rain", "Rain", "##ing", "cafe", "猫", "σ", "ς", *string.ascii_letters, *"'.,-"]
LONG = ["rainrain", "##rainrain", "rainrainr", "rainrainrainrai", "rainrainrainrain"]  # around 8 and 16 bytes
PARTS = [*PIECES, "RAIN", "café", "cafe\u0301", "\u0301", "Σ", " ", "  ", "\n", "\t", "\x1c", "\0", "a" * 101]


def word_pieces(lowercase):
    vocabulary = dict.fromkeys([*PIECES, *LONG, *(f"##{letter}" for letter in string.ascii_lowercase)])
    tokenizer = Tokenizer(
        models.WordPiece({piece: at for at, piece in enumerate(vocabulary)}, unk_token="[UNK]")
    )
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return tokenizer


@pytest.mark.parametrize("tokenizer", [word_pieces(True), word_pieces(False)], ids=["uncased", "cased"])
@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.lists(st.lists(st.sampled_from(PARTS) | st.just(" ") | st.text(max_size=2)).map("".join), min_size=1)
)
def test_any_text_has_the_tokenizers_tokens(tokenizer, texts):
    expected = [tokenizer.encode(text).ids for text in texts]
    cache = words.word_cache(tokenizer)
    for ids, counts in (
        words.token_ids(texts, tokenizer),
        cache.table.token_ids(texts, cache.__getitem__),
    ):
        assert ids.tolist() == [token for row in expected for token in row]
        assert counts.tolist() == list(map(len, expected))


def test_many_texts_have_the_tokens_that_each_has_alone():
    rng, tokenizer = random.Random(0), word_pieces(True)
    texts = ["".join(rng.choices([*PARTS, *LONG, *" " * 20], k=rng.randrange(12))) for _ in range(2000)]
    ids, counts = words.token_ids(texts, tokenizer)
    found = np.split(ids, counts.cumsum()[:-1])
    assert [row.tolist() for row in found] == [tokenizer.encode(text).ids for text in texts]


def test_a_token_that_spans_words_is_still_found():
    tokenizer = word_pieces(True)
    tokenizer.add_tokens(["rain cafe"])
    assert words.token_ids(["rain cafe"], tokenizer)[0].tolist() == [tokenizer.token_to_id("rain cafe")]


def test_the_memory_of_words_is_bounded(monkeypatch):
    monkeypatch.setattr(words, "MAX_WORDS", 5)
    tokenizer, text = word_pieces(True), " ".join([*string.ascii_lowercase, "b" * 50])
    assert words.token_ids([text], tokenizer)[0].tolist() == tokenizer.encode(text).ids
    assert len(words.word_cache(tokenizer)) <= 5 and "b" * 50 not in words.word_cache(tokenizer)
