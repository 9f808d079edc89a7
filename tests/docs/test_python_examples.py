"""The examples for other tools in docs/python.md run as they stand."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest
from fastapi.testclient import TestClient

from mpd import MPDClassifier
from tests import tiny

PAGE = (Path(__file__).parents[2] / "docs/python.md").read_text("utf-8").split("## With other tools")[1]
PANDAS, DATASETS, JOBLIB, SERVICE = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
TEXTS = [*tiny.examples(2, seed=1)[0], "NA"]


@pytest.fixture
def classifier(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("classifier").symlink_to(tiny_folder)
    frame = pd.DataFrame({"id": "007", "text": [None, *TEXTS]})
    frame.to_csv("reviews.csv", index=False)
    frame.to_parquet("reviews.parquet")
    return MPDClassifier.load(tiny_folder)


def run(code):
    exec(code, names := {})
    return names


def test_pandas(classifier):
    frame = run(PANDAS)["frame"]
    assert frame["prediction"][1:].tolist() == classifier.predict(TEXTS).tolist()
    assert pd.isna(frame["prediction"][0]) and set(frame["id"]) == {"007"}


@pytest.mark.slow
def test_datasets(classifier, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    assert list(run(DATASETS)["dataset"]["prediction"]) == classifier.predict(TEXTS).tolist()


@pytest.mark.slow
def test_joblib(classifier):
    names = run(JOBLIB)
    assert list(map(list, names["labels"])) == [list(classifier.predict(half)) for half in names["halves"]]


def test_inside_another_service(classifier):
    client = TestClient(run(SERVICE)["app"])
    with ThreadPoolExecutor(4) as pool:
        queues = list(
            pool.map(lambda text: client.post("/route", json={"text": text}).json()["queue"], TEXTS)
        )
    assert queues == [label or "review" for label in classifier.predict(TEXTS, threshold=0.6)]
    assert client.post("/route", json={"text": " "}).status_code == 422
