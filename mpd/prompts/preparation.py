"""Preprocessing a text before it is tokenised. A classifier folder stores these settings."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from mpd.characters import composed, mostly_capitals, plain_spacing, with_full_stop
from mpd.errors import check_choice
from mpd.prompts.stripping import STRIPPERS
from mpd.prompts.templates import split_template
from mpd.texts import Text

STRIPS = tuple(STRIPPERS)
MAX_PREPARED = 1_000_000  # characters of a text; the rest is kept as it is, so truncation is still reported

_NEXT_WORD = re.compile(r"\s*(\w|\{mask\})")


@dataclass(frozen=True)
class Preparation:
    """The defaults change nothing, which is how folders of format 1 read their texts."""

    normalise: bool = False  # spaces are made plain, accents composed, and a text in capitals lowered
    full_stops: Sequence[bool] = (False, False)  # for each text of a pair, whether it gets a missing stop
    strip: Sequence[str] = ()  # of `STRIPS`

    def __post_init__(self) -> None:
        for name in self.strip:
            check_choice("strip", name, STRIPS)
        # JSON gives lists, and a loaded preparation should equal the saved one.
        object.__setattr__(self, "full_stops", tuple(self.full_stops))
        object.__setattr__(self, "strip", tuple(name for name in STRIPS if name in self.strip))

    @classmethod
    def for_templates(cls, templates: Sequence[str], strip: Sequence[str] = ()) -> "Preparation":
        """The preparation for these templates. It adds a full stop where a word or mask follows the text."""
        runs_on = {
            slot
            for literals, slots in map(split_template, templates)
            for slot, after in zip(slots, literals[1:], strict=True)
            if _NEXT_WORD.match(after)
        }
        return cls(True, (0 in runs_on, 1 in runs_on), strip)

    def __call__(self, text: Text) -> Text:
        if isinstance(text, str):
            return self._prepare(text, self.full_stops[0])
        return self._prepare(text[0], self.full_stops[0]), self._prepare(text[1], self.full_stops[1])

    def for_windows(self) -> tuple["Preparation", "Preparation"]:
        """Two preparations: one for a long text before it is split, and one for each of its windows."""
        return replace(self, full_stops=(False, False)), Preparation(full_stops=self.full_stops)

    def _prepare(self, text: str, full_stop: bool) -> str:
        """Apply the steps in order, skipping any that would leave the text empty."""
        text, rest = text[:MAX_PREPARED], text[MAX_PREPARED:]
        for name in self.strip:
            text = STRIPPERS[name](text).strip() or text
        if self.normalise:
            text = composed(plain_spacing(text) or text)
            if mostly_capitals(text):
                text = composed(text.lower())
        return with_full_stop(text + rest) if full_stop else text + rest
