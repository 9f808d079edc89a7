import random

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, models, pre_tokenizers

from mpd.prompts.readability import training_scripts, unreadable

THAI, RUSSIAN, CHINESE = "พัสดุยังมาไม่ถึง", "Мой заказ не пришёл", "我的订单还没有到"
UNREADABLE = ["😡", "👍 👍!", "❤️", "😡" * 400, THAI, f"{THAI} 12345678", RUSSIAN, CHINESE, "\u200b"]
READABLE = [
    *["ok", "A-113", "???", ":)", "wher is my pakage", "10/10 👍", "Größe", "déjà vu", "€5", "…"],
    *["thanks " + "👍" * 50, "I hate this 😡", "What does спасибо mean?"],
]


@pytest.fixture(
    scope="module", params=["sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilroberta-base"]
)
def english(request):
    tokenizer = Tokenizer.from_file(hf_hub_download(request.param, "tokenizer.json"))
    tokenizer.no_padding()
    return tokenizer


def unigram(pieces):
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in ["<unk>", "▁", *pieces]], unk_id=0))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    return tokenizer


def test_an_english_vocabulary_reads_latin_text_and_no_other(english):
    texts = UNREADABLE + READABLE
    assert [
        text for text, found in zip(texts, unreadable(english, texts), strict=True) if found
    ] == UNREADABLE


def test_a_pair_is_unreadable_if_either_text_is(english):
    pairs = [("a dog", "a cat"), ("a dog", "😡"), (THAI, "a cat")]
    assert unreadable(english, pairs).tolist() == [False, True, True]
    assert unreadable(english, []).shape == (0,)


def test_a_vocabulary_reads_the_scripts_and_emoji_that_it_has():
    tokenizer = unigram([*set(RUSSIAN) - {" "}, "👍"])
    assert unreadable(tokenizer, [RUSSIAN, "👍", "😡", THAI]).tolist() == [False, False, True, True]


def test_a_script_of_the_training_texts_is_read_unless_it_is_unknown(english):
    learned = training_scripts([f"{text} {count}" for text in (RUSSIAN, THAI) for count in range(3)])
    thai_is_unknown = isinstance(english.model, models.WordPiece)
    found = unreadable(english, [RUSSIAN, THAI, CHINESE, "😡"], learned)
    assert found.tolist() == [False, thai_is_unknown, True, True]


def test_a_stray_text_or_emoji_beside_words_teach_no_script():
    assert not training_scripts([RUSSIAN, RUSSIAN, RUSSIAN, "good 👍", "bad 😡", "wow 🎉🎉🎉"]).size


def test_a_word_that_becomes_the_unknown_token_is_unread(english):
    unknown = isinstance(english.model, models.WordPiece)
    assert unreadable(english, ["great👍", "x" * 200]).tolist() == [unknown, unknown]


def test_any_text_gets_the_same_answer_alone_and_is_readable_after_enough_words(english):
    rng = random.Random(0)
    ranges = [(1, 0x250), (0x370, 0x3000), (0x4E00, 0xD7FF), (0x1F300, 0x1FAFF), (0xE0000, 0x10FFFF)]
    texts = [
        "".join(chr(rng.randint(*rng.choice(ranges))) for _ in range(rng.randint(1, 12))) for _ in range(300)
    ]
    assert unreadable(english, texts).tolist() == [unreadable(english, [text])[0] for text in texts]
    assert not unreadable(english, [f"where is my parcel {text}" for text in texts]).any()
