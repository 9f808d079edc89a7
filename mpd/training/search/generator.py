"""Template search: T5 fills the gaps on both sides of the label word, in one beam over all rows."""

import copy
import inspect
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import EncoderDecoderCache

from mpd.encoders.checkpoint import Checkpoint
from mpd.errors import MPDError
from mpd.prompts.tokens import CHARACTERS_PER_TOKEN
from mpd.texts import Text

BEAM = 16  # guesses kept at each step, each of which costs a decoder pass over all rows
GAP_TOKENS = 6  # on either side of the label word; every prediction pays for a template's length
TEXT_TOKENS = 80  # of each text, which bounds the decoder's keys and values
SINGLE_FORMS, PAIR_FORMS = ("{text}{gaps}", "{gaps} {text}"), ("{text}{gaps} {text2}",)


@dataclass(frozen=True)
class Guess:
    tokens: tuple[int, ...]  # what the decoder has written, from the first sentinel on
    score: float  # the sum over tokens of the mean over rows of the log-probability
    cache: Any = None  # the decoder's own keys and values, up to the token before the last


class Generator:
    def __init__(self, checkpoint: Checkpoint) -> None:
        if checkpoint.spec.architecture != "t5":
            raise MPDError(f"{checkpoint.spec.model} can't write templates. The generator is a T5.")
        self.model, self.tokenizer, self.spec = checkpoint.model, checkpoint.tokenizer, checkpoint.spec
        original = checkpoint.original_tokenizer
        self.sentinels = original.convert_tokens_to_ids([f"<extra_id_{index}>" for index in range(3)])
        # transformers is renaming this argument.
        self.cache_name = (
            "cache" if "cache" in inspect.signature(self.model.forward).parameters else "past_key_values"
        )
        self.spellings = original.convert_ids_to_tokens(range(len(original)))
        # Braces and square brackets could spell a placeholder, and digits are particular to a row.
        plain = [not any(c in "{}[]<>" or c.isdigit() for c in spelling) for spelling in self.spellings]
        self.allowed = torch.zeros(self.model.config.vocab_size, dtype=torch.bool, device=self.model.device)
        self.allowed[: len(plain)] = torch.tensor(plain)
        self.marks = torch.zeros_like(self.allowed)
        self.marks[: len(plain)] = torch.tensor([_is_mark(piece.lstrip("▁")[:1]) for piece in self.spellings])

    def templates(self, texts: Sequence[Text], words: Sequence[str], form: str, deadline: float) -> list[str]:
        """The likeliest first. `words` has each text's label word, and `form` says where it stands."""
        found = []
        for guess in self.beam_search(*self.inputs(texts, words, form), deadline):
            middle = guess.tokens.index(self.sentinels[1])
            before, after = self._spell(guess.tokens[1:middle]), self._spell(guess.tokens[middle + 1 : -1])
            found.append(form.replace("{gaps}", f"{before} {{mask}}{after}").strip())
        return list(dict.fromkeys(found))

    def inputs(self, texts: Sequence[Text], words: Sequence[str], form: str) -> tuple[Tensor, Tensor]:
        """Token ids, and which of them are not padding."""

        def ids(text: str) -> list[int]:
            return self.tokenizer.encode(
                text[: CHARACTERS_PER_TOKEN * TEXT_TOKENS], add_special_tokens=False
            ).ids[:TEXT_TOKENS]

        rows = []
        for text, word in zip(texts, words, strict=True):
            before, after = (
                text if isinstance(text, tuple) else (text, "") if form.startswith("{text}") else ("", text)
            )
            gaps = [self.sentinels[0], *ids(word), self.sentinels[1]]
            rows.append(torch.tensor([*ids(before), *gaps, *ids(after), *self.spec.special.end]))
        padded = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1).to(
            self.model.device
        )
        return padded.clamp(min=0), padded >= 0

    @torch.inference_mode()
    def beam_search(self, ids: Tensor, present: Tensor, deadline: float) -> list[Guess]:
        """Finished guesses, the likeliest first. At the deadline it gives those that it has."""
        inputs = {
            "encoder_outputs": self.model.encoder(input_ids=ids, attention_mask=present),
            "attention_mask": present,
        }
        start = ids.new_full((len(ids), 1), self.model.config.decoder_start_token_id)
        opening = self.model(**inputs, decoder_input_ids=start, use_cache=True).past_key_values
        live, finished = [Guess((self.sentinels[0],), 0.0, opening.self_attention_cache)], list[Guess]()
        while live and time.monotonic() < deadline:
            longer = []
            for guess in live:
                # All guesses share the keys and values of the rows, which are most of the memory.
                cache = EncoderDecoderCache(copy.deepcopy(guess.cache), opening.cross_attention_cache)
                last = torch.full_like(start, guess.tokens[-1])
                logits = self.model(
                    **inputs, decoder_input_ids=last, use_cache=True, **{self.cache_name: cache}
                ).logits
                chances = (
                    logits[:, -1]
                    .log_softmax(-1)
                    .mean(0)
                    .masked_fill(~self._may_follow(guess.tokens), -torch.inf)
                )
                top = chances.topk(BEAM)
                longer += [
                    Guess((*guess.tokens, token), guess.score + chance, cache.self_attention_cache)
                    for chance, token in zip(top.values.tolist(), top.indices.tolist(), strict=True)
                    if chance > -torch.inf
                ]
            longer = _likeliest(longer)
            finished = _likeliest(
                finished + [Guess(g.tokens, g.score) for g in longer if g.tokens[-1] == self.sentinels[2]]
            )
            floor = finished[-1].score if len(finished) == BEAM else -torch.inf
            live = [g for g in longer if g.tokens[-1] != self.sentinels[2] and g.score > floor]
        return finished

    def _may_follow(self, tokens: tuple[int, ...]) -> Tensor:
        gap = int(self.sentinels[1] in tokens)
        written = tokens[tokens.index(self.sentinels[gap]) + 1 :]
        allowed = self.allowed & (len(written) < GAP_TOKENS)
        if _is_mark(self._spell(written)[-1:]):  # or "!", "! !" and "! ! !" would fill the beam
            allowed &= ~self.marks
        allowed[self.sentinels[gap + 1]] = True
        return allowed

    def _spell(self, tokens: Sequence[int]) -> str:
        """With a space in front, unless it starts with punctuation."""
        text = " ".join("".join(self.spellings[token] for token in tokens).replace("▁", " ").split())
        return text if not text or text[0] in ".,;:!?'" else f" {text}"


def _is_mark(character: str) -> bool:
    return bool(character) and not character.isalnum()


def _likeliest(guesses: list[Guess]) -> list[Guess]:
    return sorted(guesses, key=lambda guess: -guess.score)[:BEAM]
