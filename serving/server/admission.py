"""Admission control: the limits on a request, and the 429 for one that would wait too long.

Each accepted request reserves its estimated seconds of work in a backlog. A turn is one slice or batch of a
request's work. Requests take turns, so a new one waits only for as many turns of the others as it needs
itself.
"""

import mmap
import statistics
from collections import deque
from dataclasses import dataclass

from mpd.errors import MPDError
from mpd.network.tensors import MAX_STRINGS
from mpd.serving.contract import MAX_CHARACTERS

_TIMINGS = 15  # kept for a cost estimate: their median ignores one stall, and adapts after eight slow ones


@dataclass(frozen=True)
class ServerLimits:
    """The values of the `--max-*` flags."""

    max_body: int = 8 * 2**20  # bytes of a request, also once decompressed
    max_texts: int = 1024  # in a request
    max_characters: int = MAX_CHARACTERS  # of a text
    max_queue: int = 1024  # requests in progress
    max_wait: float = 5.0  # seconds that a new request would spend waiting for others

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not value > 0:
                raise MPDError(f"--{name.replace('_', '-')} must be above 0, not {value}.")
        if self.max_texts > MAX_STRINGS:
            raise MPDError(f"--max-texts can be {MAX_STRINGS:,} at most. For whole tables, use mpd score.")


class HttpError(MPDError):
    """An error with its own HTTP status. Most other MPDErrors are a 422."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def too_large(limit: int) -> HttpError:
    return HttpError(413, f"The body is over the limit of {limit:,} bytes. Send fewer texts at a time.")


class InProgress:
    """The requests that a server has accepted, and their bytes. Forked workers share it, and need no lock."""

    def __init__(self, workers: int = 1) -> None:
        self.requests, self.bytes = (memoryview(mmap.mmap(-1, 8 * workers)).cast("q") for _ in range(2))
        self.worker = 0  # this process writes only its own entry of each

    def claim(self, worker: int) -> None:
        self.worker = worker
        self.requests[worker] = self.bytes[worker] = 0  # a worker that died left its counts


class CostEstimate:
    """The median `seconds` per unit, such as a token, that a step has recently taken."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._timings: deque[float] = deque(maxlen=_TIMINGS)

    def record(self, seconds: float, units: int) -> None:
        self._timings.append(seconds / units)
        self.seconds = statistics.median_low(self._timings)


@dataclass(eq=False, slots=True)
class Reservation:
    """An accepted request's share of a backlog. As a context manager, it is released on exit."""

    backlog: "Backlog"
    seconds: float  # of work that remains
    turn_seconds: float  # how long it runs before the next request does

    def release(self, seconds: float) -> None:
        """Take work that is finished off the backlog."""
        seconds = min(seconds, self.seconds)
        self.seconds -= seconds
        self.backlog.seconds -= seconds

    def __enter__(self) -> "Reservation":
        return self

    def __exit__(self, *_: object) -> None:
        self.release(self.seconds)
        self.backlog.reservations.remove(self)


class Backlog:
    """The unfinished work of the requests that share a worker pool. Only the event loop uses it."""

    def __init__(self, max_wait: float) -> None:
        self.max_wait = max_wait
        self.reservations: set[Reservation] = set()
        self.seconds = 0.0  # of all the reservations

    def expected_wait(self, turns: int) -> float:
        """The seconds that a new request, which needs this many turns, would wait for the others."""
        return sum(min(other.seconds, turns * other.turn_seconds) for other in self.reservations)

    def admit(self, seconds: float, turns: int) -> Reservation:
        """Reserve `seconds` of work, done in that many `turns`, or raise a 429."""
        if self.seconds > self.max_wait and (wait := self.expected_wait(turns)) > self.max_wait:
            raise HttpError(
                429, f"The server is busy: this would wait {wait:.1f} s for others. Try again shortly."
            )
        self.reservations.add(reservation := Reservation(self, seconds, seconds / turns))
        self.seconds += seconds
        return reservation
