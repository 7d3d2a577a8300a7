"""NeMo-Aligner's own config files, through `--config-path`."""

import pytest
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

from nemo_aligner.config.settings import leaves
from nemo_aligner.engine.schedule import Schedule
from tests.cli.test_upstream_keys import CHATS, NEMO_DPO, NEMO_KTO, PAIRS, PROMPTS, parsed, settings_of, value_of  # noqa: F401
from tests.helpers import runs, tiny
from tests.helpers.runs import read_config
from tests.helpers.servers import Server, free_port
from tests.helpers.upstream import SCRIPTS, run_script
from tests.helpers.upstream_configs import OVERRIDES, words, write_config

SFT, STEERLM2, TOP_K = "gpt/train_gpt_sft.py", "gpt/train_steerlm2.py", "synthetic_data_gen/compute_topk_logits.py"
CRITIC, PPO = "gpt/serve_ppo_critic.py", "gpt/train_gpt_ppo_actor.py"
SPIN, DPO = "gpt/train_gpt_spin.py", "gpt/train_gpt_dpo.py"
# What NeMo-Aligner takes from the start model, where a file says nothing.
FROM_CHECKPOINT = {"encoder_seq_length": 4096, "tensor_model_parallel_size": 1, "pipeline_model_parallel_size": 1}
# What a file marks as `???`, under one of its names.
FILES = ["model.data.train_ds.file_path=a", "model.data.validation_ds.file_path=b"]
REQUIRED = {
    "gpt_sft": ["model.restore_from_path=m", *FILES],
    "gpt_spin": FILES,
    "compute_topk_logits": ["pretrained_checkpoint.restore_from_path=m", "data.data.file_path=a"],
}


def load(folder, script, typed="", edits=""):
    command, config, *_ = SCRIPTS[script]
    write_config(folder, config, edits)
    return settings_of(command, *read_config(folder / f"{config}.yaml"), *words(config, typed))


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_takes_the_file(parsed, tmp_path, script):  # noqa: F811
    settings = parsed(script, *write_config(tmp_path, SCRIPTS[script][1]), *REQUIRED.get(SCRIPTS[script][1], ()))
    assert settings.trainer.precision.startswith("bf16")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:In '.*Defaults list is missing")
