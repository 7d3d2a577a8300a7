"""The result depends on the data, the seed and the global batch, and on nothing else."""

import functools
import multiprocessing
import os
import signal
from types import SimpleNamespace

import pytest
import torch

from nemo_aligner import trainers
from nemo_aligner.engine.torch.engine import TorchEngine
from nemo_aligner.kernels import linear
from nemo_aligner.losses.language import NextTokenLoss
from nemo_aligner.parallel.launch.job import launch
from tests.helpers import runs
from tests.helpers.runs import SGD, layout

LAYOUTS = {
    "tp2": layout(tp=2),
    "tp2-sequence": layout(tp=2, sequence_parallel=True, activations_checkpoint_granularity="full"),
    "pp2": layout(pp=2),
    "pp3": layout(pp=3, micro_batch_size=1),
    "dp2": layout(dp=2),
    "2x2x2": layout(2, 2, 2, sequence_parallel=True),
    "micro-batch-1": layout(micro_batch_size=1),
    "micro-batch-2": layout(micro_batch_size=2, forward_micro_batch_size=3),
    "micro-batch-4": layout(micro_batch_size=4, activations_checkpoint_granularity="selective"),
    "40-tokens": layout(micro_batch_tokens=40),
    "no-sharing": layout(share_prefixes=False),
}
RL = {
    "model.global_batch_size": 4,
    "model.ppo.entropy_bonus": 0.01,
    "model.ppo.sampling_params.temperature": 0.6,
    "model.optim.lr": 0.01,
    "critic.optim.lr": 0.01,
}
WARM = {"sampling_params": {"temperature": 0.6}}
OWN_KEYS = {
    "ppo": RL,
    "dpo": {"model.dpo.sft_loss_weight": 0.01},
    "spin": {"trainer.spin.limit_train_batches": 2, "model.spin.ref_policy_kl_penalty": [0.05, 0.1, 0.2]},
    "distill": {"model.data.top_k": 7, "model.knowledge_distillation.sft_loss_weight": 0.3},
    "steerlm2": {"model.optim.lr": 0.01},
    "grpo": {"model.global_batch_size": 7, "model.optim.lr": 0.01} | runs.own_keys("grpo", kl_penalty=0.1, **WARM),
    "chord": runs.own_keys("chord", expert_batch_size=3, mu_warmup_steps=1, mu_decay_steps=3, mu_peak=1, **WARM),
    "reinforce": runs.own_keys("reinforce", **WARM),
    "rs": runs.own_keys("rs", top_n_rollouts=2, **WARM),
}
TUNINGS = {"full": {}, "lora": runs.LORA}
EVERY_AXIS = ["tp2-sequence", "pp2", "dp2", "micro-batch-2"]
BASIC = ["sft", "rm", "ppo"]  # between them, they use each part of the engine that a layout can get wrong


def train_and_die(algorithm, model, out, *arguments, **named):
    def step(self, real=TorchEngine.step):
        metrics = real(self)
        if 2 in runs.series(out, "step"):
            runs.wait_until((out / "checkpoints/step_00000002").exists)  # it is written in the background
            os.kill(os.getpid(), signal.SIGKILL)
        return metrics

    TorchEngine.step = step
    torch.set_num_threads(1)
    runs.train(algorithm, model, out, *arguments, **named)


def killed_in_step_3(*arguments, **named):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["nemo_aligner.parallel.launch.preload"])
    process = context.Process(target=train_and_die, args=arguments, kwargs=named)
    process.start()
    process.join(120)
    assert process.exitcode == -signal.SIGKILL


@pytest.fixture(scope="module")
def run(llama, gpt2, teacher, reward_model, tmp_path_factory):
    def train(algorithm, family, *overrides, rows=None, out=None, start=runs.train):
        model = {"llama": llama, "gpt2": gpt2}[family]
        others = {("ppo", "llama"): {"reward": reward_model}, ("distill", "llama"): {"teacher": teacher}}
        out = out or tmp_path_factory.mktemp("run")
        saves = {f"trainer.{runs.section(algorithm)}.save_interval": 2}
        start(
            algorithm,
            model,
            out,
            *[SGD, saves, OWN_KEYS.get(algorithm, {}), *overrides],
            rows=rows,
            val=runs.ROWS[algorithm](5, seed=1),
            **others.get((algorithm, family), {}),
        )
        return out

    train.alone = functools.cache(lambda algorithm, family, tuning="full": train(algorithm, family, TUNINGS[tuning]))
    return train


