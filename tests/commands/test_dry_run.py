"""The dry run, against what real runs create and allocate."""

import json
import os
import re
import shlex
import shutil
from functools import partial

import pytest
import torch
import transformers

from nemo_aligner import InputError
from nemo_aligner.batch.outputs import Needs
from nemo_aligner.batch.tree import pack
from nemo_aligner.cli.main import main
from nemo_aligner.commands.dry_run.plan import GIB, make_plan
from nemo_aligner.engine.estimate.activations import MicroBatchMemory
from nemo_aligner.engine.torch.engine import TorchEngine
from nemo_aligner.kernels.attention import TreeAttention
from nemo_aligner.models.decoder.forward_pass import Pass
from nemo_aligner.models.decoder.stage import Decoder
from nemo_aligner.models.files import ModelFiles
from nemo_aligner.models.source import ModelSource
from nemo_aligner.parallel.launch.job import launch
from nemo_aligner.parallel.mesh import World
from nemo_aligner.parallel.pieces import Part
from nemo_aligner.parallel.region import TensorRegion
from nemo_aligner.rollout.builtin.sampler import LocalSampler
from tests.helpers import runs, tiny
from tests.helpers.runs import read_config

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA_3 = {"model_type": "llama", "num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 131072}
QWEN_3 = {"model_type": "qwen3", "head_dim": 128, "vocab_size": 151936, "max_position_embeddings": 40960}
SIZES = {
    "8b": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32},
    "70b": {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64},
    "32b": QWEN_3
    | {"hidden_size": 5120, "intermediate_size": 25600, "num_hidden_layers": 64, "num_attention_heads": 64},
    "30b": QWEN_3
    | {"model_type": "qwen3_moe", "hidden_size": 2048, "num_hidden_layers": 48, "num_attention_heads": 32}
    | {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    | {"intermediate_size": 6144, "norm_topk_prob": True},
}


def config_only(folder, size, **changes):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(LLAMA_3 | SIZES[size] | changes))
    return folder


def plan_of(trainer):
    return make_plan(trainer.algorithm, trainer.settings, trainer._given)


def storages(tensors):
    return {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}


def held_by(trainer, world):
    """The bytes in the storages of all engines and samplers that the algorithm's `start` creates."""
    made = []
    with pytest.MonkeyPatch.context() as patch:
        for kind in (TorchEngine, LocalSampler, Decoder):

            def noted(self, *arguments, _create=kind.__init__, **named):
                made.append(self)
                _create(self, *arguments, **named)

            patch.setattr(kind, "__init__", noted)
        trainer.algorithm(trainer.settings, world, trainer._given).start([4])
    optimisers = [each.optimizer for each in made if getattr(each, "optimizer", None)]
    decoders = [each for each in made if isinstance(each, Decoder)]
    weights = storages(x.shard.values if x.is_sharded else x for each in decoders for x in each.parameters())
    buckets = [bucket for each in optimisers for bucket in each.buckets]
    moments = [moment for each in optimisers for pair in each.moments for moment in pair.values()]
    state = storages([*moments, *(bucket.master for bucket in buckets)])
    return {
        "engines": sum(isinstance(each, TorchEngine) for each in made),
        "samples": any(isinstance(each, LocalSampler) for each in made),
        "weights": sum(weights.values()),
        "gradients": sum(storages(bucket.master_grad for bucket in buckets).values()),
        "optimiser": sum(size for place, size in state.items() if place not in weights),
    }


def assert_as_planned(held, plan, rank=0):
    (stage,) = (each for each in plan.stages if rank in each.ranks)
    assert (held["engines"], held["samples"]) == (len(plan.roles), bool(plan.step.sampling))
    planned = {"weights": stage.weights + stage.frozen, "gradients": stage.gradients, "optimiser": stage.optimiser}
    for name, size in planned.items():  # a bucket is padded to 256 values on each rank
        assert held[name] == pytest.approx(size, rel=0.01, abs=8192), name


def small_trainer(name, model, keys=(), **arguments):
    keys = dict(keys)
    if "reward" in runs.TRAINERS[name].algorithm.schema.model_fields:
        arguments.setdefault("reward", tiny.count_letter)
        keys[f"model.{name}.length_params.max_length"] = 8
    if name == "chord":
        arguments["expert"] = tiny.chat_rows(2)
    return runs.TRAINERS[name](model, runs.ROWS[name](5), overrides=keys, **arguments)


