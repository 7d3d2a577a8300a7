"""Guards for fast kernels: each is used only after it has matched the portable implementation on this machine."""

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor

from nemo_aligner.console import any_rank_log

P = ParamSpec("P")
Result = Tensor | Sequence[Tensor]
R = TypeVar("R", bound=Result)

# Correct results differ by a few bf16 roundings. The first limit finds a few wrong values. The second finds many small
# ones, such as a softmax's probabilities beside one large gradient.
_OF_LARGEST, _OF_TOTAL = 0.04, 0.02


def agrees(path: str, fast: Callable[[], Result], portable: Callable[[], Result]) -> bool:
    """Whether `fast` gives the same result as `portable`. Warns, on any rank, if it raises or differs."""
    expected = portable()
    try:
        for got, wanted in zip(_tensors(fast()), _tensors(expected), strict=True):
            sizes = wanted.float().abs()
            torch.testing.assert_close(got, wanted, rtol=0, atol=_OF_LARGEST * sizes.max().item())
            if (error := (got.float() - wanted.float()).abs().sum()) > _OF_TOTAL * sizes.sum():
                raise ValueError(f"its errors add up to {error / sizes.sum():.1%} of the result")
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a compiler or a driver can raise anything
        reason = str(error).strip()[:400]
        any_rank_log.warning("%s failed its check, so the slower portable path is used: %s", path, reason)
        return False
    return True


def _tensors(result: Result) -> Sequence[Tensor]:
    return [result] if isinstance(result, Tensor) else result


def compiles(x: Tensor) -> bool:
    return x.is_cuda


def takes_fast_paths(x: Tensor) -> bool:
    return x.is_cuda and x.dtype == torch.bfloat16


class fused(Generic[P, R]):
    """Decorator that compiles a pointwise function (no autograd) on a GPU, with a dynamic number of rows.

    Each combination of non-tensor arguments, and each later compilation, is checked against the eager function. That
    runs the function twice, so it must not modify its first argument or, on a GPU, any argument.
    """

    def __init__(self, function: Callable[P, R]) -> None:
        self.portable = function
        self.is_trusted: bool | None = None
        self._checked: set[tuple[Any, ...]] = set()

    @functools.cached_property
    def compiled(self) -> Callable[..., R]:
        """The compiled function. Floats are specialised: with a dynamic float, Dynamo can reuse stale code."""
        return torch._dynamo.config.patch(specialize_float=True)(torch.compile(self.portable))

    def __call__(self, *arguments: P.args, **named: P.kwargs) -> R:
        first: Any = arguments[0]
        if self.is_trusted is False or not compiles(first):
            return self.portable(*arguments, **named)

        def fast() -> R:
            return self.compiled(*map(_any_rows, arguments), **named)

        variant = tuple(Tensor if isinstance(each, Tensor) else each for each in (*arguments, *named.values()))
        if variant in self._checked:
            before = _compilations()
            with suppress(torch._dynamo.exc.TorchDynamoException):  # the check below reports the error
                result = fast()
                if _compilations() == before:
                    return result
        expected = self.portable(*arguments, **named)
        self.is_trusted = agrees(f"the compiled {self.portable.__name__.strip('_')}", fast, lambda: expected)
        is_proof = any(each.any() for each in _tensors(expected))  # wrong code can give zeros too
        (self._checked.add if is_proof else self._checked.discard)(variant)
        return fast() if self.is_trusted else expected


def _compilations() -> int:
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def _any_rows(value: Any) -> Any:
    if isinstance(value, Tensor):
        torch._dynamo.maybe_mark_dynamic(value := value.detach(), 0)
    return value
