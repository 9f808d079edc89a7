"""Fine-tuning: through prompts, after LM-BFF, or through a linear layer. Importing this loads no torch."""

from dataclasses import dataclass
from numbers import Integral, Real

from mpd.errors import MPDError, check_choice

METHODS, HEADS = ("auto", "prompt", "standard"), ("words", "mpd")
PROGRESS_FILES = "*.safetensors"  # in a run's work folder


@dataclass(frozen=True)
class FinetuneOptions:
    """What a user may choose about fine-tuning, beyond `Settings`. None leaves a choice to the data."""

    method: str = "auto"
    steps: int | None = None
    batch: int | None = None
    rate: float | None = None
    lora: int = 0  # the adapters' rank; with 0, the whole model is tuned
    head: str = "words"
    ensemble: bool = False
    keep_tuned: bool = False  # whether to keep the tuned model even if the frozen one is better

    def __post_init__(self) -> None:
        check_choice("method", self.method, METHODS)
        check_choice("head", self.head, HEADS)
        for name, least in ("steps", 1), ("batch", 1), ("lora", 0):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Integral) and int(value) >= least):
                raise MPDError(f"{name} is a whole number from {least} up, not {value!r}.")
        if self.rate is not None and not (isinstance(self.rate, Real) and 0 < self.rate < 1):
            raise MPDError(f"rate is a number between 0 and 1, such as 2e-5, not {self.rate!r}.")
        if (self.method == "standard") + (self.head == "mpd") + self.ensemble > 1:
            raise MPDError("Choose only one of --method standard, --head mpd and --ensemble.")
