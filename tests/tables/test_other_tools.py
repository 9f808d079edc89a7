"""Labelled rows as other tools save them. Each is read as it is, or with the flags that it is told."""

import argparse
import json
import logging
import shlex
from collections import Counter

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_files

from mpd.cli.table_options import add_table_options, table_options
from mpd.errors import MPDError
from mpd.tables.examples import read_descriptions, read_examples, read_texts
from mpd.tables.nested import parsed
from tests.tables.test_tables import save

TEXTS = ["my bread is stale", "a late goal won it", "rain, then some frost", "soup with no salt"]
ONE = ["food", "sport", "weather", "food"]
SEVERAL = [["food"], ["sport", "weather"], ["weather"], []]
LISTED = [[label] for label in ONE]
NAMES = ["food", "sport", "weather"]
MARKS = [[int(name in row) for name in NAMES] for row in SEVERAL]
NUMBERED = [[0], [1, 2], [2], []]


@pytest.fixture(autouse=True)
def everything_is_logged(caplog):
    caplog.set_level(logging.INFO, "mpd")


def options(flags=""):
    parser = argparse.ArgumentParser()
    add_table_options(parser)
    return table_options(parser.parse_args(shlex.split(flags)))


def rows(make, labels=ONE):
    return [make(text, label) for text, label in zip(TEXTS, labels, strict=True)]


def jsonl(objects):
    return "".join(json.dumps(row) + "\n" for row in objects)


def csv(labels=None, **columns):
    return pd.DataFrame({"text": TEXTS, **(columns or {"label": labels})}).to_csv(index=False)


def label_studio(text, labels, cancelled=False):
    result = [{"from_name": "topic", "to_name": "text", "type": "choices", "value": {"choices": labels}}]
    return {
        "id": len(text),
        "annotations": [{"completed_by": 1, "result": result, "was_cancelled": cancelled}] if labels else [],
        "predictions": [{"result": [{"value": {"choices": [text[0]]}}]}],
        "data": {"text": text},
    }


def argilla(text, label):
    return {
        "id": text[::-1],
        "fields": {"text": text},
        "suggestions": {"label": {"value": text[0], "score": 0.5}},
        "responses": {"label": [{"value": label, "user_id": "u1"}]},
        "status": "completed",
    }


def prodigy(text, label):
    choices = [{"id": name, "text": name} for name in NAMES]
    return {"text": text, "options": choices, "accept": [label], "answer": "accept", "_view_id": "choice"}


def by_class(make):
    return [make(name, [t for t, label in zip(TEXTS, ONE, strict=True) if label == name]) for name in NAMES]


def plain(text, label):
    return {"text": text, "label": label}


