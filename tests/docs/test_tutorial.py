"""The tutorial's commands run as they stand, on a real model, and do what the page says of them.

With MPD_WRITE_TUTORIAL=1, the page gets the output that they print now.
"""

import csv
import json
import os
import re
import shlex
import subprocess
from contextlib import ExitStack, chdir, redirect_stderr, redirect_stdout
from io import StringIO
from itertools import zip_longest
from pathlib import Path

import pytest

from benchmarks.serving.servers import mpd_server
from mpd import demo
from mpd.cli import main

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs" / "tutorial.md"
STEP = re.compile(r"^\$ (?P<command>(?:.*\\\n)*.*)\n(?P<output>(?:(?!\$ |```).*\n)*)", re.MULTILINE)
CLASSES = "billing", "delivery", "account", "defect"  # the demo's pool takes them in turn
LABEL_OF = {text: CLASSES[row % 4] for row, text in enumerate(demo.pool())}
REFUSED = "mpd calibrate router sample.jsonl --accuracy 0.95"
NUMBER = re.compile(r"([-+]?\d+(?:\.\d+)?%?)")
FINGERPRINT = re.compile(r'(?<="fingerprint":")\w+')


def without_timings(output):
    """With N for a speed and its threads, and no advice that depends on the speed."""
    output = re.sub(r"[\d,.]+(?= texts a second)|\d+(?= CPU thread)", "N", output)
    return re.sub(r"; or mpd distill .* faster", "", output)


class Typist:
    """Types the commands, and fills in the labels where the page asks for that."""

    def __init__(self, stack):
        self.stack, self.address, self.mistake = stack, None, None

    def run(self, command):
        words = shlex.split(command.replace("\\\n", ""))
        if words[:2] == ["mpd", "serve"]:
            self.address = self.stack.enter_context(mpd_server(Path(words[2]).resolve())).url
            return ""
        if words[0] == "curl":
            command = command.replace("localhost:8000", f"--noproxy '*' {self.address}")
        if words[0] != "mpd":
            return "".join(f"{line}\n" for line in subprocess.getoutput(command).splitlines())
        if words[1] == "add":
            self.fill_in(Path(words[3]))
        with redirect_stdout(StringIO()) as out, redirect_stderr(StringIO()) as errors:
            status = main(words[1:])
        assert status == command.startswith(REFUSED), errors.getvalue()
        return errors.getvalue().splitlines(True)[-1] if status else without_timings(out.getvalue())

    def fill_in(self, path):
        """With one mistake the first time."""
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = [{**row, "label": LABEL_OF[row["text"]]} for row in csv.DictReader(file)]
        if self.mistake is None:
            wrong = next(row for row in rows if row["label"] == row["prediction"] == "billing")
            wrong["label"], self.mistake = "delivery", wrong["text"]
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    """What each command printed, and the text that was given a wrong label."""
    folder, page = tmp_path_factory.mktemp("tutorial"), PAGE.read_text(encoding="utf-8")
    (folder / "mpd").mkdir()
    (folder / "mpd" / "demo").symlink_to(ROOT / "mpd" / "demo")
    with chdir(folder), ExitStack() as stack:
        typist = Typist(stack)
        printed = {step["command"]: typist.run(step["command"]) for step in STEP.finditer(page)}
    if os.environ.get("MPD_WRITE_TUTORIAL"):
        page = STEP.sub(lambda step: f"$ {step['command']}\n{printed[step['command']]}", page)
        PAGE.write_text(page, encoding="utf-8")
    return printed, typist.mistake


def agrees(shown, printed):
    """Whether two lines are the same, apart from fingerprints and small differences in fractions."""
    lines = [NUMBER.split(" ".join(FINGERPRINT.sub("", line).split())) for line in (shown, printed)]
    if lines[0][::2] != lines[1][::2]:
        return False
    return all(
        float(one.rstrip("%")) == pytest.approx(float(other.rstrip("%")), abs=tolerance(one))
        for one, other in zip(lines[0][1::2], lines[1][1::2], strict=True)
    )


def tolerance(number):
    """Two points for a percentage or a probability, and nothing for a count."""
    if number.endswith("%") or number.startswith(("+", "-")):
        return 2
    return 0.02 if "." in number else 0


@pytest.mark.parametrize(
    ("shown", "printed", "same"),
    [
        ("delivery\t0.999\tWhere?", "delivery\t1.000\tWhere?", True),
        ("delivery\t0.999\tWhere?", "delivery\t0.950\tWhere?", False),
        ("delivery\t0.999\tWhere?", "delivery\t0.999\tWhen?", False),
        ("Saved start, with 4 classes.", "Saved start, with 5 classes.", False),
        ("80.1%, likely from 62% to 91%", "79.4%, likely from 61% to 91%", True),
        ("80.1%, likely from 62% to 91%", "75.0%, likely from 62% to 91%", False),
    ],
)
def test_lines_agree_only_where_cpus_may_differ(shown, printed, same):
    assert agrees(shown, printed) == same


@pytest.mark.slow
def test_each_command_prints_what_the_page_shows(session):
    steps = list(STEP.finditer(PAGE.read_text("utf-8")))
    assert sum(step["command"].startswith("mpd ") for step in steps) >= 14
    for step in steps:
        lines = zip_longest(
            step["output"].splitlines(), session[0][step["command"]].splitlines(), fillvalue=""
        )
        assert [pair for pair in lines if not agrees(*pair)] == [], step["command"]


@pytest.mark.slow
def test_the_story_holds(session):
    def printed(start):
        return next(output for command, output in session[0].items() if command.startswith(start))

    def labels(start):
        return [line.split("\t")[0] for line in printed(start).splitlines()]

    assert labels("mpd predict start") == ["delivery", "defect"]
    assert session[1] in printed("mpd check")
    assert "at least 59 labelled rows" in printed(REFUSED)
    assert labels("mpd predict careful") == ["delivery", "(abstained)"]
    assert json.loads(printed("curl"))["results"][0]["label"] == "billing"
