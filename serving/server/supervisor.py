"""`mpd serve --workers N`: one process loads the models, and forks the workers that serve them.

The supervisor answers no request. It reloads for all workers at once, and replaces one that dies.
"""

import logging
import multiprocessing
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from weakref import WeakKeyDictionary

from mpd.encoders import Encoder
from mpd.errors import MPDError
from mpd.files import Scratch
from mpd.serving.forking import check_off_gpu, fork
from mpd.serving.server import metrics
from mpd.serving.server.admission import HttpError, InProgress
from mpd.serving.server.app import App
from mpd.serving.server.folders import Loaded, Watcher, copied, encoders_of, log_loaded, open_copy
from mpd.serving.server.models import ServedModel
from mpd.serving.server.peers import SUPERVISOR, Peers
from mpd.serving.server.registry import ModelRegistry
from mpd.serving.server.running import ServerOptions, listen, public_url, web_server

_TICK = 0.1  # seconds between looks at the signal to stop
_ATTEMPTS = 3  # at starting a dead worker's replacement, before the server stops
HUNG_SECONDS = 300  # that a worker may take to load a model, before it is replaced

log = logging.getLogger("mpd")


class Supervisor:
    """`registry` has loaded nothing. Each worker fills its own copy of it."""

    def __init__(self, registry: ModelRegistry, options: ServerOptions, workers: int) -> None:
        self._registry, self._options = registry, options
        self._peers, self._in_progress = Peers(registry.scratch.path, workers), InProgress(workers)
        self._watcher = Watcher(registry.folders, self._load)
        self._loaded: dict[str, Loaded] = {}
        # A worker with several threads opens its own session, from the copy that the encoder came from.
        self._copies: WeakKeyDictionary[Encoder, Scratch] = WeakKeyDictionary()
        self._processes: dict[int, BaseProcess] = {}
        self._stopping = False
        self._inbox = self._peers.listen(SUPERVISOR, {"reload": self._reload})
        self._listeners = _listeners(options.host, options.port, workers)

    def run(self, announce: Callable[[str], None]) -> None:
        """Serve until a signal comes and every worker has finished its accepted requests."""
        url = public_url(self._listeners[0], self._options)
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_stopping", True))
        try:
            for name in self._registry.folders:
                self._watcher.load(name)
            self._publish_metrics()
            self._start(*self._peers.workers)
            announce(url)
            self._supervise()
        finally:
            self._close_sockets()
            for process in self._processes.values():
                process.terminate()
            for process in self._processes.values():
                process.join()

    def _supervise(self) -> None:
        interval, looked = self._options.watch, time.monotonic()
        while not self._stopping:
            for number, process in list(self._processes.items()):
                if not process.is_alive() and not self._stopping:
                    log.error("A worker ended with status %s. Starting another.", process.exitcode)
                    self._replace(number)
            if interval and time.monotonic() - looked >= interval:
                self._watcher.look()
                self._publish_metrics()
                looked = time.monotonic()
            if wait([self._inbox.fileno()], _TICK):
                self._inbox.handle_request()

    def _replace(self, number: int) -> None:
        """What killed a worker, such as a lack of memory, may kill the next one as it starts."""
        for _ in range(_ATTEMPTS - 1):
            try:
                return self._start(number)
            except MPDError as error:
                log.error("%s Starting another.", error)
        self._start(number)

    def _start(self, *numbers: int) -> None:
        """Fork these workers, and wait until they have warmed up."""
        reports = []
        for number in numbers:
            reader, writer = multiprocessing.Pipe(duplex=False)
            with writer:
                self._processes[number] = fork(partial(self._work, number, writer))
            reports.append(reader)
        for number, reader in zip(numbers, reports, strict=True):
            with reader:
                try:
                    failure = reader.recv()
                except EOFError:
                    failure = "A worker ended as it started."
            if failure and not self._stopping:
                self._processes[number].join()  # or it would stay as a zombie, once replaced
                raise MPDError(failure)

    def _load(self, name: str) -> None:
        """Open one copy of the folder here and in every worker. None switches until all are ready to."""
        path, options, scratch = self._registry.folders[name], self._registry.options, Scratch()
        running = [encoder for loaded in self._loaded.values() for encoder in encoders_of(loaded)]
        with copied(path, scratch, running) as copy:
            loaded = open_copy(copy, path, options)
            check_off_gpu(encoders_of(loaded))
            for number in self._processes:
                self._call_or_kill(number, "prepare", name, str(copy))
        for number in self._processes:
            self._call_or_kill(number, "switch")
        for encoder in encoders_of(loaded):
            self._copies.setdefault(encoder, scratch)
        self._loaded[name] = loaded
        log_loaded(name, loaded, options)

    def _call_or_kill(self, number: int, *method_and_arguments: str) -> None:
        """A worker that hangs would hold up every reload, and then serve the old model. It is replaced."""
        if self._peers.call(number, *method_and_arguments, timeout=HUNG_SECONDS) is None:
            log.error("A worker does not answer.")
            self._processes[number].kill()

    def _reload(self, name: str) -> bool:
        try:
            self._watcher.reload(name)
        finally:
            self._publish_metrics()
        return True

    def _publish_metrics(self) -> None:
        self._peers.save_metrics(metrics.as_text(metrics.reloads))

    def _close_sockets(self, but: socket.socket | None = None) -> None:
        self._inbox.server_close()
        for listener in self._listeners:
            if listener is not but:
                listener.close()

    def _work(self, number: int, report: Connection) -> None:
        """A worker's whole life, after the fork."""
        registry, peers, listener = self._registry, self._peers, self._listeners[number]
        self._close_sockets(but=listener)
        self._in_progress.claim(number)
        metrics.reloads.clear()  # the supervisor counts them
        server = web_server(App(registry, self._options.key, self._options.origins, self._in_progress))
        signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
        with ExitStack() as stack:
            stack.callback(registry.close)
            try:
                while self._loaded:  # taken, so that a reload frees them
                    registry.switch(registry.prepare(*self._loaded.popitem()))
            except MPDError as error:
                return report.send(str(error))
            _join(registry, peers, number)
            report.send(None)
            server.run([listener])


def _join(registry: ModelRegistry, peers: Peers, number: int) -> None:
    """Make a worker's registry part of the whole server."""
    prepared: list[ServedModel] = []

    def prepare(name: str, copy: str) -> bool:
        prepared[:] = [
            registry.prepare(name, open_copy(Path(copy), registry.folders[name], registry.options))
        ]
        return True

    def switch() -> bool:
        registry.switch(prepared.pop())
        return True

    def reload(name: str) -> None:
        if not peers.call(SUPERVISOR, "reload", name):
            raise HttpError(503, "The server is stopping.")

    methods: dict[str, Callable[..., object]] = {
        "prepare": prepare,
        "switch": switch,
        "metrics": lambda: peers.save_metrics(registry.own_metrics()),
    }
    threading.Thread(target=peers.listen(number, methods).serve_forever, daemon=True).start()
    registry.reload, registry.traffic_metrics, registry.ready = reload, peers.all_metrics, True


def _listeners(host: str, port: int, count: int) -> list[socket.socket]:
    """A socket for each worker, all on one port. With a shared socket, one would take a whole burst."""
    with listen(host, port) as alone:  # fails if the port is taken, even by a server that would share it
        port = alone.getsockname()[1]
    return [listen(host, port, shared=True) for _ in range(count)]
