"""What both clients guard against, on servers that are not ours."""

import gzip
import multiprocessing
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler

import pytest

from mpd import MPDError
from mpd.encoders.remote import RemoteEncoder
from mpd.network import kserve
from mpd.network.calls import Address
from mpd.network.kserve import HttpSession
from mpd.serving.client import Client
from tests.network.servers import other_server, serving

clients = pytest.mark.parametrize("connect", [RemoteEncoder, lambda url: Client(url, "topics")])


@clients
def test_neither_a_redirect_nor_a_proxy_is_followed(connect, monkeypatch):
    with other_server(200) as (stranger, seen), other_server(307, [("Location", stranger)]) as (url, sent):
        for name in "http_proxy", "all_proxy":
            monkeypatch.setenv(name, stranger)
        monkeypatch.setenv("no_proxy", "")
        with pytest.raises(MPDError, match="answered 307"):
            connect(url)
    assert (len(sent), seen) == (1, [])


@clients
@pytest.mark.parametrize("body", [b"<html>", b"[]", b'{"models": 3, "parameters": 3}', b"[" * 100_000])
def test_another_kind_of_server_is_named(connect, body):
    with (
        other_server(200, body=body) as (url, _),
        pytest.raises(MPDError, match=r"like mpd serve|not an mpd"),
    ):
        connect(url)


def test_a_reply_is_bounded_and_never_unpacked(monkeypatch):
    monkeypatch.setattr(kserve, "MAX_REPLY", 5000)
    with other_server(200, body=bytes(5001)) as (url, _), pytest.raises(MPDError, match="over 5,000 bytes"):
        HttpSession(Address.of(url), {}, 60).get("/")
    packed = gzip.compress(bytes(1_000_000))
    with other_server(200, [("Content-Encoding", "gzip")], packed) as (url, _):
        assert HttpSession(Address.of(url), {}, 60).get("/") == packed


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_a_socket_is_used_again_but_not_by_a_forked_child():
    ports = []

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            ports.append(self.client_address[1])
            self.send_response(200)
            self.send_header("Content-Length", 0)
            self.end_headers()

    with serving(Handler) as url:
        server = HttpSession(Address.of(url), {}, 60)
        server.get("/"), server.get("/")
        child = multiprocessing.get_context("fork").Process(target=server.get, args=["/"])
        child.start()
        child.join()
    assert ports[0] == ports[1] != ports[2]


@pytest.mark.parametrize("head", [b"HTTP/1.1 200 OK\r\nX-Slow: ", b"HTTP/1.1 200 OK\r\n\r\n"])
def test_the_timeout_covers_a_whole_request_to_a_server_that_trickles(head):
    done = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            with suppress(OSError):
                self.wfile.write(head)
                while not done.wait(0.02):
                    self.wfile.write(b"x")

    with serving(Handler) as url:
        try:
            with pytest.raises(MPDError, match=r"No whole answer .* Gave up within 0\.3 s"):
                Client(url, "topics", timeout=0.3)
        finally:
            done.set()
