"""The GPU's engines, against transformers."""

import gc
import itertools
import re
import threading
import weakref
from functools import partial

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mpd.encoders import cuda
from mpd.encoders.cuda import operators, ort_engine
from mpd.encoders.cuda.encoder import ENGINES, CudaEncoder
from mpd.encoders.cuda.stream import bucket, on_device_thread
from mpd.encoders.reference import TorchEncoder
from mpd.errors import MPDError
from mpd.inference.embedder import Embedder
from mpd.prompts import PADDING, TEXT, Prompts
from tests.gpu_support import (
    DEVICE,
    TEMPLATES,
    TEXTS,
    build,
    draw,
    each_engine,
    encoder_on,
    needs_gpu,
    readers_of,
    without_gpu,
)

pytestmark = pytest.mark.slow


def prompts_of(encoder, texts=TEXTS, templates=TEMPLATES):
    readers = readers_of(encoder, templates=templates) if encoder.spec.masked else readers_of(None, encoder)
    return Embedder(readers).tokenize(texts).prompts[0]


@each_engine
@pytest.mark.parametrize(
    "architecture, pooling",
    [
        ("roberta", None),
        ("distilbert", None),
        ("mpnet", None),
        ("mpnet", "mean"),
        ("bert", "first"),
        ("bert", "last"),
    ],
)
def test_features_match_transformers(engine, architecture, pooling):
    encoder = encoder_on(engine, architecture, pooling)
    prompts = prompts_of(encoder)
    found, expected = encoder.encode(prompts), TorchEncoder(build(architecture, pooling)[0]).encode(prompts)
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        assert found[name].dtype == np.float32
        np.testing.assert_allclose(found[name], values, atol=0.03)


@each_engine
def test_a_row_with_one_template_is_read_rightly_beside_one_with_three(engine):
    encoder = encoder_on(engine)
    one, three = (prompts_of(encoder, TEXTS[:1], TEMPLATES[:count]) for count in (1, 3))

    def stacked(name):  # as a server fills its batch
        short, full = getattr(one, name), getattr(three, name)
        padding = (0, 0), (0, full.shape[1] - short.shape[1])
        return np.vstack([np.pad(short, padding, constant_values=PADDING * (name == "owners")), full])

    found = encoder.encode(Prompts(*map(stacked, vars(one))))["states"]
    reference = TorchEncoder(build()[0])
    np.testing.assert_allclose(found[:1, :1], reference.encode(one)["states"], atol=0.03)
    np.testing.assert_allclose(found[1:], reference.encode(three)["states"], atol=0.03)


@pytest.mark.parametrize(
    "architecture, pooling", [("roberta", None), ("mpnet", "mean"), ("bert", "first"), ("bert", "last")]
)
def test_the_graph_is_valid_and_holds_nothing_that_breaks_cuda_graphs(architecture, pooling):
    path = build(architecture, pooling)[1] / "model.onnx"
    onnx.checker.check_model(path)
    model = onnx.load(path, load_external_data=False)
    assert model.opset_import[0].version == 18
    assert not {"Gemm", "NonZero", "If", "Loop"} & {node.op_type for node in model.graph.node}


@each_engine
def test_a_row_over_the_budget_is_refused(engine):
    encoder = encoder_on(engine)
    with pytest.raises(MPDError, match="the GPU takes 192"):
        encoder.encode(prompts_of(encoder, [TEXTS[-1] * 4]))


def test_an_engine_is_freed_on_the_devices_thread_whoever_drops_its_encoder(monkeypatch):
    freed_on = []

    def watched(*arguments):
        engine = ort_engine.OrtEngine(*arguments[:2], "cpu")
        weakref.finalize(engine, lambda: freed_on.append(threading.current_thread()))
        return engine

    monkeypatch.setitem(ENGINES, "onnxruntime", watched)
    CudaEncoder(build()[1], "onnxruntime", "cpu")
    gc.collect()
    assert not freed_on
    device_thread = on_device_thread(threading.current_thread)
    assert freed_on == [device_thread]


@needs_gpu
@each_engine
def test_an_encoder_outlives_the_graphs_of_others(engine):
    opened = partial(CudaEncoder, build()[1], engine, budget=192)
    kept = opened()
    before = kept.encode(prompts := prompts_of(kept))
    for _ in range(34):  # past torch's count of streams
        opened()
    gc.collect()
    on_device_thread(torch.cuda.empty_cache)
    np.testing.assert_array_equal(kept.encode(prompts)["states"], before["states"])


@needs_gpu
def test_memory_that_torch_has_cached_is_given_up_before_an_engine_opens():
    torch.empty(2**30, dtype=torch.uint8, device="cuda")
    held = torch.cuda.memory_reserved()
    CudaEncoder(build()[1], budget=192)
    assert torch.cuda.memory_reserved() < held - 2**29