CRITIC_LORA = {key.replace("model.", "critic."): value for key, value in runs.LORA.items()}
VARIANTS = [
    *((name, {}, None) for name in runs.TRAINERS),
    ("sft", {"trainer.precision": "bf16"}, None),
    ("sft", runs.SGD, None),
    ("kto", runs.LORA, None),
    ("spin", runs.LORA, None),
    ("grpo", {"model.grpo.kl_penalty": 0.1}, "reward"),
    ("reinforce", {"trainer.reinforce.initial_policy_kl_penalty": 0}, None),
    ("ppo", {"trainer.ppo.initial_policy_kl_penalty": 0}, "reward"),
    ("ppo", runs.LORA | CRITIC_LORA, None),
    ("ppo", runs.LORA | CRITIC_LORA, "reward"),
]


@pytest.fixture(scope="module")
def deep_reward(llama, teacher, tmp_path_factory):
    """Of another size than the policy, so that it shows which of them a critic starts from."""
    return runs.train("rm", teacher, tmp_path_factory.mktemp("rm"), {"trainer.max_steps": 1}).model


@pytest.mark.parametrize(("name", "keys", "reward"), VARIANTS)
def test_the_plan_holds_what_start_creates(name, keys, reward, llama, teacher, deep_reward):
    arguments = {"teacher": teacher} if name == "distill" else {"reward": deep_reward} if reward else {}
    trainer = small_trainer(name, llama, keys, **arguments)
    assert_as_planned(held_by(trainer, World(runs.CPU)), plan_of(trainer))


def test_what_a_server_does_takes_no_memory_here(llama):
    keys = {"remote_critic_rm.critic.ip": "127.0.0.1", "model.ppo.generation_url": "http://127.0.0.1:1"}
    plan = plan_of(small_trainer("ppo", llama, keys, reward="http://127.0.0.1:1"))
    assert [role.name for role in plan.roles] == ["model", "reference"] and not plan.stages[0].cache


def test_a_classifier_is_counted_whole(llama, tmp_path):
    folder = tiny.make_model(tmp_path, auto=transformers.AutoModelForSequenceClassification)
    plan = plan_of(small_trainer("grpo", llama, reward=folder))
    assert plan.stages[0].frozen == sum(each.nbytes for each in runs.weights(folder).values())


@pytest.mark.parametrize(
    ("family", "changes", "keys"),
    [
        ("llama", {}, {}),
        ("llama", {}, {"dtype": torch.bfloat16}),
        ("llama", {}, {"lora": ["attention_qkv"]}),
        ("llama", {}, {"lora": ["all"]}),
        ("gpt2", {}, {}),
        ("qwen3", {"head_dim": 8}, {}),
        ("mixtral", {"num_local_experts": 4}, {}),
    ],
)
def test_activations_are_those_that_autograd_keeps(family, changes, keys, tmp_path):
    lora = runs.LORA | {"model.peft.lora_tuning.target_modules": keys["lora"]} if "lora" in keys else {}
    model, dtype = tiny.make_model(tmp_path, family, **changes), keys.get("dtype", torch.float32)
    trainer = small_trainer("sft", model, lora | {"trainer.precision": 32 if dtype == torch.float32 else "bf16"})
    algorithm = trainer.algorithm(trainer.settings, World(runs.CPU), trainer._given)
    algorithm.start([1])
    decoder, batch = algorithm.policy.model, pack([runs.sample(range(201))], True, runs.CPU)
    run = Pass(batch.tokens, batch.positions, TreeAttention(batch.segments), TensorRegion(decoder.mesh.tp, 200))
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        decoder.head(decoder(run, None), batch, Needs())
    weights = storages(decoder.parameters())
    measured = sum(size for place, size in storages(kept).items() if place not in weights)
    estimate = MicroBatchMemory.of(algorithm.policy.source, runs.CPU, dtype, 200)
    assert sum(map(estimate.layer, decoder.layers)) == pytest.approx(measured, rel=0.12)


@pytest.mark.parametrize(("name", "keys"), [("sft", {"trainer.max_epochs": 2}), ("rm", {}), ("spin", {})])
def test_the_steps_are_the_runs(name, keys, llama, tmp_path):
    rows = [{"text": f"a {word}"} for word in tiny.WORDS[:10]] if name == "rm" else tiny.chat_rows(3)
    keys = keys | {"model.global_batch_size": 2, "model.encoder_seq_length": 90}
    keys |= {"model.spin.length_params.max_length": 2} if name == "spin" else {}
    trainer = runs.TRAINERS[name](llama, rows, out=tmp_path, overrides=keys)
    assert f"steps: {trainer.fit().step}," in trainer.dry_run()


