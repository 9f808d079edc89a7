"""What the commands say of a classifier that they have saved."""

import re
from pathlib import Path

from tests import tiny


def test_train_ends_with_what_to_expect_and_the_next_command(mpd, tiny_model):
    printed = mpd("train", "train.jsonl", "--model", tiny_model(), "--out", "my router")
    accuracy = re.search(r"Accuracy +(.*), on texts like", printed)[1]
    assert accuracy in mpd("check", "my router")
    megabytes = sum(path.stat().st_size for path in Path("my router").rglob("*") if path.is_file()) / 1e6
    assert re.search(r"Speed +about [\d,.]+ texts a second", printed) and f" {megabytes:.0f} MB" in printed
    assert printed.splitlines()[-1].startswith("Next: mpd eval 'my router'")
    assert "solver" not in printed
    assert "solver" in mpd("train", "train.jsonl", "--model", tiny_model(), "--out", "again", "--verbose")


def test_it_warns_of_too_few_rows_and_copies_do_not_raise_the_estimate(mpd, tiny_model):
    texts, labels = tiny.examples(1)
    tiny.write_rows("few.jsonl", texts * 10, labels * 10)
    printed = mpd("train", "few.jsonl", "--model", tiny_model("sentence"), "--out", "few")
    assert "too early to say" in printed and "Warning: With one or two rows a class" in printed