STUDIO = "--text-column data.text --label-column annotations.result.value.choices"
FILES = {  # the content, the flags that the refusal must name, and the labels
    "multi-hot.jsonl": (jsonl(rows(plain, MARKS)), "", NUMBERED),
    "multi-hot-floats.csv": (csv(list(np.array(MARKS, float))), "", NUMBERED),
    "python-lists.csv": (csv(SEVERAL), "", SEVERAL),
    "tuples.csv": (csv(list(map(tuple, SEVERAL))), "", SEVERAL),
    "numpy-arrays.csv": (csv([np.array(row, object) for row in SEVERAL]), "", SEVERAL),
    "json-lists.csv": (csv(list(map(json.dumps, SEVERAL))), "", SEVERAL),
    "choices.csv": (csv(["food", '{"choices": ["sport", "weather"]}', "weather", "[]"]), "", SEVERAL),
    "objects.jsonl": (jsonl(rows(lambda t, row: plain(t, [{"name": n} for n in row]), SEVERAL)), "", SEVERAL),
    "spacy.jsonl": (
        jsonl(rows(lambda t, row: {"text": t, "cats": {n: float(n in row) for n in NAMES}}, SEVERAL)),
        "--label-column cats",
        SEVERAL,
    ),
    "columns.csv": (
        csv(id=range(4), **dict(zip(NAMES, np.transpose(MARKS), strict=True))),
        "--label-column food --label-column sport --label-column weather",
        SEVERAL,
    ),
    "label-studio.json": (
        json.dumps(
            [label_studio("new", []), label_studio("skipped", ["food"], True), *rows(label_studio, LISTED)]
        ),
        STUDIO,
        ONE,
    ),
    "argilla.json": (
        json.dumps(rows(argilla)),
        "--text-column fields.text --label-column responses.label.value",
        ONE,
    ),
    "argilla-hub.parquet": (
        pd.DataFrame({"text": TEXTS, "label.responses": LISTED, "label.suggestion": ONE[::-1]}).to_parquet(),
        "--label-column label.responses",
        ONE,
    ),
    "prodigy-choice.jsonl": (jsonl(rows(prodigy)), "--label-column accept --one-label", ONE),
    "prodigy-binary.jsonl": (
        jsonl(
            [plain("no", "food") | {"answer": answer} for answer in ("reject", "ignore")]
            + rows(lambda *row: plain(*row) | {"answer": "accept"})
        ),
        "",
        ONE,
    ),
    "answers.csv": (csv(label=ONE, answer=["reject", "yes", "no", "no"]), "", ONE),
    "old-doccano.jsonl": (
        jsonl(rows(lambda text, row: {"data": text, "label": row}, SEVERAL)),
        "--text-column data",
        SEVERAL,
    ),
    "fasttext.txt": ("\n\n".join(rows("__label__{1} {0}".format)), "", ONE),
    "fasttext-several.txt": (
        "\n".join(rows(lambda t, row: " ".join([t, *(f"__label__{x}" for x in row)]), [*SEVERAL[:3], NAMES])),
        "",
        [*SEVERAL[:3], NAMES],
    ),
    "rasa.json": (
        json.dumps({"nlu": {"examples": rows(lambda t, x: {"text": t, "intent": x}), "regex": [{"a": 1}]}}),
        "--label-column intent",
        ONE,
    ),
    "lists.json": (json.dumps(rows(lambda *row: row)), "--columns text,label", ONE),
    "lists.jsonl": (jsonl(rows(lambda *row: row[::-1])), "--columns label,text", ONE),
    "lists-with-header.json": (json.dumps({"values": [["Text", "Label"], *rows(lambda *row: row)]}), "", ONE),
    "split.json": (pd.DataFrame(rows(plain)).to_json(orient="split"), "", ONE),
    "index.json": (pd.DataFrame(rows(plain)).to_json(orient="index"), "", ONE),
    "table.txt": ("\n".join(rows("{1}\t{0}".format)), "--columns label,text", ONE),
    "no-header.csv": ("\n".join(rows("{};{}".format)), "--columns text,label", ONE),
    "other-names.csv": (
        csv(Topic=ONE).replace("text", "The message"),
        "--text-column 'The message' --label-column Topic",
        ONE,
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_the_labels_that_its_author_meant(tmp_path, name):
    content, flags, labels = FILES[name]
    path = save(tmp_path, name, content)
    if flags:
        with pytest.raises(MPDError) as error:
            read_examples(path)
        assert str(error.value).endswith(f": {flags}")
    examples = read_examples(path, options(flags))
    assert (examples.texts, examples.labels) == (TEXTS, labels)


@pytest.mark.parametrize(
    ("document", "flags"),
    [
        ({"train": rows(plain), "test": [plain("other", "x")]}, "--rows-path train"),
        (dict(by_class(lambda *pair: pair)), "--rows-path '*'"),
        (
            {"intents": by_class(lambda name, texts: {"tag": name, "patterns": texts})},
            "--rows-path intents.patterns --label-column tag",
        ),
    ],
)
def test_a_path_leads_to_the_rows(tmp_path, document, flags):
    path = save(tmp_path, "a.json", json.dumps(document))
    with pytest.raises(MPDError, match="--rows-path"):
        read_examples(path)
    examples = read_examples(path, options(flags))
    assert dict(zip(examples.texts, examples.labels, strict=True)) == dict(zip(TEXTS, ONE, strict=True))


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(st.text("a '\",[]\\猫" * 3, max_size=30), max_size=6))
def test_a_list_is_read_however_it_was_printed(labels):
    for printed in (repr(labels), json.dumps(labels), str(np.array(labels, object))):
        assert parsed(printed) == labels


def summary(path, caplog):
    """The line that says what was read."""
    with caplog.at_level("INFO", "mpd"):
        read_examples(path)
    return caplog.messages[-1]


def test_an_indicator_matrix_keeps_its_empty_column_and_takes_names(tmp_path, caplog):
    path = save(tmp_path, "a.jsonl", jsonl(rows(plain, [[*row, 0] for row in MARKS])))
    numbered = read_examples(path)
    assert numbered.space.classes == [0, 1, 2, 3] and "add --label-names" in summary(path, caplog)
    named = read_examples(path, options("--label-names food,sport,weather,art"))
    assert (named.labels, named.space.classes) == (SEVERAL, [*NAMES, "art"])


def test_several_columns_of_names_or_of_marks(tmp_path):
    path = save(tmp_path, "a.csv", "text,a,b,c,d\none,x,,food,\ntwo,,Yes,sport,food\nthree,,no,,\n")
    assert read_examples(path, options("--label-column a --label-column b")).labels == [["a"], ["b"], []]
    names = read_examples(path, options("--label-column c --label-column d"))
    assert names.labels == [["food"], ["sport", "food"], []]
    with pytest.raises(MPDError, match="row 2: the column 'c' holds 'food'"):
        read_examples(path, options("--label-column a --label-column c"))


def test_lists_of_one_label_name_the_flag_for_one_label_a_text(tmp_path, caplog):
    path = save(
        tmp_path, "a.jsonl", jsonl([*rows(lambda text, label: plain(text, [label])), plain("new", [])])
    )
    assert "add --one-label" in summary(path, caplog)
    assert read_examples(path, options("--one-label")).labels == ONE
    assert "1 with no label" in caplog.text
    with pytest.raises(MPDError, match="row 3 has the labels"):
        read_examples(save(tmp_path, "b.csv", csv(SEVERAL)), options("--one-label"))


@pytest.mark.parametrize(("joiner", "form"), [("|", "{}"), ("#", "{}"), (",", "[{}]")])
def test_joined_labels_name_the_separator(tmp_path, caplog, joiner, form):
    labels = [*SEVERAL[:3], ["sport"]]
    path = save(tmp_path, "a.csv", csv([form.format(joiner.join(row)) for row in labels]))
    read_examples(path)
    assert read_examples(path, options(caplog.messages[0].partition("add ")[2][:-1])).labels == labels


def test_names_that_hold_signs_raise_no_warning(tmp_path, caplog):
    labels = ["C", "C#", "C++", "Sci/Tech"]
    assert read_examples(save(tmp_path, "a.csv", csv(labels))).labels == labels
    assert "WARNING" not in caplog.text


def test_numbered_labels_point_to_their_names(tmp_path, caplog):
    path = save(tmp_path, "a.csv", csv(label=[0, 1, 2, 0], label_text=ONE))
    flags = summary(path, caplog).partition("add ")[2][:-1]
    assert read_examples(path, options(flags)).labels == ONE


def test_a_folder_for_each_class_is_read_as_scikit_learn_reads_it(tmp_path):
    for number, (text, label) in enumerate(zip(TEXTS, ONE, strict=True)):
        save(tmp_path, f"{label}/{number}.txt", f"{text}\nand a second line")
    save(tmp_path, "README.txt", "not a text")
    examples, theirs = read_examples(tmp_path), load_files(tmp_path, encoding="utf-8", shuffle=False)
    assert (examples.texts, examples.labels) == (theirs.data, [theirs.target_names[n] for n in theirs.target])
    assert len(read_examples(tmp_path, options("--input-format txt")).texts) == 8
    save(tmp_path, "food/deeper/5.txt", "text")
    with pytest.raises(MPDError, match="folders within folders"):
        read_examples(tmp_path)


def test_a_file_for_each_class(tmp_path):
    by_class(lambda name, texts: save(tmp_path, f"{name}.txt", "\n\n".join(texts)))
    assert read_examples(tmp_path).labels == sorted(ONE)
    assert read_examples(tmp_path, labelled=None, keep_bad_texts=True).labels == []


def test_error_cells_are_missing_values(tmp_path):
    book = openpyxl.Workbook()
    for row in [["text", "label"], ["fine", "#N/A"], ["#NAME?", "a"], ["#1 fan", "#tag"]]:
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(MPDError, match=r"row 2: the label is empty.*--skip-unlabelled"):
        read_examples(tmp_path / "a.xlsx", keep_bad_texts=True)
    examples = read_examples(tmp_path / "a.xlsx", options("--skip-unlabelled"), keep_bad_texts=True)
    assert (examples.texts, examples.labels) == ([None, "#1 fan"], ["a", "#tag"])


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([[[0, 5, "PER"]]] * 4, "spans"),
        ([[1, 0, 0]] * 3 + [[0, 1]], "different lengths"),
        ([[1, 0, 0]] * 3 + [["n/a", 1, 0]], "but one is .*n/a"),
        ([[1, 0, 0]] * 3 + [[2, 1, 0]], "but one is .*2"),
    ],
)
def test_lists_that_are_not_labels_are_refused(tmp_path, labels, message):
    with pytest.raises(MPDError, match=message):
        read_examples(save(tmp_path, "a.jsonl", jsonl(rows(plain, labels))))


