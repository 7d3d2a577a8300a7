"""The CUDA paths against the CPU: `make test-gpu`. `test_posed_gpu.py` runs them without a GPU."""

import os
import sys

import pytest
import torch
from torch.nn.attention import varlen
from transformers import AutoModelForCausalLM

from nemo_aligner import generate
from nemo_aligner.console import speak
from nemo_aligner.kernels import checked, grouped, head, linear, paged, pointwise
from nemo_aligner.kernels.attention import varlen_agrees
from nemo_aligner.losses.grpo import GRPOLoss, GRPOLossSettings
from nemo_aligner.losses.language import NextTokenLoss
from nemo_aligner.parallel.group import Group
from nemo_aligner.parallel.mesh import World
from nemo_aligner.rollout.builtin import batcher, graphs
from tests.helpers import agents, runs, tiny
from tests.helpers.servers import Server
from tests.kernels.test_fast_paths import LONG_PROMPTS, greedy, responses

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda", 0)
POSED = sys.modules.get("tests.helpers.posed_gpu")
SMALL = {"head_dim": 16, "num_hidden_layers": 2}
BF16 = {"trainer.precision": "bf16-mixed"}
GAP = "rollout/logprob_gap"


@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(9, 3, 64), (8, 8, 128)])
def test_variable_length_attention_passes_its_check(heads, kv_heads, head_dim):
    assert all(varlen_agrees(CUDA, torch.bfloat16, heads, kv_heads, head_dim, sliding) for sliding in (False, True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("heads", [(9, 3, 64), (32, 8, 128), (12, 12, 80)])
def test_paged_attention_passes_its_check(dtype, heads):
    assert paged.kernel_agrees(CUDA, dtype, *heads)


def test_the_fused_weight_gradient_passes_its_check():
    assert linear.accumulates_in_fp32(CUDA)


@pytest.fixture
def bf16_engine(tmp_path):
    return runs.open_engine(tiny.make_model(tmp_path, head_dim=16), World(CUDA), trainable=True, dtype=torch.bfloat16)


def test_compiled_blocks_pass_their_checks_and_take_any_length(bf16_engine):
    loss = GRPOLoss(0.7, GRPOLossSettings(), 100)
    bf16_engine.update(responses([1, -1]), loss)
    with torch.compiler.set_stance("fail_on_recompile"):
        for count in (3, 6, 11):
            bf16_engine.update(responses([1] * count), loss)
    blocks = [each for module in (head, pointwise) for each in vars(module).values() if isinstance(each, checked.fused)]
    assert [block.is_trusted for block in blocks] == [True] * 5


def test_the_host_never_waits_while_micro_batches_run(bf16_engine, monkeypatch):
    samples, loss, execute = responses([1, -1, 2]), GRPOLoss(0.7, GRPOLossSettings(), 100), bf16_engine._execute
    expected = bf16_engine.forward_backward(samples, loss)  # runs the checks, which do wait

    def without_waiting(work):
        torch.cuda.set_sync_debug_mode("error")
        try:
            execute(work)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(bf16_engine, "_execute", without_waiting)
    assert bf16_engine.forward_backward(samples, loss) == pytest.approx(expected, rel=1e-2)


MIXTURE = {"hidden_size": 48, "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


@pytest.mark.parametrize(("family", "precision"), [("llama", 32), ("llama", "bf16-mixed"), ("qwen3_moe", "bf16-mixed")])
def test_cuda_graphs_decode_as_eager_steps_do(tmp_path, monkeypatch, warnings_, family, precision):
    speak(True)
    model = tiny.make_model(tmp_path, family, **SMALL | (MIXTURE if family == "qwen3_moe" else {}))
    keys, replays, replay = greedy(5) | {"trainer.precision": precision}, [], graphs.CudaGraph.replay
    monkeypatch.setattr(graphs.CudaGraph, "replay", lambda self: replays.append(1) or replay(self))
    lines = generate(model, LONG_PROMPTS, overrides=keys)
    assert len(replays) >= max(len(line["token_ids"]) for line in lines) - 1 > 0
    monkeypatch.setattr(batcher, "can_capture", lambda model: False)
    compared = None if precision == 32 else 2  # in bf16, filler rows change the rounding, and then a close choice
    for line, eager in zip(lines, generate(model, LONG_PROMPTS, overrides=keys), strict=True):
        assert line["logprobs"][:compared] == pytest.approx(eager["logprobs"][:compared], abs=0.3 if compared else 1e-3)
    assert not warnings_


def test_graphs_are_right_in_later_rollouts_without_a_new_capture(tmp_path, monkeypatch):
    """Each rollout has new weights, and a cache in other memory."""
    captures, graph = [], graphs.CudaGraph
    monkeypatch.setattr(graphs, "CudaGraph", lambda *arguments: captures.append(1) or graph(*arguments))
    keys = runs.own_keys("grpo", length_params={"min_length": 8, "max_length": 8}, mask_unfinished=False)
    keys |= {"trainer.precision": 32, "model.optim.lr": 1e-2, "trainer.grpo.val_check_interval": 0}
    gaps = runs.series(runs.train("grpo", tiny.make_model(tmp_path / "a", **SMALL), tmp_path / "b", keys).out, GAP)
    assert len(gaps) > 1 and max(gaps) < 1e-3 and len(captures) == 1


@pytest.mark.skipif(bool(POSED), reason="it needs a real capture")
def test_a_spoilt_capture_leaves_the_gpu_usable():
    x, stream = torch.ones(3, device=CUDA), torch.cuda.current_stream()
    with pytest.raises(RuntimeError):
        graphs.CudaGraph(lambda: x * x.sum().item(), None)
    assert torch.cuda.current_stream() == stream and (x + torch.rand_like(x)).min().item() >= 1


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.05)])
def test_an_update_matches_the_cpu(tmp_path, dtype, tolerance):
    model = tiny.make_model(tmp_path, head_dim=16)
    samples = [runs.sample([*range(40), *range(first, first + 9)]) for first in (50, 60, 70)]
    expected = runs.open_engine(model, trainable=True).update(samples, NextTokenLoss())
    actual = runs.open_engine(model, World(CUDA), trainable=True, dtype=dtype).update(samples, NextTokenLoss())
    assert actual == pytest.approx(expected, rel=tolerance)