def test_a_70b_config_gets_a_layout_that_fits_and_nothing_is_started(tmp_path, monkeypatch, capsys):
    model = config_only(tmp_path / "model", "70b")
    monkeypatch.chdir(tmp_path)

    def dry_run(*words):
        assert (
            main(["dpo", "--model", str(model), "--out", "run", "--dry-run", "trainer.gpu_memory_gib=80", *words]) == 0
        )
        text = capsys.readouterr().out
        return text, shlex.split("".join(re.findall(r"^  (\S.*)", text, re.MULTILINE)))

    text, keys = dry_run()
    assert "70.6B" in text and "does not fit" in text and "The fewest" in text and "Without --train" in text
    assert "It fits" in dry_run(*keys)[0]
    nodes = int(keys[0].removeprefix("trainer.num_nodes="))
    assert nodes * 8 * 80 * GIB > 70.6e9 * 18  # bf16 weights, and fp32 gradients, masters and moments
    assert "The fewest" in dry_run(f"trainer.num_nodes={nodes - 1}", "--devices", "8")[0]
    many = "trainer.num_nodes=64", "--devices", "8"
    text, keys = dry_run(*many)
    assert "512 rank(s)" in text and "fits the same ranks" in text and "It fits" in dry_run(*many, *keys)[0]
    assert os.listdir(tmp_path) == ["model"]


def test_a_dry_run_refuses_the_layouts_that_a_run_would(llama):
    with pytest.raises(InputError, match="needs a multiple of 2 ranks"):
        small_trainer("sft", llama, {"model.tensor_model_parallel_size": 2}).dry_run()


@pytest.mark.parametrize("recipe", sorted((runs.ROOT / "conf").glob("*[0-9]b_*.yaml")), ids=lambda path: path.stem)
def test_the_large_recipes_fit_on_80_gb(recipe, tmp_path):
    _, size, *_, name = recipe.stem.split("_")
    keys = [f"pretrained_checkpoint.restore_from_path={config_only(tmp_path / 'model', size)}"]
    if name == "ppo":
        classifier = {"architectures": ["LlamaForSequenceClassification"], "num_labels": 1, "nemo_aligner": {}}
        keys += [f"reward.source={config_only(tmp_path / 'reward', size, **classifier)}"]
    plan = plan_of(runs.TRAINERS[name](overrides=[*read_config(recipe), *keys]))
    assert plan.fits and plan.device.memory <= 80 * GIB and "Not yet run" in recipe.read_text()
    assert plan.roles[0].source.info.parameters == pytest.approx(int(size[:-1]) * 1e9, rel=0.07)


@pytest.mark.parametrize(
    ("name", "keys", "lever"),
    [
        ("sft", {"trainer.devices": 2, "trainer.gpu_memory_gib": 88}, "model.shard_weights=true"),
        (
            "sft",
            {"trainer.devices": 8, "model.encoder_seq_length": 131072, "trainer.gpu_memory_gib": 40},
            "context_par",
        ),
        ("sft", runs.LORA | {"trainer.gpu_memory_gib": 16}, "model.quantization=nf4"),
        (
            "grpo",
            runs.LORA | {"trainer.gpu_memory_gib": 32, "model.grpo.rollout_micro_batch_size": 256},
            "rollout_micro",
        ),
    ],
)
def test_each_lever_is_tried_before_more_gpus(tmp_path, name, keys, lever):
    model = config_only(tmp_path / "model", "8b", num_key_value_heads=1 if name == "sft" else 8)  # no tensor split
    keys = [f"{key}={value}".replace("'", "") for key, value in keys.items()]
    text = runs.TRAINERS[name](model, overrides=keys).dry_run()
    assert "fits the same ranks" in text and lever in text
    suggested = re.search(r"^  (\S.*)", text, re.MULTILINE)[1].split()
    assert "It fits" in runs.TRAINERS[name](model, overrides=keys + suggested).dry_run()


class Watched(torch.overrides.TorchFunctionMode):
    """Counts the values that are read from some tensors' storages."""

    def __init__(self):
        super().__init__()
        self.places, self.values = set(), 0

    def __torch_function__(self, function, types, arguments=(), named=None):
        result = function(*arguments, **(named or {}))
        for each in arguments:
            is_stored = isinstance(each, torch.Tensor) and each.untyped_storage().data_ptr() in self.places
            makes_a_tensor = isinstance(result, torch.Tensor) and result.untyped_storage().data_ptr() not in self.places
            self.values += each.numel() if is_stored and makes_a_tensor else 0
        return result


def _shards(world):
    found = []
    for keys in ({"tensor_model_parallel_size": 2}, {"pipeline_model_parallel_size": 2}):
        watched, reader = Watched(), ModelSource.part_reader

        def noted(source, watched=watched, reader=reader):
            read = reader(source)
            watched.places.update(storages(read(Part.of(*each)) for each in source.spec.shapes().items()))
            return read

        with pytest.MonkeyPatch.context() as patch, watched:
            patch.setattr(ModelSource, "part_reader", noted)
            engine = runs.open_engine(SMOL, world, trainable=True, **keys)
        in_layers = [piece for piece in engine.state() if piece.part.name.startswith("layers.")]
        moments = sum(piece.data.numel() for piece in in_layers if ".exp_avg" in piece.part.name)
        own = sum(weight.numel() for weight in engine.model.parameters())
        weights = sum(weight.numel() for weight in engine.model.blocks.parameters())
        found.append((weights, moments, own, watched.values))
    return world.group.gather_objects(found)


