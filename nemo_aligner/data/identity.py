"""Describing a conversion of records to items, so that two which could differ never share a cache entry."""

import hashlib
import json
import sys
import sysconfig
from collections.abc import Iterable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from pydantic import BaseModel

from nemo_aligner.data.codec import Codec, Unstorable

_PACKAGE = __name__.partition(".")[0]
_LIBRARIES = ("transformers", "tokenizers", "jinja2", "numpy")
_SCALARS, _COLLECTIONS = (int, float, str), (list, dict, set)
_INSTALLED = tuple(map(sysconfig.get_path, ("purelib", "platlib")))


def _hash(contents: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(each).digest() for each in contents)).hexdigest()


# Read on import: by the time that data is prepared, the files may no longer be the code that is running.
_OWN_CODE = _hash(path.read_bytes() for path in sorted(Path(__file__).parent.parent.rglob("*.py")))


def is_ours(thing: Any) -> bool:
    return str(getattr(thing, "__module__", "")).partition(".")[0] == _PACKAGE


def key_of(*things: Any) -> str:
    """Raises Unstorable if one of them runs code that is in no file, as in a notebook."""
    describer = _Describer()
    described = [describer.describe(thing) for thing in things]
    code = [_OWN_CODE, sys.version, *map(version, _LIBRARIES), sorted(describer.modules.values())]
    return _hash([json.dumps([described, code]).encode()])[:32]


def attributes(thing: Any) -> list[Any]:
    """Quick to take, and changed by setting an attribute to another scalar or by adding to a collection."""
    values = getattr(thing, "__dict__", {}).values()
    return [x if isinstance(x, _SCALARS) else len(x) if isinstance(x, _COLLECTIONS) else id(x) for x in values]


class _Describer:
    """Plain values count by content, and code by its source. An object of ours that matters has an `identity`."""

    def __init__(self) -> None:
        self.modules: dict[str, str] = {}
        self._seen: dict[int, Any] = {}

    def describe(self, thing: Any) -> Any:
        try:
            return _hash([Codec().encode(thing)])
        except Unstorable:
            if id(thing) in self._seen:
                return list(self._seen).index(id(thing))
        self._seen[id(thing)] = thing
        return [self.describe(part) for part in self._parts(thing)]

    def _parts(self, thing: Any) -> Iterable[Any]:
        if isinstance(thing, list | tuple):
            return thing
        if isinstance(thing, dict):
            return thing.items()
        if isinstance(thing, set | frozenset):
            return sorted(map(repr, thing))
        if isinstance(thing, partial):
            return thing.func, thing.args, thing.keywords
        if isinstance(thing, MethodType):
            return thing.__func__, thing.__self__
        if isinstance(thing, ModuleType):
            self._add_module(thing.__name__)
            return [thing.__name__]
        if isinstance(thing, FunctionType | type):
            return [thing.__qualname__, *self._code_parts(thing)]
        if isinstance(thing, BaseModel):
            return [thing.model_dump_json()]
        if hasattr(type(thing), "identity"):
            return type(thing), thing.identity()
        if is_ours(thing):
            return [type(thing)]
        if self._is_users(type(thing).__module__):
            return type(thing), getattr(thing, "__dict__", None)
        return type(thing), repr(thing).partition(" at 0x")[0]

    def _code_parts(self, code: FunctionType | type) -> list[Any]:
        self._add_module(code.__module__)
        if isinstance(code, type):
            if is_ours(code) or not self._is_users(code.__module__):
                return []
            public = {name: value for name, value in vars(code).items() if not name.startswith(("__", "_abc"))}
            return [code.__bases__, None if issubclass(code, BaseModel) else public]
        captured = [cell.cell_contents for cell in code.__closure__ or () if _is_set(cell)]
        if is_ours(code) or not self._is_users(code.__module__):
            return [code.__code__.co_firstlineno, *captured]
        used = {name: code.__globals__[name] for name in _names(code.__code__) if name in code.__globals__}
        return [code.__code__.co_code, code.__defaults__, code.__kwdefaults__, used, *captured]

    def _is_users(self, name: str) -> bool:
        """Whether the module may be edited in place, so that what it uses must be followed too."""
        file = getattr(sys.modules.get(name), "__file__", None) or ""
        return name.partition(".")[0] not in (*sys.stdlib_module_names, _PACKAGE) and not file.startswith(_INSTALLED)

    def _add_module(self, name: str) -> None:
        top, module = name.partition(".")[0], sys.modules.get(name)
        if name in self.modules or top in (*sys.stdlib_module_names, _PACKAGE):
            return
        file = Path(getattr(module, "__file__", None) or "")
        if self._is_users(name) and not file.is_file():
            raise Unstorable(f"code that is in no file ({name})")
        source = file.read_bytes() if file.is_file() else b""
        self.modules[name] = f"{_hash([source])} {getattr(sys.modules.get(top), '__version__', '')}"
        for value in list(vars(module).values()) if self._is_users(name) else ():
            if isinstance(value, ModuleType | FunctionType | type):
                used = value.__name__ if isinstance(value, ModuleType) else value.__module__
                if getattr(sys.modules.get(used), "__file__", None):
                    self._add_module(used)


def _is_set(cell: CellType) -> bool:
    try:
        return cell.cell_contents is not cell
    except ValueError:
        return False


def _names(code: CodeType) -> list[str]:
    return [*code.co_names, *(name for each in code.co_consts if isinstance(each, CodeType) for name in _names(each))]
