"""Starts the HTTP server, loads its models, and shuts it down gracefully."""

import logging
import signal
import socket
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from ipaddress import ip_address

import uvicorn
from starlette.types import ASGIApp

from mpd.errors import MPDError
from mpd.network.calls import KEY_VARIABLE, Address
from mpd.serving.server.app import App
from mpd.serving.server.connection import HttpProtocol
from mpd.serving.server.registry import ModelRegistry

DRAIN_SECONDS = 120  # that accepted requests get to finish, after SIGTERM
IDLE_SECONDS = 75  # before an idle connection is closed: longer than the usual load balancer keeps it

log = logging.getLogger("mpd")


@dataclass(frozen=True)
class ServerOptions:
    host: str
    port: int
    key: str | None
    watch: float  # seconds between looks for a changed folder; 0 never looks
    origins: Sequence[str] = ()  # the sites whose pages may call it


def web_server(app: ASGIApp) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        http=HttpProtocol,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,  # its lines would quote the query
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=IDLE_SECONDS,
        timeout_graceful_shutdown=DRAIN_SECONDS,
    )
    return uvicorn.Server(config)


def serve(registry: ModelRegistry, options: ServerOptions, announce: Callable[[str], None]) -> None:
    """Open the port, load the models, and serve until a signal comes and the accepted requests are done."""
    listener = listen(options.host, options.port)
    url, stop = public_url(listener, options), threading.Event()
    server = web_server(App(registry, options.key, options.origins))

    def load_and_watch() -> None:
        try:
            for name in registry.folders:
                if stop.is_set():
                    return
                registry.load(name)
            registry.ready = True
            announce(url)
            if options.watch:
                registry.watch(options.watch, stop)
        except BaseException:
            server.should_exit = True
            raise

    # uvicorn raises SIGTERM again once it has drained, which would end the process as if it had been killed.
    signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    with ThreadPoolExecutor(1) as pool:
        loader = pool.submit(load_and_watch)
        try:
            server.run([listener])
        finally:
            stop.set()
            pool.shutdown()
            registry.close()
    loader.result()


def public_url(listener: socket.socket, options: ServerOptions) -> str:
    """The server's URL. Warns if other machines can use it with no key."""
    host, port = listener.getsockname()[:2]
    url = Address("http", host, port, "").origin
    if not options.key and not ip_address(host).is_loopback:
        log.warning("Anyone who can reach %s can use it. To require a key, set %s.", url, KEY_VARIABLE)
    return url


def listen(host: str, port: int, shared: bool = False) -> socket.socket:
    """Linux divides a port's connections among its `shared` sockets."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048, reuse_port=shared)
    except (OSError, OverflowError) as error:
        raise MPDError(
            f"Can't listen on {host}, port {port}: {error}. Choose another --port or --host."
        ) from None
    # Connections inherit this. Without it, a response's body would wait 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
