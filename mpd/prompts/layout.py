"""Tokenises templates into layouts, one for each forward pass through the model.

A slot is the place of a text in a template, and a gap is the template's own text around or between slots:
`Topic: {text} It was {mask}.` has one slot and two gaps.
"""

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
    """The template tokens of one forward pass. Positions are counted as if the texts were empty.

    A classifier folder stores these fields by name.
    """

    templates: Sequence[int]  # which of the task's templates this pass reads
    texts: Sequence[int]  # for each slot, which text fills it: 0, then a pair's second, then demonstrations
    spaces: Sequence[bool]  # for each slot, whether a space comes before it
    starts: Sequence[int]  # for each slot, its position
    ids: Sequence[int]  # for each template token, its id
    gaps: Sequence[int]  # for each token, its gap, which is the number of slots before it
    positions: Sequence[int]  # for each token, its position id
    owners: Sequence[int]  # for each token, as in `Prompts.owners`
    masks: Sequence[int]  # for each template, the index of its mask token

    @property
    def span(self) -> int:
        """The number of positions that the templates take up."""
        return max(self.positions, default=-1) + 1


def build_layouts(
    templates: Sequence[str], tokenizer: Tokenizer, special: SpecialTokens, shared: bool, max_length: int
) -> list[Layout]:
    """Return a layout for each template. If `shared`, templates with the same order of slots share one."""
    groups: dict[object, list[int]] = {}
    for index, template in enumerate(templates):
        groups.setdefault(split_template(template)[1] if shared else index, []).append(index)
    layouts = [_shared_layout(templates, indices, tokenizer, special) for indices in groups.values()]
    for layout in layouts:
        if layout.span + MIN_ROOM > max_length:
            raise MPDError(
                f"The templates take {layout.span} of {max_length} tokens, which leaves no room for the "
                "text. Shorten them, or raise --max-length."
            )
    return layouts


def sentence_layouts(
    template: str, prefix: str, tokenizer: Tokenizer, special: SpecialTokens, max_length: int
) -> list[Layout]:
    """A sentence model's one layout, with the tokens of `prefix` after the start token.

    A space at the end of the prefix is tokenised with the text, as a part of its first word.
    """
    start = [*special.start, *_ids(prefix.removesuffix(" "), tokenizer)]
    if prefix and len(start) + len(special.end) + MIN_ROOM > max_length:
        raise MPDError(f"The text prefix takes {len(start)} of {max_length} tokens. Shorten it.")
    template = " " * prefix.endswith(" ") + template
    return build_layouts([template], tokenizer, replace(special, start=start), True, max_length)


def append_demonstrations(
    layout: Layout, filled: Sequence[str], texts_per_row: int, tokenizer: Tokenizer, special: SpecialTokens
) -> Layout:
    """Add a demonstration for each template in `filled`, whose mask has been replaced by a label word."""
    for index, template in enumerate(filled, 1):
        part, shift = _shared_layout([template], [0], tokenizer, replace(special, start=())), layout.span
        layout = replace(
            layout,
            texts=[*layout.texts, *(index * texts_per_row + text for text in part.texts)],
            spaces=[*layout.spaces, *part.spaces],
            starts=[*layout.starts, *(shift + start for start in part.starts)],
            ids=[*layout.ids, *part.ids],
            gaps=[*layout.gaps, *(len(layout.texts) + gap for gap in part.gaps)],
            positions=[*layout.positions, *(shift + position for position in part.positions)],
            owners=[*layout.owners, *part.owners],
        )
    return layout


def _shared_layout(
    templates: Sequence[str], indices: list[int], tokenizer: Tokenizer, special: SpecialTokens
) -> Layout:
    """Merge the templates at `indices` into one layout, in which they share the text's tokens."""
    literals = [split_template(templates[index])[0] for index in indices]
    slots = split_template(templates[indices[0]])[1]
    gaps = [
        [_literal_ids(parts[gap], gap, gap < len(slots), tokenizer, special) for parts in literals]
        for gap in range(len(slots) + 1)
    ]
    gap_starts = list(accumulate((max(map(len, gap)) for gap in gaps), initial=len(special.start)))

    # A token that every template has in the same place is computed once, as a part of the text.
    tokens = [(0, position, TEXT, token) for position, token in enumerate(special.start)]
    for gap, variants in enumerate(gaps):
        # Prefixes are right-aligned, so that each ends just before the text.
        by_position = [
            dict(enumerate(ids, gap_starts[1] - len(ids) if gap == 0 else gap_starts[gap]))
            for ids in variants
        ]
        for position in range(gap_starts[gap], gap_starts[gap + 1]):
            candidates = [ids.get(position) for ids in by_position]
            if len(set(candidates)) == 1 and candidates[0] not in (None, special.mask):
                candidates, first_owner = candidates[:1], TEXT
            else:
                first_owner = 1
            tokens += [(gap, position, o, t) for o, t in enumerate(candidates, first_owner) if t is not None]
    tokens += [
        (len(slots), position, TEXT, token) for position, token in enumerate(special.end, gap_starts[-1])
    ]

    # A decoder's tokenizer may add no special tokens, and then there are none at all.
    token_gaps, positions, owners, ids = ([token[part] for token in tokens] for part in range(4))
    masks = sorted((owners[index], index) for index, token in enumerate(ids) if token == special.mask)
    return Layout(
        templates=indices,
        texts=list(slots),
        spaces=[any(parts[slot][-1:].isspace() for parts in literals) for slot in range(len(slots))],
        starts=gap_starts[1:-1],
        ids=ids,
        gaps=token_gaps,
        positions=positions,
        owners=owners,
        masks=[index for _, index in masks],
    )


def _literal_ids(
    literal: str, gap: int, text_follows: bool, tokenizer: Tokenizer, special: SpecialTokens
) -> list[int]:
    """Tokenise one gap. A space before a slot or the mask is dropped: it is part of the next word."""
    before, mask, after = (literal.rstrip() if text_follows else literal).partition(MASK)
    ids = (_ids_after_word if gap else _ids)(before.rstrip(), tokenizer)
    if mask:
        assert special.mask is not None
        ids += [special.mask, *_ids_after_word(after, tokenizer)]
    return ids


def _ids(text: str, tokenizer: Tokenizer) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False).ids


def _ids_after_word(text: str, tokenizer: Tokenizer) -> list[int]:
    """Tokenise `text` as if it followed a word. SentencePiece would add a space before a lone "?"."""
    anchor, joined = _ids("a", tokenizer), _ids("a" + text, tokenizer)
    if not text[:1].isalnum() and joined[: len(anchor)] == anchor:
        return joined[len(anchor) :]
    return _ids(text, tokenizer)
