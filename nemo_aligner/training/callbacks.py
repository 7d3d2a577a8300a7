"""The user's callbacks. They stay in the process that called `fit()`, and the ranks send their events there."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from nemo_aligner.config.imports import describe
from nemo_aligner.console import log
from nemo_aligner.errors import AlignerError, InputError
from nemo_aligner.parallel.mesh import World

_HOOKS = {"on_step": "metrics", "on_validation": "metrics", "on_save": "path"}
"""Each method that a callback may have, and its argument after the step."""
_FORMS = ", ".join(f"{hook}(step, {argument})" for hook, argument in _HOOKS.items())


class Callbacks:
    """The caller's side: holds the objects, and calls them."""

    def __init__(self, given: Sequence[object]) -> None:
        if not isinstance(given, list | tuple):
            raise InputError(f"callbacks must be a list, not {type(given).__name__}; write callbacks=[...]")
        for callback in given:
            _check(callback)
        self._given = list(given)
        self.hooks = frozenset(hook for hook in _HOOKS if any(self._methods(hook)))
        self.failure: Exception | None = None
        """What a callback raised, for the trainer to raise again once the ranks have ended."""

    def _methods(self, hook: str) -> Iterator[tuple[str, Any]]:
        return ((f"{type(x).__name__}.{hook}", getattr(x, hook)) for x in self._given if getattr(x, hook, None))

    def __call__(self, hook: str, step: int, value: Any, only: str | None) -> str | AlignerError | None:
        """Returns the name of the first method that ends the run, such as `Stop.on_step`, or else a failure."""
        ended_by = None
        for name, method in self._methods(hook):
            try:
                if only in (None, name) and _is_true(method(step, dict(value) if isinstance(value, dict) else value)):
                    ended_by = ended_by or name
            except Exception as error:
                self.failure = error
                return AlignerError(f"the callback {name} raised {describe(error)}")
        return ended_by


def _is_true(answer: object) -> bool:
    """A method that happens to return something else, such as the path that it copied to, does not end the run."""
    return isinstance(answer, bool | np.bool_ | Tensor) and bool(answer)


def _check(callback: object) -> None:
    if inspect.isclass(callback):
        raise InputError(f"callbacks takes objects, not classes; write {callback.__name__}()")
    name, hooks = type(callback).__name__, [hook for hook in _HOOKS if getattr(callback, hook, None)]
    if not hooks and (callable(callback) or isinstance(callback, str)):
        raise InputError(f"callbacks takes objects with any of the methods {_FORMS}, not a {name}")
    for hook in hooks:
        try:
            inspect.signature(getattr(callback, hook)).bind(0, None)
        except TypeError:
            raise InputError(f"the callback {name}.{hook} must take (step, {_HOOKS[hook]})") from None
        if inspect.iscoroutinefunction(getattr(callback, hook)):
            raise InputError(f"the callback {name}.{hook} is async; make it a plain method")
    if others := [each for each in dir(callback) if each.startswith("on_") and each not in _HOOKS]:
        log.warning("%s.%s is never called; a callback's methods are %s", name, others[0], _FORMS)


def call_back(world: World, hook: str, step: int, value: Any, only: str | None = None) -> str | None:
    """The ranks' side. Returns the name of a method that ends the run, on any rank. Collective.

    `only` limits the call to the methods of that name.
    """
    answers = world.group.gather_objects(world.ask_caller(hook, step, value, only))
    if failure := next((each for each in answers if isinstance(each, AlignerError)), None):
        raise failure
    return next(filter(None, answers), None)
