"""`eval` against Transformers, and its intervals against known values and a simulation."""

import json
import shutil

import numpy as np
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from nemo_aligner import InputError, evaluate
from nemo_aligner.cli.main import main
from nemo_aligner.commands.evaluation.intervals import NOT_NEGATIVE, UNBOUNDED, Observation, estimate, student_quantile
from nemo_aligner.config.settings import leaves
from nemo_aligner.models.source import ModelSource
from tests.helpers import runs, tiny

SHORT = {"model.inference.length_params.max_length": 6}
NO_RESPONSES = {"eval.num_responses": 0}
PAIRS = tiny.pair_rows(7, seed=3)


def independent(values, bounds=UNBOUNDED):
    return estimate([Observation(*each) for each in enumerate(values)], bounds)


def interval(found):
    return found.low, found.high


@pytest.mark.parametrize(
    ("freedom", "tabled"), [(1, 12.706), (4, 2.776), (5, 2.571), (9, 2.262), (30, 2.042), (1000, 1.962)]
)
def test_students_quantiles(freedom, tabled):
    assert student_quantile(freedom) == pytest.approx(tabled, abs=1e-3)


def test_intervals_by_hand():
    # The variance is 2.5, so the margin is 2.7764 x sqrt(2.5 / 5).
    assert interval(independent([1, 2, 3, 4, 5])) == pytest.approx((1.0368, 4.9632), abs=1e-4)
    # Agresti-Coull for 8 of 10: p = 9.9207 / 13.8415 = 0.71674, with a margin of 1.96 x sqrt(p (1 - p) / 13.8415).
    assert interval(independent([1] * 8 + [0] * 2, (0, 1))) == pytest.approx((0.4794, 0.9541), abs=1e-4)
    assert interval(independent([0] * 10, (0, 1))) == pytest.approx((0, 0.3209), abs=1e-4)
    assert interval(independent([1, 3], NOT_NEGATIVE)) == pytest.approx((0, 14.7062), abs=1e-4)
    assert interval(independent([3])) == (None, None)


@pytest.mark.parametrize("bounds", [UNBOUNDED, (0, 1)])
def test_repeating_a_prompts_row_does_not_narrow_an_interval(bounds):
    values = [1, 0, 1, 1, 0, 1]
    repeated = estimate([Observation(*each) for each in enumerate(values)] * 5, bounds)
    assert interval(repeated) == pytest.approx(interval(independent(values, bounds)))


def token_losses(rng, count):
    tokens = np.ceil(rng.lognormal(3, 1, count))
    return tokens * rng.normal(2, 0.5, count), tokens


def clustered_shares(rng, count):
    rows = rng.integers(1, 8, count)
    return rng.binomial(rows, rng.beta(0.2, 0.8, count)), rows


# A draw of each prompt's total and weight, the true value, and its bounds.
POPULATIONS = {
    "normal": (lambda rng, n: (rng.normal(size=n), np.ones(n)), 0, UNBOUNDED),
    "long tail": (lambda rng, n: (rng.exponential(size=n), np.ones(n)), 1, NOT_NEGATIVE),
    "token losses": (token_losses, 2, NOT_NEGATIVE),
    "clustered shares": (clustered_shares, 0.2, (0, 1)),
    "mostly ties": (lambda rng, n: (rng.choice([-1, 0, 1], n, p=[0.1, 0.6, 0.3]), np.ones(n)), 0.2, (-1, 1)),
}


@pytest.mark.parametrize("prompts", [12, 60])
@pytest.mark.parametrize("name", POPULATIONS)
def test_intervals_cover_the_truth_about_19_times_in_20(name, prompts):
    (draw, truth, bounds), rng = POPULATIONS[name], np.random.default_rng(0)
    found = [estimate(map(Observation, range(prompts), *draw(rng, prompts)), bounds) for _ in range(800)]
    coverage = np.mean([each.low <= truth <= each.high for each in found])
    assert coverage > 0.91 and (coverage < 0.98 or prompts == 12)


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("other"), seed=1, num_hidden_layers=2)


