"""The benchmarks run, and count the work and the memory rightly. Nothing is timed."""

import re
import subprocess
import sys
import tomllib

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from benchmarks import rank_memory
from benchmarks.large_job import play
from benchmarks.speed import synthetic, tables
from benchmarks.speed.job import Failed, Job, Result
from benchmarks.speed.races import Race
from benchmarks.speed.work import Work
from tests.helpers import runs


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    synthetic.write(path := tmp_path_factory.mktemp("random"), "tiny")
    return str(path)


def test_needed_flops_are_those_that_pytorch_counts_less_the_masked_half_of_attention(folder):
    work, length = Work(Job("sft", folder, folder, rows=1, steps=1)), 50
    work.steps = [[([3], list(range(10, 10 + length)))]]
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    with FlopCounterMode(display=False) as counter:
        model(torch.arange(length)[None]).logits.sum().backward()
    masked = 3 * 4 * 64 * 2 * (length * (length - 1) // 2)
    assert work.flops() == pytest.approx(counter.get_total_flops() - masked, rel=1e-4)


def test_a_shared_prompt_counts_once(folder):
    work = Work(Job("sft", folder, folder, rows=1, steps=1))

    def flops(*exchanges):
        work.steps = [exchanges]
        return work.flops()

    first, second = [1] * 90, [2] * 90
    assert flops((first, [5, 6]), (first, [7, 8])) < 0.55 * flops((first, [5, 6]), (second, [7, 8]))


def test_long_prompts_have_their_length(folder):
    work = Work(Job("grpo", folder, folder, rows=3, new_tokens=4, prompt_tokens=512))
    assert all(508 <= len(work.ids(row)) <= 512 for row in work.rows)


@pytest.mark.parametrize("fits", [1, 0])
def test_a_peers_setting_that_fails_costs_only_its_row(monkeypatch, capsys, fits):
    def measure(job):
        if job.settings.get("size", 0) > fits:
            raise Failed("out of memory")
        return Result(1 if job.side == "ours" else 2 if job.onednn else 3, 10, 1, 1)

    monkeypatch.setattr(tables, "onednn_is_faster", lambda: True)
    monkeypatch.setattr(tables, "measure", measure)
    monkeypatch.setattr(tables.machine, "matmul_rate", lambda bf16: 1)
    tables.race(Race("SFT", Job("sft", "", ""), {"small": {"size": 1}, "large": {"size": 2}}), rounds=2)
    printed = capsys.readouterr()
    assert "| nemo_aligner | 10 |" in printed.out and "| large | failed |" in printed.out
    assert ("3.00x the speed" in printed.out) == bool(fits) and "out of memory" in printed.err
    assert ("2.00x the speed and 1.00x the memory of small, with oneDNN" in printed.out) == bool(fits)


def test_make_gpu_goes_on_past_a_failure_and_names_it(tmp_path):
    python = tmp_path / "python"
    python.write_text('#!/bin/sh\ncase "$*" in *"-k not"* | *"--only dpo"*) exit 1;; esac\n')
    python.chmod(0o755)
    command = ["make", "--file", runs.ROOT / "Makefile", "gpu", f"PYTHON={python}"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode and "The part head took" in done.stdout and "failed: kernels dpo\n" in done.stdout


def test_every_dependency_is_on_the_gpu_machine_or_among_its_wheels():
    there = "fsspec huggingface_hub jinja2 mpmath numpy protobuf pyarrow pyyaml rich safetensors sympy tensorboard"
    carried = re.findall(r"^[\w-]+", (runs.ROOT / "benchmarks/gpu-requirements.txt").read_text(), re.MULTILINE)
    needed = tomllib.loads((runs.ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert {each.partition(">")[0] for each in needed} <= {"torch", "transformers", *there.split(), *carried}


@pytest.mark.slow
def test_the_command_prints_a_table_for_both_sides():
    command = [sys.executable, "-m", "benchmarks.speed", "--random", "tiny", "--only", "long", "ppo"]
    printed = subprocess.run(command, cwd=runs.ROOT, capture_output=True, text=True, check=True).stdout
    assert "| nemo_aligner |" in printed and "| TRL, micro-batch 1, continuous batching |" in printed
    assert "x the speed" in printed and "PPO is left out" in printed and "| failed |" not in printed


@pytest.mark.slow
def test_four_sharded_ranks_each_hold_at_most_30_percent_of_the_state():
    alone, sharded = rank_memory.compare(256, 8, 8, shard_weights=True)
    assert alone.state > 16 * 6.8e6 and sharded.state < 0.3 * alone.state  # 16 bytes for each of 6.9M parameters


@pytest.mark.slow
def test_four_context_ranks_each_hold_at_most_35_percent_of_the_activations():
    alone, split = rank_memory.compare(64, 4, 4096, context_parallel_size=4)
    assert 0.2 * alone.added < split.added < 0.35 * alone.added


@pytest.mark.slow
def test_a_rank_of_512_hears_little_more_than_a_rank_of_64(llama):
    small, large = (play.measure(play.Job("grpo", ranks, 256, 2048), str(llama)).received for ranks in (64, 512))
    assert 256 * 2048 * 8 < small < large < 1.2 * small  # a replica's ids and log-probs, and little else
