"""Shared by the tests of the GPU path. With no GPU they rehearse it: the same code runs on the CPU."""

import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import transformers

from benchmarks.gpu.model import make_texts, make_tokenizer
from mpd.encoders.checkpoint import describe
from mpd.encoders.cuda import ort_engine
from mpd.encoders.cuda.encoder import ENGINES, CudaEncoder
from mpd.encoders.sentence import DenseLayer, SentenceSettings
from mpd.encoders.weights import LinearWeights
from mpd.export.encoder import write_encoder
from mpd.inference.reader import Reader

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
REHEARSAL = {"MPD_CUDA_REHEARSAL": "1"} if DEVICE == "cpu" else {}
WIDTH = 48
TEMPLATES = ["{text} A {mask} film.", "{mask} piece of {text}", "A {text} work {mask}."]
TEXTS = [*make_texts(7, 8), *make_texts(1, 90, seed=1)]

needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
without_gpu = pytest.mark.skipif(DEVICE == "cuda", reason="there is a GPU")
_ort_absent = DEVICE == "cuda" and ort_engine.PROVIDER not in onnxruntime.get_available_providers()
each_engine = pytest.mark.parametrize("engine", ["torch"] if _ort_absent else list(ENGINES))

_folders = tempfile.TemporaryDirectory(prefix="mpd-tests-")
_tokenizer = cache(make_tokenizer)


def use_gpu(monkeypatch):
    """Make this a GPU machine, if it is not one."""
    for name, value in REHEARSAL.items():
        monkeypatch.setenv(name, value)


@cache
def build(architecture="roberta", pooling=None, overflow=False):
    """A tiny checkpoint and its fp16 folder. Weights are large, so that attention and biases matter."""
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 80}
    sizes |= {"hidden_dim": 80} if architecture == "distilbert" else {}
    config = transformers.AutoConfig.for_model(architecture, vocab_size=len(_tokenizer()), **sizes)
    torch.manual_seed(0)
    model = transformers.AutoModelForMaskedLM.from_config(config).eval().requires_grad_(False)
    for name, values in model.named_parameters():
        values += (1 if "relative" in name else 0.15) * torch.randn_like(values)
    if overflow:
        model.base_model.encoder.layer[0].intermediate.dense.weight *= 60_000
    linears = LinearWeights(draw(56, WIDTH), draw(56), "a"), LinearWeights(draw(20, 56), draw(20), "b")
    dense = tuple(map(DenseLayer, linears, ["gelu", "tanh"])) if pooling == "last" else ()
    sentence = pooling and SentenceSettings(pooling, normalised=pooling == "first", dense=dense)
    model = model.base_model if sentence else model
    checkpoint = describe(model, _tokenizer(), architecture, "test", sentence)
    folder = Path(tempfile.mkdtemp(dir=_folders.name))
    write_encoder(checkpoint, "fp16", folder)
    return checkpoint, folder


@cache
def encoder_on(engine, architecture="roberta", pooling=None):
    """Its budget is small, so that `TEXTS` make several batches of different shapes."""
    return CudaEncoder(build(architecture, pooling)[1], engine, DEVICE, budget=192)


def readers_of(masked, sentence=None, shared=True, templates=TEMPLATES):
    pairs = (masked, templates), (sentence, ["{text}"])
    return [Reader.of(encoder, "", used, shared, None) for encoder, used in pairs if encoder]


def draw(*shape):
    return np.random.default_rng(shape).normal(0, 0.2, shape).astype(np.float32)
