"""Each command for another tool's export trains on a file like the sample above it in docs/tables.md."""

import json
import re
import shlex
from io import StringIO
from pathlib import Path

import pandas as pd
import pytest

from mpd import MPDClassifier
from tests import tiny

PAGE = (Path(__file__).parents[2] / "docs/tables.md").read_text("utf-8").split("## Files from other tools")[1]
EXAMPLES = re.findall(r"```(?:json|text|csv)\n([^`]*)\n```\n\n```sh\nmpd (.*)\n```", PAGE)
CLASSES = ["billing", "delivery", "login"]
TEXTS, TOPICS = tiny.examples(3)
LABELS = [CLASSES[sorted(set(TOPICS)).index(topic)] for topic in TOPICS]
MARKS = r"1(, ?)0, ?0"


def like(sample, text, label):
    """The sample's row, with another text and class."""
    marks = [str(int(name == label)) for name in CLASSES]
    row = re.sub(MARKS, lambda found: found[1].join(marks), sample).replace("billing", label)
    return row.replace('"label": 0', f'"label": {CLASSES.index(label)}').replace("I was charged twice.", text)


def write(path, sample):
    *header, row = sample.splitlines()
    rows = [like(row, text, label) for text, label in zip(TEXTS, LABELS, strict=True)]
    if not path.suffix:
        for number, (name, text) in enumerate(zip(rows, TEXTS, strict=True)):
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).with_stem(str(number)).write_text(text)
    elif path.name == "rasa.json":
        examples = [json.loads(row)["rasa_nlu_data"]["common_examples"][0] for row in rows]
        path.write_text(json.dumps({"rasa_nlu_data": {"common_examples": examples}}))
    elif path.suffix == ".json":
        path.write_text(f"[{','.join(rows)}]")
    elif path.suffix == ".xlsx":
        pd.read_csv(StringIO("\n".join([*header, *rows, "no label yet,"]))).to_excel(path, index=False)
    else:
        path.write_text("\n".join([*header, *rows]))


def test_every_command_has_a_sample():
    assert len(EXAMPLES) == PAGE.count("```sh")


@pytest.mark.slow
@pytest.mark.parametrize(("sample", "command"), EXAMPLES, ids=[command.split()[1] for _, command in EXAMPLES])
def test_the_command_learns_the_rows_that_were_meant(mpd, tiny_model, sample, command):
    arguments = shlex.split(command)
    write(Path(arguments[1]), sample)
    mpd(*arguments, "--model", tiny_model(), "--device", "cpu")
    assert list(MPDClassifier.load("router").classes_) == CLASSES
    stored = json.loads(next(Path("router.data").glob("examples-*.json")).read_text())
    labels = [[label] for label in LABELS] if re.search(MARKS, sample) else LABELS
    assert sorted(zip(stored["texts"], stored["labels"], strict=True)) == sorted(
        zip(TEXTS, labels, strict=True)
    )
