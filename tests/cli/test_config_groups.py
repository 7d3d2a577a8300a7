"""Config groups and the expansion of sweeps, against a plain Hydra program on the same folder."""

import runpy
import sys
from functools import reduce

import pytest
from hydra.core.singleton import Singleton

from nemo_aligner.cli.main import main
from nemo_aligner.config.compose import Recipe, compose, sweep_jobs
from nemo_aligner.config.load import load_settings
from nemo_aligner.config.settings import leaves
from tests.cli.test_upstream_keys import SFT, parsed  # noqa: F401
from tests.helpers import runs

FILES = {
    "conf/config": """
defaults: [size: small, model/optim: adam, optional site: absent, _self_, late]
pretrained_checkpoint: {restore_from_path: m}
model:
  seed: 1
  global_batch_size: ???
  micro_batch_size: ${trainer.max_steps}
hydra: {job: {name: "${now:%H}"}}
""",
    "conf/late": "model: {seed: 2}",
    "conf/size/small": "# @package _global_\nmodel: {global_batch_size: 4}\ntrainer: {max_steps: 3}",
    "conf/size/large": "# @package _global_\ndefaults: [small, _self_]\nmodel: {global_batch_size: 64}",
    "conf/model/optim/adam": "{lr: 1e-4, betas: [0.8, 0.9]}",
    "conf/model/optim/sgd": "{name: sgd, lr: 0.5}",
    "conf/lora/r8": "# @package model.peft.lora_tuning\nadapter_dim: 8",
    "conf/lora/scaled": "# @package model.peft.lora_tuning\nalpha: 3",
    "conf/schedule/long": "warmup_steps: 77",
    "conf/experiment/big": "# @package _global_\ndefaults: [override /size: large]\nmodel: {seed: 9}",
    "conf/grid": "defaults: [config, _self_]\n"
    "hydra: {sweeper: {params: {model.seed: 'range(2)', size: 'small,large'}}}",
    "conf/tied": "defaults:\n- config\n- tuned/${size}\n- _self_",
    "conf/tuned/large": "# @package model\nencoder_seq_length: 99",
    "conf/open": "defaults:\n- size: ???\n- _self_\npretrained_checkpoint: {restore_from_path: m}",
    "more/size/huge": "# @package _global_\nmodel: {global_batch_size: 512}\ntrainer: {max_steps: 8}",
    "more/mine": "defaults: [config, _self_]\nmodel: {seed: 5}",
}
ORACLE = """
import hydra, omegaconf

jobs = []

@hydra.main(version_base="1.3")
def main(config):
    jobs.append(omegaconf.OmegaConf.to_container(config, resolve=True))

main()
"""
SCHEMA = runs.TRAINERS["sft"].algorithm.schema


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / f"{name}.yaml").write_text(text)
    (tmp_path / "app.py").write_text(ORACLE)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def hydras(monkeypatch):
    """The config of each job that a `@hydra.main` program runs."""

    def run(*words):
        quiet = ["hydra/job_logging=none", "hydra/hydra_logging=none", "hydra.output_subdir=null"]
        monkeypatch.setattr(sys, "argv", ["app.py", *words, *quiet])
        return [dict(leaves(job)) for job in runpy.run_path("app.py", run_name="__main__")["jobs"]]

    state = Singleton.get_state()
    yield run
    Singleton.set_state(state)


def assert_same(settings, expected):
    """Hydra's keys have its values, and all others their defaults."""
    assert len(expected) >= 3
    ours = settings.model_dump(mode="json")
    assert {key: reduce(dict.get, key.split("."), ours) for key in expected} == expected
    assert settings == runs.TRAINERS["sft"](overrides=expected).settings


