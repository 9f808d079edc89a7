"""Progress, rate and time left, on standard error."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from tqdm import tqdm

from mpd.serving.batch.request import SILENT, Listener


@contextmanager
def progress_bar(quiet: bool) -> Iterator[Listener]:
    bars: list[tqdm] = []

    def progress(done: int, total: int | None) -> None:
        if not bars:  # made late, so that neither loading nor resumed rows count towards the rate
            every = 0.2 if sys.stderr.isatty() else 30  # seconds; a log needs few lines
            bar = tqdm(
                total=total, initial=done, unit=" rows", mininterval=every, maxinterval=60, smoothing=0.05
            )
            bars.append(stack.enter_context(bar))
        bars[0].update(done - bars[0].n)

    with ExitStack() as stack:
        yield SILENT if quiet else Listener(lambda message: tqdm.write(message, file=sys.stderr), progress)