@pytest.mark.parametrize("version, strict", [("1.22.0", True), ("1.27.1", True), ("1.32.0.dev1", False)])
def test_onnx_runtime_gets_no_cudnn_attention_and_no_fp16_sums(version, strict):
    options = ort_engine.provider_settings(version, 0)
    assert ("enable_skip_layer_norm_strict_mode" in options) == strict
    assert int(options["sdpa_kernel"]) > 0 and not int(options["sdpa_kernel"]) & 8  # cuDNN's flag


def test_texts_of_up_to_512_tokens_meet_few_buckets():
    lengths = {ort_engine.length_bucket(length) for length in range(1, 513)}
    counts = {ort_engine.text_bucket(count) for count in range(1, 1025)}
    assert len({(min(c, 8192 // n), n) for c, n in itertools.product(counts, lengths)}) <= 160


def test_an_error_of_onnx_runtime_at_work_comes_out_as_ours():
    encoder = CudaEncoder(build()[1], "onnxruntime", "cpu")  # on a GPU, a bad index is not reported
    prompts = prompts_of(encoder, TEXTS[:1])
    prompts.input_ids[0, 1] = 10**7
    with pytest.raises(MPDError, match=r"ONNX Runtime failed on CUDA: .*out of data bounds"):
        encoder.encode(prompts)


@pytest.mark.parametrize("count, width", [(1, 1), (5, 384), (3, 1024), (70, 20)])
def test_add_and_norm_matches_torch(count, width):
    x, residual = torch.tensor(draw(2, count, width) * 100 + 30, device=DEVICE).half()
    gain, bias = torch.tensor(draw(2, width), device=DEVICE).half()
    expected = torch.nn.functional.layer_norm(
        x.float() + residual.float(), [width], gain.float(), bias.float()
    )
    found = operators.add_and_norm(x, residual, gain, bias, 1e-5)
    torch.testing.assert_close(found.float(), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from numpy, in Triton's interpreter
@pytest.mark.parametrize("blocks", [operators.attention_blocks(75), operators.attention_blocks(80)])
@pytest.mark.parametrize("part", [0, 1, 2], ids=["query", "key", "value"])
def test_a_text_that_overflows_does_not_change_its_neighbours(monkeypatch, blocks, part):
    monkeypatch.setattr(operators, "attention_blocks", lambda _: blocks)
    lengths, width = np.array([5, 20, 70]), 16
    tokens = np.zeros((lengths.sum(), operators.COLUMNS), np.int32)
    tokens[:, operators.OWNER], tokens[:, operators.TEMPLATES] = TEXT, 1
    tokens[:, operators.END] = lengths.cumsum().repeat(lengths)
    tokens[:, operators.FIRST] = (lengths.cumsum() - lengths).repeat(lengths)
    qkv = torch.tensor(draw(len(tokens), 3 * width) * 5, device=DEVICE).half()
    qkv[7, part * width + 3] = torch.inf
    found = operators.attend(qkv, torch.tensor(tokens, device=DEVICE), 1, None).float().split(list(lengths))
    assert not found[1].isfinite().all()
    for text in (0, 2):
        query, key, value = qkv.float().split(list(lengths))[text].chunk(3, dim=1)
        expected = torch.softmax(query @ key.T / width**0.5, 1) @ value
        torch.testing.assert_close(found[text], expected, atol=3e-3, rtol=3e-3)


@pytest.mark.skipif(
    cuda.PROVIDER not in onnxruntime.get_available_providers(), reason="needs onnxruntime-gpu"
)
def test_a_missing_cuda_library_is_named_in_the_loaders_words(monkeypatch, capsys):
    monkeypatch.setattr(onnxruntime, "cuda_version", "99.0")
    assert re.search(r"libcudart\.so\.99: cannot open shared object.*\[cuda,cudnn\]", cuda.provider_problem())
    assert not capsys.readouterr().out


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 100_000), st.sampled_from([1, 8, 64]), st.sampled_from([1, 4, 8]))
def test_a_bucket_holds_its_size_with_little_waste(size, step, per_octave):
    rounded = bucket(size, step, per_octave)
    assert size <= rounded < size + max(step, size / per_octave)
    assert rounded % step == 0 and bucket(rounded, step, per_octave) == rounded


@without_gpu
def test_onnx_runtime_never_falls_back_to_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: type("Stream", (), {"cuda_stream": 0}))
    with pytest.raises(MPDError, match="CUDA"):
        ort_engine.OrtEngine(build()[1], build()[0].spec, "cuda")


def test_an_unknown_engine_is_refused(monkeypatch):
    monkeypatch.setenv("MPD_CUDA_ENGINE", "tensorrt")
    with pytest.raises(MPDError, match="MPD_CUDA_ENGINE"):
        cuda.open_encoder(build()[1])


def test_a_missing_compiler_is_named(monkeypatch, tmp_path):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "no gcc or clang" in cuda.compiler_problem()
