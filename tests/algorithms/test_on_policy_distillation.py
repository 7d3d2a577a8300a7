"""Distillation on the student's own responses, against TRL's `DistillationTrainer`."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from nemo_aligner import DistillationTrainer, InputError
from nemo_aligner.algorithms.distillation import on_policy
from nemo_aligner.batch.outputs import Outputs
from nemo_aligner.cli.main import main
from nemo_aligner.commands.dry_run.plan import make_plan
from nemo_aligner.commands.evaluation.finished_run import FinishedRun
from nemo_aligner.losses.distillation import JensenShannonLoss, TaughtResponse
from nemo_aligner.training.algorithm import Given
from tests.helpers import runs, tiny


def keys(**own):
    usual = {"on_policy": True, "length_params.max_length": 6, "sampling_params.end_strings": ["a", "t"]}
    return runs.own_keys("knowledge_distillation", **usual | own)


def train(student, teacher, out, *overrides, **arguments):
    arguments.setdefault("rows", tiny.prompt_rows(12))
    return runs.train("distill", student, out, runs.SGD, keys(), *overrides, teacher=teacher, **arguments)


@pytest.fixture(scope="module")
def peer(tmp_path_factory):
    """A teacher with exactly `llama`'s vocabulary, as TRL requires."""
    return tiny.make_model(tmp_path_factory.mktemp("peer"), seed=1, num_hidden_layers=2)


def final_states(model, completions):
    """The hidden states that predict the responses' tokens, as one sequence."""
    samples = [each.sample() for each in completions]
    return torch.cat([model.model(torch.tensor(x.tokens)[None].long())[0][:, x.sources.tolist()] for x in samples], 1)


@pytest.mark.parametrize("beta", [None, 0, 0.3])
def test_the_whole_vocabulary_gives_trls_loss_and_gradient(llama, peer, tmp_path, rollouts, beta):
    from trl.trainer.distillation_trainer import _chunked_divergence_loss

    own = keys(**{"sampling_params.temperature": 0.7}, **{} if beta is None else {"beta": beta})
    result = train(llama, peer, tmp_path, runs.one_step("distill"), own, {"model.data.top_k": 1000})
    assert len({len(each.tokens) for each in rollouts[0]}) > 1
    student, teacher = (AutoModelForCausalLM.from_pretrained(folder) for folder in (llama, peer))
    ours, theirs = final_states(student, rollouts[0]), final_states(teacher.requires_grad_(False), rollouts[0])
    heads, mask = (student.lm_head.weight, teacher.lm_head.weight), torch.ones(ours.shape[:2])
    loss, entropy, count = _chunked_divergence_loss(
        ours, theirs, *heads, mask, 1.0 if beta is None else beta, temperature=0.7
    )
    assert result.metrics["train/entropy"] == pytest.approx(entropy.item() / count.item(), rel=1e-4)
    assert result.metrics["train/generation_length"] == count.item() / 8
    runs.assert_sgd_step(result, student, loss)


def test_tokens_outside_the_top_k_share_one_bucket(llama, teacher, tmp_path, rollouts):
    result = train(llama, teacher, tmp_path, runs.one_step("distill"), {"model.data.top_k": 5})
    student, large = (AutoModelForCausalLM.from_pretrained(folder) for folder in (llama, teacher))
    ours, theirs = (x.lm_head(final_states(x, rollouts[0])[0]).softmax(1) for x in (student, large))
    top = theirs[:, :299].topk(5).indices  # the teacher's padding is in its bucket
    s, t = (
        torch.cat([x.gather(1, top), x.scatter(1, top, 0).sum(1, keepdim=True) + 1e-4], 1)
        for x in (ours, theirs.detach())
    )
    assert result.metrics["train/top_k_mass"] == pytest.approx(s[:, :5].sum(1).mean().item(), rel=1e-4)
    runs.assert_sgd_step(result, student, (s * (s / t).log()).sum(1).mean())


@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_rounding_in_a_confident_teacher_hardly_moves_the_loss(beta):
    def loss(rounding):
        top = {"teacher_ids": torch.tensor([[7, 8]]), "teacher_logprobs": torch.tensor([[rounding, -30.0]])}
        samples = [runs.sample([1, 2]).extended(TaughtResponse, **top)]
        outputs = Outputs(samples, torch.zeros(1), torch.zeros(1), torch.tensor([[0.9, 0.05]]).log())
        return JensenShannonLoss(beta, 1.0, 1.0)(outputs)["kd_loss"].values.item()

    assert loss(-1e-7) == pytest.approx(loss(1e-7), rel=1e-4)


