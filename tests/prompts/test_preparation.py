"""Texts as people type and paste them are read as their clean forms are."""

import html
import json
import unicodedata
from dataclasses import asdict

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from mpd import MPDError
from mpd.characters import composed
from mpd.prompts import sentence_template
from mpd.prompts.preparation import MAX_PREPARED, Preparation
from mpd.tasks.templates import OPINION, PAIR
from mpd.texts import text_key

PLAIN, STOPPED = Preparation(True), Preparation(True, (True, True))
STRIPPED = Preparation(True, strip=("html", "quotes"))
seeded = settings(derandomize=True, deadline=None, max_examples=100)

words = st.lists(st.text("abcxyzéñüåçжйя", min_size=3, max_size=9), min_size=1, max_size=60)
pieces = [*"aZé İ\u0301\u0316\xa0\u200b\u200d\ufeff\r\n\t\0.)'😀猫ی<>&", "<p>", "</b>", "&#0;", "\n> "]
messy = st.text() | st.lists(st.sampled_from(pieces), max_size=40).map("".join)


@seeded
@given(
    words,
    st.sampled_from(["\xa0", "\u202f", "\u2009", "\u3000", "\t", "\n", "\r\n", " \r\n\r\n  ", "\u2028"]),
)
def test_any_spacing_accents_case_and_stop_give_the_clean_text(words, space):
    clean, typed = " ".join(words) + ".", space.join(words)
    for variant in typed, typed.upper(), unicodedata.normalize("NFD", typed), typed + "." + space, clean:
        assert STOPPED(variant) == clean
    assert text_key(unicodedata.normalize("NFD", f" {typed}.")) == text_key(clean) != text_key(typed)


@seeded
@given(words, st.sampled_from("\xad\u200b\u200c\u200d\u200e\u202a\u2060\u2066\ufeff\0"))
def test_invisible_characters_go(words, invisible):
    clean = " ".join(words)
    assert PLAIN(invisible + invisible.join(clean) + invisible) == clean


def test_a_terminals_colours_go():
    assert PLAIN("\x1b[1;31mdisk [32m] full\x1b[0m") == "disk [32m] full"


@pytest.mark.parametrize(
    "text",
    [
        "می\u200cخواهم",
        "ශ්\u200dරී ලංකා",
        "👩🏽\u200d💻 and 🏳\ufe0f\u200d🌈 and ❤\ufe0f\u200d🔥",
        "NASA and the FBI met in the USA today",
        "我的ATM卡丢了",
        "OK",
        "two  spaces, x² and ½",
    ],
)
def test_what_has_a_meaning_stays(text):
    assert PLAIN(text) == text
    assert PLAIN(f"\ufeff{text}") == text


@pytest.mark.parametrize(
    "text", ["BAD", "MY iPHONE IS BROKEN!!!", "@amy WHERE IS MY PARCEL", "ГДЕ МОЯ ПОСЫЛКА?"]
)
def test_a_text_that_is_mostly_capitals_is_lowered(text):
    assert PLAIN(text) == text.lower()


@pytest.mark.parametrize(
    ("text", "stop"),
    [
        *(
            (text, ".")
            for text in ("Excellent", 'He said "no"', "fine (I think)", "love it 😍", "👍", "up 5%")
        ),
        *((text, ".") for text in ("«très bien»", "बहुत अच्छा", "정말 좋아요")),
        *((text, "。") for text in ("很好", "「すごい」")),
        *((text, "") for text in ("Why?", 'He said "no."', "(Really!)", "Great! 😍", "well…", "so :)")),
        *((text, "") for text in ("很好。", "真的吗？", "لماذا؟", "अच्छा।", "and then -")),
    ],
)
def test_a_stop_is_added_only_where_none_ends_the_text(text, stop):
    assert STOPPED(text) == text + stop


@pytest.mark.parametrize(
    ("templates", "stops"),
    [
        (OPINION, (True, False)),
        (PAIR, (False, False)),
        (["{text}很{mask}。"], (True, False)),
        (["{mask} : {text}"], (False, False)),
        (["{text}: {text2} {mask}"], (False, True)),
        ([sentence_template(pairs=True)], (False, False)),
    ],
)
def test_only_a_text_that_a_template_follows_gets_a_stop(templates, stops):
    prepared = Preparation.for_templates(templates)(("a", "b"))
    assert prepared == ("a" + "." * stops[0], "b" + "." * stops[1])


@seeded
@given(messy)
@example("AAAA")  # with the "a", exactly the share of capitals that is lowered
@pytest.mark.slow
def test_any_text_keeps_something_to_read_and_the_default_changes_nothing(text):
    assert Preparation()(text) == text
    assert bool(PLAIN(text)) == bool(STRIPPED(text)) == bool(text)
    assert STOPPED(STOPPED(f"a{text}")) == STOPPED(f"a{text}")


@seeded
@given(st.lists(st.text(max_size=20), max_size=60).map(" ".join))
def test_composing_in_stretches_is_composing(text):
    assert composed(text) == unicodedata.normalize("NFC", text)


