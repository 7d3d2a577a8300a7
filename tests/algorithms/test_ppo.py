"""PPO against hand-worked values, and against one step written out with Transformers' models."""

import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, GenerationConfig

from nemo_aligner import InputError, score
from nemo_aligner.batch.sample import ints
from nemo_aligner.engine.torch.engine import TorchEngine
from nemo_aligner.losses.advantages import generalised_advantages
from nemo_aligner.losses.policy_gradient import clipped_surrogate
from nemo_aligner.losses.ppo import ClippedPolicyLoss, ClippedValueLoss, PolicySample, ValueSample, ValueScale
from nemo_aligner.parallel.divided import Divided
from nemo_aligner.parallel.group import Group
from nemo_aligner.rollout.base import Completion
from nemo_aligner.rollout.builtin.sampler import LocalSampler
from nemo_aligner.training.online.attempts import Spread
from tests.helpers import runs, tiny

tensor = torch.tensor
FOUR_TARGETS = {"tokens": ints(range(5)), "sources": ints(range(4))}


def test_hand_worked_advantages():
    # Deltas: -0.1 + 0.9 x 0.2 - 0.5 = -0.42; -0.2 + 0.9 x 0.4 - 0.2 = -0.04; 1 - 0.3 - 0.4 = 0.3. Each carries 0.45.
    advantages = generalised_advantages(1.0, tensor([0.1, 0.2, 0.3]), tensor([0.5, 0.2, 0.4]), 0.9, 0.5)
    assert advantages.tolist() == pytest.approx([-0.37725, 0.095, 0.3])
    assert generalised_advantages(2.0, tensor([0.5]), tensor([0.25]), 0.9, 0.5).tolist() == [1.25]
    responses = [tensor([1.0, 3.0, 1.0]), tensor([3.0])]
    assert Spread.of(Divided.of(responses, Group())).whiten(torch.cat(responses)).tolist() == pytest.approx(
        [-1, 1, -1, 1]
    )


def test_the_policy_loss_clips_only_where_that_is_worse():
    samples = [PolicySample(**FOUR_TARGETS, old_logprobs=torch.zeros(4), advantages=tensor([1.0, 1.0, -1.0, -1.0]))]
    logprobs = tensor([1.5, 0.5, 1.5, 0.5]).log().requires_grad_()
    loss, _ = runs.applied(ClippedPolicyLoss(0.2, 0.1), samples, logprobs, torch.full((4,), 2.0))
    assert loss.item() == pytest.approx((-1.2 - 0.5 + 1.5 + 0.8) / 4 - 0.2)
    assert torch.autograd.grad(loss, logprobs)[0].tolist() == pytest.approx([0, -0.125, 0.375, 0])


@pytest.mark.parametrize(("clip", "squares"), [(0.2, [0.64, 4, 0.81, 0.04]), (0, [0, 4, 0.81, 0])])
def test_the_value_loss(clip, squares):
    samples = [ValueSample(**FOUR_TARGETS, old_values=torch.zeros(4), returns=tensor([1.0, -1.0, 1.0, -0.4]))]
    scalars = 2 * tensor([[1.0], [1.0], [0.1], [-0.4]]) + 3
    loss, _ = runs.applied(ClippedValueLoss(clip, ValueScale(mean=3, std=2)), samples, scalars)
    assert loss.item() == pytest.approx(sum(squares) / 8, abs=1e-6)


