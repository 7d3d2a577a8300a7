"""Items as bytes: JSON for their structure, followed by the memory of their arrays.

Decoding imports nothing and calls no constructor. It only fills in the fields of this package's dataclasses and named
tuples, or of their subclasses, so bytes from anywhere cannot run code.
"""

import dataclasses
import json
import sys
from typing import Any

import numpy as np
import torch

_SCALARS = frozenset([type(None), bool, int, float, str])
_PACKAGE = __name__.partition(".")[0]
_NUMBERS = "biuf"


class Unstorable(Exception):
    """A value that the codec does not know."""


class Codec:
    """Lists and scalars are themselves in the JSON. Anything else is an object with one key, which names its kind."""

    def __init__(self) -> None:
        self._classes: dict[str, tuple[type, tuple[str, ...]]] = {}

    def encode(self, value: Any) -> bytes:
        memory = bytearray()
        numbers: dict[int, int] = {}  # a pack's sequences all refer to its one record, which is written once

        def array(values: np.ndarray) -> list[Any]:
            if values.dtype.kind not in _NUMBERS:
                raise Unstorable(f"an array of {values.dtype}")
            start = len(memory)
            memory.extend(values.tobytes())
            return [values.dtype.str, values.shape, start, values.size]

        def each(values: Any) -> list[Any]:
            return list(values) if _SCALARS.issuperset(map(type, values)) else list(map(node, values))

        def node(value: Any) -> Any:
            kind = type(value)
            if kind in _SCALARS:
                return value
            if kind is list:
                return each(value)
            if kind is dict:
                return {"dict": [each(value), each(value.values())]}
            if kind is tuple:
                return {"tuple": each(value)}
            if kind is np.ndarray:
                return {"array": array(value)}
            if isinstance(value, np.generic):
                return {"number": array(np.asarray(value))}
            if kind is torch.Tensor and value.is_cpu and value.layout == torch.strided:
                raw = value.detach().flatten().contiguous().view(torch.uint8).numpy()
                return {"tensor": [str(value.dtype).removeprefix("torch."), value.shape, array(raw)]}
            if kind is range:
                return {"range": [value.start, value.stop, value.step]}
            if kind is bytes:
                return {"bytes": value.hex()}
            if id(value) in numbers:
                return {"same": numbers[id(value)]}
            name = f"{kind.__module__}:{kind.__qualname__}"
            found, fields = self._class(name)
            if found is not kind or not getattr(value, "__dict__", {}).keys() <= set(fields):
                raise Unstorable(f"a {kind.__qualname__}")
            written = {name: each([getattr(value, field) for field in fields])}
            numbers[id(value)] = len(numbers)
            return written

        try:
            text = json.dumps(node(value), ensure_ascii=False, check_circular=False, separators=(",", ":"))
        except RecursionError:
            raise Unstorable("a value that is nested too deeply") from None
        return text.encode(errors="surrogatepass") + b"\0" + memory

    def decode(self, data: bytes) -> Any:
        text, _, memory = data.partition(b"\0")
        made: list[Any] = []

        def array(dtype: str, shape: list[int], start: int, count: int) -> np.ndarray:
            if np.dtype(dtype).kind not in _NUMBERS:
                raise Unstorable(f"an array of {dtype}")
            return np.frombuffer(memory, dtype, count, start).reshape(shape).copy()

        def build(node: dict[str, Any]) -> Any:
            ((kind, parts),) = node.items()
            match kind:
                case "dict":
                    return dict(zip(*parts, strict=True))
                case "tuple":
                    return tuple(parts)
                case "array":
                    return array(*parts)
                case "number":
                    return array(*parts)[()]
                case "tensor" if isinstance(dtype := vars(torch).get(parts[0]), torch.dtype):
                    raw = torch.from_numpy(array(*parts[2]))
                    return raw.view(dtype).view(parts[1]) if len(raw) else torch.empty(parts[1], dtype=dtype)
                case "range":
                    return range(*parts)
                case "bytes":
                    return bytes.fromhex(parts)
                case "same":
                    return made[parts]
            cls, fields = self._class(kind)
            made.append(tuple.__new__(cls, parts) if issubclass(cls, tuple) else object.__new__(cls))
            for field, part in () if issubclass(cls, tuple) else zip(fields, parts, strict=True):
                object.__setattr__(made[-1], field, part)
            return made[-1]

        return json.loads(text.decode(errors="surrogatepass"), object_hook=build)

    def _class(self, name: str) -> tuple[type, tuple[str, ...]]:
        if name not in self._classes:
            module, _, path = name.partition(":")
            found: Any = sys.modules.get(module)
            for part in path.split("."):
                found = getattr(found, "__dict__", {}).get(part)
            ours = isinstance(found, type) and any(c.__module__.partition(".")[0] == _PACKAGE for c in found.__mro__)
            if ours and dataclasses.is_dataclass(found):
                fields = tuple(field.name for field in dataclasses.fields(found))
            elif ours and issubclass(found, tuple):
                fields = found._fields
            else:
                raise Unstorable(f"a {path}")
            self._classes[name] = found, fields
        return self._classes[name]
