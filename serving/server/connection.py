"""uvicorn's httptools protocol, with limits on the size of a request's headers and on its arrival time."""

import asyncio
import json
from http import HTTPStatus
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD = 2**16  # bytes of a request's line and headers; httptools has no limit of its own
ARRIVAL_SECONDS = 60  # for a whole request to arrive, from its first byte or from connecting
TASK = "mpd.task"  # the key, in a request's scope, of the task to cancel if the client disconnects


class HttpProtocol(HttpToolsProtocol):
    """One client's connection. If the client disconnects, its request is cancelled."""

    _unparsed = 0  # bytes read since the headers, or a chunk of the body, last ended
    _arriving = True  # whether a request has begun, or the first is still awaited
    _deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._start_deadline()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_deadline()
        if self.cycle and (task := self.cycle.scope.pop(TASK, None)):  # type: ignore[misc]
            task.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self._unparsed += len(data)
        self._arriving = True
        try:
            try:
                self.parser.feed_data(data)
            except httptools.HttpParserUpgrade as offer:
                self._decline_upgrade(data[offer.args[0] :])
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            return self._reject(400, "The request is not valid HTTP/1.1.")
        if self._unparsed > MAX_HEAD:
            self._reject(431, f"The headers are over the limit of {MAX_HEAD:,} bytes.")
        elif self._arriving and not self._deadline:  # most requests come in one piece, and need no timer
            self._start_deadline()

    def on_message_begin(self) -> None:
        self._arriving = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._unparsed = 0
        if not self.parser.should_upgrade():
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._unparsed = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        self._unparsed = 0
        # After an early error, the rest of the body has stopped uvicorn's idle timer, so ours takes over.
        self._arriving = self.cycle.response_complete
        self._stop_deadline()
        super().on_message_complete()
        if not self.pipeline:  # a large body pauses reading, which would hide a disconnect
            self.flow.resume_reading()

    def _decline_upgrade(self, rest: bytes) -> None:
        """Parse the request again without the Upgrade header that Java sends, as httptools skips the body."""
        line = b"%s %s HTTP/1.1" % (self.parser.get_method(), self.url)
        headers = [b"%s: %s" % (name, value) for name, value in self.headers if name != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.parser.feed_data(b"\r\n".join([line, *headers, b"", rest]))

    def _start_deadline(self) -> None:
        self._deadline = self.loop.call_later(ARRIVAL_SECONDS, self._too_slow)

    def _stop_deadline(self) -> None:
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None

    def _too_slow(self) -> None:
        if self.cycle and self.cycle.more_body and not self.cycle.response_started:
            self._reject(408, f"The body did not arrive within {ARRIVAL_SECONDS} s.")
        self.transport.close()

    def _reject(self, status: int, message: str) -> None:
        body = json.dumps({"error": message})
        head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\ncontent-type: application/json"
        self.transport.write(
            f"{head}\r\ncontent-length: {len(body)}\r\nconnection: close\r\n\r\n{body}".encode()
        )
        self.transport.close()
