"""llama.cpp's real server, which .ci/llama.sh installs, and a proxy that puts faults in front of it."""

import atexit
import json
import os
import socket
import subprocess
import threading
import time
from collections import Counter
from contextlib import suppress
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx

from tests.serving_support import need

_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
LLAMA = Path(os.environ.get("MPD_TEST_LLAMA") or _CACHE / "mpd-tests" / "llama")


def embeddings_url():
    """Where all-MiniLM-L6-v2 is served, under any name. The server lasts as long as this process."""
    return _server("embeddings", "--embeddings", "--pooling", "mean", "-c", "2048", "-ub", "512")


def chat_url(trained=False):
    """The same for a chat model with random weights, whose answers are valid, quick and arbitrary.

    The `trained` one is SmolLM2-135M-Instruct, which takes a second or more for each answer.
    """
    return _server("chat" if trained else "random", "-c", "4096", "--parallel", "1", "--cache-ram", "0")


@cache
def _server(model, *flags):
    need((LLAMA / "stamp").exists(), "llama.cpp: run bash .ci/llama.sh")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [LLAMA / "env/bin/llama-server", "-m", LLAMA / f"{model}.gguf", *flags, "--threads", "1"]
    command += "--host", "127.0.0.1", "--port", str(port), "--log-disable"
    process = subprocess.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"})
    atexit.register(lambda: (process.kill(), process.wait()))
    while process.poll() is None:
        with suppress(httpx.TransportError):
            if httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success:
                return f"http://127.0.0.1:{port}/v1"
        time.sleep(0.05)
    raise RuntimeError(f"llama-server ended with status {process.returncode}.")


class FaultyProxy:
    """Passes requests on to `upstream`, with the faults in its attributes, which may change at any time.

    with FaultyProxy(chat_url(), busy_every=3) as proxy:
        ...  # call proxy.url, and then look at proxy.answered
    """

    down = False  # every connection is dropped
    down_after = None  # it goes down once it has passed on so many requests
    busy_every = None  # every Nth request gets a 429
    drop_every = None  # every Nth request's connection is dropped, before it is passed on
    max_inputs = None  # a request with more texts to embed gets a 413
    reorder = False  # embeddings come back in reverse
    delay = 0  # seconds before a request is passed on
    key = None  # a request without this API key gets a 401
    refuse = None  # a function of the request, which may give a status and a message to answer with
    change = None  # a function that changes the answer's JSON in place

    def __init__(self, upstream, **faults):
        assert all(hasattr(FaultyProxy, name) for name in faults), faults
        vars(self).update(faults)
        self.headers = []  # of every request
        self.answered = []  # the requests that were passed on, which a real host would charge for
        self._upstream, self._lock = upstream.removesuffix("/v1"), threading.Lock()
        self._closed = threading.Event()
        self._client = httpx.Client(trust_env=False, timeout=300)
        self._web = _Server(("127.0.0.1", 0), _Handler)
        self._web.proxy = self
        self.url = f"http://127.0.0.1:{self._web.server_port}/v1"

    def __enter__(self):
        threading.Thread(target=self._web.serve_forever, args=[0.01]).start()
        return self

    def __exit__(self, *_):
        self._closed.set()
        self._web.shutdown()
        self._web.server_close()
        self._client.close()

    @property
    def asked(self):
        """Each text that was embedded, or the last message of each chat."""
        return [
            text
            for request in self.answered
            for text in request.get("input") or [request["messages"][-1]["content"]]
        ]

    @property
    def repeats(self):
        return [text for text, count in Counter(self.asked).items() if count > 1]

    def answer(self, path, headers, request):
        """The status and the JSON to answer with, or None to drop the connection."""
        with self._lock:
            self.headers.append(headers)
            busy, drop = (n and len(self.headers) % n == 0 for n in (self.busy_every, self.drop_every))
            if self.down or drop or (self.down_after is not None and len(self.answered) >= self.down_after):
                return None
            if refusal := self._refusal(headers, request, busy):
                return refusal[0], {"error": {"message": refusal[1]}}
            self.answered.append(request)
        if self._closed.wait(self.delay):
            return None
        reply = self._client.post(self._upstream + path, json=request)
        answer = reply.json()
        if self.reorder and "data" in answer:
            answer["data"].reverse()
        if self.change and reply.is_success:
            self.change(answer)
        return reply.status_code, answer

    def _refusal(self, headers, request, busy):
        if self.key and headers.get("authorization") != f"Bearer {self.key}":
            return 401, f"Incorrect API key: {headers.get('authorization')}"
        if busy:
            return 429, "Rate limit reached."
        if self.max_inputs and len(request.get("input", ())) > self.max_inputs:
            return 413, f"batch size {len(request['input'])} > maximum allowed batch size {self.max_inputs}"
        return self.refuse and self.refuse(request)


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if (answer := self.server.proxy.answer(self.path, self.headers, request)) is None:
            return
        status, body = answer[0], json.dumps(answer[1]).encode()
        with suppress(ConnectionError):  # the caller may have given up
            self.send_response(status)
            self.send_header("content-length", str(len(body)))
            if status == 429:
                self.send_header("retry-after-ms", "20")
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_):
        pass
