"""One real model, downloaded from the hub: distilroberta-base."""

import numpy as np
import pytest
import torch
import transformers

from mpd import MPDClassifier, demo
from mpd.encoders.opening import open_encoder
from mpd.export.cache import locate_encoder
from mpd.inference.embedder import Embedder
from mpd.inference.reader import Reader

pytestmark = pytest.mark.slow

MODEL = "distilbert/distilroberta-base"
NEW_LABELS = ["billing", "delivery", "account", "defect"] * 2


def test_fp32_matches_transformers():
    encoder, texts = open_encoder(locate_encoder(MODEL, "fp32", "cpu"), "cpu"), demo.new_texts()[:3]
    embedder = Embedder([Reader.of(encoder, "", ["{text} It was {mask}."], True, None)])
    found = embedder.encode(embedder.tokenize(texts).prompts)["states"][:, 0, -1]
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    batch = tokenizer([f"{text} It was <mask>." for text in texts], padding=True, return_tensors="pt")
    with torch.no_grad():
        states = transformers.AutoModel.from_pretrained(MODEL)(**batch).last_hidden_state
    np.testing.assert_allclose(found, states[batch.input_ids == tokenizer.mask_token_id], atol=1e-4)


def test_it_routes_the_demos_messages_in_int8():
    classifier, texts = MPDClassifier(model=MODEL, device="cpu").fit(*demo.examples()), demo.new_texts()
    assert classifier.score(texts, NEW_LABELS) >= 0.75
    alone = np.concatenate([classifier.predict_proba([text]) for text in texts])
    np.testing.assert_array_equal(alone, classifier.predict_proba([*texts, "Hello again. " * 300])[:-1])


def test_label_words_alone_tell_sport_from_politics():
    texts = ["The striker scored twice in the cup final.", "Parliament passed the election law."]
    classifier = MPDClassifier(model=MODEL, device="cpu").fit(classes=["sports", "politics"])
    assert classifier.predict(texts).tolist() == ["sports", "politics"]


def test_label_words_that_contradict_the_labels_are_left_out(caplog):
    texts, labels = demo.examples()
    swapped = {"billing": "delivery", "delivery": "billing"}
    rows = [(text, swapped[label]) for text, label in zip(texts, labels, strict=True) if label in swapped]
    classifier = MPDClassifier(model=MODEL, device="cpu").fit(*zip(*rows, strict=True))
    assert classifier.choices_["label_words"] == [] and "Are labels swapped?" in caplog.text
