"""A loaded encoder inside its process: open files, and forks."""

import os
import shutil
import subprocess
import sys

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file, save_file

from mpd.encoders.stored import map_weights
from tests.gpu_support import REHEARSAL, build
from tests.stored_folders import FORMAT_1

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

FORK_ON_CPU = """
import os, shutil, signal, sys
from mpd import MPDClassifier

folder, threads, scenario = sys.argv[1:]
texts = ["rain storm", "goal match " * 40] * 20
classifier = MPDClassifier.load(folder, device="cpu", threads=int(threads))
expected = classifier.predict_proba(texts).tolist()
if scenario == "folder deleted":
    shutil.rmtree(folder)
for uses_it in (True, False):
    if not (child := os.fork()):
        signal.alarm(60)
        assert not uses_it or classifier.predict_proba(texts).tolist() == expected
        sys.exit(0)  # unlike os._exit, this runs the libraries' destructors
    print(os.waitpid(child, 0)[1], flush=True)
assert classifier.predict_proba(texts).tolist() == expected
"""
FORK_ON_GPU = """
import os, signal, sys
from mpd import MPDError
from mpd.encoders.opening import open_encoder
from mpd.encoders.cuda.probes import Probes

encoder = open_encoder(sys.argv[1], "cuda")
if not (child := os.fork()):
    signal.alarm(60)
    try:
        Probes.of(encoder)
    except MPDError as error:
        print(error)
    sys.exit(0)
sys.exit(os.waitpid(child, 0)[1] != 0)
"""


def run(script, *arguments, **variables):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.check_output(command, env=os.environ | variables, text=True)


@pytest.mark.parametrize("threads, scenario", [(1, ""), (2, ""), (4, ""), (4, "folder deleted")])
@pytest.mark.slow
def test_a_forked_child_predicts_and_exits_cleanly(tmp_path, threads, scenario):
    folder = shutil.copytree(FORMAT_1 / "plain", tmp_path / "classifier")
    assert run(FORK_ON_CPU, folder, threads, scenario).split() == ["0", "0"]


@pytest.mark.slow
def test_a_forked_child_is_told_that_it_cannot_use_the_gpu():
    assert "Load the classifier after the fork" in run(FORK_ON_GPU, build()[1], **REHEARSAL)


def test_any_number_of_weights_takes_one_file_descriptor(tmp_path):
    path, kinds = tmp_path / "weights.safetensors", [np.float32, np.float16, np.int8, np.int64]
    save_file({str(n): np.arange(3 * n).reshape(n, 3).astype(kinds[n % 4]) for n in range(1, 500)}, path)
    before = psutil.Process().num_fds()
    mapped = map_weights(path)
    assert psutil.Process().num_fds() <= before + 1
    content = path.read_bytes()
    for name, expected in load_file(path).items():
        np.testing.assert_array_equal(mapped[name], expected, strict=True)
        assert content.startswith(expected.tobytes(), mapped[name].offset)