@pytest.mark.parametrize("script", SCRIPTS)
def test_a_key_has_the_value_that_hydra_gives_it(tmp_path, script):
    config = SCRIPTS[script][1]
    typed = OVERRIDES.get(config, "")
    ours = dict(leaves(load(tmp_path, script, typed).model_dump(mode="json")))
    with initialize_config_dir(str(tmp_path), version_base=None):
        composed = OmegaConf.merge({"model": FROM_CHECKPOINT}, compose(config, words(config, typed)))
    theirs = dict(leaves(OmegaConf.to_container(composed, resolve=True)))
    shared = [key for key in ours if theirs.get(key) is not None and not key.endswith(".monitor")]
    if config == "inference_rm":  # the server reads as many tokens as its model does
        shared.remove("model.encoder_seq_length")
    assert len(shared) > 8 and {key: ours[key] for key in shared} == {key: theirs[key] for key in shared}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "typed", "key", "expected"),
    [
        (DPO, "trainer.precision=32", "trainer.precision", "32"),
        (PPO, "model.precision=32", "trainer.precision", "32"),
        (DPO, "", "loop.gradient_clip_val", 1.0),
        (SFT, "trainer.gradient_clip_val=0.5", "loop.gradient_clip_val", 0.5),
        (STEERLM2, "trainer.sft.gradient_clip_val=null", "loop.gradient_clip_val", None),
        (PPO, "model.ppo.trt_llm.reshard=True", "loop.trt_llm.reshard", True),
        (SFT, "trainer.max_steps=7", "loop.max_steps", 7),
        (STEERLM2, "trainer.max_epochs=7", "loop.max_epochs", 7),
        (STEERLM2, "trainer.sft.max_steps=7", "loop.max_steps", 7),
        (CRITIC, "", "trainer.ppo.max_steps", 10000),
        (CRITIC, "trainer.ppo.max_steps=7", "trainer.ppo.max_steps", 7),
        (CRITIC, "trainer.max_steps=7", "trainer.ppo.max_steps", 7),
        (CRITIC, "model.micro_batch_size=7", "inference.inference_micro_batch_size", [7]),
        (DPO, "trainer.max_time=00:01:00:00", "exp_manager.max_time_per_run", "00:01:00:00"),
        (SPIN, "", "model.data.prompt_template", "{input} {output}"),
        (SFT, "model.data.train_ds.prompt_template=null", "model.data.prompt_template", "{input} {output}"),
        (SPIN, "", "loop.limit_train_batches", 1.0),
        (TOP_K, "", "start_from_idx", 0),
        (SFT, "model.data.train_ds.max_seq_length=8192", "model.encoder_seq_length", 8192),
        (DPO, "model.data.seq_length=8192", "model.encoder_seq_length", 8192),
        (TOP_K, "data.data.max_seq_length=8192", "model.encoder_seq_length", 8192),
        (PPO, "model.data.seq_length=8192", "model.encoder_seq_length", 4096),
        (SFT, "<k>.monitor=validation_loss", "exp_manager.checkpoint_callback_params.monitor", "val_loss"),
        (PPO, "<k>.monitor=val_global_rewards", "exp_manager.checkpoint_callback_params.monitor", "val_rewards"),
    ],
)
def test_an_override_reaches_the_setting_that_does_its_job(tmp_path, script, typed, key, expected):
    assert value_of(load(tmp_path, script, typed), key) == expected


@pytest.mark.parametrize(
    ("script", "key"),
    [
        (SFT, "exp_manager.resume_from_checkpoint"),  # before `model.resume_from_checkpoint: null`
        (TOP_K, "pretrained_checkpoint.restore_from_path"),  # before `model.restore_from_path: ???`
    ],
)
def test_a_blank_under_another_name_does_not_undo_an_edit(tmp_path, script, key):
    assert value_of(load(tmp_path, script, edits=f"{key}=mine"), key) == "mine"


def test_the_actor_asks_the_critic_for_rewards_unless_the_servers_are_apart(tmp_path):
    for typed, port in (("", 5556), ("remote_critic_rm.combine_rm_and_critic_server=False", 5555)):
        assert load(tmp_path, PPO, typed).reward_server(False)[0] == f"http://localhost:{port}/reward_model"
    alone = load(tmp_path, PPO, "~remote_rm ~remote_critic_rm")
    assert (alone.critic_url(True), alone.reward_server(True)) == (None, None)


def test_a_schedule_with_its_own_max_steps_ignores_the_runs_length(tmp_path):
    optim = load(tmp_path, SPIN, OVERRIDES["gpt_spin"]).model.optim  # 2 to warm up, 6 to decay and 4 at min_lr
    rates = [Schedule(optim, updates=1000).rate(update) for update in (2, 5, 8)]
    assert rates == pytest.approx([9e-6, (9e-6 + 9e-7) / 2, 9e-7])


SMALL = "trainer.(num_nodes|devices)=1 trainer.<a>.(max_steps|val_check_interval)=2 exp_manager.explicit_log_dir=OUT"
SPLITS = "model.data.(train|validation)_ds.file_path=ROWS model.data.train_ds.global_batch_size=4"
PREFIX = "model.data.data_prefix={train:[ROWS],validation:[ROWS],test:[ROWS]} model.global_batch_size=4"


def command_line(script, folder, typed, **paths):
    config = SCRIPTS[script][1]
    folder.mkdir(exist_ok=True)
    line = words(config, f"{OVERRIDES.get(config, '')} {typed}")
    for name, path in {"OUT": folder / "run", **paths}.items():
        line = [word.replace(name, str(path)) for word in line]
    return [*write_config(folder, config), *line]


