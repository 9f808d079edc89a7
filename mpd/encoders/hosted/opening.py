"""Opens the folder of an encoder that takes texts."""

from pathlib import Path

from mpd.encoders.hosted import TextEncoder
from mpd.encoders.hosted.chat import HostedChat
from mpd.encoders.hosted.embeddings import HostedEmbeddings
from mpd.encoders.hosted.function import FunctionEncoder, Precomputed
from mpd.errors import MPDError

_KINDS: list[type[TextEncoder]] = [HostedChat, HostedEmbeddings, FunctionEncoder, Precomputed]


def open_text_encoder(folder: Path, architecture: str) -> TextEncoder:
    """Unlike other encoders it is not shared, as each classifier counts and limits its own calls."""
    for kind in _KINDS:
        if kind.architecture == architecture:
            return kind(folder)
    raise MPDError(f"{folder} holds an encoder of the unknown kind {architecture!r}. Upgrade mpd.")
