"""A Python function as the reward, called as TRL calls it."""

import importlib.util
import inspect
import math
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from nemo_aligner.data.records import NemoChat, as_messages
from nemo_aligner.errors import AlignerError, InputError
from nemo_aligner.rewards.base import PendingScores, Response, Reward

RewardFunction = Callable[..., Any]


def _describe(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = (
        "" if frame.filename == __file__ or frame.filename[:1] == "<" else f" ({frame.filename}, line {frame.lineno})"
    )
    return f"{type(error).__name__}: {error}{place}"


def load_function(file: str, name: str) -> RewardFunction:
    path = Path(file).expanduser().resolve()
    spec = importlib.util.spec_from_file_location(f"nemo_aligner_reward_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise InputError(f"the reward file {file} does not exist")
    sys.path.append(str(path.parent))  # so that it can import its neighbours, as a script can
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise InputError(f"importing the reward file {file} failed with {_describe(error)}") from None
    if not callable(getattr(module, name, None)):
        found = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise InputError(f"{file} has no function '{name}'. It has: {', '.join(found) or 'none'}")
    return getattr(module, name)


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
            raise self._error(f"raised {_describe(error)}") from None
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
