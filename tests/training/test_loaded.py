"""Loaded models and tokenizers as a trainer's arguments. The oracle is the same run from folders that were saved."""

import copy
import os
import re
import shutil
import signal

import huggingface_hub.constants
import peft
import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from nemo_aligner import InputError, SFTTrainer, evaluate, generate
from tests.helpers import any_model, runs, tiny

QUICK = {"trainer.max_steps": 2, "model.optim.lr": 1e-2, "~model.optim.sched": None}
IDS = torch.tensor([[5, 6, 7, 8]])
HUB_NAME = "owner/tiny"


def load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, **options), AutoTokenizer.from_pretrained(folder)


def saved(folder, *objects):
    for each in objects:
        each.save_pretrained(folder)
    return folder


def assert_holds(model, folder):
    expected = type(model).from_pretrained(folder, dtype=model.dtype).state_dict()
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


def card_header(folder):
    return yaml.safe_load((folder / "README.md").read_text().split("---")[1])


def start_folder(result):
    return yaml.safe_load((result.out / "config.yaml").read_text())["pretrained_checkpoint"]["restore_from_path"]


@pytest.fixture
def from_hub(llama, tmp_path, monkeypatch):
    """A model that was loaded by its hub name, from the hub's cache."""
    repository = tmp_path / "hub" / "models--owner--tiny"
    shutil.copytree(llama, repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return load(HUB_NAME)


@pytest.mark.parametrize(
    ("devices", "dtype"), [(1, torch.bfloat16), pytest.param(2, torch.float32, marks=pytest.mark.slow)]
)
def test_all_that_was_changed_in_memory_is_trained_and_comes_back(llama, tmp_path, devices, dtype):
    model, tokenizer = load(llama, dtype=dtype)
    tokenizer.add_tokens(["<note>"])
    tokenizer.chat_template = tiny.CHATML.replace("m['content']", "'<note>' + m['content']")
    model.resize_token_embeddings(len(tokenizer))
    model.model.norm.weight.data *= 2
    head = model.lm_head.weight
    expected = runs.train("sft", saved(tmp_path / "saved", model, tokenizer), tmp_path / "expected", QUICK)

    tokenizer("a call like this leaves its limit in the tokenizer's file", truncation=True, max_length=3)
    result = runs.train("sft", model, tmp_path / "run", QUICK, tokenizer=tokenizer, devices=devices)
    assert runs.series(result.out, "train/loss") == pytest.approx(runs.series(expected.out, "train/loss"), rel=1e-4)
    assert_holds(model, result.model)
    assert model.dtype == dtype and model.lm_head.weight is head is model.get_input_embeddings().weight
    exported = AutoTokenizer.from_pretrained(result.model)
    assert (exported.chat_template, exported.get_vocab()) == (tokenizer.chat_template, tokenizer.get_vocab())


@pytest.mark.parametrize(
    "algorithm", [pytest.param(x, marks=[pytest.mark.slow] * (x not in ("distill", "grpo"))) for x in runs.TRAINERS]
)
def test_every_trainer_takes_loaded_models(llama, teacher, reward_model, tmp_path, algorithm):
    auto = AutoModelForSequenceClassification if algorithm == "rm" else AutoModelForCausalLM
    start = reward_model if algorithm == "rm" else llama
    named, loaded, model = {}, {}, auto.from_pretrained(start)
    if algorithm == "distill":
        named, loaded = {"teacher": teacher}, {"teacher": AutoModelForCausalLM.from_pretrained(teacher)}
    if algorithm in ("ppo", *runs.GROUPED):
        named = {"reward": reward_model}
        loaded = {"reward": AutoModelForSequenceClassification.from_pretrained(reward_model)}
    expected = runs.train(algorithm, start, tmp_path / "expected", QUICK, **named)
    runs.assert_same_run(runs.train(algorithm, model, tmp_path / "run", QUICK, **loaded).out, expected.out, exact=True)
    assert_holds(model, expected.model)


def test_the_same_cell_again_goes_on_and_another_out_starts_from_the_result(llama, tmp_path):
    (model, tokenizer), longer = load(llama), {"trainer.max_steps": 3}
    first = runs.train("sft", model, tmp_path / "run", QUICK, tokenizer=tokenizer)
    assert runs.train("sft", model, tmp_path / "run", QUICK, tokenizer=tokenizer) == first
    runs.train("sft", model, tmp_path / "run", QUICK, longer, tokenizer=tokenizer)
    assert_holds(model, runs.train("sft", llama, tmp_path / "expected", QUICK, longer).model)

    fresh, _ = load(llama)  # as when the script is started again
    runs.train("sft", fresh, tmp_path / "run", QUICK, longer, tokenizer=tokenizer)
    assert_holds(fresh, first.model)

    second = runs.train("dpo", model, tmp_path / "dpo", QUICK, runs.LORA)
    assert runs.read_json(second.out / "adapter/adapter_config.json")["base_model_name_or_path"] == str(first.model)
    assert_holds(model, second.model)


def test_other_weights_do_not_resume_a_run(llama, tmp_path, warnings_):
    model, _ = load(llama)
    runs.train("sft", model, tmp_path, QUICK)
    model.model.norm.weight.data += 1
    with pytest.raises(InputError, match="from another model"):
        runs.train("sft", model, tmp_path, QUICK)
    assert "set_seed" in warnings_[-1]


def test_an_unchanged_model_is_not_copied_and_keeps_its_name(from_hub, tmp_path):
    model, tokenizer = from_hub
    tokenizer.pad_token = tokenizer.eos_token
    result = runs.train("sft", model, tmp_path / "run", QUICK, runs.LORA, tokenizer=tokenizer)
    assert os.path.islink(f"{start_folder(result)}/model.safetensors")
    assert card_header(result.model)["base_model"] == card_header(result.out / "adapter")["base_model"] == HUB_NAME
    assert runs.read_json(result.out / "adapter/adapter_config.json")["base_model_name_or_path"] == HUB_NAME
    assert "nemo_aligner/models" not in (result.model / "README.md").read_text()


@pytest.mark.slow
def test_a_changed_models_adapter_and_evaluation_have_the_changed_base(from_hub, tmp_path):
    model, tokenizer = from_hub
    model.model.norm.weight.data *= 2
    rows = tiny.chat_rows(4)
    result = runs.train("sft", model, tmp_path / "run", QUICK, runs.LORA, tokenizer=tokenizer, val=rows)
    assert "base_model" not in card_header(result.model)
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(result.out / "adapter")
    torch.testing.assert_close(adapted(IDS).logits, model(IDS).logits, **runs.TOLERANCE)
    loss = evaluate(result.out, rows).figures["loss"]
    assert -loss.difference.value == pytest.approx(
        runs.series(result.out, "val/loss")[0] - result.metrics["val/loss"], rel=1e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize("change", [0, 1])
def test_a_change_to_a_part_that_is_not_trained_is_kept(tmp_path, change):
    any_model.make(tmp_path / "start", "Gemma3ForConditionalGeneration", tiny.make_tokenizer())
    model, _ = load(tmp_path / "start")
    (weight := next(model.model.vision_tower.parameters())).data += change
    expected, result = weight.clone(), runs.train("sft", model, tmp_path / "run", QUICK)
    assert torch.equal(next(load(result.model)[0].model.vision_tower.parameters()), expected)
    assert os.path.islink(f"{start_folder(result)}/model.safetensors") == (not change)


def test_files_that_changed_after_loading_are_not_used(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "start")
    model, _ = load(folder)
    twin, nothing = copy.deepcopy(model), {"trainer.max_steps": 0}
    runs.train("sft", model, tmp_path / "first", nothing)
    tiny.make_model(folder, seed=5)
    assert_holds(load(llama)[0], runs.train("sft", twin, tmp_path / "second", nothing).model)


@pytest.mark.parametrize("name", ["default", pytest.param("mine", marks=pytest.mark.slow)])
def test_a_peft_model_trains_its_own_adapter(from_hub, llama, tmp_path, name):
    base, tokenizer = from_hub
    config = peft.LoraConfig(r=2, lora_alpha=5, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    model = peft.get_peft_model(base, config, adapter_name=name)
    before = model(IDS).logits
    untrained = runs.train("sft", model, tmp_path / "none", {"trainer.max_steps": 0}, tokenizer=tokenizer)
    torch.testing.assert_close(load(untrained.model)[0](IDS).logits, before, **runs.TOLERANCE)

    result = runs.train("sft", model, tmp_path / "run", QUICK, tokenizer=tokenizer)
    torch.testing.assert_close(load(result.model)[0](IDS).logits, model(IDS).logits, **runs.TOLERANCE)
    assert not torch.allclose(model(IDS).logits, before, atol=1e-2)
    assert runs.read_json(result.out / "adapter/adapter_config.json")["base_model_name_or_path"] == HUB_NAME
    assert runs.train("sft", model, tmp_path / "run", QUICK, tokenizer=tokenizer) == result
    assert_holds(model.unload(), llama)


@pytest.mark.parametrize("with_lora", [False, True])
def test_a_classifier_becomes_the_reward_model(llama, tmp_path, with_lora):
    model = AutoModelForSequenceClassification.from_pretrained(llama, num_labels=1)
    if with_lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="SEQ_CLS"))
    exported = AutoModelForSequenceClassification.from_pretrained(runs.train("rm", model, tmp_path, QUICK).model)
    torch.testing.assert_close(model(IDS).logits, exported(IDS).logits, **runs.TOLERANCE)


def test_tokens_and_a_template_from_keys_reach_the_loaded_objects(gpt2, llama, tmp_path):
    model, tokenizer = load(gpt2)
    keys = {"model.data.chat_template": str(llama), "model.data.added_tokens": ["<|im_start|>", "<|im_end|>"]}
    result = runs.train("sft", model, tmp_path, QUICK, keys, tokenizer=tokenizer)
    assert_holds(model, result.model)
    ids = tokenizer.apply_chat_template([tiny.user("a")])["input_ids"]
    assert ids == load(result.model)[1].apply_chat_template([tiny.user("a")])["input_ids"]
    assert tokenizer.convert_tokens_to_ids("<|im_end|>") in model.generation_config.eos_token_id
    assert runs.train("sft", model, tmp_path, QUICK, keys, tokenizer=tokenizer) == result


def test_a_named_model_takes_a_loaded_tokenizer(llama, tmp_path):
    _, tokenizer = load(llama)
    tokenizer.chat_template = tiny.CHATML.replace("m['content']", "'the ' + m['content']")
    (template := tmp_path / "template.jinja").write_text(tokenizer.chat_template)
    expected = runs.train("sft", llama, tmp_path / "expected", QUICK, {"model.data.chat_template": str(template)})
    runs.assert_same_run(runs.train("sft", llama, tmp_path / "run", QUICK, tokenizer=tokenizer).out, expected.out)


def test_a_run_takes_a_loaded_tokenizer_and_its_adapter_says_why_not(llama, tmp_path):
    first, (_, tokenizer) = runs.train("sft", llama, tmp_path / "first", QUICK, runs.LORA), load(llama)
    expected = runs.train("sft", first.model, tmp_path / "expected", QUICK)
    runs.assert_same_run(runs.train("sft", first.out, tmp_path / "run", QUICK, tokenizer=tokenizer).out, expected.out)
    with pytest.raises(InputError, match="nemo-aligner convert"):
        runs.train("sft", first.out / "adapter", tmp_path / "refused", QUICK, tokenizer=tokenizer)


def test_a_trained_peft_model_generates_under_the_template_that_it_learnt(llama, tmp_path):
    base, tokenizer = load(llama)
    tokenizer.chat_template = tiny.CHATML.replace("m['content']", "'the ' + m['content']")
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM"))
    result = runs.train("sft", model, tmp_path, QUICK, tokenizer=tokenizer)
    rows, keys = [{"prompt": [{"role": "user", "content": "Hi"}]}], {"model.inference.length_params.max_length": 3}
    (line,), (expected,) = (generate(each, rows, overrides=keys) for each in (model, result.model))
    assert line["logprobs"] == pytest.approx(expected["logprobs"], abs=1e-4)


def test_a_model_that_is_not_updated_is_pointed_out(llama, tmp_path, warnings_):
    model, _ = load(llama)
    runs.train("rm", model, tmp_path / "rm", QUICK)
    assert "has no place for what was trained" in warnings_[-1]
    interrupt = type("Interrupt", (), {"on_step": lambda *_: os.kill(os.getpid(), signal.SIGUSR1)})()
    assert runs.train("sft", model, tmp_path / "sft", QUICK, callbacks=[interrupt]).stopped
    assert "keeps its earlier weights" in warnings_[-1]
    assert_holds(model, llama)


def test_a_dry_run_writes_no_weights(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    model = AutoModelForCausalLM.from_config(load(llama, num_hidden_layers=2)[0].config)
    plan = SFTTrainer(model, tiny.chat_rows(4), tokenizer=load(llama)[1]).dry_run()
    assert not list(tmp_path.rglob("*.safetensors"))
    folder = saved(tmp_path / llama.name, model, load(llama)[1])
    lines = zip(plan.splitlines(), SFTTrainer(folder, tiny.chat_rows(4)).dry_run().splitlines(), strict=True)
    for ours, theirs in lines:
        assert "free" in ours or re.sub(r"/\S+", "", ours).split() == re.sub(r"/\S+", "", theirs).split()


def test_what_a_folder_cannot_stand_for_is_refused(llama):
    def refused(message, model, **arguments):
        with pytest.raises(InputError, match=message):
            SFTTrainer(model, tiny.chat_rows(4), **arguments).dry_run()

    model, tokenizer = load(llama)
    refused("or a Transformers model, not Linear", torch.nn.Linear(1, 1))
    refused("must be a loaded tokenizer, not str", model, tokenizer=str(llama))
    refused("on the meta device", copy.deepcopy(model).to("meta"))
    refused("give only one", model, overrides={"pretrained_checkpoint.restore_from_path": str(llama)})
    refused("of type LoRA", peft.get_peft_model(copy.deepcopy(model), peft.IA3Config()))
    merged = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig())
    merged.merge_adapter()
    refused("unmerge_adapter", merged)
    tokenizer.add_tokens(["<new>"])
    for each in (model, llama):
        refused("resize_token_embeddings", each, tokenizer=tokenizer)
    model.name_or_path = ""
    refused("pass one as tokenizer=", model)


@pytest.mark.parametrize("has_adapter", [False, True])
def test_generate_takes_a_loaded_model(llama, has_adapter):
    model = AutoModelForCausalLM.from_pretrained(llama)
    model.model.norm.weight.data.neg_()
    if has_adapter:
        model = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM"))
    keys = {"model.inference": {"sampling_params": {"use_greedy": True}, "length_params": {"max_length": 4}}}
    (line,) = generate(model, IDS.tolist(), overrides=keys)
    expected = runs.transformers_logprobs(model, IDS[0].tolist() + line["token_ids"])[3:]
    assert line["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)
