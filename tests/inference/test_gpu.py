"""The head on the GPU against numpy's, and every kind of classifier on a GPU machine."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from weakref import WeakValueDictionary

import numpy as np
import pytest
import torch

from benchmarks.gpu.model import make_head
from mpd.dataset import Dataset
from mpd.encoders import opening
from mpd.encoders.reference import TorchEncoder
from mpd.encoders.stored import PROBES
from mpd.head import Head, LabelWords, Linear, Transport
from mpd.inference.embedder import Embedder
from mpd.inference.gpu import GpuHead, GpuScorer
from mpd.inference.novelty import topic_vectors
from mpd.kernels.sinkhorn_numpy import RELAXED
from mpd.storage.loading import load_classifier
from mpd.storage.saving import save_classifier
from mpd.tasks.label_space import LabelSpace
from mpd.tasks.task import Task
from mpd.training.distillation import DistillOptions
from mpd.training.distillation.distill import distill
from mpd.training.rows import training_rows
from mpd.training.settings import Settings
from mpd.training.train import train
from mpd.training.tuning import FinetuneOptions
from mpd.training.tuning.finetune import finetune
from tests import tiny
from tests.gpu_support import DEVICE, TEXTS, WIDTH, build, draw, each_engine, encoder_on, readers_of, use_gpu
from tests.stored_folders import joined

pytestmark = pytest.mark.slow

WORDS = LabelWords(draw(3, 5, WIDTH), draw(3, 5), np.array([0, 0, 1, 2, 2]), list("abcde"))
SPACE = LabelSpace([0, 1, 2])
NEW_TEXTS = [*tiny.examples(1, seed=1)[0], "soup goal", "It was great", "wind rice coach"]


@pytest.mark.parametrize(
    "layer, words",
    [
        (Transport(draw(3, 3, 128), draw(3, 128), draw(1, WIDTH, 128)), WORDS),
        (Transport(draw(3, 1, 2), draw(4, 2), draw(3, 3 * WIDTH, 2), draw(WIDTH, 2), 0.02, 4), WORDS),
        (Transport(draw(3, 4, 9), draw(1, 9), None, draw(WIDTH, 9)), None),
        (Transport(draw(3, 20, 9), draw(4, 9), draw(3, WIDTH, 9), draw(WIDTH, 9), 0.02, RELAXED), None),
        (Linear(draw(WIDTH, 3), draw(1, 3)[0]), None),
        (Linear(draw(WIDTH, 3), draw(1, 3)[0], norm_offset=0.5), WORDS),
        (None, WORDS),
    ],
)
def test_the_head_matches_numpy(layer, words):
    features = {"states": draw(5, 3, 3, WIDTH), "transformed": draw(5, 3, WIDTH), "pooled": draw(5, WIDTH)}
    head = Head(SPACE, layer, draw(3), words, 0.3)
    found = GpuHead.of(head, DEVICE).fused(
        {name: torch.tensor(v, device=DEVICE) for name, v in features.items()}
    )
    np.testing.assert_allclose(found.cpu(), head.fused(features), atol=1e-5)


@each_engine
def test_pairs_and_two_encoders_score_as_on_the_cpu(engine, monkeypatch):
    monkeypatch.setattr("mpd.inference.gpu.ROWS", 2)
    templates = ["{text} A {mask} {text2}", "{text2} of {mask} {text}", "{text} work {mask} {text2}."]
    transport = Transport(draw(2, 2, 5), draw(4, 5), draw(3, 2 * WIDTH, 5), draw(WIDTH, 5), rounds=3)
    head, pairs = (
        replace(make_head(WIDTH, 2), layer=transport),
        list(zip(TEXTS[:3], TEXTS[3:6], strict=True)),
    )
    on_cpu = readers_of(TorchEncoder(build()[0]), TorchEncoder(build("bert", "first")[0]), True, templates)
    on_gpu = readers_of(encoder_on(engine), encoder_on(engine, "bert", "first"), True, templates)
    embedder = Embedder(on_cpu, pairs=True)
    prompts, scorer = embedder.tokenize(pairs).prompts, GpuScorer(Embedder(on_gpu).pass_encoders, head)
    (fused, vectors), features = scorer.run(prompts, novelty=True), embedder.encode(prompts)
    assert scorer.gpu_head
    np.testing.assert_allclose(fused, head.fused(features), atol=0.005)
    np.testing.assert_allclose(vectors, topic_vectors(features), atol=0.03)


@each_engine
def test_a_text_scores_alike_alone_in_a_batch_and_from_several_threads(engine):
    encoder, texts = encoder_on(engine), TEXTS[-4:]
    scorer = GpuScorer([encoder], replace(make_head(WIDTH, 3), layer=None, beta=1.0))
    tokenized = Embedder(readers_of(encoder)).tokenize(texts)
    together, _ = scorer.run(tokenized.prompts)
    with ThreadPoolExecutor(4) as pool:
        alone = list(
            pool.map(lambda row: scorer.run(tokenized.take(np.array([row])).prompts)[0][0], range(4))
        )
    np.testing.assert_allclose(alone, together, atol=0.005)
    assert np.array_equal(
        scorer.run(tokenized.prompts)[0], together
    )  # other shapes left nothing in the buffers


@pytest.mark.parametrize("prototypes, cause", [(33, "up to 32 views"), (2, "logits differ")])
def test_a_head_that_the_kernel_refuses_or_gets_wrong_runs_on_the_cpu_and_says_so_once(
    prototypes, cause, monkeypatch, caplog
):
    sound = GpuHead.fused
    monkeypatch.setattr(GpuHead, "fused", lambda self, features: sound(self, features).flip(1))
    encoder = encoder_on("torch" if DEVICE == "cuda" else "onnxruntime")
    head = Head(SPACE, Transport(draw(3, prototypes, 5), draw(3, 5), draw(1, WIDTH, 5)), draw(3), WORDS, 0.3)
    scorer, prompts = GpuScorer([encoder], head), Embedder(readers_of(encoder)).tokenize(TEXTS[:3]).prompts
    for _ in range(2):
        np.testing.assert_allclose(scorer.run(prompts)[0], head.fused(encoder.encode(*prompts)), atol=1e-5)
    assert caplog.text.count("The head runs on the CPU") == 1 and cause in caplog.text


@pytest.fixture
def gpu_machine(monkeypatch):
    use_gpu(monkeypatch)
    monkeypatch.setattr(opening, "_open", WeakValueDictionary())


def places_of(model, folder, device="cuda"):
    """Where each stage's encoders run once it is saved and loaded, having checked it against the CPU."""
    save_classifier(model, folder, False)
    on_gpu, on_cpu = (load_classifier(folder, where) for where in (device, "cpu"))
    for stages in zip(on_gpu.stages, on_cpu.stages, strict=True):
        found, expected = (stage.score(NEW_TEXTS, novelty=True) for stage in stages)
        np.testing.assert_allclose(found.probabilities, expected.probabilities, atol=0.03)
        np.testing.assert_allclose(found.novelty, expected.novelty, atol=0.1)
        assert not stages[0].gpu_scorer or stages[0].gpu_scorer.gpu_head
    return [[each.encoder.device for each in stage.embedder.readers] for stage in on_gpu.stages]


