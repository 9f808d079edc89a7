"""The page at /, in headless Chromium."""

import pytest
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.select import Select

from benchmarks.serving.servers import wait_until
from mpd import MPDClassifier
from mpd.inference.scores import UNREADABLE
from mpd.storage.loading import load_classifier
from mpd.storage.saving import save_classifier
from tests import tiny
from tests.browser import chromium
from tests.serving_support import Held, classify, in_process
from tests.stored_folders import FORMAT_1, joined, with_head, with_limits

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=\"document.title='run'\">"
TEXTS, LABELS = tiny.examples()
OTHER_KINDS = {name: FORMAT_1 / name for name in ("multi-label", "regression", "student", "zero-shot")}
SEND = Keys.CONTROL, Keys.ENTER


@pytest.fixture(scope="module")
def folders(tiny_model, tiny_folder, tiny_pair_folder, tmp_path_factory):
    root, labels = tmp_path_factory.mktemp("page"), [MARKUP if x == "sport" else x for x in LABELS]
    MPDClassifier(model=tiny_model()).fit(TEXTS, labels).save(root / "topics")
    plain = load_classifier(tiny_folder)
    save_classifier(with_limits(joined(plain, 1.0, plain), threshold=1.0), root / "strict")
    save_classifier(with_head(plain, temperature=1000 * plain.first.head.temperature), root / "weak")
    return {
        "topics": root / "topics",
        "weak": root / "weak",
        "plain": FORMAT_1 / "plain",
        "pairs": tiny_pair_folder,
        "strict": root / "strict",
        **OTHER_KINDS,
    }


@pytest.fixture(scope="module")
def server(folders):
    with in_process(folders, key="sesame", show_examples=True) as up:
        up.http.headers["Authorization"] = "Bearer sesame"
        yield up


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        started.set_width()
        yield started


@pytest.fixture
def page(browser, server):
    """At a phone's width, once the key has been typed in."""
    browser.get(url := str(server.http.base_url))
    assert "API key" in browser.shown("#error").text
    browser.shown("#key").send_keys("sesame", Keys.TAB)
    assert [option.text for option in Select(browser.shown("#model")).options] == list(
        server.registry.folders
    )
    yield browser
    assert not browser.scrolls_sideways() and not browser.errors()
    assert browser.fetched() and all(fetched.startswith(url) for fetched in browser.fetched())


def on_screen(page, selector):
    top, bottom = page.execute_script(
        "const box = arguments[0].getBoundingClientRect(); return [box.top, box.bottom]", page.shown(selector)
    )
    return top >= 0 and bottom <= page.execute_script("return innerHeight")


def ask(page, model, text):
    Select(page.shown("#model")).select_by_visible_text(model)
    page.execute_script("document.getElementById('text').value = arguments[0]", text)
    page.shown("button").click()
    page.shown("#label")


def test_the_page_says_the_librarys_numbers_in_words(page, folders):
    page.shown("button").click()
    assert page.shown("#error").text == "The text is empty."
    page.shown("#text").send_keys(TEXTS[1], *SEND)
    (expected,) = MPDClassifier.load(folders["topics"]).explain(TEXTS[1:2])
    classes, views = expected["classes"], [view for one in expected["classes"] for view in one["views"]]
    assert page.shown("#label").text == expected["label"]
    lead = 100 * (classes[0]["probability"] - classes[1]["probability"])
    assert page.texts("#warnings, #summary p") == [
        "",
        f"It is {expected['confidence']:.1%} sure.",
        f"“{classes[1]['label']}” came second, {lead:.1f} points behind.",
    ]
    assert page.texts("#why p") == expected["why"] and page.texts("#spans p") == [TEXTS[1]]
    strongest = max(expected["spans"], key=lambda span: abs(span["weight"]))
    assert strongest["text"].strip() in page.texts("#spans mark")
    likeliest = [one for rank, one in enumerate(classes) if rank < 2 or one["probability"] >= 0.0005]
    assert page.texts("#probabilities td:first-child") == [one["label"] for one in likeliest]
    assert page.texts("#probabilities td:last-child") == [f"{one['probability']:.1%}" for one in likeliest]
    assert page.texts("#nearest q")[0] == TEXTS[1] and on_screen(page, "#nearest q")
    assert page.texts("#nearest span") == [f"Labelled {MARKUP}"] * 3

    assert set(page.texts("#parts caption")) == {""}  # folded away, and reached by keyboard
    for key in Keys.TAB, Keys.TAB, Keys.ENTER:
        page.press(key)
    page.shown("#parts table")

    def cells(selector):
        """Some lie beyond the edge of a phone, in a box that scrolls."""
        return [found.get_attribute("textContent") for found in page.find_elements("css selector", selector)]

    assert cells("#parts td:first-child") == [view["view"] for view in views]
    transport = [float(text.replace("−", "-")) for text in cells("#parts td:last-child")]
    assert transport == pytest.approx([view["transport"] for view in views], abs=6e-4)
    assert page.title == "mpd" and not page.texts("img")


