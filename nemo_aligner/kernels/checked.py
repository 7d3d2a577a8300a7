"""Fast paths that are used only once they have given the portable path's result on this machine."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor

from nemo_aligner.console import log

P = ParamSpec("P")
Result = Tensor | Sequence[Tensor]
R = TypeVar("R", bound=Result)

# Of a result's largest value. Two right answers differ by a few roundings to bf16, and a wrong one by far more.
_TOLERANCE = 0.04


def agrees(path: str, fast: Callable[[], Result], portable: Callable[[], Result]) -> bool:
    """Run both, and warn if the fast one fails or differs."""
    expected = portable()
    try:
        actual = fast()
        for got, wanted in zip(*([x] if isinstance(x, Tensor) else x for x in (actual, expected)), strict=True):
            torch.testing.assert_close(got, wanted, rtol=0, atol=_TOLERANCE * wanted.abs().max().item())
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a compiler or a driver can raise anything
        log.warning("%s failed its check, so the slower portable path is used: %s", path, str(error).strip()[:400])
        return False
    return True


def takes_fast_paths(x: Tensor) -> bool:
    return x.is_cuda and x.dtype == torch.bfloat16


class fused(Generic[P, R]):
    """Decorates pointwise code without autograd. For bf16 on a GPU it is compiled, once for any number of rows.

    Arguments other than tensors change the compiled code, so each set of them is checked. The function must not write
    to its first argument, nor to any other on a GPU, since the check runs it twice.
    """

    def __init__(self, function: Callable[P, R]) -> None:
        self.portable = function
        self.is_trusted: bool | None = None
        self._checked: set[tuple[Any, ...]] = set()

    @functools.cached_property
    def compiled(self) -> Callable[..., R]:
        """Floats stay constants: once one is a variable, the compiler can return an earlier value's code."""
        return torch._dynamo.config.patch(specialize_float=True)(torch.compile(self.portable))

    def __call__(self, *arguments: P.args, **named: P.kwargs) -> R:
        first: Any = arguments[0]
        if self.is_trusted is False or not takes_fast_paths(first):
            return self.portable(*arguments, **named)

        def fast() -> R:
            return self.compiled(*map(_any_rows, arguments), **named)

        portable = functools.partial(self.portable, *arguments, **named)
        variant = tuple(Tensor if isinstance(each, Tensor) else each for each in (*arguments, *named.values()))
        if variant not in self._checked:
            self.is_trusted = agrees(f"the compiled {self.portable.__name__.strip('_')}", fast, portable)
            self._checked.add(variant)
        return fast() if self.is_trusted else portable()


def _any_rows(value: Any) -> Any:
    if isinstance(value, Tensor):
        torch._dynamo.maybe_mark_dynamic(value := value.detach(), 0)
    return value
