"""Models read straight from their files, against transformers."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from transformers.models.t5.modeling_t5 import T5Attention

from mpd import MPDError
from mpd.encoders.checkpoint import load_checkpoint
from mpd.encoders.opening import open_encoder
from mpd.encoders.pretrained import NeedsTransformersError, read_pretrained
from mpd.encoders.source import find_model
from mpd.export.cache import locate_encoder
from mpd.export.encoder import build_encoder, read_model
from mpd.export.packed import bucketed_bias
from mpd.inference.reader import Reader
from tests import tiny

TEXTS = ["rain", "Goal match, then SOUP! [MASK] <mask> käse 猫", "cheese " * 40 + "storm"]


def read(folder):
    return read_pretrained(find_model(str(folder)))


def assert_read_as_in_transformers(folder):
    ours, theirs = read(folder), load_checkpoint(find_model(str(folder)))
    assert ours.spec == theirs.spec
    assert [ours.tokenizer.encode(t).ids for t in TEXTS] == [theirs.tokenizer.encode(t).ids for t in TEXTS]
    for path in ours.weights.paths & theirs.weights.paths:
        np.testing.assert_array_equal(ours.weights[path], theirs.weights[path])
    np.testing.assert_array_equal(
        ours.output_layer()[0], theirs.model.get_output_embeddings().weight.detach()
    )
    return ours


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v is not None}))


@pytest.fixture
def copy(tiny_model, tmp_path):
    return lambda kind: shutil.copytree(tiny_model(kind), tmp_path / kind)


@pytest.mark.parametrize("kind", tiny.ARCHITECTURES)
def test_a_family_is_read_as_in_transformers(tiny_model, kind):
    assert_read_as_in_transformers(tiny_model(kind))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_shards_of_half_precision_are_read(copy, dtype):
    model = transformers.AutoModelForMaskedLM.from_pretrained(folder := copy("roberta"))
    (folder / "model.safetensors").unlink()
    model.to(dtype).save_pretrained(folder, max_shard_size="100KB")
    shards = sorted(folder.glob("*.safetensors"))
    assert len(shards) > 1
    assert_read_as_in_transformers(folder)
    shards[-1].unlink()
    with pytest.raises(MPDError, match="a part of its weights"):
        read(folder)


@pytest.mark.parametrize("lower_case", [True, False])
def test_the_first_berts_files_are_read(copy, lower_case):
    """They have a vocab.txt and no tokenizer.json, and call a norm's weights gamma and beta."""
    folder = copy("bert")
    vocabulary = Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab()
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.txt").write_text("\n".join(sorted(vocabulary, key=vocabulary.get)) + "\n", "utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps({"do_lower_case": lower_case}))
    renamed = {
        path.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor.clone()
        for path, tensor in load_file(folder / "model.safetensors").items()
    }
    save_file(renamed, folder / "model.safetensors", {"format": "pt"})
    assert "embeddings.LayerNorm.bias" in assert_read_as_in_transformers(folder).weights.paths


def test_older_and_gated_configs_give_the_graph_of_transformers(copy, tmp_path):
    modern, t5 = copy("modernbert"), copy("t5")
    older = {"global_rope_theta": 500.0, "local_rope_theta": 50.0, "global_attn_every_n_layers": 2}
    edit_config(modern, layer_types=None, rope_parameters=None, **older)
    derived = dict.fromkeys(["dense_act_fn", "is_gated_act", "scale_decoder_outputs"])
    edit_config(t5, feed_forward_proj="gated-gelu", tie_word_embeddings=False, **derived)
    config = (t5 / "config.json").read_text()
    model = transformers.AutoModelForSeq2SeqLM.from_config(transformers.AutoConfig.from_pretrained(t5))
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    model.save_pretrained(t5)
    (t5 / "config.json").write_text(config)
    for folder in modern, t5:
        assert "of torch" in build_encoder(assert_read_as_in_transformers(folder), "fp32", tmp_path / "built")


@settings(derandomize=True, deadline=None, max_examples=30, database=None)
@given(st.sampled_from([16, 32, 64]), st.sampled_from([32, 64, 100, 128, 256, 512]))
def test_distances_fall_into_the_buckets_of_transformers(buckets, reach):
    expected = T5Attention._relative_position_bucket(torch.arange(-reach, reach + 1), True, buckets, reach)
    np.testing.assert_array_equal(bucketed_bias(np.arange(buckets), reach), expected)


def test_pickled_weights_are_left_to_transformers(copy, tmp_path):
    folder = copy("distilbert")
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(NeedsTransformersError, match=r"no model\.safetensors"):
        read(folder)
    assert "of torch" in build_encoder(read_model(find_model(str(folder))), "int8", tmp_path / "built")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_hidden_layers": 4}, r"no weights for encoder\.layer\.3"),
        ({"hidden_size": 32}, "not as wide as its config"),
        ({"num_attention_heads": 5}, "5 attention heads"),
        ({"num_hidden_layers": "3"}, "num_hidden_layers is '3', not a positive whole number"),
        ({"model_type": None}, "no model_type"),
    ],
)
def test_a_config_that_does_not_fit_the_weights_is_named(copy, change, message):
    edit_config(folder := copy("bert"), **change)
    with pytest.raises(MPDError, match=message):
        locate_encoder(str(folder), "fp32", "cpu")


@pytest.mark.parametrize("kind", ["bert", "distilbert", "roberta", "mpnet", "modernbert"])
def test_a_tuned_classifiers_last_layer_on_the_encoder_gives_its_logits(tiny_model, tmp_path, kind):
    options = {"classifier_pooling": "mean"} if kind == "modernbert" else {}
    torch.manual_seed(0)
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(
        tiny_model(kind), id2label={2: "c", 0: "b", 1: "a"}, **options
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model(kind))
    for part in theirs, tokenizer:
        part.save_pretrained(tmp_path)
    source = find_model(str(tmp_path))
    assert source.is_classifier() and not find_model(tiny_model(kind)).is_classifier()

    last = read_model(replace(source, with_head=True)).classifier
    encoder = open_encoder(locate_encoder(str(tmp_path), "fp32", "cpu", with_head=True), "cpu")
    texts = [TEXTS[0], TEXTS[2]]
    pooled = encoder.encode(Reader.of(encoder, "", ["{text}"], True, None).prompts(texts)[0][0])["pooled"]
    expected = theirs(**tokenizer(texts, padding=True, return_tensors="pt")).logits.detach()
    np.testing.assert_allclose(pooled @ last.weight.T + last.bias, expected, atol=2e-5)
    assert last.labels == ["b", "a", "c"]