@pytest.mark.parametrize(("masked", "absolute"), [(True, True), (False, False)])
def test_two_steps_match_a_plain_implementation(llama, reward_model, tmp_path, rollouts, masked, absolute):
    keys = {
        "trainer.max_steps": 2,
        "trainer.ppo": {
            "initial_policy_kl_penalty": 0.3,
            "use_absolute_kl": absolute,
            "discount_factor": 0.9,
            "gradient_clip_val": 0,
        },
        "model.global_batch_size": 16,
        "model.optim": {"name": "sgd", "lr": 0.02, "weight_decay": 0, "sched": None},
        "model.ppo.num_rollout_samples": 16,
        "model.ppo": {"entropy_bonus": 0.05, "mask_unfinished": masked, "sampling_params": {"temperature": 0.6}},
        "critic": {
            "optim": {"lr": 0.002, "weight_decay": 0},
            "reward_standardization": {"enable": True, "mean": 0.1, "std": 0.5},
        },
    }
    result = runs.train("ppo", llama, tmp_path, keys, rows=tiny.prompt_rows(32), reward=reward_model)
    shapes = {(each.finished, min(len(each.tokens), 2)) for rollout in rollouts for each in rollout}
    assert shapes == {(True, 1), (True, 2), (False, 2)}  # one-token, finished by an end string, and cut off

    tokenizer = AutoTokenizer.from_pretrained(llama)
    policy, reference = (AutoModelForCausalLM.from_pretrained(llama) for _ in range(2))
    critic, judge = (AutoModelForSequenceClassification.from_pretrained(reward_model) for _ in range(2))
    for step, rollout in enumerate(rollouts):
        logprobs, entropies, errors, advantages, counted = [], [], [], [], []
        for each in rollout:
            ids, start = tensor([[*each.request.prompt, *each.tokens]]).long(), len(each.request.prompt)
            response = tokenizer.decode(each.tokens.tolist(), skip_special_tokens=True).split("a")[0].split("t")[0]
            text = tokenizer(tokenizer.decode(each.request.prompt.tolist()) + response, return_tensors="pt")
            now, then = (
                torch.distributions.Categorical(logits=m(ids).logits[0, start - 1 : -1] / 0.6)
                for m in (policy, reference)
            )
            values = (critic.score(critic.model(ids).last_hidden_state)[0, start - 1 : -1, 0] - 0.1) / 0.5
            with torch.no_grad():
                kl = now.log_prob(ids[0, start:]) - then.log_prob(ids[0, start:])
                rewards = -0.3 * (kl.abs() if absolute else kl)
                rewards[-1] += (judge(**text).logits.item() - 0.1) / 0.5
                deltas = rewards + 0.9 * torch.cat([values[1:], torch.zeros(1)]) - values
                ahead = torch.arange(len(deltas))
                advantages.append(((0.9 * 0.95) ** (ahead - ahead[:, None])).triu() @ deltas)
            logprobs.append(now.log_prob(ids[0, start:]))
            entropies.append(now.entropy())
            errors.append(values - (values.detach() + advantages[-1]))
            counted += [each.finished or not masked] * len(values)
        logprobs, entropies, errors, advantages = map(torch.cat, (logprobs, entropies, errors, advantages))
        advantages = (advantages - advantages.mean()) / advantages.std(correction=0)
        actor_loss = (-advantages * (logprobs - logprobs.detach()).exp() - 0.05 * entropies)[counted].mean()
        for model, loss, lr, name in (
            (policy, actor_loss, 0.02, "loss"),
            (critic, errors.square().mean() / 2, 0.002, "critic_loss"),
        ):
            assert runs.series(result.out, f"train/{name}")[step] == pytest.approx(loss.item(), rel=1e-4, abs=1e-5)
            model.zero_grad()
            loss.backward()
            torch.optim.SGD(model.parameters(), lr).step()
    exported = AutoModelForCausalLM.from_pretrained(result.model)
    torch.testing.assert_close(exported.state_dict(), policy.state_dict(), **runs.TOLERANCE)


