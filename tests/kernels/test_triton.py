"""What is particular to the Triton kernel: its blocks, its inputs, and that it builds for real GPUs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from mpd.errors import MPDError
from mpd.kernels import sinkhorn_torch
from mpd.kernels.sinkhorn_numpy import RELAXED
from mpd.kernels.sinkhorn_triton import transport_scores

pytestmark = pytest.mark.slow

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def draw(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE)


@pytest.mark.parametrize(
    "texts, classes, p, q", [(131, 19, 3, 3), (2, 1000, 1, 2), (11, 13, 5, 6), (2, 9, 17, 3)]
)
def test_ragged_blocks_and_the_extra_term(texts, classes, p, q):
    views, prototypes, extra = draw(texts, p, 5), draw(classes, q, 5), draw(texts, classes)
    expected = sinkhorn_torch.transport_scores(views, prototypes, 0.1, 2) + extra
    torch.testing.assert_close(transport_scores(views, prototypes, 0.1, 2, extra), expected)


@pytest.mark.parametrize("p, q, reg", [(1, 32, 0.02), (3, 3, 0.1), (5, 19, 0.002), (2, 1, 0.02)])
def test_a_relaxed_plan_matches_torch(p, q, reg):
    views, prototypes, extra = draw(9, p, 5), draw(3, q, 5), draw(9, 3)
    expected = sinkhorn_torch.transport_scores(views.double(), prototypes.double(), reg, RELAXED) + extra
    torch.testing.assert_close(transport_scores(views, prototypes, reg, RELAXED, extra), expected.float())


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_it_launches_on_the_device_of_its_tensors():
    views, prototypes = draw(9, 3, 5), draw(4, 3, 5)
    found = transport_scores(views.to("cuda:1"), prototypes.to("cuda:1"))
    torch.testing.assert_close(found.cpu(), transport_scores(views, prototypes).cpu())


def test_strided_half_precision_inputs_and_the_defaults():
    views, prototypes, extra = draw(3, 4, 40).half().transpose(0, 1), draw(2, 3, 80)[..., ::2], draw(2, 4).T
    expected = sinkhorn_torch.transport_scores(views.float(), prototypes, 0.1, 20) + extra
    torch.testing.assert_close(transport_scores(views, prototypes, extra=extra), expected)


def test_wrong_shapes_are_refused():
    with pytest.raises(MPDError, match="up to 32 views"):
        transport_scores(draw(1, 33, 4), draw(2, 3, 4))
    with pytest.raises(MPDError, match=r"prototypes \[C, Q, 4\]"):
        transport_scores(draw(1, 3, 4), draw(2, 3, 5))
    with pytest.raises(MPDError, match=r"extra \[1, C\]"):
        transport_scores(draw(1, 3, 4), draw(2, 3, 4), extra=draw(2))
    with pytest.raises(MPDError, match="must be there too"):
        transport_scores(draw(1, 3, 4), draw(2, 3, 4).to("meta"))


def test_every_kernel_builds_for_turing_ampere_hopper_and_blackwell():
    # A process either interprets Triton or compiles it.
    printed = subprocess.check_output(
        [sys.executable, "-m", "benchmarks.gpu.resources", "75", "80", "90", "100"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0"},
    )
    rows = [json.loads(line) for line in printed.splitlines()]
    assert [row["sm"] for row in rows if row["kernel"] == "sinkhorn, default"] == [75, 80, 90, 100]
    for row in rows:
        one_spill = row["sm"] == 100 and row["kernel"] == "attention, MPNet"
        assert row["registers"] > 0 and row["stack"] <= 8 * one_spill, row
        assert row["shared"] <= 99 * 1024, row  # the least that a GPU since Ampere offers
