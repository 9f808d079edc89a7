"""Exports that could be misread in silence, or refused with no remedy."""

import argparse
import json
import re
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mpd.cli.table_options import add_table_options, comma_list, table_options
from mpd.errors import MPDError
from mpd.tables.examples import read_descriptions, read_examples, read_texts
from mpd.tables.options import TableOptions
from tests.tables.test_other_tools import NAMES, ONE, TEXTS, csv, jsonl, options, plain, rows, summary
from tests.tables.test_tables import save, workbook


def options_for(flags=(), **classifier):
    add_table_options(parser := argparse.ArgumentParser())
    return table_options(parser.parse_args(flags), **classifier)


def read_as_told(path):
    """Read a file with the flags that end the message which refuses it."""
    with pytest.raises(MPDError) as error:
        read_examples(path)
    return read_examples(path, options(str(error.value).rpartition(": ")[2]))


def test_several_text_columns_are_joined_in_the_order_given(tmp_path, caplog):
    path = save(tmp_path, "a.csv", "body,title,label\nb1,t1,x\n,t2,y\nb3, ,x\n,,y\n")
    examples = read_examples(path, options("--text-column title --text-column body"))
    assert (examples.texts, examples.labels) == (["t1\nb1", "t2", "b3"], ["x", "y", "x"])
    assert "1 with no text" in caplog.text
    with pytest.raises(MPDError, match="no column 'boddy'"):
        read_examples(path, TableOptions(text_column=["title", "boddy"]))


def test_a_classifiers_text_columns_are_the_default(tmp_path):
    remembered = options_for(text_columns=["title", "body"])
    both = save(tmp_path, "a.csv", "text,title,body\nother,t,b\n")
    assert read_texts(both, remembered).texts == ["t\nb"]
    assert read_texts(both, options_for(["--text-column", "body"], text_columns=["title"])).texts == ["b"]
    for name, content in {"b.csv": "text\njoined\n", "b.txt": "joined\n", "b.jsonl": '"joined"'}.items():
        assert read_texts(save(tmp_path, name, content), remembered).texts == ["joined"]
    with pytest.raises(MPDError, match="no column 'body'"):
        read_texts(save(tmp_path, "c.csv", "text,title\nother,t\n"), remembered)


def class_label_file(path, names, labels, wrap=lambda feature: feature):
    features = {"info": {"features": {"label": wrap({"names": names, "_type": "ClassLabel"})}}}
    metadata = {"huggingface": json.dumps(features)}
    pq.write_table(pa.table({"text": TEXTS, "label": labels}, metadata=metadata), path)
    return path


@pytest.mark.parametrize("flags", ["", "--label-names food,sport,weather"])
def test_class_labels_are_read_by_each_files_names(tmp_path, flags):
    class_label_file(tmp_path / "a.parquet", NAMES, [0, 1, 2, 0])
    class_label_file(tmp_path / "b.parquet", NAMES[::-1], [2, 1, 0, 2])
    assert read_examples(tmp_path, options(flags)).labels == ONE + ONE


@pytest.mark.parametrize(("flags", "labels"), [("", ["food", "weather"]), ("--label-numbers", [0, 2])])
def test_the_class_label_minus_one_is_no_label(tmp_path, caplog, flags, labels):
    examples = read_examples(class_label_file(tmp_path / "a.parquet", NAMES, [0, -1, 2, -1]), options(flags))
    assert (examples.texts, examples.labels) == (TEXTS[::2], labels)
    assert "2 with no label" in caplog.text
    pq.write_table(pa.table({"text": ["bad", "good"], "label": [-1, 1]}), tmp_path / "b.parquet")
    assert read_examples(tmp_path / "b.parquet").labels == [-1, 1]


@pytest.mark.parametrize("wrap", [lambda feature: {"feature": feature}, lambda feature: [feature]])
def test_lists_of_class_labels(tmp_path, wrap):
    path = class_label_file(tmp_path / "a.parquet", NAMES, [[0], [1, 2], [], [-1]], wrap)
    assert read_examples(path).labels == [["food"], ["sport", "weather"], []]
    path = class_label_file(path, ["no", "yes"], [[1, 0, 0], [0, 1, 1], [0, 0, 0], [1, 0, 1]], wrap)
    assert read_examples(path).labels == [[0], [1, 2], [], [0, 2]]


@pytest.mark.parametrize(
    ("classes", "labels"),
    [([0, 1, 2], [0, 1, 2, 0]), (["0", "1", "2"], [0, 1, 2, 0]), (["1", "2", "3"], ["1", "2", "3", "1"])],
)
def test_a_classifier_with_numbered_classes_gets_the_numbers(tmp_path, classes, labels):
    path = class_label_file(tmp_path / "a.parquet", ["1", "2", "3"], [0, 1, 2, 0])
    assert read_examples(path, options_for(classes=classes)).labels == labels


QUALTRICS = [
    ["ResponseId", "Q1", "Q2"],
    ["Response ID", "What happened?\nTell us all about it, in as many words as you like.", "Pick a topic."],
    [json.dumps({"ImportId": name}) for name in ("_recordId", "QID1_TEXT", "QID2")],
    *rows(lambda text, label: [f"R_{text[:2]}", text, label]),
]
SURVEY_MONKEY = [
    ["ID", "Your message", "Topic", "", ""],
    ["", "Open-Ended Response", *NAMES],
    *rows(lambda text, label: [text[:2], text, *(name * (name == label) for name in NAMES)]),
]


