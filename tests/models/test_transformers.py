"""Models that run on Transformers' code, against Transformers' own eager results. `sweep.py` tries all its classes."""

import functools
import json
import shutil

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from nemo_aligner import InputError, SFTTrainer, generate, score
from nemo_aligner.models.files import ModelFiles
from nemo_aligner.models.source import ModelSource
from nemo_aligner.models.transformers import mixing
from nemo_aligner.models.transformers.family import _proved_spec
from nemo_aligner.parallel.launch.job import launch
from nemo_aligner.rollout.builtin.batcher_choice import CACHED, PAGED, decoding_of
from tests.helpers import agents, any_model, runs, tiny

QUICK = ["Qwen3_5ForConditionalGeneration", "gemma2", "gpt_oss", "deepseek_v3", "nemotron_h", "llama4_text"]
OTHERS = [
    *(
        "qwen3_5_text",
        "qwen3_5_moe_text",
        "qwen3_next",
        "gemma3_text",
        "gemma3",
        "gemma4_text",
        "gemma4",
        "gemma4_unified",
    ),
    *("glm4_moe", "phi3", "olmo3", "smollm3", "granite", "lfm2"),
]
FAMILIES = [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)]
ROPES = {
    "yarn": {"factor": 4.0, "original_max_position_embeddings": 16},
    "dynamic": {"factor": 2.0},
    "longrope": {"short_factor": [1.0, 1.5], "long_factor": [3.0, 7.0], "original_max_position_embeddings": 40},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    tokenizer = tiny.make_tokenizer()
    return functools.cache(lambda name: any_model.make(tmp_path_factory.mktemp(name), name, tokenizer))


def assert_right(engine, folder, export):
    assert any_model.generation_gap(engine, folder) < 1e-4
    assert max(any_model.training_gaps(engine, folder, export)) < 1e-4


def edited(folder, target, **changes):
    shutil.copytree(folder, target)
    (target / "config.json").write_text(json.dumps(runs.read_json(folder / "config.json") | changes))
    return target


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt_oss", "deepseek_v3", "llama4_text", "nemotron_h"])
def test_a_family_continues_an_episode_from_its_cache_or_computes_it_again(model, tmp_path, name):
    agents.assert_plays_on_policy(model(name), tmp_path)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_trains_generates_and_exports_with_shared_prefixes(model, tmp_path, name):
    """Its tensors that text never reaches, such as a vision tower, must come out unchanged, under the same names."""
    engine = any_model.engine_for(model(name), activations_checkpoint_granularity="full" if "oss" in name else None)
    assert engine.source.spec.packing == "tree" and decoding_of(engine.source.spec) == PAGED
    assert_right(engine, model(name), tmp_path / "export")
    assert runs.weights(tmp_path / "export").keys() == runs.weights(model(name)).keys()


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=pytest.mark.slow if x in QUICK else pytest.mark.exhaustive) for x in (*QUICK, *OTHERS)],
)
def test_a_family_takes_dpo_and_grpo_steps(model, tmp_path, name):
    dpo = runs.train("dpo", model(name), tmp_path / "dpo", {"trainer.max_steps": 2, "model.optim.lr": 1e-3})
    assert runs.series(dpo.out, "train/loss")[0] == pytest.approx(torch.tensor(2.0).log().item(), abs=1e-4)
    grpo = runs.train("grpo", dpo.model, tmp_path / "grpo", {"trainer.max_steps": 2, "model.optim.lr": 1e-3})
    assert max(runs.series(grpo.out, "rollout/logprob_gap")) < 1e-4
    start, end = (any_model.logprobs(any_model.load(each), range(5, 30)) for each in (model(name), grpo.model))
    assert not torch.allclose(start, end, atol=1e-3)


def gaps_on_ranks(jobs, layout, world):
    found = {}
    for folder, export in jobs:
        engine = any_model.engine_for(folder, world, **layout)
        generated = any_model.generation_gap(engine, folder, world)
        found[folder.name] = generated, *any_model.training_gaps(engine, folder, export / str(world.group.rank))
    return found


