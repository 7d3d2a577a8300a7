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

import cloudpickle

from nemo_aligner.errors import InputError


def _has_guarded_script() -> bool:
    script = Path(getattr(sys.modules["__main__"], "__file__", None) or "")
    return script.is_file() and b"__main__" in script.read_bytes()


def pack(work: object) -> bytes:
    """Pickle `work` with only the names of its functions, if the ranks can import them, and otherwise whole."""
    return pack_by_name(work) if _has_guarded_script() else pack_whole(work)


def pack_by_name(work: object) -> bytes:
    """Pickle `work` for a process that has the same names as this one. If it has code without a name, it goes whole."""
    with suppress(Exception):  # an object's own pickling code may raise anything
        return pickle.dumps(work)
    return pack_whole(work)


def pack_whole(work: object) -> bytes:
    try:
        return cloudpickle.dumps(work)
    except Exception as error:
        raise InputError(
            f"cannot hand the job to other ranks ({error}). A function or class that you passed uses an object that "
            "cannot be copied to another process; create that object inside the function, or use devices=1"
        ) from None


@contextmanager
def hiding_unguarded_script() -> Iterator[None]:
    """Keep the processes that start in this block from importing a script that would then start the job again."""
    main = sys.modules["__main__"]
    sys.modules["__main__"] = main if _has_guarded_script() else ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main