@pytest.mark.parametrize("recipe", ["auto", "paper"])
def test_a_classifier_trains_on_the_gpu_and_keeps_its_probes(gpu_machine, tiny_model, tmp_path, recipe):
    model = train(Dataset(*tiny.examples()), Settings(model=tiny_model(), recipe=recipe))
    assert places_of(model, tmp_path / "topics", "auto") == [["cuda"]]
    assert (tmp_path / "topics" / "encoder" / PROBES).is_file()


@pytest.mark.parametrize("kind, place", [("roberta", "cuda"), ("modernbert", "cpu"), ("t5", "cpu")])
def test_each_encoder_of_a_classifier_with_a_sentence_view_finds_its_device(
    gpu_machine, tiny_model, tmp_path, caplog, kind, place
):
    # With descriptions, and too few rows to judge the sentence view, it is always taken.
    settings = Settings(model=tiny_model(kind), sentence_model=tiny_model("sentence"), shots=2)
    model = train(Dataset(*tiny.examples()), settings, descriptions={"food": "bread and soup"})
    assert places_of(model, tmp_path / "topics") == [[place, "cuda"]]
    assert caplog.text.count("no GPU path") == (place == "cpu")


@pytest.mark.parametrize("kind, place", [("roberta", "cuda"), ("modernbert", "cpu")])
def test_a_tuned_model_is_built_for_its_device(gpu_machine, tiny_model, tmp_path, kind, place):
    task, rows = training_rows(Task(), Dataset(*tiny.examples()))
    tuned = finetune(
        task, rows, None, Settings(model=tiny_model(kind)), FinetuneOptions(steps=1, keep_tuned=True)
    )
    assert tuned.first.checkpoints
    assert places_of(tuned, tmp_path / "tuned") == [[place]]


def test_a_static_student_on_the_cpu_hands_texts_to_its_teacher_on_the_gpu(
    gpu_machine, tiny_model, tmp_path, caplog
):
    teacher = train(Dataset(*tiny.examples()), Settings(model=tiny_model()))
    options = DistillOptions("static", epochs=0, start_from=[tiny_model("sentence")])
    student = distill(teacher, tiny.examples(20, seed=5)[0], options).model
    assert places_of(joined(student, 0.9, teacher), tmp_path / "cascade") == [["cpu"], ["cuda"]]
    assert caplog.text.count("no GPU path for static") == 1
