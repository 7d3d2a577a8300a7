"""What helps a user find a key: the list in `--help`, and the errors for TRL's names."""

import dataclasses
import inspect
import re
from functools import reduce

import pytest
import yaml

from nemo_aligner.cli.main import main
from nemo_aligner.cli.table import COMMANDS
from nemo_aligner.config.load import load_settings
from nemo_aligner.config.overrides import as_overrides
from nemo_aligner.config.settings import advice_for_trl, fields
from nemo_aligner.config.trl_names import TRL_NAMES
from nemo_aligner.errors import InputError
from tests.helpers import runs

TRL_CONFIGS = {
    "SFTConfig": "sft",
    "RewardConfig": "rm",
    "DPOConfig": "dpo",
    "KTOConfig": "kto",
    "GRPOConfig": "grpo",
    "RLOOConfig": "reinforce",
    "DistillationConfig": "distill",
}


@pytest.mark.parametrize("command", COMMANDS)
def test_help_lists_ten_keys_with_their_real_defaults(command, capsys):
    with pytest.raises(SystemExit):
        main([*command.split(), "--help"])
    listed = capsys.readouterr().out.partition("most used keys")[2]
    shown = {key: yaml.safe_load(value) for key, value in re.findall(r"^  (\S+?)=(\S+)  +\S", listed, re.MULTILINE)}
    assert len(shown) == (4 if command in ("steerlm regression", "steerlm chat") else 10)  # those only read a file
    schema = COMMANDS[command].schema()
    defaults = load_settings(schema, []).model_dump(mode="json")
    assert shown.keys() <= dict(fields(schema)).keys()
    assert shown == {key: reduce(dict.get, key.split("."), defaults) for key in shown}
    assert max(map(len, listed.splitlines())) <= 120


def suggested(name, command):
    found = re.search("Did you mean '(.+?)'", advice_for_trl(name, COMMANDS[command].schema()))
    return found and found[1]


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("sft learning_rate=1e-5", "unknown key 'learning_rate'. That is TRL's name. Did you mean 'model.optim.lr'?"),
        ("sft --per_device_train_batch_size 4", "'model.global_batch_size'? It is per_device_train_batch_size x"),
        ("sft --lora-r=8", "does not take --lora-r. That is TRL's name. Did you mean 'model.peft.lora_tuning.adapter"),
        ("inspect sft --packing", "It is always on here"),
        ("sft beta=0.1", "a setting that this command does not have"),
        ("dpo beta=0.1", "'model.dpo.ref_policy_kl_penalty'"),
        ("grpo +model.grpo.beta=0.1", "'model.grpo.kl_penalty'"),
        ("reinforce --beta 0.1", "'trainer.reinforce.initial_policy_kl_penalty'"),
        ("ppo num_ppo_epochs=4", "'model.ppo.num_iterations'"),
        ("grpo num_generations=8", "'model.grpo.num_rollouts_per_prompt'"),
        ("grpo max_length=8", "'model.encoder_seq_length'"),
        ("grpo model.grpo.max_length=8", "'model.grpo.length_params.max_length'"),
        ("generate --temperature 0.5", "'model.inference.sampling_params.temperature'"),
        ("report run --learning_rate 1", "See `nemo-aligner report --help`"),
    ],
)
def test_a_name_of_trls_gets_ours(typed, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        raise SystemExit(main(typed.split()))
    assert message in capsys.readouterr().err


def test_every_hint_is_a_key_that_its_command_takes():
    used = set()
    for command in COMMANDS:
        hints = {hint for name in TRL_NAMES if (hint := suggested(name, command))}
        schema = COMMANDS[command].schema()
        load_settings(schema, as_overrides([f"~{hint.partition('=')[0]}" for hint in hints]), quiet=True)
        used |= {hint.replace(f".{getattr(schema, 'section', 'inference')}.", ".<a>.") for hint in hints}
    assert used == {key for hint in TRL_NAMES.values() for key in hint.keys.split()}
    with_values = [hint for name in TRL_NAMES if "=" in (hint := suggested(name, "grpo") or "")]
    load_settings(COMMANDS["grpo"].schema(), as_overrides(with_values), quiet=True)
    with pytest.raises(InputError, match="unknown key"):
        load_settings(COMMANDS["sft"].schema(), as_overrides(["~model.grpo.kl_penalty"]))


@pytest.mark.filterwarnings("ignore:You are importing from")
def test_the_names_are_trls_and_a_trainers_own_have_keys_in_its_command():
    import trl
    from transformers import EarlyStoppingCallback, GenerationConfig
    from trl.experimental.async_grpo import AsyncGRPOConfig

    def names(config):
        return {field.name for field in dataclasses.fields(config)}

    configs = [getattr(trl, name) for name in (*TRL_CONFIGS, "ModelConfig", "ScriptArguments")]
    others = {*GenerationConfig().to_dict(), *inspect.signature(EarlyStoppingCallback).parameters}
    others |= {"warmup_ratio", "num_ppo_epochs"}  # Transformers and TRL removed these, but scripts still have them
    assert TRL_NAMES.keys() <= others.union(*map(names, [*configs, AsyncGRPOConfig]))
    for config, command in TRL_CONFIGS.items():
        own = names(getattr(trl, config)) & {"beta", "learning_rate", "num_generations", "max_completion_length"}
        assert all(suggested(name, command) for name in own)


def spelled_out(cell):
    """The code spans of a table's cell, with `a.{b,c}` as `a.b` and `a.c`."""
    spans = [re.fullmatch(r"([^{]*)(?:\{(.*)}(.*))?", span).groups("") for span in re.findall("`(.+?)`", cell)]
    return [start + middle + end for start, options, end in spans for middle in options.split(",")]


def test_the_hints_agree_with_the_manual():
    table = (runs.ROOT / "docs/start/from-trl.md").read_text().partition("## Arguments")[2].partition("\n## ")[0]
    compared = set()
    for theirs, ours in re.findall(r"^\| (.+) \| (.+) \|$", table, re.MULTILINE):
        commands = [name.lower() for name in re.findall(r"\b(DPO|KTO|GRPO|PPO)\b", theirs)] or ["grpo", "kto"]
        names, keys = spelled_out(theirs), [key for key in spelled_out(ours) if re.match(r"\w+\.", key)]
        if not keys or "Trainer" in theirs.replace("AsyncGRPOTrainer", "") or ours.startswith("[The same]"):
            continue
        for place, name in enumerate(names):
            for command in commands if name in TRL_NAMES and (place == 0 or " / " not in theirs) else ():
                if hint := suggested(name, command):
                    allowed = [keys[place]] if len(keys) == len(names) and " x " not in theirs else keys
                    assert hint.partition("=")[0] in [x.replace("<a>", command).partition("=")[0] for x in allowed], (
                        name
                    )
                    compared.add(name)
    assert len(compared) >= 30
