"""The static encoder's graph, against a plain sum."""

import numpy as np
import pytest
from tokenizers import normalizers

from mpd.encoders.opening import open_encoder
from mpd.export.cache import locate_encoder
from mpd.inference.reader import Reader
from mpd.prompts.tokens import build_prompts
from mpd.static import bigram_slots
from mpd.static.export import StaticTable, export_static


def test_a_vector_is_the_sum_of_the_texts_tokens_and_known_bigrams(tiny_model, tmp_path):
    source, rng = (
        open_encoder(locate_encoder(tiny_model("sentence"), "int8", "cpu")),
        np.random.default_rng(0),
    )
    rain, cloud = map(source.tokenizer.token_to_id, ("rain", "cloud"))
    tokens, pair = rng.normal(size=(source.tokenizer.get_vocab_size(), 7)), rng.normal(size=(1, 3))
    export_static(
        StaticTable(tokens, pair, bigram_slots(np.array([[rain, cloud]]))[0, 1:]), source, tmp_path / "e"
    )

    encoder, texts = open_encoder(str(tmp_path / "e")), ["rain cloud soup rain cloud", "cloud rain", "x"]
    (prompts,), _ = Reader.of(encoder, "", ["{text}"], True, None).prompts(texts)
    for text, found in zip(texts, encoder.encode(prompts)["pooled"], strict=True):
        ids = [*source.spec.special.start, *source.tokenizer.encode(text).ids, *source.spec.special.end]
        expected = tokens[ids].sum(axis=0) + text.count("rain cloud") * np.pad(pair[0], (0, 4))
        np.testing.assert_allclose(found, expected / np.sqrt(len(ids)), atol=0.03)


@pytest.mark.parametrize("lowercase", [True, False])
def test_texts_that_skip_preparation_have_the_tokens_of_prepared_ones(tiny_model, lowercase):
    source = open_encoder(locate_encoder(tiny_model("sentence"), "int8", "cpu"))
    source.tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    reader = Reader.of(source, "", ["{text}"], True, None)
    ascii_texts = [
        form.format(chr(code)) for code in range(128) for form in ("RAIN{}FROST", "{0}so{0}{0}up {0}")
    ]
    for text in "so\xadup", "It was  great!", "rain \x1b[0m frost", *ascii_texts:
        (expected,), _ = build_prompts(
            reader.prepared([text]), source.tokenizer, reader.layouts, reader.max_length
        )
        assert np.array_equal(reader.prompts([text])[0][0].input_ids, expected.input_ids), repr(text)
