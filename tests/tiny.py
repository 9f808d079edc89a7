"""Random models of every architecture, with their kinds of tokenizer, and rows that they can learn."""

import json
import random
import string
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

TOPICS = {
    "food": ["bread", "soup", "cheese", "apple", "rice", "pepper"],
    "sport": ["goal", "match", "runner", "tennis", "coach", "league"],
    "weather": ["rain", "cloud", "storm", "frost", "wind", "sunny"],
}
GERMAN = {
    "food": ["brot", "suppe", "käse", "apfel", "reis", "pfeffer"],
    "sport": ["tor", "spiel", "läufer", "mannschaft", "schiedsrichter", "und"],
    "weather": ["regen", "wolke", "sturm", "gewitter", "schnee", "sonnig"],
}
FACES = "😁😄😃😒😞😖"
WORDS = (
    "It was The topic is about Topic Category All in it A review great bad terrible very happy angry Yes No"
)
ARCHITECTURES = ["roberta", "bert", "xlm-roberta", "camembert", "distilbert", "mpnet", "modernbert", "t5"]
_BRACKETED = "bert", "distilbert", "modernbert"  # their special tokens are written as [CLS]


def examples(count=8, seed=0, topics=TOPICS):
    """`count` texts of each topic, and their labels."""
    rng = random.Random(seed)
    labels = [label for _ in range(count) for label in topics]
    return [" ".join(rng.choices(topics[label], k=rng.randint(5, 9))) for label in labels], labels


def pair_examples(count=8, seed=0):
    (first, a), (second, _) = examples(count, seed), examples(count, seed + 1)
    second = [text if index % 2 else second[index - 1] for index, text in enumerate(second)]
    return list(zip(first, second, strict=True)), [
        "same" if index % 2 else "different" for index in range(len(a))
    ]


def write_rows(path, texts, labels):
    columns = [{"text": t} if isinstance(t, str) else {"text": t[0], "text2": t[1]} for t in texts]
    rows = [{**row, "label": label} for row, label in zip(columns, labels, strict=True)]
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_model(kind, folder, width=64, depth=3, more_words=()):
    """Save a model of an architecture in `folder`. "sentence" is a BERT with no LM head."""
    tokenizer = _tokenizer("bert" if kind == "sentence" else kind, more_words)
    ids = {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
    shape = {"hidden_size": width, "num_hidden_layers": depth, "num_attention_heads": 4, **ids}
    common = {
        **shape,
        "intermediate_size": 2 * width,
        "max_position_embeddings": 514,
        "initializer_range": 0.08,
    }
    unused = dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 0)
    settings = {
        "distilbert": {**shape, "hidden_dim": 2 * width, "initializer_range": 0.08},
        "modernbert": {**common, **unused, "local_attention": 16},
        "t5": {**shape, "num_layers": depth, "d_ff": 2 * width, "d_kv": 8, "decoder_start_token_id": 1},
    }.get(kind, common)
    config = transformers.AutoConfig.for_model("bert" if kind == "sentence" else kind, **settings)
    auto = {"sentence": transformers.AutoModel, "t5": transformers.AutoModelForSeq2SeqLM}
    _random_model(auto.get(kind, transformers.AutoModelForMaskedLM), config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if kind == "sentence":
        (folder / "1_Pooling").mkdir()
        (folder / "1_Pooling" / "config.json").write_text(json.dumps({"pooling_mode_mean_tokens": True}))
    return folder


def write_other_model(model_type, auto, folder, frame=True, **settings):
    """Save a model that has no hand-written graph. Without `frame`, its tokenizer adds no special tokens."""
    tokenizer = _tokenizer("roberta")
    if not frame:
        tokenizer.backend_tokenizer.post_processor = processors.ByteLevel()
    shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
    ids = {"vocab_size": len(tokenizer), "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
    usual = {**shape, **ids, "max_position_embeddings": 300, "initializer_range": 0.1}
    config = transformers.AutoConfig.for_model(model_type, **usual | settings)
    _random_model(auto, config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def _random_model(auto, config):
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = auto.from_config(config)
        for parameter in model.parameters():
            if parameter.ndim == 1:  # biases start at 0 and gains at 1, which would hide a fault in either
                parameter += 0.05 * torch.randn_like(parameter)
    return model


def write_default_models(root):
    """Fill a folder for MPD_MODELS. Only the multilingual models know `GERMAN` and `FACES`."""
    german = [*(word for topic in GERMAN.values() for word in topic), *FACES]
    for name, kind, more_words in (
        ("roberta-large", "roberta", ()),
        ("distilroberta-base", "roberta", ()),
        ("all-mpnet-base-v2", "sentence", ()),
        ("all-MiniLM-L6-v2", "sentence", ()),
        ("xlm-roberta-base", "xlm-roberta", german),
        ("paraphrase-multilingual-MiniLM-L12-v2", "sentence", german),
    ):
        write_model(kind, root / name, more_words=more_words)
    return root


def _tokenizer(kind, more_words=()):
    words = [*more_words, *WORDS.split(), *TOPICS, *(word for topic in TOPICS.values() for word in topic)]
    letters = list(string.ascii_letters + string.digits + string.punctuation + "猫犬")
    names = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]"] if kind in _BRACKETED else None
    names = names or ["<s>", "<pad>", "</s>", "<unk>", "<extra_id_0>" if kind == "t5" else "<mask>"]
    start, pad, end, unknown, mask = names
    if kind in ("roberta", "modernbert"):
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(special_tokens=names, initial_alphabet=alphabet, show_progress=False)
        tokenizer.train_from_iterator([" " + word for word in words], trainer)
    elif kind in ("xlm-roberta", "camembert", "t5"):
        pieces = [*names, *dict.fromkeys("▁" + word for word in words), "▁", *letters]
        tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=3))
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    else:
        pieces = dict.fromkeys([*names, *words, *letters, *("##" + letter for letter in letters)])
        tokenizer = Tokenizer(models.WordPiece({p: i for i, p in enumerate(pieces)}, unk_token=unknown))
        tokenizer.normalizer = normalizers.BertNormalizer(lowercase=False)
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    frame = f"$A {end}" if kind == "t5" else f"{start} $A {end}"
    tokenizer.post_processor = processors.TemplateProcessing(
        frame, f"{frame} $B {end}", [(start, 0), (end, 2)]
    )
    mask = transformers.AddedToken(mask, lstrip=True, special=True)
    tokenizer.add_special_tokens([mask, *["<extra_id_1>", "<extra_id_2>"] * (kind == "t5")])
    if kind == "bert":  # as sentence models are saved
        tokenizer.enable_padding(pad_id=1, pad_token=pad, length=128)
    special = {
        "bos_token": start,
        "pad_token": pad,
        "eos_token": end,
        "unk_token": unknown,
        "mask_token": mask,
    }
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special)
