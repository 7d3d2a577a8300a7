"""Adapters, checkpoints and runs' folders as models, against PEFT, Transformers and the runs' own exports."""

import json
import pickle
import shutil

import huggingface_hub
import openai
import peft
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from nemo_aligner import InputError, evaluate, generate, score
from nemo_aligner.cli.main import main
from nemo_aligner.commands.convert import convert
from nemo_aligner.models.opening import open_files
from nemo_aligner.models.source import ModelSource
from nemo_aligner.parallel.pieces import Part
from tests.helpers import runs, tiny
from tests.helpers.mock_hub import serving
from tests.helpers.runs import LORA
from tests.helpers.servers import Server
from tests.models.test_families import FAMILIES
from tests.models.test_lora import logits, make_adapter

FAST = {"model.optim.lr": 1e-2, "trainer.max_steps": 2}
LAST = "checkpoints/step_00000002"
SHORT = {"model.inference.length_params.max_length": 6}
PROMPTS = [{"prompt": [tiny.user("the cat <new>")]}, "a dog"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """It ships a chat template that it has not learnt, and its head is not tied."""
    folder, tokenizer = tmp_path_factory.mktemp("base"), tiny.make_tokenizer(eos="<|endoftext|>")
    return tiny.make_model(folder, tokenizer=tokenizer, num_hidden_layers=2, tie_word_embeddings=False)


@pytest.fixture(scope="module")
def lora_run(base, tmp_path_factory):
    keys = {"model.data.added_tokens": ["<new>"], "trainer.sft.val_check_interval": 1}
    keys["exp_manager.checkpoint_callback_params.save_top_k"] = -1
    val = tiny.write_rows(tmp_path_factory.mktemp("rows") / "val.jsonl", tiny.chat_rows(3, seed=5))
    return runs.train("sft", base, tmp_path_factory.mktemp("lora"), LORA, FAST, keys, val=val).out


def assert_is_export(name, export, tmp_path):
    """Its conversion has the export's weights, config, end tokens and tokenizer."""
    shutil.rmtree(tmp_path / "converted", ignore_errors=True)
    converted = convert(str(name), str(tmp_path / "converted"))
    torch.testing.assert_close(runs.weights(converted), runs.weights(export), rtol=0, atol=1e-6)
    for file in ("config.json", "generation_config.json"):
        if (export / file).exists():
            assert runs.read_json(converted / file) == runs.read_json(export / file)
    ours, theirs = (AutoTokenizer.from_pretrained(each) for each in (converted, export))
    for part in ("chat_template", "added_tokens_decoder", "special_tokens_map"):
        assert getattr(ours, part) == getattr(theirs, part)


def without_notes(run, target, *dropped):
    """A copy of a run as it was written before checkpoints and adapters had notes."""
    copy = shutil.copytree(run, target, ignore=shutil.ignore_patterns(*dropped))
    for path in [*copy.glob("checkpoints/*/state.json"), *copy.glob("adapter/base_model.json")]:
        path.write_text(json.dumps({key: x for key, x in runs.read_json(path).items() if key != "export_notes"}))
    for path in copy.glob("checkpoints/*/checksums.json"):
        path.write_text(json.dumps({key: x for key, x in runs.read_json(path).items() if key != "state.json"}))
    return copy


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"target_modules": "all-linear", "use_rslora": True, "rank_pattern": {"q_proj": 4}}),
        ("gpt2", {"target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True, "trainable_token_indices": [11, 30]}),
        pytest.param("phi3", {"target_modules": "all-linear"}, marks=pytest.mark.slow),  # on Transformers' code
        pytest.param(
            "qwen3_moe",
            {"target_modules": [], "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_pefts_adapter_is_a_model_with_pefts_logits(tmp_path, family, options):
    sizes = {} if family == "gpt2" else {"num_hidden_layers": 2, **FAMILIES.get(family, {})}
    base = tiny.make_model(tmp_path / "base", family, **sizes)
    adapted = make_adapter(base, adapter := tmp_path / "adapter", **options)
    expected = logits(base, adapter)
    assert not torch.allclose(expected, logits(base), atol=0.1)
    torch.testing.assert_close(logits(convert(str(adapter), str(tmp_path / "merged"))), expected, rtol=1e-4, atol=1e-4)
    (line,) = generate(adapter, [[10, 11, 30]], overrides=SHORT)
    theirs = runs.transformers_logprobs(adapted, [10, 11, 30, *line["token_ids"]])[2:]
    assert line["logprobs"] == pytest.approx(theirs.tolist(), abs=1e-4)


@pytest.mark.parametrize("labels", [1, 2])
def test_pefts_classifier_adapter_is_a_reward(base, tmp_path, labels):
    config = peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False, r=2)
    model = peft.get_peft_model(AutoModelForSequenceClassification.from_pretrained(base, num_labels=labels), config)
    model.save_pretrained(tmp_path)
    (found,) = model.eval()(**AutoTokenizer.from_pretrained(base)("the cat", return_tensors="pt")).logits
    expected = found[-1] - found[:-1].sum()
    assert score(tmp_path, ["the cat"])[0]["reward"] == pytest.approx(expected.item(), abs=1e-5)


def test_every_part_of_a_lora_run_is_its_export(lora_run, tmp_path):
    alone = [shutil.copytree(lora_run / part, tmp_path / "alone" / part[:5]) for part in ("adapter", LAST)]
    older = without_notes(lora_run, tmp_path / "older")
    stopped = without_notes(lora_run, tmp_path / "stopped", "model", "adapter")
    for name in (lora_run, *alone, older / "adapter", stopped / LAST):
        assert_is_export(name, lora_run / "model", tmp_path)
    expected = generate(lora_run / "model", PROMPTS, overrides=SHORT)
    assert [x["token_ids"] for x in generate(alone[1], PROMPTS, overrides=SHORT)] == [x["token_ids"] for x in expected]


def test_any_slice_of_a_merged_tensor_is_that_slice_of_the_whole(lora_run):
    source = ModelSource.open(open_files(str(lora_run / LAST)))
    read, whole = source.part_reader(), ModelSource.open(open_files(str(lora_run / "model"))).reader()
    for name, shape in source.info.shapes.items():
        for dim, length in enumerate(shape):
            for span in (range(1, length // 2), range(length // 2, length)):
                part = Part.of(name, shape, span, dim)
                torch.testing.assert_close(read(part), whole(name)[part.slices], rtol=0, atol=1e-6)


@pytest.mark.slow
def test_a_checkpoint_keeps_the_template_and_needs_no_base_once_the_run_has_exported(gpt2, tmp_path):
    start = shutil.copytree(gpt2, tmp_path / "start")
    (template := tmp_path / "chat.jinja").write_text(tiny.CHATML)
    keys = {"model.data.chat_template": str(template), "model.data.added_tokens": ["<|im_start|>", "<|im_end|>"]}
    out = runs.train("sft", start, tmp_path / "run", FAST, keys).out
    template.unlink()
    assert_is_export(out / LAST, out / "model", tmp_path)
    shutil.rmtree(start)
    assert_is_export(out / LAST, out / "model", tmp_path)


@pytest.mark.parametrize("keys", [pytest.param({}, marks=pytest.mark.slow), LORA])
def test_a_reward_model_keeps_its_head_and_its_card(base, tmp_path, keys):
    rows = [{"prompt": "a", "response": f" cat {n}", "helpfulness": n, "verbosity": n % 2} for n in range(4)]
    out = runs.train("rm", base, tmp_path / "run", FAST, keys, rows=rows).out
    older = without_notes(out, tmp_path / "older")
    for name in (out / LAST, older / LAST, *([out / "adapter", older / "adapter"] if keys else [])):
        assert_is_export(name, out / "model", tmp_path)
    assert score(out / LAST, rows)[1]["reward"] == pytest.approx(score(out, rows)[1]["reward"], abs=1e-5)


def test_a_run_can_start_from_an_adapter_and_its_own_adapter_is_a_model_again(lora_run, tmp_path):
    starts = {"adapter": lora_run / "adapter", "export": lora_run / "model"}
    ours, theirs = (runs.train("dpo", x, tmp_path / name, LORA, runs.SGD).out for name, x in starts.items())
    runs.assert_same_run(ours, theirs)
    assert_is_export(ours / "adapter", theirs / "model", tmp_path)


def test_eval_compares_a_checkpoint_or_a_lone_adapter_with_its_base(lora_run, tmp_path):
    out, val = lora_run, tiny.chat_rows(3, seed=5)
    start, first, last = runs.series(out, "val/loss")
    alone = shutil.copytree(out / "adapter", tmp_path / "alone")
    for model, rows, expected in ((out / "checkpoints/step_00000001", None, first), (alone, val, last)):
        loss = evaluate(model, rows, overrides={"eval.num_responses": 0}).figures["loss"]
        assert (loss.model.value, loss.base.value) == pytest.approx((expected, start), abs=1e-5)


@pytest.mark.parametrize("part", ["", "adapter", LAST])
def test_inspect_and_the_dry_run_take_them(lora_run, tmp_path, capsys, part):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"messages": [tiny.user("<new>"), tiny.assistant("a")]}])
    words, printed = ["sft", "--train", str(rows), "--model"], []
    for model in (lora_run / part, lora_run / "model"):
        assert main(["inspect", *words, str(model), "--json"]) == 0
        printed.append(capsys.readouterr().out)
    assert printed[0] == printed[1] and main([*words, str(lora_run / part), "--dry-run"]) == 0


@pytest.mark.slow
def test_a_base_that_has_moved_or_changed_is_named(base, llama, tmp_path):
    start = shutil.copytree(base, tmp_path / "start")
    out = runs.train("sft", start, tmp_path / "run", LORA, FAST).out
    moved = start.rename(tmp_path / "moved")
    for part in (out / "adapter", out / LAST):
        with pytest.raises(InputError, match=f"cannot open the base.*start does not exist.*{part}@MODEL"):
            open_files(str(part))
        assert_is_export(f"{part}@{moved}", out / "model", tmp_path)
        with pytest.raises(InputError, match="has other weights than those that it was trained on"):
            generate(f"{part}@{out / 'model'}", ["a"])
    with pytest.raises(InputError, match="has another vocabulary"):
        open_files(f"{out / LAST}@{llama}")


def test_what_is_no_model_is_refused(base, lora_run, tmp_path):
    def changed(part, file, **values):
        folder = shutil.copytree(lora_run / part, tmp_path / str(len(list(tmp_path.iterdir()))))
        (folder / file).write_text(json.dumps(runs.read_json(folder / file) | values))
        return folder

    circle = changed("adapter", "adapter_config.json", base_model_name_or_path=str(tmp_path / "0"))
    flipped, cut = (next(changed(LAST, "checksums.json").glob("*.distcp")) for _ in range(2))
    flipped.write_bytes(flipped.read_bytes()[:-1] + b"x")
    cut.write_bytes(cut.read_bytes()[:100])
    stopped = shutil.copytree(lora_run, tmp_path / "stopped", ignore=shutil.ignore_patterns("model", "adapter"))
    ((with_code := changed(LAST, "checksums.json")) / ".metadata").write_bytes(pickle.dumps(shutil.rmtree))
    attempts = {
        circle: "is its own base",
        changed("adapter", "adapter_config.json", base_model_name_or_path=None): "its files name none",
        changed("adapter", "adapter_config.json", use_dora=True): "use_dora=True is not supported",
        changed(LAST, "state.json", format_version=2): "upgrade nemo_aligner",
        changed(LAST, "state.json", settings={}): "is damaged",
        flipped.parent: "does not match its checksum",
        with_code: "Nothing in it was run",
        cut.parent: "is damaged",
        stopped: f"has no model yet.*such as {stopped / LAST}",
    }
    for model, message in attempts.items():
        with pytest.raises(InputError, match=message):
            generate(model, ["a"])
    with pytest.raises(InputError, match="nemo-aligner convert"):
        generate(lora_run / LAST, ["a"], overrides={"model.implementation": "transformers"})


def test_a_whole_model_with_an_adapter_beside_it_stays_the_whole_model(base, tmp_path):
    both = shutil.copytree(base, tmp_path / "both")
    make_adapter(base, both, target_modules=["q_proj"])
    assert generate(both, ["a"], overrides=SHORT) == generate(base, ["a"], overrides=SHORT)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "keys"),
    [
        ("sft", runs.layout(tp=2, dp=2, shard_weights=True)),
        ("sft", runs.layout(pp=2, dp=2) | LORA),
        ("sft", {"model.implementation": "transformers"}),
        ("sft", {"model.implementation": "transformers"} | LORA),
        ("sft", {"model.engine": "megatron"}),
        ("sft", {"model.quantization": "nf4"} | LORA),
        ("sft", {"trainer.precision": "bf16", "exp_manager.export_dtype": "float32"} | LORA),
        ("ppo", {}),
        ("spin", LORA),
    ],
)
def test_a_checkpoint_of_any_layout_is_the_export(base, tmp_path, algorithm, keys):
    out = runs.train(algorithm, base, tmp_path / "run", FAST, keys).out
    for part in (LAST, "adapter"):
        if (out / part).exists() or part == LAST:
            assert_is_export(out / part, out / "model", tmp_path)


