"""Decoding steps as CUDA graphs. Launching a step's kernels one by one takes longer than running them."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from nemo_aligner.kernels.checked import agrees
from nemo_aligner.kernels.paged import kernel_agrees
from nemo_aligner.models.decoder.base import Stage
from nemo_aligner.models.decoder.block import Block
from nemo_aligner.models.decoder.experts import waits_for_device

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
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, other._graph.pool() if other else None, capture_error_mode="thread_local"):
            self._output = work()

    def replay(self) -> Tensor:
        self._graph.replay()
        return self._output


class Graphs:
    """Runs decoding steps as CUDA graphs, one for each batch size and page count, both padded to powers of two.

    They last for as long as the weights stay where they are. Under tensor parallelism they contain collectives, so all
    ranks capture, replay and give up together.
    """

    def __init__(self, model: Stage, step: Step) -> None:
        self._model, self._step, self._ranks = model, step, model.mesh.tp
        self._graphs: dict[tuple[int, int], tuple[Tensor, CudaGraph]] = {}
        self._addresses: list[int] = []
        self._is_trusted: bool | None = None

    def follow_weights(self) -> None:
        """Drop the graphs if a weight has moved, as sharded ones do. Call it before each rollout. It is collective."""
        before, self._addresses = self._addresses, [weight.data_ptr() for weight in self._model.parameters()]
        if not self._on_all_ranks(before == self._addresses):
            self._graphs.clear()

    def __call__(self, inputs: Tensor) -> Tensor:
        if self._is_trusted is None:
            self._is_trusted = self._check(inputs)
        return self._replay(inputs) if self._is_trusted else self._step(inputs)

    def _on_all_ranks(self, holds: bool) -> bool:
        return all(self._ranks.gather_objects(holds))

    def _check(self, inputs: Tensor) -> bool:
        """Try the first capture, and only if it worked on all ranks, the first replay."""
        expected = self._step(inputs)

        def captured() -> Tensor:
            self._graph_for(inputs)
            return expected

        def passes(name: str, trial: Callable[[], Tensor]) -> bool:
            return self._on_all_ranks(agrees(name, trial, lambda: expected))

        return passes("capturing a CUDA graph", captured) and passes("a CUDA graph", partial(self._replay, inputs))

    def _graph_for(self, inputs: Tensor) -> tuple[Tensor, CudaGraph]:
        """A graph, and the buffer that it reads its inputs from. A padding row is all zeros."""
        rows, pages = (1 << (size - 1).bit_length() for size in (len(inputs), inputs.shape[1] - 2))
        if (rows, pages) not in self._graphs:
            # Capture on padding rows only, so that the self-check notices if a replay ignores its new inputs.
            work = partial(self._step, buffer := inputs.new_zeros(rows, 2 + pages))
            work()  # warm-up: compiling and the fast kernels' self-checks cannot be captured
            other = next((graph for _, graph in self._graphs.values()), None)
            self._graphs[rows, pages] = buffer, CudaGraph(work, other)
        return self._graphs[rows, pages]

    def _replay(self, inputs: Tensor) -> Tensor:
        buffer, graph = self._graph_for(inputs)
        buffer.zero_()[: len(inputs), : inputs.shape[1]] = inputs
        return graph.replay()[: len(inputs)].clone()
