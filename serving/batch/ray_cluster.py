"""Connect to a Ray cluster or start a private one on loopback, and choose the number and size of workers."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

from mpd.errors import MPDError, require

# Ray's API server asks cloud metadata services where it is, even with usage reports and the dashboard off. No
# setting stops that, and scoring does not need the server. The name is private to Ray: so pyproject.toml
# bounds Ray's version, a test reads Ray's source, and a Ray that lacks the name is not started.
API_SERVER = "ray._private.node.Node.start_api_server"
THREADS = 4  # for a worker, at most, unless more are asked for


@contextmanager
def ray_session(address: str | None = None, cpus: int | None = None) -> Iterator[Any]:
    """Yield the `ray` module, connected. `cpus` sizes a private Ray. This sets environment variables."""
    require("ray", "ray", "pandas")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")  # or it logs errors about its own defaults
    if address is None or address.startswith(("127.", "localhost:")):
        # Despite its name, this is what keeps Ray on loopback on Linux too. Ray reads it on import.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    import ray

    quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
    try:
        if address is None:
            with _without_api_server(ray.__version__):
                ray.init("local", num_cpus=cpus, include_dashboard=False, **quiet)
        else:
            ray.init(address, **quiet)
    except MPDError:
        raise
    except (ConnectionError, ValueError) as error:
        raise MPDError(
            f"Ray at {address or 'this machine'} can't be used: {error}\nCheck --ray-address."
        ) from None
    try:
        yield ray
    except ray.exceptions.RayError as error:
        # Where Ray gives no cause, its message ends with one.
        cause = str(getattr(error, "cause", None) or error).strip().splitlines()[-1]
        raise MPDError(
            f"A Ray worker failed: {cause}\nEvery machine needs mpd, and the same files at the same paths. "
            "The same command goes on from the finished shards."
        ) from None
    finally:
        ray.shutdown()


def _without_api_server(version: str) -> ExitStack:
    stack = ExitStack()
    try:
        stack.enter_context(patch(API_SERVER))
    except (AttributeError, ImportError):
        raise MPDError(
            f"mpd can't keep Ray {version} on this machine alone. Install the version that pip install "
            "'.[ray]' chooses, or start Ray yourself and give --ray-address."
        ) from None
    return stack


@dataclass(frozen=True, kw_only=True)
class ClusterOptions:
    """The requested Ray workers. Fields that are None are chosen to fill the cluster."""

    address: str | None = None
    workers: int | None = None
    threads: int | None = None
    gpus: float | None = None
    device: str = "auto"

    def __post_init__(self) -> None:
        if any(count is not None and count < 1 for count in (self.workers, self.threads)):
            raise MPDError("--workers and --threads must be at least 1.")
        if self.gpus is not None and not 0 <= self.gpus <= 1:
            raise MPDError("--gpus must be from 0 to 1: a worker uses one GPU, or a share of one.")
        if self.gpus is not None and self.device == ("cpu" if self.gpus else "cuda"):
            raise MPDError(f"--gpus {self.gpus:g} and --device {self.device} disagree. Give one of them.")

    def sized(self, nodes: Sequence[Mapping[str, float]], fp16: bool) -> tuple[int, int, float]:
        """Return the number of workers, and the CPUs and GPUs of each. Each must fit on one of `nodes`."""
        cuda = self.device == "cuda" or (self.device == "auto" and fp16)
        gpus = float(cuda) if self.gpus is None else self.gpus
        sizes = [(int(node.get("CPU", 0)), node.get("GPU", 0)) for node in nodes]

        def room(threads: int) -> int:
            return sum(min(cpus // threads, int(cards / gpus) if gpus else cpus) for cpus, cards in sizes)

        # Enough workers to use every GPU, or else to leave no machine idle.
        wanted = self.workers or (room(1) if gpus else 0)
        most = THREADS if wanted else min([THREADS, *(cpus for cpus, _ in sizes if cpus)])
        threads = self.threads or next((count for count in range(most, 1, -1) if room(count) >= wanted), 1)
        workers = self.workers or room(threads)
        # Ray would wait for ever. A cluster may yet grow to the number of workers that was asked for.
        can_grow = self.address is not None and self.workers is not None
        if not can_grow and not 0 < workers <= room(threads):
            raise MPDError(
                f"Ray's machines have too few CPUs or GPUs for {workers or 1} × ({threads} CPUs and {gpus:g} "
                f"GPUs): {room(threads)} would fit. Change --workers, --threads, --gpus or --device."
            )
        return workers, threads, gpus
