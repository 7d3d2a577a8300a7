"""GRPO, CHORD, REINFORCE and rejection sampling, against TRL, plain Transformers and hand-worked values."""

import shutil

import datasets
import pytest
import torch
import trl
from transformers import AutoModelForCausalLM, AutoTokenizer

from examples.proofs.few_experts import phi_with_gradient
from nemo_aligner import CHORDTrainer, InputError
from nemo_aligner.algorithms.online.chord import MixingSettings
from nemo_aligner.engine.torch.engine import TorchEngine
from nemo_aligner.losses.advantages import group_advantages, leave_one_out
from nemo_aligner.losses.language import ExpertLoss
from nemo_aligner.rollout.builtin.sampler import LocalSampler
from tests.helpers import runs, tiny
from tests.helpers.runs import GROUPED, SGD, own_keys, read_config

PROMPTS = tiny.prompt_rows(4)
WARM = {"sampling_params": {"temperature": 0.6}}


def by_ids(completion_ids):
    """A reward that TRL and we compute alike, however the text is decoded."""
    return [sum(ids) % 7 / 3 for ids in completion_ids]


def test_group_advantages_by_hand():
    assert group_advantages([1.0, 3.0, None, 5.0], eps=0.5) == pytest.approx([-0.8, 0, 0, 0.8])
    assert leave_one_out([1.0, 3.0, None, 8.0]) == pytest.approx([-4.5, -1.5, 0, 6])
    for rewards in ([0.1] * 7, [0.1, None, None], [None, None]):
        assert group_advantages(rewards, eps=0) == leave_one_out(rewards) == [0] * len(rewards)


def trl_trainer(policy, start, folder, rollout, monkeypatch, **options):
    """TRL's GRPO, made to take these completions for its own."""
    config = trl.GRPOConfig(
        str(folder / "trl"),
        **{"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": [], "temperature": 0.6},
        **{"per_device_train_batch_size": len(rollout), "num_generations": 3, "max_completion_length": 12, **options},
    )
    policy.config.name_or_path = str(start)  # where TRL loads its reference from
    trainer = trl.GRPOTrainer(
        policy,
        lambda completion_ids, **others: by_ids(completion_ids),
        config,
        datasets.Dataset.from_list(PROMPTS),
        processing_class=AutoTokenizer.from_pretrained(folder / "model"),
    )
    sampled = [each.tokens.tolist() for each in rollout]
    monkeypatch.setattr(trainer, "_generate_single_turn", lambda *arguments, **named: (sampled, None, None))
    trainer.current_gradient_accumulation_steps = 1
    policy.train()
    return trainer, trainer._generate_and_score_completions([row for row in PROMPTS for _ in range(3)])


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {"loss_type": "dapo"}),
        (
            {"loss_mean": "sequence", "kl_penalty": 0.5},
            {"loss_type": "grpo", "beta": 0.5, "use_bias_correction_kl": False},
        ),
    ],
    ids=["token-mean", "sequence-mean-with-kl"],
)
def test_grpos_loss_and_gradient_match_trl(llama, tmp_path, monkeypatch, rollouts, ours, theirs):
    """In the second step, when the policy has left its reference."""
    keys = runs.one_step("grpo") | own_keys("grpo", advantage_eps=1e-4, **WARM, **ours)
    first = runs.train("grpo", llama, tmp_path, keys, {"model.optim.lr": 0.05}, rows=PROMPTS, reward=by_ids)
    policy = AutoModelForCausalLM.from_pretrained(shutil.copytree(first.model, tmp_path / "after-one"))
    result = runs.train("grpo", llama, tmp_path, keys, {"trainer.max_steps": 2}, rows=PROMPTS, reward=by_ids)
    trainer, batch = trl_trainer(policy, llama, tmp_path, rollouts[-1], monkeypatch, **theirs)
    assert not ours or result.metrics["train/init_policy_kl"] > 1e-3
    runs.assert_sgd_step(result, policy, trainer.compute_loss(policy, batch))


