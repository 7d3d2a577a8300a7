"""A run's own page, the time of its phases, and `nemo-aligner report`."""

import json
import re
import shutil
import subprocess
import time
from statistics import fmean
from types import SimpleNamespace

import pytest

from nemo_aligner import AlignerError
from nemo_aligner.algorithms.offline.sft import SFT
from nemo_aligner.cli.main import main
from nemo_aligner.runs.report import live
from nemo_aligner.training import stopwatch
from tests.helpers import runs, tiny
from tests.helpers.pages import Page, report, write_run


def losses(steps, **others):
    return [{"step": step, "train/loss": 1 / step, **others} for step in steps]


def test_a_run_leaves_a_page_with_its_curves_samples_and_changed_settings(llama, tmp_path, messages):
    keys = {"model.optim.lr": 0.00123, "exp_manager.wandb_logger_kwargs": {"api_key": "hunter2"}}
    out = runs.train("grpo", llama, tmp_path / "first try", keys, val=tiny.prompt_rows(3)).out
    page = Page(out / "report.html")
    assert (page.texts(".//h1"), page.status(), page.figures()["Steps"]) == (["first try"], "finished", "3")
    assert page.leading()[0] == "rewards" and "loss" not in page.leading() and page.series("loss")
    assert not page.series("epoch")
    for split, steps in {"rollout": (1, 2, 3), "val": (0, 3)}.items():
        logged = [pytest.approx(value, rel=1e-3) for value in runs.series(out, f"{split}/rewards")]
        assert page.readings("rewards")[split] == list(zip(steps, logged, strict=True))
    assert page.texts(".//*[@class='step']/h3") == ["step 0", "step 3", "step 1", "step 2", "step 3"]
    assert runs.lines(out / "samples.jsonl")[0]["prompt"] == page.texts(".//*[@class='prompt']")[0]
    assert page.settings()["model.optim.lr"] == ["0.00123", "null"] and "model.seed" not in page.settings()
    assert "hunter2" not in (out / "report.html").read_text()
    assert sum(str(out / "report.html") in message for message in messages) == 1


def test_the_page_follows_a_run_through_a_stop_a_failure_and_a_resume(llama, tmp_path, monkeypatch):
    def state():
        page = Page(tmp_path / "report.html")
        return page.status(), [step for step, _ in page.readings("loss")["train"]]

    def failing(self, step):
        seen.append(state())
        if step.number == 4:
            raise AlignerError("no answer from http://me:hunter2@localhost:1/")
        return working(self, step)

    seen, working, five = [], SFT.step, {"trainer.max_steps": 5}
    runs.train("sft", llama, tmp_path, five, {"exp_manager.max_time_per_run": "00:00:00:00"})
    with monkeypatch.context() as patch, pytest.raises(AlignerError):
        patch.setattr(SFT, "step", failing)
        patch.setattr(live, "REFRESH_SECONDS", 1e6)
        runs.train("sft", llama, tmp_path, five)
    assert seen == [("stopped by max_time_per_run at step 1 of 5", [1]), *[("running at step 2 of 5", [1, 2])] * 2]
    assert state() == ("failed: no answer from http://(hidden)@localhost:1/", [1, 2, 3])
    runs.train("sft", llama, tmp_path, five)
    assert state() == ("finished", [1, 2, 3, 4, 5])


