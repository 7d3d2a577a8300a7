"""`eval`'s pass@k against enumeration, and its regression figures against Transformers, `statistics` and simulation."""

import itertools
import random
import statistics

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from nemo_aligner import InputError, evaluate
from nemo_aligner.commands.evaluation.correlation import correlation
from nemo_aligner.commands.evaluation.passing import pass_at
from tests.helpers import runs, tiny

SHORT = {"model.inference.length_params.max_length": 4}
PROMPTS = [{"prompt": text} for text in ("a", "the cat", "why", "a", "red dog")]


def enumerated(passed, k):
    return statistics.mean(map(any, itertools.combinations(passed, k)))


def test_pass_at_k_is_the_share_of_subsets_that_pass():
    for n in range(1, 8):
        for right, k in itertools.product(range(n + 1), range(1, n + 1)):
            assert pass_at(k, n, right) == pytest.approx(enumerated([index < right for index in range(n)], k))
    assert pass_at(1000, 2000, 1) == pytest.approx(0.5)


def test_both_models_pass_rates_count_each_prompt_once(llama, teacher):
    def rare(prompts, completion_ids):
        return [None if x == "why" else float(ids[0] % 3 == 0) for x, ids in zip(prompts, completion_ids, strict=True)]

    result = evaluate(llama, PROMPTS, base=teacher, reward=rare, overrides=SHORT | {"eval.num_responses": 5})
    assert [name for name in result.figures if "@" in name] == ["pass@1", "pass@2", "pass@4", "pass@5"]
    for k, role in itertools.product((1, 2, 4, 5), ("model", "base")):
        rows = [[each[role]["reward"] for each in row["responses"]] for row in result.rows]
        figure = result.figures[f"pass@{k}"]
        found, expected = getattr(figure, role), statistics.mean(enumerated(x, k) for x in rows if None not in x)
        assert found.value == pytest.approx(expected) and found.low <= found.value <= found.high
        assert (figure.count, figure.prompts) == (4, 3)
    assert result.figures["pass@1"].model.value < result.figures["pass@4"].model.value and "\npass@4 " in str(result)


def test_a_graded_reward_needs_a_mark_to_pass(llama):
    def graded(completion_ids):
        return [ids[0] % 5 - 2 for ids in completion_ids]

    keys = SHORT | {"eval.num_responses": 3, "eval.pass_at_k": 2}
    result = evaluate(llama, PROMPTS, reward=graded, overrides=keys)
    assert "pass@2" not in result.figures and "set eval.pass_reward" in str(result)
    result = evaluate(llama, PROMPTS, reward=graded, overrides=keys | {"eval.pass_reward": 0})
    rates = [enumerated([each["model"]["reward"] >= 0 for each in row["responses"]], 2) for row in result.rows]
    assert {x: y.model.value for x, y in result.figures.items() if "@" in x} == {
        "pass@2": pytest.approx(np.mean(rates))
    }
    with pytest.raises(InputError, match=r"raise eval\.num_responses"):
        evaluate(llama, PROMPTS, reward=graded, overrides=keys | {"eval.pass_at_k": [1, 4]})
    with pytest.raises(InputError, match="pass@k needs a reward"):
        evaluate(llama, PROMPTS, overrides=keys)


def mean_ranks(values):
    return [sum(other < each for other in values) + (list(values).count(each) + 1) / 2 for each in values]


def oracle(labels, outputs):
    errors = [x - y for x, y in zip(outputs, labels, strict=True)]
    return {
        "mse": statistics.mean(x**2 for x in errors),
        "mae": statistics.mean(map(abs, errors)),
        "pearson": statistics.correlation(labels, outputs),
        "spearman": statistics.correlation(mean_ranks(labels), mean_ranks(outputs)),
    }


@torch.no_grad()
def outputs_of(folder, texts):
    model, tokenizer = (x.from_pretrained(folder) for x in (AutoModelForSequenceClassification, AutoTokenizer))
    return [model(**tokenizer(text, return_tensors="pt")).logits[0].tolist() for text in texts]


def labelled_rows(count, seed):
    """The second label is sometimes missing, and the third always."""
    rng = random.Random(seed)
    labels = [[rng.randint(0, 4), rng.random() if n % 4 else -1, -1] for n in range(count)]
    return [{"text": tiny.sentence(rng, 4), "label": each} for each in labels]