CLIPS = {"ratio_eps": 0.05, "ratio_eps_high": 0.2}
OBJECTIVES = {
    "dapo": {"loss_type": "dapo", **CLIPS},
    "dr-grpo": {"loss_type": "dr_grpo", "scale_rewards": "none", **CLIPS},
    "gspo": {"loss_type": "grpo", "importance_sampling_level": "sequence", "ratio_eps": 3e-4, "ratio_eps_high": 4e-4},
    "cispo": {"loss_type": "cispo", "ratio_eps_high": 1.05, "scale_rewards": "batch"},
    "sapo": {"loss_type": "sapo", "sapo_temperature_pos": 2.0, "sapo_temperature_neg": 5.0},
}


@pytest.mark.parametrize("name", OBJECTIVES)
def test_several_clipped_updates_of_one_rollout_match_trl(llama, tmp_path, monkeypatch, rollouts, name):
    own = own_keys("grpo", advantage_eps=1e-4, num_iterations=3, **OBJECTIVES[name], **WARM)
    result = runs.train(
        "grpo", llama, tmp_path, runs.one_step("grpo"), own, {"model.optim.lr": 0.02}, rows=PROMPTS, reward=by_ids
    )
    policy, losses = AutoModelForCausalLM.from_pretrained(llama), []
    options = {key.replace("ratio_eps", "epsilon"): value for key, value in OBJECTIVES[name].items()}
    trainer, batch = trl_trainer(policy, llama, tmp_path, rollouts[0], monkeypatch, num_iterations=3, **options)
    for _ in range(3):
        losses.append(trainer.compute_loss(policy, batch))
        policy.zero_grad()
        losses[-1].backward()
        torch.optim.SGD(policy.parameters(), 0.02).step()
    assert (name == "sapo" or result.metrics["train/clip_fraction"] > 0.1) and result.metrics["train/optim_step"] == 3
    assert result.metrics["train/loss"] == pytest.approx(sum(losses).item() / 3, rel=1e-4)
    exported = AutoModelForCausalLM.from_pretrained(result.model)
    torch.testing.assert_close(exported.state_dict(), policy.state_dict(), **runs.TOLERANCE)


@pytest.mark.parametrize(
    ("name", "idle"),
    [("dapo", ["sapo_temperature_neg"]), ("cispo", ["ratio_eps", "sapo_temperature_neg"]), ("sapo", ["ratio_eps"])],
)
def test_a_key_of_another_objective_is_warned_of(warnings_, name, idle):
    runs.TRAINERS["grpo"]("m", overrides=own_keys("grpo", loss_type=name, ratio_eps=0.1, sapo_temperature_neg=2))
    assert warnings_ == ["these keys have no effect here: " + ", ".join(f"model.grpo.{key}" for key in idle)]


def unclipped(tokens):
    return -tokens.advantages * (tokens.logprobs - tokens.old_logprobs).exp()


@pytest.mark.parametrize("algorithm", ["grpo", "chord", "reinforce", "ppo"])
def test_a_loss_function_replaces_the_methods_own(llama, tmp_path, algorithm):
    """In one on-policy update nothing is clipped, so twice the plain ratio's loss has twice the gradient."""
    keys = runs.one_step(algorithm) | (own_keys("chord", mu_valley=0) if algorithm == "chord" else {})
    own = runs.train(algorithm, llama, tmp_path / "own", keys)
    given = runs.train(algorithm, llama, tmp_path / "given", keys, loss=lambda tokens: 2 * unclipped(tokens))
    assert given.metrics["train/grad_norm"] == pytest.approx(2 * own.metrics["train/grad_norm"], rel=1e-4)
    assert own.metrics["train/grad_norm"] > 0.01


@pytest.mark.parametrize(
    ("algorithm", "keys", "arguments", "message"),
    [
        ("rs", {}, {"loss": unclipped}, "rs takes no loss"),
        ("grpo", {}, {"loss": "dapo"}, "loss must be a function"),
        ("chord", {}, {"expert_loss": "phi"}, "expert_loss must be a function"),
        ("chord", {}, {"expert_loss": lambda logprobs: -logprobs.mean()}, "one loss for each token"),
        ("ppo", {}, {"loss": lambda tokens: unclipped(tokens).mean()}, "one loss for each token"),
        ("grpo", {"loss_type": "cispo", "ratio_eps_high": 0.28}, {}, "the cap on the ratio itself"),
        ("grpo", {"loss_type": "dapo", "loss_mean": "sequence"}, {}, "leave loss_mean out"),
    ],
)
def test_a_loss_that_cannot_be_meant_is_refused(llama, tmp_path, algorithm, keys, arguments, message):
    with pytest.raises(InputError, match=message):
        runs.train(algorithm, llama, tmp_path, own_keys(algorithm, **keys), **arguments)


