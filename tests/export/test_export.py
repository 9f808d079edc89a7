"""Exported encoders against transformers itself."""

import json
import os
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from tokenizers import Tokenizer

from mpd import MPDClassifier, MPDError
from mpd.encoders.checkpoint import load_checkpoint
from mpd.encoders.opening import open_encoder
from mpd.encoders.reference import TorchEncoder
from mpd.encoders.source import find_model
from mpd.export.cache import locate_encoder
from mpd.export.check import centred_cosine, check_export
from mpd.export.int8 import quantise_weights
from mpd.inference.embedder import Embedder
from mpd.inference.reader import Reader
from mpd.prompts.preparation import Preparation
from tests import tiny

TEXTS = ["rain", "goal match, then soup!", "cheese " * 40 + "storm", "Yes? No."]
TEMPLATES = ["{text} It was {mask}.", "Topic : {mask} {text}", "{text} A very {mask} review."]


def exported(model, precision):
    return open_encoder(locate_encoder(model, precision, "cpu"), "cpu")


def encode(encoder, templates, texts, shared=True):
    prepared = Reader.of(encoder, "", templates if encoder.spec.masked else ["{text}"], shared, None)
    embedder = Embedder([replace(prepared, preparation=Preparation())])  # the reference gets raw texts
    return embedder.encode(embedder.tokenize(texts).prompts)


@pytest.mark.parametrize("kind", tiny.ARCHITECTURES)
@pytest.mark.slow
def test_fp32_gives_the_logits_of_transformers_on_the_written_out_prompt(tiny_model, kind):
    encoder = exported(tiny_model(kind), "fp32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model(kind))
    auto = transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModelForMaskedLM
    model = auto.from_pretrained(tiny_model(kind))
    templates = ["{text} It was {mask} very great", *TEMPLATES[1:2]]
    rows, biases = encoder.word_rows(np.arange(len(tokenizer)))
    found = encode(encoder, templates, TEXTS, shared=False)["transformed"] @ rows.T + biases
    for (text, template), _ in np.ndenumerate(found[..., 0]):
        prompt = templates[template].format(text=TEXTS[text], mask=tokenizer.mask_token)
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        with torch.no_grad():
            if kind == "t5":
                expected = model(ids, decoder_input_ids=torch.tensor([[1, tokenizer.mask_token_id]])).logits[
                    0, 1
                ]
            else:
                expected = model(ids).logits[ids == tokenizer.mask_token_id][0]
        np.testing.assert_allclose(found[text, template], expected, atol=1e-4)


@pytest.mark.parametrize("kind", ["roberta", "bert", "modernbert"])
def test_a_shared_pass_of_equal_templates_is_the_ordinary_pass(tiny_model, kind):
    encoder = exported(tiny_model(kind), "fp32")
    for template in TEMPLATES[:2]:
        thrice, once = encode(encoder, [template] * 3, TEXTS), encode(encoder, [template], TEXTS)
        np.testing.assert_allclose(thrice["states"], np.repeat(once["states"], 3, axis=1), atol=2e-5)


@pytest.mark.parametrize("kind", [*tiny.ARCHITECTURES, "sentence"])
@pytest.mark.slow
def test_int8_is_near_torch_and_the_same_alone_as_in_any_batch(tiny_model, kind):
    encoder, texts = exported(tiny_model(kind), "int8"), [*TEXTS, *tiny.examples(2)[0], "storm " * 300]
    together = encode(encoder, TEMPLATES, texts)
    expected = encode(TorchEncoder(load_checkpoint(find_model(tiny_model(kind)))), TEMPLATES, texts)
    for name, values in together.items():
        assert centred_cosine(values, expected[name]) > 0.95
        alone = np.concatenate([encode(encoder, TEMPLATES, [text])[name] for text in texts])
        np.testing.assert_array_equal(alone, values)


@pytest.mark.parametrize("kind", ["roberta", "mpnet", "sentence"])
@pytest.mark.slow
def test_the_graph_for_cuda_is_near_torch(tiny_model, kind):
    reference = TorchEncoder(load_checkpoint(find_model(tiny_model(kind))))
    assert check_export(exported(tiny_model(kind), "fp16"), reference).error < 0.01


def test_an_export_that_differs_from_torch_fails_its_check(tiny_model):
    changed = load_checkpoint(find_model(tiny_model()))
    with torch.no_grad():
        changed.model.roberta.encoder.layer[1].output.dense.weight *= 1.01
    with pytest.raises(MPDError, match="differs from torch"):
        check_export(exported(tiny_model(), "fp32"), TorchEncoder(changed))


@pytest.mark.slow
def test_the_format_is_pinned(tiny_folder):
    for path in tiny_folder / "head.onnx", tiny_folder / "encoder" / "model.onnx":
        model = onnx.load(path, load_external_data=False)
        assert (model.ir_version, model.opset_import[0].version) == (10, 21)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    arrays(np.float32, st.tuples(st.integers(1, 5), st.integers(2, 33)), elements=st.floats(-8, 8, width=32))
)
def test_int8_weights_cannot_saturate_a_cpu_without_vnni(weight):
    steps, scale = quantise_weights(weight)
    steps = np.pad(steps.astype(int), ((0, 0), (0, weight.shape[1] % 2)))
    for side in np.maximum(steps, 0), np.maximum(-steps, 0):
        assert 255 * (side[:, ::2] + side[:, 1::2]).max() <= np.iinfo(np.int16).max
    error = np.abs(steps[:, : weight.shape[1]] * scale[:, None] - weight)
    assert (error <= 0.501 * scale[:, None]).all()


def test_models_that_cannot_run_are_named(tiny_model, tmp_path):
    with pytest.raises(MPDError, match="modernbert models run only on the CPU"):
        locate_encoder(tiny_model("modernbert"), "fp16", "cpu")
    with pytest.raises(MPDError, match=r"no config\.json"):
        locate_encoder(str(tmp_path), "fp32", "cpu")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "unheard-of"}))
    with pytest.raises(MPDError, match=r"Can't load the model .*unheard-of"):
        locate_encoder(str(tmp_path), "fp32", "cpu")


@pytest.mark.parametrize("kind", ["sentence", "bert"])
def test_padding_saved_with_a_tokenizer_is_not_read_as_text(tiny_model, kind):
    assert Tokenizer.from_file(f"{tiny_model(kind)}/tokenizer.json").padding
    special = load_checkpoint(find_model(tiny_model(kind))).spec.special
    assert (special.start, special.end) == ([0], [2])


@pytest.mark.parametrize("kind", ["roberta", "distilbert"])
@pytest.mark.slow
def test_a_tuned_tagger_is_not_exported_without_its_head_but_can_be_trained_on(mpd, tiny_model, kind):
    transformers.AutoModelForTokenClassification.from_pretrained(tiny_model(kind)).save_pretrained("tuned")
    transformers.AutoTokenizer.from_pretrained(tiny_model(kind)).save_pretrained("tuned")
    assert "can't export its classification head" in mpd("export", "tuned", "--out", "out", fails=True)
    assert not os.path.exists("out")
    texts, labels = tiny.examples()
    assert MPDClassifier(model="tuned", device="cpu").fit(texts, labels).score(texts, labels) > 0.9