def compare(model, base, *keys):
    overrides = SHORT | {"eval.num_responses": 2, "model.inference.sampling_params.temperature": 0.6}
    overrides |= {"model.inference.sampling_params.end_strings": ["a", "t"]}
    rows = [row | {"wanted": "e"} for row in PAIRS]
    return evaluate(model, rows, base=base, reward=tiny.count_letter, overrides=overrides | dict(*keys))


@pytest.fixture(scope="module")
def compared(llama, other):
    return compare(llama, other)


@torch.no_grad()
def test_loss_and_accuracies_match_transformers(compared, llama, other):
    tokenizer = AutoTokenizer.from_pretrained(llama)
    answers = [[tokenizer.encode(row[side] + "<|im_end|>") for side in tiny.SIDES] for row in PAIRS]
    leads, figures = [], compared.figures
    for role, model in (("model", llama), ("base", other)):
        model, prompts = AutoModelForCausalLM.from_pretrained(model), [tokenizer.encode(x["prompt"]) for x in PAIRS]
        sums = np.array(
            [[runs.transformers_sum(model, p, x) for x in a] for p, a in zip(prompts, answers, strict=True)]
        )
        loss = -sums[:, 0].sum() / sum(len(chosen) for chosen, _ in answers)
        assert getattr(figures["loss"], role).value == pytest.approx(loss, abs=1e-5)
        leads.append(sums[:, 0] - sums[:, 1])
        assert getattr(figures["likelihood_accuracy"], role).value == pytest.approx((leads[-1] > 0).mean())
    assert 0 < figures["preference_accuracy"].model.value == pytest.approx((leads[0] > leads[1]).mean())
    assert figures["loss"].difference.value == pytest.approx(figures["loss"].model.value - figures["loss"].base.value)


@torch.no_grad()
def test_kl_rewards_and_lengths_are_those_of_the_sampled_responses(compared, llama, other):
    models, figures = [AutoModelForCausalLM.from_pretrained(each) for each in (llama, other)], compared.figures
    sampled = [(row["prompt_ids"], each) for row in compared.rows for each in row["responses"]]
    ratios = []
    for prompt, each in sampled:
        own, base = (runs.transformers_logprobs(x, prompt + each["model"]["token_ids"], 0.6) for x in models)
        ratios.append((own - base)[len(prompt) - 1 :])
    assert figures["kl"].model.value == pytest.approx(torch.cat(ratios).sum().item() / 14, abs=1e-4)
    assert figures["kl_per_token"].model.value == pytest.approx(torch.cat(ratios).mean().item(), abs=1e-4)
    rewards = {}
    for role in ("model", "base"):
        own = [each[role] for _, each in sampled]
        rewards[role] = np.array(tiny.count_letter(None, [each["response"] for each in own], "e" * 14))
        expected = rewards[role], [len(each["token_ids"]) for each in own], [each["finished"] for each in own]
        found = [getattr(figures[name], role).value for name in ("reward", "length", "finished")]
        assert found == pytest.approx(list(map(np.mean, expected)))
    assert figures["win_rate"].model.value == pytest.approx(
        (np.sign(rewards["model"] - rewards["base"]).mean() + 1) / 2
    )
    assert (figures["reward"].count, figures["reward"].prompts) == (14, 7)
    gaps = (rewards["model"] - rewards["base"]).reshape(7, 2).mean(1)
    assert interval(figures["reward"].difference) == pytest.approx(interval(independent(gaps)))


def test_a_model_does_not_differ_from_itself(llama):
    figures = compare(llama, llama).figures
    assert [each.difference.value for each in figures.values() if each.difference] == [0] * 5
    assert [interval(figures[name].difference) for name in ("loss", "reward", "length")] == [(0, 0)] * 3
    assert [figures[name].model.value for name in ("kl", "win_rate", "preference_accuracy")] == [0, 0.5, 0.5]


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [runs.layout(tp=2), runs.layout(pp=2, dp=2, micro_batch_size=1), runs.layout(engine="megatron")],
    ids=["tp2", "pp2-dp2", "megatron"],
)
def test_the_layout_makes_no_difference(compared, llama, other, keys):
    found, expected = (
        {name: value for name, value in leaves(each.summary()["figures"]) if value is not None}
        for each in (compare(llama, other, keys), compared)
    )
    assert found == pytest.approx(expected, rel=1e-4, abs=1e-4)