@pytest.mark.parametrize("algorithm", ["dpo", "kto", "spin", "steerlm2", "distill"])
def test_offline_methods_on_a_mixture_with_lora_match_the_cpu(tmp_path, algorithm):
    model = tiny.make_model(tmp_path / "start", "mixtral", sliding_window=7, num_hidden_layers=2)
    keys = runs.SGD | runs.LORA | {"trainer.max_steps": 2, "model.router_aux_loss_coef": 0.1}
    teacher = {"teacher": tiny.make_model(tmp_path / "teacher", seed=1)} if algorithm == "distill" else {}
    on_gpu = runs.train(algorithm, model, tmp_path / "gpu", keys, **teacher)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: False)
        runs.assert_same_run(on_gpu.out, runs.train(algorithm, model, tmp_path / "cpu", keys, **teacher).out)


def test_greedy_generation_matches_transformers_on_the_cpu(llama):
    keys = {"trainer.precision": 32, "model.inference": {"sampling_params": {"use_greedy": True}}}
    keys["model.inference.length_params.max_length"] = 20
    expected = AutoModelForCausalLM.from_pretrained(llama).generate(torch.tensor([[5, 6, 7]]), max_new_tokens=20)
    assert generate(llama, [[5, 6, 7], [5, 9]], overrides=keys)[0]["token_ids"][:20] == expected[0, 3:].tolist()


def test_ppo_in_bf16_through_a_resume(tmp_path):
    model, keys = tiny.make_model(tmp_path / "start", **SMALL), {"trainer.precision": "bf16-mixed"}
    runs.train("ppo", model, tmp_path / "run", keys, {"exp_manager.max_time_per_run": "00:00:00:00"})
    gaps = runs.series(runs.train("ppo", model, tmp_path / "run", keys).out, "rollout/logprob_gap")
    assert len(gaps) == 3 and max(gaps) < 0.5


@pytest.mark.parametrize("implementation", ["native", "transformers"])
@pytest.mark.parametrize("algorithm", runs.TRAINERS)
def test_every_algorithm_takes_a_step_in_bf16_on_the_fast_paths(tmp_path, warnings_, algorithm, implementation):
    speak(True)
    model = tiny.make_model(tmp_path / "start", **SMALL)
    teacher = {"teacher": tiny.make_model(tmp_path / "teacher", seed=1, **SMALL)} if algorithm == "distill" else {}
    keys = {"trainer.max_steps": 1, "model.implementation": implementation}
    result = runs.train(algorithm, model, tmp_path / "run", BF16, keys, **teacher)
    assert 0 < result.metrics["train/grad_norm"] < 1e4 and result.metrics.get("rollout/logprob_gap", 0) < 0.2
    assert not [each for each in warnings_ if "failed its check" in each]


def test_episodes_continue_from_the_cache(tmp_path):
    agents.assert_plays_on_policy(tiny.make_model(tmp_path / "start", **SMALL), tmp_path / "run")


def test_logits_are_not_rounded_to_bf16():
    generator = torch.Generator().manual_seed(0)
    hidden, weight = (torch.randn(rows, 64, generator=generator).bfloat16() for rows in (30, 500))
    tokens = torch.arange(30)
    expected = (hidden.double() @ weight.double().T).log_softmax(1)[tokens, tokens].float()
    shard = head.VocabularyShard(weight.to(CUDA), 0, Group())
    actual = head.target_logprobs(hidden.to(CUDA), shard, tokens.to(CUDA))[0]
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=1e-3)  # rounded, they would be off by 0.1


