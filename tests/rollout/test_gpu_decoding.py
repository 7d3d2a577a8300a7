"""What decoding does only on a GPU, run on a CPU: the host one step ahead, and stand-ins for CUDA graphs."""

from functools import partial

import numpy as np
import pytest
import torch

from nemo_aligner import generate
from nemo_aligner.batch.sample import ints
from nemo_aligner.console import speak
from nemo_aligner.engine.settings import LayoutSettings
from nemo_aligner.parallel.divided import Divided
from nemo_aligner.parallel.launch.job import launch
from nemo_aligner.rollout.base import Request, Sampling, Stopping
from nemo_aligner.rollout.builtin import batcher, graphs
from nemo_aligner.rollout.builtin.sampler import pretrained_batcher
from nemo_aligner.rollout.decoding import Decoding, StopRule
from tests.helpers import agents, runs
from tests.kernels.test_fast_paths import LONG_PROMPTS, greedy

SAMPLINGS = Sampling(), Sampling(temperature=0.7, top_p=0.9, repetition_penalty=1.5), Sampling(use_greedy=True)


def open_batcher(folder, world, slots, tp=1):
    source, layout = runs.open_engine(folder).source, LayoutSettings(tensor_model_parallel_size=tp)
    return pretrained_batcher(source, world, layout, torch.float32, slots, StopRule(source.files.tokenizer()))


def mixed_requests(seed, count=14):
    """Requests that differ in everything, as a server gets them."""
    rng, requests = np.random.default_rng(seed), []
    for index in range(count):
        limit, stop_ids = int(rng.integers(1, 40)), tuple(range(10, 10 + 20 * int(rng.integers(3))))
        stopping = Stopping(limit, int(rng.integers(1, limit + 1)) if index % 3 else 1, stop_ids, ("th",))
        prompt = ints(range(10, 10 + int(rng.choice([3, 60, 64, 120]))))
        requests.append(Request(prompt, index, SAMPLINGS[rng.integers(3)], stopping))
    return requests


def tokens_of(backend, requests):
    return [each.tokens.tolist() for each in backend.complete(Divided.of(requests, backend.mesh.world), 0).own]


@pytest.mark.parametrize("seed", range(3))
def test_a_host_that_runs_ahead_gives_each_request_what_it_would_get_alone(llama, seed):
    def both(world):
        requests, backend = mixed_requests(seed), open_batcher(llama, world, 5)
        alone = [tokens_of(backend, [each])[0] for each in requests]
        backend.runs_ahead = True
        work = [Decoding(*each) for each in enumerate(requests)]
        for index, each in enumerate(work):  # they arrive while others decode, and every fifth is cancelled
            backend.add([each])
            backend.step()
            backend.step()
            each.cancelled = index % 5 == 4
        while backend.busy:
            backend.step()
        return alone, work

    alone, work = launch(both, 1)
    assert any(each.stopped for each in work) and not all(each.stopped or each.cancelled for each in work)
    for expected, each in zip(alone, work, strict=True):
        assert each.tokens == expected[: len(each.tokens) if each.cancelled else None]


def test_episodes_continue_from_the_cache_when_the_host_runs_ahead(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(batcher.Batcher, "runs_ahead", property(lambda self: True, lambda self, value: None), False)
    agents.assert_plays_on_policy(llama, tmp_path)


def test_finished_sequences_give_their_pages_back(llama):
    def largest_pool(count, world):
        backend, sizes = open_batcher(llama, world, 2), []
        backend.add([Decoding(n, Request(ints([10 + n] * 100), n, Sampling(), Stopping(3))) for n in range(count)])
        while backend.busy:
            backend.step()
            sizes.append(len(backend.cache.pool(0, None).keys))
        assert sizes[-1] == 1
        return max(sizes)

    assert launch(partial(largest_pool, 2), 1) == launch(partial(largest_pool, 20), 1)


class Recording:
    """A graph that reads its inputs from the same memory on each replay, and writes to the same output."""

    def __init__(self, work, other):
        self.work, self.output = work, None

    def replay(self):
        self.output = self.work() if self.output is None else self.output.copy_(self.work())
        return self.output


class WrongGraph(Recording):
    def replay(self):
        return super().replay() / 2


class Frozen:
    def __init__(self, work, other):
        output = work()
        self.replay = lambda: output


def uncapturable(work, other):
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize("graph", [Recording, Frozen, uncapturable])
def test_graphs_decode_as_eager_steps_do_or_are_given_up(llama, monkeypatch, warnings_, graph):
    speak(True)
    expected = generate(llama, LONG_PROMPTS, overrides=greedy(5))
    monkeypatch.setattr(batcher, "can_capture", lambda model: True)
    monkeypatch.setattr(graphs, "CudaGraph", graph)
    lines = generate(llama, LONG_PROMPTS, overrides=greedy(5))
    assert [line["token_ids"] for line in lines] == [line["token_ids"] for line in expected]
    assert len(warnings_) == (graph is not Recording)


def test_graphs_outlive_a_rollout_until_the_weights_move(llama, monkeypatch):
    captures = []
    monkeypatch.setattr(batcher, "can_capture", lambda model: True)
    monkeypatch.setattr(graphs, "CudaGraph", lambda *arguments: captures.append(1) or Recording(*arguments))

    def counts(world):
        backend, seen = open_batcher(llama, world, 5), []
        for moves in (False, False, True):
            weight = backend.model.norm.weight
            weight.data = weight.data.clone() if moves else weight.data
            seen.append((tokens_of(backend, mixed_requests(0)), len(captures)))
            backend.release()
        return seen

    (tokens, first), *later = launch(counts, 1)
    assert first > 1 and later == [(tokens, first), (tokens, 2 * first)]


def decode_with_graphs_on_two_ranks(folder, world):
    """For each kind of graph on the second rank: whether the tokens were right, and whether graphs were kept."""
    expected, results = tokens_of(open_batcher(folder, world, 5, tp=2), mixed_requests(0, 3)), []
    for graph in (Recording, WrongGraph, uncapturable):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(batcher, "can_capture", lambda model: True)
            patch.setattr(graphs, "CudaGraph", graph if world.group.rank else Recording)
            backend = open_batcher(folder, world, 5, tp=2)
            results.append((tokens_of(backend, mixed_requests(0, 3)) == expected, backend.graphs._is_trusted))
    return world.group.gather_objects(results)


def test_tensor_parallel_ranks_keep_or_give_up_their_graphs_together(llama):
    results = launch(partial(decode_with_graphs_on_two_ranks, llama), 2)
    assert results == [[(True, True), (True, False), (True, False)]] * 2
