"""The one error that users see, and the check for optional dependencies."""

from collections.abc import Sequence
from importlib.util import find_spec


class MPDError(ValueError):
    """Bad input or a missing piece. The message names the cause and the remedy in a line or two."""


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
