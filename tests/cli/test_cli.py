"""Commands, overrides, recipes and launchers."""

import json
import re
import runpy
import socket
import sys

import pytest
import yaml

from nemo_aligner import PPOTrainer, RewardModelTrainer, SFTTrainer
from nemo_aligner.cli.main import main
from nemo_aligner.models.source import ModelSource
from tests.helpers import runs, tiny
from tests.helpers.runs import read_config


@pytest.fixture
def words(llama, tmp_path):
    train = tiny.write_rows(tmp_path / "rows, ${odd} name=1.jsonl", tiny.chat_rows(8))
    return ["--model", str(llama), "--train", str(train), "--out", str(tmp_path / "run")]


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("sft model.optim.lrr=1", "unknown key 'model.optim.lrr'. Did you mean 'model.optim.lr'?"),
        ("sft ++modle.global_batch_size=1", "Did you mean 'model.global_batch_size'?"),
        ("sft trainer.val_check_interval=1", "Did you mean 'trainer.sft.val_check_interval'?"),
        ("sft learning_rate=1", "Did you mean 'model.optim.lr'?"),
        ("sft ~model.optim.shed", "Did you mean 'model.optim.sched'?"),
        ("sft model.global_batch_size=0", "model.global_batch_size=0: input should be greater than 0"),
        ("sft model.optim=3", "model.optim is a section"),
        ("sft model.optim.lr=${model.nope}", "model.optim.lr: Interpolation key 'model.nope' not found"),
        ("sft model.optim.lr=1,2", "is a sweep"),
        ("sft stray", "cannot read the override 'stray'"),
        ("sft trainer.precision=64", "trainer.precision='64': input should be '32'"),
        ("sft trainer.sft.limit_val_batches=1.5", "a fraction between"),
        ("sft exp_manager.max_time_per_run=90", "DD:HH:MM:SS"),
        ("sft model.peft.peft_scheme=ptuning", "input should be 'none' or 'lora'"),
        ("sft model.peft.lora_tuning.target_modules=[attention_kqv]", "'attention_kqv' is not a target"),
        ("sft model.peft.peft_scheme=none model.peft.restore_from_path=adapter", "set peft_scheme=lora"),
        ("sft model.data.data_prefix.train=[0.5,a,b]", "a positive weight before each file"),
        ("sft trainer.sft.inference_metrics.f1._target_=nemo_aligner.text_metrics.WordF1", "pass --val"),
        (
            "sft trainer.sft.inference_metrics.f1._target_=a.B exp_manager.checkpoint_callback_params.monitor=val_f1",
            "mode to max or min",
        ),
        ("grpo model.grpo.num_rollouts_per_prompt=1", "must be at least 2"),
        ("rs model.rs.top_n_rollouts=5", "top_n_rollouts is more than num_rollouts_per_prompt"),
        ("chord --reward math", "pass --expert"),
        ("grpo --reward math reward.weights=[1,2]", "reward.weights has 2 entries for 1 reward(s)"),
        ("dpo model.dpo.ref_policy_kl_penalty=0", "ref_policy_kl_penalty=0: beta must be above 0"),
        ("kto model.kto.ref_policy_kl_penalty=0", "ref_policy_kl_penalty=0: beta must be above 0"),
        ("spin model.spin.ref_policy_kl_penalty=0", "beta must be above 0"),
        ("spin model.spin.ref_policy_kl_penalty=[0.1,0,0.1]", "beta must be above 0"),
        ("spin model.spin.ref_policy_kl_penalty=[0.1,0.2]", "has 2 entries, but trainer.spin.max_iterations is 3"),
        ("dpo model.dpo.preference_loss_weight=0", "model.dpo: preference_loss_weight and sft_loss_weight are both 0"),
        ("kto model.kto.desirable_loss_weight=0 model.kto.undesirable_loss_weight=0", "are both 0"),
        ("distill model.knowledge_distillation.kd_loss_weight=0", "kd_loss_weight and sft_loss_weight are both 0"),
        ("dpo model.dpo.preference_loss=rpo", "preference_loss='rpo': unknown loss; use dpo, ipo, rpo_sq"),
        ("distill model.knowledge_distillation.kd_loss=kl", "input should be 'fwd_kl' or 'bwd_kl'"),
        ("dpo", "line 1: a pair needs prompt/chosen/rejected, but the row is messages"),
        ("kto", "line 1: a 'label' of true or false is needed"),
        ("distill", "line 1: the row holds no teacher's logits; pass --teacher"),
        ("steerlm2", "line 1: the row has no 'responses'"),
        ("sft model.tensor_model_parallel_size=2", "needs a multiple of 2 ranks, but the job has 1"),
        ("sft model.tensor_model_parallel_size=4", "exceeds the model's 3 key-value heads"),
        ("sft model.pipeline_model_parallel_size=6", "exceeds the model's 5 layers"),
        ("sft --devices 3 model.pipeline_model_parallel_size=2", "but the job has 3"),
        ("sft trainer.num_nodes=2", "needs a launcher"),
        ("sft --val nowhere.jsonl", "the data file nowhere.jsonl does not exist"),
        ("sft --model ./nowhere", "the model folder ./nowhere does not exist"),
        ("sft model.encoder_seq_length=4", "is usable: 8 longer than"),
        ("sft --config-name nowhere", "there is no config"),
        ("rm", "needs prompt/chosen/rejected rows"),
        ("ppo", "no reward was given"),
        ("ppo --reward nowhere.py:f", "the reward file nowhere.py does not exist"),
        (f"ppo --reward {tiny.__file__}:nope", "has no function 'nope'"),
        ("ppo critic.reward_standardization.enable=true", "set both mean and std"),
        ("ppo model.ppo.sampling_params.temperature=0", "use_greedy=true"),
    ],
)
def test_a_mistake_gets_one_message_and_status_2_before_weights_load(words, capsys, monkeypatch, typed, message):
    monkeypatch.delattr(ModelSource, "load")
    command, *rest = typed.split()
    assert main([command, *words, *rest]) == 2
    printed = capsys.readouterr()
    assert printed.out == "" and len(printed.err.splitlines()) == 1 and message in printed.err


