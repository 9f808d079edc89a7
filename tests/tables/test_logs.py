"""Reading an LLM's log."""

import csv
import json

import pytest

from mpd import MPDError
from mpd.tables.logs import Log, read_log
from mpd.tables.options import TableOptions
from tests import tiny

TEXTS, LABELS = tiny.examples(10)


def written(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read(path, answers="answer", most=1000, **options):
    return read_log(path, answers, TableOptions(**options), most, 0)


def chat(text, answer, prompt="{}"):
    said = ("system", "Classify."), ("user", "rain"), ("assistant", "weather"), ("user", prompt.format(text))
    return [{"role": role, "content": content} for role, content in (*said, ("assistant", answer))]


@pytest.mark.parametrize(
    "prompt", ["{}", 'Name the topic.\nText: "{}"\nTopic:', "Sort this. {} What is it about?"]
)
def test_the_text_is_the_last_user_message_without_the_prompt(tmp_path, prompt):
    chats = [chat(text, label, prompt) for text, label in zip(TEXTS, LABELS, strict=True)]
    with (tmp_path / "log.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["messages"], *([json.dumps(one)] for one in chats)])
    calls = written(
        tmp_path / "calls.jsonl", [{"request": {"messages": c[:-1]}, "answer": "x"} for c in chats]
    )
    for logged in (
        read(written(tmp_path / "log.jsonl", [{"messages": one} for one in chats]), "messages"),
        read(tmp_path / "log.csv", "messages", text_column="messages"),
        read(calls, text_column="request"),
        Log.of(chats, chats),
    ):
        assert logged.texts == TEXTS


def test_bad_rows_are_counted_and_both_kinds_of_row_are_sampled(tmp_path, caplog):
    rows = [{"text": str(n), "answer": n, "label": -n, "random_sample": n % 50 == 0} for n in range(1000)]
    path = written(tmp_path / "log.jsonl", [*rows, {"text": " ", "answer": 1}])
    path.write_text(path.read_text() + '{"text": "cut of')
    caplog.set_level("INFO", "mpd")
    logged = read(path, most=100)
    assert (sum(logged.random_sample), len(logged.texts)) == (20, 120)
    assert logged.answers == sorted(map(int, logged.texts)) == [-label for label in logged.labels]
    assert "1 with no text" in caplog.text and "1 malformed" in caplog.text


def test_beside_a_servers_log_an_unmarked_one_is_no_fair_sample(tmp_path):
    old = written(tmp_path / "1.jsonl", [{"text": "old", "answer": "a"}])
    written(tmp_path / "2.jsonl", [{"text": "new", "answer": "a", "random_sample": True}])
    assert read(old).random_sample == [] and read(tmp_path / "*.jsonl").random_sample == [False, True]


def test_a_missing_column_or_a_wrong_length_is_named(tmp_path):
    path = written(tmp_path / "log.jsonl", [{"text": "a", "llm": "b"}])
    for options, cause in ({}, "--answers"), ({"answers": "llm", "label_column": "true"}, "--label-column"):
        with pytest.raises(MPDError, match=cause):
            read(path, **options)
    with pytest.raises(MPDError, match="2 texts and 1 answers"):
        Log.of(["a", "b"], ["x"])
