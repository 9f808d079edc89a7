"""head.onnx and the linear layer, against formulas written out in float64."""

import numpy as np
import pytest
from safetensors.numpy import load_file
from scipy.special import expit, softmax

from mpd.encoders.cpu import open_session
from mpd.export.head import export_head
from mpd.head import Head, Linear
from mpd.inference.lexical import Lexical
from mpd.storage.loading import load_classifier
from mpd.tasks.label_space import LabelSpace, MultiLabel
from tests.stored_folders import TEXTS, unpacked


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return unpacked("7bf305f", tmp_path_factory.mktemp("released"))


@pytest.mark.parametrize("space", [LabelSpace, MultiLabel])
@pytest.mark.parametrize("norm_offset", [0.0, 0.5, 1000.0])
def test_a_linear_head_gives_its_formula_in_numpy_and_in_onnx(released, tmp_path, space, norm_offset):
    spec, rng = (
        load_classifier(released / "student", "cpu").first.embedder.first.encoder.spec,
        np.random.default_rng(0),
    )
    weights, offsets, biases, pooled = (
        rng.standard_normal(shape, np.float32) for shape in [(spec.width, 3), 3, 3, (7, spec.width)]
    )
    temperature = 2 / max(1, norm_offset)
    head = Head(
        space(list("abc")),
        Linear(weights, offsets, norm_offset),
        biases * temperature,
        temperature=temperature,
    )
    scores = pooled.astype(np.float64) @ weights + offsets
    if norm_offset:
        scores /= np.sqrt(norm_offset**2 + (scores**2).sum(axis=1, keepdims=True))
    logits = scores / temperature + biases
    expected = softmax(logits, axis=1) if space.exclusive else expit(logits)

    export_head(head, [spec], 0, tmp_path / "head.onnx")
    (in_onnx,) = open_session(tmp_path / "head.onnx", 1).run(["probabilities"], {"pooled": pooled})
    np.testing.assert_allclose(in_onnx, expected, atol=1e-5)
    np.testing.assert_allclose(head.probabilities(head.fused({"pooled": pooled})), expected, atol=1e-5)


def test_a_lexical_view_adds_the_scores_of_its_normalised_counts(released, tmp_path):
    stage = load_classifier(released / "student", "cpu").first
    spec, classes = stage.embedder.first.encoder.spec, len(stage.head.biases)
    weights = np.eye(3, classes, dtype=np.float32)
    lexical = Lexical(np.array([4, 9, 2**20], np.int32), np.array([1, 3, 2], np.float32), weights)
    export_head(stage.head, [spec], 0, tmp_path / "head.onnx", lexical)
    features = {"pooled": np.ones((2, spec.width), np.float32)}
    ngrams = np.array([[9, 4, 5, 4, -1], [7, 2**21, -1, -1, -1]])
    (fused,) = open_session(tmp_path / "head.onnx", 1).run(["fused"], features | {"ngrams": ngrams})
    values = np.array([1 + np.log(2), 3, 0])
    expected = [values / np.linalg.norm(values) @ weights, np.zeros(classes)]
    np.testing.assert_allclose(fused - stage.head.fused(features), expected, atol=1e-5)


@pytest.mark.parametrize("kind", ["student", "static"])
def test_a_linear_head_stored_as_transport_scores_as_the_graph_stored_with_it(released, kind):
    stage = load_classifier(released / kind, "cpu").first
    assert isinstance(stage.head.layer, Linear) and stage.head.layer.norm_offset
    assert any("prototypes" in name for name in load_file(released / kind / "head.safetensors"))
    features = stage.embedder.encode(stage.embedder.tokenize(TEXTS).prompts)
    (expected,) = open_session(released / kind / "head.onnx", 1).run(["probabilities"], features)
    np.testing.assert_allclose(
        stage.head.probabilities(stage.head.fused(features)), expected, atol=1e-6, rtol=0
    )
