"""Runs that the released code began, finished by today's."""

import io
import json
import shutil
import subprocess
import tarfile

import pytest
import torch

from nemo_aligner import score
from nemo_aligner.cli.main import main
from tests.helpers import runs, stock_templates, tiny
from tests.helpers.tiny import assistant, user

pytestmark = pytest.mark.slow

RELEASE = "7d912c1"
# Each command stops after its first step, with a checkpoint, unless it is given more time.
KEYS = ["trainer.max_steps=2", "model.global_batch_size=4", "exp_manager.create_tensorboard_logger=false"]
STOP = "exp_manager.max_time_per_run=00:00:00:00"
SCRIPT = """
import json, sys
from nemo_aligner import score
from nemo_aligner.cli.main import main
sys.exit(max([main(words) for words in json.load(sys.stdin)]))
"""
TWO_TURNS = [user("a"), assistant("no"), user("why"), assistant("yes")]
HH = "\n\nHuman: why\n\nAssistant:"
ONLINE = ["--reward", f"{tiny.__file__}:count_letter", "model.grpo.length_params.max_length=4"]
UNCHANGED = {
    "sft": ("sft", "smollm2", [*tiny.chat_rows(3), {"messages": TWO_TURNS, "reasoning": None, "query": "a"}], []),
    "one-turn": ("sft", "qwen3", [{"messages": [user("a"), assistant("no") | {"reasoning_content": "so"}]}], []),
    "dpo": ("dpo", "qwen3", [{"prompt": TWO_TURNS[:3], "chosen": "yes", "rejected": "no"}], []),
    "rm": ("rm", "llama3_1", [{"prompt": TWO_TURNS[:3], "chosen": "yes", "rejected": "no"}], []),
    "grpo": ("grpo", "deepseek_r1_distill", [{"prompt": TWO_TURNS[:3], "wanted": "e"}], ONLINE),
    # A base that ships ChatML, whose tokens' rows a new run would train.
    "lora": ("sft", "base", tiny.chat_rows(4), ["model.peft.peft_scheme=lora"]),
    "lora-bf16": ("sft", "base", tiny.chat_rows(4), ["model.peft.peft_scheme=lora", "trainer.precision=bf16"]),
    "rank-alone": ("sft", "base", tiny.chat_rows(4), ["model.peft.lora_tuning.adapter_dim=4"]),
}
CHANGED = {
    "split": ("sft", "qwen3", [*tiny.chat_rows(1), {"messages": TWO_TURNS}], []),
    "opened": ("sft", "deepseek_r1_distill", tiny.chat_rows(2), []),
    "flag": ("sft", "smollm2", [{"messages": [TWO_TURNS[0], TWO_TURNS[1] | {"loss": False}, *TWO_TURNS[2:]]}], []),
    "typed": ("sft", "smollm2", [{"messages": [user("a<|im_end|>"), assistant("no")]}], []),
    "prefill": ("grpo", "smollm2", [{"prompt": TWO_TURNS[:2], "wanted": "e"}], ONLINE),
    "transcript": ("dpo", "smollm2", [{"chosen": f"{HH} yes", "rejected": f"{HH} no"}], []),
}


DEFAULTS = {
    "sft": [],
    "dpo": ["model.peft.peft_scheme=lora"],
    "ppo": [*ONLINE[:2], "model.ppo.length_params.max_length=4"],
    "grpo": ONLINE,
}