@pytest.mark.parametrize(
    ("model", "text", "kind", "headline"),
    [
        ("plain", "Yes No Topic", "off_topic", "This may be off topic"),
        ("weak", TEXTS[1], "weak", "This is a weak answer"),
        ("topics", " ".join(TEXTS[::3] * 30), "cut", "Part of the text was not read"),
    ],
    ids=["off topic", "weak", "cut"],
)
def test_a_warning_is_seen_before_the_label(page, server, model, text, kind, headline):
    (result,) = classify(server, [text], model=model, explain=True).json()["results"]
    (message,) = [one["message"] for one in result["warnings"] if one["kind"] == kind]
    ask(page, model, text)
    assert f"{headline}\n{message}" in page.texts("#warnings p") and on_screen(page, "#warnings")
    assert page.shown("#warnings").rect["y"] < page.shown("#label").rect["y"]
    if kind != "cut":
        assert page.shown("#label").value_of_css_property("font-weight") == "400"


def test_an_unreadable_text_gets_its_reason_and_nothing_else(page):
    ask(page, "student", "😡😡")
    assert page.texts("#warnings p") == [f"It can't read this text\n{UNREADABLE}"]
    assert page.texts("#label, #summary, #why-section, #nearest-section") == ["No answer", "", "", ""]
    assert page.texts("#classes-section, #details") == ["", ""]


def test_every_kind_of_classifier_says_why_and_has_no_empty_table(page):
    for name in OTHER_KINDS:
        ask(page, name, "rain goal storm")
        page.execute_script("document.getElementById('details').open = true")
        assert page.texts("#why p")[0] and page.texts("#spans p") == ["rain goal storm"]
        cells = [
            cell.get_attribute("textContent") for cell in page.find_elements("css selector", "#parts td")
        ]
        assert all(cells) and "+0.000" not in cells
        assert page.find_element("id", "details").is_displayed() == bool(cells)
        assert page.find_element("id", "probabilities").is_displayed() == (name != "regression")


def test_the_chosen_classifier_stays_on_going_back_and_on_a_reload(page, server):
    Select(page.shown("#model")).select_by_visible_text("pairs")
    page.get(f"{server.http.base_url}/v2/health/live")
    page.back()
    if page.execute_script("return models.length"):  # the browser kept the page alive
        page.refresh()
    page.shown("#key").send_keys("sesame", Keys.TAB)
    assert Select(page.shown("#model")).first_selected_option.text == "pairs" and page.shown("#text2")


def test_an_explanation_is_admitted_at_the_cost_of_all_its_copies(server, monkeypatch):
    model, text = server.registry.models["topics"], " ".join(tiny.TOPICS["food"] * 3)
    held = Held(monkeypatch, model.encoders[0], "encode")
    held.go.set()
    assert classify(server, [text], model="topics", explain=True).status_code == 200
    distinct_rows = sum(len(prompts) for prompts, *_ in held.calls)
    assert distinct_rows == 2 + 18
    with model.admit([text], 0) as plain, model.admit([text], 0, explained_classes=3) as explained:
        assert explained.seconds >= distinct_rows * plain.seconds > 0


def test_pairs_refusals_and_stages(page, folders):
    Select(page.shown("#model")).select_by_visible_text("pairs")
    page.shown("#text").send_keys("zzz qqq")
    page.shown("#text2").send_keys("rain", *SEND)
    assert page.shown("#label").text == MPDClassifier.load(folders["pairs"]).predict([("zzz qqq", "rain")])[0]
    Select(page.shown("#model")).select_by_visible_text("strict")
    assert page.texts("#label") == [""]
    page.shown("#text").clear()
    page.shown("#text").send_keys(TEXTS[0])  # an off-topic text would get no best guess
    page.shown("button").click()
    assert page.shown("#label").text == "No answer"
    said = page.shown("#summary").text
    assert "at least 100.0% sure" in said and "Its best guess" in said and "Model 2 of its 2 answered" in said


def test_it_shows_that_it_is_busy_and_never_an_old_answer(page, server, monkeypatch):
    page.shown("#text").send_keys("rain", *SEND)
    page.shown("#label")
    page.press("!")
    assert page.texts("#result") == [""]

    held = Held(monkeypatch, server.registry.models["topics"].encoders[0], "encode")
    abandoned = server.metric("mpd_requests_total", status="499")
    try:
        page.press(*SEND)
        wait_until(lambda: held.calls)
        assert page.texts("#busy, #result") == ["Reading the text…", ""]
        page.press("?")
        wait_until(lambda: server.metric("mpd_requests_total", status="499") > abandoned)
    finally:
        held.go.set()
    assert page.texts("#busy, #error, #result") == ["", "", ""]
