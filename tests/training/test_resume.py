"""Runs that are killed, fail or change, and go on."""

import itertools
import json
import os
import pickle
import random
import re
import resource
import shutil
import signal
import threading
import time
from functools import partial
from multiprocessing.context import ForkServerProcess
from pathlib import Path

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from nemo_aligner import AlignerError, InputError
from nemo_aligner.algorithms.offline.sft import SFT
from nemo_aligner.cli.main import main
from nemo_aligner.data.encode.encoder import Encoder
from nemo_aligner.disk import checksums
from nemo_aligner.runs import checkpoints
from tests.helpers import forked, jobs, runs, tiny

# Kills the whole job with SIGKILL, at the moment that KILL_AT names. Otherwise it is the command line.
KILLABLE = """
import os, signal, sys
from nemo_aligner.cli.main import main
from nemo_aligner.runs import checkpoints
from nemo_aligner.training import loop

def die_if(moment, is_first):
    if os.environ["KILL_AT"] == moment and is_first:
        os.killpg(0, signal.SIGKILL)

def step(self, *args, real=loop.Loop._step, **options):
    self.checkpoints.wait()
    die_if(f"step {self.state.step + 1}", self.ranks.is_first)
    return real(self, *args, **options)

def save(folder, pieces, ranks, real=checkpoints.save_pieces):
    files = real(folder, pieces, ranks)
    die_if(f"save {folder.name[-1]}", ranks.is_first)
    return files

loop.Loop._step, checkpoints.save_pieces = step, save
if __name__ == "__main__":
    sys.exit(main())
"""


def arguments(algorithm, model, folder, out, *extra):
    """Six steps over two epochs, with a checkpoint every second step."""
    train = tiny.write_rows(folder / "train.jsonl", runs.ROWS[algorithm](20))
    val = tiny.write_rows(folder / "val.jsonl", runs.ROWS[algorithm](4, seed=1))
    words = [algorithm, "--model", model, "--train", train, "--val", val, "--out", folder / out, "trainer.max_steps=6"]
    words += [f"trainer.{algorithm}.val_check_interval=2", "model.global_batch_size=8", "model.optim.lr=1e-3"]
    if algorithm == "ppo":
        words += [
            "--reward",
            f"{tiny.__file__}:count_letter",
            "trainer.ppo.critic_warmup_steps=1",
            "critic.optim.lr=1e-3",
        ]
        words += [f"{key}={value}" for key, value in runs.PPO.items()]
    return [*map(str, words), *extra]


def run_until_killed(words, folder, moment):
    (script := folder / "killable.py").write_text(KILLABLE)
    process = forked.Command(*words, script=script, environment={"KILL_AT": moment})
    _, errors = process.communicate(timeout=240)
    assert process.returncode == -signal.SIGKILL, errors


@pytest.mark.parametrize(
    ("algorithm", "moment", "extra"),
    [
        ("sft", "save 4", ["trainer.precision=bf16", "model.hidden_dropout=0.1"]),
        ("rm", "step 6", []),
        pytest.param("ppo", "step 4", ["trainer.ppo.val_check_interval=3"], marks=pytest.mark.slow),
        ("ppo", "step 4", ["--devices=4", "model.pipeline_model_parallel_size=2", "trainer.ppo.trt_llm.reshard=true"]),
    ],
    ids=["sft-bf16-during-a-save", "rm", "ppo-3-and-3", "ppo-pp2-dp2"],
)
def test_a_killed_run_ends_bit_identical(llama, tmp_path, algorithm, moment, extra):
    assert main(arguments(algorithm, llama, tmp_path, "whole", *extra)) == 0
    words = arguments(algorithm, llama, tmp_path, "killed", *extra)
    run_until_killed(words, tmp_path, moment)
    assert not (tmp_path / "killed" / "model").exists()
    before = runs.series(tmp_path / "killed", "train/step_time")
    assert main(words) == 0
    assert runs.series(tmp_path / "killed", "train/step_time")[:2] == before[:2]  # resumed, not started over
    runs.assert_same_run(tmp_path / "killed", tmp_path / "whole", exact=True)
    assert not list((tmp_path / "killed").rglob(".unfinished*"))