@pytest.mark.parametrize("form", ["csv", "xlsx"])
@pytest.mark.parametrize(("grid", "labels"), [(QUALTRICS, ONE), (SURVEY_MONKEY, [[name] for name in ONE])])
def test_a_surveys_further_header_rows_are_not_data(tmp_path, form, grid, labels):
    lines = (",".join('"' + cell.replace('"', '""') + '"' for cell in row) for row in grid)
    path = (
        save(tmp_path, "a.csv", "\n".join(lines)) if form == "csv" else workbook(tmp_path / "a.xlsx", a=grid)
    )
    examples = read_as_told(path)
    assert (examples.texts, examples.labels) == (TEXTS, labels)
    assert examples.places[-1].endswith(f"row {len(grid)}")


def test_a_repeated_label_column_is_read_whole(tmp_path):
    path = save(tmp_path, "a.csv", "text,Labels,id,Labels\na,food,1,urgent\nb,sport,2,\nc,,3,\n")
    assert read_examples(path, options("--label-column labels")).labels == [["food", "urgent"], ["sport"], []]


@pytest.mark.parametrize("system", [[1, 1, 1, 1], [1, 0, 0, 1]])
def test_a_chat_names_the_paths_to_the_question_and_the_reply(tmp_path, system):
    chats = [
        [("system", "Name the topic.")] * count + [("user", text), ("assistant", label)]
        for count, text, label in zip(system, TEXTS, ONE, strict=True)
    ]
    objects = [{"messages": [{"role": role, "content": said} for role, said in chat]} for chat in chats]
    examples = read_as_told(save(tmp_path, "a.jsonl", jsonl(objects)))
    assert (examples.texts, examples.labels) == (TEXTS, ONE)


def test_a_single_tag_names_the_flag_for_a_second_class(tmp_path, caplog):
    path = save(tmp_path, "a.jsonl", jsonl(rows(plain, [["food"], [], [], ["food"]])))
    flags = summary(path, caplog).rpartition("add ")[2][:-1]
    assert read_examples(path, options(flags)).labels == ["food", "other", "other", "food"]


@pytest.mark.parametrize("form", ["{}\t{}", "{1}\t{0}", "{};{}", '"{}",{}'])
def test_a_table_with_no_header_is_not_read_as_lines(tmp_path, form):
    path = save(tmp_path, "a.txt", "\n".join(rows(form.format)))
    with pytest.raises(MPDError, match="--input-format txt") as error:
        read_texts(path)
    assert read_texts(path, options(str(error.value).rpartition(": ")[2])).texts == TEXTS
    assert read_texts(path, options("--input-format txt")).texts == rows(form.format)


def test_prose_with_a_comma_on_each_line_is_no_table(tmp_path):
    lines = ["Hi, where is it", "Hi, it broke", "Late, thanks", "Fine, thanks"]
    assert read_texts(save(tmp_path, "a.txt", "\n".join(lines))).texts == lines


def test_a_markdown_fence_is_not_a_row(tmp_path, caplog):
    table = 'label,description\nfood,"Such as:\n```\nsoup"\nsport,Games.\n'
    for content in (f"```csv\n{table}```\n", f"Here it is:\n\n```\n{table}```\n\nEnjoy, and good luck!\n"):
        found = read_descriptions(save(tmp_path, "a.csv", content))
        assert found == {"food": "Such as:\n```\nsoup", "sport": "Games."}
    assert caplog.text.count("left out after the closing ```: 1.") == 1


def test_blank_texts_are_left_out_and_counted(tmp_path, caplog):
    examples = read_examples(save(tmp_path, "a.csv", csv(ONE) + ",food\n  ,sport\n#N/A,\n"))
    assert (examples.texts, examples.labels) == (TEXTS, ONE)
    assert re.search(r"3 with no text to read \(the first is .*row 6\)", caplog.text)


@pytest.mark.parametrize(
    ("name", "content", "remedy"),
    [
        ("a.csv.zip", b"PK", "Unzip it"),
        ("nlu.yml", "nlu:", "Convert it to CSV"),
        ("a.arff", "@relation a", "Convert it to CSV"),
        ("a.csv", "text,label\nпривет,да\n".encode("cp1251"), "Save it as UTF-8"),
        ("a.txt", "TEAM:food stale bread\nTEAM:sport a goal\n", "put __label__ before each line"),
    ],
)
def test_a_file_that_is_not_read_names_a_remedy_that_works(tmp_path, name, content, remedy):
    with pytest.raises(MPDError, match=remedy) as error:
        read_examples(save(tmp_path, name, content))
    assert not re.search("--input-format|cp1252", str(error.value))


def test_a_name_in_a_comma_list_may_hold_a_quoted_comma():
    assert comma_list('"Food, drink" , Tobacco, "A ""b"""') == ("Food, drink", "Tobacco", 'A "b"')
    assert options("""--label-names '"a,b",c' --columns 'text, label'""").label_names == ("a,b", "c")
    with pytest.raises(argparse.ArgumentTypeError, match="Check its quotes"):
        comma_list('"Food, drink')


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce RLIMIT_AS")
def test_a_wide_table_is_read_in_limited_address_space(tmp_path, monkeypatch):
    monkeypatch.setenv("ARROW_DEFAULT_MEMORY_POOL", "system")  # as mpd score sets it
    header = ",".join(["text", *map(str, range(2000))])
    path = save(tmp_path, "a.csv", header + "\n" + ("soup" + ",0.123456789" * 2000 + "\n") * 400)
    code = (
        "import resource, sys, mpd.tables.examples;"
        "resource.setrlimit(resource.RLIMIT_AS, (8 << 30, 8 << 30));"
        "print(len(mpd.tables.examples.read_texts(sys.argv[1]).texts))"
    )
    done = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True)
    assert done.stdout == "400\n", done.stderr