@pytest.mark.parametrize("kind", ["tensor", "pipeline"])
@pytest.mark.parametrize("names", [["gpt_oss"], pytest.param([*QUICK, *OTHERS], marks=pytest.mark.exhaustive)], ids=len)
def test_two_ranks_give_transformers_results(model, tmp_path, kind, names):
    names = [name for name in names if not (kind == "pipeline" and "gemma4" in name)]
    jobs = [(model(name), tmp_path / name) for name in names]
    found = launch(functools.partial(gaps_on_ranks, jobs, {f"{kind}_model_parallel_size": 2}), 2)
    assert len(found) == len(names) and {name: gaps for name, gaps in found.items() if max(gaps) > 1e-4} == {}


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("gemma4_text", runs.layout(pp=2), "cannot run with model.pipeline_model_parallel_size=2: on a small copy"),
        ("deepseek_v3", runs.layout(tp=3), "tensor_model_parallel_size=3: that does not divide its 4 key-value heads"),
        ("gemma2", runs.layout(tp=2, sequence_parallel=True), "model.sequence_parallel needs a model that the tuned"),
        ("gemma2", {"model.engine": "megatron"}, "model.engine=megatron needs a model that the tuned"),
        ("gemma2", {"model.hidden_dropout": 0.1}, "model.hidden_dropout needs"),
        ("gemma2", {"model.implementation": "native"}, "model_type='gemma2' is not supported"),
    ],
)
def test_what_cannot_be_right_is_refused_by_name(model, name, keys, message):
    with pytest.raises(InputError, match=message):
        SFTTrainer(model(name), tiny.chat_rows(4), overrides=keys).dry_run()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "made_up", "auto_map": {"AutoConfig": "code.Config"}}, "auto_map names is never run"),
        ({"model_type": "bert", "architectures": ["BertLMHeadModel"]}, "not a causal language model"),
        ({"quantization_config": {"quant_method": "awq"}}, "only fp8 and mxfp4"),
        ({"hidden_act": "mish", "num_hidden_layers": 6}, "lack the tensor model.layers.5"),
        ({"hidden_act": "mish", "intermediate_size": 52}, r"gate_proj\.weight in .* does not fit config\.json"),
    ],
)
def test_files_that_cannot_be_run_are_refused(llama, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        runs.open_engine(edited(llama, tmp_path / "model", **changes))


def test_code_that_a_config_names_is_ignored_beside_a_known_type(model, tmp_path):
    code = {"auto_map": {"AutoModelForCausalLM": "code.Model"}, "attn_implementation": "someone/kernel"}
    folder = edited(model("gemma2"), tmp_path / "model", **code)
    (folder / "code.py").write_text("raise SystemExit")
    result = runs.train("sft", folder, tmp_path / "run", {"trainer.max_steps": 1})
    assert "auto_map" not in runs.read_json(result.model / "config.json")


@pytest.mark.parametrize("broken", ["_llama4_scale", "_mask"])
def test_the_proof_catches_what_only_long_sequences_show(model, tmp_path, monkeypatch, request, messages, broken):
    """With our handling of it broken, the model falls back to a slower way, says so, and is still right."""
    request.addfinalizer(_proved_spec.cache_clear)
    _proved_spec.cache_clear()
    if broken == "_mask":
        monkeypatch.setitem(mixing.AttentionMaskInterface._global_mapping, "nemo_aligner", lambda **_: mixing._Mask())
    else:
        monkeypatch.setattr(mixing, broken, lambda module, positions: torch.ones_like(positions))
    folder = edited(model("llama4_text"), tmp_path / "long", floor_scale=8192, attention_chunk_size=8192)
    runs.train("sft", folder, tmp_path / "run", {"trainer.max_steps": 0})
    assert any("one sequence at a time, since in a prefix tree log-probs differ" in each for each in messages)
    assert_right(any_model.engine_for(model("llama4_text")), model("llama4_text"), tmp_path / "export")


@pytest.mark.parametrize("kind", ROPES)
def test_every_rope_type(tmp_path, kind):
    rope = {"rope_type": kind, "rope_theta": 100.0} | ROPES[kind]
    family, more = ("phi3", {"original_max_position_embeddings": 40}) if kind == "longrope" else ("llama", {})
    folder = tiny.make_model(tmp_path / "model", family, num_hidden_layers=2, rope_parameters=rope, **more)
    engine = any_model.engine_for(folder)
    assert engine.source.spec.packing == ("separate" if kind == "longrope" else "tree")
    assert_right(engine, folder, tmp_path / "export")
    assert decoding_of(engine.source.spec) == (CACHED if kind == "longrope" else PAGED)
    short = ModelSource.open(ModelFiles(str(folder)), longest=40)
    assert short.spec.packing == "tree" and short.info.max_positions == (40 if kind == "longrope" else 256)


@pytest.mark.parametrize(
    "algorithm", [pytest.param(x, marks=() if x == "ppo" else pytest.mark.slow) for x in runs.TRAINERS]
)
def test_every_method_ends_where_it_does_on_the_tuned_decoder(llama, teacher, tmp_path, algorithm):
    others = {"teacher": teacher} if algorithm == "distill" else {}
    finished = []
    for name in ("native", "transformers"):
        keys = (
            runs.SGD
            | {"model.implementation": name, "model.optim.lr": 0.01}
            | {f"{x}.implementation": name for x in others}
        )
        finished.append(runs.train(algorithm, llama, tmp_path / name, keys, **others).out)
    runs.assert_same_run(*finished)
    with pytest.raises(InputError, match=r"set model\.implementation='native'"):
        runs.train(algorithm, llama, finished[0], keys | {"trainer.max_steps": 4}, **others)


@pytest.mark.parametrize("name", FAMILIES)
def test_lora_gives_an_adapter_that_peft_loads_and_that_a_run_starts_from(model, tmp_path, name):
    keys = runs.LORA | {"model.optim.lr": 0.02, "trainer.max_steps": 2}
    result, tokens = runs.train("sft", model(name), tmp_path / "run", keys), list(range(5, 40))
    merged = any_model.logprobs(any_model.load(result.model), tokens)
    assert not torch.allclose(merged, any_model.logprobs(any_model.load(model(name)), tokens), atol=0.01)
    adapted = peft.PeftModel.from_pretrained(any_model.load(model(name)), result.out / "adapter")
    torch.testing.assert_close(any_model.logprobs(adapted, tokens), merged, rtol=0, atol=1e-4)
    again = {"model.peft.restore_from_path": str(result.out / "adapter"), "trainer.max_steps": 0}
    restored = runs.train("sft", model(name), tmp_path / "again", again)
    torch.testing.assert_close(runs.weights(restored.model), runs.weights(result.model), **runs.TOLERANCE)


@pytest.mark.parametrize(
    "name", ["gemma2", *(pytest.param(x, marks=pytest.mark.slow) for x in ("gemma3", "qwen3_next", "lfm2"))]
)
def test_a_reward_model_scores_as_in_transformers_and_starts_a_critic(model, tmp_path, name):
    reward = runs.train("rm", model(name), tmp_path / "rm", {"model.optim.lr": 3e-3, "trainer.max_steps": 2}).model
    (line,), ids = (
        score(reward, [{"text": "the red cat"}]),
        AutoTokenizer.from_pretrained(reward)("the red cat").input_ids,
    )
    if name != "lfm2":  # Transformers has no classifier for it
        classifier = AutoModelForSequenceClassification.from_pretrained(reward, attn_implementation="eager")
        assert line["reward"] == pytest.approx(classifier(torch.tensor([ids])).logits.item(), abs=1e-4)
    result = runs.train("ppo", model(name), tmp_path / "ppo", {"trainer.max_steps": 1}, reward=reward)
    assert result.metrics["rollout/logprob_gap"] < 1e-4


@pytest.mark.parametrize(
    "keys",
    [pytest.param({}, marks=pytest.mark.slow), pytest.param(runs.LORA, marks=pytest.mark.exhaustive)],
    ids=["full", "lora"],
)
def test_a_hybrid_with_experts_resumes_on_another_layout(model, tmp_path, keys):
    keys, start = runs.SGD | keys | {"model.optim.lr": 0.01, "model.grpo.kl_penalty": 0.1}, model("qwen3_next")
    whole = runs.train("grpo", start, tmp_path / "whole", keys).out
    pause = {"exp_manager.max_time_per_run": "00:00:00:00"}
    runs.train(
        "grpo", start, tmp_path / "run", keys, runs.layout(tp=2, pp=2), pause, {"trainer.grpo.trt_llm.reshard": True}
    )
    runs.train(
        "grpo", start, tmp_path / "run", keys, runs.layout(activations_checkpoint_granularity="selective"), pause
    )
    runs.assert_same_run(runs.train("grpo", start, tmp_path / "run", keys, runs.layout(dp=2)).out, whole)


@pytest.mark.parametrize(
    "name",
    [
        "deepseek_v3",
        *(pytest.param(x, marks=pytest.mark.slow) for x in ("qwen3_next", "gpt_oss", "gemma4", "nemotron_h")),
    ],
)
def test_bf16_trains_and_keeps_the_tensors_that_transformers_keeps_in_fp32(model, tmp_path, name):
    result = runs.train("grpo", model(name), tmp_path, {"trainer.precision": "bf16", "trainer.max_steps": 1})
    assert result.metrics["train/grad_norm"] > 0 and result.metrics["rollout/logprob_gap"] < 1
    for key, tensor in runs.weights(result.model).items():
        if "correction_bias" in key:
            assert tensor.dtype == torch.float32 and tensor.equal(runs.weights(model(name))[key])


def test_a_multimodal_export_says_its_new_vocabulary_and_precision(model, tmp_path):
    added = [f"<tool{number}>" for number in range(8)]
    keys = {"model.data.added_tokens": added, "trainer.max_steps": 1}
    text = runs.read_json(model(QUICK[0]) / "config.json")["text_config"] | {"dtype": "bfloat16"}
    result = runs.train("sft", edited(model(QUICK[0]), tmp_path / "model", text_config=text), tmp_path / "run", keys)
    assert AutoModelForCausalLM.from_pretrained(result.model).dtype == torch.float32
    assert (
        any_model.load(result.model).get_input_embeddings().num_embeddings
        == len(AutoTokenizer.from_pretrained(result.model))
        > 304
    )


@pytest.mark.exhaustive
def test_pythia_learns_and_generates_as_in_transformers(tmp_path):
    rows = [{"prompt": f"What is the colour of a {word}?", "completion": " It is teal."} for word in tiny.WORDS]
    result = runs.train(
        "sft", "EleutherAI/pythia-160m", tmp_path, {"trainer.max_steps": 4, "model.optim.lr": 2e-5}, rows=rows
    )
    keys = ["model.inference.sampling_params.use_greedy=true", "model.inference.length_params.max_length=6"]
    (line,) = generate(result.model, ["What is the colour of a boat?"], overrides=keys)
    ids = AutoTokenizer.from_pretrained(result.model)(line["prompt"], return_tensors="pt").input_ids
    wanted = any_model.load(result.model).generate(ids, max_new_tokens=6, do_sample=False)[0, ids.shape[1] :]
    assert line["token_ids"] == wanted.tolist() and "teal" in line["response"]


@pytest.mark.slow
def test_smollm2_has_the_tuned_decoders_losses(tmp_path):
    name, losses = "HuggingFaceTB/SmolLM2-135M-Instruct", []
    for each in ("native", "transformers"):
        keys = {
            "model.implementation": each,
            "model.global_batch_size": 2,
            "exp_manager.create_checkpoint_callback": False,
        }
        losses.append(runs.series(runs.train("sft", name, tmp_path / each, keys).out, "train/loss"))
    assert losses[1] == pytest.approx(losses[0], rel=1e-4)