@pytest.mark.parametrize("algorithm", ["sft", "rm", "ppo"])
def test_a_run_resumes_on_other_layouts(llama, tmp_path, algorithm):
    """Under AdamW, so that its moments must survive too. The large epsilon keeps it from amplifying rounding."""
    keys = {"trainer.max_steps": 6, "model.optim.eps": 1e-2, "model.optim.lr": 1e-3}
    keys |= {"critic.optim.eps": 1e-2, "critic.optim.lr": 1e-3} if algorithm == "ppo" else {}
    whole = runs.train(algorithm, llama, tmp_path / "whole", keys)
    one_step = {"exp_manager.max_time_per_run": "00:00:00:00"}
    sharded = runs.layout(cp=2, shard_weights=True), runs.layout(dp=3, shard_weights=True)
    for step, sizes in enumerate([runs.layout(2, 2, 2), *sharded, runs.layout(pp=3), runs.layout(dp=2)], 1):
        assert runs.train(algorithm, llama, tmp_path / "moved", keys, one_step, sizes).step == step
    runs.assert_same_run(runs.train(algorithm, llama, tmp_path / "moved", keys).out, whole.out)


def test_raising_max_steps_continues_a_finished_run(llama, tmp_path, warnings_):
    constant = {"~model.optim.sched": None}
    whole = runs.train("sft", llama, tmp_path / "whole", constant, {"trainer.max_steps": 5})
    for steps in (3, 3, 5):
        result = runs.train("sft", llama, tmp_path / "parts", constant, {"trainer.max_steps": steps})
    runs.assert_same_run(result.out, whole.out, exact=True)
    assert [message.rpartition("changed: ")[2] for message in warnings_] == ["trainer.max_steps: 3 -> 5"]


@pytest.fixture
def finished(llama, tmp_path):
    return runs.train("sft", llama, tmp_path / "run", {"trainer.sft.save_interval": 1}).out


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_what_cannot_resume_is_refused_and_nothing_is_lost(llama, gpt2, teacher, finished):
    before = files(finished)
    attempts = {
        "training data has changed": ("sft", llama, {}, tiny.chat_rows(20, seed=5)),
        "run of sft, not rm": ("rm", llama, {}, None),
        "another model": ("sft", teacher, {}, None),
        "tokenizer has changed": ("sft", gpt2, {}, None),
        "resume_if_exists is false": ("sft", llama, {"exp_manager.resume_if_exists": False}, None),
        "branch off": (
            "sft",
            llama,
            {"exp_manager.resume_from_checkpoint": finished / "checkpoints/step_00000001"},
            None,
        ),
    }
    for message, (algorithm, model, keys, rows) in attempts.items():
        with pytest.raises(InputError, match=message):
            runs.train(algorithm, model, finished, keys, rows=rows)
    assert files(finished) == before


def test_branching_off_an_earlier_checkpoint(llama, finished, tmp_path):
    branch = runs.train(
        "sft",
        llama,
        tmp_path / "branch",
        {"exp_manager.resume_from_checkpoint": finished / "checkpoints/step_00000001"},
    )
    assert runs.series(branch.out, "step") == [2, 3]
    torch.testing.assert_close(runs.weights(branch.model), runs.weights(finished / "model"), rtol=0, atol=0)


def test_a_checkpoint_is_in_pytorchs_format(finished, tmp_path):
    dcp_to_torch_save(finished / "checkpoints/step_00000003", tmp_path / "plain.pt")
    tensors = torch.load(tmp_path / "plain.pt")
    assert tensors["model.layers.1.k.weight"].equal(
        runs.weights(finished / "model")["model.layers.1.self_attn.k_proj.weight"]
    )
    assert tensors["model.layers.1.k.weight.exp_avg_sq"].min() > 0


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_checkpoint_cannot_run_code(llama, finished, tmp_path):
    checkpoint = finished / "checkpoints/step_00000003"
    (checkpoint / ".metadata").write_bytes(pickle.dumps(Payload(tmp_path / "ran")))
    (checkpoint / "checksums.json").unlink()
    checksums.write(checkpoint, [])
    with pytest.raises(InputError, match=r"step_00000003 is damaged.*Path\.touch"):
        runs.train("sft", llama, tmp_path / "branch", {"exp_manager.resume_from_checkpoint": checkpoint})
    assert not (tmp_path / "ran").exists()


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def cut_off(path):
    os.truncate(path, path.stat().st_size - 1)


