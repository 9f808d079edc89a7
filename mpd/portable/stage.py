"""One stage as one graph, from its texts' tokens to its answers. It follows `Stage.score_outputs`."""

from collections.abc import Sequence
from functools import reduce
from typing import cast

from mpd.encoders.stored import StoredEncoder
from mpd.export.head import fused_scores, head_probabilities, lexical_scores
from mpd.inference.lexical import BIGRAM_BUCKETS, BIGRAM_FACTOR, FIRST_BIGRAM
from mpd.inference.reader import Reader
from mpd.inference.scores import Limits, flat_probability
from mpd.inference.stage import Stage
from mpd.portable import decisions, novelty
from mpd.portable.decisions import BOOL
from mpd.portable.inputs import Input
from mpd.portable.operators import StandardGraph
from mpd.portable.prompts import Tokens, build_prompts
from mpd.portable.readability import unreadable
from mpd.portable.wiring import Wiring


def stage_graph(stage: Stage, limits: Limits) -> tuple[StandardGraph, list[Input]]:
    """The graph, and its inputs in the order of `input_names`."""
    g, head, first = StandardGraph(), stage.head, stage.embedder.first
    inputs, classes = Wiring(g, stage.embedder), len(head.space.classes)
    prompts, features, cut = _encode(g, stage.embedder.readers, inputs)

    fused, percentiles = fused_scores(g, head, features), None
    if stage.lexical:
        whole = inputs.tokens(first, 0, first.layouts[0].spaces[0])
        fused, cut = (
            g("Add", fused, lexical_scores(g, stage.lexical, _ngrams(g, whole))),
            g("And", cut, False),
        )
    learned = stage.learned_scripts.tolist()
    by_reader = [
        _any(g, [unreadable(g, reader.encoder, tokens, learned) for tokens, _ in inputs.texts(reader)])
        for reader in stage.embedder.readers
    ]
    strange = unread = reduce(lambda a, b: g("And", a, b), by_reader)
    if stage.novelty and stage.novelty.rarity:
        excess = novelty.excess_rarity(g, stage.novelty.rarity, prompts)
        strange = g("Or", unread, g("Greater", excess, 0.0))
        if first.encoder.spec.static:
            fused = novelty.dampened(g, fused, excess)
    probabilities = head_probabilities(g, head, fused)
    if stage.novelty:
        profile = stage.novelty.profile
        distance = novelty.distances(g, profile, features)
        if len(profile.word_cosines):
            distance = novelty.with_wording(
                g, profile, distance, first.encoder.tokenizer, inputs.texts(first)
            )
        percentiles = g("Where", unread, 1.0, novelty.percentiles(g, profile, distance))
        if stage.discounts_novel:
            probabilities = novelty.discounted(g, profile, distance, probabilities, head.space)
    probabilities = g("Where", g("Unsqueeze", unread, [1]), flat_probability(head.space), probabilities)

    g.output("probabilities", probabilities, ["texts", classes])
    unanswered = unread
    if stage.min_margin is not None:
        margins = g("Where", strange, -1.0, decisions.margin(g, head.space, probabilities))
        unsure = g("Less", margins, float(stage.min_margin))
        g.output("unsure", unsure, ["texts"], BOOL)
        unanswered = g("Or", unread, unsure)  # so that a caller who runs one stage keeps the promise
    decisions.add_answers(g, head.space, limits, probabilities, percentiles, unanswered)
    g.output("cut", cut, ["texts"], BOOL)
    if percentiles:
        g.output("novelty", percentiles, ["texts"])
    return g, list(inputs.declared)


def _encode(
    g: StandardGraph, readers: Sequence[Reader], inputs: Wiring
) -> tuple[dict[str, str], dict[str, str], str]:
    """The first pass's prompts, the features of all the passes side by side, and which texts were cut."""
    passes = []
    for reader in readers:
        for layout in reader.layouts:
            slots = [inputs.tokens(reader, *slot) for slot in zip(layout.texts, layout.spaces, strict=True)]
            prompts, cut = build_prompts(g, layout, slots, reader.max_length)
            passes.append((prompts, g.encode(cast(StoredEncoder, reader.encoder), prompts), cut))
    every_prompts, outputs, cuts = zip(*passes, strict=True)
    names = dict.fromkeys(name for output in outputs for name in output)
    features = {name: g("Concat", *(one[name] for one in outputs if name in one), axis=1) for name in names}
    return every_prompts[0], features, _any(g, cuts)


def _ngrams(g: StandardGraph, tokens: Tokens) -> str:
    """The keys of `mpd.inference.lexical.ngrams`, with repeats, and with -1 for padding."""
    unigrams = g("Where", tokens.present, tokens.ids, -1)
    first, second = g("Slice", unigrams, [0], [-1], [1]), g("Slice", unigrams, [1], [2**31], [1])
    hashes = g("Mod", g("Add", g("Mul", first, BIGRAM_FACTOR), second), BIGRAM_BUCKETS)
    bigrams = g("Where", g("Less", g("Min", first, second), 0), -1, g("Add", hashes, FIRST_BIGRAM))
    return g("Concat", unigrams, bigrams, axis=1)


def _any(g: StandardGraph, masks: Sequence[str]) -> str:
    return reduce(lambda a, b: g("Or", a, b), masks)
