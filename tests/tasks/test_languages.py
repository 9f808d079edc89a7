"""Detecting the language, with the real tokenizers of the default models."""

import pytest

from mpd.tasks.languages import detect_language
from mpd.training.readability import load_tokenizer
from mpd.training.settings import MULTILINGUAL_MODEL

pytestmark = pytest.mark.slow

ENGLISH = ["Where is my parcel?", "The card was declined again", "I want my money back", "Thank you"]
GERMAN = ["Wo ist mein Paket?", "Die Karte wurde wieder abgelehnt", "Ich will mein Geld zurück", "Danke"]
PAGE = '<html><head><style>{}</style></head><body><div class="main content"><p>{}</p></div></body></html>'


@pytest.fixture(scope="module")
def language():
    english, multilingual = map(load_tokenizer, ("distilbert/distilroberta-base", MULTILINGUAL_MODEL))
    return lambda texts: detect_language(texts, english, lambda: multilingual)


@pytest.mark.parametrize(
    "texts",
    [
        ENGLISH,
        ["Superb cuisine", "Excellent", "Horrible portions", "Impossible", "Nice terrace", "Par excellence"],
        ["invoice", "refund", "login", "cancel", "promo code", "delivery"],
        ["RESET PASSWORD", "UPDATE ADDRESS", "CANCEL SUBSCRIPTION"],
        ["ibuprofen 200 mg", "amoxicillin dose", "atorvastatin refill", "metformin side effects"],
        ["AMZN MKTP US", "UBER TRIP HELP", "STARBUCKS 0231", "SHELL OIL 5744", "NETFLIX.COM"],
        ["kubectl crashloop", "nginx 502", "postgres deadlock", "oauth token expired"],
        ["pasword resett", "wher is my ordr", "cant logn", "refnd plz"],
        ["play Despacito", "order tiramisu", "call Giuseppe", "weather in Tegucigalpa"],
        ["123", "4.5 %", "👍", "❤️"],
        ENGLISH * 5 + GERMAN[:2],
        [],
    ],
)
def test_short_texts_names_and_jargon_are_english(language, texts):
    assert language(texts) == "en"


@pytest.mark.parametrize(
    ("expected", "texts"),
    [
        ("de", GERMAN),
        ("de", [PAGE.format("body { font-family: serif; color: black }" * 20, text) for text in GERMAN]),
        ("de", ENGLISH + GERMAN),
        ("de", list(zip(ENGLISH, GERMAN, strict=True))),
        ("de", [text for pair in zip(ENGLISH * 64, GERMAN * 64, strict=True) for text in pair]),
        ("es", ["¿Dónde está mi paquete?", "La tarjeta fue rechazada", "Quiero que me devuelvan el dinero"]),
        ("fr", ["Où est mon colis ?", "Ma carte a été refusée", "Je veux être remboursé", "Merci beaucoup"]),
        ("zh", [*ENGLISH, "我的快递在哪里", "请帮我办理退货", "这张发票开错了"]),
        ("th", ["ใบแจ้งหนี้ไม่ถูกต้อง", "ขอคืนเงิน", "พัสดุยังไม่มา"]),
    ],
)
def test_other_languages_are_found_in_markup_and_among_english(language, expected, texts):
    assert language(texts) == expected