def test_a_damaged_checkpoint_is_named_and_kept_and_the_one_before_it_is_used(llama, finished, tmp_path, warnings_):
    names = ("__0_0.distcp", ".metadata", "state.json", "checksums.json")
    for number, (name, damage) in enumerate(itertools.product(names, (flip_a_bit, cut_off, Path.unlink))):
        run = Path(shutil.copytree(finished, tmp_path / str(number)))
        damage(run / "checkpoints/step_00000003" / name)
        damaged = sorted(files(run / "checkpoints/step_00000003").values())
        warnings_.clear()
        runs.train("sft", llama, run, {"trainer.sft.save_interval": 1})
        (message,) = [each for each in warnings_ if "step_00000003 is damaged" in each]
        assert "goes back to step_00000002" in message and (name in message or name == "checksums.json")
        assert sorted(files(run / "checkpoints/damaged-step_00000003").values()) == damaged
        assert runs.series(run, "train/step_time")[:2] == runs.series(finished, "train/step_time")[:2]
        runs.assert_same_run(run, finished, exact=True)


def test_a_run_does_not_start_over_when_every_checkpoint_is_damaged(llama, finished):
    for path in finished.glob("checkpoints/*/*.distcp"):
        flip_a_bit(path)
    before = files(finished)
    with pytest.raises(InputError, match=r"3 is damaged.*2 is damaged.*1 is damaged.*no earlier one"):
        runs.train("sft", llama, finished)
    assert files(finished) == before


@pytest.mark.slow
def test_damage_that_one_rank_finds_sends_all_back(llama, tmp_path):
    keys = {"trainer.sft.save_interval": 1, **runs.layout(dp=2)}
    whole = runs.train("sft", llama, tmp_path / "whole", keys).out
    for rank in (0, 1):
        run = Path(shutil.copytree(whole, tmp_path / str(rank)))
        flip_a_bit(run / f"checkpoints/step_00000003/__{rank}_0.distcp")
        runs.assert_same_run(runs.train("sft", llama, run, keys).out, whole, exact=True)
        assert (run / "checkpoints/damaged-step_00000003").exists()


def test_a_resume_says_which_files_and_settings_have_changed(llama, tmp_path, warnings_):
    parts = [tiny.write_rows(tmp_path / f"{name}.jsonl", tiny.chat_rows(9, seed=n)) for n, name in enumerate("abv")]
    data = {"rows": [0.5, parts[0], 0.5, parts[1]], "val": parts[2]}
    runs.train("sft", llama, tmp_path / "run", **data)
    tiny.write_rows(parts[2], tiny.chat_rows(5))
    runs.train("sft", llama, tmp_path / "run", {"trainer.max_steps": 4}, **data)
    assert re.search(r"validation data has changed.*v\.jsonl: 9 rows.* -> 5 rows", warnings_[-1])
    tiny.write_rows(parts[1], tiny.chat_rows(7))
    with pytest.raises(InputError, match=r"b\.jsonl: 9 rows.* -> 7 rows.*\n  model.seed: 1234 -> 5\n") as refusal:
        runs.train("sft", llama, tmp_path / "run", {"model.seed": 5}, **data)
    assert "a.jsonl" not in str(refusal.value)


