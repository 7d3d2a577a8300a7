"""NeMo-Aligner's command lines, typed into its scripts."""

import json
import shutil
from functools import reduce

import pytest
from transformers import AutoTokenizer

from nemo_aligner import InputError
from nemo_aligner.cli.main import main
from nemo_aligner.cli.table import COMMANDS
from nemo_aligner.config import load
from nemo_aligner.config.overrides import as_overrides
from nemo_aligner.config.settings import leaves
from tests.helpers import runs, tiny
from tests.helpers.servers import Server, free_port
from tests.helpers.upstream import EXAMPLES, SCRIPTS, expand, keys_of, run_script

SFT = "gpt/train_gpt_sft.py"


def settings_of(command, *words):
    schema = COMMANDS[command].load().schema if COMMANDS[command].tool else runs.TRAINERS[command].algorithm.schema
    return load.load_settings(schema, as_overrides(words))


def value_of(settings, key):
    return reduce(lambda at, name: at[name] if isinstance(at, dict) else getattr(at, name), key.split("."), settings)


@pytest.fixture
def parsed(monkeypatch):
    """The settings that a script would run with."""
    validate = load.validate

    def stop(schema, tree):
        raise SystemExit(validate(schema, tree))

    def parse(script, *words):
        with monkeypatch.context() as patch:
            patch.setattr(load, "validate", stop)
            return run_script(script, *words)

    return parse


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_takes_its_config_and_all_of_its_keys(parsed, monkeypatch, script):
    monkeypatch.chdir(runs.ROOT)
    command, config, *_ = SCRIPTS[script]
    words = [["", "+", "++"][index % 3] + word for index, word in enumerate(keys_of(script))]
    settings = parsed(script, "--config-path", "examples/nlp/gpt/conf", f"--config-name={config}", *words)
    assert type(settings) is type(settings_of(command))
    assert settings.pretrained_checkpoint.restore_from_path.endswith(".nemo")
    assert settings.model.micro_batch_size in (1, 2) and settings.trainer.precision == "bf16"


@pytest.mark.parametrize(
    ("command", "typed", "ours", "expected"),
    [
        ("sft", "model.restore_from_path=a", "pretrained_checkpoint.restore_from_path", "a"),
        ("sft", "model.data.validation_ds.file_path=a", "model.data.data_prefix.validation", ["a"]),
        ("sft", "model.data.train_ds.global_batch_size=7", "model.global_batch_size", 7),
        ("sft", "model.data.train_ds.micro_batch_size=7", "model.micro_batch_size", 7),
        ("sft", "model.data.validation_ds.global_batch_size=7", "model.data.validation_batch_size", 7),
        ("sft", "model.data.train_ds.drop_last=True", "model.data.drop_last", True),
        ("sft", "model.data.train_ds.add_eos=False", "model.data.add_eos", False),
        ("sft", "trainer.max_time=00:01:00:00", "exp_manager.max_time_per_run", "00:01:00:00"),
        ("sft", "++exp_manager=null", "exp_manager.create_checkpoint_callback", False),
        ("sft", "~model.optim ++model.optim={name:sgd}", "model.optim.sched", None),
        ("sft", "model.resume_from_checkpoint=a", "exp_manager.resume_from_checkpoint", "a"),
        ("steerlm2", "trainer.sft.max_steps=7", "trainer.steerlm2.max_steps", 7),
        ("steerlm2", "model.steerlm2.forward_micro_batch_size=7", "model.forward_micro_batch_size", 7),
        ("rm", "trainer.rm.train_random_sampler=False", "model.data.shuffle", False),
        ("rm", "model.loss_func=margin_bt", "model.regression.loss_func", "margin_bt"),
        ("dpo", "model.dpo.log_prob_forward_micro_batch_size=7", "model.forward_micro_batch_size", 7),
        (
            "dpo",
            "model.data.data_prefix=[a] model.data.data_prefix={test:[b]}",
            "model.data.data_prefix",
            {"test": ["b"]},
        ),
        (
            "dpo",
            "model.data.data_prefix={validation:[b]} model.data.data_prefix=[a]",
            "model.data.data_prefix",
            {"train": ["a"]},
        ),
        ("ppo", "model.ppo.sampling_params.add_BOS=True", "model.data.add_bos", True),
        ("ppo", "remote_critic_rm.reward_model.port=7", "remote_rm.reward_model.port", 7),
        ("serve critic", "trainer.ppo.port=7", "inference.port", 7),
        ("serve critic", "model.offload_adam_states=True", "model.offload_adam_states", True),
        ("serve reward", "model.data.seq_length=7", "model.encoder_seq_length", 7),
        ("topk", "data.data.file_path=a", "input_path", "a"),
        ("topk", "data.data.max_seq_length=7", "model.data.max_seq_length", 7),
        ("topk", "data.chat_prompt_tokens.turn_start=a", "model.data.chat_prompt_tokens.turn_start", "a"),
    ],
)
def test_a_key_reaches_the_setting_that_does_its_job(warnings_, command, typed, ours, expected):
    assert value_of(settings_of(command, *typed.split()), ours) == expected and not warnings_


