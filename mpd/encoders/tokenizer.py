"""A model's tokenizer: read from its files, and split into a plain tokenizer and its special tokens."""

import json
from dataclasses import dataclass
from typing import Any

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from mpd.encoders.source import ModelSource
from mpd.prompts.layout import SpecialTokens

SENTINEL = "<extra_id_0>"  # T5's mask
_BERT_CLASSES = "BertTokenizer", "DistilBertTokenizer"
_BERT_TOKENS = {"cls": "[CLS]", "sep": "[SEP]", "pad": "[PAD]", "unk": "[UNK]", "mask": "[MASK]"}
_BERT_OPTIONS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


@dataclass(frozen=True)
class FullTokenizer:
    """A tokenizer as it is published: it frames a text with special tokens, and finds them in the text."""

    backend: Tokenizer
    mask: int | None
    unknown: int | None

    def special_tokens(self) -> SpecialTokens:
        self.backend.no_padding()  # sentence models' tokenizers are saved with padding on
        framed = self.backend.encode("a")
        inside = [index for index, added in enumerate(framed.special_tokens_mask) if not added]
        return SpecialTokens(framed.ids[: inside[0]], framed.ids[inside[-1] + 1 :], self.mask, self.unknown)

    def plain(self, lower_case: bool) -> Tokenizer:
        """The same with no special tokens, so that `<mask>` in a user's text is ordinary characters."""
        content = json.loads(self.backend.to_str())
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


def read_tokenizer(source: ModelSource, model_type: str) -> FullTokenizer | None:
    """Read tokenizer.json, or BERT's vocab.txt. Returns None if only transformers can put it together."""
    settings = source.read_json("tokenizer_config.json", optional=True) or {}
    if path := source.file("tokenizer.json", optional=True):
        backend = Tokenizer.from_file(str(path))
    elif _is_bert(settings, model_type) and (path := source.file("vocab.txt", optional=True)):
        if source.read_json("added_tokens.json", optional=True):
            return None
        backend = _word_pieces(str(path), settings)
    else:
        return None
    if not backend.num_special_tokens_to_add(False):
        return None
    # Where the two files disagree, transformers goes by the settings.
    if isinstance(backend.normalizer, normalizers.BertNormalizer) and _is_bert(settings, model_type):
        for key in _BERT_OPTIONS.keys() & settings.keys():
            setattr(backend.normalizer, _BERT_OPTIONS[key], settings[key])
    if isinstance(backend.pre_tokenizer, pre_tokenizers.ByteLevel) and "add_prefix_space" in settings:
        backend.pre_tokenizer.add_prefix_space = bool(settings["add_prefix_space"])

    def find(role: str) -> int | None:
        names = filter(None, [_named(settings, role), f"<{role}>", _BERT_TOKENS[role]])
        return next((found for found in map(backend.token_to_id, names) if found is not None), None)

    mask = backend.token_to_id(SENTINEL) if model_type == "t5" else find("mask")
    return FullTokenizer(backend, mask, find("unk"))


def _is_bert(settings: dict[str, Any], model_type: str) -> bool:
    if name := settings.get("tokenizer_class"):
        return name.removesuffix("Fast") in _BERT_CLASSES
    return model_type in ("bert", "distilbert")


def _named(settings: dict[str, Any], role: str) -> str | None:
    token = settings.get(f"{role}_token")
    return token["content"] if isinstance(token, dict) else token


def _word_pieces(vocabulary: str, settings: dict[str, Any]) -> Tokenizer:
    names = {role: _named(settings, role) or usual for role, usual in _BERT_TOKENS.items()}
    backend = Tokenizer(models.WordPiece.from_file(vocabulary, unk_token=names["unk"]))
    backend.normalizer = normalizers.BertNormalizer(lowercase=True)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    end, start = ((names[role], backend.get_vocab()[names[role]]) for role in ("sep", "cls"))
    backend.post_processor = processors.BertProcessing(end, start)
    backend.add_special_tokens(list(names.values()))
    return backend
