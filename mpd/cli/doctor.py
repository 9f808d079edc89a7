"""mpd doctor: check the installation, and classifier folders."""

import argparse
import platform
from collections.abc import Collection
from importlib import metadata
from typing import Any

import onnxruntime

from mpd.cli.common import add_command
from mpd.encoders import cuda
from mpd.errors import MPDError
from mpd.export.cache import cache_folder
from mpd.inference.model import Model
from mpd.machine import allowed_cpus, cpu_name
from mpd.storage.loading import load_classifier

# The packages of each extra in pyproject.toml, except those that only some platforms get.
EXTRAS = {
    "train": ("torch", "transformers", "peft", "psutil", "sentencepiece"),
    "gpu": ("torch", "triton"),
    "serve": ("fastapi", "pydantic", "uvicorn", "httptools", "prometheus-client"),
    "ray": ("ray",),
}
_CLASHES = [
    ("onnxruntime", "onnxruntime-gpu", "They share files. Uninstall both, then install onnxruntime-gpu."),
    ("multi-prompt-decoder", "python-mpd2", "Both import as mpd. Give each its own virtual environment."),
]
EXAMPLES = """
  mpd doctor
  mpd doctor sentiment router"""


def add_parser(commands: Any) -> None:
    parser = add_command(commands, "doctor", "check the installation, and classifier folders", EXAMPLES)
    parser.add_argument("folders", nargs="*", metavar="DIR", help="classifiers to load and run")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    versions = _installed()
    for name, value in describe(versions).items():
        print(f"{name:<12} {value}")
    problems = clashes(versions)
    if not cuda.unavailable():
        provider_problem = None if cuda.rehearsing() else cuda.provider_problem()
        problems += filter(None, [cuda.compiler_problem(), provider_problem])
    for folder in args.folders:
        try:
            print(f"{folder} is whole, and runs on: {_try_stages(load_classifier(folder))}.")
        except MPDError as error:
            problems.append(str(error))
    print(*(f"Problem: {problem}" for problem in problems) if problems else ["No problems found."], sep="\n")
    return 1 if problems else 0


def describe(versions: dict[str, str]) -> dict[str, str]:
    """The machine and the installation, given the installed packages' versions."""
    facts = {
        "mpd": versions.get("multi-prompt-decoder", "not installed"),
        "python": f"{platform.python_version()} on {platform.platform()}",
        "cpu": f"{cpu_name()}; {allowed_cpus()} allowed",
        "onnxruntime": f"{onnxruntime.__version__} ({', '.join(onnxruntime.get_available_providers())})",
        "cuda": f"no: {reason}" if (reason := cuda.unavailable()) else "yes",
        "cache": str(cache_folder()),
    }
    for extra, names in EXTRAS.items():
        if missing := [name for name in names if name not in versions]:
            facts[f"extra {extra}"] = f"not installed: no {', '.join(missing)} (pip install '.[{extra}]')"
        else:
            facts[f"extra {extra}"] = ", ".join(f"{name} {versions[name]}" for name in names[:3])
    return facts


def clashes(installed: Collection[str]) -> list[str]:
    """A message for each pair of installed packages that break each other."""
    return [
        f"{first} and {second} are both installed. {remedy}"
        for first, second, remedy in _CLASHES
        if first in installed and second in installed
    ]


def _installed() -> dict[str, str]:
    packages = (package for package in metadata.distributions() if package.name)
    return {package.name.lower().replace("_", "-"): package.version for package in packages}


def _try_stages(model: Model) -> str:
    """Run every stage, since an easy text would reach only the first. Returns what they ran on."""
    model.check_hosted()
    for stage in (stage for stage in model.stages if not stage.hosted):
        stage.score([("A text.", "Another.") if model.pairs else "A text."], novelty=bool(stage.novelty))
    encoders = [reader.encoder for stage in model.stages for reader in stage.embedder.readers]
    return ", ".join(dict.fromkeys(getattr(encoder, "engine_name", encoder.device) for encoder in encoders))
