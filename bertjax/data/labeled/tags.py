"""Converts between tag sequences and entity spans."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

OUTSIDE_TAG = "O"
_PREFIXED_TAG_PATTERN = re.compile(r"([BIMESLU])-(.+)|([BI])", re.S)


class Entity(NamedTuple):
    entity_type: str
    start: int  # Word index.
    end: int  # Exclusive.


def is_unprefixed_tag(tag: str) -> bool:
    """Whether `tag` labels a single word (a part of speech, for example) and is not in an entity scheme."""
    return tag != OUTSIDE_TAG and not _PREFIXED_TAG_PATTERN.fullmatch(tag)


def extract_entities(tags: Sequence[str], strict: bool = False) -> list[Entity]:
    """Decode IOB1, IOB2, BIOES, BMES and BILOU as conlleval does. An unprefixed tag is a one-word entity.

    Args:
        strict: Whether to require IOB2, which discards an entity that begins with `I-`.
    """
    entities: list[Entity] = []
    open_type = None
    for index, tag in enumerate(tags):
        match = _PREFIXED_TAG_PATTERN.fullmatch(tag)
        prefix, entity_type = (tag[0], match[2] or "") if match else ("S", tag)
        if tag == OUTSIDE_TAG or (strict and prefix == "I" and entity_type != open_type):
            open_type = None
            continue
        if prefix in "IMEL" and entity_type == open_type:
            entities[-1] = Entity(entity_type, entities[-1].start, index + 1)
        else:
            entities.append(Entity(entity_type, index, index + 1))
        open_type = entity_type if prefix in "BIM" else None
    return entities


def to_iob2(tags: Sequence[str]) -> tuple[str, ...]:
    converted = list(tags)
    for entity_type, start, end in extract_entities(tags):
        if not is_unprefixed_tag(tags[start]):
            converted[start:end] = [
                f"{prefix}-{entity_type}" if entity_type else prefix for prefix in "B" + "I" * (end - start - 1)
            ]
    return tuple(converted)


def is_iob1(sentences: Iterable[Sequence[str]]) -> bool:
    """Whether entities begin with I-, and use B- only directly after an entity of the same type."""
    tag_bigrams = {pair for tags in sentences for pair in zip((OUTSIDE_TAG, *tags), tags, strict=False)}
    initial_prefixes = {
        tag[:2] for previous_tag, tag in tag_bigrams if tag != OUTSIDE_TAG and previous_tag[2:] != tag[2:]
    }
    return initial_prefixes == {"I-"}
