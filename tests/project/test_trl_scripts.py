"""Scripts as TRL's users write them: ported by the manual's table, in a notebook, and on several ranks."""

import json

import peft
import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

from nemo_aligner import InputError, SFTTrainer
from nemo_aligner.parallel.launch.job import launch
from tests.helpers import forked, jobs, manual, runs, stand_ins, stock_templates, tiny

OWN_CODE = '''
import os

from nemo_aligner import GRPOTrainer

LETTER = "a"

def letters(completions, **columns):
    return [sum(turn["content"].count(LETTER) for turn in each) for each in completions]

def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b

class Game:
    def reset(self, **row):
        self.points = 1

    def get_reward(self):
        return self.points

class Steps(list):
    def on_step(self, step, metrics):
        self.append(step)
        return step == 2

def play(out, devices):
    keys = {"trainer.max_steps": 3, "model.optim.name": "sgd", "model.optim.lr": 0.05}
    keys |= {"model.grpo.num_rollout_samples": 2, "model.grpo.length_params.max_length": 8}
    rows, steps = [{"prompt": [{"role": "user", "content": word}]} for word in ("cat", "dog")], Steps()
    own = {"loss": lambda tokens: -tokens.advantages * tokens.logprobs, "tools": [add], "environment_factory": Game}
    GRPOTrainer("AGENT", rows, reward=letters, callbacks=[steps], out=out, devices=devices, overrides=keys, **own).fit()
    assert steps == [1, 2]

play("one", 1)
play("two", 2)
'''

UNDER_TORCHRUN = """
import os, sys, torch
from transformers import AutoModelForCausalLM
from nemo_aligner import SFTTrainer
from tests.helpers import tiny

class Stop:
    def on_step(self, step, metrics):
        return step == 2 and os.environ["RANK"] == "1"

model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
for name in ("first", "second"):  # the second saves the model while the ranks are already connected
    model.model.norm.weight.data *= 2
    os.environ["XDG_CACHE_HOME"] = f"{sys.argv[2]}/cache-{os.environ['RANK']}"  # as on two nodes
    keys = {"trainer.max_steps": 5}
    result = SFTTrainer(model, tiny.chat_rows(8), out=f"{sys.argv[2]}/{name}", callbacks=[Stop()], overrides=keys).fit()
    assert (result.step, result.ended_by) == (2, "Stop.on_step")
    exported = AutoModelForCausalLM.from_pretrained(result.model)
    torch.testing.assert_close(model.state_dict(), exported.state_dict(), rtol=0, atol=0)
"""


def python_blocks(page):
    return [block.text for block in manual.blocks(runs.ROOT / page) if block.language == "python"]


@pytest.mark.slow
@pytest.mark.parametrize("with_lora", [False, True])
def test_sft_ported_by_the_table_trains_what_trl_trains(llama, tmp_path, with_lora):
    import trl

    def load():
        model = AutoModelForCausalLM.from_pretrained(llama)
        torch.manual_seed(0)
        config = peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", task_type="CAUSAL_LM")
        return peft.get_peft_model(model, config) if with_lora else model

    rows = Dataset.from_list([{"body": " ".join(tiny.WORDS[n : 2 * n + 3])} for n in range(8)])
    tokenizer = AutoTokenizer.from_pretrained(llama)
    config = trl.SFTConfig(
        tmp_path / "trl",
        **{"num_train_epochs": 5, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2},
        **{"learning_rate": 1e-3, "lr_scheduler_type": "cosine", "warmup_steps": 0.3, "adam_epsilon": 1e-4},
        **{"dataset_text_field": "body", "max_length": 6, "logging_steps": 1, "bf16": False, "use_cpu": True},
    )
    theirs = trl.SFTTrainer(load(), config, train_dataset=rows, processing_class=tokenizer)
    theirs.train()

    keys = {"trainer.max_epochs": 5, "model.global_batch_size": 8, "model.data.columns": {"text": "body"}}
    keys |= {"model.optim": {"lr": 1e-3, "eps": 1e-4, "weight_decay": 0, "betas": [0.9, 0.999]}}
    keys |= {"model.optim.sched": {"name": "cosine", "warmup_ratio": 0.3}}
    keys |= {"model.encoder_seq_length": 6, "model.data.overlong": "truncate"}
    result = SFTTrainer(model := load(), rows, tokenizer=tokenizer, out=tmp_path / "ours", overrides=keys).fit()
    losses = [line["loss"] for line in theirs.state.log_history if "loss" in line]
    assert runs.series(result.out, "train/loss") == pytest.approx(losses, rel=1e-4) and losses[-1] < losses[0] - 0.05
    torch.testing.assert_close(model.state_dict(), theirs.model.state_dict(), **runs.TOLERANCE)


