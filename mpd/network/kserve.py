"""Clients for `mpd serve` and other KServe v2 servers, over HTTP or over NVIDIA Triton's gRPC."""

import json
import os
import ssl
import threading
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from importlib import import_module
from time import monotonic
from typing import Any
from urllib.parse import quote

import httpx

from mpd.errors import MPDError
from mpd.network.calls import Address, ServerError, with_retries
from mpd.network.tensors import HEADER, Tensors, read_message, write_message

MAX_REPLY = 2**29  # bytes
NOT_OURS = "does not answer like mpd serve. Check the address."
_GRPC_STATUSES = {"UNAVAILABLE": 503, "RESOURCE_EXHAUSTED": 429}

_Reply = tuple[bytes, str | None]  # the body, and the size of its JSON if binary data follows


class HttpSession:
    """HTTP requests to one server. Each has `timeout` seconds in all, retries included. Thread-safe.

    Redirects are not followed, so no key or text can be led elsewhere. Nor are the environment's proxies,
    unless `proxies` says so.
    """

    def __init__(
        self, address: Address, headers: Mapping[str, str], timeout: float, proxies: bool = False
    ) -> None:
        if address.scheme not in ("http", "https"):
            raise MPDError("This server's URL must start with http:// or https://.")
        self.headers = {**headers, "accept-encoding": "identity"}
        self._address, self._timeout, self._proxies = address, timeout, proxies
        self._clients: dict[int, httpx.Client] = {}  # by process, as a forked child can't share a socket

    def get(self, route: str) -> bytes:
        return self._call(route, None, {})[0]

    def get_json(self, route: str) -> Any:
        try:
            return json.loads(self.get(route))
        except (json.JSONDecodeError, UnicodeDecodeError, RecursionError):
            raise MPDError(f"{self._address.origin} {NOT_OURS}") from None

    def exchange(self, route: str, tensors: Tensors, parameters: Mapping[str, Any] | None = None) -> Tensors:
        """Post a KServe v2 request, and return the reply's tensors."""
        message = {"parameters": {"binary_data_output": True, **(parameters or {})}}
        return read_message(
            *self._call(route, *write_message(message, "inputs", tensors, tensors)), "outputs"
        )[1]

    def post_json(self, route: str, body: bytes, seconds: float) -> bytes:
        """One attempt, with no retries. It raises TimeoutError after `seconds`."""
        return self._call_within(route, body, self.headers | {"content-type": "application/json"}, seconds)[0]

    def _call(self, route: str, body: bytes | None, headers: dict[str, str]) -> _Reply:
        return with_retries(partial(self._call_within, route, body, self.headers | headers), self._timeout)

    def _call_within(self, route: str, body: bytes | None, headers: dict[str, str], seconds: float) -> _Reply:
        """httpx times each read, not the whole request, so the request runs on a thread that we wait for."""
        reply: Future[_Reply] = Future()

        def send() -> None:
            try:
                reply.set_result(self._send(route, body, headers, seconds))
            except Exception as error:
                reply.set_exception(error)

        threading.Thread(target=send, name="mpd-request", daemon=True).start()
        try:
            return reply.result(seconds)
        except TimeoutError:
            raise TimeoutError(f"No whole answer from {self._address.origin}.") from None

    def _send(self, route: str, body: bytes | None, headers: dict[str, str], seconds: float) -> _Reply:
        origin, content, deadline = self._address.origin, bytearray(), monotonic() + seconds
        method, url = "POST" if body else "GET", origin + self._address.path + route
        try:
            with self._client().stream(method, url, content=body, headers=headers, timeout=seconds) as reply:
                for chunk in reply.iter_raw():  # not decompressed, so the limit bounds the memory used
                    content += chunk
                    if monotonic() > deadline:
                        raise TimeoutError
                    if len(content) > MAX_REPLY:
                        raise MPDError(
                            f"{origin} sent a reply of over {MAX_REPLY:,} bytes. Check the address."
                        )
        except httpx.TimeoutException:
            raise TimeoutError from None
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            raise ServerError(f"No answer from {origin} ({error}). Is the server running?") from None
        if (status := reply.status_code) != 200:
            reason = _reason(content, foreign=headers.get("content-type") == "application/json")
            raise ServerError(f"{origin} answered {status}: {reason}", status, reason, _retry_after(reply))
        return bytes(content), reply.headers.get(HEADER)

    def _client(self) -> httpx.Client:
        if (process := os.getpid()) not in self._clients:
            self._clients[process] = client = httpx.Client(
                verify=ssl.create_default_context(),  # the system's authorities, such as a company's own
                trust_env=self._proxies,
                follow_redirects=False,
                limits=httpx.Limits(max_connections=None),
            )
            weakref.finalize(self, client.close)
        return self._clients[process]


