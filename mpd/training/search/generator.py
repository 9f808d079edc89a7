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

BEAM = 16  # hypotheses kept at each step, each of which costs a decoder pass over all rows
GAP_TOKENS = 6  # on either side of the label word; every prediction pays for a template's length
TEXT_TOKENS = 80  # of each text, which bounds the decoder's keys and values
SINGLE_FORMS, PAIR_FORMS = ("{text}{gaps}", "{gaps} {text}"), ("{text}{gaps} {text2}",)


@dataclass(frozen=True)
class Hypothesis:
    tokens: tuple[int, ...]  # what the decoder has written, from the first sentinel on
    score: float  # the sum over tokens of the mean over rows of the log-probability
    cache: Any = None  # the decoder's own keys and values, up to the token before the last


class TemplateGenerator:
    """Writes templates with a T5 model."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        if not checkpoint.spec.family.encoder_decoder:
            raise MPDError(f"{checkpoint.spec.model} can't write templates. The generator is a T5.")
        self.model, self.tokenizer, self.spec = checkpoint.model, checkpoint.tokenizer, checkpoint.spec
        original = checkpoint.original_tokenizer
        self.sentinels = original.convert_tokens_to_ids([f"<extra_id_{index}>" for index in range(3)])
        # transformers is renaming this argument.
        self.cache_name = (
            "cache" if "cache" in inspect.signature(self.model.forward).parameters else "past_key_values"
        )
        self.pieces = original.convert_ids_to_tokens(range(len(original)))
        # Braces and square brackets could spell a placeholder, and digits are particular to a row.
        plain = [not any(c in "{}[]<>" or c.isdigit() for c in piece) for piece in self.pieces]
        self.allowed = torch.zeros(self.model.config.vocab_size, dtype=torch.bool, device=self.model.device)
        self.allowed[: len(plain)] = torch.tensor(plain)
        self.punctuation = torch.zeros_like(self.allowed)
        self.punctuation[: len(plain)] = torch.tensor(
            [_is_punctuation(piece.lstrip("▁")[:1]) for piece in self.pieces]
        )

    def templates(self, texts: Sequence[Text], words: Sequence[str], form: str, deadline: float) -> list[str]:
        """Templates of this `form`, the likeliest first. `words` has each text's label word."""
        found = []
        for hypothesis in self.beam_search(*self.inputs(texts, words, form), deadline):
            middle = hypothesis.tokens.index(self.sentinels[1])
            before, after = (
                self._decode(hypothesis.tokens[1:middle]),
                self._decode(hypothesis.tokens[middle + 1 : -1]),
            )
            found.append(form.replace("{gaps}", f"{before} {{mask}}{after}").strip())
        return list(dict.fromkeys(found))

    def inputs(self, texts: Sequence[Text], words: Sequence[str], form: str) -> tuple[Tensor, Tensor]:
        """T5's input ids and attention mask."""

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
    def beam_search(self, ids: Tensor, attention_mask: Tensor, deadline: float) -> list[Hypothesis]:
        """Finished hypotheses, the likeliest first. It stops early at the deadline."""
        inputs = {
            "encoder_outputs": self.model.encoder(input_ids=ids, attention_mask=attention_mask),
            "attention_mask": attention_mask,
        }
        start = ids.new_full((len(ids), 1), self.model.config.decoder_start_token_id)
        first_step = self.model(**inputs, decoder_input_ids=start, use_cache=True).past_key_values
        live, finished = (
            [Hypothesis((self.sentinels[0],), 0.0, first_step.self_attention_cache)],
            list[Hypothesis](),
        )
        while live and time.monotonic() < deadline:
            extended = []
            for hypothesis in live:
                # All hypotheses share the keys and values of the rows, which are most of the memory.
                cache = EncoderDecoderCache(copy.deepcopy(hypothesis.cache), first_step.cross_attention_cache)
                last = torch.full_like(start, hypothesis.tokens[-1])
                logits = self.model(
                    **inputs, decoder_input_ids=last, use_cache=True, **{self.cache_name: cache}
                ).logits
                log_probs = (
                    logits[:, -1]
                    .log_softmax(-1)
                    .mean(0)
                    .masked_fill(~self._may_follow(hypothesis.tokens), -torch.inf)
                )
                top = log_probs.topk(BEAM)
                extended += [
                    Hypothesis(
                        (*hypothesis.tokens, token), hypothesis.score + log_prob, cache.self_attention_cache
                    )
                    for log_prob, token in zip(top.values.tolist(), top.indices.tolist(), strict=True)
                    if log_prob > -torch.inf
                ]
            extended = _likeliest(extended)
            finished = _likeliest(
                finished
                + [
                    Hypothesis(one.tokens, one.score)
                    for one in extended
                    if one.tokens[-1] == self.sentinels[2]
                ]
            )
            floor = finished[-1].score if len(finished) == BEAM else -torch.inf
            live = [one for one in extended if one.tokens[-1] != self.sentinels[2] and one.score > floor]
        return finished

    def _may_follow(self, tokens: tuple[int, ...]) -> Tensor:
        """A mask of the tokens that may come next."""
        gap = int(self.sentinels[1] in tokens)
        written = tokens[tokens.index(self.sentinels[gap]) + 1 :]
        allowed = self.allowed & (len(written) < GAP_TOKENS)
        if _is_punctuation(self._decode(written)[-1:]):  # or "!", "! !" and "! ! !" would fill the beam
            allowed &= ~self.punctuation
        allowed[self.sentinels[gap + 1]] = True
        return allowed

    def _decode(self, tokens: Sequence[int]) -> str:
        """The tokens' text, with a space in front unless it starts with punctuation."""
        text = " ".join("".join(self.pieces[token] for token in tokens).replace("▁", " ").split())
        return text if not text or text[0] in ".,;:!?'" else f" {text}"


def _is_punctuation(character: str) -> bool:
    return bool(character) and not character.isalnum()


def _likeliest(hypotheses: list[Hypothesis]) -> list[Hypothesis]:
    return sorted(hypotheses, key=lambda hypothesis: -hypothesis.score)[:BEAM]
