"""The placeholders of a template, such as `{text} It was {mask}.`"""

import re

MASK = "{mask}"

_SLOT = re.compile(r"\{(text2?)\}")


def sentence_template(pairs: bool) -> str:
    """The template for a sentence model, which has no mask."""
    return "{text} {text2}" if pairs else "{text}"


def split_template(template: str) -> tuple[list[str], tuple[int, ...]]:
    """Split a template into its literal parts, and the index (0 or 1) of the text between each two."""
    parts = _SLOT.split(template)
    return parts[::2], tuple(int(slot == "text2") for slot in parts[1::2])
