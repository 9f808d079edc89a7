"""Families with no hand-written graph, which go through torch's exporter, against transformers."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer
from transformers import (
    AutoModel,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    AutoModelForTextEncoding,
    AutoTokenizer,
)

from mpd import MPDClassifier, MPDError
from mpd.encoders.opening import open_encoder
from mpd.encoders.source import find_model
from mpd.export.cache import locate_encoder
from mpd.export.check import centred_cosine
from mpd.export.encoder import read_model, write_encoder
from tests import tiny
from tests.export.test_export import TEXTS, encode, exported

pytestmark = pytest.mark.slow

DEBERTA = {
    "relative_attention": True,
    "position_buckets": 16,
    "pos_att_type": ["p2c", "c2p"],
    "share_att_key": True,
    "pooler_hidden_size": 32,
}
DECODER = {"num_key_value_heads": 1, "head_dim": 16}
GEMMA = {
    **DECODER,
    "use_bidirectional_attention": True,
    "sliding_window": 32,
    "layer_types": ["sliding_attention", "full_attention"],
}


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("deberta-v2", DEBERTA),
        ("electra", {}),
        ("albert", {"embedding_size": 16}),
        ("bert", {"hidden_act": "relu"}),
    ],
)
def test_a_masked_model_gives_the_logits_of_transformers(tmp_path, model_type, settings):
    folder = tiny.write_other_model(
        model_type, AutoModelForMaskedLM, tmp_path, **{"embedding_size": 32} | settings
    )
    encoder, tokenizer = exported(str(folder), "fp32"), AutoTokenizer.from_pretrained(folder)
    rows, biases = encoder.word_rows(np.arange(len(tokenizer)))
    found = encode(encoder, ["{text} It was {mask}."], TEXTS)["transformed"][:, 0] @ rows.T + biases
    inputs = tokenizer([f"{text} It was <mask>." for text in TEXTS], padding=True, return_tensors="pt")
    logits = AutoModelForMaskedLM.from_pretrained(folder)(**inputs).logits.detach()
    np.testing.assert_allclose(found, logits[inputs.input_ids == tokenizer.mask_token_id], atol=1e-4)


@pytest.mark.parametrize(
    ("model_type", "auto", "settings", "pooling"),
    [
        ("qwen3", AutoModel, DECODER, "lasttoken"),
        ("gemma3_text", AutoModel, GEMMA, "mean"),
        ("convbert", AutoModel, {"embedding_size": 32}, "cls"),  # padding changes its states
        ("gpt2", AutoModel, {"frame": False}, "lasttoken"),
        ("t5", AutoModelForTextEncoding, {"d_ff": 48, "d_kv": 16}, "mean"),
    ],
)
def test_an_embedder_matches_sentence_transformers_and_its_int8_ignores_the_batch(
    tmp_path, model_type, auto, settings, pooling
):
    body = Transformer(str(tiny.write_other_model(model_type, auto, tmp_path / "body", **settings)))
    torch.manual_seed(0)
    theirs = SentenceTransformer(
        modules=[body, Pooling(32, pooling), Dense(32, 24), Normalize()], device="cpu"
    )
    theirs.save(folder := str(tmp_path / "model"), create_model_card=False)
    texts = [*TEXTS, *tiny.examples(2)[0]]
    expected = theirs.encode(texts, batch_size=1)
    np.testing.assert_allclose(encode(exported(folder, "fp32"), [], texts)["pooled"], expected, atol=2e-5)

    int8, texts = exported(folder, "int8"), [*texts, ""]
    together = encode(int8, [], texts)["pooled"]
    assert centred_cosine(together[:-1], expected) > 0.95 and np.isfinite(together).all()
    np.testing.assert_array_equal(np.concatenate([encode(int8, [], [t])["pooled"] for t in texts]), together)


@pytest.mark.parametrize(("model_type", "settings"), [("deberta-v2", DEBERTA), ("llama", DECODER)])
def test_a_tuned_classifier_gives_its_logits(tmp_path, model_type, settings):
    folder = str(tiny.write_other_model(model_type, AutoModelForSequenceClassification, tmp_path, **settings))
    last = read_model(replace(find_model(folder), with_head=True)).classifier
    encoder = open_encoder(locate_encoder(folder, "fp32", "cpu", with_head=True), "cpu")
    inputs = AutoTokenizer.from_pretrained(folder)(TEXTS, padding=True, return_tensors="pt")
    expected = AutoModelForSequenceClassification.from_pretrained(folder)(**inputs).logits.detach()
    found = encode(encoder, [], TEXTS)["pooled"] @ last.weight.T + last.bias
    np.testing.assert_allclose(found, expected, atol=2e-5)


def test_a_classifier_is_trained_and_saved_on_a_traced_model(tmp_path):
    model = tiny.write_other_model("deberta-v2", AutoModelForMaskedLM, tmp_path / "model", **DEBERTA)
    texts, labels = tiny.examples()
    MPDClassifier(model=model).fit(texts, labels).save(tmp_path / "topics")
    loaded = MPDClassifier.load(tmp_path / "topics")
    assert loaded.precision == "int8" and loaded.score(texts, labels) > 0.8


def test_a_failed_trace_is_one_error_and_prints_nothing(tmp_path, capfd):
    model = read_model(find_model(str(tiny.write_other_model("deberta-v2", AutoModel, tmp_path, **DEBERTA))))
    model.model.embeddings.register_forward_hook(lambda _, inputs, x: torch.special.i0(x))  # not in ONNX
    with pytest.raises(MPDError, match=r"torch can't export .*aten::i0"):
        write_encoder(model, "fp32", tmp_path)
    assert capfd.readouterr().out == ""


def test_a_repositorys_code_is_never_run(tmp_path, caplog):
    folder = tiny.write_other_model("electra", AutoModel, tmp_path / "model")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((folder / "config.json").read_text())
    config |= {"auto_map": {"AutoConfig": "own.Config", "AutoModelForMaskedLM": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(config))
    assert read_model(find_model(str(folder))).spec.pooling == "mean" and "never runs" in caplog.text
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "own"}))
    with pytest.raises(MPDError, match="needs code from its repository"):
        locate_encoder(str(folder), "fp32", "cpu")
    assert not (tmp_path / "ran").exists()
