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
from mpd.kernels.sinkhorn_triton import transport_scores

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def draw(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE)


@pytest.mark.parametrize("texts, classes, p, q", [(131, 19, 3, 3), (2, 1000, 1, 2), (11, 13, 5, 6)])
def test_ragged_blocks_and_the_extra_term(texts, classes, p, q):
    views, prototypes, extra = draw(texts, p, 5), draw(classes, q, 5), draw(texts, classes)
    expected = sinkhorn_torch.transport_scores(views, prototypes, 0.1, 2) + extra
    torch.testing.assert_close(transport_scores(views, prototypes, 0.1, 2, extra), expected)


def test_strided_half_precision_inputs_and_the_defaults():
    views, prototypes, extra = draw(3, 4, 40).half().transpose(0, 1), draw(2, 3, 80)[..., ::2], draw(2, 4).T
    expected = sinkhorn_torch.transport_scores(views.float(), prototypes, 0.1, 20) + extra
    torch.testing.assert_close(transport_scores(views, prototypes, extra=extra), expected)


def test_wrong_shapes_are_refused():
    with pytest.raises(MPDError, match="up to 16 templates"):
        transport_scores(draw(1, 17, 4), draw(2, 3, 4))
    with pytest.raises(MPDError, match=r"prototypes \[C, Q, 4\]"):
        transport_scores(draw(1, 3, 4), draw(2, 3, 5))
    with pytest.raises(MPDError, match=r"extra \[1, C\]"):
        transport_scores(draw(1, 3, 4), draw(2, 3, 4), extra=draw(2))


def test_builds_for_ampere_and_hopper_without_spills():
    shapes = ["3,3,128,0.1", "16,16,1000,0.1", "3,5,1,0.01"]
    cases = [f"{architecture},{shape}" for architecture in (80, 90) for shape in shapes]
    # A process either interprets Triton or compiles it.
    printed = subprocess.check_output(
        [sys.executable, "-m", "benchmarks.gpu.resources", *cases],
        cwd=Path(__file__).parent.parent,
        env=os.environ | {"TRITON_INTERPRET": "0"},
    )
    rows = [json.loads(line) for line in printed.splitlines()]
    assert [row["case"] for row in rows] == cases
    for row in rows:
        assert row["registers"] > 0 and row["stack"] == 0, row
        assert row["shared"] <= 99 * 1024, row  # the least that a GPU since Ampere offers
