"""The rows of added tokens, and of tokens that a base never learnt, against Transformers and PEFT."""

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from nemo_aligner import InputError, evaluate, generate, score
from nemo_aligner.engine.merged_weights import PlainWeights
from nemo_aligner.engine.torch.engine import TorchEngine
from nemo_aligner.parallel.mesh import World
from tests.helpers import runs, tiny
from tests.helpers.runs import LORA, SGD
from tests.helpers.tiny import assistant, user

slow = pytest.mark.slow
TUNING = "model.peft.lora_tuning"
START, END, THINK = "<|im_start|>", "<|im_end|>", "<think>"
UNUSED = (START, END, *(f"<unused{n}>" for n in range(30)))
COLOURS = {"Sky": "Blue.", "Grass": "Green.", "Coal": "Black.", "Snow": "White."}
ROWS = [{"messages": [user(f"{thing} colour?"), assistant(colour)]} for thing, colour in COLOURS.items()]
THOUGHTS = [{"messages": [user(f"{x}?"), assistant(f"so{THINK}{colour}")]} for x, colour in COLOURS.items()]
ADDED = {"model.data.added_tokens": [THINK, "<tool>"]}
UNTRAINED = {"trainer.max_steps": 0}


def make_base(folder, tied=True, **changes):
    """It ships ChatML, but ends its texts with another token, and its unused tokens share one row."""
    tokenizer = tiny.make_tokenizer(special=UNUSED, eos="<|endoftext|>")
    tiny.make_model(folder, tokenizer=tokenizer, tie_word_embeddings=tied, num_hidden_layers=2, **changes)
    model = AutoModelForCausalLM.from_pretrained(folder)
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        table.weight.data[: len(UNUSED)] = table.weight.data[0].clone()
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    return {tied: make_base(tmp_path_factory.mktemp("base"), tied) for tied in (True, False)}


def with_adapter(base, adapter, auto=AutoModelForCausalLM, **options):
    model, tokens = auto.from_pretrained(base, **options), len(AutoTokenizer.from_pretrained(adapter))
    if tokens > model.config.vocab_size:
        model.resize_token_embeddings(tokens, mean_resizing=False)
    return peft.PeftModel.from_pretrained(model, adapter, is_trainable=True)


def exported(result, base):
    """As Transformers loads the merged model, and as PEFT loads the adapter."""
    return AutoModelForCausalLM.from_pretrained(result.model), with_adapter(base, result.out / "adapter")


def turns(tokenizer, row):
    """The prompt's ids, and the answer's up to its end token."""
    prompt = tokenizer.apply_chat_template(row["messages"][:1], add_generation_prompt=True)["input_ids"]
    return prompt, tokenizer.encode(row["messages"][1]["content"] + END)


def sft_loss(model, tokenizer, rows):
    pairs = [turns(tokenizer, row) for row in rows]
    return -sum(runs.transformers_sum(model, *pair) for pair in pairs) / sum(len(answer) for _, answer in pairs)


def trained_rows(result):
    config = runs.read_json(result.out / "adapter/adapter_config.json")
    tokenizer = AutoTokenizer.from_pretrained(result.model)
    return {
        module: set(tokenizer.convert_ids_to_tokens(ids))
        for module, ids in config.get("trainable_token_indices", {}).items()
    }


@pytest.mark.parametrize("tied", [True, pytest.param(False, marks=slow)])
def test_lora_learns_to_stop_at_a_token_that_the_base_never_learnt(bases, tmp_path, tied):
    keys = {"model.peft.peft_scheme": "lora", "model.optim.lr": 0.02, "trainer.max_steps": 40}
    result = runs.train("sft", bases[tied], tmp_path, keys, {"model.global_batch_size": 4}, rows=ROWS)
    tokenizer = AutoTokenizer.from_pretrained(result.model)
    prompt, answer = turns(tokenizer, ROWS[0])
    merged, adapted = exported(result, bases[tied])
    for model in (merged, adapted):  # with a frozen row, it cannot be above 1/32
        assert runs.transformers_logprobs(model, prompt + answer)[-1].exp() > 0.9
    assert merged.generate(torch.tensor([prompt]), max_new_tokens=20)[0].tolist() == prompt + answer
    modules = ["model.embed_tokens", *["lm_head"] * (not tied)]
    assert trained_rows(result) == {module: {START, END} for module in modules}