def logprobs(model, completion, temperature):
    prompt = completion.request.prompt.tolist()
    return runs.transformers_logprobs(model, prompt + completion.tokens.tolist(), temperature)[len(prompt) - 1 :]


def test_reinforce_matches_a_plain_implementation(llama, tmp_path, rollouts):
    keys = runs.one_step("reinforce") | own_keys("reinforce", **WARM) | {"model.reinforce.length_params.max_length": 5}
    keys |= {"trainer.reinforce.initial_policy_kl_penalty": 2, "trainer.reinforce.num_rollouts_per_prompt": 4}
    rows = [*PROMPTS[:3], PROMPTS[0]]  # equal prompts are still two groups
    first = runs.train("reinforce", llama, tmp_path, keys, {"model.optim.lr": 0.05}, rows=rows, reward=by_ids)
    policy = AutoModelForCausalLM.from_pretrained(shutil.copytree(first.model, tmp_path / "after-one"))
    result = runs.train("reinforce", llama, tmp_path, keys, {"trainer.max_steps": 2}, rows=rows, reward=by_ids)

    reference, terms = AutoModelForCausalLM.from_pretrained(llama), []
    groups = [[each for each in rollouts[1][first : first + 4] if each.finished] for first in range(0, 16, 4)]
    assert 4 < sum(map(len, groups)) < 16
    for group in groups:
        now = [logprobs(policy, each, 0.6) for each in group]
        kl = [(own - logprobs(reference, each, 0.6)).abs().mean().item() for own, each in zip(now, group, strict=True)]
        rewards = [reward - 2 * k for reward, k in zip(by_ids(each.tokens.tolist() for each in group), kl, strict=True)]
        for own, reward in zip(now, rewards, strict=True):
            terms.append(-own * (reward - ((sum(rewards) - reward) / (len(group) - 1) if len(group) > 1 else reward)))
    runs.assert_sgd_step(result, policy, torch.cat(terms).mean())


def test_rejection_sampling_is_untempered_sft_on_each_prompts_best(llama, tmp_path, rollouts):
    def reward(completions):
        return [1, 3, 2, None, -1, -2, 5, 5, 5, None, None, 0]

    keys = runs.one_step("rs") | own_keys("rs", top_n_rollouts=2, **WARM)
    result = runs.train("rs", llama, tmp_path, keys, rows=PROMPTS, reward=reward)
    model = AutoModelForCausalLM.from_pretrained(llama)
    runs.assert_sgd_step(
        result, model, -torch.cat([logprobs(model, rollouts[0][i], 1) for i in (1, 2, 4, 5, 6, 7, 11)]).mean()
    )
    assert result.metrics["rollout/global_rewards"] == 2


def test_phi_carries_no_gradient():
    samples, logprob = [runs.sample([1, 2])], torch.tensor([0.2]).log().requires_grad_()
    loss, _ = runs.applied(ExpertLoss(phi=True), samples, logprob)
    loss.backward()
    assert (loss.item(), logprob.grad.item()) == pytest.approx((0.2575, -0.16), abs=2e-5)


def test_the_mu_schedule_by_hand():
    mu = MixingSettings(mu_warmup_steps=2, mu_decay_steps=4, mu_peak=0.9, mu_valley=0.1).mu
    assert [mu(step) for step in range(8)] == pytest.approx([0, 0.45, 0.9, 0.782843, 0.5, 0.217157, 0.1, 0.1], abs=1e-6)
    recipes = [
        CHORDTrainer("m", overrides=read_config(runs.ROOT / f"conf/{name}_chord.yaml")).settings.model
        for name in ("mu", "phi")
    ]
    assert [[each.chord.mu(step) for step in (0, 100, 200)] for each in recipes] == [
        pytest.approx([0.9, 0.475, 0.05]),
        [0.1] * 3,
    ]
    assert [(each.global_batch_size, each.chord.enable_phi_function) for each in recipes] == [(256, False), (256, True)]


