"""Inference on a CUDA device. Importing this loads neither torch nor Triton."""

import ctypes
import io
import os
import shutil
import sysconfig
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path

import onnxruntime

from mpd.encoders import Encoder
from mpd.errors import MPDError

PROVIDER = "CUDAExecutionProvider"


class NoEngineError(MPDError):
    """Every engine failed to start, or gave wrong answers."""


def rehearsing() -> bool:
    """Whether the GPU code runs on the CPU, for tests: in Triton's interpreter, and with no CUDA graphs."""
    return os.environ.get("MPD_CUDA_REHEARSAL") == "1"


def unavailable() -> str | None:
    """Return why CUDA can't be used, as a clause, or None if it can."""
    if missing := [name for name in ("torch", "triton") if find_spec(name) is None]:
        return f"it needs {' and '.join(missing)} (on Linux, in a clone of mpd: pip install '.[gpu]')"
    if rehearsing():
        return None if os.environ.get("TRITON_INTERPRET") == "1" else "a rehearsal needs TRITON_INTERPRET=1"
    import torch

    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA"
    if not torch.cuda.is_available():
        driver = ", which needs driver 580 or later" if torch.version.cuda.startswith("13.") else ""
        return f"torch finds no GPU with a driver for CUDA {torch.version.cuda}{driver} (see nvidia-smi)"
    return None


def compiler_problem() -> str | None:
    """Return what is missing, if anything, for the C file that Triton compiles at its first launch."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return f"Triton's kernels need a C compiler, and there is no {' or '.join(compilers)}. Install gcc."
    if not Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h").exists():
        return "Triton's kernels need Python's C headers. Install them (on Debian and Ubuntu: python3-dev)."
    return None


def provider_problem() -> str | None:
    """Load the libraries that ONNX Runtime's CUDA provider needs. Returns what is wrong, if anything.

    ONNX Runtime itself would only log a failure to load them, and carry on with the CPU.
    """
    if PROVIDER not in onnxruntime.get_available_providers():
        return "This onnxruntime has no CUDA. Uninstall it, and install onnxruntime-gpu."
    with redirect_stdout(io.StringIO()):  # it prints its failures, and stdout may be carrying results
        onnxruntime.preload_dlls()
    # Loading the provider outside ONNX Runtime is not safe, so only the libraries that it links to are tried.
    major = onnxruntime.cuda_version.partition(".")[0]
    for library in (f"libcudart.so.{major}", f"libcublas.so.{major}", "libcurand.so.10"):
        try:
            ctypes.CDLL(library)
        except OSError as error:
            return (
                f"onnxruntime-gpu {onnxruntime.__version__} can't load its CUDA libraries ({error}). "
                "Run: pip install 'onnxruntime-gpu[cuda,cudnn]'"
            )
    return None


def open_encoder(folder: Path) -> Encoder:
    """Open an fp16 encoder folder on the GPU. The encoder's `device` is "cuda"."""
    from mpd.encoders.cuda.encoder import CudaEncoder

    return CudaEncoder(folder, os.environ.get("MPD_CUDA_ENGINE") or "auto", "cpu" if rehearsing() else "cuda")