@pytest.mark.parametrize(
    "typed",
    [
        "",
        "model/optim=sgd size=large model.optim.lr=0.25",
        "model.seed=7 +experiment=big ~model/optim",
        "+lora=[r8,scaled] +schedule@model.optim.sched=long",
        "-cn tied size=large",
        "-cd more -cn mine size=huge",
    ],
)
def test_a_folder_of_groups_gives_what_hydra_gives(hydras, parsed, tmp_path, typed):  # noqa: F811
    words = ["--config-path", str(tmp_path / "conf"), "--config-name", "config", *typed.split()]
    (expected,) = hydras(*words)
    assert_same(parsed(SFT, *words), expected)


@pytest.mark.parametrize(
    ("name", "typed", "count"),
    [
        ("config", "model.seed=range(1,6,2) model.optim.lr=choice(0.1,1e-3)", 6),
        ("config", "model/optim=glob(*,exclude=s*) +lora=glob(*) model.optim.betas=[0.1,0.2],[0.3,0.4]", 4),
        ("config", "model.seed=1,2 +exp_manager.name='a,b',c/d model.seed=3", 2),
        ("grid", "model.seed=5,6", 4),
        ("open", "size=small,large", 2),
    ],
)
def test_a_sweep_has_hydras_jobs_in_hydras_order(hydras, tmp_path, name, typed, count):
    expected = hydras("-m", "-cp", str(tmp_path / "conf"), "-cn", name, *typed.split())
    jobs = sweep_jobs(Recipe(name, "conf"), typed.split())
    assert len(jobs) == count
    for job, wanted in zip(jobs, expected, strict=True):
        assert_same(load_settings(SCHEMA, job.overrides), wanted)


def test_groups_need_no_recipe():
    assert load_settings(SCHEMA, compose(Recipe(extra="conf"), ["+size=large"])).model.global_batch_size == 64


@pytest.mark.parametrize("name", ["sub/gpt_sft", "sub/other.yml", "{}/sub/gpt_sft.yaml"])
def test_a_recipe_may_be_any_file_and_the_later_of_two_names_wins(tmp_path, name):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/old.yml").write_text("model: {global_batch_size: 1, data: {train_ds: {global_batch_size: 2}}}")
    for file in ("gpt_sft.yaml", "other.yml"):
        (tmp_path / "sub" / file).write_text("defaults: [gpt_sft, old.yml]\nmodel: {global_batch_size: 3}")
    settings = load_settings(SCHEMA, compose(Recipe(name.format(tmp_path)), ["exp_manager.name=été, 'hiver'"]))
    assert (settings.model.global_batch_size, settings.exp_manager.name) == (3, "été, 'hiver'")


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("size=tiny", "Could not find 'size/tiny' Available options in 'size': large small"),
        ("lora=r8", "To append to your default list use +lora=r8"),
        ("-cn open", "You must specify 'size'"),
        ("+schedule=long", "Did you mean 'model.optim.sched.warmup_steps'?"),
        ("-cd nowhere", "there is no config folder nowhere"),
        ("+bad=yaml", "conf/bad/yaml.yaml: while parsing"),
        ("+bad=list", "conf/bad/list.yaml must be a mapping"),
        ("+bad=a", "name each other in a circle"),
        ("size=small,large", "'size=small,large' is a sweep, which needs a training command with --multirun"),
        ("-m size=glob(x*)", "the sweep 'size=glob(x*)' has no values"),
        ("-m model.seed=interval(0,1)", "does not support sweep type"),
        ("-m exp_manager.name=é,è", "cannot read the override"),
    ],
)
def test_a_mistake_gets_one_message(tmp_path, capsys, typed, message):
    (tmp_path / "conf/bad").mkdir()
    for name, text in {"yaml": "a: [", "list": "[1]", "a": "defaults: [b]", "b": "defaults: [a]"}.items():
        (tmp_path / f"conf/bad/{name}.yaml").write_text(text)
    assert main(["sft", "-cp", "conf", "-cn", "config", *typed.split()]) == 2
    printed = capsys.readouterr().err
    assert message in printed and printed.count("error:") == 1