@pytest.mark.parametrize(("mu", "other"), [(0, "grpo"), (1, "sft")])
def test_chord_at_either_end_is_grpo_or_sft(llama, tmp_path, mu, other):
    expert, keys = tiny.chat_rows(16), SGD | {"model.optim.weight_decay": 0}
    own = own_keys("chord", mu_valley=mu, enable_phi_function=False, expert_batch_size=8, **WARM)
    chord = runs.train("chord", llama, tmp_path / "chord", keys, own, expert=expert)
    theirs = (own_keys("grpo", **WARM), None) if other == "grpo" else ({}, expert)
    alone = runs.train(other, llama, tmp_path / other, keys, theirs[0], rows=theirs[1])
    assert runs.series(chord.out, "train/loss") == runs.series(alone.out, "train/loss")
    torch.testing.assert_close(runs.weights(chord.model), runs.weights(alone.model), rtol=0, atol=0)


@pytest.mark.parametrize("given", [None, phi_with_gradient])
def test_chord_mixes_the_two_gradients(llama, tmp_path, given):
    expert = [{"prompt": row["prompt"], "completion": row["rejected"]} for row in tiny.pair_rows(5)]
    own = own_keys("chord", mu_valley=0.3, **WARM)
    chord = runs.train(
        "chord", llama, tmp_path / "chord", runs.one_step("chord"), own, expert=expert, expert_loss=given
    )
    grpo = runs.train("grpo", llama, tmp_path / "grpo", runs.one_step("grpo"), own_keys("grpo", **WARM))

    model, tokenizer = AutoModelForCausalLM.from_pretrained(llama), AutoTokenizer.from_pretrained(llama)
    pieces = [(tokenizer.encode(row["prompt"]), tokenizer.encode(row["completion"] + "<|im_end|>")) for row in expert]
    logp = torch.cat([runs.transformers_logprobs(model, p + a)[len(p) - 1 :] for p, a in pieces])
    phi = logp.exp() - (2 * logp).exp()
    sft = -(logp * (phi if given else phi.detach())).mean()
    after = dict(AutoModelForCausalLM.from_pretrained(grpo.model).named_parameters())
    # A term with GRPO's value and gradient.
    slope = sum(
        ((x - after[name]).detach() / runs.STEP_RATE * (x - x.detach())).sum() for name, x in model.named_parameters()
    )
    runs.assert_sgd_step(chord, model, 0.7 * (slope + grpo.metrics["train/loss"]) + 0.3 * sft)
    logged = [chord.metrics[f"train/{name}"] for name in ("mu", "grpo_loss", "expert_loss")]
    assert logged == pytest.approx([0.3, grpo.metrics["train/loss"], sft.item()], rel=1e-4)


def test_each_update_draws_expert_rows_and_a_changed_file_is_refused(llama, tmp_path):
    keys, file = {"model.global_batch_size": 5}, tiny.write_rows(tmp_path / "expert.jsonl", tiny.chat_rows(7))
    out = runs.train("chord", llama, tmp_path / "run", keys, own_keys("chord", expert_batch_size=2), expert=file).out
    assert runs.series(out, "train/expert_samples") == [6, 12, 18]
    tiny.write_rows(file, tiny.chat_rows(7, seed=1))
    with pytest.raises(InputError, match="the expert data has changed"):
        runs.train("chord", llama, out, keys, {"trainer.max_steps": 4}, expert=file)


@pytest.mark.parametrize(
    ("algorithm", "keys", "passes"),
    [
        ("grpo", {}, []),
        ("grpo", {"model.grpo.kl_penalty": 0.1}, ["reference"]),
        ("grpo", {"model.global_batch_size": 6}, ["policy"]),
        ("chord", {}, []),
        ("reinforce", {"trainer.reinforce.initial_policy_kl_penalty": 0}, []),
        ("rs", {}, []),
    ],
)
def test_needless_passes_are_skipped(llama, tmp_path, monkeypatch, algorithm, keys, passes):
    seen, forward = [], TorchEngine._outputs
    monkeypatch.setattr(
        TorchEngine,
        "_outputs",
        lambda self, *a: seen.append("policy" if self.optimizer else "reference") or forward(self, *a),
    )
    out = runs.train(algorithm, llama, tmp_path, keys, {"trainer.max_steps": 1}).out
    roles = runs.read_json(out / "checkpoints/step_00000001/state.json")["model_fingerprints"]
    assert seen == passes and ("reference" in roles) == ("reference" in passes)


