"""Distillation: training a small, fast student to answer as a teacher does. Importing this loads no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from os import PathLike

from mpd.encoders.opening import DEVICES, PRECISIONS
from mpd.errors import MPDError, check_choice
from mpd.training.settings import Runtime

AUTO, STATIC = "auto", "static"
MAX_UNREAD = 100_000  # the most texts that a static student learns from without the teacher reading them


@dataclass(frozen=True)
class DistillOptions:
    """What a user may choose about distillation."""

    model: str | PathLike[str] = AUTO  # or STATIC, or the name of the model to tune
    agreement: float | None = None  # with it, the result is a cascade
    epochs: int = 2
    start_from: Sequence[str | PathLike[str]] = ()  # the models that AUTO and STATIC choose among
    teacher_rows: int = 10_000  # the most texts that the teacher reads
    read_all: bool = False  # whether it goes on reading them when the student no longer gains
    seed: int = 0
    precision: str = "auto"
    device: str = "auto"
    threads: int | None = None
    progress: bool = False
    drop_limits: bool = False  # leave out the teacher's threshold and novelty limit
    report: str | PathLike[str] | None = None  # a page to write, of what the result saves
    api: str | None = None  # with a log: the host of an LLM that becomes the last stage
    llm: str | None = None  # and its name there
    max_calls: int | None = None  # to a hosted model

    def __post_init__(self) -> None:
        check_choice("precision", self.precision, PRECISIONS)
        check_choice("device", self.device, DEVICES)
        for name in "epochs", "teacher_rows", "seed":
            if not isinstance(value := getattr(self, name), Integral) or int(value) < 0:
                raise MPDError(f"{name} is a whole number from 0 up, not {value!r}.")
            object.__setattr__(self, name, int(value))  # numpy's integers can't be saved as JSON
        if (share := self.agreement) is not None and not (isinstance(share, Real) and 0 < share < 1):
            raise MPDError(f"agreement is a share between 0 and 1, such as 0.95, not {share!r}.")
        if bool(self.api) != bool(self.llm) or (self.llm and self.agreement is None):
            raise MPDError("For an LLM as the last stage, give all of --api URL, --llm NAME and --agreement.")
        names = [self.start_from] if isinstance(self.start_from, str | PathLike) else self.start_from
        object.__setattr__(self, "start_from", tuple(map(str, names)))
        object.__setattr__(self, "model", str(self.model or AUTO))

    @property
    def runtime(self) -> Runtime:
        return Runtime(self.device, self.threads, self.precision)