def test_a_terminal_gets_a_progress_bar(words, capsys, monkeypatch):
    for name, value in {"TTY_COMPATIBLE": "1", "NO_COLOR": "1", "COLUMNS": "80", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    assert main(["sft", *words, "trainer.max_steps=2"]) == 0
    assert re.search(r"sft 2/2 ━+ loss [\d.]+  [\d,]+ tokens/s  0:00:00 left", capsys.readouterr().err)


def test_flags_and_overrides_mix_and_the_last_wins(words, tmp_path, capsys):
    folder = "exp_manager.explicit_log_dir"
    typed = [f"{folder}=early", "model.optim.lr=1", *words, "+model.optim.lr=2e-5", f"{folder}={tmp_path}/late"]
    typed += [
        "~model.optim.sched",
        "model.global_batch_size='${int_div:${model.seed},300}'",
        "model.megatron_amp_O2=true",
    ]
    assert main(["sft", *typed]) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out)["model"] == f"{tmp_path}/late/model"
    assert "no effect here: model.megatron_amp_O2" in printed.err and "sft 2/2  loss" in printed.err
    assert runs.series(tmp_path / "late", "train/lr") == [2e-5, 2e-5]
    assert yaml.safe_load((tmp_path / "late/config.yaml").read_text())["model"]["global_batch_size"] == 4


def test_a_saved_config_repeats_its_run(llama, tmp_path):
    train = tiny.write_rows(tmp_path / "train.jsonl", tiny.chat_rows(20))
    first = runs.train("sft", llama, tmp_path / "first", runs.SGD, rows=train)
    assert (
        main(["sft", "--config-path", str(first.out), "--config-name", "config", "--out", str(tmp_path / "again")]) == 0
    )
    runs.assert_same_run(tmp_path / "again", first.out, exact=True)


def test_upstreams_keys():
    settings = SFTTrainer(
        overrides=[
            "model.restore_from_path=some/model",
            "model.data.train_ds.file_path=a.jsonl",
            "model.data.validation_ds.file_path=${model.data.train_ds.file_path}",
            "model.data.train_ds.global_batch_size=128",
            "++exp_manager=null",
            "++model.optim={name:sgd}",
        ]
    ).settings
    assert settings.pretrained_checkpoint.restore_from_path == "some/model"
    assert settings.model.data.data_prefix == {"train": ["a.jsonl"], "validation": ["a.jsonl"]}
    assert (settings.model.global_batch_size, settings.model.optim.name) == (128, "sgd")
    settings = RewardModelTrainer(
        "m", overrides=["model.data.data_prefix={train:[a],validation:[b],test:[c]}"]
    ).settings
    assert settings.model.data.data_prefix["validation"] == ["b"]


def test_deleting_a_key_restores_its_default_and_aliases_obey_the_order():
    typed = [
        "model.optim.lr=1",
        "~model.optim.lr",
        "model.micro_batch_size=2",
        "~model.micro_batch_size",
        "~model.data",
    ]
    typed += ["trainer.max_time=00:00:10:00", "trainer.max_time=null"]
    typed += ["model.data.train_ds.global_batch_size=${model.global_batch_size}"]
    assert PPOTrainer("m", overrides=["model.data.shuffle=false", *typed]).settings == PPOTrainer("m").settings