@pytest.mark.parametrize("in_background", [True, False])
def test_training_goes_on_during_a_write_and_does_not_change_it(llama, finished, tmp_path, monkeypatch, in_background):
    save, steps_logged, run = checkpoints.save_pieces, [], tmp_path / "slow"

    def slow_save(folder, pieces, ranks):
        if in_background and not steps_logged:
            runs.wait_until(lambda: len((run / "metrics.jsonl").read_text().splitlines()) == 2)
        steps_logged.append(len((run / "metrics.jsonl").read_text().splitlines()))
        return save(folder, pieces, ranks)

    monkeypatch.setattr(checkpoints, "save_pieces", slow_save)
    keys = {"trainer.sft.save_interval": 1, "exp_manager.checkpoint_callback_params.async_save": in_background}
    runs.train("sft", llama, run, keys)
    assert (
        steps_logged[0] == 1 + in_background
        and runs.read_json(run / "checkpoints/step_00000001/state.json")["step"] == 1
    )
    for step in (2, 3):
        shutil.rmtree(run / f"checkpoints/step_0000000{step}")
    runs.assert_same_run(runs.train("sft", llama, run, keys).out, finished, exact=True)


def test_an_error_lets_the_write_in_flight_finish(llama, tmp_path, monkeypatch):
    save, step, failed = checkpoints.save_pieces, SFT.step, threading.Event()

    def failing_step(self, batch):
        if batch.number == 2:
            threading.Timer(0.2, failed.set).start()
            raise ValueError("out of luck")
        return step(self, batch)

    monkeypatch.setattr(checkpoints, "save_pieces", lambda *arguments: failed.wait() and save(*arguments))
    monkeypatch.setattr(SFT, "step", failing_step)
    with pytest.raises(ValueError, match="out of luck"):
        runs.train("sft", llama, tmp_path, {"trainer.sft.save_interval": 1})
    assert jobs.saved_steps(tmp_path) == [1]


@pytest.mark.slow
def test_twenty_kills_at_random_moments_lose_no_checkpoint_and_change_no_weight(llama, tmp_path, monkeypatch):
    keys = {"trainer.max_steps": 120, "trainer.sft.save_interval": 1, **runs.layout(dp=2)}
    keys["exp_manager.checkpoint_callback_params.save_top_k"] = 0  # the most pruning
    whole, run = runs.train("sft", llama, tmp_path / "whole", keys).out, tmp_path / "run"
    rng, newest, during_saves = random.Random(0), 0, 0

    def kill(event, step, delay, victims):
        names = {"write": "checkpoints/*step_*", "publish": "checkpoints/step_*"}
        runs.wait_until(lambda: len(ranks) == 2)
        runs.wait_until(lambda: event == "start" or any(int(path.name[-8:]) >= step for path in run.glob(names[event])))
        time.sleep(delay)
        for rank in victims:
            ranks[rank].kill()

    ranks, start = [], ForkServerProcess.start
    monkeypatch.setattr(ForkServerProcess, "start", lambda process: start(process) or ranks.append(process))
    for _ in range(20):
        ranks.clear()
        event, step = rng.choice(["start", "write", "write", "write", "publish", "publish"]), newest + rng.randint(2, 3)
        killer = threading.Thread(target=kill, args=(event, step, rng.uniform(0, 0.04), rng.choice([[0], [1], [0, 1]])))
        killer.start()
        with pytest.raises(AlignerError, match=r"^rank [01] was killed by SIGKILL$"):
            runs.train("sft", llama, run, keys)
        killer.join()
        during_saves += any(run.glob("checkpoints/.unfinished-*"))
        before, newest = newest, max(jobs.saved_steps(run), default=0)
        assert newest >= (step if event == "publish" else before)
        for checkpoint in run.glob("checkpoints/step_*"):
            dcp_to_torch_save(checkpoint, tmp_path / "plain.pt")
    assert during_saves >= 3
    runs.assert_same_run(runs.train("sft", llama, run, keys).out, whole, exact=True)
    assert sorted(path.name for path in run.glob("checkpoints/*")) == ["step_00000119", "step_00000120"]