def test_every_pass_updates_both_models_and_counts_in_their_schedules(gpt2, tmp_path, monkeypatch):
    updates, update = {ClippedPolicyLoss: [], ClippedValueLoss: []}, TorchEngine.update

    def recorded(self, samples, loss):
        metrics = update(self, samples, loss)
        updates[type(loss)].append(([each.tokens.tolist() for each in samples.own], metrics))
        return metrics

    monkeypatch.setattr(TorchEngine, "update", recorded)
    optim = {"lr": 6e-3, "sched": {"name": "linear"}}
    keys = {
        "trainer.max_steps": 1,
        "model.ppo": {"num_iterations": 3, "num_rollout_samples": 6, "mask_unfinished": False},
        "model.global_batch_size": 4,
        "model.optim": optim,
        "critic.optim": optim,
    }
    runs.train("ppo", gpt2, tmp_path, keys)
    for made in updates.values():
        batches, metrics = zip(*made, strict=True)
        assert batches == batches[:2] * 3 and list(map(len, batches[:2])) == [4, 2]
        assert [each["lr"] for each in metrics] == pytest.approx([6e-3, 5e-3, 4e-3, 3e-3, 2e-3, 1e-3])
    assert updates[ClippedPolicyLoss][2][1]["clip_fraction"] > 0  # the ratio is still to the policy that sampled


def test_the_first_update_is_on_policy_and_the_sampler_keeps_up(gpt2, tmp_path):
    keys = {"model.micro_batch_size": 1, "model.forward_micro_batch_size": 5, "model.optim.lr": 1e-3}
    out = runs.train("ppo", gpt2, tmp_path, keys, {"model.ppo.sampling_params.temperature": 0.6}).out
    assert runs.series(out, "train/ppo_ratio") == pytest.approx([1, 1, 1], abs=1e-5)
    assert runs.series(out, "train/clip_fraction") == [0, 0, 0]
    assert max(runs.series(out, "rollout/logprob_gap")) < 1e-4
    first, *later = runs.series(out, "train/init_policy_kl")
    assert first < 1e-5 and min(later) > 1e-3


@pytest.mark.parametrize("algorithm", ["ppo", "grpo", "chord"])
def test_each_tokens_ratio_is_1_in_the_first_of_several_updates(gpt2, tmp_path, monkeypatch, algorithm):
    """An update is two micro-batches of one response, and the old log-probs come from batches of five."""
    ratios = []
    for module in ("ppo", "grpo"):
        monkeypatch.setattr(
            f"nemo_aligner.losses.{module}.clipped_surrogate",
            lambda ratio, *others: ratios.append(ratio.detach()) or clipped_surrogate(ratio, *others),
        )
    keys = {"trainer.max_steps": 1, "model.global_batch_size": 2, "model.optim.lr": 1e-3}
    keys |= runs.layout(micro_batch_size=1, forward_micro_batch_size=5)
    runs.train(algorithm, gpt2, tmp_path, keys, runs.own_keys(algorithm, mask_unfinished=False))
    first, later = ((torch.cat(part) - 1).abs().max() for part in (ratios[:2], ratios[2:]))
    assert first < 1e-5 and later > 1e-3


@pytest.mark.parametrize("masked", [True, False])
def test_hand_worked_returns_for_each_way_that_a_response_ends(llama, tmp_path, monkeypatch, masked):
    """With lambda 1 and no KL yet, a return is the reward, halved for each token that follows."""
    tokenizer, folder = AutoTokenizer.from_pretrained(llama), shutil.copytree(llama, tmp_path / "start")
    GenerationConfig(eos_token_id=tokenizer.encode("<|im_end|><|im_start|>")).save_pretrained(folder)
    expected = {
        " the cat<|im_end|>": [1.75, 3.5, 7],
        "<|im_end|>": [-1],
        " cat<|im_start|>": [1.5, 3],
        " a cat dog the": [1.625, 3.25, 6.5, 13],
    }
    scripts, batches, update = [tokenizer.encode(text) for text in expected], {}, TorchEngine.forward_backward

    def logprobs(prompt, ids):
        return runs.transformers_logprobs(AutoModelForCausalLM.from_pretrained(llama), prompt + ids)[
            -len(ids) :
        ].detach()

    def generate(self, requests):
        stop_ids = requests.own[0].stopping.stop_ids
        return requests.holding(
            Completion(request, ints(ids), logprobs(request.prompt.tolist(), ids), ids[-1] in stop_ids, self.version)
            for request, ids in zip(requests.own, scripts, strict=True)
        )

    def forward_backward(self, samples, loss):
        batches[type(loss)] = {tokenizer.decode(each.answer.tolist()): each for each in samples.own}
        return update(self, samples, loss)

    monkeypatch.setattr(LocalSampler, "generate", generate)
    monkeypatch.setattr(TorchEngine, "forward_backward", forward_backward)
    keys = {"trainer.max_steps": 1, "trainer.ppo": {"discount_factor": 0.5, "gae_lambda": 1}}
    keys |= runs.own_keys("ppo", mask_unfinished=masked, sampling_params={"end_strings": []})
    reward = lambda completions: [len(text) - 1 for text in completions]  # noqa: E731
    runs.train("ppo", folder, tmp_path / "run", keys, rows=tiny.prompt_rows(4), reward=reward)
    returns = {text: each.returns.tolist() for text, each in batches[ClippedValueLoss].items()}
    assert returns == {text: pytest.approx(values, abs=1e-5) for text, values in expected.items()}
    assert batches[ClippedPolicyLoss].keys() == set(list(expected)[: 3 if masked else 4])


