"""The server's HTTP: limits on connections, other origins, and standing behind a proxy."""

import re
from urllib.parse import urljoin

import pytest

from mpd.cli import main
from mpd.serving.server import connection
from tests.serving_support import classify, in_process, post, read_reply

SITE = "https://app.example.com"
REQUEST = post({"texts": ["rain"]})


@pytest.fixture(scope="module")
def server(tiny_folder):
    with in_process({"topics": tiny_folder}, max_body=1000) as up:
        yield up


def is_closed(caller):
    try:
        return caller.recv(1) == b""
    except ConnectionResetError:
        return True


@pytest.mark.parametrize("sent", [b"", b"\r\n", REQUEST[:30]])
@pytest.mark.parametrize("earlier", [0, 1])
def test_a_connection_that_sends_no_whole_head_is_closed(server, monkeypatch, sent, earlier):
    monkeypatch.setattr(connection, "ARRIVAL_SECONDS", 0.2 + earlier)
    with server.connect() as caller:
        if earlier and sent:  # with nothing sent after an answer, the longer limit on idling applies
            caller.sendall(REQUEST)
            assert read_reply(caller)[0] == 200
        monkeypatch.setattr(connection, "ARRIVAL_SECONDS", 0.2)
        caller.sendall(sent)
        caller.settimeout(30)
        assert is_closed(caller)


def test_a_slow_body_gets_408_and_gives_up_its_place(server, monkeypatch):
    monkeypatch.setattr(connection, "ARRIVAL_SECONDS", 1)
    with server.connect() as caller:
        caller.sendall(REQUEST[:-3])
        assert read_reply(caller) == (408, {"error": "The body did not arrive within 1 s."})
    assert server.metric("mpd_requests_in_progress") == 0


@pytest.mark.parametrize("head", ["GET /{}", "GET / HTTP/1.1\r\nLong: {}", "GET / HTTP/1.1\r\n{}"])
def test_a_head_has_a_limit(server, head):
    with server.connect() as caller:
        caller.sendall(head.format("a" * connection.MAX_HEAD).encode())
        assert read_reply(caller)[0] == 431 and is_closed(caller)


def test_the_limit_is_for_each_request_of_a_connection(server):
    with server.connect() as caller:
        for _ in range(3):
            caller.sendall(post({"texts": ["rain"]}, headers=f"Cookie: {'a' * 50_000}\r\n"))
            assert read_reply(caller)[0] == 200
        caller.sendall(b"not http\r\n\r\n")
        assert read_reply(caller)[0] == 400


@pytest.mark.parametrize("split", [0, 20, -20, -5])
def test_an_offer_of_http2_is_declined_and_the_body_read(server, split):
    offer = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAA\r\n"
    request, expected = post({"texts": ["rain"]}, headers=offer), classify(server, ["rain"]).json()
    with server.connect() as caller:
        for _ in range(2):
            caller.sendall(request[:split])
            server.http.get("/v2/health/live")  # so that the server reads the two parts apart
            caller.sendall(request[split:])
            assert read_reply(caller) == (200, expected)


def test_a_null_id_is_no_id(server):
    text = {"name": "text", "datatype": "BYTES", "shape": [1], "data": ["rain"]}
    body = {"id": None, "parameters": None, "outputs": None, "inputs": [text]}
    reply = server.http.post("/v2/models/topics/infer", json=body)
    assert reply.status_code == 200 and "id" not in reply.json()
    assert server.http.post("/v2/models/topics/infer", json=body | {"id": 7}).status_code == 422


def test_failed_reloads_are_counted_from_zero(tiny_folder):
    with in_process({"fresh": tiny_folder}) as server:
        assert 'mpd_reloads_total{model="fresh",outcome="failed"} 0.0' in server.http.get("/metrics").text


def test_the_docs_stay_under_a_proxys_path(server):
    (link,) = re.findall(r"\burl: '(.*)'", server.http.get("/docs").text)
    address = urljoin(f"{SITE}/team/mpd/docs", link)
    assert address == f"{SITE}/team/mpd/openapi.json"
    document = server.http.get("/openapi.json").json()
    assert [urljoin(address, each["url"]) for each in document["servers"]] == [f"{SITE}/team/mpd/"]
    assert "max_novelty" in document["components"]["schemas"]["ClassifyRequest"]["properties"]


def test_only_the_origins_that_were_named_may_call(server, tiny_folder, capsys):
    def ask_first(server, origin):
        headers = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        return server.http.options("/v1/classify", headers=headers | {"Origin": origin})

    allowed = "access-control-allow-origin"
    assert allowed not in ask_first(server, SITE).headers
    with in_process({"topics": tiny_folder}, [SITE], key="sesame") as opened:
        assert (ask_first(opened, SITE).status_code, ask_first(opened, SITE).headers[allowed]) == (200, SITE)
        assert allowed not in ask_first(opened, "https://other.example.com").headers
        for key, status in ("sesame", 200), ("wrong", 401):
            opened.http.headers.update({"Origin": SITE, "Authorization": f"Bearer {key}"})
            reply = classify(opened, ["rain"])
            assert (reply.status_code, reply.headers[allowed]) == (status, SITE)
    with pytest.raises(SystemExit):
        main(["serve", str(tiny_folder), "--allow-origin", "app.example.com"])
    assert "give a scheme and a host" in capsys.readouterr().err
