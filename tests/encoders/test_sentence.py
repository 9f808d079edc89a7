"""A sentence model's own settings, against the sentence-transformers library."""

import json
import shutil

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

from mpd import MPDClassifier, MPDError
from mpd.encoders.checkpoint import load_checkpoint
from mpd.encoders.opening import open_encoder
from mpd.encoders.reference import TorchEncoder
from mpd.encoders.sentence import known_prefix
from mpd.encoders.source import find_model
from mpd.export.cache import locate_encoder
from mpd.inference.reader import Reader
from tests import tiny

pytestmark = pytest.mark.slow

TEXTS = ["rain", "Goal match, then Soup!", "cheese " * 40 + "storm", "Yes? No."]
PROMPT = {"prompts": {"query": "Topic: ", "passage": "review "}, "default_prompt_name": "query"}


@pytest.fixture
def save(tiny_model, tmp_path):
    """Writes a tiny model with sentence-transformers, and gives its folder."""

    def write(*after, kind="sentence", pooling="mean", length=None, include_prompt=True, **options):
        with torch.random.fork_rng():
            body = Transformer(tiny_model(kind), max_seq_length=length)
        modules = [body, Pooling(64, pooling, include_prompt=include_prompt), *after]
        model = SentenceTransformer(modules=modules, device="cpu", **options)
        model.save(str(tmp_path / "model"), create_model_card=False)
        return tmp_path / "model"

    return write


def vectors(encoder, texts=TEXTS, prefix=None):
    reader = Reader.of(encoder, "", ["{text}"], True, None, prefix)
    return encoder.encode(reader.prompts(texts)[0][0])["pooled"]


def dense_modules():
    torch.manual_seed(0)
    return Dense(64, 80), Dense(80, 96, activation_function=torch.nn.GELU()), Dense(96, 24, False, None)


def assert_followed(folder, **prompt):
    encoder = open_encoder(locate_encoder(str(folder), "fp32", "cpu"), "cpu")
    expected = SentenceTransformer(str(folder), device="cpu").encode(TEXTS, **prompt)
    np.testing.assert_allclose(vectors(encoder), expected, atol=2e-5)
    return encoder


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"pooling": "cls"},
        {"pooling": "lasttoken"},
        {"length": 20, **PROMPT},
        {"kind": "roberta", **PROMPT},
    ],
)
def test_poolings_lengths_and_prompts_are_followed(save, options):
    assert_followed(save(**options))


def test_a_prompt_for_classification_is_the_default_and_others_go_by_name_or_text(save):
    folder = save(kind="roberta", prompts={"query": "Topic: ", "classification": "Category | "})
    encoder = assert_followed(folder, prompt_name="classification")
    theirs = SentenceTransformer(str(folder), device="cpu")
    for prefix, prompt in ("query", "Topic: "), ("{mask} {text}:\n", "{mask} {text}:\n"), ("", ""):
        expected = theirs.encode(TEXTS, prompt=prompt)
        np.testing.assert_allclose(vectors(encoder, prefix=prefix), expected, atol=2e-5)
    with pytest.raises(MPDError, match="The text prefix takes"):
        vectors(encoder, prefix="rain " * 600)


@pytest.mark.parametrize(
    ("name", "prefix"),
    [
        ("intfloat/multilingual-e5-large", "query: "),
        ("/cache/models--intfloat--e5-base-v2/snapshots/f52bf8", "query: "),
        ("nomic-ai/modernbert-embed-base", "classification: "),
        ("intfloat/multilingual-e5-large-instruct", ""),
        ("e5-small/all-MiniLM-L6-v2", ""),
        ("phase5-base", ""),
    ],
)
def test_known_prefixes_go_by_the_models_name(name, prefix):
    assert known_prefix(name) == prefix


