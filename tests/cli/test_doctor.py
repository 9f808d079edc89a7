"""mpd doctor's view of the extras, against pyproject.toml."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from mpd.cli import doctor

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text(encoding="utf-8"))["project"]


@pytest.mark.parametrize("extra", doctor.EXTRAS)
def test_an_extra_is_reported_once_its_packages_are_installed(extra):
    requirements = list(map(Requirement, PROJECT["optional-dependencies"][extra]))
    versions = {requirement.name: "1.0" for requirement in requirements}
    assert "not installed" not in doctor.describe(versions)[f"extra {extra}"]
    for name in (requirement.name for requirement in requirements if not requirement.marker):
        others = {other: "1.0" for other in versions if other != name}
        assert f"not installed: no {name} " in doctor.describe(others)[f"extra {extra}"]