@slow
def test_rows_stay_frozen_in_a_chat_model_and_with_the_switch_off(llama, bases, tmp_path):
    off = {f"{TUNING}.train_new_tokens": False}
    assert not trained_rows(runs.train("sft", llama, tmp_path / "chat", LORA, UNTRAINED))
    assert not trained_rows(runs.train("sft", bases[True], tmp_path / "off", LORA, UNTRAINED, off))
    with pytest.raises(InputError, match="would stay untrained"):
        runs.train("sft", llama, tmp_path / "refused", LORA, ADDED, off)


@pytest.mark.parametrize(("distance", "is_trained"), [(0.06, False), (0.001, True)])
def test_a_chat_models_markers_may_be_as_close_as_granites(llama, tmp_path, distance, is_trained):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(llama), AutoTokenizer.from_pretrained(llama)
    table, marker = model.get_input_embeddings().weight.data, tokenizer.convert_tokens_to_ids("<|im_start|>")
    table[marker] = table[-1]
    table[marker, 0] += distance * table.norm(dim=1).mean()
    for each in (model, tokenizer):
        each.save_pretrained(tmp_path / "chat")
    assert bool(trained_rows(runs.train("sft", tmp_path / "chat", tmp_path / "run", LORA, UNTRAINED))) == is_trained


LAYOUTS = {
    "tp2": runs.layout(tp=2),
    "tp2-sequence": runs.layout(tp=2, sequence_parallel=True),
    "pp2": runs.layout(pp=2),
    "tp2-pp2": runs.layout(tp=2, pp=2),
    "dp2": runs.layout(dp=2),
}


@pytest.mark.parametrize("tied", [pytest.param(True, marks=slow), False])
@pytest.mark.parametrize("sizes", [{}, *(pytest.param(each, id=name, marks=slow) for name, each in LAYOUTS.items())])
def test_a_step_on_the_rows_is_pefts(bases, tmp_path, tied, sizes):
    """The rows are at both ends of the vocabulary, so each tensor-parallel rank has some."""
    keys = LORA | ADDED | runs.one_step("sft") | {"model.optim.lr": 0.5, "model.global_batch_size": 4}
    start = runs.train("sft", bases[tied], tmp_path / "start", keys, UNTRAINED, rows=THOUGHTS)
    model, tokenizer = with_adapter(bases[tied], start.out / "adapter"), AutoTokenizer.from_pretrained(start.model)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.5), []
    for _ in range(2):  # the second step computes with rows that have moved
        optimizer.zero_grad()
        losses.append(sft_loss(model, tokenizer, THOUGHTS))
        losses[-1].backward()
        optimizer.step()
    result = runs.train("sft", bases[tied], tmp_path / "run", keys, sizes, {"trainer.max_steps": 2}, rows=THOUGHTS)
    assert runs.series(result.out, "train/loss") == pytest.approx([each.item() for each in losses], rel=1e-4)
    ids = torch.tensor([[*turns(tokenizer, THOUGHTS[0])[0], len(tokenizer) - 2, len(tokenizer) - 1, 1]])
    for ours in exported(result, bases[tied]):
        torch.testing.assert_close(ours(ids).logits, model(ids).logits, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("changes", "sizes"),
    [
        ({}, {}),
        pytest.param({"tied": False, "vocab_size": 300}, runs.layout(tp=2, pp=2), marks=slow),
        pytest.param({"vocab_size": 320}, runs.layout(tp=2), marks=slow),
        pytest.param({"tied": False}, runs.layout(tp=2, engine="megatron"), marks=slow),
    ],
)
def test_added_tokens_start_at_the_mean_and_are_trained_in_full(tmp_path, changes, sizes):
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2, "intermediate_size": 52}
    base = make_base(tmp_path / "base", **heads | changes)
    model, known = AutoModelForCausalLM.from_pretrained(base), len(AutoTokenizer.from_pretrained(base))
    model.resize_token_embeddings(max(known + 2, model.config.vocab_size), mean_resizing=False)
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        table.weight.data[known : known + 2] = table.weight.data[:known].mean(0)
    result = runs.train("sft", base, tmp_path / "run", runs.one_step("sft"), ADDED, sizes, rows=THOUGHTS)
    tokenizer = AutoTokenizer.from_pretrained(result.model)
    assert tokenizer.encode(f"{THINK}<tool>") == [known, known + 1]
    assert tokenizer.decode([known], skip_special_tokens=True) == THINK
    runs.assert_sgd_step(result, model, sft_loss(model, tokenizer, THOUGHTS))