def test_a_classifier_keeps_the_prefix_that_it_was_trained_with(mpd, tiny_model):
    model, (texts, labels) = shutil.copytree(tiny_model("sentence"), "e5-small-v2"), tiny.examples()
    mpd("train", "train.jsonl", "--model", model, "--precision", "fp32", "--out", "known")
    mpd("train", "train.jsonl", "--model", model, "--precision", "fp32", "--text-prefix", "", "--out", "none")
    known, none = MPDClassifier.load("known"), MPDClassifier.load("none")
    assert (known.text_prefix, none.text_prefix) == ("query: ", "")
    named = MPDClassifier(model=tiny_model("sentence"), text_prefix="query: ", precision="fp32")
    named.fit(texts, labels)
    np.testing.assert_allclose(known.predict_proba(TEXTS), named.predict_proba(TEXTS), atol=1e-4)
    assert np.abs(known.predict_proba(TEXTS) - none.predict_proba(TEXTS)).max() > 0.03


def test_e5_gets_its_prefix_and_matches_sentence_transformers():
    encoder = open_encoder(locate_encoder("intfloat/e5-small-v2", "fp32", "cpu"), "cpu")
    expected = SentenceTransformer("intfloat/e5-small-v2", device="cpu").encode(TEXTS, prompt="query: ")
    np.testing.assert_allclose(vectors(encoder), expected, atol=2e-5)


def test_a_normalised_vector_is_the_same_alone_as_in_a_batch(save):
    encoder = assert_followed(save(*dense_modules(), Normalize()))
    alone = np.concatenate([vectors(encoder, [text]) for text in TEXTS])
    np.testing.assert_allclose(np.linalg.norm(alone, axis=1), 1, atol=1e-6)
    quantised = open_encoder(locate_encoder(encoder.spec.model, "int8", "cpu"), "cpu")
    np.testing.assert_array_equal(
        np.concatenate([vectors(quantised, [t]) for t in TEXTS]), vectors(quantised)
    )


def test_the_older_files_are_followed_and_a_saved_checkpoint_keeps_every_setting(save, tmp_path):
    folder = save(*dense_modules(), Normalize(), **PROMPT)
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 24, "do_lower_case": true}')
    flags = {
        "word_embedding_dimension": 64,
        "pooling_mode_cls_token": True,
        "pooling_mode_mean_tokens": False,
    }
    (folder / "1_Pooling" / "config.json").write_text(json.dumps(flags))
    expected = vectors(assert_followed(folder))
    load_checkpoint(find_model(str(folder))).save(tmp_path / "again")
    np.testing.assert_array_equal(vectors(assert_followed(tmp_path / "again")), expected)


def test_a_model_that_is_to_be_tuned_has_the_same_vectors_once_saved(save, tmp_path):
    checkpoint = load_checkpoint(
        find_model(str(save(*dense_modules(), Normalize(), length=20, pooling="lasttoken"))), pooled=True
    )
    checkpoint.save(tmp_path / "tuned")
    found = vectors(assert_followed(tmp_path / "tuned"))
    np.testing.assert_allclose(found, vectors(TorchEncoder(checkpoint)), atol=2e-5)


@pytest.mark.parametrize(
    ("after", "options", "setting"),
    [
        ([], {"pooling": "max"}, "max pooling"),
        ([], {"pooling": ("cls", "mean")}, "cls and mean pooling"),
        ([Normalize(), Dense(64, 8)], {}, "the modules Transformer, Pooling, Normalize, Dense"),
        ([Dense(64, 8, activation_function=torch.nn.ELU())], {}, "the activation ELU in a Dense module"),
        ([], {"truncate_dim": 8}, "truncate_dim = 8"),
        ([], {"include_prompt": False, **PROMPT}, "include_prompt = false"),
    ],
)
def test_other_settings_are_refused_by_name(save, after, options, setting):
    with pytest.raises(MPDError, match=f"a sentence model with {setting}, which"):
        load_checkpoint(find_model(str(save(*after, **options))))


def test_a_changed_or_missing_pooling_file_is_noticed_despite_the_cache(save):
    folder = save()
    assert_followed(folder)
    (folder / "1_Pooling" / "config.json").write_text('{"pooling_mode_max_tokens": true}')
    with pytest.raises(MPDError, match="max_tokens pooling"):
        locate_encoder(str(folder), "fp32", "cpu")
    shutil.rmtree(folder / "1_Pooling")
    with pytest.raises(MPDError, match=r"lacks 1_Pooling/config\.json"):
        locate_encoder(str(folder), "fp32", "cpu")