def test_a_run_supplies_its_base_text_settings_and_rows_from_any_folder(llama, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(llama, "start")
    rows = [{"q": row["prompt"], "a": row["chosen"]} for row in tiny.pair_rows(12)]
    for name, part in (("train.jsonl", rows[:8]), ("val.jsonl", rows[8:]), ("mixed.jsonl", rows[6:])):
        tiny.write_rows(tmp_path / name, part)
    keys = {"model.data.prompt_template": "Q: {q} A: {a}", "model.data.label_key": "a", "model.optim.lr": 1e-3}
    result = runs.train("sft", "start", "runs/sft", keys, rows="train.jsonl", val="val.jsonl")
    before, after = runs.series(result.out, "val/loss")
    monkeypatch.chdir("runs")
    capsys.readouterr()

    assert main(["eval", "--model", "sft", "--json", "eval.num_responses=0", "--output", "rows.jsonl"]) == 0
    found = json.loads(capsys.readouterr().out)
    loss = found["figures"]["loss"]
    assert (loss["model"]["value"], loss["base"]["value"]) == pytest.approx((after, before), abs=1e-5)
    assert found["notes"] == [] and [line["row"][-6:] for line in runs.lines("rows.jsonl")][::3] == ["line 1", "line 4"]

    for flag in ("--input", "--val"):
        assert main(["eval", "--model", "sft/model", flag, "../mixed.jsonl", "eval.num_responses=0"]) == 0
        printed = capsys.readouterr()
        assert all("2 of the 6 rows have a prompt that is in the run's training data" in each for each in printed)
        assert "loss per answer token  6" in printed.out

    shutil.rmtree(tmp_path / "start")
    monkeypatch.setattr("huggingface_hub.snapshot_download", None)
    with pytest.raises(InputError, match="give its place now as --base"):
        evaluate("sft")


@pytest.mark.parametrize("algorithm", ["dpo", "rm"])
def test_a_runs_validation_share_is_its_held_out_rows(llama, tmp_path, monkeypatch, algorithm):
    """The rows are rated answers, which become pairs, in files that a relative glob names."""
    pairs = tiny.pair_rows(16)
    rows = [
        {"prompt": pair["prompt"], "response": pair[side], "helpfulness": rating}
        for pair in pairs
        for side, rating in zip(tiny.SIDES, (4, 1), strict=True)
    ]
    monkeypatch.chdir(tmp_path)
    tiny.write_rows(tmp_path / "rows-1.jsonl", rows)
    keys = {"model.data.validation_share": 0.5, "model.optim.lr": 1e-3}
    keys |= {"model.reward_model_type": "binary_ranking"} if algorithm == "rm" else {}
    metrics = runs.train(algorithm, llama, "run", keys, rows="rows-*.jsonl").metrics
    monkeypatch.chdir("run")
    result = evaluate(tmp_path / "run", overrides=NO_RESPONSES)
    figure = result.figures["ranking_accuracy" if algorithm == "rm" else "preference_accuracy"]
    assert (figure.count, figure.model.value) == (8, metrics["val/acc"]) and "Not held out" not in str(result)
    assert "Not held out: 8 of the 16" in str(evaluate(tmp_path / "run", rows, overrides=NO_RESPONSES))


def test_a_runs_config_chooses_no_code_to_run_and_no_variable_to_read(llama, tmp_path, messages):
    (script := tmp_path / "reward.py").write_text("def size(completions):\n    return list(map(len, completions))\n")
    keys = {"trainer.max_steps": 1, "model.grpo.length_params.max_length": 3}
    out = runs.train("grpo", llama, tmp_path / "run", keys, reward=f"{script}:size").out
    script.write_text("raise SystemExit")
    config = out / "config.yaml"
    config.write_text(config.read_text().replace("'{input} {output}'", "'${oc.env:HOME} {input} {output}'"))
    result = evaluate(out, [{"input": "a"}])
    assert AutoTokenizer.from_pretrained(llama).decode(result.rows[0]["prompt_ids"]) == "${oc.env:HOME} a"
    assert "reward" not in result.figures and any("pass --reward" in message for message in messages)
    assert "cut off at 3 tokens" in str(result) and "[one prompt]" in str(result)


@pytest.mark.parametrize("part", ["", "adapter"])
def test_a_lora_run_is_compared_with_the_weights_that_it_froze(llama, tmp_path, part):
    trained = runs.train("dpo", llama, tmp_path, runs.LORA, {"model.optim.lr": 1e-2}, val=PAIRS)
    result = evaluate(tmp_path / part, PAIRS, overrides=NO_RESPONSES)
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(llama), tmp_path / "adapter")
    tokenizer, (answer,) = AutoTokenizer.from_pretrained(llama), result.rows[0]["answers"]
    ids = tokenizer.encode(PAIRS[0]["prompt"]), tokenizer.encode(PAIRS[0]["chosen"] + "<|im_end|>")
    expected = [runs.transformers_sum(adapted, *ids).item()]
    with adapted.disable_adapter():
        expected.append(runs.transformers_sum(adapted, *ids).item())
    assert [answer[role]["logprob"] for role in ("model", "base")] == pytest.approx(expected, abs=1e-3)
    assert abs(expected[0] - expected[1]) > 0.1
    assert result.figures["preference_accuracy"].model.value == pytest.approx(trained.metrics["val/acc"])


