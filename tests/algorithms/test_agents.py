"""Training on episodes and on stale rollouts, with a tiny model that really calls tools."""

import functools
import threading

import pytest
import torch
import transformers

from nemo_aligner import AlignerError, evaluate, generate
from nemo_aligner.engine.weights import WeightCopy
from nemo_aligner.parallel.launch.job import launch
from nemo_aligner.rollout.builtin.batcher import Batcher
from nemo_aligner.rollout.remote import RemoteSampler
from nemo_aligner.rollout.trajectory import Trajectory
from nemo_aligner.training.online.algorithm import OnlineAlgorithm
from tests.engine.test_layouts import killed_in_step_3, train_in_turn
from tests.helpers import agents, runs, servers, tiny
from tests.helpers.runs import layout

LORA = runs.LORA | {"model.optim.lr": 0.1}  # at the rate of full tuning, an adapter hardly moves
SETUPS = {
    "tools": {"tools": [agents.add], "reward": agents.busy},
    "environment": {"environment_factory": agents.Ledger, "reward": [agents.busy, agents.calls_made]},
}


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    return agents.make_agent(tmp_path_factory.mktemp("agent"))


@pytest.fixture(scope="module")
def run(agent, tmp_path_factory):
    def train(algorithm, setup, staleness, *overrides, out=None, start=runs.train):
        keys = {"length_params.max_length": 100, "sampling_params.end_strings": [], "max_staleness": staleness}
        keys = runs.own_keys(algorithm, **keys) | {"model.optim.lr": 0.02, "trainer.max_steps": 4}
        keys |= {f"trainer.{algorithm}.save_interval": 2, "model.encoder_seq_length": 400}
        out, data = out or tmp_path_factory.mktemp("run"), {"rows": agents.rows(20), "val": agents.rows(3, seed=1)}
        start(algorithm, agent, out, runs.SGD, keys, *overrides, **data, **SETUPS[setup])
        return out

    train.alone = functools.cache(lambda *case: train(*case[:3], LORA if case[3] == "lora" else {}))
    return train