@pytest.mark.parametrize("name", [*EVERY_AXIS, "killed"])
@pytest.mark.parametrize(
    ("algorithm", "tuning"),
    [
        pytest.param(algorithm, tuning, marks=() if tuning == "full" or algorithm in BASIC else pytest.mark.exhaustive)
        for algorithm in runs.TRAINERS
        for tuning in TUNINGS
    ],
)
def test_every_algorithm_matches_one_uninterrupted_process(run, tmp_path, algorithm, tuning, name):
    """The kill comes in step 3, after SPIN's first iteration has ended and been saved."""
    if name == "killed":
        run(algorithm, "llama", TUNINGS[tuning], out=tmp_path, start=killed_in_step_3)
        assert runs.series(tmp_path, "step") == [0, 1, 2] and (tmp_path / "checkpoints/step_00000002").exists()
    out = run(algorithm, "llama", TUNINGS[tuning], LAYOUTS.get(name, {}), out=tmp_path)
    runs.assert_same_run(out, run.alone(algorithm, "llama", tuning), exact=name == "killed")
    assert max(runs.series(out, "rollout/logprob_gap"), default=0) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", runs.TRAINERS)
def test_accumulation_and_ranks_change_neither_the_loss_nor_the_gradient(run, algorithm):
    """Eight rows of very unequal length, in one update whose gradient is read off the weights."""
    keys = runs.one_step(algorithm) | {"model.micro_batch_tokens": 100_000}
    if algorithm in runs.GROUPED:
        keys |= {f"model.{algorithm}.num_rollout_samples": 8}
    if algorithm in ("grpo", "ppo"):
        keys |= {"model.global_batch_size": 24 if algorithm == "grpo" else 8}

    def update(sizes):
        out = run(algorithm, "llama", keys, sizes)
        assert runs.series(out, "train/consumed_samples") == [8] and runs.series(out, "train/grad_norm")[0] > 1e-2
        losses = [loss for name in ("train/loss", "train/critic_loss") for loss in runs.series(out, name)]
        return losses, {name: weight / runs.STEP_RATE for name, weight in runs.weights(out / "model").items()}

    whole = update({})
    for sizes in (layout(micro_batch_size=4), layout(micro_batch_size=1), layout(dp=2)):
        torch.testing.assert_close(update(sizes), whole, rtol=1e-5, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(LAYOUTS.keys() - EVERY_AXIS))
@pytest.mark.parametrize("algorithm", BASIC)
def test_further_layouts(run, algorithm, name):
    runs.assert_same_run(run(algorithm, "llama", LAYOUTS[name]), run.alone(algorithm, "llama"))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["tp2", "pp3", "2x2x2"])
@pytest.mark.parametrize("algorithm", BASIC)
def test_gpt2_with_its_biases_and_learned_positions(run, algorithm, name):
    runs.assert_same_run(run(algorithm, "gpt2", LAYOUTS[name]), run.alone(algorithm, "gpt2"))


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "family"), [("dpo", "gpt2"), ("ppo", "llama")])
def test_lora_on_every_axis_at_once(run, algorithm, family):
    reshard = {"trainer.ppo.trt_llm.reshard": True} if algorithm == "ppo" else {}
    out = run(algorithm, family, runs.LORA, layout(2, 2, 2), reshard)
    runs.assert_same_run(out, run.alone(algorithm, family, "lora"))


@pytest.mark.parametrize("tuning", TUNINGS)
@pytest.mark.parametrize("algorithm", runs.TRAINERS)
def test_the_steps_move_the_weights_far_more_than_the_tolerance(run, llama, algorithm, tuning):
    name = "model.layers.2.mlp.up_proj.weight"
    moved = runs.weights(run.alone(algorithm, "llama", tuning) / "model")[name] - runs.weights(llama)[name]
    assert moved.abs().max() > 1e-4


@pytest.mark.parametrize("sizes", [layout(pp=3), layout(2, 2)], ids=["pp3", "tp2-pp2"])
def test_resharded_rollouts_follow_the_updates(run, sizes):
    out = run("ppo", "llama", sizes, {"trainer.ppo.trt_llm.reshard": True})
    runs.assert_same_run(out, run.alone("ppo", "llama"))
    assert max(runs.series(out, "rollout/logprob_gap")) < 1e-4


def test_the_critic_may_have_another_layout(run):
    critic = {"critic.tensor_model_parallel_size": 1, "critic.pipeline_model_parallel_size": 2}
    runs.assert_same_run(run("ppo", "llama", layout(tp=2), critic), run.alone("ppo", "llama"))


@pytest.mark.parametrize("algorithm", [*BASIC, "kto"])
def test_a_rank_without_rows_in_a_step(run, algorithm):
    rows = runs.ROWS[algorithm](9)  # the second step has one row
    runs.assert_same_run(run(algorithm, "llama", layout(dp=3), rows=rows), run(algorithm, "llama", rows=rows))


def train_in_turn(trainings, world):
    trainers.launch = lambda work, *_: work(world)
    for train in trainings:
        train()