@pytest.mark.parametrize("flags", ["", "--label-separator ;"])
def test_a_partly_filled_file_of_suggestions_gives_its_filled_rows(tmp_path, caplog, flags):
    path = save(tmp_path, "a.csv", csv(label=["", "sport", " ", "food"], prediction=ONE))
    assert read_examples(path, options(flags), skip_unlabelled=True).texts == TEXTS[1::2]
    assert "2 with no label" in caplog.text


def test_limits_refuse_before_the_rest_is_read(tmp_path):
    path = save(tmp_path, "a.csv", "text,label\n" + "a,b\n" * 9000 + '"never closed')
    with pytest.raises(MPDError, match="over 10 rows"):
        read_examples(path, max_rows=10)
    with pytest.raises(MPDError, match="--limit must be 1 or more"):
        read_examples(path, limit=-1)


def test_unlabelled_texts_are_sampled_evenly_and_bad_rows_counted(tmp_path, caplog):
    path = save(tmp_path, "a.csv", "text,label\n ,x\na,b,c\n" + "".join(f"{n},\n" for n in range(10)))
    assert read_texts(path).texts == list("0123456789")
    assert "1 with no text to read" in caplog.text and "1 malformed" in caplog.text
    samples = [read_texts(path, sample=3, seed=seed).texts for seed in range(200)]
    assert all(len(sample) == 3 and sample == sorted(sample) for sample in samples)
    counts = Counter(text for sample in samples for text in sample)
    assert len(counts) == 10 and 40 < min(counts.values()) < max(counts.values()) < 80


