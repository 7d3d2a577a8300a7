"""A Python function as the reward, called as TRL calls it."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

from nemo_aligner.config.imports import describe
from nemo_aligner.data.records import NemoChat, as_messages
from nemo_aligner.errors import AlignerError, InputError
from nemo_aligner.rewards.base import PendingScores, Response, Reward

RewardFunction = Callable[..., Any]


class FunctionReward(Reward):
    """The first rank calls the function once, with the whole rollout, so its result cannot depend on the layout."""

    def __init__(self, function: RewardFunction) -> None:
        self._function = function
        self.name = getattr(function, "__name__", type(function).__name__)
        if inspect.iscoroutinefunction(function):
            raise InputError(f"the reward function '{self.name}' is async, which is not supported yet")

    def submit(self, responses: Sequence[Response]) -> PendingScores:
        def scores() -> list[float]:
            outcome: list[float] | AlignerError = []
            if self.world.group.is_first:
                try:
                    outcome = self._call(responses)
                except AlignerError as error:
                    outcome = error
            outcome = self.world.group.from_first(outcome)
            if isinstance(outcome, AlignerError):
                raise outcome
            return outcome

        return scores

    def _call(self, responses: Sequence[Response]) -> list[float]:
        arguments = _arguments(responses)
        parameters = inspect.signature(self._function).parameters
        if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters.values()):
            arguments = {name: values for name, values in arguments.items() if name in parameters}
        try:
            returned = self._function(**arguments)
        except Exception as error:
            raise self._error(f"raised {describe(error)}") from None
        try:
            scores = [0.0 if score is None else float(score) for score in returned]
        except (TypeError, ValueError):
            raise self._error(f"must return a list of numbers, but returned {returned!r:.80}") from None
        if len(scores) != len(responses):
            raise self._error(f"returned {len(scores)} scores for {len(responses)} completions")
        for score, response in zip(scores, responses, strict=True):
            if not math.isfinite(score):
                raise self._error(f"returned {score} for {response.record.row.where}")
        return scores

    def _error(self, problem: str) -> AlignerError:
        return AlignerError(f"the reward function '{self.name}' {problem}")


def _arguments(responses: Sequence[Response]) -> dict[str, list[Any]]:
    """A completion takes its prompt's form: a string for a string, and a message list for a message list."""
    records = [response.record for response in responses]
    names = dict.fromkeys(name for record in records for name in record.row.fields if name != "prompt")
    return {name: [record.row.fields.get(name) for record in records] for name in names} | {
        "prompts": [r.row.fields["conversations"] if isinstance(r.prompt, NemoChat) else r.prompt for r in records],
        "completions": [
            as_messages(each.text, "assistant") if isinstance(each.record.prompt, list) else each.text
            for each in responses
        ],
        "completion_ids": [list(response.token_ids) for response in responses],
    }
