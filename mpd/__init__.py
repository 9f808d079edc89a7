"""Turn a few labelled examples into a fast text classifier."""

import os as _os
from pathlib import Path as _Path

# ONNX Runtime reads this when it is imported. Its uploader would report to Microsoft, and its thread makes a
# forked child abort or hang on exit.
_os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# In a checkout, export/, kernels/ and serving/ stand beside this folder rather than inside it.
_checkout = _Path(__file__).parent.parent
if (_checkout / "kernels" / "sinkhorn_numpy.py").exists():
    __path__.append(str(_checkout))

from mpd.classifier import MPDClassifier  # noqa: E402
from mpd.errors import CallLimitError, MPDError, NotFittedError, UnavailableError  # noqa: E402
from mpd.tasks.task import Task  # noqa: E402

__all__ = ["CallLimitError", "MPDClassifier", "MPDError", "NotFittedError", "Task", "UnavailableError"]