@pytest.mark.parametrize("recipe", sorted((runs.ROOT / "conf").glob("*.yaml")), ids=lambda path: path.stem)
def test_every_recipe_is_valid(recipe):
    trainer = runs.TRAINERS[recipe.stem.rpartition("_")[2]]
    own = yaml.safe_load(recipe.read_text())
    base = own if "optim" in own["model"] else yaml.safe_load(recipe.with_stem(own["defaults"][0]).read_text())
    wanted = base["model"]["optim"]["lr"]
    assert trainer("m", overrides=read_config(recipe)).settings.model.optim.lr == wanted


def test_generate_pipes_into_score(llama, reward_model, tmp_path, capfd):
    rows = tiny.write_rows(tmp_path / "in.jsonl", [{"prompt": "a cat"}, {"instruction": "why"}, {"prompt_ids": [5, 6]}])
    assert (
        main(["generate", "--model", str(llama), "--input", str(rows), "model.inference.length_params.max_length=5"])
        == 0
    )
    (tmp_path / "out.jsonl").write_text(capfd.readouterr().out)
    generated = runs.lines(tmp_path / "out.jsonl")
    assert [line["prompt"] for line in generated[:2]] == ["a cat", "why"]
    assert generated[1]["messages"] == [tiny.user("why"), tiny.assistant(generated[1]["response"])]

    command = ["score", "--model", str(reward_model), "--input", str(tmp_path / "out.jsonl")]
    assert main(command) == 0
    alone = [json.loads(line)["reward"] for line in capfd.readouterr().out.splitlines()]
    output, _ = runs.start_command(*command, "--devices=2", "model.pipeline_model_parallel_size=2").communicate(
        timeout=120
    )
    assert [json.loads(line)["reward"] for line in output.splitlines()] == pytest.approx(alone, abs=1e-5) and len(
        alone
    ) == 3


def torchrun(*arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = runs.python(
        "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"
    )
    process = runs.start_command(*arguments, launcher=launcher, environment={"GLOO_SOCKET_IFNAME": "lo"})
    return *process.communicate(timeout=180), process.returncode


def test_the_example_script_joins_a_torchrun_job(words, tmp_path):
    words = [*words, "model.optim.name=sgd", "model.optim.lr=0.1", "model.global_batch_size=4"]
    script = runs.ROOT / "examples/nlp/gpt/train_gpt_sft.py"
    output, errors, status = torchrun(script, *words, "model.tensor_model_parallel_size=2")
    assert status == 0 and json.loads(output)["step"] == 2 and "Warning:" not in errors, errors
    assert main(["sft", *words, "--out", str(tmp_path / "alone")]) == 0
    runs.assert_same_run(tmp_path / "run", tmp_path / "alone")

    _, errors, status = torchrun(script, *words, "model.sed=1")
    assert status != 0 and errors.count("Did you mean 'model.seed'") == 1


def test_the_demo_runs_its_three_stages(llama, tmp_path, capsys):
    assert main(["demo", "--model", str(llama), "--out", str(tmp_path), "--steps", "1"]) == 0
    assert capsys.readouterr().out.count("after PPO") == 5
    assert runs.series(tmp_path / "ppo", "step") == [0, 1]


def test_the_key_reference_is_current():
    page = runpy.run_path(str(runs.ROOT / "docs/make_keys.py"))["page"]()
    assert (runs.ROOT / "docs/reference/keys.md").read_text() == page + "\n", "run `make docs`"


@pytest.mark.parametrize("typed", ["--help", "--version", "ppo --help", "serve --help", "report --help"])
def test_help_imports_only_the_standard_library(typed):
    """That is what keeps it under a second."""
    script = (
        "import atexit, runpy, sys\n"
        "before = set(sys.modules)\n"
        "atexit.register(lambda: print(*set(sys.modules) - before, file=sys.stderr))\n"
        "runpy.run_module('nemo_aligner', run_name='__main__')"
    )
    process = runs.start_command(*typed.split(), launcher=runs.python("-c", script))
    output, modules = process.communicate(timeout=120)
    assert process.returncode == 0 and output
    assert {name.partition(".")[0] for name in modules.split()} - sys.stdlib_module_names == {"nemo_aligner"}


def test_a_second_training_file_is_not_lost_in_silence(words, tmp_path, capsys):
    second = str(tiny.write_rows(tmp_path / "second.jsonl", tiny.chat_rows(2)))
    assert main(["inspect", "sft", *words, "--train", second]) == 0
    assert "only the last --train counts" in capsys.readouterr().err
    assert main(["sft", *words, second]) == 2
    assert "quote a glob" in capsys.readouterr().err