@pytest.mark.slow
def test_a_checkpoint_of_a_run_that_began_from_an_adapter(base, tmp_path):
    make_adapter(base, tmp_path / "start", target_modules=["q_proj"], trainable_token_indices=[40])
    out = runs.train("sft", base, tmp_path / "run", FAST, {"model.peft.restore_from_path": tmp_path / "start"}).out
    assert_is_export(out / LAST, out / "model", tmp_path)


@pytest.mark.slow
def test_several_ranks_read_a_checkpoint_and_it_serves_as_a_teacher_and_a_reward(lora_run, reward_model, tmp_path):
    split = generate(lora_run / LAST, PROMPTS, overrides=SHORT | runs.layout(tp=2))
    assert [x["token_ids"] for x in split] == [x["token_ids"] for x in generate(lora_run, PROMPTS, overrides=SHORT)]
    rewards = {LAST: reward_model.parent / "checkpoints/step_00000003", "model": reward_model}
    for part, reward in rewards.items():
        runs.train("distill", lora_run, tmp_path / "distill" / part[:5], runs.SGD, teacher=lora_run / part)
        runs.train("ppo", lora_run / part, tmp_path / "ppo" / part[:5], runs.SGD, reward=reward)
    for algorithm in ("distill", "ppo"):
        ours, theirs = (runs.weights(tmp_path / algorithm / part[:5] / "model") for part in rewards)
        torch.testing.assert_close(ours, theirs, **runs.TOLERANCE)