def test_the_columns_of_a_pair_are_both_named(tmp_path):
    with pytest.raises(MPDError, match=r"Perhaps: --text-column premise --text2-column hypothesis$"):
        read_examples(save(tmp_path, "a.csv", "premise,hypothesis,label\nit rains,it is very wet,0\n"))


def test_numbers_as_numpy_and_pandas_print_them_and_a_row_of_totals(tmp_path, caplog):
    path = save(tmp_path, "a.csv", "text,label\na,1\nb,1.000e+00\nc,1.2E+01\nd,NaN\ne,nan\nTotal,14\n")
    assert read_examples(path, options("--skip-unlabelled")).labels == ["1", "1", "12", "nan", "14"]
    assert "row 7: 'Total' is read as a text" in caplog.text


def test_a_command_with_no_flags_for_labels_is_told_of_none(tmp_path):
    add_table_options(parser := argparse.ArgumentParser(), labelled=False)
    path = save(tmp_path, "a.json", json.dumps(rows(label_studio, LISTED)))
    with pytest.raises(MPDError, match=r"Perhaps: --text-column data\.text$"):
        read_texts(path, table_options(parser.parse_args([])))


def test_descriptions(tmp_path):
    path = save(tmp_path, "a.csv", "Label;Description\nfood;Meals.\nsport;\nfood;Drinks.\n")
    assert read_descriptions(path) == {"food": "Meals. Drinks.", "sport": ""}
    with pytest.raises(MPDError, match="columns label and description"):
        read_descriptions(save(tmp_path, "b.csv", "name,about\nfood,Meals\n"))
