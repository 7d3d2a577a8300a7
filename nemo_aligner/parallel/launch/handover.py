"""Hands a job, with the user's functions and classes in it, to ranks that are other processes.

A script with a `__main__` guard is imported by each rank, which finds the functions there by name. Any other code, as
in a notebook's cell, a lambda or a script without the guard, is sent whole by cloudpickle.
"""

import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from nemo_aligner.errors import InputError


def _has_guarded_script() -> bool:
    script = Path(getattr(sys.modules["__main__"], "__file__", None) or "")
    return script.is_file() and b"__main__" in script.read_bytes()


def pack(work: object) -> list[bytes]:
    """The forms of `work` for a rank to try in turn: with its functions' names, and with their code."""
    forms = []
    with suppress(Exception):  # an object's own pickling code may raise anything
        forms += [pickle.dumps(work)] if _has_guarded_script() else []
    try:
        # A name in the script may be defined under its guard, where a rank does not find it.
        return forms if forms and b"__main__" not in forms[0] else [*forms, cloudpickle.dumps(work)]
    except Exception as error:
        if forms:
            return forms
        raise InputError(
            f"cannot hand the job to other ranks ({error}). A function or class that you passed uses an object that "
            "cannot be copied to another process; create that object inside the function, or use devices=1"
        ) from None


def unpack(forms: list[bytes]) -> Any:
    for form in forms[:-1]:
        with suppress(AttributeError):
            return pickle.loads(form)
    return pickle.loads(forms[-1])


@contextmanager
def hiding_unguarded_script() -> Iterator[None]:
    """Keep the processes that start in this block from importing a script that would then start the job again."""
    main = sys.modules["__main__"]
    sys.modules["__main__"] = main if _has_guarded_script() else ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main
