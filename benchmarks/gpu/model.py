"""A random RoBERTa with a tokenizer, a head and texts, all made on the spot. Speed needs no real weights."""

import string

import numpy as np
import torch
from tokenizers import ByteLevelBPETokenizer, Tokenizer
from tokenizers.processors import RobertaProcessing
from transformers import PreTrainedTokenizerFast, RobertaConfig, RobertaForMaskedLM

from mpd.encoders.checkpoint import Checkpoint, describe
from mpd.head import Head, LabelWords, Transport
from mpd.tasks.label_space import LabelSpace
from mpd.tasks.task import load_task

TEMPLATES = load_task("sst2").templates
_SPECIAL = {"bos": "<s>", "pad": "<pad>", "eos": "</s>", "unk": "<unk>", "mask": "<mask>"}
_WORDS = [
    "".join(letters[: 2 + index % 7])
    for index, letters in enumerate(np.random.default_rng(0).choice(list(string.ascii_lowercase), (2000, 8)))
]


def make_texts(count: int, mean_tokens: int, seed: int = 0) -> list[str]:
    """Made-up words, a token each. Lengths spread as real ones do, with a deviation of half the mean."""
    rng = np.random.default_rng(seed)
    lengths = rng.gamma(4, mean_tokens / 4, count).round().clip(1, 490).astype(int)
    return [" ".join(_WORDS[i] for i in rng.integers(len(_WORDS), size=length)) for length in lengths]


def make_tokenizer() -> PreTrainedTokenizerFast:
    """Byte-level BPE like RoBERTa's, so that tokenising costs about as much."""
    trained = ByteLevelBPETokenizer(add_prefix_space=True)
    corpus = [*_WORDS, *TEMPLATES]
    trained.train_from_iterator(corpus, 20_000, 1, False, special_tokens=list(_SPECIAL.values()))
    tokenizer = Tokenizer.from_str(trained.to_str())
    tokenizer.post_processor = RobertaProcessing(("</s>", 2), ("<s>", 0))
    special = {f"{role}_token": token for role, token in _SPECIAL.items()}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special)


def make_checkpoint(tokenizer: PreTrainedTokenizerFast, width: int, depth: int, device: str) -> Checkpoint:
    config = RobertaConfig(
        vocab_size=50265,
        hidden_size=width,
        num_hidden_layers=depth,
        num_attention_heads=max(2, width // 64),
        intermediate_size=4 * width,
        max_position_embeddings=514,
        type_vocab_size=1,
        layer_norm_eps=1e-5,
    )
    torch.manual_seed(0)
    with torch.device(device), torch.no_grad():
        model = RobertaForMaskedLM(config).eval()
        # A fresh model attends evenly, with zero biases and unit gains, which would hide mistakes in them.
        for name, values in model.named_parameters():
            if values.ndim == 1:
                values += 0.02 * torch.randn_like(values)
            elif "query" in name or "key" in name:
                values.normal_(0, 1.4 * width**-0.5)
    return describe(model, tokenizer, "random-roberta", "seed-0", None)


def make_head(width: int, classes: int) -> Head:
    """The default head's shape: 128 dimensions, three prototypes and one label word a class."""
    rng, templates = np.random.default_rng(0), len(TEMPLATES)

    def draw(*shape: int) -> np.ndarray:
        return rng.normal(0, width**-0.5, shape).astype(np.float32)

    transport = Transport(draw(classes, 3, 128), draw(templates, 128), draw(1, width, 128))
    words = LabelWords(
        draw(templates, classes, width), draw(templates, classes), np.arange(classes), _WORDS[:classes]
    )
    return Head(LabelSpace(list(range(classes))), transport, draw(classes), words, 1 / 16)