def test_a_resumed_lora_run_is_exact_and_two_ranks_agree(llama, teacher, tmp_path):
    def run(name, *more, steps=2):
        own = {"trainer.max_steps": steps, "trainer.knowledge_distillation.val_check_interval": 1}
        return train(llama, teacher, tmp_path / name, runs.LORA, own, *more, val=tiny.prompt_rows(5, seed=1)).out

    whole = run("whole")
    assert len(runs.series(whole, "val/loss")) == 3 and len(runs.lines(whole / "samples.jsonl")) == 4 * (2 + 3)
    run("resumed", steps=1)
    runs.assert_same_run(run("resumed"), whole, exact=True)
    # The student's vocabulary is split between the ranks, while each rank has a whole teacher.
    runs.assert_same_run(run("split", runs.layout(tp=2), {"teacher.tensor_model_parallel_size": 1}), whole)


def test_validation_in_parts_keeps_each_rows_seed(llama, teacher, tmp_path, monkeypatch):
    small, val = {"trainer.max_steps": 1, "model.global_batch_size": 2}, tiny.prompt_rows(5, seed=1)
    whole = train(llama, teacher, tmp_path / "whole", small, val=val)
    monkeypatch.setattr(on_policy, "_VALIDATED_AT_ONCE", 3)
    runs.assert_same_run(train(llama, teacher, tmp_path / "parts", small, val=val).out, whole.out)


def test_a_response_ends_at_an_id_that_the_teacher_lacks(llama, teacher, tmp_path, rollouts):
    result = train(teacher, llama, tmp_path, {"trainer.max_steps": 1, "model.global_batch_size": 12})
    responses = [each.tokens.tolist() for each in rollouts[0]]
    kept = [next((n for n, id_ in enumerate(ids, 1) if id_ >= 299), len(ids)) for ids in responses]
    assert result.metrics["train/generation_length"] == sum(kept) / 12 < sum(map(len, responses)) / 12


def test_the_dry_run_plans_for_sampling_and_inspect_shows_prompts(llama, teacher, tmp_path, capsys):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "a cat", "completion": " sat"}])
    trainers = [DistillationTrainer(llama, rows, teacher=teacher, overrides=each) for each in ({}, keys())]
    assert [make_plan(x.algorithm, x.settings, Given()).stages[0].cache > 0 for x in trainers] == [False, True]
    words = ["--model", str(llama), "--train", str(rows), "--json", "model.distill.on_policy=true"]
    assert main(["inspect", "distill", *words]) == 0
    (shown,) = json.loads(capsys.readouterr().out)["sequences"]
    assert shown["text"].endswith("a cat") and not shown["trained"]


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ({"kd_loss": "bwd_kl"}, "kd_loss does not apply with on_policy=true; set beta"),
        ({"cross_tokenizer": True}, "cross_tokenizer does not apply"),
        ({"beta": 1.5}, "beta=1.5"),
        ({"length_params.max_length": 256}, "leaves no room for a prompt in 256 tokens"),
    ],
)
def test_a_key_that_cannot_be_meant_is_refused(llama, teacher, tmp_path, own, message):
    with pytest.raises(InputError, match=message):
        train(llama, teacher, tmp_path, keys(**own))


def test_it_needs_a_teacher_with_the_students_tokenizer(llama, gpt2, tmp_path):
    with pytest.raises(InputError, match=r"needs a live teacher.*pass --teacher"):
        train(llama, None, tmp_path)
    with pytest.raises(InputError, match="has another vocabulary"):
        train(llama, gpt2, tmp_path)


def test_beta_without_on_policy_is_warned_of(warnings_):
    DistillationTrainer("m", overrides=keys(beta=0.5))
    assert not warnings_
    DistillationTrainer("m", overrides=["model.distill.beta=0.5"])
    assert warnings_ == ["these keys have no effect here: model.knowledge_distillation.beta"]


def test_eval_reads_texts_as_prompts_as_the_run_did(llama, teacher, tmp_path):
    rows = [{"text": row["prompt"]} for row in tiny.prompt_rows(3)]
    out = train(llama, teacher, tmp_path, {"trainer.max_steps": 1}, rows=rows).out
    assert FinishedRun.of(str(out)).is_online
