"""Sweeps that train: their folders, resuming, failures, signals, ranks and report."""

import json
import os
import re
import shutil
import signal
from pathlib import Path

import pytest
import yaml

from nemo_aligner.cli.main import main
from nemo_aligner.models.source import ModelSource
from nemo_aligner.training import loop
from tests.cli.test_cli import torchrun
from tests.helpers import forked, runs, tiny
from tests.helpers.pages import Page

RATES = "model.optim.lr=0.01,0.1"


@pytest.fixture(scope="module")
def words(llama, tmp_path_factory):
    rows = tiny.write_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", tiny.chat_rows(4))
    keys = "model.optim.name=sgd trainer.max_steps=2 trainer.sft.val_check_interval=1 trainer.precision=32"
    keys += " exp_manager.create_tensorboard_logger=false"
    return ["sft", "--model", str(llama), "--train", str(rows), "--val", str(rows), *keys.split()]


@pytest.fixture
def sweep(words, tmp_path, capsys):
    """Gives the status, the result lines and standard error."""

    def run(*typed):
        status = main([*words, "--out", str(tmp_path / "sweep"), "-m", *typed])
        printed = capsys.readouterr()
        return status, [json.loads(x) if x[:1] == "{" else x for x in printed.out.splitlines()], printed.err

    return run


def folders(lines):
    return [Path(line["out"]) for line in lines]


def planned(lines):
    return [Path(line.partition(": ")[2]).name for line in lines if line.startswith("job ")]


def statuses(errors):
    return re.findall(r"^\S+_\w{8} .*(finished|failed|stopped|waiting)", errors, re.MULTILINE)


def test_each_job_is_the_run_that_its_command_makes_and_is_trained_once(sweep, words, tmp_path, monkeypatch):
    status, lines, errors = sweep(RATES)
    jobs = folders(lines)
    assert status == 0 and {*jobs, tmp_path / "sweep/report.html"} == set((tmp_path / "sweep").iterdir())
    assert [job.name[:-9] for job in jobs] == ["lr-0.01", "lr-0.1"]

    page, losses = Page(tmp_path / "sweep/report.html"), [runs.series(job, "val/loss") for job in jobs]
    table = dict(zip(page.texts(".//*[@id='figures']//thead//th"), zip(*rows_of(page), strict=True), strict=True))
    best = [f"{'* ' * (min(each) == min(map(min, losses)))}{min(each):.4g}" for each in losses]
    assert (table["lr"], list(table["Best val/loss"])) == (("0.01", "0.1"), best)
    assert [x.startswith(f"{each[-1]:.4g}") for x, each in zip(table["Validation loss"], losses, strict=True)] == [1, 1]
    assert list(page.series("loss")) == [f"{job.name} {split}" for job in jobs for split in ("train", "val")]
    assert re.search(rf"^{jobs[1].name} +0.1 +finished +{losses[1][-1]:.4g} .* {re.escape(best[1])} ", errors, re.M)

    before = [runs.snapshot(job) for job in jobs]
    with monkeypatch.context() as patch:
        patch.delattr(ModelSource, "load")
        assert sweep(RATES)[:2] == (0, lines)
    assert [runs.snapshot(job) for job in jobs] == before

    assert main([*words, "--out", str(tmp_path / "alone"), "model.optim.lr=0.1"]) == 0
    runs.assert_same_run(jobs[1], tmp_path / "alone", exact=True)


def rows_of(page):
    rows = page.root.iterfind(".//*[@id='figures']//tbody/tr")
    return [["".join(cell.itertext()) for cell in row] for row in rows]


def test_a_changed_sweep_keeps_only_the_folders_of_the_same_jobs(sweep, tmp_path):
    low, high = planned(sweep(RATES, "--dry-run")[1])
    assert not (tmp_path / "sweep").exists()
    for name in (low, high):
        (tmp_path / "sweep" / name).mkdir(parents=True)

    wider = planned(sweep("model.seed=1234,7", "model.optim.lr=1e-1,1e-2", "--dry-run")[1])
    assert wider[:2] == [high, low] and len(set(wider)) == 4
    assert planned(sweep(RATES, "trainer.max_steps=9", "--devices", "2", "--dry-run")[1]) == [low, high]
    assert not {low, high} & set(planned(sweep(RATES, "model.global_batch_size=2", "--dry-run")[1]))
    assert len(set(planned(sweep("trainer.max_steps=1,2", "--dry-run")[1]))) == 2
    stopping = "exp_manager.create_early_stopping_callback=false,true"
    assert low not in planned(sweep("model.optim.lr=0.01", stopping, "--dry-run")[1])