@slow
def test_a_template_of_added_tokens_is_learnt_and_its_adapter_goes_on(gpt2, tmp_path):
    (template := tmp_path / "chatml.jinja").write_text(tiny.CHATML)
    keys = {"model.data.chat_template": template, "model.data.added_tokens": [START, END], "model.optim.lr": 0.03}
    keys |= {"model.peft.peft_scheme": "lora", "trainer.max_steps": 120, "model.global_batch_size": 4}
    result = runs.train("sft", gpt2, tmp_path / "run", keys, rows=ROWS)
    tokenizer = AutoTokenizer.from_pretrained(result.model)
    prompt, answer = turns(tokenizer, ROWS[0])
    merged = AutoModelForCausalLM.from_pretrained(result.model)
    assert merged.generate(torch.tensor([prompt]), max_new_tokens=20)[0].tolist() == prompt + answer
    assert tokenizer.decode(answer, skip_special_tokens=True) == "Blue."
    greedy = {"model.inference.sampling_params.use_greedy": True}
    assert generate(result.model, [{"prompt": ROWS[0]["messages"][:1]}], overrides=greedy)[0]["response"] == "Blue."

    card = (result.out / "adapter/README.md").read_text().split("```python\n")[1].split("```")[0]
    exec(card.replace('"BASE"', repr(str(gpt2))).replace('"MODEL"', repr(str(result.out / "adapter"))), {})

    onwards = {"model.peft.restore_from_path": result.out / "adapter"}
    again = runs.train("sft", gpt2, tmp_path / "again", onwards, UNTRAINED, rows=ROWS)
    assert turns(AutoTokenizer.from_pretrained(again.model), ROWS[0]) == (prompt, answer)
    torch.testing.assert_close(runs.weights(again.model), runs.weights(result.model))
    learnt, idle = (evaluate(each.out, ROWS).summary()["figures"]["loss"] for each in (result, again))
    assert learnt["difference"]["value"] < -3 and idle["difference"]["value"] == pytest.approx(0, abs=1e-4)


@slow
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("added", [False, True])
def test_pefts_own_trained_rows_are_read(bases, tmp_path, tied, added):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(bases[tied]), AutoTokenizer.from_pretrained(bases[tied])
    ids = [35, 1]
    if added:
        tokenizer.add_tokens([THINK])
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        ids.append(len(tokenizer) - 1)
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], trainable_token_indices=ids)
    model = peft.get_peft_model(model, config)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    model.save_pretrained(tmp_path / "start")
    tokenizer.save_pretrained(tmp_path / "start")
    keys = {"model.peft.restore_from_path": tmp_path / "start"}
    inputs = torch.tensor([[*ids, 7]])
    for ours in exported(runs.train("sft", bases[tied], tmp_path / "run", keys, UNTRAINED), bases[tied]):
        torch.testing.assert_close(ours(inputs).logits, model(inputs).logits, rtol=1e-4, atol=1e-4)


@slow
@pytest.mark.parametrize("from_adapter", [False, True])
def test_the_reference_has_the_rows_that_the_run_began_with(bases, tmp_path, from_adapter):
    base, keys = bases[False], LORA | ADDED | {"model.optim.lr": 0.02}
    if from_adapter:  # its projections change nothing, so it differs from the base in its rows alone
        sft = runs.train("sft", base, tmp_path / "sft", keys, rows=THOUGHTS).out / "adapter"
        model = with_adapter(base, sft)
        for name, parameter in model.named_parameters():
            parameter.data *= "lora_B" not in name
        model.save_pretrained(sft, save_embedding_layers=False)
        keys = {"model.peft.restore_from_path": sft, "model.optim.lr": 0.02}
    rows = [{"prompt": x["messages"][:1], "chosen": x["messages"][1]["content"], "rejected": "no"} for x in THOUGHTS]
    keys |= {"model.global_batch_size": 4, "model.dpo.ref_policy_kl_penalty": 0.1}
    start, first, second = (
        runs.train(
            "dpo",
            base,
            tmp_path / str(steps),
            keys,
            {"~model.optim.sched": None, "trainer.max_steps": steps},
            rows=rows,
        )
        for steps in range(3)
    )
    tokenizer = AutoTokenizer.from_pretrained(start.model)

    def margins(result):
        model = AutoModelForCausalLM.from_pretrained(result.model)
        pairs = [turns(tokenizer, row) for row in THOUGHTS]
        no = tokenizer.encode(f"no{END}")
        return torch.stack([runs.transformers_sum(model, x, y) - runs.transformers_sum(model, x, no) for x, y in pairs])

    expected = -torch.nn.functional.logsigmoid(0.1 * (margins(first) - margins(start))).mean().item()
    assert runs.series(second.out, "train/loss") == pytest.approx([0.693147, expected], abs=1e-4)


