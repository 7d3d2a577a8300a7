"""Compares two tokenizers, and aligns their tokens of the same answer, for distillation across vocabularies."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

from nemo_aligner.batch.sample import Sample
from nemo_aligner.data.encode.tokens import decode_after

Place = tuple[int, int]
"""A position in a dialogue's answers: (answer index, character offset). The offset is -1 inside a character."""


def teacher_vocabulary_id(tokenizer: Any) -> str:
    """The short hash by which a row of `topk` says whose token ids it holds."""
    return hashlib.sha256(json.dumps(tokenizer.get_vocab(), sort_keys=True).encode()).hexdigest()[:16]


def places(tokenizer: Any, samples: Sequence[Sample]) -> list[list[Place]]:
    """For each sample of a dialogue, the place in the text at which each target begins.

    White space before an answer is not counted, since templates differ in it.
    """
    found: list[list[Place]] = []
    answer = -1
    for sample in samples:
        tokens, written, decoded, previous = sample.tokens.tolist(), 0, 0, -2
        found.append([])
        for source in sample.sources.tolist():
            if source != previous + 1:
                answer, written, decoded = answer + 1, 0, source + 1
            text = decode_after(tokenizer, tokens[max(decoded - 4, 0) : decoded], tokens[decoded : source + 1])
            if whole := not text.endswith("\ufffd"):
                written, decoded = written + len(text if written else text.lstrip()), source + 1
            found[-1].append((answer, written if whole else -1))
            previous = source
    return found


def matches(ours: Sequence[Place], theirs: Sequence[Sequence[int]]) -> list[int]:
    """For each of our targets, the index of the other tokenizer's target that begins at the same place, or -1."""
    index = {tuple(place): number for number, place in enumerate(theirs) if place[1] >= 0}
    return [index.get(place, -1) for place in ours]
