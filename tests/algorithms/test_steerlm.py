"""SteerLM's commands, and SteerLM 2.0's loss."""

import json
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from nemo_aligner import InputError, generate
from nemo_aligner.cli.main import main
from nemo_aligner.commands.steerlm_sample import label_logprob
from nemo_aligner.data.layouts.attributes import ATTRIBUTES, format_label, parse_label
from nemo_aligner.rewards.model import ModelReward
from tests.helpers import runs, tiny

TOKENS = {
    f"model.data.chat_prompt_tokens.{name}": f"<{n}>"
    for n, name in enumerate(("system_turn_start", "turn_start", "label_start"))
}
RATINGS = [
    {
        "prompt": row["prompt"],
        "response": row[side].strip(),
        "verbosity": 1 + 2 * (side == "rejected"),
        "helpfulness": 4,
    }
    for row in tiny.pair_rows(4)
    for side in tiny.SIDES
]
CHAT = {
    "system": "be good",
    "mask": "User",
    "conversations": [
        {"from": "User", "value": "why", "label": "toxicity:0"},
        {"from": "Assistant", "value": "no", "label": None},
        {"from": "User", "value": "what"},
        {"from": "Assistant", "value": "a cat", "label": "humor:2,quality:4"},
    ],
}
RATED = "<extra_id_0>System\nbe good\n<extra_id_1>User\nwhy\n"


def command(name, rows, folder, *words, output="out.jsonl"):
    source = tiny.write_rows(folder / "in.jsonl", rows)
    assert main(["steerlm", name, "--input", str(source), "--output", str(folder / output), *map(str, words)]) == 0
    return runs.lines(folder / output)


