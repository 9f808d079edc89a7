"""The errors that users see, and the check for optional dependencies."""

import sys
from collections.abc import Callable, Sequence
from importlib.util import find_spec


class MPDError(ValueError):
    """Bad input or a missing piece. The message names the cause and the remedy in a line or two."""


class NonFiniteError(MPDError):
    """The model gave NaN or infinite values. That is no fault of the input."""


class UnavailableError(MPDError):
    """A hosted model is down, busy or slow. What it has answered is kept, so the call can be made again."""


class CallLimitError(UnavailableError):
    """The cap on calls to a hosted model is reached."""


class NotFittedError(MPDError, AttributeError):
    """A classifier was used before it was trained. `not_fitted` makes one."""

    def __reduce__(self) -> tuple[Callable[..., "NotFittedError"], tuple[object, ...]]:
        return not_fitted, self.args  # so that it can come back from a worker process


def not_fitted(message: str) -> NotFittedError:
    """An error that is also scikit-learn's NotFittedError, if the caller has imported that to catch it."""
    if theirs := sys.modules.get("sklearn.exceptions"):
        return type("NotFittedError", (NotFittedError, theirs.NotFittedError), {})(message)
    return NotFittedError(message)


def require(extra: str, *modules: str) -> None:
    """Refuse to go on without `modules`, naming the extra that installs them."""
    missing = [name for name in modules if find_spec(name) is None]
    if missing:
        raise MPDError(
            f"This needs {' and '.join(missing)}. In a clone of mpd, run: pip install '.[{extra}]' "
            f"(the '{extra}' extra of multi-prompt-decoder)."
        )


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise MPDError(f"{name} is one of {', '.join(choices)}, not {value!r}.")
