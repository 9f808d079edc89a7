"""A portable graph's inputs, and their tokenizers, which also prepare a text as the library does."""

import json
from dataclasses import dataclass
from typing import Any

from tokenizers import Tokenizer

from mpd.characters import INVISIBLE, SPACES, STRAY_JOINERS
from mpd.errors import MPDError
from mpd.inference.reader import Reader

# These patterns mean the same to Oniguruma, which the tokenizers library uses, and to JavaScript.
_START, _END = r"(?<![\s\S])", r"(?![\s\S])"
_BLANK = r"[\s\u001c-\u001e]"
_LINE_END = rf"(?<!{_BLANK}){_BLANK}*[\n-\r\u001c-\u001e\u0085\u2028\u2029]{_BLANK}*"
_EDGES = rf"{_START}\s+(?=\S)|(?<=\S)\s+{_END}"
# `with_full_stop` looks back past closing characters, such as brackets, quotes and emoji, for a stop.
_CLOSING = r"""(?:["'%*]|[^\p{L}\p{N}\p{Po}\p{Pd}])"""
_STOP = r"""[\p{Po}\p{Pd}](?<!["'%*])"""
_KANA_OR_HAN = r"[\u3041-\u3096\u30a1-\u30fa\u30fc\u3400-\u4dbf\u4e00-\u9fff]"
_MAX_CLOSING = 12
_SAMPLES = "Some words", "é", "1", "(a)"


@dataclass(frozen=True)
class Input:
    """One text as one tokenizer reads it. The caller takes the steps that no tokenizer can."""

    text: int  # 1 for the second text of a pair
    tokenizer: str  # the content of its tokenizer.json
    steps: tuple[str, ...]  # the names of the steps of preparation that are in the tokenizer
    lowercase_capitals: bool  # the caller lowers a text that is mostly capitals
    lowercase_initial: bool  # the caller lowers the first letter of a pair's second text, unless it is a name

    @classmethod
    def of(cls, reader: Reader, text: int, space: bool, pairs: bool, marker: str = "") -> "Input":
        """A `marker` is put after a full stop that the tokenizer adds."""
        tokenizer, preparation, tidy = reader.encoder.tokenizer, reader.preparation, reader.tidy and pairs
        steps: dict[str, list[Any]] = {}
        if preparation.normalise:
            steps["plain_spacing"] = [
                _replace(SPACES.pattern, " "),
                _replace(INVISIBLE.pattern, ""),
                _replace(STRAY_JOINERS.pattern, ""),
                _replace(_LINE_END, " "),
            ]
            steps["nfc"] = [{"type": "NFC"}]
        steps["trim"] = [_replace(_EDGES, "")]
        if preparation.full_stops[text]:
            steps["add_full_stop"] = _full_stop(marker)
        if tidy and text == 0:
            steps["drop_full_stop"] = [_replace(rf"(?<![.!?])[.!?]+{_END}", ""), _replace(_EDGES, "")]
        if space and reads_spaces(tokenizer):
            # Added tokens are normalised too, and ModernBERT's runs of spaces must keep their lengths.
            steps["leading_space"] = [{"type": "Prepend", "prepend": " "}, _replace(rf"{_START} (?=\s)", "")]
        cased = _ids(tokenizer, "Some") != _ids(tokenizer, "some")
        content = _with_steps(reader, [one for step in steps.values() for one in step])
        return cls(text, content, tuple(steps), cased and preparation.normalise, cased and tidy and text == 1)


def reads_spaces(tokenizer: Tokenizer) -> bool:
    """Whether a space before a text changes its tokens, as it does for RoBERTa and not for BERT."""
    return any(_ids(tokenizer, text) != _ids(tokenizer, f" {text}") for text in _SAMPLES)


def _ids(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False).ids


def _replace(pattern: str, content: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}


def _full_stop(marker: str) -> list[dict[str, Any]]:
    """`with_full_stop`. Each lookbehind has a fixed length, which is all that many engines allow."""
    closings = [f"{_CLOSING}{{{count}}}" * (count > 0) for count in range(_MAX_CLOSING)]
    stopped = "".join(f"(?<!{_STOP}{closing})" for closing in closings)
    after_han = "|".join(f"(?<={_KANA_OR_HAN}{closing})" for closing in closings)
    return [
        _replace(f"{_END}(?:{after_han})", f"。{marker}"),
        _replace(rf"{_END}(?<=\S){stopped}", f".{marker}"),
    ]


def _with_steps(reader: Reader, normalizers: list[Any]) -> str:
    """The reader's tokenizer, with these normalizers before its own. It pads a batch, and never truncates."""
    original = reader.encoder.tokenizer
    content = json.loads(original.to_str())
    own = filter(None, [content["normalizer"]])
    content["normalizer"] = {"type": "Sequence", "normalizers": [*normalizers, *own]}
    tokenizer = Tokenizer.from_str(json.dumps(content))
    tokenizer.enable_padding(pad_token=original.id_to_token(0))
    # A tokenizer normalises its added words too, and would then find one only before a full stop.
    for token, added in original.get_added_tokens_decoder().items():
        sample = f"a {added.content} a"
        if (
            added.content.isalnum()
            and token in _ids(original, sample)
            and token not in _ids(tokenizer, sample)
        ):
            raise MPDError(
                f"The tokenizer of {reader.encoder.spec.model} has added words, such as {added.content!r}, "
                "which a portable tokenizer would not find."
            )
    return tokenizer.to_str()
