"""Removing HTML and the quoted parts of e-mail replies, for a classifier trained with `--strip`."""

import html
import re

from mpd.characters import plain_spacing, stretches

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
_HANDING_ON = re.compile(rf"\b(fyi|fwd?|forwarding|below|{_FORWARDED})\b", re.IGNORECASE)
_FORWARD_SUBJECT = re.compile(r"(fwd?|wg|tr|rv|vb) ?:", re.IGNORECASE)
_REPLY_SUBJECT = re.compile(r"(re|aw|sv|antw) ?:", re.IGNORECASE)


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
    if _HANDING_ON.search(own) or _FORWARD_SUBJECT.match(subject):
        return False
    return bool(_REPLY_SUBJECT.match(subject)) or len(own.split()) >= _MIN_REPLY_WORDS


STRIPPERS = {"html": without_html, "quotes": without_quotes}  # in the order in which they apply
