"""What a static student is fitted from: token vectors and augmented texts."""

import numpy as np

from mpd.encoders.opening import open_encoder
from mpd.export.cache import locate_encoder
from mpd.inference.reader import Reader
from mpd.static.fitting import augmented_texts, token_vectors


def test_a_tokens_vector_is_that_of_a_text_with_only_that_token(tiny_model):
    source = open_encoder(locate_encoder(tiny_model("sentence"), "int8", "cpu"))
    (prompts,), _ = Reader.of(source, "", ["{text}"], True, None).prompts(["storm"])
    found = token_vectors(source)[source.tokenizer.token_to_id("storm")]
    np.testing.assert_allclose(found, source.encode(prompts)["pooled"][0], atol=0.005)


def test_a_truncated_file_of_token_vectors_is_computed_again(tiny_model, tmp_path, monkeypatch):
    source = open_encoder(locate_encoder(tiny_model("sentence"), "int8", "cpu"))
    monkeypatch.setenv("MPD_CACHE", str(tmp_path))
    expected = token_vectors(source)
    (path,) = tmp_path.glob("word-pieces/*.safetensors")
    whole = path.read_bytes()
    for size in 0, 20, len(whole) // 2:
        path.write_bytes(whole[:size])
        assert np.array_equal(token_vectors(source), expected) and path.read_bytes() == whole


def test_augmented_texts_are_one_or_two_spans_or_a_text_with_words_left_out():
    spans = {"a", "b", "c", "a b", "b c", "d", "e"}
    two = {f"{first} {second}" for first in spans for second in spans}
    assert set(augmented_texts(["a b c", "d e", "f"], 20_000, 0)) == spans | two
    assert (
        "a c e" in augmented_texts(["a b c d e"], 2000, 0) and augmented_texts([("a b", "c d")], 10, 0) == []
    )
