"""Preprocessing a text before it is tokenised. A classifier folder stores these settings."""

import html
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from mpd.characters import composed, mostly_capitals, plain_spacing, stretches, with_full_stop
from mpd.errors import check_choice
from mpd.prompts import split_template
from mpd.texts import Text

STRIPS = ("html", "quotes")  # what `--strip` can remove, in the order in which it is removed
MAX_PREPARED = 1_000_000  # characters of a text; the rest is kept as it is, so truncation is still reported

_NEXT_WORD = re.compile(r"\s*(\w|\{mask\})")

# Only a text with a tag is parsed, since the parser would drop a plain text's line ends and <name@host>.
_TAG = re.compile(r"</[a-z]\w*>|<(br|p|div|img|hr|li|html|body)[\s/>]", re.IGNORECASE)
_ENTITY = re.compile(r"&#?\w{1,32};")
_LINES_SEARCHED = 1000  # for the start of a quotation; each costs some fifty regular expressions
_MAX_FORWARDS = 3  # inside one another, whose headers and quotations are removed
_MIN_REPLY_WORDS = 12  # fewer may be a note such as "Can you take this one?"

# "Forwarded", in the languages whose e-mails quotequail recognises.
_FORWARDED = (
    "forwarded|weitergeleitet|réexpédié|transféré|reenviado|doorgestuurd|vidarebefordrat|пересылаемое"
)
_FORWARD_MARKER = re.compile(rf"^.{{0,40}}({_FORWARDED}).{{0,30}}(---|:) *$", re.IGNORECASE | re.MULTILINE)
_FORWARDING_NOTE = re.compile(rf"\b(fyi|fwd?|forwarding|below|{_FORWARDED})\b", re.IGNORECASE)
_FORWARD_SUBJECT = re.compile(r"(fwd?|wg|tr|rv|vb) ?:", re.IGNORECASE)
_REPLY_SUBJECT = re.compile(r"(re|aw|sv|antw) ?:", re.IGNORECASE)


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
        followed_by_word = {
            slot
            for literals, slots in map(split_template, templates)
            for slot, after in zip(slots, literals[1:], strict=True)
            if _NEXT_WORD.match(after)
        }
        return cls(True, (0 in followed_by_word, 1 in followed_by_word), strip)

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
            text = _STRIPPERS[name](text).strip() or text
        if self.normalise:
            text = composed(plain_spacing(text) or text)
            if mostly_capitals(text):
                text = composed(text.lower())
        return with_full_stop(text + rest) if full_stop else text + rest


def without_html(text: str) -> str:
    import html_text

    if _TAG.search(text):
        return html_text.extract_text(text)
    return _ENTITY.sub(lambda entity: html.unescape(entity[0]), text)


def without_quotes(text: str) -> str:
    """Remove the message that a reply quotes. A forwarded message stays, and so does a quotation alone."""
    # The library's patterns take cubic time in a line's length, so it gets short lines.
    lines = [part for line in text.splitlines() for part in stretches(plain_spacing(line)) or [""]]
    unquoted = _unquoted("\n".join(lines[:_LINES_SEARCHED]), lines[_LINES_SEARCHED:], _MAX_FORWARDS)
    return "\n".join(line for line in (unquoted or text).splitlines() if not line.startswith(">"))


def _unquoted(text: str, unsearched: list[str], forwards: int) -> str | None:
    """What is left of an e-mail without its quotation and headers, or None if it has neither."""
    import quotequail

    if not forwards or not (found := quotequail.unwrap(text)):
        return None
    top, inner, bottom = (found.get(part, "") for part in ("text_top", "text", "text_bottom"))
    own, marked = f"{top}\n{bottom}".strip(), _FORWARD_MARKER.search(text.partition(inner or "\0")[0])
    if found["type"] == "forward" and not marked and not _has_mail_headers(found):
        return None  # such as "From: Paris" and "To: Rome" in a booking
    if own and (found["type"] != "forward" or (not marked and _is_reply(own, found.get("subject", "")))):
        return own
    inner = _unquoted(inner, unsearched, forwards - 1) or "\n".join([inner, *unsearched])
    return "\n".join(filter(None, [top, inner, bottom]))


def _has_mail_headers(found: dict[str, str]) -> bool:
    return "from" in found and ("subject" in found or "@" in found["from"])


def _is_reply(own: str, subject: str) -> bool:
    """Outlook puts the same headers under a reply and a forward. In doubt, the message is kept."""
    if _FORWARDING_NOTE.search(own) or _FORWARD_SUBJECT.match(subject):
        return False
    return bool(_REPLY_SUBJECT.match(subject)) or len(own.split()) >= _MIN_REPLY_WORDS


_STRIPPERS = {"html": without_html, "quotes": without_quotes}
