"""From an LLM to a served cascade, against llama.cpp's real server, which is then stopped in mid-run."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir

import httpx
import numpy as np
import pandas as pd
import pytest

from benchmarks.serving.servers import mpd_server, wait_until
from mpd import UnavailableError
from mpd.cli import main
from mpd.network import endpoint
from mpd.serving.batch.calls import expected_calls
from mpd.serving.client import Client
from mpd.serving.contract import HostedOptions
from mpd.serving.server.audit import AuditOptions
from mpd.storage.loading import load_classifier
from mpd.storage.saving import save_classifier
from tests import tiny
from tests.hosted_support import FaultyProxy, chat_url
from tests.serving_support import classify, in_process
from tests.stored_folders import with_stage

pytestmark = pytest.mark.slow

CANDIDATES = list(dict.fromkeys(tiny.examples(100, seed=2)[0]))


def run(*arguments):
    return main(list(map(str, arguments)))


@pytest.fixture(scope="module")
def llm():
    with FaultyProxy(chat_url()) as proxy, pytest.MonkeyPatch.context() as patch:
        patch.setattr(endpoint, "OUTAGE", 0.05)
        patch.setattr(endpoint, "RECONNECTS", 0)
        yield proxy


@pytest.fixture(autouse=True)
def no_call_is_repeated(llm):
    yield
    llm.down, llm.down_after, llm.delay, llm.key, llm.refuse = False, None, 0, None, None
    assert llm.repeats == []


@pytest.fixture(scope="module")
def folder(llm, tiny_model, tmp_path_factory):
    with chdir(root := tmp_path_factory.mktemp("llm")):
        tiny.write_rows(root / "train.jsonl", *tiny.examples(1))
        pd.DataFrame({"text": tiny.examples(35, seed=1)[0]}).to_csv("pool.csv")
        assert run("train", "train.jsonl", "--api", llm.url, "--llm", "random", "--out", "llm") == 0
        flags = "--model", "static", "--start-from", tiny_model("sentence"), "--agreement", 0.5, "--epochs", 0
        assert run("distill", "llm", "pool.csv", *flags, "--out", "distilled") == 0
    # The LLM's answers are arbitrary, so the share that is handed on is too. The tests need about half.
    model = load_classifier(root / "distilled")
    margins = model.first.score(CANDIDATES).cascade_margin
    assert len(model.stages) == 2
    save_classifier(with_stage(model, min_margin=max(0, float(np.median(margins)))), root / "router")
    return root / "router"


@pytest.fixture
def new_texts(folder, llm):
    """Gives texts that the LLM has not seen: some that the student answers, and some that it hands on."""
    model = load_classifier(folder)

    def new_texts(easy, hard):
        texts = np.array(CANDIDATES)
        texts = texts[~model.stages[-1].answered(texts.tolist())]
        unsure = model.first.unsure(model.first.score(texts.tolist()))
        return np.delete(texts, unsure)[:easy].tolist(), texts[unsure][:hard].tolist()

    return new_texts


def test_no_request_is_lost_and_no_answer_unmarked(folder, llm, new_texts):
    easy, hard = new_texts(10, 20)
    texts, model = np.random.default_rng(0).permutation([*easy, *hard] * 2).tolist(), load_classifier(folder)
    llm.down_after = len(llm.answered) + 8
    with in_process({"router": folder}) as server, ThreadPoolExecutor(6) as pool:
        results = [reply.json()["results"][0] for reply in pool.map(lambda t: classify(server, [t]), texts)]
        asked = model.stages[-1].answered(hard)
        assert asked.sum() == 8 and server.metric("mpd_fallback_texts_total") >= 2 * 12
        for text, result in zip(texts, results, strict=True):
            assert result["fallback"] == (text in hard and result["stage"] == 1)
            assert result["label"] == model.stages[result["stage"] - 1].score([text]).labels()[0]

        marked = (client := Client(str(server.http.base_url), "router")).classify(hard)
        assert client.predict(easy) == model.score(easy).labels()
        for unmarked in client.predict, client.predict_proba:
            with pytest.raises(UnavailableError, match="12 of the texts"):
                unmarked(hard)
        batch = server.http.post("/predict", json={"inputs": [[text] for text in hard]}).json()
        explained = classify(server, hard, explain=True).json()["results"]
        for records in marked, explained, [classes[0] for classes in batch]:
            assert [record.get("fallback", False) for record in records] == (~asked).tolist()

        llm.down_after = None
        wait_until(lambda: not any(one["fallback"] for one in classify(server, hard).json()["results"]), 60)
        assert classify(server, texts).json()["results"] == model.score(texts).records()
    assert not model.stages[-1].answered(easy).any()  # no audit spends money unasked


def test_triton_is_not_given_an_llm_without_its_examples(folder, tmp_path, capsys):
    assert run("triton", folder, "--out", tmp_path) == 1 and "Use mpd serve" in capsys.readouterr().err


def test_a_slow_answer_is_kept_for_the_next_request(folder, llm, new_texts):
    (easy, hard), llm.delay = new_texts(1, 1), 0.5
    with in_process({"router": folder}, hosted=HostedOptions(timeout=0.1)) as server:
        assert [one["fallback"] for one in classify(server, easy + hard).json()["results"]] == [False, True]
        wait_until(lambda: classify(server, hard).json()["results"][0]["stage"] == 2, 60)


def test_it_refuses_if_told_to_and_never_hides_a_wrong_key(folder, llm, new_texts):
    (easy, hard), llm.down = new_texts(1, 1), True
    models = {"router": folder, "llm": folder.with_name("llm")}
    with in_process(models, hosted=HostedOptions(fallback=False)) as server:
        assert classify(server, easy, model="router").status_code == 200
        for name in models:
            reply = classify(server, hard, model=name)
            assert (reply.status_code, reply.headers["Retry-After"]) == (503, "1")
    llm.down, llm.key = False, "sesame"
    with in_process({"router": folder}) as server:
        assert classify(server, hard).status_code == 502


def test_a_caller_gets_no_words_of_the_host_and_the_right_reason(folder, llm, caplog):
    example = load_classifier(folder).stages[-1].examples.texts[0]
    llm.refuse = lambda request: (422, f"Invalid input: {request['messages'][1]}")
    with in_process({"llm": folder.with_name("llm")}) as server:
        reply = classify(server, ["a text that the host quotes"])
        assert reply.status_code == 503 and example not in reply.text and "Invalid input" in caplog.text
        llm.refuse = lambda request: (400, "content_filter")
        [record] = Client(str(server.http.base_url), "llm").classify(["a text that is blocked"])
        assert record["label"] is None and "LLM refused" in record["reason"]


def test_the_cap_on_calls_covers_all_workers_and_reloads(folder, llm, new_texts):
    (_, hard), before = new_texts(0, 8), len(llm.answered)
    with mpd_server(folder, "--workers", "2", "--max-calls", "3") as server:
        for texts in hard[:2], hard[2:]:
            for text in texts:  # a new connection may reach either worker
                httpx.post(f"{server.url}/v1/classify", json={"texts": [text]}, trust_env=False, timeout=60)
            assert server.http.post("/v2/repository/models/router/load").is_success
        marks = [one["fallback"] for one in classify(server, hard).json()["results"]]
    assert marks == [False] * 3 + [True] * 5 and len(llm.answered) == before + 3


def test_cached_first_rows_do_not_hide_the_cost_of_the_others(folder, new_texts):
    (_, hard), model = new_texts(0, 2), load_classifier(folder)
    model.score(hard)
    assert "about 0 calls" in expected_calls(model, hard, 2)
    assert "about 5,000 calls" in expected_calls(model, hard, 5000)


def test_an_audit_asks_the_llm_and_a_broken_promise_still_falls_back(folder, llm, new_texts, tmp_path):
    (easy, hard), log = new_texts(8, 3), tmp_path / "answers.jsonl"
    with in_process({"router": folder}, audit=AuditOptions(1, log)) as server:
        classify(server, texts := easy[:5] + hard[:2])
        wait_until(lambda: server.metric("mpd_audit_texts_total") == 7, 60)
        answers = {row["text"]: row["answer"] for row in map(json.loads, log.read_text().splitlines())}
        assert answers == dict(
            zip(texts, load_classifier(folder).stages[-1].score(texts).labels(), strict=True)
        )

        server.registry.models["router"].audit.agreement.add(np.zeros(100, bool))
        llm.down = True
        results = classify(server, [easy[0], easy[7], hard[0], hard[2]]).json()["results"]
        assert [(one["stage"], one["fallback"]) for one in results] == [(2, False), (1, True)] * 2


@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_a_second_run_of_score_fills_the_marked_rows_in(folder, llm, new_texts, tmp_path, capsys, form):
    easy, hard = new_texts(5, 12)
    pd.DataFrame({"text": [*easy, *hard, ""]}).to_csv(source := tmp_path / "in.csv")
    out, read = tmp_path / f"out.{form}", getattr(pd, f"read_{form}")
    llm.down_after = len(llm.answered) + 4
    assert run("score", folder, source, "--out", tmp_path / "strict.csv", "--no-fallback") == 1
    assert run("score", folder, source, "--out", out) == 0
    said, table = capsys.readouterr().err, read(out)
    assert "about 12 calls" in said and "8 rows have an earlier stage's answer" in said
    assert table["fallback"].sum() == 8 and table["prediction"][:-1].notna().all()

    llm.down_after = None
    assert run("score", folder, source, "--out", out, "--max-calls", 3) == 0
    assert read(out)["fallback"].sum() == 5
    assert run("score", folder, source, "--out", out) == 0
    table = read(out)[:-1]
    assert not table["fallback"].any() and table["stage"].tolist() == [1] * 5 + [2] * 12
    assert table["prediction"].tolist() == load_classifier(folder).score(easy + hard).labels()
    assert not out.with_name(f"{out.name}.partial").exists()
    assert run("score", folder, source, "--out", out) == 1  # a complete output is not replaced unasked
