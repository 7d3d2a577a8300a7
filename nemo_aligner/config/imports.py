"""Users' own code, which a setting names."""

import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from hydra.utils import instantiate

from nemo_aligner.errors import InputError

_PACKAGE = str(Path(__file__).parent.parent)


def describe(error: BaseException) -> str:
    """The error, and where in the user's code it was raised."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames[-1:] if not frame.filename.startswith((_PACKAGE, "<"))]
    return f"{type(error).__name__}: {error}" + "".join(f" ({frame.filename}, line {frame.lineno})" for frame in own)


def names_a_file(spec: str) -> bool:
    """Whether `spec` has the form `file.py:name`."""
    return spec.rpartition(":")[0].endswith(".py")


def load_callable(spec: str, purpose: str) -> Callable[..., Any]:
    file, _, name = spec.rpartition(":")
    path = Path(file).expanduser().resolve()
    found = importlib.util.spec_from_file_location(f"nemo_aligner_{purpose}_{path.stem}", path)
    if not path.is_file() or found is None or found.loader is None:
        raise InputError(f"the {purpose} file {file} does not exist")
    sys.path.append(str(path.parent))  # so that it can import its neighbours, as a script can
    module = sys.modules[found.name] = importlib.util.module_from_spec(found)
    try:
        found.loader.exec_module(module)
    except Exception as error:
        raise InputError(f"importing the {purpose} file {file} failed with {describe(error)}") from None
    if not callable(getattr(module, name, None)):
        functions = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise InputError(f"{file} has no function '{name}'. It has: {', '.join(functions) or 'none'}")
    return getattr(module, name)


def create(section: Mapping[str, Any], key: str, purpose: str) -> Any:
    """Call a section's `_target_`, a dotted path or `file.py:name`, with the section's other keys."""
    target = section.get("_target_")
    if not isinstance(target, str):
        raise InputError(f"{key} needs a _target_, such as my_module.MyClass or file.py:MyClass")
    factory = load_callable(target, purpose) if names_a_file(target) else target
    try:
        return instantiate({**section, "_target_": factory}, _convert_="all")
    except Exception as error:  # Hydra wraps whatever the import or the call raised
        raise InputError(f"{key}: cannot create {target}: {str(error.__cause__ or error).splitlines()[0]}") from None
