"""The page's HTTP server. It listens on loopback, and refuses requests from other sites."""

import hmac
import json
import secrets
from http.server import BaseHTTPRequestHandler
from importlib.resources import files
from socketserver import ThreadingTCPServer
from typing import Any

from mpd.errors import MPDError
from mpd.serving.labelling.worklist import ConflictError, Worklist

HOST = "127.0.0.1"
MAX_BODY = 1 << 20


class PageServer(ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True

    def __init__(self, worklist: Worklist, port: int) -> None:
        try:
            super().__init__((HOST, port), _Handler)
        except (OSError, OverflowError, TypeError) as error:
            raise MPDError(f"Can't listen on port {port}: {error}. Choose another --port.") from None
        self.worklist, self.token = worklist, secrets.token_hex(16)
        self.url = f"http://{HOST}:{self.server_address[1]}/"
        self.page = (files(__package__) / "page.html").read_bytes().replace(b"%TOKEN%", self.token.encode())


class _Handler(BaseHTTPRequestHandler):
    server: PageServer
    disable_nagle_algorithm = True  # or an answer's body would wait 40 ms behind its headers
    timeout = 60

    @property
    def _tab(self) -> str:
        """A random name that each browser tab gives itself, so that it undoes only its own steps."""
        return self.headers.get("X-Tab", "")

    def do_GET(self) -> None:
        worklist = self.server.worklist
        routes = {"/next": lambda: worklist.next(self._tab), "/status": worklist.status}
        if refusal := self._refusal(needs_token=self.path in routes):
            self._send(403, {"error": refusal})
        elif self.path in routes:
            self._send(200, routes[self.path]())
        elif self.path.partition("?")[0] == "/":
            self._send(200, self.server.page, "text/html; charset=utf-8")
        else:
            self._send(404, {"error": f"The page is at {self.server.url}"})

    def do_POST(self) -> None:
        if refusal := self._refusal(needs_token=True):
            return self._send(403, {"error": refusal})
        try:
            self._send(200, self._answer(self._body()))
        except ConflictError as error:
            self._send(409, {"error": str(error), "view": error.view})
        except MPDError as error:
            self._send(422, {"error": str(error)})
        except OSError as error:
            self._send(507, {"error": f"{error}. Fix that, and try again."})

    def _answer(self, body: dict[str, Any]) -> dict[str, Any]:
        worklist, tab, row = self.server.worklist, self._tab, body.get("row")
        match self.path, body:
            case "/label", _:
                worklist.label(tab, row, body.get("label"), body.get("saved"))
            case "/remove", _:
                worklist.remove(tab, row, body.get("saved"))
            case "/skip", _:
                worklist.skip(tab, row)
            case "/next", _:
                pass
            case "/undo", _:
                return worklist.undo(tab)
            case "/open", _:
                return worklist.open(tab, row)
            case "/history", {"find": str(find), "count": int(count)}:
                return worklist.history(find, count)
            case _:
                raise MPDError("The page makes no such request.")
        return worklist.next(tab, body.get("resume"))

    def _refusal(self, needs_token: bool) -> str | None:
        # The check of the host stops DNS rebinding. It allows any port, for an ssh tunnel.
        host = self.headers.get("Host", "")
        if host.partition(":")[0] not in (HOST, "localhost"):
            return f"The page is at {self.server.url}"
        if self.headers.get("Origin", f"http://{host}") != f"http://{host}":
            return "Other sites can't use this page."
        # Only our own page can read the token, which is in its source.
        token = self.headers.get("X-Token", "").encode()
        if needs_token and not hmac.compare_digest(token, self.server.token.encode()):
            return "This page is from an earlier run of mpd label. Reload it."
        return None

    def _body(self) -> dict[str, Any]:
        try:
            length = int(self.headers.get("Content-Length", ""))
            body = json.loads(self.rfile.read(length)) if 0 <= length <= MAX_BODY else None
        except (ValueError, RecursionError, OSError):
            body = None
        if not isinstance(body, dict):
            raise MPDError(f"Send a JSON object of up to {MAX_BODY:,} bytes.")
        return body

    def _send(self, status: int, value: Any, kind: str = "application/json") -> None:
        body = value if isinstance(value, bytes) else json.dumps(value).encode()
        source = f"'nonce-{self.server.token}'" if isinstance(value, bytes) else "'none'"
        headers = {
            "Content-Type": kind,
            "Content-Length": str(len(body)),
            "Content-Security-Policy": f"default-src 'none'; script-src {source}; style-src {source}; "
            "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
            "Cross-Origin-Resource-Policy": "same-origin",
            "X-Content-Type-Options": "nosniff",
            "Cache-Control": "no-store",
        }
        self.send_response(status)
        for name, text in headers.items():
            self.send_header(name, text)
        try:
            self.end_headers()
            self.wfile.write(body)
        except ConnectionError:  # the tab was closed
            self.close_connection = True

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing. The page asks for the status every second, which would flood the terminal."""
