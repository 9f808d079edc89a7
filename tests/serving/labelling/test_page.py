"""The labelling page, in headless Chromium."""

import json
import os

import pytest
from selenium.webdriver import ActionChains
from selenium.webdriver.common.keys import Keys

from benchmarks.serving.servers import wait_until
from mpd import MPDClassifier
from tests import tiny
from tests.browser import chromium
from tests.serving.labelling.conftest import POOL

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=\"document.title='run'\">"
UNDO = Keys.CONTROL + "z"
SHOP = ["billing", "top_up_failed", "returns", "refunds", "plan a", "formal", "delivery", "login", "other"]


@pytest.fixture(scope="module")
def browser():
    with chromium() as opened:
        yield opened


@pytest.fixture
def visit(browser, start, tmp_path):
    """A function that opens a page in the browser, and gives a function that reads its file."""

    def open_page(*arguments):
        browser.get(start(*arguments, out="labels.jsonl")[0].url)
        ready(browser)
        return lambda: list(map(json.loads, (tmp_path / "labels.jsonl").read_text().splitlines()))

    yield open_page
    assert browser.errors() == []
    browser.get("about:blank")
    browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


@pytest.fixture(scope="module")
def shop(tiny_model):
    return MPDClassifier(model=tiny_model("sentence")).fit(POOL[-9:], SHOP)


@pytest.fixture(scope="module")
def multi_label_pairs(tiny_model):
    pairs, labels = tiny.pair_examples()
    lists = [[label, *["wet"] * ("rain" in pair[0])] for pair, label in zip(pairs, labels, strict=True)]
    return MPDClassifier(model=tiny_model()).fit(pairs, lists)


def ready(browser):
    browser.shown("main[aria-busy=false]")


def press(browser, *keys):
    for key in keys:
        browser.press(key)
        ready(browser)


def click(browser, selector, index=0):
    browser.find_elements("css selector", selector)[index].click()
    ready(browser)


def as_phone(browser):
    metrics = {"width": 390, "height": 664, "deviceScaleFactor": 1, "mobile": True}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)


def ticks(browser):
    return sorted(browser.texts("[aria-pressed=true] .name"))


def test_labelling_by_keyboard(browser, visit, tiny_folder):
    saved = visit(POOL, MPDClassifier.load(tiny_folder))
    expected = []

    def label(name, *keys):
        expected.append({"text": browser.texts("#texts")[0], "label": name})
        press(browser, *keys)
        assert saved() == expected and browser.texts("#texts") != [expected[-1]["text"]]

    label(browser.texts(".name")[1], "2")
    label(browser.texts(".name")[0], Keys.ENTER)
    label(browser.texts(".name")[2], Keys.ARROW_UP, Keys.ENTER)
    label("weather", "/", "WEA", Keys.ENTER)
    label("us 1", "/", "us 1", Keys.ENTER, Keys.TAB, Keys.ENTER)  # in the search, a digit is only typed
    skipped = browser.texts("#texts")
    press(browser, Keys.ARROW_RIGHT)
    assert browser.texts("#texts") != skipped and "us 1" in browser.texts(".name")
    press(browser, UNDO)
    assert browser.texts("#texts") == skipped and saved() == expected
    press(browser, UNDO)
    assert browser.texts("#texts") == [expected.pop()["text"]] and saved() == expected
    assert browser.texts("#count") == ["4 labels saved, 41 texts left"]
    wait_until(lambda: "Expected accuracy: " in browser.texts("#accuracy")[0])


def test_many_classes_on_a_phone_with_texts_that_stay_text(browser, visit, tiny_model):
    names = [MARKUP, "w" * 90, *(f"class_{number}" for number in range(30))]
    classifier = MPDClassifier(model=tiny_model("sentence")).fit(POOL[:32], names)
    text = f"{MARKUP} </script> {'x' * 300}"
    browser.set_width()
    saved = visit([text], classifier)
    assert browser.texts("#texts") == [text] and len(browser.texts(".name")) == 9
    assert browser.texts("#more") == ["Search to reach the other 23."]
    for typed, found in ("class 2", "class_2"), ("www", "w" * 90), ("<img", MARKUP):
        press(browser, Keys.ESCAPE, "/", typed)
        assert browser.texts(".name")[0] == found and not browser.scrolls_sideways()
    browser.shown("#choices button").click()
    wait_until(lambda: "No text is left" in browser.texts("#texts")[0])
    assert saved() == [{"text": text, "label": MARKUP}]
    assert browser.title == "mpd label" and not browser.texts("img")


