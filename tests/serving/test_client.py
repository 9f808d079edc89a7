"""The client, on our server. tests/serving/test_nvidia.py runs it on Triton."""

import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
import uvicorn

from benchmarks.serving.servers import free_ports, mpd_server, wait_until
from mpd import MPDClassifier, MPDError
from mpd.encoders.remote import RemoteEncoder
from mpd.network.calls import ServerError
from mpd.serving.client import Client
from mpd.serving.server.admission import ServerLimits
from mpd.serving.server.app import App
from mpd.serving.server.registry import LoadOptions, ModelRegistry
from tests import tiny
from tests.serving_support import need, slow_texts

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tiny_folder):
    limits = "--max-texts", 64, "--max-queue", 2, "--max-characters", 5000, "--max-body", 10_000
    with mpd_server(tiny_folder, tiny_folder / "encoder", *limits) as up:
        yield up


def test_65_texts_for_a_limit_of_64(server, tiny_folder):
    texts, before = tiny.examples(22)[0][:65], server.metric("mpd_request_seconds_count")
    found = Client(server.url, "topics", batch_size=1000).predict_proba(iter(texts))
    np.testing.assert_array_equal(found, MPDClassifier.load(tiny_folder).predict_proba(texts))
    assert server.metric("mpd_request_seconds_count") == before + 2


def test_requests_shrink_to_the_limit_on_bodies(server, tiny_folder):
    texts = slow_texts(7)
    assert Client(server.url, "topics").classify(texts) == MPDClassifier.load(tiny_folder).classify(texts)


def test_eight_threads_back_off_from_a_full_queue(server, tiny_folder):
    client, parts = Client(server.url, "topics", timeout=180), [slow_texts(6, seed) for seed in range(8)]
    with ThreadPoolExecutor(8) as pool:
        found = np.concatenate(list(pool.map(client.predict_proba, parts)))
    texts = [text for part in parts for text in part]
    np.testing.assert_array_equal(found, MPDClassifier.load(tiny_folder).predict_proba(texts))
    assert server.metric("mpd_requests_total", status="429") > 0


def test_mistakes_are_named(server):
    client = Client(server.url, "topics")
    assert client.predict_proba([]).shape == (0, 3)
    for call, cause in (
        (lambda: client.predict("one text"), r"pass \[text\]"),
        (lambda: client.predict([("a", "b")]), "Expected single texts"),
        (lambda: client.predict(["a"] * 70 + ["a" * 5001]), "At index 6, .* 5,000.*starts at index 64"),
        (lambda: Client(server.url, "absent"), "This server has: topics"),
        (lambda: Client(server.url, "encoder"), "not an mpd classifier"),
        (lambda: Client("localhost:8000", "topics"), "looks like http://"),
        (lambda: Client(server.url, "topics", api_key="a\nb"), "printable"),
    ):
        with pytest.raises(MPDError, match=cause):
            call()


@pytest.mark.parametrize("scheme", ["http", "grpc"])
def test_a_silent_or_absent_server_times_out(scheme):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        for port in silent.getsockname()[1], free_ports(1)[0]:
            with pytest.raises(ServerError, match=r"Gave up within 0\.2 s"):
                Client(f"{scheme}://127.0.0.1:{port}", "topics", timeout=0.2)


def test_https_checks_the_certificate_against_the_systems_authorities(tiny_folder, tmp_path, monkeypatch):
    need(shutil.which("openssl"), "openssl")
    key, certificate, (port,) = tmp_path / "key.pem", tmp_path / "certificate.pem", free_ports(1)
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    registry = ModelRegistry(
        {"topics": tiny_folder, "lm": tiny_folder / "encoder"}, LoadOptions(), ServerLimits()
    )
    registry.load("topics"), registry.load("lm")
    registry.ready, url = True, f"https://127.0.0.1:{port}"
    tls = {"ssl_keyfile": key, "ssl_certfile": certificate, "timeout_graceful_shutdown": 0}
    web = uvicorn.Server(uvicorn.Config(App(registry, None), port=port, log_config=None, **tls))
    with closing(registry), ThreadPoolExecutor(1) as pool:
        serving = pool.submit(web.run)
        try:
            wait_until(lambda: web.started or serving.done())
            with pytest.raises(ServerError, match="CERTIFICATE_VERIFY_FAILED"):
                Client(url, "topics")
            monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
            assert Client(url, "topics").classify(["rain"]) == MPDClassifier.load(tiny_folder).classify(
                ["rain"]
            )
            assert RemoteEncoder(url).spec == registry.models["lm"].encoder.spec
        finally:
            web.should_exit = True
