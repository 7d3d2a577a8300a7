"""The film reviews, of which a fifth is held out of all training."""

import csv
import random
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from nemo_aligner import InputError

PROMPT_WORDS = 4


class Review(NamedTuple):
    positive: bool
    """The label that people gave it."""
    words: list[str]

    @property
    def prompt(self) -> str:
        return " ".join(self.words[:PROMPT_WORDS])

    def continuation(self, words: int) -> str:
        return " " + " ".join(self.words[PROMPT_WORDS:][:words])


@dataclass(frozen=True)
class Reviews:
    train: list[Review]
    held_out: list[Review]

    @classmethod
    def read(cls, path: Path) -> Self:
        """Reviews with the same prompt stay on the same side."""
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = csv.DictReader(file, delimiter="\t")
            if not {"Sentiment", "Text"} <= set(rows.fieldnames or ()):
                raise InputError(f"{path} needs the columns Sentiment and Text, separated by a tab")
            reviews = [
                Review(row["Sentiment"].lower() == "positive", row["Text"].replace("<br />", " ").split())
                for row in rows
            ]
        random.Random(0).shuffle(reviews)
        by_prompt = {each.prompt.lower(): each for each in reviews}
        held_out = dict(list(by_prompt.items())[: len(reviews) // 5])
        return cls([each for each in reviews if each.prompt.lower() not in held_out], list(held_out.values()))