def test_several_labels_for_a_pair(browser, visit, multi_label_pairs):
    saved = visit(tiny.pair_examples(1, seed=4)[0], multi_label_pairs)

    def set_ticks(wanted):
        for place, name in enumerate(browser.texts(".name")):
            button = browser.find_elements("css selector", "#choices button")[place]
            if (button.get_attribute("aria-pressed") == "true") != (name in wanted):
                press(browser, str(place + 1))

    first = browser.texts("#texts p")
    set_ticks({"wet", "same"})
    press(browser, "/", "windy", Keys.ENTER)
    click(browser, "#add")
    press(browser, "wet", Keys.ENTER)  # a search ticks a class, and never unticks it
    assert saved() == []
    press(browser, Keys.ENTER)
    set_ticks(set())
    press(browser, Keys.ENTER)
    one, other = saved()
    assert [one["text"], one["text2"]] == first and sorted(one["label"]) == ["same", "wet", "windy"]
    assert other["label"] == []


def test_enter_saves_after_a_click_and_undo_brings_the_ticks_back(browser, visit, multi_label_pairs):
    saved = visit(tiny.pair_examples(2, seed=4)[0], multi_label_pairs)
    predicted, last = ticks(browser), browser.texts(".name")[-1]
    ActionChains(browser).double_click(browser.find_elements("css selector", ".name")[-1]).perform()
    assert (first := ticks(browser)) == sorted({*predicted} ^ {last})
    press(browser, Keys.ENTER)
    assert [sorted(row["label"]) for row in saved()] == [first]
    click(browser, "#choices button", -1)
    second = browser.texts("#texts"), ticks(browser)
    click(browser, "#undo")
    assert saved() == [] and ticks(browser) == first
    press(browser, Keys.ENTER)
    assert (browser.texts("#texts"), ticks(browser)) == second