def test_a_folders_name_has_no_path_and_no_secret(sweep, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "sesame-street")
    values = ["../../up", "'http://me:hunter2@host/a?b=c'", "sesame-street", "é" * 300 + "x" * 300]
    typed = "exp_manager.wandb_logger_kwargs.notes=" + ",".join([*values[:3], f"'{values[3]}'"])
    status, lines, errors = sweep(typed, "--dry-run")
    names = [line.partition("/sweep/")[2] for line in lines if line.startswith("job ")]
    assert status == 0 and len(names) == 4 and all(re.fullmatch(r"notes-[\w.-]{10,40}", name, re.A) for name in names)
    assert not re.search("hunter2|sesame", f"{lines}{errors}")


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("model.global_batch_size=2,0", "because of the job with model.global_batch_size=0: model.global_batch_size=0"),
        ("model.tensor_model_parallel_size=1,2", "needs a multiple of 2 ranks"),
        ("model.data.data_prefix.validation=null,nowhere.jsonl", "nowhere.jsonl does not exist"),
        ("trainer.num_nodes=1,2", "needs a launcher"),
        ("model.optim.lr=0.1,0.2,1e-1", "jobs 1 and 3 have the same settings"),
        ("exp_manager.explicit_log_dir=a,b", "give the sweep one --out"),
    ],
)
def test_a_mistake_in_the_last_job_is_found_before_the_first_starts(sweep, tmp_path, monkeypatch, typed, message):
    monkeypatch.chdir(tmp_path)
    status, lines, errors = sweep(typed)
    assert (status, lines) == (2, []) and message in errors and not list(tmp_path.iterdir())


def test_a_sweep_replaces_no_file_and_enters_no_run(sweep, tmp_path, reward_model):
    (tmp_path / "sweep").mkdir()
    (tmp_path / "sweep/report.html").write_text("mine")
    assert "is not a report, and would be replaced" in sweep(RATES)[2]
    shutil.copy(reward_model.parent / "run.json", tmp_path / "sweep")
    assert "holds a single run" in sweep(RATES)[2]


def test_a_job_that_fails_does_not_hold_up_the_next(sweep):
    status, lines, errors = sweep("model.encoder_seq_length=4,200")
    assert status == 1 and [line["step"] for line in lines] == [2] and statuses(errors) == ["failed", "finished"]
    assert "job 1 failed: " in errors and "error: 1 of 2 jobs failed" in errors


def interrupt_at(monkeypatch, owner, name):
    working = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *x, **y: (os.kill(os.getpid(), signal.SIGINT), working(*x, **y))[1])


def test_ctrl_c_ends_the_sweep_even_while_a_job_exports(sweep, monkeypatch):
    with monkeypatch.context() as patch:
        interrupt_at(patch, loop.Loop, "_train")
        status, lines, errors = sweep(RATES)
    assert (status, [x["stopped"] for x in lines], statuses(errors)) == (130, ["SIGINT"], ["stopped", "waiting"])
    interrupt_at(monkeypatch, loop, "export")
    status, again, errors = sweep(RATES)
    assert (status, folders(again), statuses(errors)) == (130, folders(lines), ["finished", "waiting"])


@pytest.mark.slow
def test_the_jobs_share_the_time_limit_and_each_command_makes_progress(sweep):
    steps = [[x["step"] for x in sweep(RATES, "exp_manager.max_time_per_run=00:00:00:00")[1]] for _ in range(3)]
    assert steps == [[1], [2, 1], [2, 2]]
    limits = [
        yaml.safe_load((job / "config.yaml").read_text())["exp_manager"]["max_time_per_run"]
        for job in folders(sweep("model.seed=1,2", "exp_manager.max_time_per_run=00:00:10:00")[1])
    ]
    assert 600 >= int(limits[0][9:]) >= int(limits[1][9:]) and int(limits[1][9:]) < 600


@pytest.mark.slow
def test_sigterm_saves_the_job_on_local_ranks_and_starts_no_other(words, tmp_path):
    typed = [*words, "--out", tmp_path / "sweep", "--devices=2", "-m", RATES]
    command = forked.Command(*typed, "trainer.max_steps=100000")
    try:
        runs.wait_until(lambda: any(tmp_path.glob("sweep/*/checkpoints/step_*")))
        command.send_signal(signal.SIGTERM)
        output, errors = command.communicate(timeout=120)
    finally:
        command.kill()
    assert (command.returncode, statuses(errors)) == (0, ["stopped", "waiting"])
    assert json.loads(output)["stopped"] == "SIGTERM" and len(list(tmp_path.glob("sweep/*/"))) == 1


@pytest.mark.slow
def test_an_upstream_script_sweeps_under_torchrun(sweep, words, tmp_path):
    script = runs.ROOT / "examples/nlp/gpt/train_gpt_sft.py"
    output, errors, status = torchrun(script, *words[1:], "--out", tmp_path / "ranks", "-m", RATES)
    assert status == 0 and statuses(errors) == ["finished"] * 2, errors
    for ours, alone in zip(folders(map(json.loads, output.splitlines())), folders(sweep(RATES)[1]), strict=True):
        assert ours == tmp_path / "ranks" / alone.name
        runs.assert_same_run(ours, alone)
