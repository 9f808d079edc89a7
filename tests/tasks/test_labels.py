"""One way to match a label, and labels in the forms that Python holds them."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn.preprocessing import MultiLabelBinarizer

from mpd.errors import MPDError
from mpd.tasks.labels import as_classes, as_labels, label_key, matrix_classes

MATRIX = [[1, 0, 0, 1], [0, 0, 0, 0], [0, 0, 1, 1]]  # the second column is empty


@pytest.mark.parametrize(
    ("labels", "classes", "expected"),
    [
        (["billing.", " BILLING\u00a0", "ｂｉｌｌｉｎｇ", "bil\u200bling"], ["billing"], ["billing"] * 4),
        (["**timer**", '"Timer"', "`timer`.", "\u201ctimer\u201d", '**"timer."**'], [], ["timer"] * 5),
        (['"2"', "**3**"], [1, 2], [2, 3]),
        (['"a"', "a"], ['"a"', "a"], ['"a"', "a"]),
        (
            ["*", "***", "*****", '"a" or "b"', "5*", "'90s"],
            [],
            ["*", "***", "*****", '"a" or "b"', "5*", "'90s"],
        ),
        (["cafe\u0301"], ["café"], ["café"]),
        (["0.0", 1.0, 2, "3.0"], ["0", "1", "2"], ["0", "1", "2", "3"]),
        (["3", "1.0", "+2", "x"], [1, 2], [3, 1, 2, "x"]),
        (["2.50", "3"], [0.5, 2.5], [2.5, 3.0]),
        (["TRUE", "0"], [False, True], [True, False]),
        (["a", "A"], ["A", "a"], ["a", "A"]),
        (["iade", "İADE", "arıza", "ARIZA", "Işık", "IŞIK"], [], ["iade"] * 2 + ["arıza"] * 2 + ["Işık"] * 2),
        (["SINIR", "SİNİR", "sinir"], ["sınır", "sinir"], ["sınır", "sinir", "sinir"]),
        (["arıza", "login"], ["ARIZA", "LOGIN"], ["ARIZA", "LOGIN"]),
        (["New", "new.", "new.", ["NEW", "new", "Old"]], ["old"], ["new.", "new.", "new.", ["new.", "old"]]),
    ],
)
def test_a_label_is_spelt_as_its_class(labels, classes, expected):
    assert repr(as_classes(labels, classes)) == repr(expected)


def test_exact_labels_keep_their_case_but_not_the_way_a_number_was_saved():
    assert as_classes(["It", "it ", "us", "1.0"], ["IT", "it", "US", "1"], exact=True) == [
        "It",
        "it",
        "us",
        "1",
    ]


def test_signs_and_digits_tell_classes_apart():
    labels = [
        "C",
        "C#",
        "C++",
        ".NET",
        "NET",
        "1",
        "-1",
        "10",
        "01",
        "1.1",
        "1.10",
        "+",
        "-",
        ".",
        "...",
        "😀",
    ]
    assert len(set(map(label_key, labels))) == len(labels)
    assert as_classes(labels) == labels


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(st.text("aA1 0.-#", min_size=1, max_size=4), max_size=8))
def test_matching_leaves_one_spelling_of_each_label(labels):
    spelt = as_classes(labels)
    assert list(map(label_key, spelt)) == list(map(label_key, labels))
    assert len(set(spelt)) == len(set(map(label_key, labels)))
    assert as_classes(labels, sorted(set(spelt))) == spelt


@pytest.mark.parametrize(
    "form",
    [list, np.array, sparse.csr_matrix, pd.DataFrame, pd.Series, lambda rows: np.array(rows, bool).tolist()],
)
def test_an_indicator_matrix_keeps_every_column(form):
    binarizer = MultiLabelBinarizer(classes=range(4)).fit([])
    assert as_labels(form(MATRIX)) == list(map(list, binarizer.inverse_transform(np.array(MATRIX))))
    assert matrix_classes(form(MATRIX)) == [0, 1, 2, 3]
    assert as_labels(form(MATRIX), list("dcba")) == [["d", "a"], [], ["b", "a"]]


def test_the_columns_of_a_data_frame_name_the_classes():
    frame = pd.DataFrame(MATRIX, columns=list("dcba"))
    assert matrix_classes(frame) == list("dcba")
    assert as_labels(frame, list("abcd")) == [["d", "a"], [], ["b", "a"]]


def test_lists_of_numbers_that_are_no_matrix():
    for labels in ([[0], [1]], [[0, 1], [1]], [[0, 2], [1, 0]], ["ab", "cd"]):
        assert (as_labels(labels), matrix_classes(labels)) == (labels, None)
    assert as_labels([[0, 1]], range(5)) == [[0, 1]]
    with pytest.raises(MPDError, match="4 columns of 0 and 1, but there are 3"):
        as_labels(MATRIX, list("abc"))
    with pytest.raises(MPDError, match="a column of 0 and 1"):
        as_labels(np.array([[0.5, 1]]))
