"""WordPiece in a graph, against the tokenizers library."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from mpd.encoders.cpu import open_session
from mpd.export.graph import INT64
from mpd.portable.operators import StandardGraph
from mpd.portable.prompts import Tokens
from mpd.portable.wordpiece import retokenised
from tests.stored_folders import stored

PIECES = "[UNK] a b e ab abab ##a ##b ##ba ##abb ##e # . 猫 ß ##ß ᄒ ##ᅡ 😀 i"
PARTS = [*"aAbBeÉ .#x猫ßİ하😀\t\x02\u0301\u3000", "ab", "ba", "a" * 49]


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    target = Tokenizer(models.WordPiece({piece: id for id, piece in enumerate(PIECES.split())}))
    target.normalizer, target.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    source, g = (
        Tokenizer.from_str(stored("plain").first.embedder.first.encoder.tokenizer.to_str()),
        StandardGraph(),
    )
    found = retokenised(g, Tokens.read(g, "input_ids", "mask"), source, target, 10_000, "")
    g.output("ids", g("Where", found.present, found.ids, -1), ["texts", "pieces"], INT64)
    g.write(path := tmp_path_factory.mktemp("wordpiece") / "model.onnx")
    source.enable_padding()
    return source, open_session(path, 1), target


@settings(max_examples=400, deadline=None, derandomize=True)
@given(
    st.lists(
        st.lists(st.sampled_from(PARTS) | st.characters(codec="utf-8", max_codepoint=0x33FFF)).map("".join),
        min_size=1,
        max_size=3,
    )
)
def test_byte_level_tokens_become_those_of_wordpiece(tokenizers, texts):
    source, session, target = tokenizers
    rows = source.encode_batch(texts)
    feed = {"input_ids": [row.ids for row in rows], "mask": [row.attention_mask for row in rows]}
    (found,) = session.run(None, {name: np.array(values, np.int64) for name, values in feed.items()})
    assert [row[row >= 0].tolist() for row in found] == [row.ids for row in target.encode_batch(texts)]