def on_the_same_ranks(run, sizes, cases, rows=None):
    """Train each (algorithm, tuning) in one job, which saves starting ranks. Each must equal its run in one process."""
    trainings, outs = [], {}

    def later(*arguments, **named):
        trainings.append(functools.partial(runs.train, *arguments, **named))

    for algorithm, tuning in cases:
        some = rows and runs.ROWS[algorithm](rows)
        alone = run(algorithm, "llama", TUNINGS[tuning], rows=some) if some else run.alone(algorithm, "llama", tuning)
        outs[run(algorithm, "llama", TUNINGS[tuning], sizes, rows=some, start=later)] = alone
    launch(functools.partial(train_in_turn, trainings), sizes["trainer.devices"])
    for out, alone in outs.items():
        runs.assert_same_run(out, alone)
        assert max(runs.series(out, "rollout/logprob_gap"), default=0) < 1e-4


SPLIT_AND_SHARDED = {
    "cp2": layout(cp=2),
    "cp3": layout(cp=3),
    "sharded-dp2": layout(dp=2, shard_weights=True),
    "sharded-dp3": layout(dp=3, shard_weights=True),
    "cp2-tp2-sharded-dp2": layout(tp=2, cp=2, dp=2, shard_weights=True),
}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.slow if sizes["trainer.devices"] == 2 else pytest.mark.exhaustive)
        for name, sizes in SPLIT_AND_SHARDED.items()
    ],
)
def test_every_algorithm_with_context_parallelism_and_sharded_weights(run, name):
    on_the_same_ranks(run, SPLIT_AND_SHARDED[name], [(algorithm, "full") for algorithm in runs.TRAINERS])


def test_sharded_ranks_without_rows_in_a_step(run):
    cases = [("ppo", "lora"), ("kto", "full"), ("grpo", "full")]
    on_the_same_ranks(run, layout(dp=2, shard_weights=True), cases, rows=9)  # the last step has one row


@pytest.mark.slow
def test_lora_with_context_parallelism_and_sharded_weights(run):
    cases = [(algorithm, "lora") for algorithm in ("ppo", "dpo", "spin", "distill")]
    on_the_same_ranks(run, layout(cp=2, pp=2, shard_weights=True), cases)


def rewards_one_response(prompts):
    return [1, *[None] * (len(prompts) - 1)]


rewards_one_response.whole_batch = True


def test_a_rank_whose_responses_are_all_unusable(llama, tmp_path):
    def train(name, sizes):
        return runs.train("rs", llama, tmp_path / name, SGD, sizes, reward=rewards_one_response).out

    runs.assert_same_run(train("two", layout(dp=2)), train("one", {}))
    assert min(runs.series(tmp_path / "two", "train/grad_norm")) > 0


@pytest.mark.slow
def test_bf16_trains_on_every_axis(run):
    out = run("ppo", "llama", LAYOUTS["2x2x2"], {"trainer.precision": "bf16-mixed"})
    assert 1e-4 < max(runs.series(out, "rollout/logprob_gap")) < 0.5
    out = run("sft", "llama", LAYOUTS["2x2x2"], {"trainer.precision": "bf16-mixed"})
    for name in ("train/loss", "train/grad_norm"):
        assert runs.series(out, name) == pytest.approx(runs.series(run.alone("sft", "llama"), name), rel=0.05)


def held_elements(model, keys, world):
    engine = runs.open_engine(model, world, trainable=True, **keys)
    return world.group.gather_objects(sum(piece.data.numel() for piece in engine.state()))


@pytest.mark.parametrize("keys", [{}, {"tensor_model_parallel_size": 3}], ids=["dp3", "tp3"])
def test_each_rank_holds_its_share_of_the_optimiser_state(llama, keys):
    whole = 3 * sum(map(torch.numel, runs.weights(llama).values()))  # masters and two moments
    assert max(launch(functools.partial(held_elements, llama, keys), 3)) < 0.36 * whole


def order_of_a_backward_pass(folder, world):
    """Each all-reduce that was started without waiting, each weight gradient, and each wait."""
    events, all_reduce, add = [], torch.distributed.all_reduce, linear.add_outer_product

    def recorded(tensor, async_op=False, **named):
        if pending := all_reduce(tensor, async_op=async_op, **named):
            events.append("<")
            return SimpleNamespace(wait=lambda: (events.append(">"), pending.wait()))

    engine = runs.open_engine(folder, world, trainable=True, tensor_model_parallel_size=2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.distributed, "all_reduce", recorded)
        patch.setattr(linear, "add_outer_product", lambda *arguments: (events.append("w"), add(*arguments)))
        engine.forward_backward([runs.sample(range(10, 30))], NextTokenLoss())
    return "".join(events), len(engine.model.blocks)


def test_tensor_parallel_ranks_compute_weight_gradients_while_they_sum_input_gradients(llama):
    events, layers = launch(functools.partial(order_of_a_backward_pass, llama), 2)
    assert events == "<ww>w<w>" * layers  # the MLP's two matrices, attention's output, and its input projection
