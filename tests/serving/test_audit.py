"""The live audit, and a server of several processes."""

import json
import os
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import psutil
import pytest

from benchmarks.serving.servers import mpd_server, wait_until
from mpd.cli import main
from mpd.serving.server import audit
from mpd.serving.server.audit import AuditOptions
from mpd.storage.loading import load_classifier
from mpd.storage.saving import save_classifier
from tests import tiny
from tests.serving_support import classify, in_process, post, read_reply, static_student
from tests.stored_folders import joined, with_head, with_stage

pytestmark = pytest.mark.slow

TEXTS = tiny.examples(30, seed=7)[0]


@pytest.fixture(scope="module")
def cascade(tiny_folder, tiny_model):
    """A cascade with a promise, whose student never says weather."""
    student = static_student(tiny_folder, tiny_model)
    student = with_head(student, biases=student.first.head.biases - np.float32([0, 0, 1000]))
    margin = float(np.quantile(student.score(TEXTS).cascade_margin, 0.2))
    student = with_stage(student, choices={"promised_agreement": 0.9})
    return joined(student, max(margin, 0), load_classifier(tiny_folder))


@pytest.fixture(scope="module")
def traffic(cascade):
    """The texts on which it agrees with its teacher, and those on which it does not."""
    agrees = np.equal(cascade.score(TEXTS).labels(), teacher_labels(cascade, TEXTS))
    return [np.array(TEXTS)[rows].tolist() for rows in (agrees, ~agrees)]


@pytest.fixture
def folder(cascade, tmp_path):
    save_classifier(cascade, tmp_path / "topics")
    return tmp_path / "topics"


def teacher_labels(cascade, texts):
    return cascade.stages[-1].score(texts).labels()


def results(server, texts):
    return classify(server, texts).json()["results"]


def audited(server, count):
    wait_until(lambda: server.metric("mpd_audit_texts_total") == count, 60)


def test_drift_trips_the_audit_and_the_teacher_answers_until_it_ends(cascade, traffic, folder, caplog):
    usual, drifted = traffic
    with in_process({"topics": folder}, audit=AuditOptions(1)) as server:
        assert results(server, usual * 5) == cascade.score(usual * 5).records()
        audited(server, count := 5 * len(usual))
        assert 0.9 < server.metric("mpd_audit_bound") < 1 and server.metric("mpd_audit_broken") == 0

        assert {result["stage"] for result in results(server, drifted)} == {1}
        audited(server, count := count + len(drifted))
        assert server.metric("mpd_audit_broken") == 1 and "is broken" in caplog.text
        assert server.metric("mpd_audit_agreed_total") == count - len(drifted)
        server.http.post("/v2/repository/models/topics/load")  # the same content keeps its verdict
        assert server.http.get("/v1/models/topics").json()["audit"]["broken"]

        found = results(server, drifted)
        assert [(one["label"], one["stage"]) for one in found] == [
            (label, 2) for label in teacher_labels(cascade, drifted)
        ]
        audited(server, count := count + len(drifted))
        assert server.metric("mpd_audit_agreed_total") == 5 * len(usual)  # it still judges the student

        results(server, usual * 5)
        audited(server, count + 5 * len(usual))
        assert server.metric("mpd_audit_broken") == 0 and "holds again" in caplog.text
        assert results(server, drifted) == cascade.score(drifted).records()


def test_the_log_has_each_answer_of_the_teacher_and_a_fair_sample(cascade, folder, tiny_model, tmp_path):
    log, texts = tmp_path / "answers.jsonl", tiny.examples(300, seed=8)[0]
    with in_process({"topics": folder}, audit=AuditOptions(0.3, log)) as server:
        server.registry.models["topics"].audit._random = np.random.default_rng(0)
        handed_on = {
            text for text, one in zip(texts, results(server, texts), strict=True) if one["stage"] == 2
        }
    rows = list(map(json.loads, log.read_text().splitlines()))
    assert [row["answer"] for row in rows] == teacher_labels(cascade, [row["text"] for row in rows])
    hard, sampled = np.array([(row["text"] in handed_on, row["random_sample"]) for row in rows]).T
    assert (hard | sampled).all() and hard.sum() == sum(text in handed_on for text in texts)
    assert sampled.sum() / len(texts) == pytest.approx(0.3, abs=0.06)
    assert sampled[hard].mean() == pytest.approx(0.3, abs=0.12)
    assert log.stat().st_mode & 0o777 == 0o600

    flags = "--answers", "answer", "--agreement", 0.8, "--start-from", tiny_model("sentence"), "--epochs", 0
    assert main(list(map(str, ["distill", log, *flags, "--out", tmp_path / "next"]))) == 0
    assert load_classifier(tmp_path / "next").classes == cascade.classes