def test_keys_without_effect_share_one_warning(warnings_):
    idle = expand("model.(mcore_gpt|transformer_engine|optim.bucket_cap_mb|data.num_workers|use_tp_pp_dp_mapping)")
    settings = settings_of("dpo", *(f"{key}=1" for key in idle), "model.seed=1")
    assert warnings_ == [f"these keys have no effect here: {', '.join(sorted(idle))}"]
    assert settings == settings_of("dpo", "model.seed=1", "model.transformer_engine=1")


def test_validation_rows_cannot_have_a_length_limit_of_their_own():
    limits = [f"model.data.{split}_ds.max_seq_length=64" for split in ("train", "validation")]
    assert settings_of("sft", *limits).model.data.max_seq_length == 64
    with pytest.raises(InputError, match=r"validation_ds\.max_seq_length=32: .* with 64"):
        settings_of("sft", *limits, "model.data.validation_ds.max_seq_length=32")


def test_a_renamed_key_and_fp16_get_a_notice(warnings_):
    settings = settings_of("serve reward", "inference.micro_batch_size=3", "trainer.precision=16-mixed")
    assert (settings.inference.inference_micro_batch_size, settings.trainer.precision) == (3, None)
    fp16, renamed = sorted(warnings_, reverse=True)
    assert renamed == "inference.micro_batch_size was renamed; write inference.inference_micro_batch_size"
    assert "there is no fp16" in fp16


