"""Reading an LLM's log."""

import csv
import json

import pandas as pd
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


def test_a_text_that_looks_like_a_conversation_costs_no_other_row(tmp_path):
    rows = [{"text": text, "answer": "a"} for text in ('[{"role": "admin"}]', *TEXTS)]
    assert read(written(tmp_path / "log.jsonl", rows)).texts == TEXTS


def test_conversations_lose_their_prompt_beside_plain_texts(tmp_path):
    old = [{"messages": chat(text, "a", "Name the topic.\nText: {}"), "answer": "a"} for text in TEXTS]
    new = [{"text": "new", "answer": "a", "random_sample": True}]
    written(tmp_path / "1.jsonl", old), written(tmp_path / "2.jsonl", new)
    assert read(tmp_path / "*.jsonl").texts == [*TEXTS, "new"]
    assert read(written(tmp_path / "both.jsonl", old + new)).texts == [*TEXTS, "new"]


def test_a_servers_joined_texts_stand_in_for_several_columns(tmp_path):
    written(tmp_path / "1.jsonl", [{"title": "Late", "body": "parcel", "answer": "a"}])
    written(tmp_path / "2.jsonl", [{"text": "Lost\ncard", "answer": "b", "random_sample": True}])
    logged = read(tmp_path / "*.jsonl", text_column=("title", "body"))
    assert (logged.texts, logged.text_columns) == (["Late\nparcel", "Lost\ncard"], ("title", "body"))


def test_a_nested_answer_may_be_reject_or_ignore(tmp_path):
    answers = ["approve", "reject", "ignore"]
    path = written(tmp_path / "log.jsonl", [{"text": "a", "reply": {"answer": one}} for one in answers])
    assert read(path, "reply.answer").answers == answers


def test_a_malformed_rows_shifted_mark_does_not_stop_the_reading(tmp_path):
    (tmp_path / "log.csv").write_text("text,answer,random_sample\nrain,a,true\nsoup, hot,b,true\n")
    assert read(tmp_path / "log.csv").texts == ["rain"]


def test_parquets_null_fields_hide_no_message(tmp_path):
    asked = {"role": "user", "content": [{"type": "text", "text": "rain"}]}
    called = {"role": "assistant", "content": [{"type": "tool_use", "input": {"label": "weather"}}]}
    pd.DataFrame({"messages": [[asked, called]]}).to_parquet(tmp_path / "log.parquet")
    assert read(tmp_path / "log.parquet", "messages").texts == ["rain"]


def test_a_column_of_conversations_or_records_is_read_as_a_list_is(tmp_path):
    pd.DataFrame({"messages": list(map(chat, TEXTS, LABELS))}).to_parquet(tmp_path / "log.parquet")
    assert Log.of(pd.read_parquet(tmp_path / "log.parquet")["messages"], LABELS).texts == TEXTS
    records = pd.Series([{"body": text} for text in TEXTS])
    assert Log.of(records, LABELS) == Log(TEXTS, LABELS, [], text_columns=("body",))


def test_a_field_that_holds_the_answer_is_refused():
    records = [{"body": text, "answer": label} for text, label in zip(TEXTS, LABELS, strict=True)]
    with pytest.raises(MPDError, match="'answer' holds each record's label"):
        Log.of(records, LABELS)