def run_release(root, commands):
    archive = subprocess.run(["git", "archive", RELEASE, "nemo_aligner"], cwd=runs.ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout lacks the commit {RELEASE}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(root, filter="data")
    process = runs.start_command("-c", SCRIPT, launcher=runs.python(), cwd=root, stdin=subprocess.PIPE)
    errors = process.communicate(json.dumps(commands))[1]
    assert process.returncode == 0, errors
    assert not list(root.glob("*/run.json"))


@pytest.fixture(scope="module")
def begun_with_defaults(tmp_path_factory, llama):
    """For each method: its command, which the release has run for one step of four, and a folder where it ran all."""
    root, cases, commands = tmp_path_factory.mktemp("defaults"), {}, []
    for name, more in DEFAULTS.items():
        file = tiny.write_rows(root / f"{name}.jsonl", runs.ROWS[name](70))
        words = [name, "--model", str(llama), "--train", str(file), "trainer.max_steps=4", *more]
        cases[name] = [*words, "--out", str(root / name)], root / name, root / f"{name}-whole"
        commands += [[*cases[name][0], STOP], [*words, "--out", str(cases[name][2])]]
    run_release(root, commands)
    return cases


@pytest.mark.parametrize("name", DEFAULTS)
def test_a_run_keeps_the_releases_defaults_and_ends_where_the_release_ends(begun_with_defaults, llama, name):
    command, out, whole = begun_with_defaults[name]
    assert not (out / "model").exists() and main([*command, STOP]) == 0 and main(command) == 0
    assert runs.series(out, "train/lr") == runs.series(whole, "train/lr")
    start, ours, theirs = (
        torch.cat([tensor.flatten() for _, tensor in sorted(runs.weights(each).items())])
        for each in (llama, out / "model", whole / "model")
    )
    assert (ours - theirs).norm() < 1e-3 * (theirs - start).norm()


def test_a_finished_folder_of_the_release_is_recognised(begun_with_defaults, teacher, tmp_path):
    command, _, whole = begun_with_defaults["sft"]
    folder = shutil.copytree(whole, tmp_path / "run")
    command, before = [*command[:-1], str(folder)], runs.snapshot(folder)
    assert main(command) == 0 and main([*command, "--model", str(teacher)]) == 2
    assert runs.snapshot(folder) == before
    assert main([*command, "trainer.max_steps=5"]) == 0
    assert runs.snapshot(folder / "earlier/step_00000004/model") == runs.snapshot(whole / "model")
    bare = shutil.copytree(whole, tmp_path / "bare", ignore=shutil.ignore_patterns("checkpoints"))
    before = runs.snapshot(bare)
    assert main([*command[:-1], str(bare)]) == 2 and runs.snapshot(bare) == before


@pytest.fixture(scope="module")
def begun(tmp_path_factory):
    """For each case: its command, which the release has run for one step, and a folder where it ran both."""
    root, cases, commands = tmp_path_factory.mktemp("released"), {}, []
    tiny.make_model(root / "base", tokenizer=tiny.make_tokenizer(eos="<|endoftext|>"), num_hidden_layers=1)
    for name, (algorithm, template, rows, more) in (UNCHANGED | CHANGED).items():
        if not (model := root / template).exists():
            tiny.make_model(model, tokenizer=stock_templates.tokenizer_for(template), num_hidden_layers=1)
        file = tiny.write_rows(root / f"{name}.jsonl", rows)
        words = [algorithm, "--model", str(model), "--train", str(file), *KEYS, *more]
        cases[name] = [*words, "--out", str(root / name)], root / name, root / f"{name}-whole"
        commands += [[*cases[name][0], STOP], [*words, "--out", str(cases[name][2])]]
    run_release(root, commands)
    return cases


@pytest.mark.parametrize("name", UNCHANGED)
def test_a_run_whose_rows_are_unchanged_ends_where_the_release_ends(begun, name):
    command, out, whole = begun[name]
    assert not (out / "model").exists() and main(command) == 0
    torch.testing.assert_close(runs.weights(out / "model"), runs.weights(whole / "model"), rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", CHANGED)
def test_a_run_whose_rows_have_changed_says_so_and_its_weights_can_be_exported(begun, name, capsys, tmp_path):
    command, out, whole = begun[name]
    assert main(command) == 2
    message = capsys.readouterr().err
    assert f"{name}.jsonl, line {1 + (name == 'split')}" in message and "trainer.max_steps=1," in message
    if name == "transcript":
        copy = shutil.copytree(out, tmp_path / "copy")
        assert "raw_transcripts=true" in message
        assert main([*command[:-1], str(copy), "model.data.raw_transcripts=true"]) == 0
        torch.testing.assert_close(runs.weights(copy / "model"), runs.weights(whole / "model"), rtol=0, atol=1e-6)
    assert main([*command, "trainer.max_steps=1"]) == 0 and (out / "model/model.safetensors").exists()
    assert main(command) == 2


@pytest.mark.parametrize("name", ["sft", "dpo", "rm", "lora"])
def test_the_releases_checkpoints_and_adapters_are_models(begun, name, tmp_path):
    whole, rows = begun[name][2], UNCHANGED["rm"][2]
    stopped = shutil.copytree(whole / "checkpoints", tmp_path / "stopped/checkpoints")
    parts = [*whole.glob("adapter"), whole / "checkpoints/step_00000002", stopped / "step_00000002"]
    for number, part in enumerate(parts):
        assert main(["convert", str(part), str(tmp_path / str(number))]) == 0
        ours, theirs = runs.weights(tmp_path / str(number)), runs.weights(whole / "model")
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-6)
        assert name != "rm" or score(part, rows) == score(whole / "model", rows)
