"""The registry of model families, against the code that it points to."""

from importlib import import_module

import pytest

from mpd.encoders.families import FAMILIES
from mpd.encoders.opening import choose_precision
from tests import tiny
from tests.gpu_support import use_gpu


def test_every_family_that_has_checkpoints_has_a_tiny_model_to_test_it():
    assert {name for name, family in FAMILIES.items() if family.graph} == set(tiny.ARCHITECTURES)


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_a_family_has_a_cuda_graph_exactly_if_it_says_so(architecture):
    family = FAMILIES[architecture]
    assert hasattr(import_module(f"mpd.export.{family.graph}"), "build_cuda") == family.gpu


@pytest.mark.parametrize(
    "architecture, precision", [("bert", "fp16"), ("static", "int8"), ("unknown", "int8")]
)
def test_only_a_family_that_says_so_is_built_for_the_gpu(monkeypatch, architecture, precision):
    use_gpu(monkeypatch)
    assert choose_precision("auto", "auto", architecture) == precision
