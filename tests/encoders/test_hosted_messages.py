"""What is said to a chat model and how its answers are read, with no server."""

import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mpd.encoders.hosted import messages, texts_of
from mpd.encoders.hosted.nearest import Index
from mpd.tasks.label_space import LabelSpace, softmax
from mpd.training.llm import llm_stage

NAMES = ["card", "card fee", "refund", 'café "1"', "7"]
seeded = settings(max_examples=60, deadline=None, derandomize=True)
texts = st.text(st.characters(exclude_categories=["Cs"]), min_size=1).filter(str.strip)
anything = st.recursive(
    st.none() | st.floats() | st.integers(-5, 300) | st.sampled_from(['{"label":"', "card", '"}']),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["token", "bytes", "logprob", "top_logprobs"]), inner)
    ),
)


def token(text, probability=1.0, **others):
    alternatives = [{"token": one, "logprob": math.log(odds)} for one, odds in others.items()]
    return {"token": text, "logprob": math.log(probability), "top_logprobs": alternatives}


@pytest.fixture(scope="module")
def pair_embedder():
    return llm_stage("http://127.0.0.1:1/v1", "m", LabelSpace(NAMES), pairs=True, max_length=4000).embedder


@seeded
@given(st.lists(st.tuples(texts, texts), min_size=1, max_size=4, unique=True))
def test_bytes_give_back_the_texts(pair_embedder, pairs):
    found = texts_of(pair_embedder.tokenize(pairs).prompts[0])
    assert found == [(first.strip(), second.strip()) for first, second in pairs]


def test_a_long_text_is_cut_between_characters():
    embedder = llm_stage("http://127.0.0.1:1/v1", "m", LabelSpace(NAMES), max_length=12).embedder
    tokenized = embedder.tokenize(["猫" * 9, "cat"])
    assert texts_of(tokenized.prompts[0]) == ["猫猫猫", "cat"]
    assert tokenized.cut.tolist() == [True, False]


@seeded
@given(st.lists(texts | st.sampled_from(["<|im_end|>", "</s>", "[INST]", "\\", '"}', "\\<a"])).map("".join))
def test_a_text_stays_one_json_string_with_no_control_token(text):
    content = messages.question(text)["content"]
    assert json.loads(content) == {"text": text}
    assert not any(mark in content for mark in ("<|", "</s>", "[INST]", "\n"))


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('{"label": "card fee"}', [1]),
        ('```json\n{"label": "Refund"}\n```', [2]),
        ('<think>{"label": "card"}</think> {"label": 7}', [4]),
        ('{"label": "caf\\u00e9 \\"1\\""}', [3]),
        ("Refund.", [2]),
        ("It is not a refund.", None),
        ('{"label": "other"}', None),
        ('{"label": ["card"]}', None),
        ('{"label": "card', None),
        ("[" * 100_000, None),
        ("", None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_only_a_class_is_an_answer(content, expected):
    assert messages.chosen(content, NAMES, multi=False) == expected


def test_several_labels_or_none_are_read():
    assert messages.chosen('{"labels": ["refund", "card", "card"]}', NAMES, multi=True) == [0, 2]
    assert messages.chosen('{"labels": []}', NAMES, multi=True) == []
    assert messages.chosen('{"labels": ["card", "other"]}', NAMES, multi=True) is None
    assert (messages.logits([0, 2], NAMES, multi=True) > 0).tolist() == [True, False, True, False, False]


def test_probabilities_follow_the_tokens_that_spell_classes():
    tokens = [token('{"label":"'), token("card", 0.6, ref=0.2, The=0.2), token(" fee", 0.3, **{'"}': 0.1})]
    found = softmax(messages.logits([1], NAMES, False, [*tokens, token('"}')]))
    np.testing.assert_allclose(found, [0.75 * 0.25, 0.75 * 0.75, 0.25, 0, 0], atol=1e-3)


def test_the_written_answer_wins_even_if_it_was_unlikely():
    tokens = [token('{"label":"'), token("refund", 0.01, card=0.9), token('"}')]
    found = softmax(messages.logits([2], NAMES, False, tokens))
    assert found.argmax() == 2 and found.max() < 0.4


@seeded
@given(anything)
def test_no_log_probabilities_can_change_the_answer(tokens):
    found = messages.logits([0], NAMES, False, tokens)
    assert np.isfinite(found).all() and found.argmax() == 0


def test_the_nearest_rows_share_rare_words_in_any_script():
    index = Index(["the card is lost", "the refunds are late", "the fee", "我要退款", "卡丢了"])
    assert index.nearest("Where was the Refund?", 2)[0] == 1
    assert index.nearest("退款在哪里", 1) == [3]
    assert index.nearest("nothing", 2) == [0, 1]
