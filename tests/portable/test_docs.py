"""The Python in docs/portable.md runs as it stands."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from fastapi.testclient import TestClient

from mpd import MPDClassifier
from tests.stored_folders import FORMAT_1

PAGE = (Path(__file__).parents[2] / "docs/portable.md").read_text("utf-8")
CALLING, MLFLOW_MODEL, MLFLOW_SAVING = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
TEXTS = ["Where is my parcel?", "It came broken"]


@pytest.fixture
def classifier(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    MPDClassifier.load(FORMAT_1 / "plain").save("router")
    return MPDClassifier.load("router")


def test_calling_the_graph(classifier):
    classifier.save("router-portable", portable=True)
    exec(CALLING, names := {})
    assert names["labels"] == classifier.predict(TEXTS).tolist()
    np.testing.assert_allclose(names["probabilities"], classifier.predict_proba(TEXTS), atol=0.02)


@pytest.mark.slow
def test_mlflow_loads_and_serves_a_copy_with_no_pickle_and_no_rows(classifier, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    Path("router_model.py").write_text(MLFLOW_MODEL)
    Path("requirements.txt").write_text("./mpd-checkout\n")
    exec(MLFLOW_SAVING, names := {})
    expected = classifier.classify(TEXTS)
    assert names["answers"] == expected[:1]
    assert not [path for pattern in ("*.pkl", "examples*") for path in Path("router-mlflow").rglob(pattern)]

    from mlflow.pyfunc import load_model, scoring_server

    shutil.rmtree("router")
    server = TestClient(scoring_server.init(load_model("router-mlflow")))
    assert server.post("/invocations", json={"inputs": TEXTS}).json() == {"predictions": expected}
