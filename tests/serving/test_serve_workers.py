"""The processes of `mpd serve --workers`."""

import sys
from dataclasses import replace

import psutil
import pytest
from prometheus_client import CollectorRegistry, Counter, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.serving.servers import free_ports, mpd_server, running, wait_until
from mpd.errors import MPDError
from mpd.machine import allowed_cpus
from mpd.serving.forking import check_workers
from mpd.serving.server.peers import Peers
from mpd.storage.loading import load_classifier
from mpd.storage.saving import save_classifier
from tests.serving_support import classify


def test_far_more_workers_than_cpus_are_refused():
    check_workers(most := 4 * allowed_cpus())
    with pytest.raises(MPDError, match=f"--workers can be {most} at most"):
        check_workers(most + 1)


@pytest.mark.parametrize("label", ["a\rb", "a\nb", 'say "a\\"', "naïve 猫"])
def test_a_class_keeps_its_name_in_the_summed_metrics(tmp_path, label):
    Counter("texts", "Texts.", ["label"], registry=(registry := CollectorRegistry())).labels(label).inc()
    (peers := Peers(tmp_path, 0)).save_metrics(generate_latest(registry))
    [family] = text_string_to_metric_families(peers.all_metrics().decode())
    assert [(sample.labels, sample.value) for sample in family.samples] == [({"label": label}, 1)]


@pytest.mark.slow
def test_a_replacement_that_is_killed_as_it_starts_is_replaced_too(tiny_folder):
    with mpd_server(tiny_folder, "--workers", 2) as server:
        wait_until(lambda: "Serving" in server.log, 60)  # until then, a worker that dies stops the start
        supervisor = psutil.Process(server.process.pid)
        first = supervisor.children()
        first[0].kill()
        while not (new := set(supervisor.children()) - set(first)):
            assert server.process.poll() is None  # with no pause, to catch it before it has warmed up
        new.pop().kill()
        wait_until(lambda: server.log.count("Starting another") == 2, 60)
        server.http.headers["Connection"] = "close"
        assert {classify(server, ["rain"]).status_code for _ in range(10)} == {200}
        wait_until(lambda: len(supervisor.children()) == 2, 60)


@pytest.mark.slow
def test_a_worker_that_hangs_is_replaced_and_does_not_hold_up_a_reload(tiny_folder, tmp_path):
    save_classifier(model := load_classifier(tiny_folder), folder := tmp_path / "topics")
    impatient = (
        "import sys; from mpd.cli import main; from mpd.serving.server import supervisor; "
        "supervisor.HUNG_SECONDS = 5; sys.exit(main())"
    )
    [port] = free_ports(1)
    flags = "--port", port, "--workers", 2, "--watch", 0.1
    with running([sys.executable, "-c", impatient, "serve", folder, *flags], port) as server:
        wait_until(lambda: "Serving" in server.log, 60)
        psutil.Process(server.process.pid).children()[0].suspend()
        save_classifier(replace(model, text_columns=("title", "body")), folder, overwrite=True)
        wait_until(lambda: "Starting another" in server.log, 60)
        server.http.headers["Connection"] = "close"
        found = {classify(server, ["rain"]).json()["fingerprint"] for _ in range(10)}
        assert found == {load_classifier(folder).fingerprint[:12]} != {model.fingerprint[:12]}