def test_a_reward_models_ranking_accuracy(reward_model):
    model, tokenizer = (x.from_pretrained(reward_model) for x in (AutoModelForSequenceClassification, AutoTokenizer))
    rows = [*PAIRS, *({**row, "chosen": row["rejected"], "rejected": row["chosen"]} for row in PAIRS[:2])]
    texts = [row["prompt"] + row[side] for row in rows for side in tiny.SIDES]
    scores = model(**tokenizer(texts, padding=True, return_tensors="pt")).logits.view(-1, 2)
    result = evaluate(reward_model, rows)
    figure = result.figures["ranking_accuracy"]
    assert figure.model.value == pytest.approx((scores[:, 0] > scores[:, 1]).sum().item() / 9)
    assert (figure.count, figure.prompts, result.base) == (9, 7, None)
    in_twos = evaluate(reward_model, [{"text": text} for text in texts], base=reward_model).figures["ranking_accuracy"]
    assert (in_twos.model.value, in_twos.difference.value) == (figure.model.value, 0)


def test_each_row_gives_what_it_can_under_the_length_rule(llama, warnings_):
    rows = [
        *tiny.marked_rows(4),
        {"prompt": "a"},
        {"text": "the cat"},
        {"prompt": "the", "completion": " cat" * 99},
    ]

    def short(prompts):
        return [None if prompt == "a" else 1 for prompt in prompts]

    result = evaluate(llama, rows, reward=short, overrides=SHORT | {"model.encoder_seq_length": 60})
    counts = {name: (each.count, each.prompts) for name, each in result.figures.items()}
    assert counts == {"loss": (2, 2), "reward": (6, 4), "length": (7, 5), "finished": (7, 5)}
    assert any("dropped 1 longer than 60" in message for message in warnings_)
    assert result.figures["reward"].model.low < 0.6  # four prompts with full marks prove little


@pytest.mark.parametrize(("algorithm", "figure"), [("grpo", "length"), ("sft", "loss")])
def test_text_rows_are_what_they_were_to_the_run(llama, tmp_path, algorithm, figure):
    rows = [{"text": row["prompt"], "wanted": "e"} for row in tiny.prompt_rows(8)]
    out = runs.train(algorithm, llama, tmp_path, {"trainer.max_steps": 1}, rows=rows).out
    assert evaluate(out, rows[:2], overrides=SHORT).figures.keys() & {"length", "loss"} == {figure}


