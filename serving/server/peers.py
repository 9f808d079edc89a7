"""How the processes of one server call each other, and add up their metrics.

Each listens on a Unix socket in a private folder. A call is one line of JSON, and so is its reply.
"""

import json
import os
import socket
import socketserver
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.parser import text_string_to_metric_families

from mpd.errors import MPDError

SUPERVISOR = "supervisor"  # its address; a worker's is its number
METRICS_SECONDS = 5  # after which a worker's last metrics are used
# The gauges that add up. Any other is the same in every worker, or tells of the process that started last.
_ADDED = {
    "mpd_requests_in_progress",
    "process_open_fds",
    "process_resident_memory_bytes",
    "process_virtual_memory_bytes",
}


class Peers:
    """The addresses of a supervisor and its workers. It is made before they are forked."""

    def __init__(self, folder: Path, workers: int) -> None:
        self._folder, self.workers = folder, range(workers)
        self._short = f"/proc/self/fd/{os.open(folder, os.O_RDONLY)}"  # a socket's path has 107 bytes at most

    def listen(
        self, address: int | str, methods: Mapping[str, Callable[..., Any]]
    ) -> socketserver.UnixStreamServer:
        """A worker answers each call on a thread. The supervisor starts none, as it must be safe to fork."""

        class Handler(socketserver.StreamRequestHandler):
            def handle(self) -> None:
                method, *arguments = json.loads(self.rfile.readline())
                try:
                    reply = {"result": methods[method](*arguments)}
                except Exception as error:
                    reply = {"error": str(error)}
                self.wfile.write(json.dumps(reply).encode())

        (self._folder / str(address)).unlink(missing_ok=True)  # of a worker that died
        return (_Server if address == SUPERVISOR else _ThreadingServer)(f"{self._short}/{address}", Handler)

    def call(self, address: int | str, *method_and_arguments: Any, timeout: float | None = None) -> Any:
        """Return the method's result, or None if that process has ended or does not answer in time."""
        try:
            with socket.socket(socket.AF_UNIX) as peer:
                peer.settimeout(timeout)
                peer.connect(f"{self._short}/{address}")
                peer.sendall(json.dumps(method_and_arguments).encode() + b"\n")
                reply = json.loads(peer.makefile("rb").read() or b"{}")
        except OSError:
            return None
        if "error" in reply:
            raise MPDError(reply["error"])
        return reply.get("result")

    def save_metrics(self, text: bytes) -> str:
        """Publish this process's metrics. Returns the name of their file."""
        path = self._folder / f"metrics-{os.getpid()}"
        (new := self._folder / f"new-{os.urandom(8).hex()}").write_bytes(text)
        return new.replace(path).name

    def all_metrics(self) -> bytes:
        """The metrics of the whole server. A dead worker's counters stay, so that no total falls."""
        alive = {self.call(worker, "metrics", timeout=METRICS_SECONDS) for worker in self.workers}
        families = [
            family
            for path in sorted(self._folder.glob("metrics-*"))
            for family in text_string_to_metric_families(path.read_bytes().decode())
            if path.name in alive or family.type != "gauge"
        ]
        return generate_latest(_Merged(families))


class _Server(socketserver.UnixStreamServer):
    request_queue_size = socket.SOMAXCONN


class _ThreadingServer(socketserver.ThreadingMixIn, _Server):
    daemon_threads = True


@dataclass(frozen=True)
class _Merged:
    """A collector that gives each metric family once."""

    families: Iterable[Metric]

    def collect(self) -> Iterator[Metric]:
        merged: dict[str, tuple[Metric, dict[Any, float]]] = {}
        for family in self.families:
            _, values = merged.setdefault(family.name, (family, {}))
            adds = family.type != "gauge" or family.name in _ADDED
            for name, labels, value, *_ in family.samples:
                before = values.get(key := (name, tuple(labels.items())), 0)
                values[key] = before + value if adds else max(before, value)
        for first, values in merged.values():
            family = Metric(first.name, first.documentation, first.type)
            for (name, labels), value in values.items():
                family.add_sample(name, dict(labels), value)
            yield family
