"""`--reward math`: 1 if a response's final answer equals the row's, else 0. Math-Verify does the comparing."""

import logging
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from nemo_aligner.data.records import Answer, Record, as_messages
from nemo_aligner.rewards.base import Response, Score
from nemo_aligner.rewards.calling import on_main_thread
from nemo_aligner.rewards.function import FunctionReward

_COLUMNS = ("answer", "ground_truth", "solution")
_FINAL = "####"
"""What GSM8K puts before a final answer."""


def _text(answer: Answer | None) -> str:
    return as_messages(answer, "assistant")[-1]["content"] if answer else ""


def _reference(record: Record) -> str | None:
    fields = record.row.fields
    nested = fields.get("reward_model")  # verl's place for it
    fields = {**nested, **fields} if isinstance(nested, Mapping) else fields
    present = [fields[key] for key in _COLUMNS if key in fields]
    if present:
        return next((str(value) for value in present if isinstance(value, str | int | float)), "")
    return None if record.answer is None else _text(record.answer)


def _seconds() -> Any:
    return 5 if on_main_thread() else None  # its limit is a signal


@lru_cache(maxsize=4096)
def _final_answer(text: str, is_reference: bool) -> list[Any]:
    from math_verify import parse

    before, mark, after = text.rpartition(_FINAL)
    if mark and not before.endswith("#") and len(lines := after.strip().splitlines()) == 1:  # not a Markdown heading
        text = lines[0]
    if is_reference and "$" not in text and "\\boxed" not in text and "\n" not in text and not _is_prose(text):
        text = f"${text}$"  # bare LaTeX, such as \frac{1}{2}
    return parse(text, parsing_timeout=_seconds())


def _is_prose(text: str) -> bool:
    return any(len(word) > 2 and word.isalpha() for word in text.split())


def math(completions: Sequence[str], references: Sequence[str]) -> list[Score]:
    """None where the row's own answer cannot be read."""
    from math_verify import verify

    def judge(completion: str, reference: str) -> Score:
        wanted = _final_answer(reference.strip(), True) if reference.strip() else []
        return float(verify(wanted, _final_answer(completion, False), timeout_seconds=_seconds())) if wanted else None

    return list(map(judge, completions, references))


class MathReward(FunctionReward):
    def __init__(self, timeout: float) -> None:
        super().__init__(math, timeout)
        logging.getLogger("math_verify").setLevel(logging.ERROR)

    def check(self, record: Record) -> None:
        if _reference(record) is None:
            raise record.row.error(f"--reward math needs the right answer, in a field named {' or '.join(_COLUMNS)}")

    def arguments(self, responses: Sequence[Response]) -> dict[str, list[Any]]:
        references = [_reference(each.record) or "" for each in responses]
        return {"completions": [_text(each.text) for each in responses], "references": references}