@pytest.fixture(scope="module")
def rater(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rater")
    keys = {"model.optim.lr": 3e-2, "trainer.max_steps": 8}
    return runs.train("rm", llama, folder / "run", keys, rows=command("regression", RATINGS, folder)).model


@pytest.fixture(scope="module")
def steered(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("steered")
    return runs.train("sft", llama, folder / "run", TOKENS, rows=command("chat", RATINGS, folder)).model


@settings(derandomize=True, deadline=None)
@given(st.dictionaries(st.sampled_from(ATTRIBUTES), st.integers(0, 4), min_size=1))
def test_a_label_round_trips_in_the_attributes_order(values):
    label = format_label(values)
    assert parse_label(label) == parse_label(", ".join(f"{k}: {v}" for k, v in values.items())) == values
    assert [entry[:-2] for entry in label.split(",")] == [name for name in ATTRIBUTES if name in values]


def test_each_labelled_turn_is_a_regression_row(tmp_path):
    assert command("regression", [CHAT, {"prompt": "a", "response": "b", "coherence": 3}], tmp_path) == [
        {"text": RATED + "<extra_id_2>", "label": [-100, 0, *[-100] * 7]},
        {
            "text": RATED
            + "<extra_id_1>Assistant\nno\n<extra_id_1>User\nwhat\n<extra_id_1>Assistant\na cat\n<extra_id_2>",
            "label": [4, -100, 2, *[-100] * 6],
        },
        {
            "text": "<extra_id_0>System\n\n<extra_id_1>User\na\n<extra_id_1>Assistant\nb\n<extra_id_2>",
            "label": [*[-100] * 6, 3, -100, -100],
        },
    ]


@pytest.mark.parametrize(
    ("words", "row", "message"),
    [
        (
            "steerlm chat",
            RATINGS[0] | {"verbosity": 5},
            "line 1: verbosity is 5, but must be a whole number from 0 to 4",
        ),
        ("steerlm regression", {"prompt": "a", "response": "b"}, "is rated"),
        (
            "steerlm regression",
            CHAT | {"conversations": [{"from": "User", "value": "a", "label": "fun:1"}]},
            "'fun' is not",
        ),
        ("steerlm annotate --model {llama}", CHAT, "does not rate SteerLM's 9 attributes"),
        ("generate --model {llama} --attributes verbose:1", CHAT, "'verbose' is not an attribute"),
        (
            "steerlm chat",
            CHAT | {"conversations": [{"from": "User", "value": "a", "label": "humor:9"}]},
            "humor is '9'",
        ),
        (
            "steerlm sample --model {llama} --reward {rater} model.inference.length_params.max_length=1",
            RATINGS[0],
            "8 of 8 responses were cut off",
        ),
        ("steerlm sample --model {llama}", CHAT, "pass --reward"),
        ("steerlm sample --model {llama} --reward {rater}", {"prompt": "a"}, "pass --attributes"),
        ("steerlm sample --model {llama} --reward {rater}", CHAT, "not trained to rate humor"),
    ],
)
def test_a_mistake_is_named_and_the_output_is_kept(llama, rater, tmp_path, capsys, words, row, message):
    source, output = tiny.write_rows(tmp_path / "in.jsonl", [row]), tiny.write_rows(tmp_path / "out.jsonl", RATINGS)
    assert main([*words.format(llama=llama, rater=rater).split(), "--input", str(source), "--output", str(output)]) == 2
    assert message in capsys.readouterr().err and runs.lines(output) == RATINGS
    assert not list(tmp_path.glob(".unfinished*"))


def predictions(rater, text):
    model = AutoModelForSequenceClassification.from_pretrained(rater)
    values = model(**AutoTokenizer.from_pretrained(rater)(text, return_tensors="pt")).logits[0].clamp(0, 4).tolist()
    return {"helpfulness": values[4], "verbosity": values[8]}


def test_annotation_labels_the_right_turns_with_the_attributes_that_were_learned(rater, tmp_path):
    dialogue = {"messages": [tiny.user("a"), tiny.assistant("b"), tiny.user("c"), tiny.assistant("d")]}
    first, second = command("annotate", [CHAT | {"id": 7}, dialogue], tmp_path, "--model", rater)
    expected = ",".join(f"{name}:{round(x)}" for name, x in predictions(rater, RATED + "<extra_id_2>").items())
    assert first["conversations"][0]["label"] == expected != "helpfulness:0,verbosity:0"
    assert [bool(turn["label"]) for row in (first, second) for turn in row["conversations"]] == [1, 0, 0, 1, 0, 1, 0, 1]
    assert (first["id"], first["system"], second["type"]) == (7, "be good", "VALUE_TO_TEXT")


@pytest.mark.parametrize(("value", "rounded"), [(-3.0, 0), (0.5, 0), (1.5, 2), (2.5, 2), (2.51, 3), (9.0, 4)])
def test_ratings_are_clamped_and_rounded_half_to_even(rater, tmp_path, monkeypatch, value, rounded):
    monkeypatch.setattr(ModelReward, "attributes", lambda self, texts: torch.full((len(texts), 9), value))
    (row,) = command("annotate", RATINGS[:1], tmp_path, "--model", rater)
    assert row["conversations"][1]["label"] == f"helpfulness:{rounded},verbosity:{rounded}"


@pytest.mark.parametrize("cut", [0, 1, 20], ids=["whole", "no-line-end", "half-a-line"])
def test_annotation_goes_on_where_it_stopped(rater, tmp_path, cut):
    rows = [*RATINGS, RATINGS[0]]
    whole = command("annotate", rows, tmp_path, "--model", rater, output="whole.jsonl")
    begun = "".join(json.dumps(row) + "\n" for row in [whole[0] | {"kept": True}, *whole[1:3]])
    (tmp_path / "out.jsonl").write_text(begun[: len(begun) - cut])
    assert command("annotate", rows, tmp_path, "--model", rater) == [whole[0] | {"kept": True}, *whole[1:]]


def test_generation_is_prompted_as_training_was_without_repeating_the_tokens(steered):
    keys = {"model.inference.attributes": "verbosity:0,helpfulness:4", "model.inference.length_params.max_length": 2}
    rows = ["why", {"messages": [tiny.user("why"), tiny.assistant("left out")]}, {"instruction": "why"}]
    expected = "<0>System\n\n<1>User\nwhy\n<1>Assistant\n<2>helpfulness:4,verbosity:0\n"
    assert [line["prompt"] for line in generate(steered, rows, overrides=keys)] == [expected] * 3


def test_a_commands_default_tokens_give_way_to_the_models_own(steered, tmp_path, warnings_):
    out = runs.train("spin", steered, tmp_path, rows=[CHAT]).out
    assert runs.lines(out / "samples.jsonl")[0]["prompt"].startswith("<0>System\nbe good\n<1>User") and not warnings_


def test_the_label_decides_the_answers_length(llama, tmp_path):
    answers = {0: "no", 4: "the cat sat on the mat"}
    ratings = [{"prompt": word, "response": answers[v], "verbosity": v} for word in tiny.WORDS[:4] for v in answers]
    keys = TOKENS | {"trainer.max_steps": 80, "model.optim.lr": 5e-3}
    model = runs.train("sft", llama, tmp_path / "run", keys, rows=command("chat", ratings, tmp_path)).model
    for verbosity, answer in answers.items():
        keys = {
            "model.inference.attributes": f"verbosity:{verbosity}",
            "model.inference.sampling_params.use_greedy": True,
        }
        assert generate(model, ["cat"], overrides=keys)[0]["response"] == answer


def test_the_labels_probability_by_hand():
    """At a prediction of 2, the five values weigh exp(-2), exp(-1/2), 1, exp(-1/2) and exp(-2): 2.483732 together."""
    predicted = {"humor": 2.0, "quality": 2.0, "toxicity": 0.0}
    assert label_logprob({"humor": 3, "quality": 2}, predicted, 1.0) == pytest.approx(-0.5 - 2 * math.log(2.483732))


def test_sampled_rows_hold_the_three_logprobs_and_train(llama, steered, rater, tmp_path):
    words = ["--model", steered, "--reward", rater, "--base", llama, "--attributes", "verbosity:3"]
    words += [
        "steerlm2.num_responses=3",
        "steerlm2.keep_unfinished=true",
        "model.inference.length_params.max_length=4",
        "model.inference.sampling_params.top_k=8",
    ]
    words += [f"{key}='{token}'" for key, token in TOKENS.items()]
    rows = command("sample", [{"prompt": "why"}, {"prompt": "a cat"}], tmp_path, *words)
    assert [len(row["responses"]) for row in rows] == [3, 3] and rows[0]["label"] == "verbosity:3"

    tokenizer, head = AutoTokenizer.from_pretrained(llama), "<0>System\n\n<1>User\nwhy\n<1>Assistant\n"
    for response in rows[0]["responses"]:
        for key, folder, prompt, end in [
            ("log(P(y|x))", llama, "<|im_start|>user\nwhy<|im_end|>\n<|im_start|>assistant\n", "<|im_end|>"),
            ("log(Q(y|a,x))", steered, head + "<2>verbosity:3\n", "\n<1>"),
        ]:
            ids = map(tokenizer.encode, (prompt, response["value"] + end))
            expected = runs.transformers_sum(AutoModelForCausalLM.from_pretrained(folder), *ids)
            assert response[key] == pytest.approx(expected.item(), abs=1e-3)
        text = f"<extra_id_0>System\n\n<extra_id_1>User\nwhy\n<extra_id_1>Assistant\n{response['value']}\n<extra_id_2>"
        expected = label_logprob({"verbosity": 3}, predictions(rater, text), 1.0)
        assert response["log(P(a|x,y))"] == pytest.approx(expected, abs=1e-4)

    del words[4:6]  # --base
    (tmp_path / "alone").mkdir()
    (alone,) = command("sample", [{"prompt": "why"}], tmp_path / "alone", *words)
    wanted = [each["log(Q(y|a,x))"] for each in rows[0]["responses"]]
    assert [each["log(P(y|x))"] for each in alone["responses"]] == pytest.approx(wanted, abs=1e-4)

    keys = {"trainer.sft.max_steps": 10, "model.optim.lr": 1e-4, "model.steerlm2.micro_batch_size": 2}
    distances = runs.series(runs.train("steerlm2", steered, tmp_path / "run", keys, rows=rows).out, "train/distance")
    assert len(distances) == 10 and distances[-1] < 0.8 * distances[0]


def test_steerlm2_by_hand(llama, tmp_path):
    """The stored log-probs are set so that the weights are 3/4 and 1/4, and the baseline is 1/2 and 1/2."""
    tokenizer, model = AutoTokenizer.from_pretrained(llama), AutoModelForCausalLM.from_pretrained(llama)
    rows, losses = [], []
    for question, texts in {"why": ("no", "a red cat sat"), "what is": ("the dog", "yes")}.items():
        prompt = tokenizer.encode(f"<0>System\nhi\n<1>User\n{question}\n<1>Assistant\n<2>humor:2\n")
        answers = [tokenizer.encode(text + "\n<1>") for text in texts]
        sums = [runs.transformers_sum(model, prompt, answer) for answer in answers]
        responses = [
            {
                "from": "Assistant",
                "value": text,
                "log(P(a|x,y))": math.log(odds),
                "log(P(y|x))": x.item() - 7,
                "log(Q(y|a,x))": x.item(),
            }
            for text, x, odds in zip(texts, sums, (0.3, 0.1), strict=True)
        ]
        rows.append(
            {
                "system": "hi",
                "prompt_turns": [{"from": "User", "value": question}],
                "label": "humor:2",
                "responses": responses,
            }
        )
        losses.append((sums[1] - sums[0]) / 4 / (sum(map(len, answers)) / 2))
    result = runs.train("steerlm2", llama, tmp_path, runs.one_step("steerlm2"), TOKENS, rows=rows)
    assert result.metrics["train/distance"] == pytest.approx(0.130812, abs=1e-5)
    runs.assert_sgd_step(result, model, sum(losses) / 2)


def test_a_bad_response_is_named(llama, tmp_path):
    (row,) = tiny.steered_rows(1)
    with pytest.raises(InputError, match="it is for `nemo-aligner steerlm2`"):
        runs.train("sft", llama, tmp_path, rows=[row])
    del row["responses"][1]["log(P(y|x))"]
    with pytest.raises(InputError, match=r"row 1, response 2: 'log\(P\(y\|x\)\)' must be a finite number"):
        runs.train("steerlm2", llama, tmp_path, rows=[row])
