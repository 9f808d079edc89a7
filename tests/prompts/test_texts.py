"""What counts as a text."""

from hypothesis import given, settings
from hypothesis import strategies as st

from mpd.texts import all_valid, problem

CELLS = st.text("a é\u2003\n\ud83d\ude00", max_size=2) | st.sampled_from([None, 1.5, b"a", ("a", "b")])


@settings(derandomize=True, max_examples=300)
@given(st.lists(CELLS, min_size=1, max_size=3))
def test_many_texts_at_once_are_judged_as_each_is_alone(texts):
    assert all_valid(texts) == all(isinstance(text, str) and not problem(text) for text in texts)