def test_a_regression_run_is_measured_on_each_attribute_that_has_labels(llama, tmp_path):
    rows = labelled_rows(13, seed=1)
    val, keys = tiny.write_rows(tmp_path / "val.jsonl", rows), {"model.regression.loss_mask_val": -1}
    run = runs.train("rm", llama, tmp_path / "run", keys, rows=labelled_rows(16, seed=0), val=val)
    result, outputs = evaluate(run.out), outputs_of(run.model, [row["text"] for row in rows])
    assert result.figures["mse"].model.value == pytest.approx(run.metrics["val/loss"], rel=1e-4)
    for index, count in enumerate((13, 9)):
        both = [
            (row["label"][index], x[index]) for row, x in zip(rows, outputs, strict=True) if row["label"][index] >= 0
        ]
        for name, expected in oracle(*zip(*both, strict=True)).items():
            found = (figure := result.figures[f"{name}/{index}"]).model
            assert figure.count == count and found.low < found.value == pytest.approx(expected, abs=1e-4)
            assert found.value < found.high
    assert "mse/2" not in result.figures and "Pearson's r: 1 " in str(result)
    assert result.rows[0]["labels"] == [rows[0]["label"][0], None, None]
    assert result.rows[0]["model"]["attributes"] == pytest.approx(outputs[0], abs=1e-5)

    merged = evaluate(run.model, [row | {"label": row["label"][0]} for row in rows], base=run.model).figures
    expected = oracle([row["label"][0] for row in rows], list(map(statistics.mean, outputs)))
    assert {name: each.model.value for name, each in merged.items()} == pytest.approx(expected, abs=1e-4)
    assert all(each.difference.value == pytest.approx(0) for each in merged.values())
    assert evaluate(run.model, tiny.pair_rows(3)).figures.keys() == {"ranking_accuracy"}
    with pytest.raises(InputError, match=r"has 2 labels, but run has 3 output"):
        evaluate(run.model, [{"text": "a", "label": [1, 2]}])


def test_ratings_give_named_figures_and_still_pairs(llama, tmp_path):
    rows = [
        {"prompt": "ab"[n // 3], "response": " cat" * n + " no", "helpfulness": n, "verbosity": 2} for n in range(5)
    ]
    result = evaluate(runs.train("rm", llama, tmp_path, {"trainer.max_steps": 1}, rows=rows).model, rows)
    assert (result.figures["ranking_accuracy"].count, result.figures["spearman/helpfulness"].prompts) == (2, 2)
    assert "mae/verbosity" in result.figures and "no pearson/verbosity, since the labels" in str(result)


def test_a_stock_regression_model(tmp_path):
    head = {"auto": AutoModelForSequenceClassification, "num_labels": 1, "problem_type": "regression"}
    model = tiny.make_model(tmp_path, num_hidden_layers=1, **head)
    rows = [row | {"label": row["label"][0]} for row in labelled_rows(6, seed=2)]
    expected = oracle([row["label"] for row in rows], [x for (x,) in outputs_of(model, [x["text"] for x in rows])])
    found = {name: each.model.value for name, each in evaluate(model, rows).figures.items()}
    assert found == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("by_rank", "prompts"),
    [(False, 20), *(pytest.param(*x, marks=pytest.mark.slow) for x in ((True, 20), (False, 300)))],
)
def test_a_correlations_interval_covers_the_truth_when_a_prompts_rows_are_alike(by_rank, prompts):
    rng, owners, covered = np.random.default_rng(0), np.arange(prompts).repeat(4), []
    truths = 6 / np.pi * np.arcsin(np.array([0.8, 0.6]) / 2) if by_rank else np.array([0.8, 0.6])
    for _ in range(300):
        labels, first, second = rng.normal(size=(3, prompts))[:, owners] + 0.3 * rng.normal(size=(3, len(owners)))
        sides = [0.8 * labels + 0.6 * first, 0.6 * labels + 0.8 * second]
        figure = correlation(owners.tolist(), labels, sides, by_rank)
        found = zip((figure.model, figure.base, figure.difference), (*truths, truths[0] - truths[1]), strict=True)
        covered.append([each.low <= truth <= each.high for each, truth in found])
    assert all(0.91 < share < 0.99 for share in np.mean(covered, axis=0))


def test_one_prompt_says_nothing_of_a_correlation():
    figure = correlation(["a"] * 3, np.array([1.0, 2, 3]), [np.array([1.0, 2, 4])], by_rank=True)
    assert (figure.model.value, figure.model.low, figure.model.high) == (pytest.approx(1), -1, 1)