@slow
@pytest.mark.parametrize("tied", [True, False])
def test_rollouts_sample_with_the_trained_rows(bases, tmp_path, rollouts, tied):
    keys = LORA | ADDED | SGD | {"model.optim.lr": 3, "trainer.grpo.val_check_interval": 0}
    rows = [{"prompt": [user(f"{THINK}{thing}")], "wanted": "e"} for thing in COLOURS]
    first = runs.train("grpo", bases[tied], tmp_path / "first", keys, {"trainer.max_steps": 1}, rows=rows)
    runs.train("grpo", bases[tied], tmp_path / "second", keys, {"trainer.max_steps": 2}, rows=rows)
    model = with_adapter(bases[tied], first.out / "adapter")
    for completion in rollouts[-1]:
        prompt = completion.request.prompt.tolist()
        expected = runs.transformers_logprobs(model, prompt + completion.tokens.tolist())[len(prompt) - 1 :]
        torch.testing.assert_close(completion.logprobs, expected.detach(), rtol=1e-3, atol=1e-3)


@slow
def test_a_sampler_of_the_plain_model_is_sent_the_trained_rows(bases, tmp_path, monkeypatch):
    sent, step = {}, TorchEngine.step

    def step_and_send(engine):
        weights = PlainWeights(engine, World(runs.CPU), receiving=True)
        if not sent:
            sent.update(weights.stream(everything=True))
        metrics = step(engine)
        sent.update(weights.stream(everything=False))
        return metrics

    monkeypatch.setattr(TorchEngine, "step", step_and_send)
    result = runs.train("sft", bases[False], tmp_path, LORA, ADDED, SGD, rows=THOUGHTS * 2)
    model = with_adapter(bases[False], result.out / "adapter").merge_and_unload()
    torch.testing.assert_close(sent["embed.weight"], model.get_input_embeddings().weight)
    torch.testing.assert_close(sent["head.weight"], model.get_output_embeddings().weight)


@slow
@pytest.mark.parametrize(
    ("algorithm", "tied", "sizes"),
    [
        ("ppo", True, runs.layout(tp=2)),
        ("grpo", True, runs.layout(pp=2) | {"trainer.grpo.trt_llm.reshard": True}),
        ("spin", False, runs.layout(pp=2)),
    ],
)
def test_methods_that_sample_resume_on_another_layout(bases, tmp_path, algorithm, tied, sizes):
    keys = LORA | ADDED | SGD | {"model.optim.lr": 1}
    rows = [{"prompt": [user(f"{THINK}{n}")], "wanted": "e"} for n in range(8)] if algorithm != "spin" else THOUGHTS * 6
    whole = runs.train(algorithm, bases[tied], tmp_path / "whole", keys, rows=rows)
    runs.train(algorithm, bases[tied], tmp_path / "run", keys, {"trainer.max_steps": 1}, rows=rows)
    result = runs.train(algorithm, bases[tied], tmp_path / "run", keys, sizes, rows=rows)
    torch.testing.assert_close(runs.weights(result.model), runs.weights(whole.model), rtol=1e-3, atol=1e-4)


@slow
def test_a_reward_model_trains_the_rows_of_added_tokens(bases, tmp_path):
    rows = [{"prompt": thing, "chosen": f" {THINK}", "rejected": " <tool>"} for thing in COLOURS]
    result = runs.train("rm", bases[False], tmp_path, LORA, ADDED, {"model.optim.lr": 1e-2}, rows=rows)
    model = with_adapter(bases[False], result.out / "adapter", AutoModelForSequenceClassification, num_labels=1)
    tokenizer, texts = AutoTokenizer.from_pretrained(result.model), [f"Sky {THINK}", "Sky <tool>"]
    expected = [model(**tokenizer(text, return_tensors="pt")).logits.item() for text in texts]
    assert [line["reward"] for line in score(result.model, texts)] == pytest.approx(expected, abs=1e-5)
    assert expected[0] > expected[1]
