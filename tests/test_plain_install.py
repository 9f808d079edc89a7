"""A plain install, which has no torch: the commands run in a process that can't import it."""

import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement

from mpd import MPDClassifier
from tests import tiny

pytestmark = pytest.mark.slow

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
EXTRA = [Requirement(line).name for line in PROJECT["optional-dependencies"]["train"]]
RUN = """
import contextlib, io, json, sys
sys.modules.update(dict.fromkeys(json.loads(sys.argv[1])))
from mpd.cli import main

results = {}
for command in sys.argv[2:]:
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.redirect_stderr(printed):
        results[command] = main(command.split()), printed.getvalue()
print(json.dumps(results))
"""


def test_it_trains_checks_and_distils_with_the_same_answers_and_names_the_extra_for_the_rest(
    mpd, tiny_defaults, tiny_model, tmp_path
):
    Path("electra").mkdir()
    Path("electra/config.json").write_text('{"model_type": "electra"}')
    working = [
        "train train.jsonl --out plain",
        "check plain",
        "distill plain test.jsonl --model static --out plain-static",
        "export plain --precision fp32 --out plain-fp32",
        *(f"export {tiny_model(kind)} --out {kind}" for kind in ("modernbert", "t5")),
    ]
    refused = [
        "finetune train.jsonl --out tuned",
        "search train.jsonl --out task.toml",
        "train train.jsonl --recipe paper --out paper",
        "distill plain test.jsonl --out small",
        "export electra",
    ]
    absent = json.dumps([*EXTRA, "triton", "scipy", "sklearn", "pandas"])
    environment = os.environ | {"MPD_CACHE": str(tmp_path / "empty-cache")}
    printed = subprocess.check_output(
        [sys.executable, "-c", RUN, absent, *working, *refused], env=environment
    )
    results = json.loads(printed)
    for command in working:
        assert results[command][0] == 0, results[command][1]
    assert "against fp32." in results[working[-1]][1]
    for command in refused:
        assert results[command][0] == 1 and "pip install '.[train]'" in results[command][1]

    mpd("train", "train.jsonl", "--out", "full")
    mpd("distill", "full", "test.jsonl", "--model", "static", "--epochs", "0", "--out", "full-static")
    texts = tiny.examples(5, seed=9)[0]
    for kind in "", "-static":
        plain, full = (
            MPDClassifier.load(install + kind).predict_proba(texts) for install in ("plain", "full")
        )
        np.testing.assert_array_equal(plain, full)