def test_a_huge_text_loses_nothing_past_the_part_that_is_prepared():
    assert PLAIN("\u200b" * (MAX_PREPARED - 1) + "ab\xa0c") == "ab\xa0c"
    accents = "x" + "\u0301\u0316" * (MAX_PREPARED // 4)  # composing this at once takes many minutes
    assert len(PLAIN(accents)) == len(accents)


@seeded
@given(st.lists(st.text("abc&<>'\"é", min_size=1), min_size=1).map(" ".join))
def test_html_gives_the_text_that_a_browser_shows(text):
    page = f"<html><head><style>p {{}}</style></head><p class='x'>{html.escape(text)}</p><script>f()</script>"
    assert Preparation(True, strip=["html"])(page) == text


@pytest.mark.parametrize(
    "mail",
    [
        "Cancel it.\r\n\r\nOn Mon, 3 Jun 2024, Shop <help@example.com> wrote:\r\n> Your parcel\r\n> is late.",
        "Cancel it.\n\nOn Mon, 3 Jun 2024 at 09:14, The Shop <\nhelp@example.com> wrote:\n\n> Your parcel",
        "Cancel it.\n\nLe 3 juin 2024, Shop a écrit\xa0:\n> Votre colis",
        "Cancel it.\n\n-----Original Message-----\nFrom: Shop\nSent: Monday\nSubject: Re: Box\n\nIt is late.",
        "Cancel it.\n\nFrom: Shop\nSent: Monday\nTo: Amy\nSubject: RE: Parcel\n\nIt is late.",
        "On 3 June, Shop wrote:\n> Your parcel\n> is late.\n\nCancel it.",
        "> Your parcel is late.\nCancel\n> Keep it?\nit.",
        "<div>Cancel&nbsp;it.</div><div>On 3 June, Shop wrote:<blockquote>It is late.</blockquote></div>",
        "---------- Forwarded message ----------\nFrom: Amy\nSubject: Parcel\n\nCancel it.",
    ],
)
def test_a_quoted_message_goes_unless_it_is_all_there_is(mail):
    assert STRIPPED(mail) == "Cancel it."
    assert len(PLAIN(mail)) > len("Cancel it.")


HEADERS = "From: Amy <amy@example.com>\nDate: Monday\nSubject: {}\nTo: Shop\n\n"
LONG_NOTE = "I have spoken to this customer twice today, and promised that we would answer soon."


@pytest.mark.parametrize("note", ["FYI", "Can you take this?"])
@pytest.mark.parametrize(
    "forward",
    [
        "---------- Forwarded message ---------\n" + HEADERS.format("Re: Parcel") + "It is late.",
        "Begin forwarded message:\n\n> From: Amy\n> Subject: Parcel\n>\n> It is late.",
        "Anfang der weitergeleiteten E-Mail:\n\nVon: Amy\nBetreff: Paket\n\nIt is late.",
        "-----Original Message-----\n" + HEADERS.format("Parcel") + "It is late.",
        HEADERS.format("Parcel") + "It is late.\n\nOn 3 June, Shop wrote:\n> It is on its way.",
        "From: amy@example.com\nTo: shop@example.com\n\nIt is late.",
    ],
)
def test_a_forwarded_message_stays(note, forward):
    assert STRIPPED(f"{note}\n\n{forward}") == f"{note} It is late."


@pytest.mark.parametrize(
    ("note", "subject", "stays"),
    [
        (LONG_NOTE, "Parcel", False),
        (LONG_NOTE, "FW: Parcel", True),
        (f"See below. {LONG_NOTE}", "Re: x", True),
    ],
)
def test_under_outlooks_headers_the_note_and_subject_tell_a_forward_from_a_reply(note, subject, stays):
    assert STRIPPED(f"{note}\n\n{HEADERS.format(subject)}It is late.") == note + " It is late." * stays


def test_a_long_forward_keeps_its_end():
    mail = "FYI\n\nBegin forwarded message:\n\n" + HEADERS.format("Parcel") + "late\n" * 1200 + "Refund me."
    assert STRIPPED(mail) == "FYI " + "late " * 1200 + "Refund me."


@pytest.mark.parametrize("date", ["", "Date: 3 June\n"])
def test_from_and_to_lines_that_are_no_mail_stay(date):
    booking = f"Hello,\nFrom: Paris\nTo: Rome\n{date}My flight was cancelled."
    assert STRIPPED(booking) == PLAIN(booking)


def test_stripping_leaves_plain_texts_alone():
    for text in "if a < b, mail <amy@example.com>", "see /?a=1&copy=2", "On Monday I wrote: hello", "<br>":
        assert STRIPPED(text) == text
    assert STRIPPED("fish &amp; chips") == "fish & chips"


def test_a_preparation_survives_json_and_names_an_unknown_option():
    assert Preparation(**json.loads(json.dumps(asdict(STRIPPED)))) == STRIPPED
    with pytest.raises(MPDError, match="strip is one of html, quotes, not 'urls'"):
        Preparation(strip=["urls"])


def test_the_empty_text_that_calibrates_label_words_stays_empty():
    assert Preparation(True, (True, True))(("", "")) == ("", "")
