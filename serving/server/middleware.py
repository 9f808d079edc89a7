"""Middleware for every request: the API key, limits on bodies and the queue, errors, metrics and logs."""

import asyncio
import hmac
import json
import logging
import sys
import time
import traceback
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mpd.errors import MPDError, NonFiniteError, UnavailableError
from mpd.network.calls import ServerError
from mpd.serving.server import metrics
from mpd.serving.server.admission import HttpError, InProgress, ServerLimits, too_large
from mpd.serving.server.connection import TASK

# Reading these needs no key.
OPEN_PATHS = {"/", "/docs", "/openapi.json", "/v2/health/live", "/v2/health/ready", "/ping", "/health"}
MAX_BUFFERED_BODIES = 16  # the bodies in progress take at most this many times --max-body
CLIENT_CLOSED = 499  # nginx's status for a request whose client left before the response
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}

# POST routes and their handlers, by path. The middleware calls these directly, as FastAPI's routing takes
# longer than scoring a text with a static model.
FastRoutes = Mapping[str, tuple[BaseRoute, Callable[[Request], Awaitable[Response]]]]

log = logging.getLogger("mpd")


def json_response(value: Any, status: int = 200, headers: Any = None) -> Response:
    return Response(json.dumps(value), status, headers, "application/json")


def error_response(status: int, message: str, headers: Any = None) -> Response:
    return json_response({"error": message}, status, headers or _HEADERS.get(status))


def header(scope: Scope, name: bytes, default: str = "") -> str:
    """The value of a request header. `name` must be in lower case."""
    for key, value in scope["headers"]:
        if key == name:
            return value.decode("latin-1")
    return default


class RequestMiddleware:
    """Wraps the ASGI application, and passes data to and from the routes in the request's scope.

    It sets `body` for a POST. A route sets `model` and `text_count`, for the metrics and the log.
    """

    def __init__(
        self,
        app: ASGIApp,
        limits: ServerLimits,
        key: str | None,
        fast_routes: FastRoutes,
        in_progress: InProgress,
    ) -> None:
        self._app, self._limits, self._fast_routes = app, limits, fast_routes
        self._key = key.encode() if key else None
        self._requests, self._bytes, self._worker = (
            in_progress.requests,
            in_progress.bytes,
            in_progress.worker,
        )
        self._log = RequestLog()
        metrics.in_progress.set_function(lambda: self._requests[self._worker])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        began, status = time.perf_counter(), CLIENT_CLOSED

        def send_and_note_status(message: Message) -> Awaitable[None]:
            nonlocal status
            status = message.get("status", status)
            return send(message)

        scope[TASK] = asyncio.current_task()
        try:
            self._check_key(scope)
            handle = self._post if scope["method"] == "POST" else self._app
            await handle(scope, receive, send_and_note_status)
        except asyncio.CancelledError:
            if TASK in scope:  # a disconnect removes it, so this is a shutdown
                raise
        except Exception as error:
            scope.pop(TASK, None)
            if status == CLIENT_CLOSED:  # nothing was sent yet; FastAPI may respond and then re-raise
                await exception_response(error)(scope, receive, send_and_note_status)
        scope.pop(TASK, None)
        self._record(scope, status, time.perf_counter() - began)

    def _check_key(self, scope: Scope) -> None:
        if self._key and (scope["method"] == "POST" or scope["path"] not in OPEN_PATHS):
            scheme, _, key = header(scope, b"authorization").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(key.encode("latin-1"), self._key):
                raise HttpError(401, "This server wants its API key, in the header Authorization: Bearer KEY")

    async def _post(self, scope: Scope, receive: Receive, send: Send) -> None:
        if int(header(scope, b"content-length", "0")) > self._limits.max_body:
            raise too_large(self._limits.max_body)
        if (requests := sum(self._requests)) >= self._limits.max_queue:
            raise HttpError(429, f"The server is busy with {requests:,} requests. Try again shortly.")
        scope["body"] = body = bytearray()
        self._requests[self._worker] += 1
        try:
            if not await self._read_body(receive, body):
                return
            if fast_route := self._fast_routes.get(scope["path"]):
                scope["route"], handler = fast_route
                await (await handler(Request(scope)))(scope, receive, send)
            else:
                await self._app(scope, receive, send)
        finally:
            self._requests[self._worker] -= 1
            self._bytes[self._worker] -= len(scope.pop("body"))  # an idle connection keeps its last scope

    async def _read_body(self, receive: Receive, body: bytearray) -> bool:
        """Read the request's body into `body`. Returns False if the client disconnected."""
        while (message := await receive())["type"] == "http.request":
            body += (chunk := message.get("body", b""))
            self._bytes[self._worker] += len(chunk)
            if len(body) > self._limits.max_body:
                raise too_large(self._limits.max_body)
            if len(body) > 2**16 and sum(self._bytes) > MAX_BUFFERED_BODIES * self._limits.max_body:
                raise HttpError(429, "The server is busy with large requests. Try again shortly.")
            if not message.get("more_body"):
                return True
        return False

    def _record(self, scope: Scope, status: int, seconds: float) -> None:
        route = getattr(scope.get("route"), "path", "")
        model, texts = scope.get("model", ""), scope.get("text_count", 0)
        metrics.labelled(metrics.requests, route, model, status).inc()
        if status == 200 and texts:
            metrics.labelled(metrics.request_seconds, route, model).observe(seconds)
            metrics.labelled(metrics.texts, model).inc(texts)
        if scope["method"] == "POST":
            self._log.add(route, model, status, texts, seconds)


def exception_response(error: Exception) -> Response:
    """The error response for an exception. An unexpected one is logged, and gives a 500."""
    if isinstance(error, HttpError):
        return error_response(error.status, str(error))
    if isinstance(error, ServerError):  # from a classifier's remote encoder
        return error_response(502, str(error))
    if isinstance(error, UnavailableError):
        return error_response(503, str(error))
    if isinstance(error, NonFiniteError):
        log.error("%s", error)
        return error_response(500, str(error))
    if isinstance(error, MPDError):
        return error_response(422, str(error))
    # The error's own message is left out, as it may quote a text.
    log.error("%s in\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
    return error_response(500, "The server failed on this request. Its log says where.")


class RequestLog:
    """Writes a line for each POST to standard error, in the format of the rest of the log.

    `logging` is slower than scoring with a static model, so this writes once per iteration of the event loop.
    """

    def __init__(self) -> None:
        self._lines: list[str] = []

    def add(self, route: str, model: str, status: int, texts: int, seconds: float) -> None:
        if not log.isEnabledFor(logging.INFO):
            return
        if not self._lines:
            asyncio.get_running_loop().call_soon(self._write)
        self._lines.append(
            f"route={route} model={model} status={status} texts={texts} ms={seconds * 1000:.1f}"
        )

    def _write(self) -> None:
        lines, self._lines, now = self._lines, [], time.time()
        start = f"{time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(now))},{int(now % 1 * 1000):03d} INFO"
        with suppress(OSError):  # a full disk or a closed pipe must not stop the answers
            sys.stderr.write("".join(f"{start} {line}\n" for line in lines))
