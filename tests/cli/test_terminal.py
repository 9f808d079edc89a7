"""Users' texts stay text in a terminal, and no repeated flag drops a value."""

import pytest

from mpd.cli import main
from tests import tiny

ESCAPES = "\x1b]0;owned\x07\x1b[2J\x9b31m\u202e"


def test_no_command_prints_a_control_character_of_a_text_or_a_class(mpd, tiny_model, capsys):
    texts, labels = tiny.examples()
    labels = [label + ESCAPES * (label == "food") for label in labels]
    tiny.write_rows("odd.jsonl", [f"{text} \r{ESCAPES} {text} {text}" for text in texts], labels)
    tiny.write_rows("more.jsonl", ["bread and soup"], [f"new{ESCAPES}"])
    for arguments in (
        ["train", "odd.jsonl", "--model", tiny_model(), "--out", "odd"],
        ["predict", "odd", texts[0], "--explain"],
        ["add", "odd", "more.jsonl", "--out", "more"],
        ["score", "odd", "test.jsonl", "--out", "scored.csv"],
        ["eval", "odd", "more.jsonl"],
    ):
        main(arguments)
        printed = "".join(capsys.readouterr())
        assert "owned" in printed and not set(printed) & set("\x1b\x07\x9b\u202e"), arguments


def test_a_flag_that_takes_one_value_is_refused_twice(capsys):
    with pytest.raises(SystemExit):
        main(["train", "--unlabelled", "a.csv", "--unlabelled", "b.csv", "--out", "x"])
    assert "--unlabelled is given twice" in capsys.readouterr().err