def test_a_file_with_other_columns_is_read_by_its_own_mapping_and_checked_for_leaks(llama, tmp_path):
    rows = [{"q": f"What is {number}?", "a": "yes"} for number in range(8)]
    keys = {"trainer.max_steps": 1, "model.data.columns": {"instruction": "q", "output": "a"}}
    out = runs.train("sft", llama, tmp_path / "run", keys, rows=tiny.write_rows(tmp_path / "rows.jsonl", rows)).out
    chats = [{"turns": [tiny.user(f"what is {number}?"), tiny.assistant("no")]} for number in (7, 8, 9)]
    result = evaluate(out, chats, overrides=NO_RESPONSES | {"model.data.columns": {"messages": "turns"}})
    assert result.figures["loss"].count == 3 and "Not held out: 1 of the 3" in str(result)


def test_a_prompt_whose_answers_are_rated_alike_still_has_a_loss_and_responses(llama):
    rated = [("the", " cat", 4), ("the", " dog", 1), ("a", " mat", 2), ("a", " red", 2), ("why", " no", 3)]
    rows = [{"prompt": prompt, "response": answer, "helpfulness": rating} for prompt, answer, rating in rated]
    counts = {name: each.count for name, each in evaluate(llama, rows, overrides=SHORT).figures.items()}
    assert counts == {"loss": 3, "likelihood_accuracy": 1, "length": 3, "finished": 3}


def test_a_base_with_another_template_reads_the_models_ids_and_the_result_says_so(llama, tmp_path):
    base = shutil.copytree(llama, tmp_path / "base")
    (base / "chat_template.jinja").unlink()
    result = evaluate(llama, tiny.chat_rows(2), base=base, overrides=NO_RESPONSES)
    assert result.figures["loss"].difference.value == 0 and "Both were prompted in the model's" in str(result)


def test_ids_that_only_the_model_can_sample_are_left_out_of_kl(llama, teacher):
    result = evaluate(teacher, PAIRS, base=llama, overrides={"model.inference.length_params.max_length": 10})
    fit = sum(max(row["responses"][0]["model"]["token_ids"]) < 299 for row in result.rows)
    assert 0 < result.figures["kl"].count == fit < 7 and f"{7 - fit} responses are left out of KL" in str(result)


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("--model {llama}", "pass --input FILE"),
        ("--model {llama} --input {rows} --base {gpt2}", "has another vocabulary"),
        ("--model {llama} --input {rows} --base {rm}", "a language model is needed"),
        ("--model {rm} --input {pairs} --base {llama}", "has no reward head"),
        ("--model {rm} --input {rows}", "is evaluated on pairs"),
        ("--model {rm} --input {pairs} --reward math", "no responses for --reward"),
        ("--model {llama} --input {rows} --reward math eval.num_responses=0", "scores sampled responses"),
        ("--model {llama} --input {rows} --output {rows}", "is also the input"),
        ("--model {llama} --input {rows} --output {rows}/out", "cannot write to"),
        ("--model {llama} --input {rows} model.encoder_seq_length=4", "is usable"),
        ("--model {llama} --input {rows} model.inference.length_params.max_length=999", "no room for a prompt"),
    ],
)
def test_a_mistake_is_refused_before_weights_load(
    llama, gpt2, reward_model, tmp_path, monkeypatch, capsys, typed, message
):
    monkeypatch.delattr(ModelSource, "load")
    rows = tiny.write_rows(tmp_path / "rows.jsonl", tiny.chat_rows(2))
    pairs = tiny.write_rows(tmp_path / "pairs.jsonl", PAIRS)
    assert main(["eval", *typed.format(llama=llama, gpt2=gpt2, rm=reward_model, rows=rows, pairs=pairs).split()]) == 2
    printed = capsys.readouterr()
    assert printed.out == "" and message in printed.err.splitlines()[-1]
