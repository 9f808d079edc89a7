"""What a hosted embedder would send for some texts, for callers that must know before it is sent."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

import numpy as np

from mpd.encoders import Encoder
from mpd.encoders.hosted import TextEncoder, texts_of
from mpd.inference.embedder import Embedder
from mpd.texts import Text

if TYPE_CHECKING:  # it imports httpx, which is slow
    from mpd.encoders.hosted.paid import HostedEncoder

LLM = "llm"  # the recipe of a stage that asks a chat model
NO_ANSWER = "The LLM refused this text, or answered with none of the classes."


def as_hosted(encoder: Encoder) -> "HostedEncoder | None":
    return cast("HostedEncoder", encoder) if isinstance(encoder, TextEncoder) and encoder.url else None


def sent(embedder: Embedder, texts: Sequence[Text]) -> list[Text]:
    """The texts as the encoder gets them: prepared, truncated and split into windows."""
    return [text for _, block in embedder.in_blocks(texts, None) for text in texts_of(block.prompts[0])]


def answered(embedder: Embedder, texts: Sequence[Text]) -> np.ndarray:
    """`[N]`: whether the cache has all of each text's windows."""
    hosted, found = as_hosted(embedder.first.encoder), np.ones(len(texts), bool)
    if hosted:
        for rows, block in embedder.in_blocks(texts, None):
            found[rows] = np.append(hosted.answered(texts_of(block.prompts[0])), True)[block.rows].all(axis=1)
    return found