def train(script, model, rows, folder, typed):
    folder.mkdir(exist_ok=True)
    rows = tiny.write_rows(folder / "rows.jsonl", rows) if isinstance(rows, list) else rows
    start = "model" if SCRIPTS[script][1] == "gpt_sft" else "pretrained_checkpoint"
    typed = f"{SMALL} {start}.restore_from_path=MODEL model.optim.lr=0.1 {typed}"
    assert run_script(script, *command_line(script, folder, typed, MODEL=model, ROWS=rows)) == 0
    assert runs.series(folder / "run", "step") == [0, 1, 2]
    assert not runs.weights(model)["model.norm.weight"].equal(runs.weights(folder / "run/model")["model.norm.weight"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "rows", "typed"),
    [
        (SFT, CHATS, f"{SPLITS} trainer.devices=2"),  # its tutorial has two context-parallel ranks
        (STEERLM2, tiny.steered_rows(8), f"{SPLITS} model.context_parallel_size=1"),
        (SPIN, CHATS, f"{SPLITS} model.spin.length_params.max_length=4"),
        (DPO, NEMO_DPO, PREFIX),
        ("gpt/train_gpt_kto.py", NEMO_KTO, PREFIX),
        ("gpt/train_reward_model.py", [{"text": p["prompt"] + p[s]} for p in PAIRS for s in tiny.SIDES], PREFIX),
    ],
    ids=["sft", "steerlm2", "spin", "dpo", "kto", "rm"],
)
def test_an_offline_config_trains(llama, tmp_path, script, rows, typed):
    train(script, llama, rows, tmp_path, typed)


@pytest.mark.slow
def test_the_top_k_config_feeds_the_distillation_config(llama, teacher, tmp_path):
    typed = "pretrained_checkpoint.restore_from_path=MODEL data.data.file_path=ROWS output_path=OUT0.jsonl"
    rows = tiny.write_rows(tmp_path / "chats.jsonl", CHATS)
    line = command_line(TOP_K, tmp_path, f"{typed} data.data.max_seq_length=256", MODEL=teacher, ROWS=rows)
    assert run_script(TOP_K, *line) == 0
    typed = f"{PREFIX} model.data.seq_length=256"
    train("gpt/train_gpt_knowledge_distillation.py", llama, tmp_path / "runCHUNK_ID.jsonl", tmp_path, typed)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "typed", "actors"),
    [
        (CRITIC, "pretrained_checkpoint.restore_from_path=MODEL trainer.ppo.port=PORT exp_manager.explicit_log_dir=OUT",
         {"ppo": "remote_critic_rm.critic"}),
        ("gpt/serve_reward_model.py", "rm_model_file=MODEL inference.port=PORT",
         {"reinforce": "remote_rm.reward_model", "rs": "remote_rm.reward_model"}),
    ],
    ids=["critic", "reward"],
)  # fmt: skip
def test_an_actors_config_trains_against_its_servers(llama, tmp_path, script, typed, actors):
    labelled = [{"text": pair["prompt"], "label": [float(index)]} for index, pair in enumerate(PAIRS)]
    reward, port = runs.train("rm", llama, tmp_path / "rm", rows=labelled).model, free_port()
    line = command_line(script, tmp_path / "server", f"trainer.devices=1 {typed}", MODEL=reward, PORT=port)
    with Server(None, None, *line, port=port, script=script.removeprefix("gpt/")):
        for name, server in actors.items():
            typed = f"""{PREFIX} {server}.ip=127.0.0.1 {server}.port={port} model.encoder_seq_length=200
            model.<a>.num_rollout_samples=4 model.<a>.length_params.max_length=4 model.<a>.mask_unfinished=False
            model.<a>.sampling_params.use_greedy=False"""
            train(f"gpt/train_gpt_{name}_actor.py", llama, PROMPTS, tmp_path / name, typed)
