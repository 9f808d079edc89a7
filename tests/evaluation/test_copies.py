"""Grouping near copies."""

import random
import string

import numpy as np
import pytest

from mpd import demo
from mpd.evaluation.copies import Sample, common_length, copy_groups, one_per_group

MESSAGES = demo.pool()


def name(rng):
    return "".join(rng.choices(string.ascii_lowercase, k=6)).title()


def typo(text, rng):
    place = rng.randrange(len(text))
    return text[:place] + text[place + 1 :]


EDITS = {
    "ticket": lambda text, rng: f"[TCK-{rng.randrange(10**5)}] {text} Order {rng.randrange(10**6)}",
    "name": lambda text, rng: f"{text[:-1]} says {name(rng)}",
    "date": lambda text, rng: f"On {rng.randint(1, 28)} {rng.choice(['May', 'June', 'March'])} {text}",
    "greeting": lambda text, rng: f"{rng.choice(['Hi', 'Dear support team'])},\n{text}\nThanks, {name(rng)}",
    "typo": typo,
    "case and spaces": lambda text, rng: rng.choice([text.upper(), f" {text}  ", text.replace(" ", "\xa0")]),
}


@pytest.mark.parametrize("edit", EDITS)
def test_edited_copies_share_a_group_and_other_messages_do_not(edit):
    rng = random.Random(0)
    groups = copy_groups([EDITS[edit](text, rng) for text in MESSAGES for _ in range(6)]).reshape(-1, 6)
    assert (groups == groups[:, :1]).mean() > 0.95
    assert len(set(groups[:, 0])) > 0.97 * len(MESSAGES)


def test_a_shared_footer_makes_no_copies():
    footer = " This message was sent from our help centre and may be read by any member of the support team."
    assert len(set(copy_groups([text + footer for text in MESSAGES]))) > 0.9 * len(MESSAGES)


def test_pairs_other_scripts_and_texts_with_no_words():
    a, b, c = MESSAGES[:3]
    first, copy, other = copy_groups([(a, b), (f"Hi, {a}", f"{b} #7"), (a, c)])
    assert first == copy != other
    first, copy, other = copy_groups(
        ["我的包裹还没有送到请帮我查一下 1234", "我的包裹还没有送到请帮我查一下 98", "我想要退款"]
    )
    assert first == copy != other
    assert len(set(copy_groups(["12", "13", "?", "😡", "👍", "\u200b", "12"]))) == 6
    assert len(copy_groups([])) == 0 and copy_groups(["a"]).tolist() == [0]


def test_the_common_length_is_that_of_dynamic_programming():
    rng = random.Random(0)
    for _ in range(200):
        first, second = ("".join(rng.choices("abc ", k=rng.randrange(12))) for _ in range(2))
        table = np.zeros((len(first) + 1, len(second) + 1), int)
        for i, j in np.ndindex(len(first), len(second)):
            table[i + 1, j + 1] = max(table[i, j] + (first[i] == second[j]), table[i, j + 1], table[i + 1, j])
        assert common_length(first, second) == table[-1, -1]


def test_a_training_text_loses_one_row_and_its_copies_are_not_new():
    a, b, c = MESSAGES[:3]
    sample = Sample.of([a, a, a, f"Hi, {b}", c, c], np.arange(6) < 3, [b])
    assert sample.traffic[:3].sum() == 2 and sample.traffic[3:].all()
    assert not sample.new[:4].any() and sample.new[4:].sum() == 1
    assert {one_per_group(np.zeros(3, int), seed).argmax() for seed in range(20)} == {0, 1, 2}
