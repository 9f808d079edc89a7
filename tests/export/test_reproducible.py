"""One model gives one encoder hash, whichever instructions and however many threads build it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mpd.encoders.stored import read_spec
from mpd.export.cache import locate_encoder
from mpd.export.int8 import KEPT_BITS, round_bits

pytestmark = pytest.mark.slow

BUILD = """
import json, sys
from pathlib import Path
from mpd.encoders.stored import read_spec
from mpd.export.cache import locate_encoder

builds = json.loads(sys.argv[1])
print(json.dumps([read_spec(Path(locate_encoder(*build, "cpu"))).hash for build in builds]))
"""
OLD_CPU = {
    "ATEN_CPU_CAPABILITY": "default",
    "MKL_CBWR": "COMPATIBLE",
    "ONEDNN_MAX_CPU_ISA": "SSE41",
    "OPENBLAS_CORETYPE": "Nehalem",
    "NPY_DISABLE_CPU_FEATURES": "X86_V3 X86_V4 AVX512_ICL AVX512_SPR",
    "OMP_NUM_THREADS": "2",
    "OMP_WAIT_POLICY": "PASSIVE",  # threads that spin are very slow on a busy machine
}


def test_the_hash_does_not_depend_on_the_cpu(tiny_model, tmp_path):
    builds = [(tiny_model(kind), "int8") for kind in ("roberta", "mpnet", "sentence", "modernbert", "t5")]
    builds += [(tiny_model(kind), "fp32") for kind in ("roberta", "modernbert")]
    environment = os.environ | OLD_CPU | {"MPD_CACHE": str(tmp_path)}
    there = subprocess.check_output([sys.executable, "-c", BUILD, json.dumps(builds)], env=environment)
    assert json.loads(there) == [read_spec(Path(locate_encoder(*build, "cpu"))).hash for build in builds]


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.floats(-1e9, 1e9), st.sampled_from([2.0**-24, 1.0]))
def test_rounding_is_close_and_idempotent(value, finest_step):
    rounded = round_bits(np.array([value]), finest_step)
    assert abs(rounded[0] - value) <= max(abs(value) * 2.0**-KEPT_BITS, finest_step / 2)
    assert round_bits(rounded, finest_step).tobytes() == rounded.astype(np.float32).astype(float).tobytes()
