"""Tiny models, built on the spot, and classifiers trained on them."""

import os
import signal

# Two test workers share the cores, and OpenMP's threads would spend nearly all their time spinning.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is first imported

from mpd import MPDClassifier
from mpd.cli import main
from tests import tiny

# A run in a shell's background ignores Ctrl+C, and so would the commands that tests stop with it.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["MPD_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A function from an architecture's name, or "sentence", to the folder of a tiny model."""
    root = tmp_path_factory.mktemp("models")
    return lambda kind="roberta": str(
        root / kind if (root / kind).exists() else tiny.write_model(kind, root / kind)
    )


@pytest.fixture(scope="session")
def default_models_folder(tmp_path_factory):
    return tiny.write_default_models(tmp_path_factory.mktemp("defaults"))


@pytest.fixture
def tiny_defaults(default_models_folder, monkeypatch):
    """Put tiny models in place of all the default ones, in subprocesses too. Gives their folder."""
    monkeypatch.setenv("MPD_MODELS", str(default_models_folder))
    return default_models_folder


@pytest.fixture(scope="session")
def tiny_folder(tiny_model, tmp_path_factory):
    """An int8 classifier of single texts, with the classes food, sport and weather. Don't change it."""
    folder = tmp_path_factory.mktemp("classifiers") / "topics"
    MPDClassifier(model=tiny_model(), device="cpu").fit(*tiny.examples()).save(folder)
    return folder


@pytest.fixture(scope="session")
def tiny_pair_folder(tiny_model, tmp_path_factory):
    """The same for pairs, on the same encoder, with the classes different and same. Don't change it."""
    folder = tmp_path_factory.mktemp("classifiers") / "pairs"
    MPDClassifier(model=tiny_model(), device="cpu").fit(*tiny.pair_examples()).save(folder)
    return folder


@pytest.fixture
def mpd(capsys, tmp_path, monkeypatch):
    """Run a command in a folder that has train.jsonl and test.jsonl. Gives what it printed."""
    monkeypatch.chdir(tmp_path)
    tiny.write_rows(tmp_path / "train.jsonl", *tiny.examples())
    tiny.write_rows(tmp_path / "test.jsonl", *tiny.examples(60, seed=5))

    def run(*arguments, fails=False):
        capsys.readouterr()
        status, printed = main(list(map(str, arguments))), capsys.readouterr()
        assert status == fails, printed.err
        return printed.err.splitlines()[-1] if fails else printed.out

    return run
