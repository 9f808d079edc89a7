"""Opens an encoder on the right device and engine. Each encoder is opened once in a process, and shared."""

import logging
import sys
import threading
from pathlib import Path
from weakref import WeakValueDictionary

from mpd.encoders import Encoder, EncoderSpec, cuda, hosted
from mpd.encoders.cpu import CpuEncoder
from mpd.encoders.families import family_of
from mpd.encoders.stored import StoredEncoder, check_encoder, read_spec
from mpd.errors import MPDError, check_choice

DEVICES = ("auto", "cpu", "cuda")
PRECISIONS = ("auto", "fp32", "fp16", "int8")
_SLOW = "fp16 is slow on a CPU. For speed here, run: mpd export FOLDER --precision int8"

log = logging.getLogger("mpd")
_open: WeakValueDictionary[tuple[str, str, int | None], Encoder] = WeakValueDictionary()
_opening = threading.Lock()


def is_url(location: str) -> bool:
    return location.startswith(("http://", "https://"))


def choose_precision(precision: str, device: str, architecture: str | None = None) -> str:
    """Resolve "auto" for a model that is about to be built: fp16 if it will run on a GPU, or else int8."""
    if _cpu_only(architecture):
        choose_device(device, precision, "", architecture)  # refuses a GPU that was asked for and is absent
        return "int8" if precision == "auto" else precision
    if device == "cuda" and precision not in ("auto", "fp16"):
        raise MPDError(f"{precision} runs on the CPU. For CUDA, use --precision fp16.")
    if precision != "auto" and device != "cuda":
        return precision
    return "fp16" if _can_use_gpu(device) else "int8"


def choose_device(device: str, precision: str, name: str, architecture: str | None = None) -> str:
    """Only fp16 runs on a GPU. An architecture that has no GPU engine takes the CPU, even under "cuda"."""
    check_choice("device", device, DEVICES)
    if device == "cuda" and precision != "fp16" and not _cpu_only(architecture):
        raise MPDError(
            f"{name} is in {precision}, which runs on the CPU. For CUDA it needs fp16: "
            f"mpd export {name} --precision fp16 --out NEW_FOLDER"
        )
    wanted = device == "cuda" or precision == "fp16"  # otherwise torch is not even imported
    return "cuda" if wanted and _can_use_gpu(device) and precision == "fp16" else "cpu"


def training_device(device: str) -> str:
    """The device on which torch trains or generates. Any architecture can use a GPU for that."""
    return "cuda" if _can_use_gpu(device) and not cuda.rehearsing() else "cpu"


def _cpu_only(architecture: str | None) -> bool:
    return architecture is not None and not family_of(architecture).gpu


def _can_use_gpu(device: str) -> bool:
    check_choice("device", device, DEVICES)
    if device == "cpu":
        return False
    if (reason := cuda.unavailable()) and device == "cuda":
        raise MPDError(f"CUDA was asked for, but {reason}. Fix that, or use --device cpu.")
    return not reason


def open_encoder(location: str, device: str = "auto", threads: int | None = None) -> Encoder:
    if is_url(location):
        from mpd.encoders.remote import RemoteEncoder

        remote = RemoteEncoder(location)
        return _open.setdefault((remote.spec.hash, location, None), remote)
    folder = Path(location)
    spec = read_spec(folder)
    if spec.precision == hosted.PRECISION:
        from mpd.encoders.hosted.opening import open_text_encoder

        return open_text_encoder(folder, spec.architecture)
    on_gpu = choose_device(device, spec.precision, location, spec.architecture) == "cuda"
    key = (spec.hash, "cuda", None) if on_gpu else (spec.hash, "cpu", threads)
    with _opening:
        if (encoder := _open.get(key)) and _can_reuse(encoder, needs_gpu=on_gpu and device == "cuda"):
            check_encoder(folder)
        elif on_gpu:
            _open[key] = encoder = _open_on_gpu(folder, device, threads)
        else:
            _open[key] = encoder = _open_on_cpu(folder, spec, device, threads)
        return encoder


def _can_reuse(encoder: Encoder, needs_gpu: bool) -> bool:
    """False if its weights were overwritten, or if it fell back to the CPU and a GPU is now required."""
    whole = isinstance(encoder, StoredEncoder) and encoder.is_whole()
    return whole and (encoder.device == "cuda" or not needs_gpu)


def _open_on_gpu(folder: Path, device: str, threads: int | None) -> Encoder:
    if cuda.rehearsing():
        log.warning("MPD_CUDA_REHEARSAL is set, so the CPU stands in for the GPU, very slowly.")
    try:
        return cuda.open_encoder(folder)
    except cuda.NoEngineError as error:
        if device == "cuda":
            raise MPDError(f"{error} Fix that, or use --device cpu.") from None
        log.warning("%s It runs on the CPU instead. %s", error, _SLOW)
        return CpuEncoder(folder, threads)


def _open_on_cpu(folder: Path, spec: EncoderSpec, device: str, threads: int | None) -> Encoder:
    if spec.precision == "fp16":
        log.warning(_SLOW)
    elif not spec.family.gpu and device != "cpu" and _gpu_in_use(device):
        log.warning(
            "%s runs on the CPU, as mpd has no GPU path for %s models.", spec.model, spec.architecture
        )
    return CpuEncoder(folder, threads)


def _gpu_in_use(device: str) -> bool:
    """Whether the user expects a GPU. Under "auto", it is not worth importing torch to find out."""
    return device == "cuda" or (("torch" in sys.modules or cuda.rehearsing()) and _can_use_gpu(device))
