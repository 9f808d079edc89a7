"""Finding the classes in an LLM's answers."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mpd import MPDError
from mpd.training.distillation.answers import FAILED, REFUSED, UNKNOWN, read_answers

CLASSES = ["card_arrival", "exchange_rate", "wrong_exchange_rate", "spam", "not spam", "where is my order"]
WRAPPERS = [
    "{}",
    " {}.\n",
    '"{}"',
    "**{}**",
    "`{}`",
    "[{}]",
    '["{}"]',
    "- {}",
    "Label: {}",
    "The user wants: {}",
    "Queue - {}",
    "**Intent:** {}",
    "The category is: '{}'.",
    "Sure! The intent of this message is {}.",
    "I would classify this as {}",
    "I think it's {}",
    "This looks like {} to me, given what the customer writes about their problem.",
    "{}\n\nExplanation: it is no question of spam or the exchange rate.",
    "{}. Hope this helps!",
    "{} (confidence: high)",
    "<think>Is it spam? Or card_arrival?</think>\n{}",
    "<label>{}</label>",
    '{{"label": "{}", "reason": "It is not about the exchange rate."}}',
    '{{"reasoning": "It could be spam.", "predicted_intent": "{}"}}',
    'Here you go:\n```json\n{{"category": "{}"}}\n```',
    "{{'queue': '{}', 'score': 0.9}}",
    '{{"label": "{}", "reason": "The text was cut o',
]


def read(answers, classes=()):
    found = read_answers(answers, classes)
    return found.classes, [found.classes[index] if index >= 0 else index for index in found.indices]


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_label_is_found_in_what_an_llm_puts_round_it(wrapper):
    wrapped = [wrapper.format(label) for label in CLASSES]
    assert read(CLASSES * 9 + wrapped * 3) == (sorted(CLASSES), CLASSES * 12)
    assert read(wrapped, CLASSES)[1] == CLASSES


def test_the_classes_are_found_where_no_answer_is_bare():
    labels = ["positive", "very positive", "negative"] * 3
    assert read([f"The sentiment is {label}." for label in labels])[1] == labels


def test_api_responses_and_conversations_are_unpacked():
    call = {"function": {"name": "classify", "arguments": json.dumps({"intent": "spam"})}}
    cells = [
        {"choices": [{"index": 0, "message": {"role": "assistant", "content": "spam"}}], "usage": {}},
        {"choices": [{"message": {"role": "assistant", "content": None, "tool_calls": [call]}}]},
        {"role": "assistant", "content": [{"type": "text", "text": "spam"}]},
        [{"role": "assistant", "content": "card_arrival"}, {"role": "assistant", "content": "spam"}],
        [{"from": "human", "value": "card_arrival"}, {"from": "gpt", "value": "spam"}],
    ]
    assert set(read([*cells, *map(json.dumps, cells)], CLASSES)[1]) == {"spam"}


def test_spellings_are_one_class_and_lookalikes_are_not():
    assert read(["top_up"] * 3 + ["Top Up", "TOP-UP", r"top\_up"] + ["x"] * 3)[1][:6] == ["top_up"] * 6
    assert read(["TOP", "Label: TOP", "Answer: TOP", *["top", "x"] * 4])[0] == ["top", "x"]
    for labels in ["C", "C#", "C++"], ["1", "-1"], ["LOC:city", "LOC:other"], ["Billing", "Billing - Refund"]:
        assert read(labels * 3) == (sorted(labels), labels * 3)
    assert read([10, 2, "2", "Answer: 10"] * 3) == ([2, 10], [10, 2, 2, 10] * 3)
    assert read([True, {"label": False}] * 3) == ([False, True], [True, False] * 3)


def test_answers_with_no_class_are_told_apart_and_never_become_one():
    odd = {
        FAILED: ["", None, float("nan"), "Error: 429", "RateLimitError", {"error": {"code": 500}}],
        REFUSED: [
            "I'm sorry, but I can't help with that.",
            "I cannot classify this.",
            "It could be card_arrival or exchange_rate.",
            "Well, this one is not about card_arrival at all, whatever else it may be about.",
        ],
    }
    for kind, answers in odd.items():
        classes, found = read(CLASSES * 4 + answers * 3)
        assert classes == sorted(CLASSES) and set(found[24:]) == {kind}
    assert read([*CLASSES * 3, "card_arrival_delay"])[1][-1] == UNKNOWN


def test_answers_that_are_no_labels_are_refused():
    with pytest.raises(MPDError, match="do not hold two classes"):
        read_answers([f"answer {number}" for number in range(50)])
    with pytest.raises(MPDError, match="several labels"):
        read_answers([["a", "b"], ["a"]] * 10)


@pytest.mark.parametrize("piece", ["[", "{", '{"a":', "label ", "classify a ", "</think", "* ", "a_"])
def test_a_huge_answer_is_read_in_part(piece):
    assert read(["spam", piece * 200_000], CLASSES)[1][1] in (REFUSED, UNKNOWN)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(
    st.recursive(st.text() | st.none() | st.floats(), lambda c: st.dictionaries(st.text(), c) | st.lists(c))
)
def test_any_cell_leaves_the_other_answers_as_they_are(cell):
    classes, found = read([*CLASSES * 3, cell])
    assert classes == sorted(CLASSES) and found[:-1] == CLASSES * 3