def test_longrope_gets_its_old_logprobs_from_the_trainer(tmp_path):
    """Once a response passes the short length, its earlier tokens no longer have the sampler's log-probs."""
    short = {"original_max_position_embeddings": 12}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0, 1.5], "long_factor": [3.0, 7.0]}
    model = tiny.make_model(tmp_path / "start", "phi3", num_hidden_layers=1, rope_parameters=rope | short, **short)
    keys = runs.own_keys("ppo", length_params={"min_length": 12}, mask_unfinished=False) | {"trainer.max_steps": 1}
    metrics = runs.train("ppo", model, tmp_path / "run", keys, rows=[{"prompt": "the cat", "wanted": "a"}] * 8).metrics
    assert metrics["rollout/logprob_gap"] > 1e-2 and metrics["train/init_policy_kl"] == 0


def test_a_withheld_weight_sync_raises_a_warning(llama, tmp_path, monkeypatch, warnings_):
    sync = LocalSampler.sync
    monkeypatch.setattr("nemo_aligner.engine.torch.engine.TorchEngine.shared_decoder", lambda self: None)
    monkeypatch.setattr(LocalSampler, "sync", lambda self: self.version is None and sync(self))
    first, *later = runs.series(runs.train("ppo", llama, tmp_path, {"model.optim.lr": 3e-3}).out, "rollout/logprob_gap")
    assert first < 1e-4 < min(later)
    assert sum("off-policy" in message for message in warnings_) == 1


def test_unfinished_responses_leave_the_policy_untouched_and_say_so(llama, tmp_path, warnings_):
    keys = {"model.ppo.length_params.min_length": 99, "model.optim.lr": 1e-2, "model.ppo.entropy_bonus": 0.1}
    result = runs.train("ppo", llama, tmp_path, keys)
    torch.testing.assert_close(runs.weights(result.model), runs.weights(llama), rtol=0, atol=0)
    assert min(runs.series(result.out, "train/critic_grad_norm")) > 0
    assert any("mask_unfinished=false" in message for message in warnings_)


def test_critic_warmup_adds_rollouts_to_the_first_step_and_rewinds(llama, tmp_path, rollouts):
    rows, keys = [{"prompt": f"{index} cat", "wanted": "e"} for index in range(40)], {"model.data.shuffle": False}
    result = runs.train("ppo", llama, tmp_path, keys, {"trainer.ppo.critic_warmup_steps": 2}, rows=rows)
    tokenizer = AutoTokenizer.from_pretrained(llama)
    assert [tokenizer.decode(rollout[0].request.prompt.tolist())[:-4] for rollout in rollouts] == [
        "0",
        "8",
        "16",
        "8",
        "16",
    ]
    assert [rollout[0].version for rollout in rollouts] == [0, 0, 0, 1, 2]
    counters = runs.read_json(result.out / "checkpoints" / "step_00000003" / "state.json")["counters"]
    assert (counters["model"]["applied"], counters["critic"]["applied"]) == (3, 5)