def test_an_adapter_on_the_hub(lora_run, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    with serving(runs.snapshot(lora_run / "adapter"), monkeypatch):
        assert_is_export("owner/name", lora_run / "model", tmp_path)


@pytest.mark.slow
def test_a_run_on_transformers_code_starts_from_a_checkpoint_and_exports(tmp_path):
    base = tiny.make_model(tmp_path / "base", "phi3", num_hidden_layers=2)
    first = runs.train("sft", base, tmp_path / "first", FAST).out
    ours, theirs = (runs.train("rm", first / x, tmp_path / x[:5], runs.SGD).out for x in (LAST, "model"))
    runs.assert_same_run(ours, theirs)
    assert_is_export(ours / "checkpoints/step_00000003", theirs / "model", tmp_path)


@pytest.mark.slow
def test_a_checkpoint_is_served_and_becomes_an_archive(lora_run, tmp_path):
    greedy = SHORT | {"model.inference.sampling_params.use_greedy": True}
    archive = convert(str(lora_run / LAST), str(tmp_path / "model.nemo"))
    ours, expected = (generate(each, PROMPTS[:1], overrides=greedy)[0] for each in (archive, lora_run / "model"))
    assert ours["token_ids"] == expected["token_ids"]
    with Server("generate", lora_run / LAST) as server, openai.OpenAI(base_url=f"{server.url}/v1", api_key="-") as api:
        request = {"messages": PROMPTS[0]["prompt"], "temperature": 0, "max_completion_tokens": 6}
        assert api.chat.completions.create(model="", **request).choices[0].token_ids == expected["token_ids"]
