"""Choosing an engine and a device, and the check against the CPU that an engine must pass at load."""

import shutil
from dataclasses import replace
from weakref import WeakValueDictionary

import numpy as np
import pytest

from mpd.encoders import opening, stored
from mpd.encoders.cpu import CpuEncoder
from mpd.encoders.cuda.encoder import ENGINES, CudaEncoder
from mpd.encoders.cuda.probes import Probes
from mpd.encoders.opening import open_encoder
from mpd.encoders.stored import PROBES
from mpd.errors import MPDError
from mpd.export.encoder import export_encoder
from tests.gpu_support import DEVICE, build, use_gpu, without_gpu

pytestmark = pytest.mark.slow

Sound = ENGINES["torch" if DEVICE == "cuda" else "onnxruntime"]  # the one that is sure to run, and quick


class Shifted(Sound):
    """Reads every token one position too far on."""

    def batches(self, prompts):
        return super().batches(replace(prompts, position_ids=prompts.position_ids + 1))


class Stale(Sound):
    """As a graph that ignores its inputs: a shape gives again what it gave when it was captured."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.captured = {}

    def batches(self, prompts):
        return super().batches(self.captured.setdefault((len(prompts), prompts.lengths.max() // 32), prompts))


class Overflowing(Sound):
    def batches(self, prompts):
        return ((rows, {k: v * np.nan for k, v in found.items()}) for rows, found in super().batches(prompts))


class Unbuilt(Sound):
    """Opens, and then has no code for the card."""

    def batches(self, prompts):
        raise RuntimeError("no kernel image is available for execution on the device")


@pytest.fixture(autouse=True)
def nothing_is_open(monkeypatch):
    monkeypatch.setattr(opening, "_open", WeakValueDictionary())


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported") / "half"
    export_encoder(build()[0], "fp16", folder)
    return folder


@pytest.mark.parametrize(
    "broken, cause",
    [(Shifted, "differ from"), (Stale, "differ from"), (Overflowing, "NaN"), (Unbuilt, "no kernel image")],
)
def test_a_broken_engine_gives_way_to_the_next_and_the_user_is_told(
    exported, broken, cause, monkeypatch, caplog
):
    use_gpu(monkeypatch)
    monkeypatch.setitem(ENGINES, "onnxruntime", broken)
    monkeypatch.setitem(ENGINES, "torch", Sound)
    assert open_encoder(str(exported), "cuda").engine_name == "torch"
    assert "runs on the torch engine. The onnxruntime engine failed" in caplog.text and cause in caplog.text


def test_with_no_sound_engine_auto_takes_the_cpu_and_cuda_is_an_error(exported, monkeypatch, caplog):
    use_gpu(monkeypatch)
    monkeypatch.setitem(ENGINES, "onnxruntime", Unbuilt)
    monkeypatch.setitem(ENGINES, "torch", Shifted)
    encoder = open_encoder(str(exported))
    assert encoder.device == "cpu" and open_encoder(str(exported)) is encoder
    assert caplog.text.count("It runs on the CPU instead") == 1
    with pytest.raises(
        MPDError, match=r"no kernel image.*torch engine failed: Its states differ.*--device cpu"
    ):
        open_encoder(str(exported), "cuda")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_model_that_overflows_in_fp16_is_caught_at_load():
    with pytest.raises(MPDError, match="NaN"):
        CudaEncoder(build(overflow=True)[1], "torch", DEVICE, budget=192)


def test_probes_are_no_part_of_the_hash_and_a_folder_with_none_is_still_checked(
    exported, tmp_path, monkeypatch
):
    older = shutil.copytree(exported, tmp_path / "older")
    (older / PROBES).unlink()
    assert stored.check_encoder(older).hash == stored.check_encoder(exported).hash
    monkeypatch.setitem(ENGINES, "onnxruntime", Shifted)
    monkeypatch.setitem(ENGINES, "torch", Sound)
    assert CudaEncoder(older, device=DEVICE).engine_name == "torch"


def test_stored_probes_are_the_cpus_and_damaged_or_foreign_ones_are_ignored(exported):
    encoder, content = CpuEncoder(exported), (exported / PROBES).read_bytes()
    assert Probes.read(content, encoder.spec.hash).deviation(encoder.encode) < 0.01
    flipped = bytearray(content)
    flipped[-100] ^= 1
    assert not any(Probes.read(bad, encoder.spec.hash) for bad in (bytes(flipped), content[:-1], b""))
    assert Probes.read(content, "another encoder's hash") is None


@without_gpu
@pytest.mark.parametrize("architecture", ["roberta", "t5"])
def test_cuda_where_there_is_none_is_an_error(exported, architecture):
    with pytest.raises(MPDError, match="CUDA was asked for, but torch"):
        open_encoder(str(exported), "cuda")
    with pytest.raises(MPDError, match="CUDA was asked for, but torch"):
        opening.choose_precision("auto", "cuda", architecture)
