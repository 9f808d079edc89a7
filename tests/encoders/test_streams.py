"""Many texts run as a batch on each thread. That must change no bit of any text's features."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from mpd.encoders import cpu
from mpd.encoders.cpu import CpuEncoder
from mpd.export.cache import locate_encoder
from mpd.export.check import sample_prompts

WORDS = ["rain", "storm", "goal", "match", "soup", "cheese"]
TEXTS = [" ".join(np.random.default_rng(seed).choice(WORDS, 1 + seed % 50)) for seed in range(120)]


@pytest.fixture
def folder(tiny_model):
    return lambda kind: Path(locate_encoder(tiny_model(kind), "int8", "cpu"))


def prompts_of(encoder, texts=TEXTS):
    return sample_prompts(encoder, texts, ["{text} It was {mask}.", "Topic : {mask} {text}"])


def assert_as_if_alone(encoder, prompts):
    found = encoder.encode(prompts)
    alone = [encoder.encode(prompts.take(slice(row, row + 1))) for row in range(len(prompts))]
    for name, values in found.items():
        expected = np.concatenate([one[name] for one in alone])
        # The LM head's transform is in fp32, whose product sums one row in another order than several.
        np.testing.assert_allclose(values, expected, rtol=0, atol=1e-5 if name == "transformed" else 0)


@pytest.mark.parametrize("kind", ["sentence", "roberta", "mpnet"])
def test_streams_give_each_text_the_features_that_it_has_alone(folder, kind):
    encoder = CpuEncoder(folder(kind), threads=3)
    assert_as_if_alone(encoder, prompts_of(encoder))
    assert encoder._stream_session


def test_few_texts_or_a_large_model_cost_no_second_copy_of_the_weights(folder, monkeypatch):
    small = CpuEncoder(folder("sentence"), threads=2)
    small.encode(prompts_of(small, TEXTS[:8]))
    monkeypatch.setattr(cpu, "STREAM_MAX_WEIGHTS", 1000)
    large = CpuEncoder(folder("sentence"), threads=2)
    large.encode(prompts_of(large))
    assert small._stream_session is large._stream_session is None


def test_an_encoder_goes_on_after_its_folder_is_deleted(folder, tmp_path):
    encoder = CpuEncoder(shutil.copytree(folder("sentence"), tmp_path / "encoder"), threads=2)
    shutil.rmtree(encoder.folder)
    assert_as_if_alone(encoder, prompts_of(encoder))