def _reason(content: bytearray, foreign: bool) -> str:
    """The message of an error. A `foreign` server, such as a host of models, may give it in any form."""
    try:
        error = json.loads(content)["error"]
        return str(error["message"] if isinstance(error, dict) else error)[:500]
    except (ValueError, KeyError, TypeError, RecursionError):
        return " ".join(content[:500].decode(errors="replace").split()) if foreign else f"it {NOT_OURS}"


def _retry_after(reply: httpx.Response) -> float | None:
    for header, unit in ("retry-after-ms", 0.001), ("retry-after", 1):
        with suppress(KeyError, ValueError):  # a date is left to the usual backoff
            return seconds if (seconds := float(reply.headers[header]) * unit) > 0 else None
    return None


class HttpModel:
    """One model on a server."""

    def __init__(self, address: Address, name: str, headers: dict[str, str], timeout: float) -> None:
        self._session = HttpSession(address, headers, timeout)
        self._route = f"/v2/models/{quote(name, safe='')}"

    def config(self) -> Any:
        return self._session.get_json(f"{self._route}/config")

    def infer(self, texts: Tensors, parameters: Mapping[str, Any]) -> Tensors:
        return self._session.exchange(f"{self._route}/infer", texts, parameters)


class GrpcModel:
    """The same interface as `HttpModel`. gRPC's errors are mapped to HTTP statuses."""

    def __init__(self, address: Address, name: str, headers: dict[str, str], timeout: float) -> None:
        try:
            self._triton = import_module("tritonclient.grpc")
        except (ImportError, RuntimeError):  # tritonclient raises the second if grpcio is missing
            raise MPDError("gRPC needs tritonclient. Run: pip install 'tritonclient[grpc]'") from None
        self._client = self._triton.InferenceServerClient(address.netloc, ssl=address.scheme == "grpcs")
        self._origin, self._name, self._headers, self._timeout = address.origin, name, headers, timeout

    def config(self) -> Any:
        return self._call(self._client.get_model_config, as_json=True)["config"]

    def infer(self, texts: Tensors, parameters: Mapping[str, Any]) -> Tensors:
        inputs = [
            self._triton.InferInput(name, values.shape, "BYTES").set_data_from_numpy(values)
            for name, values in texts.items()
        ]
        result = self._call(self._client.infer, inputs=inputs, parameters=dict(parameters))
        return {output.name: result.as_numpy(output.name) for output in result.get_response().outputs}

    def _call(self, method: Callable[..., Any], **options: Any) -> Any:
        def once(seconds: float) -> Any:
            try:
                return method(self._name, headers=dict(self._headers), client_timeout=seconds, **options)
            except self._triton.InferenceServerException as error:
                if error.status() == "StatusCode.DEADLINE_EXCEEDED":
                    raise TimeoutError(f"No answer from {self._origin}.") from None
                raise ServerError(f"{self._origin}: {error.message()}", _status(error)) from None

        return with_retries(once, self._timeout)


def _status(error: Any) -> int | None:
    if "failed to connect" in error.message():  # gRPC has one status for this and for a full queue
        return None
    return _GRPC_STATUSES.get((error.status() or "").removeprefix("StatusCode."), 400)