@pytest.mark.parametrize(("cost", "refreshes"), [(0.001, 100), (1, 5)])
def test_refreshing_takes_a_bounded_share_of_a_runs_time(tmp_path, monkeypatch, cost, refreshes):
    clock, pages = SimpleNamespace(now=0.0), []

    def slow_render(*arguments):
        clock.now += cost
        pages.append(arguments)
        return ""

    monkeypatch.setattr(live, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(live, "render", slow_render)
    page = live.LiveReport(tmp_path, {}, {}, lambda: True)
    for step in range(1000):  # of a second each
        page.refresh(step, 1000)
        clock.now += 1
    assert len(pages) == pytest.approx(refreshes, rel=0.1)


def test_a_page_that_cannot_be_written_costs_one_warning(llama, tmp_path, warnings_, monkeypatch):
    working, page = SFT.step, tmp_path / "report.html"
    monkeypatch.setattr(SFT, "step", lambda self, step: page.mkdir(exist_ok=True) or working(self, step))
    assert runs.train("sft", llama, tmp_path).model.is_dir()
    assert len(warnings_) == 1 and "report.html" in warnings_[0] and not list(tmp_path.glob(".*report*"))


def test_a_job_that_has_lost_its_folder_leaves_the_page_alone(llama, tmp_path, monkeypatch):
    working = SFT.step
    monkeypatch.setattr(SFT, "step", lambda self, step: shutil.rmtree(tmp_path / ".writers") or working(self, step))
    with pytest.raises(AlignerError, match="taken it over"):
        runs.train("sft", llama, tmp_path)
    assert not (tmp_path / "report.html").exists()


def test_a_phase_inside_another_counts_once(monkeypatch):
    monkeypatch.setattr(stopwatch, "time", SimpleNamespace(perf_counter=iter([0, 1, 4, 10, 20, 22]).__next__))
    watch = stopwatch.Stopwatch()
    with watch.timed("reward"), watch.timed("reference"):
        pass
    with watch.timed("reference"):
        pass
    assert watch.take() == {"time_reward": 7, "time_reference": 5} and watch.take() == {}


PHASES = {
    "dpo": "reference update",
    "ppo": "generate reward reference logprobs actor critic",
    "kto": "reference logprobs update",
    "spin": "generate reference update",
    "distill": "teacher update",
    "steerlm2": "logprobs update",
    "rs": "generate reward actor",
}


@pytest.mark.parametrize(
    "name", [*list(PHASES)[:2], *(pytest.param(n, marks=pytest.mark.slow) for n in list(PHASES)[2:])]
)
def test_a_steps_phases_fit_in_its_time_and_leave_out_validation(llama, tmp_path, name):
    keys = {"trainer.max_steps": 2, f"trainer.{runs.section(name)}.val_check_interval": 1}
    teacher = {"teacher": llama} if name == "distill" else {}
    runs.train(name, llama, tmp_path, keys, val=runs.ROWS[name](4, seed=1), **teacher)
    start, first, second = runs.lines(tmp_path / "metrics.jsonl")
    assert all(line["val/time"] > 0 for line in (start, first, second))
    assert second.pop("train/time_checkpoint") > 0
    for line in (first, second):
        phases = {key.removeprefix("train/time_"): x for key, x in line.items() if key.startswith("train/time_")}
        assert set(phases) == set(PHASES[name].split()) and min(phases.values()) > 0
        assert sum(phases.values()) <= line["train/step_time"]


def test_a_slow_reward_shows_in_its_own_phase_and_in_validation(llama, tmp_path):
    def slow(completions, **columns):
        time.sleep(0.3)
        return list(map(len, completions))

    runs.train("grpo", llama, tmp_path, {"trainer.max_steps": 1}, reward=slow, val=tiny.prompt_rows(2))
    _, line = runs.lines(tmp_path / "metrics.jsonl")
    assert line["val/time"] >= 0.3 and 0.3 <= line["train/time_reward"] < line["train/step_time"]


def test_the_shares_of_time(tmp_path):
    step = {"train/step_time": 20, "train/time_update": 10, "train/time_search": 5, "train/tokens_per_second": 3}
    lines = [
        {"step": 0, "val/time": 30},
        *losses([1, 2], **step),
        *losses([3], **step, **{"train/time_checkpoint": 10}),
    ]
    page = Page(report(write_run(tmp_path / "run", lines)))
    shares = ["Update 30% 30.0 s", "Validation 30% 30.0 s", "Checkpoints 10% 10.0 s", "search 15% 15.0 s"]
    assert page.texts(".//*[@id='time']//li") == [*shares, "Other 15% 15.0 s"]
    assert page.figures() == {"Training loss": "0.3333", "Steps": "3", "Time": "1.7 min", "Tokens a second": "3"}


def test_a_training_figure_is_a_recent_mean_and_a_validation_figure_is_the_last(tmp_path):
    lines = [{"step": step, "train/loss": step**2, "val/loss": step} for step in range(1, 21)]
    page = Page(report(write_run(tmp_path / "run", lines)))
    assert page.figures() == {"Validation loss": "20", "Training loss": "343.5", "Best step": "1", "Steps": "20"}
    assert page.texts(".//dd/small")[:2] == ["from 1 at step 1", "mean of steps 17 to 20"]


@pytest.mark.parametrize("steps", [3_000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_a_long_run_has_a_small_page_that_keeps_its_spikes_gaps_and_ends(tmp_path, steps):
    values = {step: step % 7 for step in range(1, steps + 1) if not 0.3 < step / steps < 0.4} | {steps // 2: 1000}
    lines = [{"step": step, **{f"train/m{n}": step * n % 11 for n in range(1, 9)}} for step in range(1, steps + 1)]
    for step, value in values.items():
        lines[step - 1]["train/loss"] = value
    samples = [{"step": step, "prompt": "p", "response": "r"} for step in range(1, steps + 1)]
    samples += [{"step": steps, "prompt": "A" + "p" * 10**6 + "Z", "response": "r" * 10**6}] * 5
    path = report(write_run(tmp_path / "run", lines, samples))
    page = Page(path)
    assert path.stat().st_size < 200_000
    points = page.readings("loss")["train"]
    assert (points[0][0], points[-1][-2]) == (1, steps) and len(points) > 100
    for *ends, mean in points:
        assert mean == pytest.approx(fmean(values[step] for step in range(ends[0], ends[-1] + 1)), rel=1e-3)
    assert page.series("loss")["train"].find(".//*[@class='line']").get("d").count("M") == 2
    assert "1,000" in page.texts(".//*[@data-metric='loss']//*[@class='y']")
    first, *between, last = (int(re.sub(r"\D", "", each)) for each in page.texts(".//h3"))
    assert (first, last) == (1, steps) and between == list(range(between[0], steps, between[0] - 1)) and between[4]
    assert re.fullmatch(r"Ap+999,202 characters left outp+Z", page.texts(".//*[@class='prompt']")[-1])


def test_several_runs_share_charts_and_list_what_differs(tmp_path):
    named = {"val/loss": 2, "val/maths/loss": 3, "val/f1": 0.5}
    one = write_run(tmp_path / "a/run", losses([1, 2], **named), settings={"model": {"lr": 1, "seed": 3}})
    other = write_run(tmp_path / "b/run", losses([1]), settings={"model": {"lr": 2, "seed": 3, "lora": [8]}})
    page = Page(report(one, other, one))
    assert list(page.series("loss")) == ["a/run train", "a/run val", "a/run val/maths", "b/run train"]
    assert page.leading() == ["loss", "f1"] and page.texts(".//*[@class='legend']/b") == ["a/run", "b/run"]
    assert page.settings() == {"model.lr": ["1", "2"], "model.lora": ["", "[8]"]}


def test_a_folder_of_runs_gets_a_table_of_what_sets_them_apart(tmp_path, capsys):
    for name, accuracies, note in (("a", [0.5, 0.9, 0.7], "<b>x</b>"), ("b", [0.5, 0.6, 0.8], "\x1b[31m")):
        manager = {"explicit_log_dir": name, "checkpoint_callback_params": {"monitor": "val_acc"}}
        settings = {role: {"optim": {"lr": accuracies[1]}} for role in ("model", "critic")}
        settings |= {"exp_manager": manager, "remote": {"note": note, "token": f"secret-{name}", "port": 1}}
        metrics = [{"step": step, "val/acc": value} for step, value in enumerate(accuracies)]
        write_run(tmp_path / "sweep" / name, metrics, settings=settings)
    page = Page(report(tmp_path / "sweep"))
    titles, *rows = (re.split("  +", line) for line in capsys.readouterr().err.splitlines())
    assert titles[:5] == ["Run", "critic.optim.lr", "model.optim.lr", "note", "token"]
    assert titles[5:] == ["Validation accuracy", "Best val/acc", "Best step", "Steps"]
    assert rows == [
        ["a", "0.9", "0.9", "<b>x</b>", "(hidden)", "0.7", "* 0.9", "1", "2"],
        ["b", "0.6", "0.6", '"\\u001b[31m"', "(hidden)", "0.8", "0.8", "2", "2"],
    ]
    assert page.texts(".//*[@id='figures']//code")[:4] == ["0.9", "0.9", "<b>x</b>", "(hidden)"]


@pytest.mark.parametrize(
    ("highest", "labels"), [(1e-3, "0 0.0002 0.0004 0.0006 0.0008 0.001"), (1e-5, "0 2e-6 4e-6 6e-6 8e-6 1e-5")]
)
def test_an_axis_keeps_to_one_notation(tmp_path, highest, labels):
    lines = [{"step": 1, "train/lr": highest}, {"step": 2, "train/lr": 0}]
    assert Page(report(write_run(tmp_path / "run", lines))).texts(".//*[@class='y']") == labels.split()


def test_secrets_are_hidden_and_other_settings_are_not(tmp_path):
    hidden = {"apiKey": "s3", "hf_token": "s3", "password": 53535, "auth": {"user": "s3"}, "env": [{"SECRET": "s3"}]}
    hidden |= {"url": "https://me:s3@s3@example.invalid/v1", "judges": ["http://example.invalid/?key=s3"]}
    plain = {"label_key": "output", "micro_batch_tokens": 512, "token_file": "a.txt", "allow_without_token": True}
    path = report(write_run(tmp_path / "run", losses([1]), settings={"x": hidden, "y": plain}))
    shown = Page(path).settings()
    assert not re.search("s3|53535", str(shown)) and shown["x.url"] == ["https://(hidden)@example.invalid/v1"]
    assert [shown[f"y.{key}"] for key in plain] == [["output"], ["512"], ["a.txt"], ["true"]]


def test_a_killed_runs_files_and_odd_values_are_read(tmp_path, warnings_):
    odd = {"train/huge": 10**400, "train/text": "x", "train/tiny": 5e-324, "plain": 1, "train/flat": -1e99}
    folder = write_run(tmp_path / "run", losses([1, 2], **odd), [{"step": 1, "response": "\ud800", "reward": None}])
    with (folder / "metrics.jsonl").open("ab") as file:
        file.write(b'\xff\n[1]\n{"step": 3, "train/loss": NaN}\n{"step": 4, "train/loss": 4}\n{"step": 5, "train/lo')
    page = Page(report(folder))
    assert page.readings("loss") == {"train": [(1, 1), (2, 0.5), (4, 4)]}
    assert len(page.series("loss")["train"].findall("circle")) == 1  # the point after the gap
    assert len(warnings_) == 1 and "metrics.jsonl: 2 line(s)" in warnings_[0]


def test_a_line_that_was_half_written_is_read_when_it_is_whole(tmp_path):
    page = live.LiveReport(write_run(tmp_path / "run", losses([1])), {}, {}, lambda: True)
    line = json.dumps(losses([2])[0]) + "\n"
    for part in (line[:9], line[9:]):
        with (tmp_path / "run/metrics.jsonl").open("a") as file:
            file.write(part)
        page.end(None, 2, 2)
    assert Page(tmp_path / "run/report.html").readings("loss") == {"train": [(1, 1), (2, 0.5)]}


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("runs/a nowhere", "the run folder nowhere does not exist"),
        ("runs/a/metrics.jsonl", "Did you mean runs/a?"),
        (".", "is not a run's folder, which holds config.yaml and metrics.jsonl; give"),
        ("runs/bad", "runs/bad/config.yaml is not valid YAML"),
        ("runs/list", "runs/list/config.yaml is not a run's settings"),
        ("runs/a --output runs", "is a folder"),
        ("runs/a --output runs/a/metrics.jsonl", "is one of a run's own files"),
        ("runs/a --output runs/a/config.yaml/page.html", "cannot write"),
    ],
)
def test_a_mistake_gets_one_message(tmp_path, monkeypatch, capsys, typed, message):
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path / "runs/a", losses([1]))
    for name, text in {"bad": "a: !!python/name:os.getcwd", "list": "[1]"}.items():
        (write_run(tmp_path / "runs" / name) / "config.yaml").write_text(text)
    assert main(["report", *typed.split()]) == 2
    printed = capsys.readouterr()
    assert printed.out == "" and len(printed.err.splitlines()) == 1 and message in printed.err


def test_the_command_needs_no_torch(tmp_path):
    write_run(tmp_path / "run")
    command = runs.python("-X", "importtime", "-m", "nemo_aligner", "report", "run")
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    imported = set(re.findall(r"\| +(\w+)", done.stderr))
    assert "jinja2" in imported and not imported & {"torch", "transformers", "numpy"}
    assert done.stdout == "report.html\n" and "No metrics" in (tmp_path / "report.html").read_text()