def _halved(real):
    return lambda *arguments, **named: real(*arguments, **named) / 2


@pytest.mark.parametrize(
    ("owner", "name", "check"),
    [
        (varlen, "varlen_attn", lambda: varlen_agrees.__wrapped__(CUDA, torch.bfloat16, 4, 2, 64)),
        (paged.PagedAttention, "kernel", lambda: paged.kernel_agrees.__wrapped__(CUDA, torch.bfloat16, 4, 2, 64)),
        (linear, "_accumulate", lambda: linear.accumulates_in_fp32.__wrapped__(CUDA)),
        (linear, "product_into", lambda: linear._multiplies_to_fp32.__wrapped__(CUDA)),
        (torch.nn.functional, "grouped_mm", lambda: grouped._kernel_is_right(CUDA)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_kernel_is_caught_on_any_rank(monkeypatch, warnings_, owner, name, check):
    assert check()
    speak(False)
    monkeypatch.setattr(owner, name, _halved(getattr(owner, name)))
    assert not check() and len(warnings_) == 1


@pytest.mark.skipif(not POSED, reason="only posed tensors are counted")
def test_a_decoding_step_waits_once_and_launches_little_with_every_sampling_setting(tmp_path, monkeypatch):
    counts, launches, step = [], [], batcher.Batcher.step

    def counted(self):
        POSED.waits.clear()
        POSED.launches.clear()
        step(self)
        launches.append(POSED.launches.copy())
        counts.append(dict(POSED.waits))

    monkeypatch.setattr(batcher.Batcher, "step", counted)
    keys = {
        "sampling_params": {"top_p": 0.9, "repetition_penalty": 1.2},
        "length_params": {"min_length": 12, "max_length": 12},
    }
    generate(tiny.make_model(tmp_path, **SMALL), [[5, 6, 7], [5, 9]], overrides=BF16 | {"model.inference": keys})
    # The first two run the kernels' checks. A thirteenth reads the last token, since the host is a step ahead.
    assert [sum(each.values()) for each in counts[2:]] == [1] * 11, counts
    assert all(each["graph"] == 1 and each.total() <= 90 for each in launches[2:-1]), launches


@pytest.mark.skipif(not POSED, reason="only posed tensors are counted")
def test_a_layer_of_128_experts_takes_few_launches_and_never_waits(tmp_path):
    sizes = {"hidden_size": 48, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 16}
    model = tiny.make_model(tmp_path, "qwen3_moe", **SMALL | sizes | {"num_hidden_layers": 1})
    engine = runs.open_engine(model, World(CUDA), trainable=True, dtype=torch.bfloat16)
    samples, loss, execute = responses([1, -1]), GRPOLoss(0.7, GRPOLossSettings(), 100), engine._execute
    engine.forward_backward(samples, loss)  # runs the checks
    (layer,), launched, waited = engine.model.blocks, [], []
    layer.mlp.register_forward_pre_hook(lambda *_: POSED.launches.clear())
    layer.mlp.register_forward_hook(lambda *_: launched.append(POSED.launches.copy()))
    engine._execute = lambda work: (POSED.waits.clear(), execute(work), waited.extend(POSED.waits))[1]
    engine.forward_backward(samples, loss)
    assert launched[0].total() <= 20 and not waited, launched[0]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize(
    "sizes",
    [
        runs.layout(tp=2, sequence_parallel=True),
        runs.layout(pp=2),
        runs.layout(pp=2) | {"trainer.ppo.trt_llm.reshard": True},
        runs.layout(dp=2),
        runs.layout(dp=2, shard_weights=True),
        runs.layout(cp=2, shard_weights=True, micro_batch_tokens=8),
    ],
)
def test_nccl_layouts_match_one_gpu(llama, tmp_path, sizes):
    alone = runs.train("ppo", llama, tmp_path / "alone", runs.SGD)
    runs.assert_same_run(runs.train("ppo", llama, tmp_path / "two", runs.SGD, sizes).out, alone.out)


@pytest.mark.skipif(bool(POSED), reason="the server would not pose")
@pytest.mark.parametrize("gpu", [0, 1], ids=["gloo-on-one-gpu", "nccl-between-two"])
def test_rollouts_from_a_server_match_the_trainers_own(llama, tmp_path, monkeypatch, gpu):
    if gpu >= torch.cuda.device_count():
        pytest.skip("needs two GPUs")
    alone = runs.train("grpo", llama, tmp_path / "alone", runs.SGD)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible.split(",")[gpu] if visible else str(gpu))
    with Server("generate", llama, "trainer.precision=32") as server:
        served = runs.train("grpo", llama, tmp_path / "served", runs.SGD, {"model.grpo.generation_url": server.url})
    runs.assert_same_run(served.out, alone.out)