def test_it_learns_from_a_function(llama, tmp_path):
    keys = {
        "trainer.max_steps": 25,
        "~model.optim.sched": None,
        "model.optim.lr": 3e-3,
        "critic.optim.lr": 1e-3,
        "model.ppo.num_rollout_samples": 32,
    }
    keys |= {
        "model.global_batch_size": 16,
        "model.ppo.mask_unfinished": False,
        "model.ppo.sampling_params.end_strings": [],
    }

    def spaces(completions):
        return [completion.count(" ") for completion in completions]

    result = runs.train(
        "ppo", llama, tmp_path, keys, rows=tiny.prompt_rows(64), val=tiny.prompt_rows(32, 1), reward=spaces
    )
    rewards = runs.series(result.out, "val/rewards")
    assert rewards[-1] > rewards[0] + 2


@pytest.mark.parametrize("kind", ["ours", "stock"])
def test_a_reward_with_another_tokenizer_scores_as_it_does_alone(llama, gpt2, tmp_path, kind):
    if kind == "ours":
        reward = runs.train("rm", gpt2, tmp_path / "rm").model
    else:
        tokenizer = tiny.make_tokenizer("sentencepiece", None, bos_token="<s>", pad_token="<pad>")
        reward = tiny.make_model(tmp_path / "rm", "llama", tokenizer, AutoModelForSequenceClassification, num_labels=1)
    result = runs.train("ppo", llama, tmp_path / "ppo", runs.layout(dp=2), reward=reward)
    samples = runs.lines(result.out / "samples.jsonl")
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(reward), AutoTokenizer.from_pretrained(reward)
    expected = [
        model(**tokenizer(each["prompt"] + each["response"], return_tensors="pt")).logits.item() for each in samples
    ]
    assert [each["reward"] for each in samples] == pytest.approx(expected, abs=1e-4)
    assert [line["reward"] for line in score(reward, samples)] == pytest.approx(expected, abs=1e-4)


def test_a_function_is_called_as_trl_calls_it(llama, tmp_path):
    calls = []

    def reward(**arguments):
        calls.append(arguments)
        return [None, 1]

    rows = [{"prompt": [tiny.user("a")], "topic": "pets"}, {"prompt": "b"}]
    result = runs.train(
        "ppo", llama, tmp_path, {"trainer.max_steps": 1, "model.data.shuffle": False}, rows=rows, reward=reward
    )
    (call,), texts = calls, [line["response"] for line in runs.lines(result.out / "samples.jsonl")]
    assert call.keys() == {"prompts", "completions", "completion_ids", "topic"}
    assert (call["prompts"], call["topic"]) == ([[tiny.user("a")], "b"], ["pets", None])
    assert call["completions"] == [[tiny.assistant(texts[0])], texts[1]]
    assert (result.metrics["rollout/rewards"], result.metrics["rollout/fraction_unscored"]) == (1, 0.5)


def test_prompts_are_capped_by_the_room_that_generation_needs(llama, tmp_path, warnings_):
    rows = [{"prompt": " cat" * count, "wanted": "e"} for count in (27, 28, 29)]
    result = runs.train("ppo", llama, tmp_path, {"model.encoder_seq_length": 40}, rows=rows)
    assert result.metrics["rollout/prompt_lengths"] == 27.5
    assert any("dropped 1 longer than 28" in message for message in warnings_)
    with pytest.raises(InputError, match="no room for a prompt"):
        runs.train("ppo", llama, tmp_path, {"model.encoder_seq_length": 12})


def test_a_constant_reward_is_pointed_out(llama, tmp_path, warnings_):
    runs.train("ppo", llama, tmp_path, reward=lambda prompts: [0.1] * len(prompts))
    assert sum("teaches nothing" in message for message in warnings_) == 1