def test_a_groups_prompt_goes_through_the_model_once_to_sample_and_once_to_train(llama, tmp_path, monkeypatch):
    rows, embed = [], torch.nn.functional.embedding
    monkeypatch.setattr(torch.nn.functional, "embedding", lambda ids, *a: rows.append(len(ids)) or embed(ids, *a))
    keys = {"trainer.max_steps": 1, "model.grpo.length_params.max_length": 1, "model.grpo.num_rollouts_per_prompt": 8}
    runs.train("grpo", llama, tmp_path, keys, rows=[{"prompt": " cat" * 50, "wanted": "e"}])
    assert rows == [50, 50]


@pytest.mark.parametrize("updates", [{}, {"model.global_batch_size": 2}], ids=["one-update", "several"])
@pytest.mark.parametrize("algorithm", GROUPED)
def test_each_step_logs_its_health_and_the_gap_stays_rounding(llama, tmp_path, algorithm, updates):
    out = runs.train(algorithm, llama, tmp_path, updates, own_keys(algorithm, **WARM), {"model.optim.lr": 1e-3}).out
    gaps = runs.series(out, "rollout/logprob_gap")
    assert len(gaps) == 3 and 0 < max(gaps) < 1e-4
    names = ["train/entropy", "train/time_generate", "train/time_reward", "train/time_actor"]
    names += ["train/clip_fraction"] * (algorithm in ("grpo", "chord"))
    names += ["rollout/fraction_of_flat_groups", "rollout/fraction_of_samples_properly_ended"]
    assert {name: len(runs.series(out, name)) for name in names} == dict.fromkeys(names, 3)
    assert algorithm == "rs" or (min(runs.series(out, "train/update_kl")) > 1e-5) == bool(updates)


def test_a_stale_sampler_shows_without_a_second_pass(llama, tmp_path, monkeypatch, warnings_):
    sync = LocalSampler.sync
    monkeypatch.setattr(TorchEngine, "shared_decoder", lambda self: None)
    monkeypatch.setattr(LocalSampler, "sync", lambda self: self.version is None and sync(self))
    keys = {"model.optim.lr": 3e-3, "model.micro_batch_size": 2}
    first, *later = runs.series(runs.train("grpo", llama, tmp_path, keys).out, "rollout/logprob_gap")
    assert first < 1e-4 and min(later) > 1e-2 and any("off-policy" in message for message in warnings_)


@pytest.mark.parametrize(
    ("reward", "own", "why"),
    [
        (lambda prompts: [0.1] * len(prompts), {}, "every response of a rollout got the reward 0.1"),
        (lambda prompts: list(map(len, prompts)), {}, "each prompt's responses all got the same reward"),
        (lambda prompts: [None] * len(prompts), {}, "every reward of a rollout was None"),
        (by_ids, {"sampling_params": {"use_greedy": True}}, "use_greedy is on"),
        (by_ids, {"mask_unfinished": True, "length_params": {"min_length": 99}}, "100% of the responses were cut off"),
    ],
    ids=["constant", "by-prompt", "none", "greedy", "unfinished"],
)
def test_a_run_without_signal_stays_put_and_says_why(llama, tmp_path, warnings_, reward, own, why):
    keys = {
        "model.optim.weight_decay": 0,
        "model.optim.lr": 0.1,
        "trainer.max_steps": 10,
        "model.grpo.length_params.max_length": 2,
    }
    result = runs.train("grpo", llama, tmp_path, keys, own_keys("grpo", **own), reward=reward)
    torch.testing.assert_close(runs.weights(result.model), runs.weights(llama), rtol=0, atol=0)
    said = [message for message in warnings_ if why in message]
    assert len(said) == 2 and said[1].startswith("for 10 steps in a row")
    assert len(runs.series(result.out, "train/entropy")) == len(runs.series(result.out, "rollout/logprob_gap")) == 10
    assert "cut off" in why or set(runs.series(result.out, "rollout/fraction_of_flat_groups")) == {1}