def test_an_old_label_is_corrected_and_the_later_ones_stay(browser, visit, tmp_path):
    rows = [{"text": f"old {number}", "label": "food"} for number in range(40)]
    (tmp_path / "labels.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    saved = visit()
    press(browser, "food", Keys.ENTER, "food", Keys.ENTER)
    rows, waiting = saved(), browser.texts("#texts")
    wait_until(lambda: browser.texts("#older") == ["Show older labels (17)"])
    click(browser, "#past button", 1)
    assert browser.texts("#texts") == [rows[40]["text"]] and browser.texts(".marked .name") == ["food"]
    press(browser, "sport", Keys.ENTER)
    rows[40]["label"] = "sport"
    assert saved() == rows and browser.texts("#texts") == waiting

    browser.shown("#filter").send_keys("old 7")
    wait_until(lambda: browser.texts("#past .text") == ["old 7"])
    click(browser, "#past button")
    press(browser, Keys.ESCAPE)
    assert saved() == rows and browser.texts("#texts") == waiting
    click(browser, "#past button")
    press(browser, "weather", Keys.ENTER)
    rows[7]["label"] = "weather"
    assert saved() == rows
    wait_until(lambda: browser.texts("#past .label") == ["weather"])
    click(browser, "#past button")
    click(browser, "#remove")
    assert saved() == rows[:7] + rows[8:]


def test_a_double_click_tap_or_key_gives_one_label(browser, visit):
    saved = visit()
    box = browser.shown("#choices button").rect
    point = {"x": box["x"] + 60, "y": box["y"] + 20}
    for count in 1, 2:  # a slow double click, whose second half comes after the page's own pause
        for kind in "mousePressed", "mouseReleased":
            event = {"type": kind, "button": "left", "clickCount": count, **point}
            browser.execute_cdp_cmd("Input.dispatchMouseEvent", event)
        ready(browser)
    assert len(saved()) == 1
    # The second press comes as soon as the next text does. A tap is a click that counts no repeats.
    for action in "$('choices').firstChild.click()", "document.body.dispatchEvent(key)", "$('undo').click()":
        before = len(saved())
        browser.execute_async_script(f"""
            const key = new KeyboardEvent("keydown", {{ key: "1", bubbles: true }}), done = arguments[0];
            new MutationObserver((_, observer) => {{ observer.disconnect(); {action}; done(); }})
                .observe($("texts"), {{ childList: true }});
            {action};
        """)
        ready(browser)
        assert len(saved()) == before + (-1 if "undo" in action else 1)


def test_typing_a_name_without_the_slash_only_searches(browser, visit, shop):
    saved = visit(POOL[:9], shop)
    press(browser, "1")
    before, text = saved(), browser.texts("#texts")
    ActionChains(browser).send_keys("returns").perform()
    assert (saved(), browser.texts("#texts")) == (before, text)
    press(browser, Keys.ENTER)
    assert saved() == [*before, {"text": text[0], "label": "returns"}]


def test_a_digit_is_no_shortcut_where_a_name_starts_with_one(browser, visit, tiny_model):
    saved = visit(POOL[3:6], MPDClassifier(model=tiny_model("sentence")).fit(POOL[:3], [-1, 0, 1]))
    press(browser, "1")
    assert saved() == [] and not browser.texts("#choices kbd")
    press(browser, Keys.ENTER, "-1", Keys.ENTER)
    assert [row["label"] for row in saved()] == [1, -1]


def test_enter_gives_no_label_to_a_text_that_the_model_cannot_read(browser, visit, shop):
    saved = visit(["😡😡"], shop)
    press(browser, Keys.ENTER)
    assert saved() == [] and not any(browser.texts("#choices .quiet"))
    press(browser, Keys.ARROW_DOWN, Keys.ENTER)
    assert saved() == [{"text": "😡😡", "label": "billing"}]


def test_near_matches_come_first_and_a_new_class_is_confirmed(browser, visit, shop):
    saved = visit(POOL[:9], shop)
    for typed, meant in ("biling", "billing"), ("topup", "top_up_failed"), ("Délivrey", "delivery"):
        press(browser, typed, Keys.ENTER)
        assert saved()[-1]["label"] == meant
    for typed, similar in ("informal", "formal"), ("plan b", "plan a"):
        press(browser, Keys.ESCAPE, typed, Keys.ENTER)
        assert typed in browser.shown("#question").text and similar in browser.shown("#similar").text
        press(browser, Keys.ENTER)
        assert len(saved()) == 3
    press(browser, Keys.ENTER)
    click(browser, "#add")
    assert saved()[-1]["label"] == "plan b"


def test_a_second_tab_is_told_of_the_first_one_s_label(browser, visit):
    saved = visit(POOL[:1])
    url, first = browser.current_url, browser.current_window_handle
    browser.switch_to.new_window()
    second = browser.current_window_handle
    browser.get(url)
    ready(browser)
    browser.switch_to.window(first)
    press(browser, "food", Keys.ENTER)
    browser.close()
    browser.switch_to.window(second)
    press(browser, "sport", Keys.ENTER)
    assert "“food” in the meantime, probably in another tab" in browser.shown("#error").text
    press(browser, UNDO)
    assert [row["label"] for row in saved()] == ["food"]
    press(browser, "sport", Keys.ENTER)  # now that it has seen the label, it may change it
    assert [row["label"] for row in saved()] == ["sport"]


def test_a_phone_keeps_the_text_on_screen(browser, visit, shop):
    as_phone(browser)
    saved = visit(POOL[:9], shop)
    browser.execute_script("scrollTo(0, 1000)")
    assert browser.execute_script("return scrollY") and browser.on_screen(browser.shown("#texts p"))
    click(browser, "#choices button", 8)
    assert len(saved()) == 1 and not browser.scrolls_sideways()
    assert browser.on_screen(browser.shown("#texts p")) and browser.on_screen(browser.shown(".name"))


def test_a_phone_shows_both_texts_of_a_pair(browser, visit, multi_label_pairs):
    as_phone(browser)
    visit([("rain and wind " * 60, "the second text")], multi_label_pairs)
    assert [browser.on_screen(one) for one in browser.find_elements("css selector", "#texts p")] == [True] * 2


@pytest.mark.parametrize("cause", ["has stopped", "No space left"])
def test_a_label_that_was_not_saved_says_so_at_any_scroll(browser, start, shop, monkeypatch, cause):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    as_phone(browser)
    page, _ = start(POOL[:9], shop)
    browser.get(page.url)
    ready(browser)
    press(browser, "1")
    text = browser.texts("#texts")
    page.close() if cause == "has stopped" else monkeypatch.setattr(os, "fsync", full_disk)
    browser.execute_script("scrollTo(0, 1000)")
    press(browser, "1")
    polls = len(browser.fetched())
    wait_until(lambda: len(browser.fetched()) > polls)  # the next poll must not replace the message
    error = browser.shown("#error")
    assert error.text.startswith("This label was not saved.") and cause in error.text
    assert browser.on_screen(error) and browser.texts("#last") == [""] and browser.texts("#texts") == text
    browser.get("about:blank")
    browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