CASES = [
    ("grpo", "tools", 0, "full"),
    ("grpo", "environment", 2, "lora"),
    ("ppo", "tools", 2, "full"),
    ("reinforce", "environment", 0, "full"),
    ("rs", "tools", 1, "full"),
    ("chord", "tools", 0, "lora"),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_episodes_have_several_turns_and_train_the_model(run, agent, case):
    out = run.alone(*case)
    assert max(runs.series(out, "rollout/turns")) > 1.5 and max(runs.series(out, "rollout/tool_failures")) > 0
    assert min(runs.series(out, "val/tool_calls")) > 0
    name = "model.layers.1.mlp.up_proj.weight"
    assert (runs.weights(out / "model")[name] - runs.weights(agent)[name]).abs().max() > 1e-4
    gaps, staleness = runs.series(out, "rollout/logprob_gap"), case[2]
    if staleness:
        assert runs.series(out, "rollout/weight_version") == [max(step - staleness, 0) for step in range(4)]
        assert gaps[0] < 1e-4 < gaps[-1]
    else:
        assert max(gaps) < 1e-4


@pytest.mark.parametrize(
    "sizes",
    [
        pytest.param(layout(tp=2), marks=pytest.mark.slow),
        layout(dp=2),
        pytest.param(layout(pp=2), marks=pytest.mark.slow),
        pytest.param(layout(cp=2, shard_weights=True), marks=pytest.mark.exhaustive),
    ],
    ids=["tp2", "dp2", "pp2", "cp2-sharded"],
)
def test_any_layout_gives_the_same_run(run, sizes):
    trainings = []

    def later(*arguments, **named):
        trainings.append(functools.partial(runs.train, *arguments, **named))

    outs = {x: run(*x[:3], LORA if x[3] == "lora" else {}, sizes, start=later) for x in CASES[:3]}
    launch(functools.partial(train_in_turn, trainings), 2)
    for case, out in outs.items():
        runs.assert_same_run(out, run.alone(*case))


@pytest.mark.parametrize("case", CASES[1:3], ids=str)
def test_a_killed_run_resumes_with_the_rollouts_that_it_had_sampled_ahead(run, case, tmp_path):
    tuning = LORA if case[3] == "lora" else {}
    run(*case[:3], tuning, out=tmp_path, start=killed_in_step_3)
    assert runs.series(tmp_path, "step") == [0, 1, 2]
    runs.assert_same_run(run(*case[:3], tuning, layout(dp=2) if tuning else {}, out=tmp_path), run.alone(*case))


def test_an_environments_failure_saves_the_last_step_and_tools_need_no_threads(run, tmp_path, monkeypatch):
    case, keys = CASES[3], {"model.reinforce.tool_threads": False, "trainer.reinforce.save_interval": 100}
    alone, reset = run.alone(*case), agents.Ledger.reset
    with monkeypatch.context() as patch, pytest.raises(AlignerError, match=r"reset\(\) failed: ZeroDivisionError"):
        patch.setattr(
            agents.Ledger, "reset", lambda *a, **row: 1 / (1 not in runs.series(tmp_path, "step")) and reset(*a, **row)
        )
        run(*case[:3], keys, out=tmp_path)
    assert (tmp_path / "checkpoints/step_00000001").exists()
    runs.assert_same_run(run(*case[:3], keys, {"trainer.reinforce.save_interval": 2}, out=tmp_path), alone)


def test_a_finished_run_of_single_turns_goes_on_exactly(llama, tmp_path):
    keys = runs.SGD | {"model.grpo.max_staleness": 2, "model.grpo.max_resample_times": 1}
    whole = runs.train("grpo", llama, tmp_path / "whole", keys, {"trainer.max_steps": 5}).out
    for steps in (1, 2, 5):
        runs.train("grpo", llama, tmp_path / "parts", keys, {"trainer.max_steps": steps})
    runs.assert_same_run(tmp_path / "parts", whole, exact=True)


def test_only_the_models_tokens_are_trained_and_stale_ones_are_weighted(run, agent, monkeypatch):
    """The second step's gradient, from Transformers: its episodes were sampled by the weights before the first."""
    batches, update = [], OnlineAlgorithm.update
    monkeypatch.setattr(OnlineAlgorithm, "update", lambda self, x, loss: batches.append(x.own) or update(self, x, loss))
    keys = runs.one_step("grpo") | {"model.optim.lr": 0.1, "model.grpo.loss_type": "dapo"}
    after = [run("grpo", "tools", 1, keys, {"trainer.max_steps": steps}) / "model" for steps in (1, 2)]
    sampler, model = map(transformers.AutoModelForCausalLM.from_pretrained, (agent, after[0]))
    tokenizer, terms, weights = transformers.AutoTokenizer.from_pretrained(agent), [], []
    opening, end = tokenizer.encode("<|im_start|>assistant\n"), tokenizer.eos_token_id
    for each in batches[-1]:
        ids = each.tokens.tolist()
        starts = [at for at in range(len(ids)) if ids[at - len(opening) : at] == opening]
        own = [at - 1 for start in starts for at in range(start, [*ids[:-1], end].index(end, start) + 1)]
        own = sorted(set(own))  # the model may write a turn's opening itself
        now, then = (runs.transformers_logprobs(x, ids)[own] for x in (model, sampler))
        weights.append((now - then).detach().exp().clamp(max=2))
        terms.append(-each.advantage * weights[-1] * now)
    torch.cat(terms).mean().backward()
    assert (torch.cat(weights) - 1).abs().max() > 0.1
    trained = dict(transformers.AutoModelForCausalLM.from_pretrained(after[1]).named_parameters())
    for name, start in model.named_parameters():
        torch.testing.assert_close((start - trained[name]) / 0.1, start.grad, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(("implementation", "slots"), [("native", 64), ("native", 3), ("transformers", 4)])
def test_each_token_is_computed_about_once_and_has_transformers_logprob(agent, monkeypatch, implementation, slots):
    computed, forward = [], Batcher._forward
    monkeypatch.setattr(
        Batcher, "_forward", lambda self, x, *a, **k: computed.append(len(x)) or forward(self, x, *a, **k)
    )
    keys = {"model.inference.rollout_micro_batch_size": slots, "model.implementation": implementation}
    finished, then = [], Trajectory.then
    monkeypatch.setattr(Trajectory, "then", lambda self, turn: finished.append(then(self, turn)) or finished[-1])
    lines = generate(agent, agents.rows(12), tools=[agents.add], overrides=keys)
    model = transformers.AutoModelForCausalLM.from_pretrained(agent)
    for each in finished:
        expected = runs.transformers_logprobs(model, each.sample.tokens.tolist())[each.sample.sources]
        torch.testing.assert_close(each.logprobs, expected, rtol=0, atol=1e-4)
    recomputed = sum(len(each.sample.prompt) for each in finished)  # what later turns would cost without the cache
    sampled = sum(len(line["token_ids"]) for line in lines)
    assert len(finished) > 6 and sum(computed) - sampled < recomputed


def test_a_server_plays_the_same_episodes_while_the_job_trains(run, agent, monkeypatch):
    trained, complete, update = threading.Event(), RemoteSampler._complete, OnlineAlgorithm.update

    def only_after_an_update(self, requests):
        assert not (self.version and requests[0].keep_cache) or trained.wait(60)
        return complete(self, requests)

    def begin_step(self, prompts, step, real=OnlineAlgorithm._begin_step):
        trained.clear()
        return real(self, prompts, step)

    alone = run.alone(*CASES[4])
    monkeypatch.setattr(RemoteSampler, "_complete", only_after_an_update)
    monkeypatch.setattr(OnlineAlgorithm, "_begin_step", begin_step)
    monkeypatch.setattr(OnlineAlgorithm, "update", lambda *arguments: (update(*arguments), trained.set())[0])
    with servers.Server("generate", agent) as server:
        runs.assert_same_run(run(*CASES[4][:3], {"model.rs.generation_url": server.url}), alone)


def test_a_sampler_that_misses_an_update_stops_the_run(llama, tmp_path, monkeypatch):
    pushes, push = [], WeightCopy.run
    monkeypatch.setattr(WeightCopy, "run", lambda self: pushes or pushes.append(push(self)))
    monkeypatch.setattr("nemo_aligner.engine.torch.engine.TorchEngine.shared_decoder", lambda self: None)
    with pytest.raises(AlignerError, match="does not run the same model"):
        runs.train("grpo", llama, tmp_path, runs.SGD, {"model.optim.lr": 0.5})
    assert runs.series(tmp_path, "step") == [1]


def test_episodes_that_are_all_cut_short_are_pointed_out(agent, tmp_path, warnings_):
    keys = runs.own_keys("grpo", **{"length_params.max_length": 2, "sampling_params.end_strings": []})
    keys |= {"model.encoder_seq_length": 400, "trainer.max_steps": 1}
    runs.train(
        "grpo",
        agent,
        tmp_path,
        keys,
        rows=agents.rows(4),
        tools=[agents.add],
        reward=lambda prompts: [0] * len(prompts),
    )
    assert any("every episode was cut short" in each for each in warnings_)


def test_eval_and_the_report_show_episodes(run):
    out = run.alone(*CASES[3])
    result = evaluate(out, agents.rows(6, seed=2), **SETUPS["environment"], devices=2)
    assert result.figures["tool_calls"].model.value > 0 and "failed calls" in str(result)
    cut_short = [row["responses"][0]["model"]["cut_short"] for row in result.rows]
    assert result.figures["cut_short"].model.value == pytest.approx(sum(cut_short) / 6)
    for response in (row["responses"][0][role] for row in result.rows for role in ("model", "base")):
        assert response["messages"][-1]["content"] == response["response"] and response["reward"] is not None
    assert "Evaluated in single turns" in str(evaluate(out, agents.rows(2), base="", reward=lambda prompts: [1, 1]))
    page = (out / "report.html").read_text()
    assert "<small>user</small>sum " in page and "<small>tool add</small>" in page and "→ add({&#34;a&#34;" in page


def test_without_an_environment_eval_scores_all_responses_in_one_call(llama):
    sizes, keys = [], {"model.inference.length_params.max_length": 1}
    evaluate(
        llama,
        tiny.prompt_rows(300),
        reward=lambda prompts: sizes.append(len(prompts)) or [0] * len(prompts),
        overrides=keys,
    )
    assert sizes == [300]
