"""Run some of the tests on the lowest versions that pyproject.toml declares.

They are installed into build/lowest, in front of the environment that runs this script, which gives the rest.
"""

import os
import site
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib.metadata import version
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parent.parent
EXTRAS = "train", "serve"
# A second copy of torch is gigabytes, so its bound must be the version that every test runs on.
AS_INSTALLED = {"torch"}
# The GPU wheel is 300 MB, and has the same CPU code as the plain one.
STAND_INS = {"onnxruntime-gpu": "onnxruntime"}
# The newest transformers installs this. The lowest does not, and fails on it if it finds it.
HIDDEN = ["kernels"]
TESTS = [
    "tests/export/test_export.py::test_fp32_gives_the_logits_of_transformers_on_the_written_out_prompt",
    "tests/export/test_export.py::test_int8_is_near_torch_and_the_same_alone_as_in_any_batch",
    "tests/export/test_cache.py",
    "tests/encoders/test_cached.py",
    "tests/encoders/test_process.py::test_a_forked_child_predicts_and_exits_cleanly",
    "tests/encoders/test_source.py",
    "tests/network/test_kserve.py",
    "tests/prompts/test_preparation.py",
    "tests/storage/test_stored.py",
    "tests/tables/test_writing.py",
    "tests/serving/test_client.py::test_65_texts_for_a_limit_of_64",
]


def lowest_versions() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = [line for extra in EXTRAS for line in project["optional-dependencies"][extra]]
    pins = []
    for wanted in map(Requirement, project["dependencies"] + extras):
        if wanted.marker and not wanted.marker.evaluate():
            continue
        bound = next((part.version for part in wanted.specifier if part.operator == ">="), None)
        if bound is None:
            sys.exit(f"{wanted.name} has no lower bound in pyproject.toml.")
        if wanted.name not in AS_INSTALLED:
            pins.append(f"{STAND_INS.get(wanted.name, wanted.name)}=={bound}")
        elif not Requirement(f"{wanted.name}=={bound}").specifier.contains(version(wanted.name)):
            sys.exit(f"{wanted.name} is tested at {version(wanted.name)}, but declared from {bound}.")
    return pins


def main() -> int:
    folder = ROOT / "build" / "lowest"
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    hide = f"import sys; sys.modules.update(dict.fromkeys({HIDDEN}))"
    (packages / "rest.pth").write_text("\n".join([*site.getsitepackages(), hide]))
    python = folder / "bin" / "python"
    install = "-m", "pip", "install", "--quiet", "--no-compile", "--no-warn-conflicts"
    subprocess.run([python, *install, *lowest_versions()], check=True)
    tests = [python, "-m", "pytest", "-q", "-p", "pytest_timeout", *(sys.argv[1:] or TESTS)]
    # The plugins that newer versions declare may be missing from the older ones in front of them.
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return subprocess.run(tests, cwd=ROOT, env=environment).returncode


if __name__ == "__main__":
    sys.exit(main())
