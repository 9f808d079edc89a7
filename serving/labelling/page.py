"""Starting and stopping the labelling page."""

import random
import sys
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import compress
from pathlib import Path
from typing import Self

from mpd.errors import MPDError
from mpd.inference.model import Model
from mpd.serving.labelling.label_file import LabelFile
from mpd.serving.labelling.learner import ActiveLearner
from mpd.serving.labelling.server import PageServer
from mpd.serving.labelling.worklist import Worklist
from mpd.texts import Text, text_key

# A request takes the GIL again after each of about forty system calls. While the learner runs Python code,
# each of those waits for one switch interval, so the default of 5 ms would add up to 200 ms.
SWITCH_SECONDS = 0.0005


class LabellingPage:
    """Serves the page at `url`, from background threads, until it is closed."""

    def __init__(
        self, model: Model, texts: Sequence[Text], out: Path, port: int = 0, exact_cells: bool = False
    ) -> None:
        if model.space.kind == "regression":
            raise MPDError(
                "The labelling page offers classes, and this classifier gives numbers. Use mpd suggest."
            )
        with ExitStack() as stack:
            file = stack.enter_context(LabelFile(out, model.pairs, exact_cells))
            learner = ActiveLearner(model, _still_to_label(texts, model, file))
            self._worklist = Worklist(learner, file)
            server = stack.enter_context(PageServer(self._worklist, port))
            stack.callback(sys.setswitchinterval, sys.getswitchinterval())
            sys.setswitchinterval(SWITCH_SECONDS)
            learner.start()
            stack.callback(learner.stop)
            threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
            stack.callback(server.shutdown)
            self.url, self._running = server.url, stack.pop_all()

    @property
    def labelled(self) -> int:
        """The number of texts that have a label in the file."""
        return len(self._worklist.labels)

    @property
    def blank_rows(self) -> int:
        """The number of texts in the file whose label is empty."""
        return self._worklist.blank_rows

    def close(self) -> None:
        self._running.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<LabellingPage at {self.url}>"


def _still_to_label(texts: Sequence[Text], model: Model, file: LabelFile) -> list[Text]:
    """The distinct texts that have no label yet, in the file or among the training rows.

    They are shuffled, so that the first few are a random sample. The seed is fixed, so that a restart finds
    their features in the cache.
    """
    distinct = list({text_key(text): text for text in texts}.items())
    random.Random(0).shuffle(distinct)
    labelled = {text_key(text) for text, label in file.earlier.items() if label is not None}
    # A text whose row has an empty label is spelt as in the file, so that its label fills that row in.
    blank = {text_key(text): text for text, label in file.earlier.items() if label is None}
    new = [blank.get(key, text) for key, text in distinct if key not in labelled]
    return list(compress(new, ~model.seen.contains(new, labelled_only=True)))