@pytest.mark.slow
def test_a_notebooks_cells_run_on_two_ranks(tmp_path, monkeypatch):
    import nbclient
    import nbformat

    stand_ins.make_inputs(tmp_path)
    tiny.make_model(tmp_path / "AGENT", tokenizer=stock_templates.tokenizer_for("qwen3"), max_position_embeddings=2048)
    ported = python_blocks("docs/start/from-trl.md")
    blocks = [*ported, *python_blocks("docs/methods/custom.md")[:1]]
    cells = [*ported, *(block.replace('out="', 'devices=2, out="ranks/') for block in blocks), OWN_CODE]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    monkeypatch.setenv("PYTHONPATH", runs.python_path())
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))
    monkeypatch.delenv("PYTEST_CURRENT_TEST")  # with it, the kernel does not show other processes' output
    monkeypatch.chdir(tmp_path)
    nbclient.NotebookClient(notebook, timeout=600, startup_timeout=300).execute()

    assert "sft 3/3" in json.dumps(notebook.cells[len(ported)].outputs)
    for name, metric in (("sft", "train/loss"), ("grpo", "rollout/rewards")):
        expected = pytest.approx(runs.series(tmp_path / name, metric), rel=1e-3)
        assert runs.series(tmp_path / "ranks" / name, metric) == expected
    assert (tmp_path / "ranks/runs/median/model").exists() and (tmp_path / "my-adapter/adapter_config.json").exists()
    runs.assert_same_run(tmp_path / "two", tmp_path / "one")


@pytest.mark.parametrize(
    ("script", "printed"),
    [
        ("print('started')\ndef work(world): return N\nN = 1\nprint(launch(work, 2))", "started 1"),
        ("if __name__ == '__main__':\n    def work(world): return N\n    N = 2\n    print(launch(work, 2))", "2"),
        (
            "import threading\nLOCK = threading.Lock()\ndef work(world): return LOCK.locked()\n"
            "if __name__ == '__main__':\n    print(launch(work, 2))",
            "False",
        ),
    ],
    ids=["no guard", "defined under the guard", "a global that each rank makes"],
)
def test_a_scripts_functions_reach_its_ranks(tmp_path, script, printed):
    (path := tmp_path / "script.py").write_text(f"from nemo_aligner.parallel.launch.job import launch\n{script}\n")
    output, errors = forked.Command(script=path).communicate(120)
    assert output.split() == printed.split(), errors


def test_a_global_that_cannot_be_copied_is_named():
    numbers = (n for n in range(3))
    with pytest.raises(InputError, match=r"cannot pickle 'generator'.*inside the function"):
        launch(lambda world: next(numbers), 2)


@pytest.mark.slow
def test_under_torchrun_any_rank_ends_the_run_and_every_model_is_updated(llama, tmp_path):
    (script := tmp_path / "script.py").write_text(UNDER_TORCHRUN)
    with jobs.Job(tmp_path, *jobs.local_torchrun(), *runs.python(script, llama, tmp_path)) as job:
        assert job.end(600) == 0, job.output
    assert len(list(tmp_path.glob("cache-1/nemo_aligner/models/*/*/model.safetensors"))) == 2
