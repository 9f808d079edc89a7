"""Tasks, layouts and prompts."""

import numpy as np
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from mpd import MPDError, Task
from mpd.encoders import token_batches
from mpd.encoders.opening import open_encoder
from mpd.export.cache import locate_encoder
from mpd.inference.embedder import Embedder
from mpd.inference.reader import Reader
from mpd.prompts.tokens import truncated_lengths
from mpd.tasks.task import load_task, preset_names
from mpd.texts import tidied
from tests import tiny

quick = settings(derandomize=True, deadline=None, max_examples=60)


@pytest.fixture
def make_reader(tiny_model):
    def make(*templates, kind="roberta", shared=True, max_length=None):
        encoder = open_encoder(locate_encoder(tiny_model(kind), "fp32", "cpu"), "cpu")
        return Reader.of(encoder, "", templates, shared, max_length)

    return make


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{text} It was good.", "exactly one {mask}, and has 0"),
        ("{text} {mask} [MASK]", "exactly one {mask}, and has 2"),
        ("It was {mask}.", "has no {text}"),
        ("{Text} {mask}", "has {Text}"),
    ],
)
def test_a_bad_template_is_refused_by_name(template, message):
    with pytest.raises(MPDError, match=message):
        Task([template])


def test_any_models_mask_works_in_a_template():
    assert Task(["{text} [MASK]", "{text} <mask>"]).templates == ("{text} {mask}",) * 2


def test_the_presets_are_those_of_the_two_papers():
    tasks = list(map(load_task, preset_names()))
    assert sorted(len(task.templates) for task in tasks) == [1] * 11 + [3] * 9
    assert all(len(task.label_words) >= 2 for task in tasks)


