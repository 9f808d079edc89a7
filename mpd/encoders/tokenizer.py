"""Converts transformers' tokenizer to the plain one that is stored in an encoder folder."""

import json
from typing import Any

from tokenizers import Tokenizer

from mpd.errors import MPDError
from mpd.prompts.layout import SpecialTokens

_FEWEST_TOKENS = 10  # besides special ones; if the files are missing, transformers invents one or two


def check_tokenizer(name: str, original: Any) -> None:
    if not hasattr(original, "backend_tokenizer"):
        raise MPDError(
            f"{name} has a slow tokenizer, {type(original).__name__}, which only transformers can run. "
            "Choose a model that has a tokenizer.json."
        )
    if len(original) - len(original.all_special_ids) < _FEWEST_TOKENS:
        raise MPDError(
            f"{name} has no tokenizer. Save one beside the model: tokenizer.save_pretrained(FOLDER)"
        )


def special_tokens(original: Any, t5: bool) -> SpecialTokens:
    original.backend_tokenizer.no_padding()  # sentence models' tokenizers are saved with padding on
    framed = original.backend_tokenizer.encode("a")
    inside = [index for index, added in enumerate(framed.special_tokens_mask) if not added]
    return SpecialTokens(
        start=framed.ids[: inside[0]],
        end=framed.ids[inside[-1] + 1 :],
        mask=original.convert_tokens_to_ids("<extra_id_0>") if t5 else original.mask_token_id,
        unknown=original.unk_token_id,
    )


def plain_tokenizer(original: Any, lower_case: bool) -> Tokenizer:
    """The same tokenizer with no special tokens, so that `<mask>` in a user's text is ordinary characters."""
    content = json.loads(original.backend_tokenizer.to_str())
    special = {token["id"] for token in content["added_tokens"] if token["special"]}
    content.update(post_processor=None, truncation=None, padding=None)
    if lower_case:
        steps = [{"type": "Lowercase"}, *filter(None, [content["normalizer"]])]
        content["normalizer"] = {"type": "Sequence", "normalizers": steps}
    if content["model"]["type"] == "Unigram":  # Unigram would still match them in its vocabulary
        for index, piece in enumerate(content["model"]["vocab"]):
            if index in special:
                piece[0] = f" unused {index}"
    # Added tokens are numbered in order, so the special ones stay, under names that no text contains.
    known = content["model"]["vocab"]
    content["added_tokens"] = [
        {**token, "content": f"\0unused {token['id']}\0"} if token["special"] else token
        for token in content["added_tokens"]
        if not (token["special"] and token["id"] < len(known))
    ]
    return Tokenizer.from_str(json.dumps(content))
