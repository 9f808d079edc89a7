"""What a command prints once it has saved a classifier: what to expect of it, and what to do next."""

import argparse
import shlex
from pathlib import Path
from typing import Any

from mpd.cli.printing import print_figures
from mpd.evaluation.timing import seconds_per_text
from mpd.inference.hosted import LLM
from mpd.inference.model import Model
from mpd.machine import allowed_cpus
from mpd.storage.rows import data_folder
from mpd.training.checking import check

TIMED_SECONDS, TIMED_TEXTS = 0.1, 256
SLOW = 100  # texts a second, below which a student is worth suggesting
TOO_WIDE = 0.75  # an interval of accuracy this wide leaves the estimate no meaning
SHOWN = 8  # items of a long list


def print_saved(model: Model, args: argparse.Namespace) -> None:
    stage, classes, out = model.first, model.classes, Path(args.out)
    if args.verbose:
        print_figures({name: _shortened(value) for name, value in stage.summary().items()})
        print()
    regression = model.space.kind == "regression"
    gives = (
        f"for numbers from {classes[0]:g} to {classes[1]:g}" if regression else f"with {len(classes)} classes"
    )
    if grades := model.space.grades:
        gives = f"with {len(grades)} grades from {grades[0]} to {grades[-1]}"
    print(f"Saved {args.out}, {gives}.")

    findings, texts = check(model) if stage.validation else None, model.kept_texts[:TIMED_TEXTS]
    facts = {"Models": ", ".join(name for one in model.stages for name in one.summary()["models"])}
    if hosts := [hosted.endpoint.url for hosted in model.hosted]:
        facts["Sends to"] = ", ".join(hosts)
    facts |= _quality(model, findings)
    remote = any(reader.encoder.url for reader in stage.embedder.readers)  # timing it would cost queries
    timed = texts and not (model.is_cascade or remote)
    speed = 1 / seconds_per_text(stage, texts, TIMED_SECONDS) if timed else None
    if speed:
        place = "the GPU" if stage.gpu_scorer else f"{args.threads or allowed_cpus()} CPU threads"
        facts["Speed"] = f"about {float(f'{speed:.2g}'):,g} texts a second on {place}"
    facts["Size"] = f"{sum(path.stat().st_size for path in out.rglob('*') if path.is_file()) / 1e6:,.0f} MB"
    if model.kept_texts and not getattr(args, "no_examples", False):
        facts["Your texts"] = (
            f"in {data_folder(out).name}, beside it. Keep that private, and ship only {args.out}."
        )
        if any(one.recipe == LLM and one.examples for one in model.stages):
            facts["Your texts"] = (
                f"in {data_folder(out).name}, beside it. The LLM is shown them, so ship both."
            )
    for name, value in facts.items():
        print(f"  {name:<11} {value}")
    for warning in _warnings(findings, args.out) if findings else ():
        print(f"Warning: {warning}")
    print(f"Next: {_next_command(model, shlex.quote(args.out), speed)}")


def expected_accuracy(findings: dict[str, Any]) -> str:
    """The estimate of `check`, with its interval. For a regression it is the mean absolute error."""
    low, high = findings["interval"]
    if findings["accuracy"] is None:
        return f"{findings['mean_absolute_error']:.3g}, likely from {low:.3g} to {high:.3g}"
    if high - low > TOO_WIDE:
        return f"too early to say, anywhere from {low:.0%} to {high:.0%}"
    return f"{findings['accuracy']:.1%}, likely from {low:.0%} to {high:.0%}"


def expected_distance(findings: dict[str, Any]) -> str:
    """For ordered classes, the error that `check` found, with its interval."""
    low, high = findings["error_interval"]
    return f"{findings['mean_absolute_error']:.2f} grades on average, likely from {low:.2f} to {high:.2f}"


def _quality(model: Model, findings: dict[str, Any] | None) -> dict[str, str]:
    if findings:
        name = "Error" if findings["accuracy"] is None else "Accuracy"
        error = {"Error": expected_distance(findings)} if model.space.grades else {}
        return error | {name: f"{expected_accuracy(findings)}, on texts like the training rows"}
    choices = model.first.choices
    if (agreement := choices.get("cascade_agreement", choices.get("agreement"))) is not None:
        return {"Agreement": f"{agreement:.1%} with its teacher, on {choices['held_out_rows']:,} test texts"}
    if "mean_difference" in choices:
        return {"Difference": f"{choices['mean_difference']:.3g} from its teacher's numbers, on average"}
    for rows, where in ("dev", "the dev rows, which also chose the step"), ("held_out", "held-out rows"):
        for name, form in ("accuracy", ".1%"), ("pearson", ".3f"):
            if (value := choices.get(f"{rows}_{name}")) is not None:
                return {name.title(): f"{value:{form}} on {where}"}
    return {"Accuracy": "unknown until you measure it on labelled rows"}


def _warnings(findings: dict[str, Any], folder: str) -> list[str]:
    if findings["notes"]:
        return findings["notes"]
    weak = [str(one["label"]) for one in findings["classes"] if one["needs_rows"]]
    if not weak:
        return []
    listed = ", ".join(_shortened(weak))
    return [f"These classes need more labelled rows: {listed}. mpd check {shlex.quote(folder)} says more."]


def _next_command(model: Model, folder: str, speed: float | None) -> str:
    if model.first.examples is not None and not model.first.examples:
        return f"mpd label {folder} TEXTS --out labels.csv, to label some texts"
    faster = f"; or mpd distill {folder} TEXTS --out FAST, to make it faster" * bool(
        model.first.hosted or (speed and speed < SLOW)
    )
    return f"mpd eval {folder} LABELLED, to measure it{faster}"


def _shortened(value: Any) -> Any:
    return [*value[:SHOWN], "..."] if isinstance(value, list) and len(value) > SHOWN else value
