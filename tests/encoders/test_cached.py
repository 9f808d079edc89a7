"""The feature cache is private, and never changes a result, whatever state its file is in."""

import os
import stat

import numpy as np
import pytest

from mpd.encoders.cached import CachedEncoder
from mpd.encoders.cpu import CpuEncoder
from mpd.export.check import sample_prompts
from tests import tiny
from tests.stored_folders import FORMAT_1


class CountingEncoder(CpuEncoder):
    rows = 0

    def encode(self, prompts):
        self.rows += len(prompts)
        return super().encode(prompts)


@pytest.fixture
def encode(tmp_path):
    """Encodes through the cache in tmp_path/features and checks the result. Returns the rows computed."""
    encoder = CountingEncoder(FORMAT_1 / "plain" / "encoder", 1)
    prompts = sample_prompts(encoder, tiny.examples(30)[0], ["{text} It was {mask}."])
    expected = encoder.encode(prompts)

    def run():
        encoder.rows = 0
        np.testing.assert_equal(CachedEncoder(encoder, tmp_path / "features").encode(prompts), expected)
        return encoder.rows

    return run


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX modes")
def test_only_the_owner_can_read_it(encode, tmp_path):
    (folder := tmp_path / "features").mkdir(0o755)
    assert (encode(), encode()) == (90, 0)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())] == [0o700, 0o600]


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.slow
def test_a_damaged_cache_is_rebuilt(encode, tmp_path, seed):
    encode()
    (path,), rng = (tmp_path / "features").iterdir(), np.random.default_rng(seed)
    content = bytearray(path.read_bytes())
    if seed % 4 == 0:
        del content[rng.integers(len(content)) :]
    elif seed % 4 == 1:  # the header and schema, or the root of the table or of its index
        content[seed // 4 * 4096 : (seed // 4 + 1) * 4096] = rng.bytes(4096)
    else:
        for at in rng.integers(len(content), size=60):
            content[at] ^= 0xFF
    path.write_bytes(content)
    assert encode() > 0
    encode()
    assert encode() == 0


def test_a_cache_that_cannot_be_made_is_skipped(encode, tmp_path, caplog):
    (tmp_path / "features").touch()
    assert encode() == 90 and "will not be kept" in caplog.text


def test_a_full_disk_is_skipped(encode, caplog):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, limits[1]))
    try:
        encode()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "will not be kept" in caplog.text