def test_a_task_file_saved_on_windows_reads_like_a_clean_one(tmp_path):
    text = (
        'templates = ["{text} Ça : {mask}"]\nbeta = 0.5\n[label_words]\n1 = ["très bon", "bien"]\n0 = "mal"\n'
    )
    (tmp_path / "task.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    expected = Task(["{text} Ça : {mask}"], {1: ["très bon", "bien"], 0: "mal"}, beta=0.5)
    assert load_task(tmp_path / "task.toml") == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"template = []", "Unknown key 'template'"),
        (b"format = 2", "Upgrade mpd"),
        (b"templates = [", "not valid TOML"),
        (b"templates = " + b"[" * 5000, "not valid TOML"),
        (b"templates = 3", "templates must be text"),
        (b'beta = "high"', "beta is a number"),
        (b'[label_words]\na = "x"\nA = "y"', "one entry a label"),
        (b'[label_words]\na = "x"\nexpand = false', "The words of 'expand'"),
        ("beta = 1".encode("utf-16"), "not UTF-8"),
        (b"", "neither templates nor label_words"),
        (b" " * (2**20 + 1), "over the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_task_file_is_named(tmp_path, content, message):
    (tmp_path / "task.toml").write_bytes(content)
    with pytest.raises(MPDError, match=rf"task\.toml.*{message}"):
        load_task(tmp_path / "task.toml")


def test_a_pair_is_tokenised_as_its_written_out_prompt(make_reader, tiny_model):
    template = "Topic {text2}? {mask}, {text} It was {text2}."
    tokenized = Embedder([make_reader(template)]).tokenize([("rain and wind", "sunny")])
    written = template.format(text="rain and wind.", text2="sunny", mask="<mask>")
    expected = transformers.AutoTokenizer.from_pretrained(tiny_model())(written).input_ids
    assert tokenized.prompts[0].input_ids.tolist() == [expected]
    assert tokenized.prompts[0].position_ids.tolist() == [list(range(len(expected)))]


def test_prefixes_meet_the_text_and_suffixes_follow_it(make_reader):
    shared = make_reader("Topic is {mask} {text}", "{mask} {text}", "{text} It was {mask}", kind="bert")
    prompts = Embedder([shared]).tokenize(["rain."]).prompts[0]
    positions = [prompts.position_ids[prompts.owners == owner].tolist() for owner in range(4)]
    assert positions == [[0, 4, 5, 9], [1, 2, 3], [3], [6, 7, 8]]
    assert prompts.owners[0, prompts.mask_positions[0]].tolist() == [1, 2, 3]


def test_templates_with_another_order_of_texts_get_their_own_pass(make_reader):
    mixed = make_reader("{text} {mask} {text2}", "{text2} {mask} {text}", "{text}? {mask} {text2}")
    assert [layout.templates for layout in mixed.layouts] == [[0, 2], [1]]


@pytest.mark.parametrize("kind", tiny.ARCHITECTURES)
def test_special_tokens_in_a_text_are_ordinary_characters(make_reader, kind):
    one = make_reader("{text} It was {mask}", kind=kind)
    text = "<mask> a<mask> [MASK] </s> <s> [SEP] <extra_id_0> {text} {mask} <pad> [PAD]"
    ids = Embedder([one]).tokenize([text]).prompts[0].input_ids[0]
    special = one.encoder.spec.special
    assert ids[ids < 5].tolist() == [*special.start, special.mask, *special.end]


def test_only_the_text_is_cut_and_that_is_reported(make_reader):
    one = make_reader("Topic {text} It was {mask}", max_length=600)  # the config says 514 positions
    tokenized = Embedder([one]).tokenize(["rain " * 5000, "rain"])
    long, short = tokenized.prompts[0].input_ids
    assert tokenized.cut.tolist() == [True, False] and tokenized.lengths[0] == 512
    assert long[-4:].tolist() == short[: tokenized.lengths[1]][-4:].tolist()
    with pytest.raises(MPDError, match="no room for the text"):
        make_reader("{text} " + "rain " * 30 + "{mask}", max_length=32)


@quick
@given(st.lists(st.integers(0, 60), min_size=1, max_size=4), st.integers(8, 100))
def test_texts_share_the_room_fairly(lengths, room):
    level = max(level for level in range(61) if sum(min(n, level) for n in lengths) <= room)
    assert truncated_lengths(np.array([lengths]), room).tolist() == [[min(n, level) for n in lengths]]


@quick
@given(st.lists(st.integers(1, 300), max_size=40), st.integers(1, 600))
def test_batches_hold_each_row_once_within_the_budget(lengths, budget):
    lengths = np.array(lengths, int)
    batches = token_batches(lengths, budget)
    assert sorted(row for rows in batches for row in rows) == list(range(len(lengths)))
    assert all(len(rows) == 1 or len(rows) * lengths[rows].max() <= budget for rows in batches)


def test_windows_read_the_whole_of_a_long_text(make_reader):
    text = " ".join(tiny.examples(4)[0])
    one, pair = (
        make_reader("{text} {mask}", max_length=32),
        make_reader("{text} {mask} {text2}", max_length=32),
    )
    assert "".join(one.windows(text, 16)) == text and len(one.windows(text, 16)) > 2
    firsts, seconds = zip(*pair.windows(("rain", text), 16), strict=True)
    assert set(firsts) == {"rain"} and "".join(seconds) == text
    assert Embedder([one], windows=16).tokenize([text, "rain"]).cut.tolist() == [False, False]
    assert Embedder([one], windows=2).tokenize([text, "rain"]).cut.tolist() == [True, False]


def test_a_repeated_text_is_encoded_once(make_reader):
    tokenized = Embedder([make_reader("{text} {mask}")]).tokenize(["rain", "goal match", "rain"])
    assert len(tokenized.prompts[0]) == 2 and tokenized.rows.tolist() == [[0], [1], [0]]
    assert tokenized.take(np.array([1])).lengths.tolist() == [tokenized.lengths[1]]


@pytest.mark.parametrize(
    ("second", "expected"),
    [
        ("A dog runs.", "a dog runs."),
        ("I'm in.", "I'm in."),
        ("NATO met", "NATO met"),
        ("Anna left", "Anna left"),
    ],
)
def test_a_tidy_pair_reads_as_one_sentence(second, expected):
    assert tidied(("We saw Anna and A Dog. ", second)) == ("We saw Anna and A Dog", expected)