@pytest.mark.parametrize(
    "extra", [[], ["--devices=2"], ["trainer.sft.save_interval=0"]], ids=["alone", "dp2", "export"]
)
def test_a_full_disk_gets_one_message_and_leaves_the_run_whole(llama, tmp_path, extra):
    words = arguments("sft", llama, tmp_path, "run", "exp_manager.create_tensorboard_logger=false")
    assert main([*words, "trainer.max_steps=2"]) == 0
    before = files(tmp_path / "run/checkpoints") | files(tmp_path / "run/model")
    process = forked.Command(*words, *extra, before=partial(resource.setrlimit, resource.RLIMIT_FSIZE, (100_000,) * 2))
    _, errors = process.communicate(timeout=120)
    assert process.returncode == 1 and errors.count("error: cannot write") == 1 and "Traceback" not in errors
    assert files(tmp_path / "run/checkpoints") | files(tmp_path / "run/model") == before
    assert main(words) == 0


@pytest.mark.parametrize(
    ("victim", "cause"), [("raise", "ValueError: out of luck"), ("kill", "rank 1 was killed by SIGKILL")]
)
def test_one_failing_rank_ends_the_job_and_shows_why(llama, tmp_path, victim, cause):
    action = "raise ValueError('out of luck')" if victim == "raise" else "os.kill(os.getpid(), 9)"
    (script := tmp_path / "faulty.py").write_text(
        "import os, sys\nfrom nemo_aligner.cli.main import main\nfrom nemo_aligner.algorithms.offline.sft import SFT\n"
        f"step = SFT.step\ndef faulty(self, batch):\n    if self.world.group.rank == 1:\n        {action}\n"
        "    return step(self, batch)\nSFT.step = faulty\nif __name__ == '__main__':\n    sys.exit(main())\n"
    )
    process = forked.Command(*arguments("sft", llama, tmp_path, "run", "--devices=2"), script=script)
    _, errors = process.communicate(timeout=60)
    assert process.returncode == 1 and cause in errors and "Connection" not in errors
    runs.wait_until(lambda: not runs.session_members(process), 10)


def test_ranks_end_with_their_parent_and_a_live_run_keeps_its_folder(llama, tmp_path, capsys):
    words = arguments("sft", llama, tmp_path, "run", "trainer.max_steps=100000")
    process = forked.Command(*words, "--devices=2")
    try:
        runs.wait_until((tmp_path / "run/checkpoints").exists)
        assert main(words) == 2 and "another job is writing" in capsys.readouterr().err
    finally:
        process.kill()
        process.wait()
    runs.wait_until(lambda: not runs.session_members(process), 10)


def test_a_resume_refuses_changes_in_the_models_own_files(llama, tmp_path):
    model, out = shutil.copytree(llama, tmp_path / "model"), tmp_path / "run"
    runs.train("sft", model, out, {"trainer.max_steps": 1})
    config = runs.read_json(model / "config.json")
    config["rope_parameters"]["rope_theta"] = 5.0
    (model / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=r"another model \(rope: .*10000.* -> .*5\.0"):
        runs.train("sft", model, out)
    tiny.make_tokenizer(template=f"Hi {tiny.CHATML}").save_pretrained(model)
    with pytest.raises(InputError, match="the chat template has changed"):
        runs.train("sft", model, out)
    tiny.make_tokenizer(special=("<|im_end|>", "<|im_start|>")).save_pretrained(model)
    with pytest.raises(InputError, match="the tokenizer has changed"):
        runs.train("sft", model, out)


def test_a_signal_ends_tokenising(llama, tmp_path, monkeypatch):
    encoded, supervised = [], Encoder.supervised

    def signalling(*arguments):
        encoded.append(signal.raise_signal(signal.SIGUSR1))
        return supervised(*arguments)

    runs.train("sft", llama, tmp_path / "run", {"trainer.max_steps": 1})
    monkeypatch.setattr(Encoder, "supervised", signalling)
    monkeypatch.setattr("nemo_aligner.data.heartbeat._SECONDS", 0)
    result = runs.train("sft", llama, tmp_path / "run")
    assert (result.stopped, result.step, result.model) == ("SIGUSR1", 1, None) and len(encoded) < 20