@pytest.mark.parametrize(
    ("command", "typed", "advice"),
    [
        ("serve reward", "+inference.add_EOS=True", "was removed"),
        ("serve critic", "+trainer.ppo.add_EOS=False", "was removed"),
        ("ppo", "+remote_critic_rm.add_EOS=True", "was removed"),
        ("rm", "model.data.data_impl=mmap", "examples/nlp/data/mmap_to_jsonl.py"),
        ("sft", "model.peft.lora_tuning.weight_tying=True", "its own adapters"),
        ("sft", "model.seq_len_interpolation_factor=2", "config.json"),
        ("dpo", "model.dpo.average_log_probs=True", "preference_average_log_probs"),
        ("rm", "model.data.reset_position_ids=True", "its own row"),
        ("sft", "exp_manager.early_stopping_callback_params.stopping_threshold=1", "pass a callback"),
        ("sft", "model.data.validation_ds.add_eos=False", "model.data.train_ds.add_eos"),
        ("dpo", "model.peft.restore_from_ckpt.checkpoint_dir=a", "model.peft.restore_from_path"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(command, typed, advice):
    with pytest.raises(InputError) as refusal:
        settings_of(command, typed)
    assert str(refusal.value).startswith(f"{typed.lstrip('+')}: ") and advice in str(refusal.value)


OLD_CONFIG = """
defaults:
  - optional tp_overlap@model.ub_tp_comm_overlap_cfg:
name: mine
trainer:
  sft: {max_steps: -1, val_check_interval: 5, save_interval: "${.val_check_interval}"}
exp_manager:
  name: ${name}
model:
  restore_from_path: ???
  encoder_seq_length: 128
  data:
    data_prefix: [0.5, a, 0.5, b]
    train_ds: {file_path: "???", global_batch_size: 4, max_seq_length: "${model.encoder_seq_length}"}
    validation_ds: {global_batch_size: "${multiply:${..train_ds.global_batch_size},2}"}
"""


def test_a_users_old_config_works_under_overrides(parsed, tmp_path, monkeypatch, capsys):
    (tmp_path / "old.yaml").write_text(OLD_CONFIG)
    monkeypatch.chdir(tmp_path)
    words = ["model.restore_from_path=m", "model.data.train_ds.file_path=t", "model.encoder_seq_length=64"]
    found = dict(leaves(parsed(SFT, "--config-path=.", "--config-name=old", *words).model_dump()))
    expected = {"trainer.sft.save_interval": 5, "exp_manager.name": "mine", "model.data.max_seq_length": 64}
    expected |= {"model.data.validation_batch_size": 8, "model.data.data_prefix.train": ["t"]}
    assert expected.items() <= found.items()
    assert run_script(SFT, "--config-path=conf", "--config-name=old") == 2
    assert f"{EXAMPLES}/gpt/conf/old.yaml or {tmp_path}/conf/old.yaml" in capsys.readouterr().err


def dialogue(row):
    turns = [{"from": each["role"].capitalize(), "value": each["content"]} for each in row["messages"]]
    return {"system": "", "mask": "User", "conversations": turns}


PAIRS = tiny.pair_rows(8)
CHATS = list(map(dialogue, tiny.chat_rows(8)))
PROMPTS = [{"text": pair["prompt"]} for pair in PAIRS]
NEMO_SFT = [{"input": pair["prompt"], "output": pair["chosen"]} for pair in PAIRS]
NEMO_DPO = [{"prompt": p["prompt"], "chosen_response": p["chosen"], "rejected_response": p["rejected"]} for p in PAIRS]
NEMO_KTO = [{"prompt": p["prompt"], "response": p[side], "preference": side} for p in PAIRS for side in tiny.SIDES]
COMMON = """
trainer.(num_nodes|devices)=1 trainer.precision=32 trainer.<a>.(max_steps|val_check_interval|save_interval)=2
exp_manager.explicit_log_dir=OUT ++model.(tensor|pipeline)_model_parallel_size=1 model.optim.lr=1e-3
model.optim.sched.warmup_steps=1 ++model.encoder_seq_length=200 model.data.num_workers=0
+exp_manager.create_tensorboard_logger=False """
DS = """model.restore_from_path=MODEL model.data.(train|validation)_ds.file_path=ROWS model.answer_only_loss=True
model.data.(train|validation)_ds.global_batch_size=4 model.data.(train|validation)_ds.max_seq_length=200 """
PREFIX = """pretrained_checkpoint.restore_from_path=MODEL model.global_batch_size=4 model.data.data_impl=jsonl
model.data.data_prefix={train:[ROWS],validation:[ROWS],test:[ROWS]} """
ROLLOUTS = "model.<a>.num_rollout_samples=4 model.<a>.length_params.max_length=4 +model.<a>.mask_unfinished=False "


def train_with(script, model, rows, folder, keys):
    _, config, section, _ = SCRIPTS[script]
    rows = tiny.write_rows(folder / "rows.jsonl", rows) if isinstance(rows, list) else rows
    words = expand((COMMON + keys).replace("<a>", section))
    for name, path in {"MODEL": model, "ROWS": rows, "OUT": folder / "run"}.items():
        words = [word.replace(name, str(path)) for word in words]
    assert run_script(script, "--config-path=conf", "--config-name", config, *words) == 0
    assert runs.series(folder / "run", "step") == [0, 1, 2]
    start, end = runs.weights(model), runs.weights(folder / "run/model")
    assert not start["model.norm.weight"].equal(end["model.norm.weight"])
    return folder / "run"


@pytest.mark.parametrize(
    ("script", "rows", "keys"),
    [
        (SFT, NEMO_SFT, DS + "model.data.train_ds.add_eos=True"),
        (SFT, CHATS, DS + "model.data.chat=True model.data.chat_prompt_tokens.turn_start='<extra_id_1>'"),
        ("gpt/train_steerlm2.py", tiny.steered_rows(8), DS + "++model.steerlm2.micro_batch_size=2"),
        ("gpt/train_reward_model.py", [{"text": p["prompt"] + p[s]} for p in PAIRS for s in tiny.SIDES], PREFIX),
        ("gpt/train_gpt_dpo.py", NEMO_DPO, PREFIX + "model.dpo.ref_policy_kl_penalty=0.1"),
        ("gpt/train_gpt_kto.py", NEMO_KTO, PREFIX),
        ("gpt/train_gpt_spin.py", CHATS, DS + "trainer.spin.max_iterations=1 model.spin.length_params.max_length=4"),
    ],
    ids=["sft", "chat", "steerlm2", "rm", "dpo", "kto", "spin"],
)
def test_an_offline_script_trains(llama, tmp_path, script, rows, keys):
    train_with(script, llama, rows, tmp_path, keys)


def test_the_top_k_script_feeds_the_distillation_script(llama, teacher, tmp_path):
    rows, words = tiny.write_rows(tmp_path / "chats.jsonl", CHATS), ["top_k=4", "data.chat=True", "data.sample=True"]
    words += [f"pretrained_checkpoint.restore_from_path={teacher}", f"data.data.file_path={rows}"]
    for chunk in range(2):
        span = f"start_from_idx={4 * chunk}", f"end_at_idx={4 * chunk + 3}", f"output_path={tmp_path}/top{chunk}.jsonl"
        assert run_script("synthetic_data_gen/compute_topk_logits.py", *words, *span) == 0
    keys = "model.data.data_impl=chunked_jsonl ++model.data.n_chunks=2 ++model.data.n_examples_per_chunk=4"
    train_with(
        "gpt/train_gpt_knowledge_distillation.py", llama, tmp_path / "topCHUNK_ID.jsonl", tmp_path, PREFIX + keys
    )


@pytest.mark.slow
def test_the_actor_scripts_train_against_the_critic_script(llama, reward_model, tmp_path):
    port = free_port()
    words = [f"pretrained_checkpoint.restore_from_path={reward_model}", f"trainer.ppo.port={port}"]
    words += [f"exp_manager.explicit_log_dir={tmp_path}/critic", "++model.offload_adam_states=True"]
    with Server(
        None, None, "--config-name=gpt_ppo_critic", *words, port=port, script="serve_ppo_critic.py", fresh=True
    ):
        for name in ("ppo", "reinforce", "rs"):
            server = "remote_critic_rm.critic" if name == "ppo" else "remote_rm.reward_model"
            (tmp_path / name).mkdir()
            keys = f"{PREFIX} {ROLLOUTS} {server}.ip=127.0.0.1 {server}.port={port}"
            out = train_with(f"gpt/train_gpt_{name}_actor.py", llama, PROMPTS, tmp_path / name, keys)
            assert len(runs.series(out, "rollout/rewards")) == 2


@pytest.fixture
def seen(llama, tmp_path, capsys):
    """The sequences that SFT makes of rows."""

    def inspect(rows, *words, model=llama):
        path = tiny.write_rows(tmp_path / "rows.jsonl", rows)
        if main(["inspect", "sft", "--json", "--model", str(model), "--train", str(path), *words]):
            return capsys.readouterr().err
        return [json.loads(line)["sequences"][0] for line in capsys.readouterr().out.splitlines()]

    return inspect


def tokens(model, text):
    return len(AutoTokenizer.from_pretrained(model).encode(text))


@pytest.mark.parametrize("other", ["train_ds.max_seq_length", "seq_length"])
@pytest.mark.parametrize("lengths", [(10, 20), (20, 10)])
def test_the_smaller_length_wins(seen, other, lengths):
    rows = [{"input": "a", "output": "a " * count} for count in (8, 9)]  # with the prompt and the end, 10 and 11 tokens
    (kept,) = seen(rows, f"model.encoder_seq_length={lengths[0]}", f"model.data.{other}={lengths[1]}")
    assert kept["trained"] == [" a" * 8 + "<|im_end|>"]


@pytest.mark.parametrize(
    ("keys", "prompt"),
    [
        ("truncation_field=input", "the cat sat on|red blue red"),
        ("truncation_method=left", " on a mat|red blue red"),
        ("truncation_field='note,input'", "the cat sat on a mat|"),
    ],
)
def test_a_long_row_is_cut_in_its_truncation_field(seen, llama, keys, prompt):
    rows = [{"input": "the cat sat on a mat", "note": "red blue red", "output": "yes"}]
    rows += [{"input": "a", "note": "a", "output": "no " * 50}]
    prompt = prompt.lstrip()
    limit = f"model.encoder_seq_length={tokens(llama, f'{prompt} yes<|im_end|>')}"
    (kept,) = seen(rows, limit, "model.data.prompt_template='{input}|{note} {output}'", f"model.data.train_ds.{keys}")
    assert kept == {"text": f"{prompt} yes<|im_end|>", "trained": [" yes<|im_end|>"]}


def test_a_cut_splits_no_character_and_needs_a_field_of_the_template(seen):
    rows = [{"input": "é字" * 9, "output": "yes"}]
    (kept,) = seen(rows, "model.encoder_seq_length=11", "model.data.truncation_method=right")
    assert kept["text"] == "é字é yes<|im_end|>"
    assert "'context', which is not in the prompt_template" in seen(rows, "model.data.truncation_field=context")


def test_add_sep_puts_the_tokenizers_separator_before_the_answer(seen, llama, tmp_path):
    rows, model = [{"input": "why", "output": "yes"}], shutil.copytree(llama, tmp_path / "model")
    assert "has no sep_token" in seen(rows, "model.data.train_ds.add_sep=True")
    AutoTokenizer.from_pretrained(llama, sep_token="<|im_start|>").save_pretrained(model)
    assert seen(rows, "model.data.train_ds.add_sep=True", model=model) == [
        {"text": "why<|im_start|> yes<|im_end|>", "trained": [" yes<|im_end|>"]}
    ]


def test_apply_ftfy_repairs_every_kind_of_row_and_keeps_nemos_markers(seen):
    def rows(text):
        chat = {"messages": [tiny.user(text), tiny.assistant(text)]}
        return [{"input": f"\x11{text}", "output": text}, chat, dialogue(chat) | {"system": text}]

    broken = rows("café &amp; naïve".encode().decode("cp1252"))
    assert seen(broken, "model.data.apply_ftfy=True") == seen(rows("café & naïve")) != seen(broken)


def test_sample_repeats_the_rows_until_max_steps():
    words = ["trainer.sft.max_epochs=1", "trainer.sft.max_steps=50"]
    assert settings_of("sft", *words).limits() == (50, 1)
    assert settings_of("sft", *words, "model.data.sample=True").limits() == (50, None)
    assert settings_of("sft", words[0], "model.data.sample=True").limits() == (None, 1)


def test_val_random_sampler_draws_the_same_other_rows_each_time(reward_model, tmp_path):
    def losses(random, batches):
        keys = {"trainer.rm.val_random_sampler": random, "trainer.rm.limit_val_batches": batches}
        keys |= {"trainer.max_steps": 1, "model.optim.lr": 0}
        out = runs.train("rm", reward_model, tmp_path / f"{random}{batches}", keys, val=tiny.pair_rows(24)).out
        return runs.series(out, "val/loss")

    before, after = losses(True, 1)
    assert before == after != pytest.approx(losses(False, 1)[0])
    assert losses(True, 3) == pytest.approx(losses(False, 3), rel=1e-4)