def test_a_masked_response_counts_in_its_group_but_not_in_the_loss(llama, tmp_path, rollouts):
    keys = runs.one_step("grpo") | own_keys("grpo", mask_unfinished=True, length_params={"max_length": 5})
    result = runs.train("grpo", llama, tmp_path, keys, rows=PROMPTS, reward=lambda prompts: [1, 3, 5] * 4)
    model = AutoModelForCausalLM.from_pretrained(llama)
    kept = [(logprobs(model, each, 1), index % 3 - 1) for index, each in enumerate(rollouts[0]) if each.finished]
    assert 2 < len(kept) < 12
    runs.assert_sgd_step(
        result, model, torch.cat([-(x - x.detach()).exp() * advantage for x, advantage in kept]).mean()
    )


def test_flat_groups_are_replaced_by_other_prompts_and_the_run_resumes_among_them(llama, tmp_path):
    rows = [row | {"easy": index % 2} for index, row in enumerate(tiny.prompt_rows(20))]

    def reward(easy):
        return [1 if solved else index for index, solved in enumerate(easy)]

    keys = SGD | {"model.grpo.max_resample_times": 8, "model.data.shuffle": False, "model.grpo.kl_penalty": 0.1}
    whole = runs.train("grpo", llama, tmp_path / "whole", keys, rows=rows, reward=reward).out
    assert runs.series(whole, "rollout/fraction_of_flat_groups") == [0.5] * 3
    assert runs.series(whole, "train/fraction_of_flat_groups") == [0] * 3
    for steps in (1, 3):
        runs.train("grpo", llama, tmp_path / "parts", keys, {"trainer.max_steps": steps}, rows=rows, reward=reward)
    runs.assert_same_run(tmp_path / "parts", whole, exact=True)


@pytest.mark.parametrize("algorithm", GROUPED)
def test_the_checkpoint_with_the_best_validation_reward_is_kept(llama, tmp_path, algorithm):
    script = iter([0, 1, 9, 2, 3])

    def reward(completions):
        return [next(script)] if len(completions) == 1 else list(map(len, completions))

    keys = {"trainer.max_steps": 4, f"trainer.{algorithm}.val_check_interval": 1}
    out = runs.train(algorithm, llama, tmp_path, keys, val=PROMPTS[:1], reward=reward).out
    assert sorted(path.name[-1] for path in (out / "checkpoints").iterdir()) == ["2", "4"]


@pytest.mark.parametrize("algorithm", GROUPED)
def test_it_learns(llama, tmp_path, algorithm):
    keys = {"trainer.max_steps": 20, "~model.optim.sched": None, "model.optim.lr": 3e-3}
    own = own_keys(algorithm, num_rollouts_per_prompt=8, mask_unfinished=False, length_params={"max_length": 6})
    own |= {f"model.{algorithm}.sampling_params.end_strings": []}

    def spaces(completions):
        return [completion.count(" ") for completion in completions]

    out = runs.train(algorithm, llama, tmp_path, keys, own, val=tiny.prompt_rows(32, 1), reward=spaces).out
    rewards = runs.series(out, "val/rewards")
    assert rewards[-1] > rewards[0] + 1


def test_a_reward_that_masking_hides_is_pointed_out(llama, tmp_path, warnings_):
    keys = {
        "trainer.reinforce.initial_policy_kl_penalty": 0,
        "model.reinforce.length_params.max_length": 5,
        "trainer.max_steps": 1,
    }

    def finishing(completions, completion_ids):
        return [float(set(tokenizer.decode(ids[-1:])) & {"a", "t"} != set() or ids[-1] == 1) for ids in completion_ids]

    tokenizer = AutoTokenizer.from_pretrained(llama)
    assert runs.train("reinforce", llama, tmp_path, keys, reward=finishing).metrics["train/grad_norm"] == 0
    assert any("only through responses that were cut off" in message for message in warnings_)