@pytest.mark.slow
def test_two_ranks_each_hold_about_half_of_the_layers_and_read_only_that():
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL)
    whole = sum(parameter.numel() for parameter in model.model.layers.parameters())
    by_rank = launch(_shards, 2)
    # The head is as large as 8 of the 30 layers, and counts as 4, so the first stage takes (30 + 4) / 2 of them.
    for (tensor, pipeline), layers in zip(by_rank, (17, 13), strict=True):
        assert tensor[0] == pytest.approx(whole / 2, abs=0.05 * whole)  # three key-value groups split two to one
        assert pipeline[0] == whole // 30 * layers
        for weights, moments, own, read in (tensor, pipeline):
            assert moments == 2 * weights and read == own


def _held(trainers, world):
    return world.group.gather_objects([held_by(trainer, world) for trainer in trainers])


@pytest.mark.slow
def test_the_plan_holds_what_each_rank_of_a_layout_creates(tmp_path):
    even = {"hidden_size": 64, "num_attention_heads": 8, "num_key_value_heads": 4, "intermediate_size": 96}
    dense = tiny.make_model(tmp_path / "dense", vocab_size=320, **even)
    mixture = tiny.make_model(tmp_path / "mixture", "mixtral", vocab_size=320, tie_word_embeddings=False, **even)
    resharded = {"trainer.ppo.trt_llm.reshard": True, "critic.tensor_model_parallel_size": 2}
    resharded |= {"critic.pipeline_model_parallel_size": 1}
    trainers = [
        small_trainer("sft", dense, runs.layout(dp=2) | {"trainer.precision": "bf16"}),
        small_trainer("kto", mixture, runs.layout(tp=2)),
        small_trainer("spin", dense, runs.layout(pp=2) | runs.LORA),
        small_trainer("ppo", dense, runs.layout(pp=2) | resharded),
        small_trainer("kto", dense, runs.layout(cp=2, shard_weights=True) | {"trainer.precision": "bf16"}),
        small_trainer("ppo", dense, runs.layout(dp=2, shard_weights=True) | runs.LORA),
    ]
    for rank, found in enumerate(launch(partial(_held, trainers), 2)):
        for held, trainer in zip(found, trainers, strict=True):
            assert_as_planned(held, plan_of(trainer), rank)


# A process's peak starts at its parent's size, so the command is started by a small process, not by pytest's.
_MEASURED = """
import resource, subprocess, sys
subprocess.run([sys.executable, *sys.argv[1:]], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def _finish(*words):
    """A command's output, and its peak memory as the kernel counted it."""
    process = runs.start_command(*words, launcher=runs.python("-c", _MEASURED, "-m", "nemo_aligner"))
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    return output, int(output.split()[-1]) * 1024


GRPO = ["--reward", "math", "model.grpo.length_params.max_length=8", "model.grpo.kl_penalty=0.1"]
GRPO += ["model.grpo.num_rollouts_per_prompt=4"]
NO_CHECKPOINT = ["exp_manager.create_checkpoint_callback=false"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "words", "keys"),
    [("sft", 1200, NO_CHECKPOINT), ("grpo", 100, GRPO)],
    ids=["activations set the peak", "the checkpoint does"],
)
def test_the_estimate_is_within_a_fifth_of_the_measured_peak(name, words, keys, tmp_path):
    ModelFiles(SMOL).weight_files()
    rows = [
        {"question": f"{number} " + "cat dog " * (words // 2), "answer": "1"} for number in range(1 + (words < 999))
    ]
    command = (
        name,
        "--model",
        SMOL,
        "--train",
        tiny.write_rows(tmp_path / "rows", rows),
        "--out",
        tmp_path / "run",
        *keys,
    )
    estimate = float(re.search(r"the peak is ([\d.]+) GiB", _finish(*command, "--dry-run")[0])[1]) * GIB
    measured = _finish(*command)[1]
    shutil.rmtree(tmp_path / "run")
    assert estimate == pytest.approx(measured, rel=0.2)


@pytest.mark.parametrize(
    ("arguments", "message"), [({"val": "absent.jsonl"}, "does not exist"), ({"reward": None}, "has no reward head")]
)
def test_a_missing_file_and_a_reward_without_a_head_are_refused(llama, arguments, message):
    arguments = {name: value or llama for name, value in arguments.items()}
    with pytest.raises(InputError, match=message):
        runs.TRAINERS["grpo"](llama, tiny.prompt_rows(4), **arguments).dry_run()
