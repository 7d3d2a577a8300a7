"""LoRA against the PEFT library."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from nemo_aligner import InputError, PPOTrainer, score
from nemo_aligner.config.settings import leaves
from nemo_aligner.engine.torch.engine import TorchEngine
from tests.helpers import runs, tiny
from tests.helpers.runs import LORA, SGD
from tests.models.test_families import FAMILIES, ROWS, padded_batch

TUNING = "model.peft.lora_tuning"
IDS = torch.arange(10, 40)[None]


@pytest.fixture(scope="module")
def models(llama, gpt2, tmp_path_factory):
    made = {
        family: tiny.make_model(tmp_path_factory.mktemp(family), family, num_hidden_layers=3, **FAMILIES[family])
        for family in ("mixtral", "qwen3_moe", "nemotron")
    }
    return {"llama": llama, "gpt2": gpt2, **made}


def logits(folder, adapter=None):
    model = AutoModelForCausalLM.from_pretrained(folder)
    return (peft.PeftModel.from_pretrained(model, adapter) if adapter else model).eval()(IDS).logits


def starting_from(adapter):
    return {"model.peft.restore_from_path": adapter}


def make_adapter(base, folder, **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **{"r": 2, "lora_alpha": 3} | options)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    model.save_pretrained(folder)
    return model.eval()


@pytest.mark.parametrize(
    ("family", "targets", "layers"),
    [
        ("llama", ["all"], None),
        ("llama", ["q_proj", "mlp_fc2"], [2, 5]),
        ("gpt2", ["all"], None),
        ("gpt2", ["v_proj"], [1]),
        ("nemotron", ["mlp"], None),
        ("mixtral", ["all", "router"], None),
        ("mixtral", ["mlp_fc1"], [2]),
        ("qwen3_moe", ["all"], None),
        ("qwen3_moe", ["mlp_fc2"], [1]),
    ],
)
def test_peft_loads_the_adapter_and_the_merged_model_equals_it(models, tmp_path, family, targets, layers):
    keys = SGD | LORA | {f"{TUNING}.target_modules": targets, f"{TUNING}.layer_selection": layers, "model.optim.lr": 1}
    for steps in (1, 2):  # the second export goes into a used folder
        result = runs.train("sft", models[family], tmp_path / "run", keys, {"trainer.max_steps": steps}, rows=ROWS)
    merged = logits(result.model)
    torch.testing.assert_close(merged, logits(models[family], result.out / "adapter"), rtol=1e-4, atol=1e-4)
    assert (merged - logits(models[family])).abs().max() > 1e-2

    again = starting_from(result.out / "adapter") | {"trainer.max_steps": 0}
    torch.testing.assert_close(
        logits(runs.train("sft", models[family], tmp_path / "again", again, rows=ROWS).model), merged
    )


@pytest.mark.parametrize(
    ("words", "policy", "critic"),
    [
        (f"{TUNING}.alpha=null model.peft.restore_from_path=null", None, None),
        ("model.peft.peft_scheme=lora", 32, 32),
        (f"{TUNING}.adapter_dim=32", 32, 32),
        (f"{TUNING}.layer_selection=[1] critic.peft.lora_tuning.adapter_dim=4", 32, 4),
        ("model.peft.restore_from_path=adapter", 32, 32),
        (f"{TUNING}.adapter_dim=8 critic.peft.peft_scheme=none", 8, None),
        (f"{TUNING}.adapter_dim=8 ~{TUNING}.adapter_dim", None, None),
        (f"{TUNING}.adapter_dim=8 model.peft.peft_scheme=none", None, None),
        (f"{TUNING}.adapter_dim=8 model.peft.peft_scheme=null", None, None),
        (f"{TUNING}.adapter_dim=8 model.peft.peft_scheme=none critic.peft.lora_tuning.alpha=1", None, 8),
    ],
)
def test_a_lora_key_means_lora_unless_the_scheme_says_otherwise(words, policy, critic):
    settings = PPOTrainer("model", overrides=words.split()).settings
    for section, rank in ((settings.model.peft, policy), (settings.critic.peft, critic)):
        assert section.peft_scheme == ("lora" if rank else "none")
        assert rank in (None, section.lora_tuning.adapter_dim) and section.lora_tuning.target_modules == ["all"]
    saved = {key: value for key, value in leaves(settings.model_dump(mode="json")) if ".peft." in key}
    assert PPOTrainer("model", overrides=saved).settings == settings


def test_only_the_chosen_matrices_change(llama, tmp_path):
    keys = LORA | {f"{TUNING}.target_modules": ["attention_dense", "mlp_fc1"], f"{TUNING}.layer_selection": [5]}
    keys["exp_manager.export_dtype"] = "float32"
    before = runs.weights(llama)
    for name, sizes in {"alone": {}, "bf16-pp2": runs.layout(pp=2) | {"trainer.precision": "bf16"}}.items():
        after = runs.weights(runs.train("sft", llama, tmp_path / name, keys, sizes).model)
        changed = {name.removeprefix("model.layers.4.") for name in before if not before[name].equal(after[name])}
        assert changed == {"self_attn.o_proj.weight", "mlp.gate_proj.weight", "mlp.up_proj.weight"}


@pytest.mark.parametrize(
    ("family", "options", "sizes"),
    [
        ("llama", {"target_modules": ["q_proj", "v_proj"]}, {}),
        ("llama", {"target_modules": "all-linear", "use_rslora": True}, runs.layout(tp=2)),
        ("llama", {"target_modules": "all-linear", "rank_pattern": {"k_proj": 5}, "alpha_pattern": {"up_proj": 1}}, {}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}, {}),
        ("mixtral", {"target_modules": ["o_proj", "w1", "w2", "w3", "gate"]}, runs.layout(tp=2)),
        ("qwen3_moe", {"target_modules": [], "target_parameters": ["mlp.experts.gate_up_proj"]}, {}),
    ],
)
def test_an_adapter_from_peft_trains_as_it_does_there(models, tmp_path, family, options, sizes):
    model = make_adapter(models[family], tmp_path / "start", **options)
    keys = (
        runs.one_step("sft")
        | starting_from(tmp_path / "start")
        | {"model.optim.lr": 0.5, "model.data.add_eos": family != "gpt2"}
    )
    result = runs.train("sft", models[family], tmp_path / "run", keys, sizes, rows=ROWS)
    if family == "gpt2":
        tokenizer = AutoTokenizer.from_pretrained(models[family])
        pieces = [[tokenizer.encode(text) for text in row.values()] for row in ROWS]
        loss = -sum(runs.transformers_sum(model, *each) for each in pieces) / sum(len(each[1]) for each in pieces)
    else:
        loss = model(**padded_batch(models[family])).loss
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()
    assert runs.series(result.out, "train/loss") == pytest.approx([loss.item()], rel=1e-5)
    for ours in (logits(result.model), logits(models[family], result.out / "adapter")):
        torch.testing.assert_close(ours, model(IDS).logits, rtol=1e-3, atol=1e-3)


def test_the_critics_adapters_start_as_the_policys_do():
    settings = PPOTrainer("m", overrides=[f"{TUNING}.column_init_method=xavier"]).settings
    assert settings.critic.peft.lora_tuning.column_init_method == "xavier"


def test_adapters_start_as_pefts_do(llama, tmp_path):
    """The default rates are meant for this start. At Xavier's larger one, two updates broke a model's tool calls."""
    out = runs.train("sft", llama, tmp_path, {"model.peft.peft_scheme": "lora", "trainer.max_steps": 0}).out
    torch.manual_seed(0)
    config = peft.LoraConfig(r=32, target_modules="all-linear")
    theirs = peft.get_peft_model_state_dict(peft.get_peft_model(AutoModelForCausalLM.from_pretrained(llama), config))
    ours, shares = load_file(out / "adapter/adapter_model.safetensors"), torch.tensor([0, 0.25, 0.5, 0.75, 1])
    assert ours.keys() >= theirs.keys() and theirs
    for name, wanted in theirs.items():
        tolerance = 0.15 * wanted.abs().max().item()
        torch.testing.assert_close(ours[name].quantile(shares), wanted.quantile(shares), rtol=0, atol=tolerance)


def test_an_adapter_with_a_module_per_expert(models, tmp_path):
    """As PEFT wrote them before Transformers stacked the experts. It still reads them."""
    torch.manual_seed(0)
    tensors = {
        f"base_model.model.{name.removesuffix('.weight')}.lora_{factor}.weight": 0.2 * torch.randn(shape)
        for name, weight in runs.weights(models["mixtral"]).items()
        for factor, shape in (("A", (2, weight.shape[-1])), ("B", (len(weight), 2)))
        if ".experts." in name
    }
    peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_alpha=3, target_modules=["w1", "w2", "w3"]).save_pretrained(
        tmp_path
    )
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    result = runs.train("sft", models["mixtral"], tmp_path / "run", starting_from(tmp_path), {"trainer.max_steps": 0})
    for ours in (logits(result.model), logits(models["mixtral"], result.out / "adapter")):
        torch.testing.assert_close(ours, logits(models["mixtral"], tmp_path), rtol=1e-4, atol=1e-4)


def test_a_reward_models_head_is_saved_with_its_adapter(llama, tmp_path):
    result = runs.train("rm", llama, tmp_path / "run", LORA, {"model.optim.lr": 1e-2})
    base = AutoModelForSequenceClassification.from_pretrained(llama, num_labels=1)
    model, texts = peft.PeftModel.from_pretrained(base, result.out / "adapter"), ["the cat good", "a dog no"]
    expected = [
        model(**AutoTokenizer.from_pretrained(llama)(text, return_tensors="pt")).logits.item() for text in texts
    ]
    again = runs.train("rm", llama, tmp_path / "again", starting_from(result.out / "adapter"), {"trainer.max_steps": 0})
    for folder in (result.model, again.model):
        assert [line["reward"] for line in score(folder, texts)] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("algorithm", ["dpo", "kto", "spin", "ppo"])
def test_all_roles_together_hold_one_copy_of_the_model(llama, tmp_path, monkeypatch, algorithm):
    engines = []
    monkeypatch.setattr(
        TorchEngine, "restored", lambda self, real=TorchEngine.restored: engines.append(self) or real(self)
    )
    result = runs.train(algorithm, llama, tmp_path, LORA, {f"{TUNING}.target_modules": ["q_proj"]})
    held = {weight.data_ptr(): weight.nbytes for engine in engines for weight in engine.model.parameters()}
    whole = sum(tensor.nbytes for tensor in runs.weights(llama).values())
    assert whole < sum(held.values()) < 1.1 * whole
    saved = load_file(result.out / "adapter/adapter_model.safetensors")
    assert all(tensor.any() for tensor in saved.values())
    assert sum(path.stat().st_size for path in result.out.rglob("*.distcp")) < whole


def test_the_reference_is_the_policy_as_it_started_with_a_loaded_adapter(llama, tmp_path):
    make_adapter(llama, tmp_path / "start", target_modules="all-linear")
    keys = starting_from(tmp_path / "start") | {"model.optim.lr": 1e-2}
    for algorithm, first in {"kto": 0.5, "dpo": 0.693147}.items():
        losses = runs.series(runs.train(algorithm, llama, tmp_path / algorithm, keys).out, "train/loss")
        assert losses[0] == pytest.approx(first, abs=1e-5) and abs(losses[-1] - first) > 1e-2


def test_adapter_dropout_acts_in_training_and_survives_recomputation(llama, tmp_path):
    keys = SGD | LORA | {f"{TUNING}.row_init_method": "xavier"}
    rate = {f"{TUNING}.adapter_dropout": 0.3}
    plain, dropped = (
        runs.train("sft", llama, tmp_path / str(bool(each)), keys, each, val=ROWS).out for each in ({}, rate)
    )
    full = runs.layout(activations_checkpoint_granularity="full")
    runs.assert_same_run(runs.train("sft", llama, tmp_path / "again", keys, rate, full, val=ROWS).out, dropped)
    assert runs.series(plain, "val/loss")[0] == runs.series(dropped, "val/loss")[0]
    assert runs.series(plain, "train/loss")[0] != pytest.approx(runs.series(dropped, "train/loss")[0], rel=1e-3)


@pytest.mark.parametrize(("algorithm", "keys"), [("sft", LORA), ("dpo", {})])
def test_resuming_on_another_base_model_is_refused(llama, tmp_path, algorithm, keys):
    base = shutil.copytree(llama, tmp_path / "base")
    runs.train(algorithm, base, tmp_path / "run", keys)
    tiny.make_model(base, seed=7)
    with pytest.raises(InputError, match="is not the model that its run read"):
        runs.train(algorithm, base, tmp_path / "run", keys, {"trainer.max_steps": 5})


def test_what_cannot_be_adapted_is_refused(llama, gpt2, teacher, tmp_path):
    make_adapter(llama, tmp_path / "plain", target_modules=["q_proj"])
    make_adapter(llama, tmp_path / "head", target_modules=["q_proj"], modules_to_save=["norm"])
    dora = shutil.copytree(tmp_path / "plain", tmp_path / "dora") / "adapter_config.json"
    dora.write_text(json.dumps(runs.read_json(dora) | {"use_dora": True}))
    attempts = [
        (llama, starting_from(dora.parent), "use_dora=True is not supported"),
        (llama, starting_from(tmp_path / "head"), r"norm\.weight, which has no place"),
        (teacher, starting_from(tmp_path / "plain"), r"layers\.3.*give its base|layers\.3.*Give its base"),
        (llama, starting_from(gpt2), "not a PEFT adapter"),
        (llama, LORA | {f"{TUNING}.layer_selection": [6]}, "names layer 6, but the model has 5"),
        (llama, LORA | {f"{TUNING}.target_modules": ["router"]}, "matches nothing"),
    ]
    for model, keys, message in attempts:
        with pytest.raises(InputError, match=message):
            runs.train("sft", model, tmp_path / "run", keys)


def test_adapters_cannot_change_under_a_run_or_silently_apply_twice(llama, tmp_path):
    result = runs.train("sft", llama, tmp_path / "run", LORA)
    for change in ({f"{TUNING}.target_modules": ["attention"]}, {f"{TUNING}.alpha": 3}):
        with pytest.raises(InputError, match="has adapters of rank 3 and scale 2 on 35 projections"):
            runs.train("sft", llama, result.out, LORA, change, {"trainer.max_steps": 5})
    onwards = starting_from(result.out / "adapter") | {"trainer.max_steps": 0}
    with pytest.raises(InputError, match=r"has other weights.*already merged"):
        runs.train("sft", result.model, tmp_path / "twice", onwards)
    twice = runs.train("sft", result.model, tmp_path / "twice", onwards, {"model.peft.allow_other_base": True})
    torch.testing.assert_close(logits(twice.model), logits(result.model, result.out / "adapter"), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("precision", "change"),
    [
        (32, "replace"),
        *(pytest.param("bf16", change, marks=pytest.mark.slow) for change in ("replace", "cut", "move", "none")),
        pytest.param(32, "move", marks=pytest.mark.slow),
    ],
)
def test_the_merged_model_is_what_was_trained_whatever_becomes_of_the_base(
    llama, tmp_path, monkeypatch, warnings_, precision, change
):
    base, step = shutil.copytree(llama, tmp_path / "base"), TorchEngine.step
    file = base / "model.safetensors"
    other = save({name: tensor + 1 for name, tensor in runs.weights(llama).items()}, {"format": "pt"})
    changes = {
        "replace": lambda: file.write_bytes(other),
        "cut": lambda: file.write_bytes(other[:1000]),
        "move": lambda: file.rename(tmp_path / "moved"),
        "none": lambda: None,
    }
    monkeypatch.setattr(TorchEngine, "step", lambda self: (changes[change](), step(self))[1])
    keys = {"trainer.max_steps": 1, "trainer.precision": precision, "exp_manager.export_dtype": "float32"}
    result = runs.train("sft", base, tmp_path / "run", SGD, LORA, keys, rows=ROWS)

    is_rounded = precision == "bf16" and change != "none"
    model = AutoModelForCausalLM.from_pretrained(llama)
    for parameter in model.parameters() if is_rounded else ():
        parameter.data = parameter.data.bfloat16().float()
    expected = peft.PeftModel.from_pretrained(model, result.out / "adapter").merge_and_unload().state_dict()
    ours = AutoModelForCausalLM.from_pretrained(result.model).state_dict()
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-6)
    assert any("has changed or moved" in message for message in warnings_) == is_rounded
