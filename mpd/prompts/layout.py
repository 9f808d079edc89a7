"""Templates as tokens and positions: one layout for each pass through the model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from tokenizers import Tokenizer

from mpd.errors import MPDError
from mpd.prompts import MASK, TEXT, split_template

MIN_ROOM = 8  # tokens that a template must leave for the text


@dataclass(frozen=True)
class SpecialTokens:
    start: Sequence[int]
    end: Sequence[int]
    mask: int | None
    unknown: int | None


@dataclass(frozen=True)
class Layout:
    """The tokens that one pass adds to every text. Positions count as if the texts were empty."""

    templates: Sequence[int]  # which of the task's templates this pass reads
    texts: Sequence[int]  # for each slot, its text: 0, 1 for a pair's second, and then the demonstrations'
    spaces: Sequence[bool]  # for each slot, whether a space comes before it
    starts: Sequence[int]  # for each slot, its position
    ids: Sequence[int]  # for each token of the templates, in the order of their gaps
    gaps: Sequence[int]  # for each token, the number of slots before it
    positions: Sequence[int]
    owners: Sequence[int]
    masks: Sequence[int]  # for each template, which token is its mask

    @property
    def span(self) -> int:
        """The number of positions that the templates take up."""
        return max(self.positions) + 1


def build_layouts(
    templates: Sequence[str], tokenizer: Tokenizer, special: SpecialTokens, shared: bool, max_length: int
) -> list[Layout]:
    """A pass for each template, or, if `shared`, for each set of templates with the same order of texts."""
    groups: dict[object, list[int]] = {}
    for index, template in enumerate(templates):
        groups.setdefault(split_template(template)[1] if shared else index, []).append(index)
    layouts = [_one_pass(templates, members, tokenizer, special) for members in groups.values()]
    for layout in layouts:
        if layout.span + MIN_ROOM > max_length:
            raise MPDError(
                f"The templates take {layout.span} of {max_length} tokens, which leaves no room for the "
                "text. Shorten them, or raise --max-length."
            )
    return layouts


def with_examples(
    layout: Layout, filled: Sequence[str], width: int, tokenizer: Tokenizer, special: SpecialTokens
) -> Layout:
    """The layout, followed by templates with no mask. Each has `width` texts of its own."""
    for index, template in enumerate(filled, 1):
        part, shift = _one_pass([template], [0], tokenizer, replace(special, start=())), layout.span
        layout = replace(
            layout,
            texts=[*layout.texts, *(index * width + text for text in part.texts)],
            spaces=[*layout.spaces, *part.spaces],
            starts=[*layout.starts, *(shift + start for start in part.starts)],
            ids=[*layout.ids, *part.ids],
            gaps=[*layout.gaps, *(len(layout.texts) + gap for gap in part.gaps)],
            positions=[*layout.positions, *(shift + position for position in part.positions)],
            owners=[*layout.owners, *part.owners],
        )
    return layout


def _one_pass(
    templates: Sequence[str], members: list[int], tokenizer: Tokenizer, special: SpecialTokens
) -> Layout:
    stretches = [split_template(templates[index])[0] for index in members]
    slots = split_template(templates[members[0]])[1]
    gaps = [
        [_tokens(parts[gap], gap, gap < len(slots), tokenizer, special) for parts in stretches]
        for gap in range(len(slots) + 1)
    ]
    edges = list(accumulate((max(map(len, gap)) for gap in gaps), initial=len(special.start)))

    # A token that every template has in the same place is computed once, as a part of the text.
    tokens = [(0, position, TEXT, token) for position, token in enumerate(special.start)]
    for gap, variants in enumerate(gaps):
        placed = [
            dict(enumerate(ids, edges[1] - len(ids) if gap == 0 else edges[gap]))  # prefixes meet the text
            for ids in variants
        ]
        for position in range(edges[gap], edges[gap + 1]):
            here = [ids.get(position) for ids in placed]
            if len(set(here)) == 1 and here[0] not in (None, special.mask):
                here, first_owner = here[:1], TEXT
            else:
                first_owner = 1
            tokens += [(gap, position, o, t) for o, t in enumerate(here, first_owner) if t is not None]
    tokens += [(len(slots), position, TEXT, token) for position, token in enumerate(special.end, edges[-1])]

    token_gaps, positions, owners, ids = zip(*tokens, strict=True)
    masks = sorted((owners[index], index) for index, token in enumerate(ids) if token == special.mask)
    return Layout(
        templates=members,
        texts=list(slots),
        spaces=[any(parts[slot][-1:].isspace() for parts in stretches) for slot in range(len(slots))],
        starts=edges[1:-1],
        ids=list(ids),
        gaps=list(token_gaps),
        positions=list(positions),
        owners=list(owners),
        masks=[index for _, index in masks],
    )


def _tokens(
    stretch: str, gap: int, text_follows: bool, tokenizer: Tokenizer, special: SpecialTokens
) -> list[int]:
    """A space before a text or the mask belongs to that text or to the label word, so it is dropped."""
    before, mask, after = (stretch.rstrip() if text_follows else stretch).partition(MASK)
    ids = (_continuation if gap else _ids)(before.rstrip(), tokenizer)
    if mask:
        assert special.mask is not None
        ids += [special.mask, *_continuation(after, tokenizer)]
    return ids


def _ids(text: str, tokenizer: Tokenizer) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False).ids


def _continuation(text: str, tokenizer: Tokenizer) -> list[int]:
    """Tokens as they stand after a word. SentencePiece would give a lone "?" a space of its own."""
    anchor, joined = _ids("a", tokenizer), _ids("a" + text, tokenizer)
    if not text[:1].isalnum() and joined[: len(anchor)] == anchor:
        return joined[len(anchor) :]
    return _ids(text, tokenizer)
