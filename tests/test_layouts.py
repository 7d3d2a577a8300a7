"""The result depends on the data, the seed and the global batch, and on nothing else."""

import functools

import pytest
import torch

from nemo_aligner.parallel.launch import launch
from tests import runs
from tests.runs import SGD, layout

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


@pytest.fixture(scope="module")
def run(llama, gpt2, reward_model, tmp_path_factory):
    def train(algorithm, family, *overrides, rows=None):
        model = {"llama": llama, "gpt2": gpt2}[family]
        reward = {"reward": reward_model} if (algorithm, family) == ("ppo", "llama") else {}
        settings = [SGD, RL if algorithm == "ppo" else {}, *overrides]
        validation = runs.ROWS[algorithm](5, seed=1)
        return runs.train(
            algorithm, model, tmp_path_factory.mktemp("run"), *settings, rows=rows, val=validation, **reward
        ).out

    train.alone = functools.cache(train)
    return train


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("algorithm", runs.TRAINERS)
def test_three_steps_match_one_process(run, algorithm, name):
    runs.assert_same_run(run(algorithm, "llama", LAYOUTS[name]), run.alone(algorithm, "llama"))


@pytest.mark.parametrize("name", ["tp2", "pp3", "2x2x2"])
@pytest.mark.parametrize("algorithm", runs.TRAINERS)
def test_gpt2_with_its_biases_and_learned_positions(run, algorithm, name):
    runs.assert_same_run(run(algorithm, "gpt2", LAYOUTS[name]), run.alone(algorithm, "gpt2"))


@pytest.mark.parametrize("algorithm", runs.TRAINERS)
def test_the_steps_move_the_weights_far_more_than_the_tolerance(run, llama, algorithm):
    name = "model.layers.2.mlp.up_proj.weight"
    moved = runs.weights(run.alone(algorithm, "llama") / "model")[name] - runs.weights(llama)[name]
    assert moved.abs().max() > 1e-4


@pytest.mark.parametrize("sizes", [layout(pp=3), layout(2, 2)], ids=["pp3", "tp2-pp2"])
def test_resharded_rollouts_follow_the_updates(run, sizes):
    out = run("ppo", "llama", sizes, {"trainer.ppo.trt_llm.reshard": True})
    runs.assert_same_run(out, run.alone("ppo", "llama"))
    assert max(runs.series(out, "rollout/logprob_gap")) < 1e-4


def test_the_critic_may_have_another_layout(run):
    critic = {"critic.tensor_model_parallel_size": 1, "critic.pipeline_model_parallel_size": 2}
    runs.assert_same_run(run("ppo", "llama", layout(tp=2), critic), run.alone("ppo", "llama"))


@pytest.mark.parametrize("algorithm", runs.TRAINERS)
def test_a_rank_without_rows_in_a_step(run, algorithm):
    rows = runs.ROWS[algorithm](9)  # the second step has one row
    runs.assert_same_run(run(algorithm, "llama", layout(dp=3), rows=rows), run(algorithm, "llama", rows=rows))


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