def test_a_local_teacher_audits_unasked_within_its_share_of_the_time(cascade, traffic, folder, monkeypatch):
    monkeypatch.setattr(audit, "SHARE", 1)
    monkeypatch.setattr(audit, "CPU_SHARE", 1e-9)
    with in_process({"topics": folder}) as server:
        results(server, traffic[0] * 10)
        audited(server, audit.BATCH)
        waiting = server.registry.models["topics"].audit.waiting
        assert sum(len(sample.texts) for sample in waiting) == audit.SHORT_QUEUE - audit.BATCH
    assert (
        AuditOptions(0).share_for(cascade) == AuditOptions().share_for(with_stage(cascade, choices={})) == 0
    )


def test_bad_flags_are_refused(folder, capsys):
    for flags, cause in (
        (["--audit", "2"], "from 0 to 1"),
        (["--workers", "0"], "at least 1"),
        (["--log-answers", folder / "absent" / "log"], "No such file"),
    ):
        assert main(["serve", str(folder), *map(str, flags)]) == 1 and cause in capsys.readouterr().err


def test_workers_act_as_one_server(cascade, traffic, folder, tiny_folder):
    usual, drifted = traffic

    def afresh(texts):
        """On a new connection, which goes to either worker."""
        reply = server.http.post("/v1/classify", json={"texts": texts})
        assert reply.status_code == 200, reply.text
        return reply.json()

    flags = "--workers", 2, "--threads", 2, "--audit", 1, "--max-queue", 6, "--watch", 0.1
    with mpd_server(folder, *flags) as server, ThreadPoolExecutor(3) as pool:
        server.http.headers["Connection"] = "close"
        answers = [reply["results"][0] for reply in pool.map(afresh, [[text] for text in usual[:20]])]
        assert answers == cascade.score(usual[:20]).records()
        wait_until(lambda: server.metric("mpd_texts_total") == 20, 60)
        assert server.metric("mpd_class_texts_total") == 20 and server.metric("mpd_model_info") == 1

        stalled = [socket.create_connection(("127.0.0.1", server.http.base_url.port)) for _ in range(6)]
        for caller in stalled:
            caller.sendall(post({"texts": usual[:1]})[:-1])
        wait_until(lambda: server.metric("mpd_requests_in_progress") == 6, 60)
        assert {classify(server, ["rain"]).status_code for _ in range(8)} == {429}
        for caller in stalled:
            with caller:
                caller.sendall(b"}")
                assert read_reply(caller)[0] == 200

        afresh(drifted)
        audited(server, 26 + len(drifted))
        assert {afresh(drifted[:1])["results"][0]["stage"] for _ in range(10)} == {2}

        wait_until(lambda: server.metric("mpd_texts_total") == 36 + len(drifted), 60)
        supervisor = psutil.Process(server.process.pid)
        os.kill(supervisor.children()[0].pid, signal.SIGKILL)
        wait_until(lambda: "Starting another" in server.log, 60)
        assert {afresh(drifted[:1])["results"][0]["stage"] for _ in range(10)} == {2}
        wait_until(lambda: server.metric("mpd_texts_total") == 46 + len(drifted), 60)

        replaced = replace(cascade, text_columns=("title", "body"))
        callers = [pool.submit(lambda: [afresh(usual[:1]) for _ in range(30)]) for _ in range(2)]
        save_classifier(replaced, folder, overwrite=True)
        wait_until(lambda: server.metric("mpd_reloads_total", outcome="ok") == 1, 60)
        assert all(caller.result() for caller in callers) and server.metric("mpd_audit_broken") == 0
        fingerprints = {afresh(usual[:1])["fingerprint"] for _ in range(10)}
        assert fingerprints == {load_classifier(folder).fingerprint[:12]}

        shutil.rmtree(folder)
        assert server.http.post("/v2/repository/models/topics/load").status_code == 422
        assert {afresh(usual[:1])["fingerprint"] for _ in range(10)} == fingerprints
        shutil.copytree(tiny_folder, folder)
        loaded = server.http.post("/v2/repository/models/topics/load").json()["fingerprint"]
        assert {afresh(usual[:1])["fingerprint"] for _ in range(10)} == {loaded} != fingerprints

        workers = supervisor.children()
        server.process.terminate()
        assert server.process.wait(60) == 0 and len(workers) == 2 and not psutil.wait_procs(workers, 1)[1]
        assert "Traceback" not in server.log
