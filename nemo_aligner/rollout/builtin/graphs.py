"""Decoding steps as CUDA graphs. Launching a step's kernels one by one takes longer than running them."""

import gc
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor

from nemo_aligner.kernels.checked import agrees
from nemo_aligner.kernels.paged import kernel_agrees
from nemo_aligner.models.decoder.base import Stage
from nemo_aligner.models.decoder.block import Block
from nemo_aligner.models.decoder.experts import waits_for_device
from nemo_aligner.rollout.builtin.cache import FIRST_PAGE

Step = Callable[[Tensor], Tensor]
"""One decoding step, from the rows of `PageTable.advance` to final hidden states. Running it twice is harmless."""


def can_capture(model: Stage) -> bool:
    """Whether CUDA graphs can be used: not with pipeline stages, Transformers' code or a loop over experts.

    They also need the Triton kernels, which alone can find the cache after it has moved. It is collective.
    """
    device = model.mesh.device
    if device.type != "cuda" or model.mesh.pp.size > 1 or not model.spec.is_tuned:
        return False
    block = next(each for each in model.modules() if isinstance(each, Block))
    has_kernel = kernel_agrees(device, model.dtype, block.heads[0], block.heads[1], block.head_dim)
    return all(model.mesh.tp.gather_objects(has_kernel and not waits_for_device(model)))


class CudaGraph:
    def __init__(self, work: Callable[[], Tensor], other: "CudaGraph | None") -> None:
        """Capture `work`. The graph shares the memory pool of `other`, since only one runs at a time."""
        self._graph, pool = torch.cuda.CUDAGraph(), other._graph.pool() if other else None
        with ExitStack() as stack:
            if gc.isenabled():  # collecting an old graph would spoil the capture
                gc.disable()
                stack.callback(gc.enable)
            stack.callback(torch.cuda.set_stream, torch.cuda.current_stream())  # a spoilt capture does not restore it
            with torch.cuda.graph(self._graph, pool, capture_error_mode="thread_local"):
                self._output = work()

    def replay(self) -> Tensor:
        self._graph.replay()
        return self._output


class Graphs:
    """Runs decoding steps as CUDA graphs, one for each batch size and page count, both padded to powers of two.

    They last for as long as the weights stay where they are. Under tensor parallelism they contain collectives, so all
    ranks capture, replay and give up together.
    """

    def __init__(self, model: Stage) -> None:
        self._model, self._ranks = model, model.mesh.tp
        self._graphs: dict[tuple[int, int], tuple[Tensor, CudaGraph]] = {}
        self._addresses: list[int] = []
        self._is_trusted: bool | None = None
        self.weights_may_move = True
        """Set it between rollouts. Sharded weights are gathered anew for each, and graphs hold their addresses."""

    def run(self, step: Step, inputs: Tensor) -> Tensor:
        """Every call must give the same `step`."""
        if self.weights_may_move:
            before, self._addresses = self._addresses, [weight.data_ptr() for weight in self._model.parameters()]
            if not self._on_all_ranks(before == self._addresses):
                self._graphs.clear()
            self.weights_may_move = False
        if self._is_trusted is None:
            self._is_trusted = self._check(step, inputs)
        return self._replay(step, inputs) if self._is_trusted else step(inputs)

    def _on_all_ranks(self, holds: bool) -> bool:
        return all(self._ranks.gather_objects(holds))

    def _check(self, step: Step, inputs: Tensor) -> bool:
        """Try the first capture, and only if it worked on all ranks, the first replay."""
        expected = step(inputs)

        def captured() -> Tensor:
            self._graph_for(step, inputs)
            return expected

        def passes(name: str, trial: Callable[[], Tensor]) -> bool:
            return self._on_all_ranks(agrees(name, trial, lambda: expected))

        return passes("capturing a CUDA graph", captured) and passes("a CUDA graph", lambda: self._replay(step, inputs))

    def _graph_for(self, step: Step, inputs: Tensor) -> tuple[Tensor, CudaGraph]:
        """A graph, and the buffer that it reads its inputs from."""
        rows, pages = (1 << (size - 1).bit_length() for size in (len(inputs), inputs.shape[1] - FIRST_PAGE))
        if (rows, pages) not in self._graphs:
            buffer = inputs.new_empty(rows, FIRST_PAGE + pages)
            step(_filled(buffer, inputs))  # compiling and the kernels' self-checks cannot be captured
            other = next((graph for _, graph in self._graphs.values()), None)
            # Capture on padding rows only, so that the self-check notices if a replay ignores its new inputs.
            self._graphs[rows, pages] = buffer, CudaGraph(partial(step, buffer.zero_()), other)
        return self._graphs[rows, pages]

    def _replay(self, step: Step, inputs: Tensor) -> Tensor:
        buffer, graph = self._graph_for(step, inputs)
        _filled(buffer, inputs)
        return graph.replay()[: len(inputs)].clone()


def _filled(buffer: Tensor, inputs: Tensor) -> Tensor:
    """A padding row is all zeros, and so writes to the cache's spare page."""
    buffer.zero_()[: len(inputs), : inputs.shape[1]] = inputs
    return buffer
