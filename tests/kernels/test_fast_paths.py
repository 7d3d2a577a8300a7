"""The GPU's fast paths, as far as a CPU can run them, and the work that a step must not do."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from nemo_aligner import generate
from nemo_aligner.batch.tree import pack
from nemo_aligner.console import speak
from nemo_aligner.kernels import checked, head, pointwise, prepacked
from nemo_aligner.kernels.attention import TreeAttention
from nemo_aligner.kernels.linear import linear
from nemo_aligner.losses.base import Objective
from nemo_aligner.losses.grpo import GRPOLoss, GRPOLossSettings
from nemo_aligner.losses.language import NextTokenLoss
from nemo_aligner.losses.policy_gradient import RolloutSample
from nemo_aligner.losses.preference import PreferenceLoss, PreferenceSettings, ReferencedSample
from nemo_aligner.models.decoder.forward_pass import Pass
from nemo_aligner.models.decoder.stage import Decoder
from nemo_aligner.parallel.launch.job import launch
from nemo_aligner.parallel.mesh import Mesh
from nemo_aligner.parallel.region import TensorRegion
from tests.helpers import runs, tiny

LONG_PROMPTS = [list(range(10, 10 + length)) for length in (130, 130, 130, 64, 64, 63, 5, 130)]


def greedy(slots):
    inference = {"sampling_params": {"use_greedy": True}, "length_params": {"max_length": 70}}
    return {"model.inference": inference | {"rollout_micro_batch_size": slots}}


def responses(advantages):
    samples = [runs.sample([*range(20), *range(30 + 9 * i, 39 + 9 * i)], 20) for i in range(len(advantages))]
    return [
        sample.extended(RolloutSample, advantage=advantage, sampler_logprobs=torch.full((9,), -5.0))
        for sample, advantage in zip(samples, advantages, strict=True)
    ]


@pytest.mark.parametrize(("family", "changes"), [("llama", {}), ("mistral", {"sliding_window": 40})])
def test_responses_that_share_pages_match_transformers(tmp_path, monkeypatch, family, changes):
    monkeypatch.setattr(prepacked, "SMALLEST", 0)
    folder = tiny.make_model(tmp_path, family, **changes)
    model = AutoModelForCausalLM.from_pretrained(folder)
    keys = {"model.inference": {"length_params": {"max_length": 70}, "rollout_micro_batch_size": 3}}
    keys |= {"model.inference.sampling_params.end_strings": ["why"]}
    lines = generate(folder, LONG_PROMPTS, overrides=keys)
    assert len({len(line["token_ids"]) for line in lines}) > 1
    for prompt, line in zip(LONG_PROMPTS, lines, strict=True):
        expected = runs.transformers_logprobs(model, prompt + line["token_ids"])[len(prompt) - 1 :]
        assert line["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)


def test_prepacked_weights_follow_every_update(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(prepacked, "SMALLEST", 0)
    gaps = runs.series(runs.train("grpo", llama, tmp_path, {"model.optim.lr": 1e-2}).out, "rollout/logprob_gap")
    assert len(gaps) > 1 and max(gaps) < 1e-4


def test_responses_without_an_advantage_skip_the_backward_pass(llama):
    def update(loss):
        engine = runs.open_engine(llama, trainable=True)
        with FlopCounterMode(display=False) as counter:
            metrics = engine.forward_backward(responses([0, 0, 1.5, 0, 0, 0, -1.5, 0]), loss)
        return metrics, [bucket.grads for bucket in engine.optimizer.buckets], counter.get_total_flops()

    loss = GRPOLoss(1.0, GRPOLossSettings(), 100)
    *actual, flops = update(loss)
    loss.has_gradient = lambda sample: True
    *expected, all_flops = update(loss)
    torch.testing.assert_close(actual, expected, **runs.TOLERANCE)
    assert flops < 0.85 * all_flops


@pytest.mark.parametrize("method", ["sft", "dpo", "grpo"])
def test_a_micro_batch_never_reads_a_value_on_the_host(llama, monkeypatch, method):
    """Tensors on the meta device have no values, so anything that would wait for a GPU raises."""
    monkeypatch.setitem(head.TILE_LOGITS, "meta", 1000)
    pair = [
        each.extended(ReferencedSample, chosen=not side, pair=0, reference=-9.0)
        for side, each in enumerate(responses([0, 0]))
    ]
    samples, loss = {
        "sft": (pair, NextTokenLoss()),
        "dpo": (pair, PreferenceLoss(PreferenceSettings())),
        "grpo": (responses([1, -1]), GRPOLoss(0.7, GRPOLossSettings(), 100)),
    }[method]
    mesh = Mesh(torch.device("meta"))
    decoder, batch = (
        Decoder(runs.open_engine(llama).source.spec, mesh, torch.bfloat16),
        pack(samples, True, mesh.device),
    )
    for weight in decoder.weights():
        weight.requires_grad_().sink = torch.empty_like(weight, dtype=torch.float32)
    region = TensorRegion(mesh.tp, len(batch.tokens))
    hidden = decoder(
        Pass(batch.tokens, batch.positions, TreeAttention(batch.segments), region, wanted=batch.sources), None
    )
    Objective(loss, loss.counts(samples))(decoder.head(hidden, batch, loss.needs))[0].backward()
    assert decoder.norm.weight.grad is not None


@pytest.mark.slow
def test_pointwise_blocks_compile_whole_and_not_again_for_a_new_length(tmp_path, monkeypatch, warnings_):
    speak(True)
    model = tiny.make_model(tmp_path, head_dim=16)
    batches = [responses(advantages) for advantages in ([1, -1], [1, 2, 3], [1] * 6, [-1] * 11)]
    loss = GRPOLoss(0.7, GRPOLossSettings(), 100)

    def metrics():
        engine = runs.open_engine(model, trainable=True)
        for batch in batches:
            yield engine.update(batch, loss)

    expected, counter, compile_ = list(metrics()), CompileCounterWithBackend("inductor"), torch.compile
    monkeypatch.setattr(torch, "compile", lambda function: compile_(function, backend=counter, fullgraph=True))
    monkeypatch.setattr(checked, "compiles", lambda x: True)
    tiles = head._tiles
    monkeypatch.setattr(head, "_tiles", lambda *a: ((tile, logits, None, None) for tile, logits, *_ in tiles(*a)))
    for module in (head, pointwise):
        for name, block in list(vars(module).items()):
            if isinstance(block, checked.fused):
                monkeypatch.setattr(module, name, checked.fused(block.portable))
    compiled = []
    for actual, wanted in zip(metrics(), expected, strict=True):
        assert actual == pytest.approx(wanted, rel=1e-3, abs=1e-5)
        compiled.append(counter.frame_count)
    assert not warnings_ and 5 <= compiled[0] == compiled[-1]


@pytest.mark.slow
def test_the_compiled_head_follows_its_temperature(monkeypatch):
    monkeypatch.setattr(checked, "compiles", lambda x: True)
    statistics, logits = checked.fused(head._statistics.portable), torch.randn(18, 64)
    for scale in (1.5, 1.0, 0.5):  # the second would make it a variable, and the third be given the second's code
        arguments = logits, scale, False, None, None
        torch.testing.assert_close(statistics(*arguments), statistics.portable(*arguments))
    assert statistics.is_trusted


def test_products_stay_in_fp32_in_either_library():
    weight, x, grad = (torch.randn(shape) for shape in ((300, 256), (70, 256), (70, 300)))
    sink, before = torch.ones_like(weight), torch.backends.mkldnn.matmul.fp32_precision
    y = linear(x.requires_grad_(), weight, None, sink)
    y.backward(grad)
    x64, weight64, grad64 = (each.detach().double() for each in (x, weight, grad))
    expected = [x64 @ weight64.T, grad64 @ weight64, 1 + grad64.T @ x64]
    torch.testing.assert_close([each.double() for each in (y, x.grad, sink)], expected, rtol=0, atol=2e-4)
    assert torch.backends.mkldnn.matmul.fp32_precision == before


def swap_large_shards(world):
    group, rows = world.group, 300_000  # more than one portion
    whole = torch.arange(3 * rows * 2).view(-1, 2)
    own, mine = slice(group.rank * rows, (group.rank + 1) * rows), whole * (group.rank + 1)
    assert torch.equal(group.gather(whole[own]), whole)
    assert torch.equal(group.sum_scatter(mine), 6 * whole[own]) and torch.equal(mine, whole * (group.rank + 1))
    group.gather(group.sum_scatter(mine, out=mine[own]), out=mine)
    return group.gather_objects(torch.equal(mine, 6 * whole))


def test_large_shards_are_gathered_and_summed_over_three_ranks():
    assert launch(swap_large_shards, 3) == [True] * 3


def sum_a_large_tensor(world):
    whole = torch.arange(600_001 * 2).view(-1, 2)  # more than two portions
    return world.group.gather_objects(torch.equal(world.group.sum_(whole * (world.group.rank + 1)), 3 * whole))


def test_a_large_tensor_is_summed_over_two_ranks():
    assert launch(sum_a_large_tensor, 2) == [True] * 2
